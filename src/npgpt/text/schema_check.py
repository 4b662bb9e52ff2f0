"""Checks a finished value against the parts of its JSON Schema that no mask can enforce, with jsonschema.

This runs inside the step that all requests share, so it fetches nothing, and no keyword may take long.
"""

import json
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache, partial
from typing import Any

from npgpt.errors import InvalidRequest, import_extra
from npgpt.text.matchers import new_matcher, refuse_if_failed, schema_grammar
from npgpt.text.schemas import possible_schemas

MAX_SECONDS = 0.25  # of this thread's processor time, so a busy machine doesn't fail a good value

Keyword = Callable[[Any, Any, Any, Any], Any]  # of the validator, the keyword's value, the instance and the schema


class SchemaCheck:
    """llguidance matches each `format` and `pattern`, as in the masks: Python's `re` may backtrack without end."""

    def __init__(self, what: str, schema: Any) -> None:
        self._what, self._string_matcher = what, cache(_string_matcher)
        self._jsonschema = jsonschema = import_extra("jsonschema", "json")
        self._deadline = 0.0
        dialect = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
        schema = json.loads(json.dumps(schema))
        keys: set[str] = set()
        for part in possible_schemas(schema):
            keys.update(part)
            if isinstance(part.get("$schema"), str):
                del part["$schema"]  # at which jsonschema would go back to its own keywords
        if {"unevaluatedProperties", "patternProperties"} <= keys:  # jsonschema would match these with `re`
            raise InvalidRequest(f"{what} can't be used: it has both unevaluatedProperties and patternProperties")
        older = jsonschema.Draft7Validator.VALIDATORS  # llguidance reads these in a schema that names no dialect
        self._items: dict[bool, Keyword] = {True: older["items"], False: dialect.VALIDATORS["items"]}
        keywords = {
            "dependencies": older["dependencies"],
            **dialect.VALIDATORS,
            "items": lambda validator, items, *rest: self._items[isinstance(items, list)](validator, items, *rest),
            **{keyword: partial(self._string_rule, keyword) for keyword in ("pattern", "format")},
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "uniqueItems": self._unique_items,
            "multipleOf": self._multiple_of,
        }
        timed = jsonschema.validators.extend(dialect, {name: self._timed(each) for name, each in keywords.items()})
        self._validator = timed(schema, registry=import_extra("referencing", "json").Registry())

    def __call__(self, text: str) -> None:
        """Raise if a JSON text breaks the schema."""
        if error := self._first_error(text):
            raise InvalidRequest(
                f"the output breaks {error.validator or 'a rule'} in {self._what}, which can be checked only at the "
                f"end: at {error.json_path:.100}, {error.message:.200}; try again, or describe the rule in the prompt"
            )

    def allows_member(self, name: str, value: Any) -> bool:
        """Whether an object may have this property, as far as that shows without its others."""
        return not self._first_error(json.dumps({name: value}), inside=True)

    def _first_error(self, text: str, inside: bool = False) -> Any:
        self._deadline = time.thread_time() + MAX_SECONDS
        try:
            value = json.loads(text, object_pairs_hook=_without_repeats, parse_float=_number)
            return next((error for error in self._validator.iter_errors(value) if error.path or not inside), None)
        except Exception as failure:  # a malformed keyword can cause any error
            raise InvalidRequest(f"the output can't be checked against {self._what}: {failure!s:.200}") from failure

    def _check_deadline(self) -> None:
        if time.thread_time() > self._deadline:
            raise TimeoutError(f"that takes more than the limit of {MAX_SECONDS:g} seconds; simplify it")

    def _timed(self, keyword: Keyword) -> Keyword:
        def timed(*arguments: Any) -> Any:
            self._check_deadline()
            return keyword(*arguments)

        return timed

    def _matches(self, rule: str, text: str, keyword: str = "pattern") -> bool:
        self._check_deadline()
        spelling = list(json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f").encode())
        matcher = self._string_matcher(keyword, rule).deep_copy()
        matched = matcher.validate_tokens(spelling)
        refuse_if_failed(f"the {keyword} {rule!r:.60}", matcher)
        return matched == len(spelling)

    def _string_rule(self, keyword: str, validator: Any, rule: str, value: Any, schema: Any) -> Iterator[Exception]:
        if isinstance(value, str) and not self._matches(rule, value, keyword):
            yield self._jsonschema.ValidationError(f"{value!r} does not match {rule!r}")

    def _pattern_properties(self, validator: Any, patterns: Any, value: Any, schema: Any) -> Iterator[Exception]:
        for name in value if isinstance(value, dict) else ():
            for pattern, subschema in patterns.items():
                if self._matches(pattern, name):
                    yield from validator.descend(value[name], subschema, path=name)

    def _additional_properties(self, validator: Any, subschema: Any, value: Any, schema: Any) -> Iterator[Exception]:
        listed, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
        for name in value if isinstance(value, dict) else ():
            if name not in listed and not any(self._matches(pattern, name) for pattern in patterns):
                yield from validator.descend(value[name], subschema, path=name)

    def _unique_items(self, validator: Any, unique: bool, value: Any, schema: Any) -> Iterator[Exception]:
        """Hash the items: jsonschema compares every pair of objects."""
        if unique and isinstance(value, list) and len({json.dumps(x, sort_keys=True) for x in value}) < len(value):
            yield self._jsonschema.ValidationError("an item is repeated")

    def _multiple_of(self, validator: Any, step: float, value: Any, schema: Any) -> Iterator[Exception]:
        """Divide in decimal, as llguidance does: in binary, 0.07 is no multiple of 0.01."""
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield self._jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def _string_matcher(keyword: str, rule: str) -> Any:
    grammar = schema_grammar({"type": "string", keyword: rule}, lenient=keyword == "format")
    return refuse_if_failed(f"the {keyword} {rule!r:.60}", new_matcher(grammar))


def _number(text: str) -> float:
    """Read 1.0 as 1, which JSON Schema takes for the same."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(unique := dict(members)) < len(members):
        raise ValueError("an object repeats a property")
    return unique
