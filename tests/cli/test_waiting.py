"""The wait is bounded by --timeout, and shown on a terminal."""

import io
import json
import sys

import pytest
from click.testing import CliRunner

import npgpt
from npgpt.cli import main
from npgpt.cli.terminal import with_prompt_bar
from tests.support.chats import chat_llama
from tests.support.server_process import wait_until
from tests.support.tiny import TINY, backend_of


def run(*words):
    words = [*words, "-m", TINY / "llama", "--backend", "numpy", "--timeout", 0]
    return CliRunner().invoke(main, list(map(str, words)), input="Hi\n", catch_exceptions=False)


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_timeout_is_noted_and_fails_only_a_reply_with_a_pattern(command):
    plain, held = run(command), run(command, "--json-schema", '{"type": "object"}')
    assert (plain.exit_code, held.exit_code) == (0, 1)
    assert "by --timeout]" in plain.stderr
    assert "before the end of its json_schema; raise --timeout" in held.stderr


def test_a_row_has_the_jobs_timeout_or_its_own(tmp_path):
    asked = {"prompt": "Hi", "max_tokens": 2, "ignore_eos": True}
    rows = [asked, asked | {"timeout": 999}, {"body": asked | {"timeout": 999}}, asked | {"regex": "a{9}"}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run("batch", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    results = sorted(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()), key=lambda row: row["line"])
    assert [row.get("finish_reason") for row in results] == ["timeout", "length", "length", None]
    assert "raise --timeout" in results[3]["error"]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_shows_how_much_of_a_prompt_has_been_read(tmp_path, monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    with npgpt.load(chat_llama(tmp_path / "model"), backend="numpy") as model:
        step, stream = backend_of(model).step, model.stream([20] * 600, max_tokens=3, ignore_eos=True)

        def slow_step(*arguments):
            if is_terminal and 0 < (read := stream.progress[0]) < 600:
                wait_until(lambda: f"{read}/600" in screen.getvalue(), "the bar", seconds=20)
            return step(*arguments)

        monkeypatch.setattr(backend_of(model), "step", slow_step)
        seen = [screen.getvalue() for _ in with_prompt_bar(stream)]
    assert seen == [screen.getvalue()] * 3  # it is gone before the first token is written
    assert "Reading the prompt" in seen[0] if is_terminal else not seen[0]
