"""The parser and the grammar of replies. The replies are written as each family's chat template writes them."""

import json

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npgpt import InvalidRequest
from npgpt.text.reply_parser import (
    BRACKETS,
    CALL_FORMATS,
    CHANNELS,
    GEMMA,
    GRANITE,
    HARMONY,
    HERMES,
    LFM2,
    LFM3,
    LLAMA,
    MISTRAL,
    OLMO,
    QWEN_XML,
    REASONING_FORMATS,
    RESPONSE,
    THINK,
    THOUGHT,
    ReplyFormat,
    ReplyParser,
)
from npgpt.text.tools import check_tools
from tests.text.tool_cases import END, MARKERS, SWITCH, WEATHER, allows, constraints_of, tiny_tokenizer, tool

QWEN, GPT_OSS = ReplyFormat(THINK, HERMES), ReplyFormat(CHANNELS, HARMONY)
PLAIN_LLAMA = ReplyFormat(calls=LLAMA)
AUTO, REQUIRED = (check_tools([WEATHER, SWITCH], choice) for choice in ("auto", "required"))

OSLO, ON = ("weather", {"city": 'Ø"}'}), ("switch", {"on": True})
A, B = '{"city": "Ø\\"}"}', '{"on": true}'
CALL_A = f'<tool_call>\n{{"name": "weather", "arguments": {A}}}\n</tool_call>'
CALL_B = f'<tool_call>\n{{"name": "switch", "arguments": {B}}}\n</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
XML_A = '<tool_call>\n<function=weather>\n<parameter=city>\nØ"}\n</parameter>\n</function>\n</tool_call>'
XML_B = "<tool_call>\n<function=switch>\n<parameter=on>\nTrue\n</parameter>\n</function>\n</tool_call>"
GEMMA_A = '<|tool_call>call:weather{city:<|"|>Ø"}<|"|>}<tool_call|>'
GEMMA_B = "<|tool_call>call:switch{on:true}<tool_call|>"
QWEN_35, GEMMA_4 = ReplyFormat(THINK, QWEN_XML, "reasoning", AUTO.schemas), ReplyFormat(THOUGHT, GEMMA)

REPLIES = [  # the format and the reply, then its text, its reasoning and its calls
    (QWEN, " a < b <tool <think> \n", " a < b <tool <think> \n", "", []),
    (QWEN, "<think>\nOne\n\ntwo\n</think>\n\nYes.", "Yes.", "One\n\ntwo", []),
    (QWEN, f"<think>\n\n</think>\n\nWait.\n{CALL_A}\n{CALL_B}", "Wait.", "", [OSLO, ON]),
    (QWEN, CALL_B, "", "", [ON]),
    (QWEN, f"<think>Use <tool_call></tool_call> tags.</think>{CALL_B}", "", "Use <tool_call></tool_call> tags.", [ON]),
    (ReplyFormat(THINK, HERMES, "reasoning"), f"Hm.\n</think>\n\n{CALL_A}", "", "Hm.", [OSLO]),
    (PLAIN_LLAMA, f'{{"name": "weather", "parameters": {A}}}', "", "", [OSLO]),
    (PLAIN_LLAMA, f'<|python_tag|>{{"name": "switch", "parameters": {B}}}', "", "", [ON]),
    (PLAIN_LLAMA, f'{{"type": "function", "name": "switch", "parameters": {B}}}', "", "", [ON]),
    (PLAIN_LLAMA, '{"names": []} or {"name": "switch"}', '{"names": []} or {"name": "switch"}', "", []),
    (ReplyFormat(calls=MISTRAL[0]), f'[TOOL_CALLS] [{{"name": "switch", "arguments": {B}}}]', "", "", [ON]),
    (
        ReplyFormat(calls=MISTRAL[1]),
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {A}, "id": "a1b2c3d4e"}}, '
        f'{{"name": "switch", "arguments": {B}}}]',
        *("", "", [OSLO, ON]),
    ),
    (ReplyFormat(calls=MISTRAL[2]), f"So[TOOL_CALLS]switch[CALL_ID]a1b2c3d4e[ARGS]{B}", "So", "", [ON]),
    (
        ReplyFormat(BRACKETS, MISTRAL[3]),
        f"[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{A}[TOOL_CALLS]switch[ARGS]{B}",
        *("", "Hm.", [OSLO, ON]),
    ),
    (GPT_OSS, f"{ANALYSIS}<|channel|>final<|message|>Yes to=functions.", "Yes to=functions.", "Hm.", []),
    (GPT_OSS, f"{ANALYSIS}<|channel|>commentary to=functions.switch <|constrain|>json<|message|>{B}", "", "Hm.", [ON]),
    (GPT_OSS, f" to=functions.weather<|channel|>commentary json<|message|>{A}", "", "", [OSLO]),
    (QWEN_35, f"Hm.\n</think>\n\nWait.\n\n{XML_A}\n{XML_B}", "Wait.", "Hm.", [OSLO, ON]),
    (ReplyFormat(calls=LFM3), f"{XML_A}\n\n{XML_B.replace('True', 'true')}", "", "", [OSLO, ON]),
    (GEMMA_4, f"<|channel>thought\nHm.\n<channel|>{GEMMA_A}{GEMMA_B}", "", "Hm.", [OSLO, ON]),
    (GEMMA_4, "<|turn>model\n<|channel>thought\n<channel|>Yes.", "Yes.", "", []),
    (
        ReplyFormat(THINK, LFM2),
        """<think>Hm.</think><|tool_call_start|>[weather(city='Ø"}'), switch(on=True)]<|tool_call_end|>""",
        *("", "Hm.", [OSLO, ON]),
    ),
    (
        ReplyFormat(calls=OLMO),
        '<function_calls>weather(city="Ø\\"}")\nswitch(on=true)</function_calls>',
        *("", "", [OSLO, ON]),
    ),
    (ReplyFormat(calls=GRANITE), f'<|tool_call|>[{{"name": "switch", "arguments": {B}}}]', "", "", [ON]),
]
UNCONSTRAINED = [
    (ReplyFormat(RESPONSE), "<think>Hm.</think><response>Yes.</response>", "Yes.", "Hm.", []),
    (QWEN_35, f"</think>{XML_B}\n{XML_A[:50]}", XML_A[11:50], "", [ON]),
    (GEMMA_4, GEMMA_B.replace("true", "[1 2]"), GEMMA_B.replace("true", "[1 2]"), "", []),
    (QWEN, "<think>\nHm </thi", "", "Hm </thi", []),
    (QWEN, f"So\n{CALL_A[:45]}", f"So\n{CALL_A[:45]}", "", []),
    (QWEN, f"{CALL_B}\n{CALL_A[:50]}", CALL_A[11:50], "", [ON]),
    (QWEN, CALL_B.replace("true", "1e999"), CALL_B.replace("true", "1e999"), "", []),
]


def parse(reply_format, pieces):
    parser = ReplyParser(reply_format)
    parts = [*map(parser.push, pieces), parser.finish("", "context")]
    calls = [(call.name, call.arguments) for part in parts for call in part.tool_calls]
    return "".join(part.text + part.cut_call for part in parts), "".join(part.reasoning for part in parts), calls


@pytest.mark.parametrize("case", REPLIES + UNCONSTRAINED, ids=lambda case: case[1][:30])
def test_a_reply_is_read_the_same_wherever_it_is_cut(case):
    reply_format, reply, *expected = case
    for pieces in [[reply], list(reply), *([reply[:cut], reply[cut:]] for cut in range(len(reply)))]:
        assert list(parse(reply_format, pieces)) == expected


FRAGMENTS = [
    *MARKERS,
    ANALYSIS,
    "<|channel|>final<|message|>",
    CALL_A,
    XML_A,
    GEMMA_A,
    '{"name": "',
    "f(a='",
    "<",
    " ",
    "\n",
    "a",
]
FORMATS = st.builds(ReplyFormat, st.sampled_from([None, *REASONING_FORMATS]), st.sampled_from([None, *CALL_FORMATS]))


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(FORMATS, st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join), st.integers(1, 7))
def test_any_text_is_read_the_same_in_pieces(reply_format, reply, size):
    pieces = [reply[start : start + size] for start in range(0, len(reply), size)]
    assert parse(reply_format, pieces) == parse(reply_format, [reply])


def test_text_is_held_back_only_while_a_marker_may_follow():
    parser = ReplyParser(QWEN)
    assert [parser.push(piece).text for piece in ("Hi", " <", "b> ", "<tool_", "call>")] == ["Hi", "", " <b>", "", ""]


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("case", REPLIES[1:], ids=lambda case: case[1][:30])
def test_the_grammar_allows_each_reply_but_requires_a_call_if_asked(case, special):
    reply_format, reply, text, _, calls = case
    assert allows(tiny_tokenizer(special), reply_format, AUTO, reply)
    assert allows(tiny_tokenizer(special), reply_format, REQUIRED, reply) == (bool(calls) and not text)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    "reply",
    [
        CALL_B.replace("switch", "other"),
        CALL_B.replace("true", "1"),
        CALL_B.replace("true", 'true, "more": 1'),
        CALL_B.replace('"on": true', ""),
        f"So {CALL_B} and more",
        "<think>Hm.</think>So <tool_call> what",
        "<think>Hm.",
    ],
)
def test_the_grammar_refuses_what_is_no_call_of_a_tool(reply, special):
    assert not allows(tiny_tokenizer(special), QWEN, AUTO, reply)


def test_a_named_tool_is_called_once():
    named = check_tools([WEATHER, SWITCH], {"type": "function", "function": {"name": "switch"}})
    allowed = [allows(tiny_tokenizer(True), QWEN, named, reply) for reply in (CALL_B, CALL_A, f"{CALL_B}\n{CALL_B}")]
    assert allowed == [True, False, False]


@pytest.mark.parametrize(
    ("reply_format", "opening", "call"),
    [
        (QWEN, "<think>Hm.</think>\n\n", CALL_B),
        (PLAIN_LLAMA, "", f'{{"name": "switch", "parameters": {B}}}'),
        (
            GPT_OSS,
            f"{ANALYSIS}<|channel|>final<|message|>",
            f" to=functions.switch<|channel|>commentary json<|message|>{B}",
        ),
    ],
    ids=["qwen", "llama", "gpt-oss"],
)
def test_a_pattern_holds_the_text_and_leaves_reasoning_and_calls_free(reply_format, opening, call):
    tokenizer, schema = tiny_tokenizer(True), tool("", "", ["name"], name={"type": "string"})["function"]["parameters"]
    assert allows(tokenizer, reply_format, AUTO, opening + '{"name":"a"}', json_schema=schema)
    assert allows(tokenizer, reply_format, AUTO, call, json_schema=schema)
    assert allows(tokenizer, reply_format, AUTO, opening + "12", regex="[0-9]+")
    assert not allows(tokenizer, reply_format, AUTO, opening + "Yes", json_schema=schema)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("calls", CALL_FORMATS, ids=range(len(CALL_FORMATS)))
def test_whatever_the_grammar_allows_is_read_as_valid_calls(calls, special):
    numbers = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "maxItems": 2}
    tools = [SWITCH, tool("switch_all", "", ["ids"], ids=numbers, label={"type": "string", "maxLength": 4})]
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    tokenizer, random = tiny_tokenizer(special), np.random.default_rng(0)
    reply_format = ReplyFormat(calls=calls, schemas=schemas)
    start = constraints_of(tokenizer).compile(reply_format, check_tools(tools, "required"))
    for _ in range(5):
        matcher, tokens = start.matcher(), []
        while not matcher.done:
            logits = random.random(tokenizer.vocab_size, np.float32)
            matcher.mask(logits)
            matcher.accept(token := int(logits.argmax()))
            tokens += [token] * (token != END)
        text, _, found = parse(reply_format, [tokenizer.decode(tokens)])
        assert found and not text
        for name, arguments in found:
            jsonschema.validate(arguments, schemas[name])


def test_a_strict_schema_that_cannot_be_enforced_is_refused_with_its_tools_name():
    tag = tool("tag", "", [], tags={"type": "array", "uniqueItems": True})
    tools = check_tools([SWITCH, {"function": tag["function"] | {"strict": True}}], None)
    with pytest.raises(InvalidRequest, match=r"the parameters of 'tag' can't be used.*uniqueItems"):
        constraints_of(tiny_tokenizer(True)).compile(QWEN, tools)


@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({}, {}),
        ({"additionalProperties": True}, {"any": 1}),
        ({"required": ["unlisted"]}, {"unlisted": 1}),
        ({"properties": {"map": {"type": "object"}}}, {"map": {"any": 1}}),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, {"a": 1, "b": 2}),
        ({"$ref": "#/$defs/P", "$defs": {"P": {"properties": {"a": {}}}}}, {"a": 1}),
    ],
)
def test_a_schema_keeps_the_properties_that_it_asks_for(parameters, arguments):
    tools = check_tools([{"type": "function", "function": {"name": "switch", "parameters": parameters}}], "required")
    assert allows(tiny_tokenizer(True), QWEN, tools, CALL_B.replace(B, json.dumps(arguments)))
