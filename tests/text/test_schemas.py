"""What a schema allows, in a reply's text and in a call's arguments. jsonschema is the reference."""

import itertools
import json
import re

import jsonschema
import numpy as np
import pydantic
import pytest

import npgpt
from npgpt import InvalidRequest
from npgpt.text import constraints, matchers, schema_check
from npgpt.text.reply_parser import HARMONY, HERMES, REASONING_FORMATS, ReplyFormat, ReplyParser, ToolCall
from npgpt.text.tools import check_tools
from tests.support.chats import CHATML, chat_llama, wanting
from tests.text.tool_cases import JSON_FORMATS, SWITCH, WEATHER, allows, constraints_of, tiny_tokenizer

INTEGER, NUMBER, STRING = ({"type": kind} for kind in ("integer", "number", "string"))


def record(required="", **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def function(parameters, **more):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, **more}}]


def call(arguments, call_format=HERMES):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call_format.write([ToolCall("a1b2c3d4e", "f", {"?": 0})]).replace('{"?": 0}', text)


def takes(parameters, arguments, call_format=HERMES):
    tools = check_tools(function(parameters), "required")
    return allows(tiny_tokenizer(True), ReplyFormat(calls=call_format), tools, call(arguments, call_format))


def compact(value):
    return json.dumps(value, separators=(",", ":"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = "{# <marker> #}" + CHATML
    folder = chat_llama(tmp_path_factory.mktemp("schemas") / "llama", template, ["<b>", "</b>", "<marker>"], False)
    with npgpt.load(folder, backend="numpy") as loaded:
        yield loaded


def as_text(model, schema, text):
    return model.chat(**wanting(model, text, json_schema=schema)).text


def as_call(model, parameters, arguments, **more):
    (made,) = model.chat(**wanting(model, call(arguments), tools=function(parameters, **more))).tool_calls
    return made.arguments


@pytest.mark.parametrize("call_format", JSON_FORMATS, ids=range(len(JSON_FORMATS)))
def test_arguments_come_in_any_order_and_once_each(call_format):
    schema = record("b", a=INTEGER, b=INTEGER, c=INTEGER)
    for keys in (keys for count in range(4) for keys in itertools.product("abcx", repeat=count)):
        text = "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"
        valid = "b" in keys and "x" not in keys and len(set(keys)) == len(keys)
        assert takes(schema, text, call_format) == valid, text


POINT = record("y", x=INTEGER, y=INTEGER) | {"additionalProperties": False}
DEFS = {"$defs": {"a/point": POINT, "word": STRING}}
TO_POINT = {"$ref": "#/$defs/a~1point"}
YX, XY = {"y": 1, "x": 2}, {"x": 1, "y": 2}
VALUES = [YX, XY, {"x": 1}, {"y": "s"}, {"y": 1}, {"z": 1, **YX}, {}, None, "s", {"k": YX}, {"k": {"x": 1}}]
VALUES += [[], [YX], [XY, YX], [YX] * 3, [{"x": 1}], ["s"]]


@pytest.mark.parametrize(
    "inner",
    [
        POINT,
        POINT | {"type": ["object", "null"]},
        {key: value for key, value in POINT.items() if key != "type"},
        POINT | {"additionalProperties": INTEGER},
        POINT | {"properties": {"x": False, "y": INTEGER}},
        TO_POINT | {"description": "A point"},
        TO_POINT | {"required": ["x"]},
        {"allOf": [TO_POINT]},
        {"allOf": [record("x", x=INTEGER), record("y", y=INTEGER)]},
        {"anyOf": [TO_POINT, {"type": "null"}]},
        {"oneOf": [TO_POINT, STRING]},
        record(x=INTEGER, y=INTEGER) | {"anyOf": [{"required": ["x"]}, {"required": ["y"]}]},
        {"type": "array", "items": TO_POINT},
        {"type": "array", "items": POINT, "minItems": 1, "maxItems": 2},
        {"type": "array", "items": POINT, "maxItems": 1},
        {"type": "array", "prefixItems": [{"$ref": "#/$defs/word"}], "items": False},
        {"type": "object", "additionalProperties": TO_POINT},
    ],
    ids=compact,
)
def test_a_nested_value_is_allowed_in_any_order_just_if_it_is_valid(inner):
    schema = record(first=INTEGER, value=inner) | DEFS
    for value in VALUES:
        arguments = {"value": value, "first": 1}
        assert takes(schema, arguments) == jsonschema.Draft202012Validator(schema).is_valid(arguments), value


def test_a_schema_may_refer_to_itself():
    schema = record("a", a=INTEGER, next={"$ref": "#"})
    assert takes(schema, {"next": {"next": {"a": 1}, "a": 2}, "a": 3})
    assert not takes(schema, {"next": {"next": {"a": 1}}, "a": 3})


@pytest.mark.parametrize(
    "extended",
    [
        {"allOf": [{"$ref": "#/$defs/base"}, record("b", b=INTEGER)]},
        {"allOf": [{"$ref": "#/$defs/alias"}, {"$ref": "#/$defs/more"}]},
        record("b", b=INTEGER) | {"$ref": "#/$defs/base"},
        record("b", b=INTEGER) | {"anyOf": [{"$ref": "#/$defs/base"}]},
    ],
    ids=compact,
)
def test_a_definition_stays_open_only_if_another_schema_adds_to_it(extended):
    defs = {"base": record("a", a=INTEGER), "more": record("b", b=INTEGER), "alias": {"$ref": "#/$defs/base"}}
    schema = record(v=extended, w={"allOf": [{"$ref": "#/$defs/own"}]}) | {"$defs": defs | {"own": record(a=INTEGER)}}
    assert takes(schema, {"v": {"a": 1, "b": 2}, "w": {"a": 1}})
    assert not takes(schema, {"v": {"b": 2}}) and not takes(schema, {"w": {"a": 1, "b": 2}})


def test_a_schemas_limit_counts_characters_and_not_their_escapes():
    schema = record(a=INTEGER) | {"description": "日" * 199_000}
    assert takes(schema, {"a": 1})
    assert allows(tiny_tokenizer(True), None, check_tools(None, None), '{"a":1}', json_schema=schema)
    with pytest.raises(InvalidRequest, match=r"has 201,\d+ characters"):
        takes(schema | {"title": "日" * 2000}, {"a": 1})


def test_any_text_may_name_a_property():
    arguments = dict.fromkeys(['a"b', "c\\", "é🙂", "\n", "", "$id", "%json /"], 1)
    assert takes(record(**dict.fromkeys(reversed(arguments), INTEGER)), arguments)


def test_a_property_that_allows_no_value_leaves_the_others_usable():
    schema = record(a=INTEGER, b={"enum": []})
    assert takes(schema, {"a": 1}) and not takes(schema, {"b": 1})


@pytest.mark.parametrize("count", [64, 300])
def test_many_properties_come_in_any_order(count):
    names = [f"p{index}" for index in range(count)]
    schema = record(names[-2:], **dict.fromkeys(names, INTEGER))
    assert takes(schema, dict.fromkeys(reversed(names), 1))
    assert not takes(schema, dict.fromkeys(names[:-1], 1))


def test_a_repeat_among_very_many_properties_is_refused_at_the_end(model):
    with pytest.raises(InvalidRequest, match="repeats a property"):
        as_call(model, record(**{f"p{index}": {} for index in range(70)}), '{"p69": 1, "p69": 2}')


def test_only_a_tool_with_no_parameters_takes_no_arguments():
    assert takes({"type": "object"}, {"any": [1]})
    for parameters in None, {}, record():
        assert takes(parameters, {}) and not takes(parameters, {"any": 1})


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_calls_and_not_the_prompt(mode):
    nested = {"allowed_tools": {"mode": mode, "tools": [{"type": "function", "function": {"name": "switch"}}]}}
    flat = {"mode": mode, "tools": [{"type": "function", "name": "switch"}]}
    for choice in nested, flat:
        tools = check_tools([WEATHER, SWITCH], {"type": "allowed_tools", **choice})
        assert (len(tools.definitions), list(tools.schemas), tools.required) == (2, ["switch"], mode == "required")


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("kind", ["", " json", " <|constrain|>json", "<|constrain|>json", " <|constrain|> JSON"])
def test_the_grammar_and_the_parser_agree_on_gpt_oss_headers(kind, special):
    tokenizer, tools = tiny_tokenizer(special), check_tools(function(record(a=INTEGER)), "auto")
    reply_format = ReplyFormat(REASONING_FORMATS[0], HARMONY)
    thought, remark = (
        f"<|channel|>{name}<|message|>Hm.<|end|><|start|>assistant" for name in ("analysis", "commentary")
    )
    answer = f"{thought}<|channel|>final{kind}<|message|>12"
    assert allows(tokenizer, reply_format, tools, answer) and allows(
        tokenizer, reply_format, tools, answer, json_schema={}
    )
    assert ReplyParser(reply_format).finish(answer).text == "12"
    for head in "<|channel|>commentary to=functions.f", " to=functions.f<|channel|>commentary":
        for before in "", thought, thought + remark:
            reply = f'{before}{head}{kind}<|message|>{{"a": 1}}'
            assert allows(tokenizer, reply_format, tools, reply)
            assert not allows(tokenizer, reply_format, tools, reply.replace("1", "[]"))
            assert [each.arguments for each in ReplyParser(reply_format).finish(reply).tool_calls] == [{"a": 1}]


def test_text_under_a_pattern_cannot_pass_for_a_call(model):
    with pytest.raises(InvalidRequest, match="reads as a tool call"):
        model.chat(**wanting(model, call({"x": 1}), tools=function({}), regex="(?s:.*)"))


def test_with_no_tool_allowed_a_reply_is_text():
    tools = check_tools(function({}), {"type": "allowed_tools", "mode": "auto", "tools": []})
    replies = "Hi", call({})
    assert [allows(tiny_tokenizer(True), ReplyFormat(calls=HERMES), tools, each) for each in replies] == [True, False]


@pytest.mark.parametrize(
    ("inner", "start", "expected"),
    [
        (INTEGER, "-", "-" + "3" * 20),
        (INTEGER | {"minimum": 1}, "", "3" * 20),
        (NUMBER | {"minimum": 0, "maximum": 1}, "0.", "0." + "3" * 24),
        (NUMBER, "1e-", "1e-333"),
        (NUMBER, "1e", "1e33"),  # one more would be infinite
        ({}, "", "3" * 20),
    ],
)
def test_a_number_that_runs_away_is_ended(model, inner, start, expected):
    schema, number = record("n", n=inner), start + "3" * 90
    assert as_text(model, schema, '{"n":' + number) == f'{{"n":{expected}}}'
    assert as_text(model, inner, number) == expected
    assert as_call(model, schema, '{"n": ' + number) == {"n": json.loads(expected)}


def test_any_64_bit_number_fits_and_other_digits_are_free(model):
    digits = "3" * 40
    numbers = compact([2**64 - 1, -(2**63), 1.7976931348623157e308, 5e-324, 0.00012345678901234567, f"a: {digits}"])
    assert as_text(model, {"type": "array"}, numbers) == numbers
    assert as_text(model, STRING | {"pattern": "^a:[0-9]+$"}, f'"a:{digits}"') == f'"a:{digits}"'
    for pattern in {}, {"regex": "[0-9]+"}:
        assert model.chat(**wanting(model, digits, tools=[SWITCH], **pattern)).text == digits


@pytest.mark.parametrize(
    ("inner", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True}, [1, True, {"a": 1}], [{"a": 1, "b": 2}, {"b": 2, "a": 1.0}]),
        ({"type": "object", "propertyNames": {"pattern": "^[a-z]+$"}}, {"ab": 1}, {"a1": 1}),
        ({"not": {"const": 3}}, 4, 3),
        ({"oneOf": [INTEGER, NUMBER | {"multipleOf": 0.01}]}, 0.07, 2),
        (record(a={}) | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
        ({"not": {"patternProperties": {"^x": STRING}, "additionalProperties": False}}, {"y": "s"}, {"x": "s"}),
        ({"type": "array", "items": [INTEGER], "contains": STRING}, [1, "s"], [1]),
        ({"not": {"pattern": "^(a+)+$"}}, "a" * 60 + "\x7f", "aaa"),  # `re` would never finish
    ],
)
def test_what_no_mask_enforces_is_checked_at_the_end(model, inner, good, bad):
    schema = record("v", v=inner) | {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    assert json.loads(as_text(model, schema, compact({"v": good}).replace("\x7f", r"\u007f"))) == {"v": good}
    with pytest.raises(InvalidRequest, match=r"the output breaks \w+ in the JSON Schema.* at \$\.v"):
        as_text(model, schema, compact({"v": bad}))
    with pytest.raises(InvalidRequest, match=r"the output breaks \w+ in the parameters of 'f'"):
        as_call(model, schema, {"v": bad})
    assert as_call(model, schema, json.dumps({"v": good})) == {"v": good}
    with pytest.raises(InvalidRequest, match="can't be used"):
        as_text(model, {"schema": schema, "strict": True}, "")
    with pytest.raises(InvalidRequest, match="can't be used"):
        as_call(model, schema, {}, strict=True)


@pytest.mark.parametrize("call_format", JSON_FORMATS, ids=range(len(JSON_FORMATS)))
def test_each_call_is_checked_in_every_format(call_format):
    tokenizer = tiny_tokenizer(True)
    tools = check_tools(function(record(v={"not": {"const": 3}})), "required")
    calls = [ToolCall("a1b2c3d4e", "f", {"v": value}) for value in ((3, 4) if call_format.separator else (3,))]
    matcher = constraints_of(tokenizer).compile(ReplyFormat(calls=call_format), tools).matcher()
    for token in tokenizer.encode(call_format.write(calls), add_special_tokens=False):
        matcher.accept(token)
    with pytest.raises(InvalidRequest, match="breaks not"):
        matcher.finish()


@pytest.mark.parametrize(
    ("inner", "good"),
    [
        (INTEGER | {"multipleOf": 86_400_000}, 172_800_000),
        ({"allOf": [NUMBER | {"multipleOf": 997}, {"multipleOf": 99_991}]}, 997 * 99_991),
        ({"multipleOf": 9973, "anyOf": [NUMBER | {"multipleOf": 997}]}, 997 * 9973),
    ],
)
def test_a_multiple_that_llguidance_would_compile_for_minutes_is_checked_at_the_end(model, inner, good):
    schema = record("v", v=inner)
    assert as_text(model, schema, compact({"v": good})) == compact({"v": good})
    assert as_call(model, schema, {"v": good}) == {"v": good}
    with pytest.raises(InvalidRequest, match="breaks multipleOf"):
        as_call(model, schema, {"v": good + 997})
    with pytest.raises(InvalidRequest, match="multipleOf is over the limit of 100,000"):
        as_call(model, schema, {"v": good}, strict=True)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("keyword", ["const", "enum", "default", "examples"])
def test_a_multiple_in_a_literal_is_data(model, keyword, strict):
    value = {"rule": {"multipleOf": 86_400_000}}
    schema = record("v", v={"type": "object", keyword: value if keyword in ("const", "default") else [value]})
    jsonschema.validate({"v": value}, schema)
    assert as_call(model, schema, {"v": value}, strict=strict) == {"v": value}


@pytest.mark.parametrize("top", [{}, {"$id": "urn:top"}])
def test_a_literal_stays_data_beside_a_definition_with_its_keywords_name(model, top):
    value = {"multipleOf": 86_400_000}
    schema = top | record("v", v={"$ref": "#/$defs/const"}) | {"$defs": {"const": {"const": value}}}
    jsonschema.validate({"v": value}, schema)
    assert as_call(model, schema, {"v": value}, strict=True) == {"v": value}


@pytest.mark.parametrize(
    "holding",
    [
        lambda inner: record(const=inner),
        lambda inner: record(const=inner) | {"$ref": "#/properties"},
        lambda inner: {"const": inner, "$ref": "#/c%6Fnst"},
        lambda inner: record(v={"$id": "urn:v", "examples": [inner], "$ref": "#/examples/0"}),
        lambda inner: {"$id": "urn:top", "default": inner, "$ref": "urn:top#/default"},
        lambda inner: {"default": inner, "other": {"$anchor": "a", "$ref": "#/default"}, "$ref": "#a"},
    ],
)
def test_a_multiple_that_only_looks_like_a_literal_is_counted(holding):
    masked = matchers.SchemaMasks()._without_costly_steps(holding(INTEGER | {"multipleOf": 100_001}))
    assert masked == holding(INTEGER)


@pytest.mark.parametrize("value", [{"$schema": "urn:a"}, {"unevaluatedProperties": 1, "patternProperties": 2}])
def test_the_check_at_the_end_takes_a_literal_as_it_is(model, value):
    schema = record("v", v={"type": "object", "not": {"const": value}})
    reference = jsonschema.Draft202012Validator(schema)
    assert reference.is_valid({"v": {}}) and not reference.is_valid({"v": value})
    assert as_call(model, schema, {"v": {}}) == {"v": {}}
    with pytest.raises(InvalidRequest, match="breaks not"):
        as_call(model, schema, {"v": value})


def test_multiples_of_different_values_are_counted_apart(model):
    optional = {"anyOf": [INTEGER | {"multipleOf": 1024}, {"type": "null"}], "default": None}
    schema, good = record(ms=INTEGER | {"multipleOf": 1000}, size=optional), {"ms": 3000, "size": 2048}
    assert as_call(model, schema, good, strict=True) == good
    assert not takes(schema, {"ms": 3001}) and not takes(schema, {"size": 2049})


def test_multiples_that_are_alternatives_are_counted_together():
    schema = {"anyOf": [INTEGER | {"multipleOf": step} for step in (997, 991)]}
    assert matchers.SchemaMasks().masked("it", schema, False) == ({"anyOf": [schema["anyOf"][0], INTEGER]}, False)


def test_usual_multiples_are_masked_and_all_tools_share_their_limit(monkeypatch):
    schema = record(a={"multipleOf": 0.25}, b={"multipleOf": 60})
    assert takes(schema, {"a": 0.75, "b": 120}) and not takes(schema, {"a": 0.7}) and not takes(schema, {"b": 61})
    monkeypatch.setattr(matchers, "MAX_REMAINDERS", 150)
    tools = check_tools([{"function": {"name": name, "parameters": schema}} for name in "fg"], None)
    assert list(constraints_of(tiny_tokenizer(True)).compile(ReplyFormat(calls=HERMES), tools).checks) == ["g"]


def test_a_value_that_a_stop_token_cuts_is_not_checked(model):
    comma = model.tokenizer.encode(",", add_special_tokens=False)
    options = wanting(model, "[1,1]", json_schema={"uniqueItems": True}, stop_token_ids=comma)
    assert model.chat(**options).text == "[1"


def test_an_unknown_format_is_an_annotation(model):
    assert as_text(model, STRING | {"format": "path"}, '"a"') == '"a"'


def test_the_check_reads_no_other_document(model, tmp_path):
    (other := tmp_path / "other.json").write_text("false")
    with pytest.raises(InvalidRequest, match=r"can't be checked.*Unresolvable"):
        as_text(model, {"not": {"$dynamicRef": other.as_uri()}}, "1")
    with pytest.raises(InvalidRequest, match="can't be used"):
        as_text(model, {"not": {"$ref": other.as_uri()}}, "1")


def test_a_check_that_would_never_end_is_stopped(model, monkeypatch):
    monkeypatch.setattr(schema_check, "MAX_SECONDS", 0.01)
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    levels = {str(n): dialect | {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)} | {"40": {}}
    with pytest.raises(InvalidRequest, match=r"limit of 0\.01 seconds"):
        as_text(model, {"not": {"$ref": "#/$defs/0"}, "$defs": levels}, "1")


def test_property_names_that_limit_nothing_pass_even_if_strict(model):
    stock = {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}
    schema, value = record(propertyNames=STRING, v={"items": stock}), {"propertyNames": "s", "v": [{"pears": 4}]}
    assert as_text(model, {"schema": schema, "strict": True}, compact(value)) == compact(value)
    assert as_call(model, schema, value, strict=True) == value


def test_a_pydantic_class_gets_only_its_fields(model):
    class Author(pydantic.BaseModel):
        name: str

    class Book(pydantic.BaseModel, extra="allow"):
        notes: dict[str, int]
        author: Author

    free = '{"notes":{"a":1},"author":{"name":"Ann"},"mood":1}'
    assert as_text(model, Book, free) == free
    assert "mood" not in as_text(model, Book, '{"notes":{},"author":{"name":"Ann","mood":1}}')
    assert as_text(model, Author, '{"name":"Ann","mood":1}') == '{"name":"Ann"}'


def test_an_added_token_that_marks_nothing_is_text(model):
    for regex in "<b>(yes|no)</b>", ".*":
        out = model.chat(**wanting(model, "<b>yes</b>", regex=regex))
        assert out.text == "<b>yes</b>" and {300, 301} <= set(out.tokens)
    assert as_text(model, STRING, '"<b>"') == '"<b>"'
    assert as_call(model, record(v=STRING), {"v": "<b>"}) == {"v": "<b>"}


@pytest.mark.parametrize("marker", ["<marker>", "<|im_start|>", "<|im_end|>"])
def test_a_marker_is_never_text_but_a_pattern_may_spell_it(model, marker):
    token = model.tokenizer.token_id(marker)
    out = model.chat(**wanting(model, f"a{marker}b", regex=re.escape(f"a{marker}b")))
    assert out.text == f"a{marker}b" and token not in out.tokens
    assert token not in model.chat(**wanting(model, f"a{marker}b", regex=".*b") | {"max_tokens": 5}).tokens


def test_a_long_forced_text_is_encoded_once(monkeypatch):
    tokenizer, asked, forced = tiny_tokenizer(True), [], constraints._forced
    monkeypatch.setattr(constraints, "_forced", lambda *given: asked.append(1) or forced(*given))
    matcher, tokens = constraints_of(tokenizer).compile(regex="a{5000}").matcher(), []
    for _ in range(100):
        matcher.mask(logits := np.zeros(tokenizer.vocab_size, np.float32))
        assert np.flatnonzero(logits == 0).tolist() == matcher.forced_tokens()[:1]
        tokens.append(int(logits.argmax()))
        matcher.accept(tokens[-1])
    assert len(asked) == 1 and set(tokenizer.decode(tokens)) == {"a"}


def test_a_complete_call_is_checked_though_the_token_limit_ends_the_reply(model):
    options = wanting(model, call({"v": 3}), tools=function(record(v={})))
    options["max_tokens"] = len(model.chat(**options).tokens) - 2
    assert model.chat(**options).finish_reason == "length"
    tools = function(record(v={"not": {"const": 3}}))
    with pytest.raises(InvalidRequest, match="breaks not"):
        model.chat(**wanting(model, call({"v": 3}), tools=tools) | {"max_tokens": options["max_tokens"]})
