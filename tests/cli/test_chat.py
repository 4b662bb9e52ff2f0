import json
import os
import select
import subprocess
import sys

import pytest
from click.testing import CliRunner

import npgpt
from npgpt.cli import chat
from tests.support.tiny import TINY, edit_config
from tests.text.tool_cases import SWITCH

OPTIONS = {"temperature": 0, "max_tokens": 8, "regex": "[a-z]{4}"}


def converse(typed, *flags, model="llama"):
    flags = (
        "-m",
        str(TINY / model),
        "--backend",
        "numpy",
        *flags,
        *(f"--{k.replace('_', '-')}={v}" for k, v in OPTIONS.items()),
    )
    return CliRunner().invoke(chat.command, flags, input=typed, catch_exceptions=False)


@pytest.fixture(scope="module")
def model():
    with npgpt.load(TINY / "llama", backend="numpy") as loaded:
        yield loaded


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_turns_build_on_each_other_until_a_reset(model, encoding):
    messages, expected = [{"role": "system", "content": "Be brief."}], []
    for text in ("Hello", "two\nlines"):
        messages.append({"role": "user", "content": text})
        expected.append(model.chat(messages, **OPTIONS).text)
        messages.append({"role": "assistant", "content": expected[-1]})
    typed = "Hello\r\n\r\ntwo\\\nlines\n/reset\nHello\n/exit\nunread\n".encode(encoding)
    assert converse(typed, "--system", "Be brief.").stdout.splitlines() == [*expected, expected[0]]


@pytest.mark.parametrize(
    ("question", "piped", "message"),
    [
        ("Why?", "", "Why?"),
        ("Why?", "a\\\r\n/bye\n", "Why?\n\na\\\n/bye\n"),
        ("-", "a\nb", "a\nb"),
        ("/bye", "", "/bye"),
    ],
)
def test_a_question_is_answered_once_with_all_of_a_pipe(model, question, piped, message):
    out = model.chat([{"role": "user", "content": message}], **OPTIONS)
    assert converse(piped, question).stdout == out.text + "\n"
    reply = json.loads(converse(piped.encode("utf-16"), question, "--json").stdout)
    assert (reply["text"], reply["prompt_tokens"], reply["finish_reason"]) == (out.text, out.prompt_tokens, "stop")


def test_an_empty_question_is_refused():
    assert "the question is empty" in converse(" \n", "-").stderr


def test_a_pipe_in_another_encoding():
    typed = "Привет\n".encode("cp1251")
    assert converse(typed, "--encoding", "cp1251").stdout == converse("Привет\n").stdout
    with pytest.raises(npgpt.NpgptError, match="--encoding"):
        converse(typed)


def test_a_system_message_that_could_not_be_decoded_is_refused():
    assert "'--system': it is not" in converse("Hello\n", "--system=caf\udce9").stderr


def test_logprobs_follow_each_reply(model):
    out = model.chat([{"role": "user", "content": "Hello"}], logprobs=1, **OPTIONS)
    text, line = converse("Hello\n", "--logprobs", "1").stdout.splitlines()
    assert text == out.text
    assert [entry["logprob"] for entry in json.loads(line)["logprobs"]] == [entry.logprob for entry in out.logprobs]


def test_a_held_reply_that_is_cut_off_ends_a_piped_chat(monkeypatch):
    monkeypatch.setitem(OPTIONS, "regex", "x{50}")
    with pytest.raises(npgpt.NpgptError, match="cut off after 8 tokens"):
        converse("Hello\n")


def test_truncate_cuts_a_long_message_and_says_how_much(model):
    out = model.chat([{"role": "user", "content": "x" * 300}], truncate=True, **OPTIONS)
    result = converse("x" * 300, "--truncate")
    assert result.stdout == out.text + "\n"
    assert f"cut {out.truncated_tokens} tokens" in result.stderr


def test_clear_and_bye():
    assert converse("Hello\n/clear\nHello\n/bye\nunread\n").stdout == converse("Hello\n").stdout * 2


def test_a_call_is_shown_and_the_next_message_is_its_result(tiny_copy, monkeypatch):
    folder, sent = edit_config(tiny_copy("llama"), max_position_embeddings=1024), []
    stream_chat = npgpt.Model.stream_chat
    monkeypatch.setattr(
        npgpt.Model, "stream_chat", lambda m, turns, **k: sent.append(turns) or stream_chat(m, turns, **k)
    )
    flags = ["-m", str(folder), "--backend=numpy", "--tools", json.dumps([SWITCH]), "--tool-choice=switch"]
    result = CliRunner().invoke(chat.command, flags, input="On!\nDone\n", catch_exceptions=False)
    assert [json.loads(line)["name"] for line in result.stdout.splitlines()] == ["switch"] * 2
    _, reply, answer = sent[1]
    assert answer == {"role": "tool", "content": "Done", "tool_call_id": reply["tool_calls"][0].id}


def test_reasoning_goes_to_stderr(tiny_copy):
    (folder := tiny_copy("llama")).joinpath("chat_template.jinja").write_text("{{ start }}{# <think> #}")
    flags = [
        "-m",
        str(folder),
        "--backend=numpy",
        "--max-tokens=6",
        "--seed=0",
        '--template-options={"start": "<think>"}',
    ]
    result = CliRunner().invoke(chat.command, flags, input="Hi\n", catch_exceptions=False)
    assert result.stdout == "\n" and result.stderr.startswith("[thinking] ")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("last_line", ["three\r", "three"], ids=["whole lines", "Enter is pressed later"])
def test_a_pasted_paragraph_is_one_message(last_line):
    code = "from npgpt.cli import chat; import readline; print(ascii(next(chat._messages(chat._typed_lines))), 'END')"
    terminal, child_end = os.openpty()
    with subprocess.Popen([sys.executable, "-c", code], stdin=child_end, stdout=child_end) as child:

        def read_until(mark, seen=b""):
            while mark not in seen:
                assert select.select([terminal], [], [], 30)[0], seen
                seen += os.read(terminal, 1000)
            return seen.decode()

        try:
            read_until(b">>> ")
            os.write(terminal, f"one\r\r  two\r{last_line}".encode())
            if not last_line.endswith("\r"):
                read_until(b"three")
                os.write(terminal, b"\r")
            assert ascii("one\n\n  two\nthree") in read_until(b"END")
        finally:
            child.kill()
            os.close(terminal)
            os.close(child_end)


def test_a_full_context_forgets_the_oldest_turns():
    result = converse("Tell me more about the river.\n" * 12)
    assert len(result.stdout.splitlines()) == 12
    assert "the context is full" in result.stderr
    with pytest.raises(npgpt.NpgptError, match="context is 192"):
        converse("x" * 300)


def test_a_later_turn_finds_the_earlier_ones_in_the_cache(model):
    conversation, before = chat._Conversation(model, OPTIONS, "x" * 70), model.runtime.engine.stats().cached_tokens
    for message in ("Hello", "Again"):
        conversation.answer(message)
    assert model.runtime.engine.stats().cached_tokens - before >= 64


def test_ctrl_c_stops_the_answer_and_keeps_what_was_said(model, monkeypatch, capsys):
    shown = []

    def write(text):
        shown.append(text)
        if len(shown) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(chat, "write", write)
    conversation = chat._Conversation(model, OPTIONS, interactive=True)
    conversation.answer("Hello")
    assert conversation._turns[-1] == {"role": "assistant", "content": shown[0]}
    assert "[stopped]" in capsys.readouterr().err
    assert model.runtime.engine.stats().pages_used == 0


def test_a_template_that_adds_nothing_and_a_limit_on_reasoning(tmp_path):
    def ask(template, *flags):
        (file := tmp_path / "chat.jinja").write_text(template)
        flags = "Hi", "-m", TINY / "llama", "--backend=numpy", "--chat-template", file, "--seed=0", "--json", *flags
        return json.loads(CliRunner().invoke(chat.command, list(map(str, flags)), catch_exceptions=False).stdout)

    assert ask("{{ messages[-1].content }}", "--max-tokens=1")["prompt_tokens"] == 2
    assert not ask("<think>", "--max-tokens=20")["text"]
    assert ask("<think>", "--max-tokens=20", "--max-reasoning-tokens=2")["text"]


def test_a_model_without_a_template_says_so():
    with pytest.raises(npgpt.NpgptError, match="no chat template"):
        converse("", model="gpt2")
    with pytest.raises(npgpt.NpgptError, match="is an encoder"):
        converse("", model="../encoders/bert")
