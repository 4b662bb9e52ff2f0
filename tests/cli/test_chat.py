import pytest
from click.testing import CliRunner

import npgpt
from npgpt.cli import chat
from tests.support.tiny import TINY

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


def test_a_full_context_forgets_the_oldest_turns():
    result = converse("Tell me more about the river.\n" * 12)
    assert len(result.stdout.splitlines()) == 12
    assert "the context is full" in result.stderr
    with pytest.raises(npgpt.NpgptError, match="context is 192"):
        converse("x" * 300)


def test_a_later_turn_finds_the_earlier_ones_in_the_cache(model):
    conversation, before = chat._Conversation(model, "x" * 70, OPTIONS), model.runtime.engine.stats().cached_tokens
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
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    conversation = chat._Conversation(model, None, OPTIONS)
    conversation.answer("Hello")
    assert conversation._turns[-1] == {"role": "assistant", "content": shown[0]}
    assert "[stopped]" in capsys.readouterr().err
    assert model.runtime.engine.stats().pages_used == 0


def test_a_model_without_a_template_says_so():
    with pytest.raises(npgpt.NpgptError, match="no chat template"):
        converse("", model="gpt2")
