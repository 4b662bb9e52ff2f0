import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import npgpt
from npgpt import NpgptError
from npgpt.binding import quantised_folder
from npgpt.bulk.input import Input
from npgpt.bulk.job import answer_here, run_job
from npgpt.bulk.journal import open_journal
from npgpt.bulk.state import describe_job, state_path
from npgpt.cli import main
from npgpt.loading.options import LoadOptions
from npgpt.quantisation import recipe
from tests.bulk.jobs import GPT2, SEEDED, prompts, read_results, results_of, run, write_rows
from tests.support.tiny import QUANTISED_FOLDER, TINY, edit_config

SAMPLE = Path(__file__).parent / "version_1"


@pytest.fixture
def input(tmp_path):
    return write_rows(tmp_path / "in.jsonl", [*prompts(3), "", "{oops", *prompts(2)])


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


def test_the_command(input, output):
    words = ["batch", str(input), "-o", str(output), "-m", str(GPT2), "--seed", "7", "--max-tokens", "6", "--json"]
    assert json.loads(CliRunner().invoke(main, words).stdout) == {"rows": 6, "resumed": 0, "errors": 1}
    assert read_results(output) == results_of(input)
    assert [result["line"] for result in read_results(output) if "error" in result] == [5]
    assert json.loads(CliRunner().invoke(main, words).stdout) == {"rows": 6, "resumed": 6, "errors": 1}


@pytest.mark.parametrize("flags", [["--stages", "2"], ["--workers", "2"]])
def test_flags_that_need_ray(input, output, flags):
    outcome = CliRunner().invoke(main, ["batch", str(input), "-o", str(output), "-m", str(GPT2), *flags])
    assert outcome.exit_code == 2 and "--ray" in outcome.stderr


def test_resuming_from_any_length_of_output(input, output):
    """An append-only file is always a prefix of what it will be, so these are the states that a kill can leave."""
    run(input, output)
    whole, expected = output.read_bytes(), read_results(output)

    def recorded(options, rows, defaults):
        yield from (result for row in rows for result in expected if result["line"] == row.line)

    for length in (n for n in range(len(whole) + 1) if n % 29 == 0 or b"\n" in whole[max(0, n - 2) : n + 2]):
        output.write_bytes(whole[:length])
        assert run_job(input, output, LoadOptions(GPT2), SEEDED, recorded).resumed == whole[:length].count(b"\n")
        assert read_results(output) == expected


def test_killed_again_and_again(tmp_path, output):
    input = write_rows(tmp_path / "in.jsonl", prompts(600))
    command = [sys.executable, "-m", "npgpt", "batch", input, "-o", output, "-m", GPT2, "--threads", "1"]
    for size in (0, 1, 30_000):
        with subprocess.Popen([*command, "--seed", "7", "--max-tokens", "30"]) as process:
            while process.poll() is None and not (output.exists() and output.stat().st_size >= size):
                time.sleep(0.002)
            process.kill()
    defaults = {"seed": 7, "max_tokens": 30}
    assert 0 < run(input, output, defaults, threads=2).resumed < 600
    assert read_results(output) == results_of(input, defaults)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"defaults": SEEDED | {"seed": 8}}, r"--seed 7 \(now 8\)"),
        ({"defaults": SEEDED | {"score": True}}, r"--score unset \(now true\)"),
        ({"quant": "int8"}, "--quant unset"),
        ({"model": TINY / "llama"}, "another model"),
    ],
)
def test_results_never_mix(input, output, change, message):
    run(input, output)
    output.write_bytes(part := output.read_bytes()[:-9])
    with pytest.raises(NpgptError, match=message):
        run(input, output, **change)
    assert output.read_bytes() == part
    output.unlink()
    assert run(input, output, {"score": True}).rows == 6


def test_an_edited_model_or_input_is_another_job(input, output, tiny_copy):
    run(input, output, model=(model := tiny_copy("gpt2")))
    with pytest.raises(NpgptError, match="another input"):
        run(write_rows(input.with_name("other"), prompts(7)), output, model=model)
    with pytest.raises(NpgptError, match="another model"):
        run(input, output, model=edit_config(model, layer_norm_epsilon=0.1))


def test_other_files_are_left_alone(input, output):
    output.write_text("my notes")
    for path, message in [(output, "is not empty"), (input, "is the input"), (input.parent, "not a regular file")]:
        with pytest.raises(NpgptError, match=message):
            run(input, path)
    assert output.read_text() == "my notes"
    with pytest.raises(NpgptError, match="can't write"):
        run(input, input.parent / "no" / "folder")


@pytest.mark.parametrize("line", [b"\0\0\0", b"[]", b'{"line": 1}', b'{"line": 99999999999}', b'{"line": "4"}'])
def test_a_damaged_output_is_refused(input, output, line):
    run(input, output)
    output.write_bytes(output.read_bytes() + line + b"\n")
    with pytest.raises(NpgptError, match=r"line 7 of .* is damaged or a repeat"):
        run(input, output)


def test_two_runs_at_once(input, output):
    def meeting_another(*job):
        with pytest.raises(NpgptError, match="another run is writing"):
            run(input, output)
        yield from answer_here(*job)

    assert run_job(input, output, LoadOptions(GPT2), SEEDED, meeting_another).rows == 6
    assert not list(output.parent.glob("*lock"))


def test_repeats_are_dropped_and_losses_noticed(input, output):
    def careless(*job):
        yield from [result for result in answer_here(*job) if result["line"] != 2] * 2

    with pytest.raises(NpgptError, match="1 rows got no result"):
        run_job(input, output, LoadOptions(GPT2), SEEDED, careless)
    assert [result["line"] for result in read_results(output)] == [1, 3, 5, 6, 7]


def meddling(act):
    """An answerer that acts once two results have been written."""

    def answer(*job):
        for count, result in enumerate(answer_here(*job)):
            if count == 2:
                act()
            yield result

    return answer


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to delete an open file")
@pytest.mark.parametrize("replacement", [None, "my notes"])
def test_an_output_that_is_deleted_or_replaced_is_rescued(input, output, replacement):
    def act():
        output.unlink()
        if replacement:
            output.write_text(replacement)

    (taken := output.with_name("out.rescued-1.jsonl")).write_text("taken")
    with pytest.raises(NpgptError, match=r"deleted or replaced .* 3 results so far are in .*out\.rescued-2\.jsonl"):
        run_job(input, output, LoadOptions(GPT2), SEEDED, meddling(act))
    assert (output.read_text() if output.exists() else None, taken.read_text()) == (replacement, "taken")
    assert run(input, rescued := output.with_name("out.rescued-2.jsonl")).resumed == 3
    assert read_results(rescued) == results_of(input)


def test_an_output_that_is_emptied_stops_the_job(input, output):
    with pytest.raises(NpgptError, match="another program changed"):
        run_job(input, output, LoadOptions(GPT2), SEEDED, meddling(lambda: output.write_text("")))
    run(input, output)
    assert read_results(output) == results_of(input)


def test_a_state_that_is_deleted_is_written_again(input, output):
    run_job(input, output, LoadOptions(GPT2), SEEDED, meddling(state_path(output).unlink))
    assert run(input, output).resumed == 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-tokens", "-1"], "max_tokens must be"),
        (["--logprobs", "5000"], "logprobs must be"),
        (["--stop", ""], "a stop string"),
        (["--stop-token-ids", "99999"], "stop_token_ids"),
        (["--min-tokens", "9", "--max-tokens", "3"], "min_tokens must be"),
        (["--regex", "("], "the regex"),
        (["--json-schema", "{oops"], "the JSON Schema"),
        (["--suffix", "end"], "fill-in-the-middle"),
        (["--tools", "[1]"], "must be a function"),
        (["--template-options", "{}"], "goes with messages"),
        (["--embed"], "no pooling config"),
        (["--classify"], "no score head"),
        (["--kv-memory", "1"], "kv_memory must be"),
    ],
)
def test_a_bad_flag_is_refused_before_the_job_starts(input, output, flags, message):
    outcome = CliRunner().invoke(main, ["batch", str(input), "-o", str(output), "-m", str(GPT2), *flags])
    assert outcome.exit_code == 1 and message in outcome.stderr
    assert list(output.parent.iterdir()) == [input]


def test_rows_that_are_all_bad_by_their_own_fault_are_no_error(tmp_path, output):
    input = write_rows(tmp_path / "in.jsonl", [{"prompt": 5}, {"prompt": "a", "top_p": 9}])
    outcome = CliRunner().invoke(main, ["batch", str(input), "-o", str(output), "-m", str(GPT2)])
    assert outcome.exit_code == 0 and "2 with errors" in outcome.stderr


def test_a_small_kv_cache_gives_the_same_result_or_says_so(tmp_path, output, caplog):
    with npgpt.load(GPT2, threads=1, kv_memory="150KB") as model:
        slots = model.runtime.engine.limits.longest
    sizes = [(3, 2), (3, slots - 3), (3, slots - 2), (slots - 2, 2), (slots - 1, 2), (slots + 1, 2), (3, 999)]
    rows = [{"prompt": [5] * size, "max_tokens": new, "truncate": cut} for size, new in sizes for cut in (False, True)]
    input, defaults = write_rows(tmp_path / "in.jsonl", rows), {"seed": 1, "ignore_eos": True}
    run(input, output, defaults, kv_memory="150KB")
    pairs = list(zip(read_results(output), results_of(input, defaults), strict=True))
    for small, large in pairs:
        notice = small.pop("cut_short", "") or small.get("error", "")
        assert ("KV cache holds" in notice) == (small != large)
    assert [small != large for small, large in pairs].count(True) == 8
    assert "too small for 7 rows" in caplog.text


def test_an_encoding_and_flags_that_a_task_does_not_use(tmp_path, output):
    (input := tmp_path / "in.csv").write_text("prompt\nПривет", "cp1251")
    words = ["batch", str(input), "-o", str(output), "-m", str(GPT2), "--score", "--seed=1", "--encoding=cp1251"]
    assert "ignoring --seed in the rows that --score applies to" in CliRunner().invoke(main, words).stderr
    expected = results_of(write_rows(tmp_path / "in.jsonl", ["", {"prompt": "Привет"}]), {"score": True})
    assert read_results(output) == expected


@pytest.mark.parametrize("quant", ["int4", "int8"])
def test_a_job_resumes_under_a_newer_quantiser_with_a_warning(input, output, quant, monkeypatch, caplog):
    def resume():
        output.write_text("".join(output.read_text().splitlines(keepends=True)[:2]))
        caplog.clear()
        assert run(input, output, quant=quant)[:2] == (6, 2)
        return "later rows come from other weights" in caplog.text

    run(input, output, quant=quant)
    assert not resume()
    state = json.loads(state_path(output).read_text())
    monkeypatch.setattr(recipe, "METHODS", {name: each + 1 for name, each in recipe.METHODS.items()})
    monkeypatch.setattr(quantised_folder, "VERSION", quantised_folder.VERSION + 1)
    assert resume()
    del state["quantiser"]  # as npgpt 0.1 wrote it, whose method was 1
    state_path(output).write_text(json.dumps(state))
    assert resume()


def test_a_quantised_folder_owes_nothing_to_the_quantiser(input, output, monkeypatch, caplog):
    run(input, output, model=QUANTISED_FOLDER, quant="int4")
    output.write_bytes(output.read_bytes()[:-9])
    monkeypatch.setattr(recipe, "METHODS", {name: each + 1 for name, each in recipe.METHODS.items()})
    assert run(input, output, model=QUANTISED_FOLDER, quant="int4").resumed == 5
    assert "other weights" not in caplog.text


SAMPLE_SPEC = SimpleNamespace(
    source=SimpleNamespace(name="sample", quantised=False, configs=dict),
    adapters={},
    adapter=None,
    fingerprint=lambda: "0123",
    metadata_files={"config.json": b"{}"},
)


def test_a_job_begun_in_version_1_resumes(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "job")
    lines, output = Input(folder / "in.jsonl"), folder / "out.jsonl"
    state = describe_job(lines.digest, SAMPLE_SPEC, LoadOptions("sample", quant="int4"), {"seed": 7, "stop": ("\n",)})
    with open_journal(output, state, lines.last_line) as journal:
        assert [row.id for row in lines.rows(journal)] == ["a"]
    assert json.loads(state_path(output).read_text()) == state | {"quantiser": 1}
    for text, message in [(json.dumps(state | {"version": 3}), "has version 3"), ("[]", "not the state")]:
        state_path(output).write_text(text)
        with pytest.raises(NpgptError, match=message), open_journal(output, state, lines.last_line):
            pass
