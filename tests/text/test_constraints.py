import json
import re

import numpy as np
import pytest

from npgpt.errors import NpgptError
from npgpt.text.constraints import Constraints
from npgpt.text.matchers import LIMITS
from npgpt.text.tokenizer import load_tokenizer
from tests.text.cases import DEFINITIONS, LEGACY_FILES

NAMES = "abcdefghijklmnopqrstuvwxyz"
SIZE = 301  # more than either tokenizer has, as in Pythia's head
SCHEMA = {
    "type": "object",
    "properties": {"age": {"type": "integer", "minimum": 1, "maximum": 30}, "pet": {"enum": ["the cat", "日本"]}},
    "required": ["age", "pet"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def constraints(request):
    files = {"tokenizer.json": json.dumps(DEFINITIONS["llama"]).encode()}
    tokenizer = load_tokenizer(LEGACY_FILES if request.param == "byte-level" else files)
    end = tokenizer.token_id("<|endoftext|>" if request.param == "byte-level" else "</s>")
    return Constraints(tokenizer, SIZE, [end])


def walk(constraints, constraint, seed):
    """The text of a model whose logits are noise."""
    rng, stream, text = np.random.default_rng(seed), constraints._tokenizer.stream(continues=True), ""
    while not constraint.done:
        logits = rng.standard_normal(SIZE, np.float32)
        constraint.mask(logits)
        if (token := int(logits.argmax())) in constraints._end_ids:
            break
        constraint.accept(token)
        text += stream.push(token)
    return text


def test_noise_is_held_to_a_schema(constraints):
    first = constraints.compile(json_schema=SCHEMA)
    values = [json.loads(walk(constraints, first.matcher(), seed)) for seed in range(20)]
    assert all(list(value) == ["age", "pet"] and 1 <= value["age"] <= 30 for value in values)
    assert {value["pet"] for value in values} == {"the cat", "日本"}


NAMED = {"name": "owner", "description": "", "strict": True, "schema": SCHEMA}


@pytest.mark.parametrize(
    "wrapped",
    [
        NAMED,
        json.dumps(NAMED | {"version": 2}),
        {"type": "json_schema", "json_schema": NAMED},
        {"model": "gpt-4o", "response_format": {"type": "json_schema", "json_schema": NAMED}},
        {"format": {"type": "json_schema", **NAMED}},
        {"type": "json_object", "schema": SCHEMA},
        {"type": "function", "function": {"name": "owner", "parameters": SCHEMA}},
        {"name": "owner", "input_schema": SCHEMA},
        {**SCHEMA, "type": ["object"], "schema": {"type": "null"}},
        {"allOf": [SCHEMA], "parameters": {"type": "null"}},
    ],
)
def test_a_schema_is_taken_out_of_its_wrapping(constraints, wrapped):
    assert list(json.loads(walk(constraints, constraints.compile(json_schema=wrapped).matcher(), 0))) == ["age", "pet"]


def test_noise_is_held_to_a_regex(constraints):
    pattern = r" ?(the|🙂)[0-9]{2,5}"
    for seed in range(20):
        assert re.fullmatch(pattern, walk(constraints, constraints.compile(regex=pattern).matcher(), seed))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ({"regex": "("}, "the regex can't be used"),
        ({"regex": "a(?=b)"}, "the regex can't be used"),
        ({"regex": "a" * 400 + "(?=b)"}, "used: look-around"),
        ({"regex": "a" * 200_001}, "limit"),
        ({"json_schema": '{"items":' * 124 + "{}" + "}" * 124}, "limit of 124 levels"),
        ({"json_schema": {"allOf": [{"anyOf": [{"required": [a]}, {"required": [a * 2]}]} for a in NAMES]}}, "50,000"),
        ({"regex": 3}, "must be a string"),
        ({"json_schema": "{"}, "Schema can't be used"),
        ({"json_schema": "[" * 100_000}, "Schema can't be used"),
        ({"json_schema": {"schema": {"type": "array", "uniqueItems": True}, "strict": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Schema can't be used"),
        ({"json_schema": {"$ref": "other.json"}}, "Schema can't be used"),
        ({"json_schema": {"const": object()}}, "not JSON"),
        ({"json_schema": {"name": "owner", "schema": "{}"}}, '"schema" must hold a JSON Schema'),
        ({"json_schema": [1]}, "mapping"),
        ({"json_schema": {}, "regex": "a"}, "not both"),
    ],
)
def test_bad_patterns_are_refused(constraints, pattern, message):
    with pytest.raises(NpgptError, match=message):
        constraints.compile(**pattern)


@pytest.mark.parametrize("name", LIMITS)
def test_each_of_llguidances_limits_is_named(constraints, monkeypatch, name):
    _, words, meaning = LIMITS[name]
    monkeypatch.setitem(LIMITS, name, (5, words, meaning))
    schema = {"properties": {letter: {"type": "string", "pattern": f"^.*{letter}.{{3}}$"} for letter in NAMES}}
    with pytest.raises(NpgptError, match=re.escape(f"over the limit of 5 {meaning}")):
        walk(constraints, constraints.compile(json_schema=schema | {"type": "object"}).matcher(), 0)


def test_texts_that_fill_a_lexer_together_are_what_they_are_alone(constraints, monkeypatch):
    pattern = "[a-z]{0,40}[aeiou][a-z]{9}"
    alone = [walk(constraints, constraints.compile(regex=pattern).matcher(), seed) for seed in range(30)]
    monkeypatch.setitem(LIMITS, "max_lexer_states", (300, *LIMITS["max_lexer_states"][1:]))
    first = constraints.compile(regex=pattern)
    matchers = [first.matcher() for _ in alone]
    assert [walk(constraints, matcher, seed) for seed, matcher in enumerate(matchers)] == alone
    assert matchers[0]._start is not matchers[-1]._start


def test_a_tokenizer_is_needed():
    with pytest.raises(NpgptError, match="need a tokenizer"):
        Constraints(None, SIZE, []).compile(regex="a")
