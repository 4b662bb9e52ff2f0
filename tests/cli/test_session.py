"""`npgpt chat --session`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import npgpt
from npgpt.cli import main
from npgpt.cli.session import open_session
from tests.support.chats import chat_llama
from tests.support.tiny import TINY
from tests.text.tool_cases import SWITCH

SAMPLE = Path(__file__).with_name("session_1.json")
CHAT = ["chat", "-m", str(TINY / "llama"), "--backend=numpy", "--temperature=0", "--regex=[a-z]{4}"]


def run(path, *arguments, typed=None, command=CHAT):
    return CliRunner().invoke(main, [*command, "--session", str(path), *arguments], input=typed, catch_exceptions=False)


def saved(path):
    return json.loads(path.read_bytes())["messages"]


@pytest.fixture
def path(tmp_path):
    return shutil.copy(SAMPLE, tmp_path / "chat.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_is_resumed(path, encoding):
    path.write_text(SAMPLE.read_text("utf-8"), encoding, newline="\r\n")
    messages = [*saved(SAMPLE), {"role": "user", "content": "Why?"}]
    with npgpt.load(TINY / "llama", backend="numpy") as model:
        out = model.chat(messages, temperature=0, regex="[a-z]{4}")
    reply = json.loads(run(path, "Why?", "--json").stdout)
    assert (reply["tokens"], reply["prompt_tokens"]) == (out.tokens, out.prompt_tokens)
    assert saved(path) == [*messages, {"role": "assistant", "content": out.text}]
    assert list(path.parent.iterdir()) == [path]


def test_two_runs_equal_one_and_an_empty_file_is_a_new_session(tmp_path):
    (apart := tmp_path / "apart").touch()
    whole = run(tmp_path / "whole", "--system=Hm", typed="One\nTwo\n")
    assert run(apart, "One", "--system=Hm").stdout + run(apart, "Two").stdout == whole.stdout
    assert saved(apart) == saved(tmp_path / "whole")


def test_system_replaces_the_saved_one_and_clear_keeps_only_that(path):
    run(path, "--system=Shout.", typed="/clear\n")
    assert saved(path) == [{"role": "system", "content": "Shout."}]


def test_turns_that_the_model_forgets_stay_in_the_file(path):
    assert "the context is full" in run(path, "--quiet", typed="Tell me more about the river.\n" * 8).stderr
    assert run(path, "And?").exit_code == 0
    assert saved(path)[:3] == saved(SAMPLE) and len(saved(path)) == 3 + 18


def test_a_call_is_answered_in_a_later_run(tmp_path):
    folder, path = chat_llama(tmp_path / "model"), tmp_path / "chat.json"
    command = ["chat", "-m", str(folder), "--backend=numpy", "--tools", json.dumps([SWITCH]), "--tool-choice=switch"]
    for text in "On!", "Done":
        run(path, text, "--seed=0", command=command)
    _, reply, result, *_ = saved(path)
    assert result == {"role": "tool", "content": "Done", "tool_call_id": reply["tool_calls"][0]["id"]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SAMPLE.read_bytes()[:100], "not valid JSON.*line"),
        (SAMPLE.read_text("utf-8").encode("cp1252"), "not UTF-8"),
        (b'[{"role": "user", "content": "Hi"}]', "a JSON object"),
        (b'{"version": 2, "turns": []}', "version 2"),
        (b'{"version": 1, "messages": [], "title": "Mine"}', "unknown field 'title'"),
        (b'{"version": 1}', 'list of "messages"'),
        (b'{"version": 1, "messages": [{"role": "user", "text": "Hi"}]}', r'messages\[0\] must have .* "content"'),
    ],
)
def test_a_file_that_cannot_be_read_is_named_and_left_alone(path, content, cause):
    path.write_bytes(content)
    assert (run(path, "Hi").exit_code, path.read_bytes()) == (1, content)
    with pytest.raises(npgpt.InvalidRequest, match=f"chat.json.*{cause}"), open_session(str(path)):
        pass


def test_a_place_that_cannot_hold_it_is_refused_before_any_answer(path):
    for place, cause in (path.parent, "not a regular file"), (path / "inner.json", "can't keep a session"):
        result = run(place, "Hi")
        assert (result.exit_code, result.stdout) == (1, "") and cause in result.stderr


def test_neither_another_chat_nor_an_edit_is_overwritten(path):
    with open_session(str(path)) as session:
        assert "another chat is using it" in run(path, "Hi").stderr
        path.write_text("edited")
        with pytest.raises(npgpt.NpgptError, match="was changed"):
            session.save([])
    assert path.read_text() == "edited"


def test_a_killed_chat_loses_no_finished_turn(path):
    command = [sys.executable, "-m", "npgpt", *CHAT, "--session", path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as child:
        child.stdin.write("Hello\n")
        reply = child.stdout.readline()
        child.kill()
    assert [message["content"] for message in saved(path)[3:]] == ["Hello", reply.strip()]
    assert run(path, "Again").exit_code == 0
