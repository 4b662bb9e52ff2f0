"""A chat reply's parts, whole and streamed: calls in pieces, gpt-oss's headers, stop strings and logprobs."""

import json

import pytest

import npgpt
from npgpt.text.reply_parser import (
    HARMONY,
    REASONING_FORMATS,
    THINK,
    ReplyFormat,
    ReplyParser,
    TextTokens,
    ToolCall,
    join_deltas,
)
from tests.support.chats import CHATML, chat_llama, tool, wanting
from tests.text.tool_cases import JSON_FORMATS

TOOLS = [tool("save", {"text": {"type": "string"}}, ["text"])]
CALL = '<tool_call>\n{"name": "save", "arguments": {"text": "a.\\n b"}}\n</tool_call>'
THOUGHT = "<think>\nIt is small.\n\nIt has fins.\n</think>\n\n"
GPT_OSS = ReplyFormat(REASONING_FORMATS[0], HARMONY)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker") / "model"
    chat_llama(folder, CHATML + "{# <think> </think> #}", added=["<think>", "</think>"], special=False)
    with npgpt.load(folder, backend="numpy", threads=1) as model:
        yield model


def parse(reply_format, pieces):
    parser = ReplyParser(reply_format)
    return [*map(parser.push, pieces), parser.finish("")]


def chat(model, reply, **options):
    """Returns the whole reply, having checked that its chunks add up to it."""
    max_tokens = options.pop("max_tokens", 400)
    options = wanting(model, reply, **options) | {"max_tokens": max_tokens, "logprobs": 0}
    out, chunks = model.chat(**options), list(model.stream_chat(**options))
    assert "".join(chunk.text for chunk in chunks) == out.text
    assert [entry for chunk in chunks for entry in chunk.text_logprobs] == out.text_logprobs
    assert tuple(join_deltas(delta for chunk in chunks for delta in chunk.call_deltas)) == out.call_deltas
    assert chunks[-1].tool_calls == out.tool_calls
    return out


@pytest.mark.parametrize("calls", JSON_FORMATS, ids=range(len(JSON_FORMATS)))
def test_a_calls_name_comes_first_and_each_character_of_its_arguments_at_once(calls):
    arguments = {"a": ['}"{', "\\", {"b": None}], "c": 1.5, "d": '<tool_call>\n{"name": "x", "arguments": {}}'}
    written = [ToolCall("a1b2c3d4e", name, arguments) for name in ("one", "two")[: 1 + bool(calls.separator)]]
    for spelling in range(len(calls.spellings)):
        parts = parse(ReplyFormat(calls=calls), calls.write(written, spelling))
        found = parts[-1].tool_calls
        assert [(call.name, call.arguments) for call in found] == [(call.name, arguments) for call in written]
        expected = [
            delta
            for number, call in enumerate(found)
            for delta in [(number, "", call.id, call.name), *((number, each, "", "") for each in json.dumps(arguments))]
        ]
        assert [part.call_deltas for part in parts if part.call_deltas] == [(delta,) for delta in expected]
        assert len({call.id for call in found}) == len(found)


@pytest.mark.parametrize("kind", ["", " json", " <|constrain|>json", "<|constrain|> JSON ", " code"])
@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("<|channel|>final", ("{}", "", [])),
        ("<|channel|>commentary", ("{}", "", [])),
        ("<|channel|>analysis", ("", "{}", [])),
        ("<|channel|>analysis to=python", ("", "{}", [])),
        (" to=user<|channel|>final", ("{}", "", [])),
        ("<|channel|>commentary to=functions.save", ("", "", ["save"])),
        ("<|channel|>analysis to=functions.save", ("", "", ["save"])),
        (" to=functions.save<|channel|>commentary", ("", "", ["save"])),
    ],
)
def test_no_part_of_a_gpt_oss_header_is_text(header, kind, expected):
    for before in "", "<|channel|>analysis <|constrain|>text<|message|><|end|><|start|>assistant":
        reply = f"{before}{header}{kind}<|message|>{{}}"
        for pieces in [reply], reply:
            parts = parse(GPT_OSS, pieces)
            text, reasoning = "".join(part.text for part in parts), "".join(part.reasoning for part in parts)
            assert (text, reasoning, [call.name for call in parts[-1].tool_calls]) == expected


def test_a_header_that_is_cut_short_is_dropped_and_one_without_end_is_text():
    assert not any(part.text or part.cut_call for part in parse(GPT_OSS, "<|channel|>final <|constrain|>js"))
    endless = "to=" + "a" * 300 + "<|message|>"
    for pieces in [endless], endless:
        assert "".join(part.text for part in parse(GPT_OSS, pieces)) == endless


@pytest.mark.parametrize(
    ("stop", "text"), [("\n\n", "A fish."), ("fins", "A fish.\n\nMore?"), (">", "A fish.\n\nMore?"), ("is", "A f")]
)
def test_a_stop_string_ends_the_text_and_not_the_reasoning(thinker, stop, text):
    out = chat(thinker, THOUGHT + "A fish.\n\nMore?", stop=stop)
    assert (out.reasoning, out.text, out.finish_reason) == ("It is small.\n\nIt has fins.", text, "stop")
    assert "More" in text or "M" not in thinker.tokenizer.decode(out.tokens)  # it stopped at once


@pytest.mark.parametrize("stop", ["\n", '"', "<", ". ", "a."])
def test_a_stop_string_leaves_a_call_whole(thinker, stop):
    out = chat(thinker, f"{THOUGHT}So.\n{CALL}", tools=TOOLS, stop=stop)
    assert (out.text, out.finish_reason) == ("So.", "tool_calls")
    assert [call.arguments for call in out.tool_calls] == [{"text": "a.\n b"}]


def test_a_call_that_is_cut_short_stays_in_the_text_and_the_deltas(thinker):
    written = CALL[: CALL.index("a.")]
    length = len(thinker.tokenizer.encode(written, add_special_tokens=False))
    out = chat(thinker, CALL, tools=TOOLS, stop='"', max_tokens=length)
    assert (out.text, out.tool_calls, out.finish_reason) == (written, [], "length")
    assert [(call.name, call.arguments) for call in out.call_deltas] == [("save", '{"text": "')]


@pytest.mark.parametrize(
    ("reply", "options", "text"),
    [
        (THOUGHT + "A fish <b>\n\n", {}, "A fish <b>\n\n"),
        (THOUGHT + "A <to \n<b\n" + CALL, {"tools": TOOLS}, "A <to \n<b"),
        (THOUGHT + "A?! A?!! B", {"stop": "?!!"}, "A?! A"),
        (THOUGHT, {"max_tokens": 5}, ""),
    ],
    ids=["text", "call", "stop", "cut"],
)
def test_the_texts_logprobs_spell_it(thinker, reply, options, text):
    out = chat(thinker, reply, **options)
    assert out.text == thinker.tokenizer.decode([entry.token for entry in out.text_logprobs]) == text
    assert [entry.token for entry in out.logprobs] == out.tokens


def test_a_token_with_a_characters_first_bytes_goes_with_that_character():
    parser, tokens = ReplyParser(ReplyFormat(THINK)), TextTokens()
    pieces = ["<think>", "", "日", "</think>", "\n", "", "", "本", " a", ""]
    parts = [(piece, parser.push(piece)) for piece in pieces]
    assert [index for piece, part in parts for index in tokens.push(piece, part.spans, part.text)] == [5, 6, 7, 8]
