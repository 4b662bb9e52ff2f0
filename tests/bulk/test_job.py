import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from npgpt import NpgptError
from npgpt.bulk.job import answer_here, run_job
from npgpt.bulk.journal import open_journal
from npgpt.bulk.rows import Input
from npgpt.bulk.state import describe_job, state_path
from npgpt.cli import main
from npgpt.loading.options import LoadOptions
from tests.bulk.jobs import GPT2, SEEDED, prompts, read_results, results_of, run, write_rows
from tests.support.tiny import TINY, edit_config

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


class SampleSource:
    name = "sample"

    def fingerprint(self):
        return "0123"

    @property
    def small_files(self):
        return {"config.json": b"{}"}


def test_a_job_begun_in_version_1_resumes(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "job")
    lines, output = Input(folder / "in.jsonl"), folder / "out.jsonl"
    state = describe_job(lines.digest, SampleSource(), LoadOptions("sample", "int4"), {"seed": 7, "stop": ("\n",)})
    with open_journal(output, state, lines.last_line) as journal:
        assert [row.id for row in lines.rows(journal)] == ["a"]
    for text, message in [(json.dumps(state | {"version": 2}), "has version 2"), ("[]", "not the state")]:
        state_path(output).write_text(text)
        with pytest.raises(NpgptError, match=message), open_journal(output, state, lines.last_line):
            pass
