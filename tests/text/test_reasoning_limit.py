"""`max_reasoning_tokens`, with a model that would think for ever."""

import numpy as np
import pytest

import npgpt
from npgpt import InvalidRequest
from npgpt.engine.queue import RequestQueue
from npgpt.text.reasoning_limit import limit_reasoning
from npgpt.text.reply_parser import CHANNELS, HARMONY, HERMES, REASONING_FORMATS, THINK, ReplyFormat, ReplyParser
from npgpt.text.tools import Tools, check_tools
from tests.support.chats import chat_llama
from tests.text.tool_cases import END, SWITCH, constraints_of, tiny_tokenizer


def reply(reply_format, most, wanted, special=True, grammar=None):
    """Follow `wanted`. Once forced off it, try to end, and else to think again."""
    tokenizer = tiny_tokenizer(special)
    constraint = limit_reasoning(grammar, reply_format, tokenizer, most)()
    wanted, tokens = tokenizer.encode(wanted, add_special_tokens=False), []
    while not constraint.done and END not in tokens:
        logits = np.linspace(0, 1, tokenizer.vocab_size, dtype=np.float32)[::-1].copy()
        logits[END] = 2
        if tokens == wanted[: len(tokens)]:
            logits[wanted[len(tokens) : len(tokens) + 1]] = 3
        forced = constraint.forced_tokens()
        constraint.mask(logits)
        tokens.append(token := int(logits.argmax()))
        assert forced[:1] in ([], [token])
        constraint.accept(token)
    text = tokenizer.decode([token for token in tokens if token != END])
    return text, ReplyParser(reply_format).finish(text)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("most", [0, 3])
@pytest.mark.parametrize("reasoning", REASONING_FORMATS, ids=range(len(REASONING_FORMATS)))
def test_thinking_ends_at_the_limit_and_the_answer_follows(reasoning, most, special):
    reply_format = ReplyFormat(reasoning, HARMONY if reasoning.headers else HERMES)
    wanted, constraints = reasoning.opening + "1234567", constraints_of(tiny_tokenizer(special))
    text, _ = reply(reply_format, most, wanted, special)
    answer = reasoning.resumption + "".join(reasoning.text_openings[:1])
    assert text == reasoning.opening + "123"[:most] + reasoning.closing + answer

    _, parsed = reply(
        reply_format, most, wanted, special, constraints.compile(reply_format, Tools(), regex="4").matcher
    )
    assert (parsed.reasoning, parsed.text) == ("123"[:most], "4")

    required = constraints.compile(reply_format, check_tools([SWITCH], "required"))
    _, parsed = reply(reply_format, most, wanted, special, required.matcher)
    assert (parsed.reasoning, [call.name for call in parsed.tool_calls]) == ("123"[:most], ["switch"])


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("most", "wanted", "expected"),
    [
        (0, "12", "</think>"),
        (3, "12</think>3456", "12</think>3456"),
        (2, "1🙂🙂", "1🙂</think>"),
    ],
)
def test_a_prompt_may_open_the_thinking_and_a_character_is_finished(most, wanted, expected, special):
    text, _ = reply(ReplyFormat(THINK, first="reasoning"), most, wanted, special)
    assert text == expected


def test_thinking_is_not_begun_again():
    text, _ = reply(ReplyFormat(THINK, first="reasoning"), 1, "1</think><think>2")
    assert text == "1</think>"


def test_a_call_on_the_analysis_channel_is_no_thinking():
    call = '<|channel|>analysis to=functions.switch<|message|>{"on": true}'
    assert reply(ReplyFormat(CHANNELS, HARMONY), 2, call)[0] == call


def test_a_reply_that_cannot_reason_gets_no_constraint():
    assert limit_reasoning(None, ReplyFormat(calls=HERMES), tiny_tokenizer(True), 1) is None
    with pytest.raises(InvalidRequest, match="max_reasoning_tokens"):
        limit_reasoning(None, None, tiny_tokenizer(True), -1)


@pytest.mark.parametrize("options", [{}, {"regex": "(yes|no){9}"}, {"tools": [SWITCH], "tool_choice": SWITCH}], ids=str)
def test_a_model_gives_the_same_reply_under_speculation_and_after_preemption(tmp_path, monkeypatch, options):
    asking = '{% if tools %}{{ tools[0].function.description }}<tool_call>\n{"name": {% endif %}'
    folder = chat_llama(tmp_path / "model", "{{ messages[-1].content }}" + asking + "<think>")
    chats = [[{"role": "user", "content": text}] for text in "abcdef"]
    options = options | {"max_reasoning_tokens": 30, "max_tokens": 120, "temperature": 0, "logit_bias": {70: 50}}
    with npgpt.load(folder, speculate=False) as model:
        alone = [model.chat(chat, **options) for chat in chats]
        assert {out.reasoning for out in alone} == {model.tokenizer.decode([70] * 30)}
        assert all(out.text or out.tool_calls for out in alone)

    preempted, preempt = [], RequestQueue._preempt
    monkeypatch.setattr(RequestQueue, "_preempt", lambda *arguments: preempted.append(preempt(*arguments)))
    with npgpt.load(folder, kv_memory=250_000) as model:
        together = model.chat_batch(chats, **options)
    assert [out.tokens for out in together] == [out.tokens for out in alone]
    assert preempted and any(out.accepted_tokens for out in together)
