"""Arguments that aren't written as JSON: what their grammars allow, and what is read. jsonschema is the reference."""

import json

import jsonschema
import numpy as np
import pytest

from npgpt import InvalidRequest
from npgpt.text.notation import ArgumentsReader
from npgpt.text.reply_parser import GEMMA, LFM2, QWEN_XML, ReplyFormat, ReplyParser, ToolCall
from npgpt.text.tools import check_tools
from tests.text.test_schemas import DEFS, INTEGER, NUMBER, POINT, STRING, TO_POINT, VALUES, compact, function, record
from tests.text.tool_cases import END, constraints_of, tiny_tokenizer

each_notation = pytest.mark.parametrize("calls", [QWEN_XML, GEMMA, LFM2], ids=["xml", "gemma", "python"])


def start(calls, schema, special=True):
    tools = check_tools(function(schema), "required")
    reply_format = ReplyFormat(calls=calls, schemas=tools.schemas)
    return constraints_of(tiny_tokenizer(special)).compile(reply_format, tools), reply_format


def read(started, arguments, special=True):
    """The arguments that a model gives by writing these, or their text. None if a mask stops it."""
    (grammar, reply_format), tokenizer = started, tiny_tokenizer(special)
    matcher, calls = grammar.matcher(), reply_format.calls
    text = arguments if isinstance(arguments, str) else calls.notation.write(arguments)
    reply = calls.write([ToolCall("", "f", {"x": 0})]).replace(calls.notation.write({"x": 0}), text)
    for token in tokenizer.encode(reply, add_special_tokens=False):
        logits = np.zeros(tokenizer.vocab_size, np.float32)
        matcher.mask(logits)
        if logits[token]:
            return None
        matcher.accept(token)
    matcher.finish()
    parser = ReplyParser(reply_format)
    parts = [*map(parser.push, reply), parser.finish("")]
    (call,) = parts[-1].tool_calls
    assert json.loads("".join(delta.arguments for part in parts for delta in part.call_deltas)) == call.arguments
    return call.arguments


TEXTS = ["", "a", "ab", "abcd", "a/b", 'it\'s \\ "é"\n🙂\n', "2024-02-29", "2024-04-31", "</parameter> <|"]
SCALARS = [0, 7, -1.5, True, False, [1, "a"], [1], {"k": [None, True, "a"]}]
SCHEMAS = [
    *({}, STRING, INTEGER | {"minimum": 1}, NUMBER, {"type": "boolean"}, {"type": ["string", "null"]}),
    *(STRING | {"minLength": 1, "maxLength": 2}, STRING | {"pattern": "^a/?b$"}, STRING | {"pattern": "b"}),
    *(STRING | {"pattern": ""}, STRING | {"pattern": "^$"}),
    *(STRING | {"format": "date"}, {"enum": ["a", "ab", TEXTS[5], 7, None, [1, "a"], {"y": 1}]}, {"const": True}),
    *(POINT, POINT | {"additionalProperties": INTEGER}, {"type": "object"}, {"type": "array"}),
    {"anyOf": [TO_POINT, {"type": "null"}]},
    {"allOf": [record("x", x=INTEGER), record("y", y=INTEGER)]},
    {"type": "array", "items": TO_POINT, "minItems": 1, "maxItems": 2},
    {"type": "array", "prefixItems": [INTEGER, {"$ref": "#/$defs/word"}], "items": False, "minItems": 2},
]


@each_notation
@pytest.mark.parametrize("inner", SCHEMAS, ids=compact)
def test_a_value_is_allowed_and_read_back_just_if_it_is_valid(calls, inner):
    schema = record(first=INTEGER, value=inner) | DEFS
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker(["date"]))
    started = start(calls, schema)
    for value in TEXTS + SCALARS + VALUES:
        arguments = {"value": value, "first": 1}
        found = read(started, arguments)
        if validator.is_valid(arguments):
            assert found == arguments
        else:  # in XML, any text may be meant as a string
            assert found is None or (calls == QWEN_XML and validator.is_valid(found)), value


@each_notation
@pytest.mark.parametrize("special", [False, True])
def test_whatever_the_grammar_allows_fits_the_schema(calls, special):
    short = STRING | {"maxLength": 3}
    properties = {"a": short, "b": {"anyOf": [short, {"type": "null"}]}, "c": STRING | {"format": "date-time"}}
    properties |= {"d:=>": {"type": "array", "items": record("e", e=short), "maxItems": 2}, "f": NUMBER}
    schema, tokenizer, random = record(properties, **properties), tiny_tokenizer(special), np.random.default_rng(0)
    first, reply_format = start(calls, schema, special)
    for _ in range(5):
        matcher, tokens = first.matcher(), []
        while not matcher.done:
            logits = random.random(tokenizer.vocab_size, np.float32)
            logits[END] = 2
            matcher.mask(logits)
            matcher.accept(token := int(logits.argmax()))
            tokens += [token] * (token != END)
        matcher.finish()
        parsed = ReplyParser(reply_format).finish(tokenizer.decode(tokens))
        assert parsed.tool_calls and not parsed.cut_call
        for call in parsed.tool_calls:
            jsonschema.validate(call.arguments, schema)


@each_notation
def test_properties_come_in_any_order_and_once_each(calls):
    started = start(calls, record("b", a=INTEGER, b=INTEGER))
    assert read(started, {"b": 1, "a": 2}) == read(started, {"a": 2, "b": 1}) == {"a": 2, "b": 1}
    twice = calls.notation.write({"b": 1, "Z": 1}).replace("Z", "b")
    assert [read(started, each) for each in ({}, {"a": 1}, {"b": 1, "c": 1}, twice)] == [None] * 4
    assert read(start(calls, {}), {}) == {}


@pytest.mark.parametrize(
    ("inner", "text", "expected"),
    [
        *((STRING, "1", "1"), (INTEGER, "1", 1), ({"$ref": "#/$defs/word"}, "null", "null"), ({}, "NaN", "NaN")),
        *(({"type": ["string", "null"]}, "None", None), ({"type": ["string", "null"]}, "1", "1"), ({}, '"a"', '"a"')),
        *(({"enum": ["1", "2"]}, "1", "1"), ({"enum": ["1", 2]}, "1", "1"), ({"enum": ["1", 2]}, "2", 2)),
        *(({"type": ["string", "integer"]}, "3.10", "3.10"), ({"type": ["string", "integer"]}, "3", 3)),
        ({"anyOf": [STRING, {"type": "array", "items": STRING}]}, "[1]", "[1]"),
        ({"anyOf": [STRING, {"type": "array", "items": STRING}]}, '["1"]', ["1"]),
        ({"anyOf": [STRING, INTEGER | {"minimum": 5}]}, "1", "1"),
    ],
)
def test_only_the_schema_tells_a_string_in_xml(inner, text, expected):
    assert read(start(QWEN_XML, record(v=inner) | DEFS), {"v": text}) == {"v": expected}


def test_pythons_literals_are_read_as_python_reads_them():
    value = ['it\'s "so"\t\\', {"a": None, "b": [True, -1e-07]}, "plain"]
    assert read(start(LFM2, record(v={})), f"(v={value!r})") == {"v": value}


@each_notation
def test_a_string_streams_as_it_is_written(calls):
    reply = calls.write([ToolCall("", "f", {"v": "one two"})])
    parser = ReplyParser(ReplyFormat(calls=calls, schemas={"f": record(v=STRING)}))
    assert parser.push(reply[: reply.index("two")]).call_deltas[0].arguments == '{"v": "one '


@each_notation
@pytest.mark.parametrize(
    ("inner", "good", "bad"),
    [
        (STRING | {"format": "ipv4"}, "1.2.3.4", "1.2"),
        (STRING | {"pattern": "^a$|^b$"}, "b", "c"),
        ({"type": "object", "patternProperties": {"^a": INTEGER}, "additionalProperties": False}, {"a": 1}, {"b": 1}),
        ({"allOf": [INTEGER | {"minimum": 1}, {"minimum": 3}]}, 3, 2),
        ({"anyOf": [INTEGER, {"enum": []}]}, 1, [1]),
    ],
)
def test_what_no_mask_holds_is_checked_at_the_end(calls, inner, good, bad):
    started = start(calls, record(v=inner))
    assert read(started, {"v": good}) == {"v": good}
    try:
        assert read(started, {"v": bad}) is None
    except InvalidRequest as error:
        assert "can be checked only at the end" in str(error)


@each_notation
def test_a_malformed_part_that_llguidance_skips_does_no_harm(calls):
    schema = record(a=INTEGER, v={"prefixItems": [{"type": 2.0}], "additionalItems": 1.5})
    assert read(start(calls, schema), {"a": 1}) == {"a": 1}


@each_notation
def test_a_number_ends(calls):
    started = start(calls, record(v=INTEGER))
    assert read(started, {"v": 10**19}) and not read(started, {"v": 10**20})


@each_notation
@pytest.mark.parametrize("special", [False, True])
def test_a_long_limit_on_a_string_is_within_the_lexers_means(calls, special):
    arguments = {"v": 'a\n</parameter <|"| b' * 12}
    started = start(calls, record(v=STRING | {"minLength": 200, "maxLength": 50_000}), special)
    assert read(started, arguments, special) == arguments


@each_notation
def test_a_schema_may_refer_to_itself(calls):
    started, nested = start(calls, record("a", a=INTEGER, next={"$ref": "#"})), {"next": {"next": {"a": 1}, "a": 2}}
    assert read(started, nested | {"a": 3}) == nested | {"a": 3}
    assert read(started, {"next": {"next": {"a": 1}}, "a": 3}) is None


def test_a_pattern_property_has_its_own_type_in_xml():
    schema = {"type": "object", "patternProperties": {"^a": STRING, "^b": INTEGER}, "required": ["a", "b"]}
    assert read(start(QWEN_XML, schema), {"a": "1", "b": 1}) == {"a": "1", "b": 1}


@each_notation
def test_a_string_of_digits_is_not_ended_as_a_number_is(calls):
    started = start(calls, record(v=STRING | {"pattern": "^[0-9]{20,22}$"}, n=INTEGER))
    assert read(started, {"v": "9" * 22}) == {"v": "9" * 22}
    assert read(started, {"v": "9" * 22, "n": 10**20}) is None


@pytest.mark.parametrize("inner", [{"enum": ["C:\\temp"]}, STRING | {"pattern": "^[^\t]*$"}])
def test_an_escape_does_not_pass_for_the_text_that_it_spells(inner):
    started = start(LFM2, record(v=inner))
    assert read(started, r"(v='C:\temp')") is None
    assert read(started, r'(v="C:\\temp")') == {"v": "C:\\temp"}


@pytest.mark.parametrize("inner", [{"type": "object"}, record(**{"a:b (c)": INTEGER})])
def test_a_python_dicts_key_may_hold_punctuation(inner):
    assert read(start(LFM2, record(v=inner)), "(v={'a:b (c)': 1})") == {"v": {"a:b (c)": 1}}


@each_notation
def test_a_string_may_hold_its_calls_markers(calls):
    arguments = {"v": calls.write([ToolCall("", "f", {})]) + "</think>", "w": "end"}
    assert read(start(calls, record(v=STRING, w=STRING), special=False), arguments, special=False) == arguments


@each_notation
def test_a_whole_reply_is_not_copied_for_each_of_its_values(calls, monkeypatch):
    copied, cut = [], ArgumentsReader._cut
    monkeypatch.setattr(ArgumentsReader, "_cut", lambda self, n: copied.append(len(self._unread)) or cut(self, n))
    arguments = {"v": list(range(3000))}
    parser = ReplyParser(ReplyFormat(calls=calls, schemas={"f": record(v={"type": "array"})}))
    assert parser.finish(calls.write([ToolCall("", "f", arguments)])).tool_calls[0].arguments == arguments
    assert max(copied) < 2000
