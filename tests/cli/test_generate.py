import json
import logging
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import click
import pytest
from click.testing import CliRunner

import npgpt
from npgpt.cli import generate, main
from tests.support.tiny import TINY, golden

GENERATE = ["generate", "-m", str(TINY / "gpt2"), "--backend", "numpy", "--max-tokens", "9", "--seed", "1"]
PROMPT = "café\nau lait"


def run(*arguments, stdin=None):
    return CliRunner().invoke(main, [*GENERATE, *map(str, arguments)], input=stdin, catch_exceptions=False)


def spawn(*arguments, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL):
    command = [sys.executable, "-m", "npgpt", *GENERATE, *arguments]
    return subprocess.run(command, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE, text=True, timeout=120)


@pytest.fixture(scope="module")
def expected():
    return npgpt.load(TINY / "gpt2", backend="numpy").generate(PROMPT, max_tokens=9, seed=1, logprobs=0)


def test_text_on_stdout_and_the_ending_on_stderr(expected):
    result = run(PROMPT)
    assert result.stdout_bytes.decode() == (expected.text.removesuffix("\n") + "\n").replace("\n", os.linesep)
    assert "--max-tokens 9" in result.stderr
    assert "context of 192" in run("--ids", "1 " * 190).stderr
    assert "--kv-memory" in run("--ids", "1 " * 30, "--kv-memory", "80kB").stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp850"])
def test_a_prompt_from_a_file_or_stdin(expected, encoding, tmp_path):
    data = PROMPT.replace("\n", "\r\n").encode(encoding)
    (tmp_path / "prompt").write_bytes(data)
    named = ["--encoding", encoding] if encoding == "cp850" else []
    for source in (["--prompt-file", tmp_path / "prompt"], [], ["-"]):
        out = json.loads(run(*source, *named, "--json", "--logprobs", 0, stdin=data).stdout)
        assert (out["text"], out["tokens"], out["finish_reason"]) == (expected.text, expected.tokens, "length")
        assert out["logprobs"][0]["logprob"] == expected.logprobs[0].logprob


def test_ids_in_and_out_with_no_tokenizer():
    prompt, greedy = golden("gpt_neox")[:2]
    result = run("--ids", prompt, "-m", TINY / "gpt_neox", "--temperature", 0)
    assert result.stdout.split() == list(map(str, greedy[:9]))


def test_a_schema_from_a_file_or_inline(tmp_path):
    (tmp_path / "schema").write_text('{"const": 42}', "utf-16")
    for schema in (tmp_path / "schema", '{"const": 42}'):
        assert run("a", "--json-schema", schema).stdout == "42\n"


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["a", "--temperature", "nan"], None, "temperature"),
        (["a", "--max-tokens", "-1"], None, "max_tokens"),
        (["a", "--threads", "0"], None, "threads"),
        (["a\udcff"], None, "--encoding"),
        (["a", "--stop", "\udcff"], None, "--encoding"),
        (["a", "--json-schema", '{"const": "\udcff"}'], None, "--encoding"),
        (["--encoding", "rot13"], b"a", "no text encoding"),
        (["a", "--encoding", "cp1252"], None, "--encoding would do nothing"),
        (["a", "--logprobs", "0"], None, "--logprobs would do nothing without --json"),
        (["a", "--draft", "b", "--no-speculate"], None, "--draft would do nothing"),
        (["a", "--cache-salt", "\udcff"], None, "'--cache-salt': it is not"),
        (["--ids", "1,x"], None, "whole numbers"),
        (["--ids", "999"], None, "0 to 306"),
        (["--prompt-file", "./\x1b[2Jmissing"], None, r"\x1b[2Jmissing"),
        (["a", "--prompt-file", "b"], None, "not both"),
        ([], b"caf\xe9", "--encoding"),
        pytest.param([], b"a" * (16_000_001), "16,000,000", id="huge"),
    ],
)
def test_bad_input_is_a_short_message(arguments, stdin, message):
    result = run(*arguments, stdin=stdin)
    assert result.exit_code and not result.stdout and message in result.stderr


@pytest.mark.parametrize(
    ("stop", "text"), [(r"\n", "a\tb\\nc\\d\n"), (r"\t", "a\n"), (r"\\n", "a\tb\n"), (r"\d", "a\tb\\nc\n")]
)
def test_a_stop_has_escapes(stop, text):
    result = run("a", "--regex", r"a\tb\\nc\\d\ne", "--stop", stop, "--max-tokens", 20)
    assert (result.exit_code, result.stdout) == (0, text)


@pytest.mark.parametrize(
    "flags",
    [
        ["--json-schema", json.dumps({"const": "x" * 50})],
        ["--json-schema", '{"const": "axb"}', "--stop", "x"],
        ["--regex", "x{50}", "--json"],
    ],
)
def test_a_held_reply_that_is_cut_off_is_an_error(flags):
    result = run("a", *flags)
    assert result.exit_code == 1 and result.stdout and "error: the reply was cut off" in result.stderr


def test_the_models_own_max_tokens_is_named_as_the_ending(tiny_copy):
    (folder := tiny_copy("gpt2")).joinpath("generation_config.json").write_text('{"max_new_tokens": 3}')
    words = ["generate", "a", "-m", str(folder), "--backend=numpy", "--model-defaults", "--ignore-eos"]
    assert "cut off by --max-tokens 3]" in CliRunner().invoke(main, words).stderr


def test_the_collector_waits_for_the_imports_and_then_runs_as_usual():
    code = """import gc
from npgpt.cli import main
usual = gc.get_threshold()
main(["--version"], standalone_mode=False)
waits = gc.get_threshold() > usual
kept = [[] for _ in range(100_000)]
print(waits, gc.get_threshold() == usual, gc.callbacks)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("True True []\n")


def test_truncate_says_how_much_it_cut():
    result = run("--ids", "1 " * 200, "--truncate", "--json")
    assert json.loads(result.stdout)["truncated_tokens"] == 200 - (192 - 9)
    assert "cut 17 tokens" in result.stderr and "cut 0" not in run("a", "--truncate").stderr


@pytest.mark.parametrize(("model", "advice"), [("llama", "npgpt chat"), ("gpt2", "--min-tokens")])
def test_no_text_is_explained(model, advice):
    flags = "a", "-m", TINY / model
    first = json.loads(run(*flags, "--json").stdout)["tokens"][0]
    assert advice in run(*flags, "--stop-token-ids", first).stderr
    assert advice not in run(*flags).stderr


def test_stdin_that_is_not_used_is_named_and_left_unread(tmp_path):
    (path := tmp_path / "prompt").write_text("a")
    reader, writer = os.pipe()
    os.write(writer, b"the loop's next line")
    os.close(writer)
    with open(reader, "rb") as pipe:
        for source in (["a"], ["--prompt-file", path]):
            assert "stdin is no part of the prompt" in spawn(*source, stdin=pipe).stderr
        assert pipe.read() == b"the loop's next line"
    with path.open() as file:
        assert "stdin" not in spawn("--prompt-file", path, stdin=file).stderr + spawn("a").stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_ends_the_process_by_the_signal():
    code = """import signal
from npgpt.cli import generate, main
signal.signal(signal.SIGINT, signal.default_int_handler)
generate.open_model = lambda _: signal.raise_signal(signal.SIGINT)
main(["generate", "a"])"""
    done = subprocess.run([sys.executable, "-c", code], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "\nnpgpt: interrupted\n")


def test_a_speech_model_is_sent_to_speak(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "xtts"}')
    (tmp_path / "gpt2_model.safetensors").write_bytes((TINY / "gpt2/model.safetensors").read_bytes())
    assert "npgpt speak" in run("a", "-m", tmp_path).stderr


def test_warnings_reach_stderr_and_ctrl_c_is_quiet(monkeypatch):
    def warn_and_stop(_):
        logging.getLogger("npgpt.loading").warning("mind the %s", "gap")
        raise KeyboardInterrupt

    monkeypatch.setattr(generate, "open_model", warn_and_stop)
    result = run("a")
    assert (result.exit_code, result.stderr) == (130, "npgpt: warning: mind the gap\n\nnpgpt: interrupted\n")


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_generated_text_cannot_drive_a_terminal():
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stdout:
        spawn("a", "--regex", r"\x1b\[2J\r\x9b\x07", stdout=stdout)
        assert shown.read(1000).rstrip() == rb"\x1b[2J\r\x9b\x07"


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as stdout:
        done = spawn("a", stdout=stdout)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named():
    with open("/dev/full", "wb") as stdout:
        done = spawn("a", stdout=stdout)
    assert (done.returncode, done.stderr) == (1, "npgpt: error: can't write the output: No space left on device\n")


def test_a_prompt_is_not_expanded_as_a_windows_path(monkeypatch, capsys):
    prompt = "~/$PATH %PATH% *"
    monkeypatch.setattr(click.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(sys, "argv", ["npgpt", *GENERATE, "--json", prompt])
    main(standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["tokens"] == json.loads(run(prompt, "--json").stdout)["tokens"]
