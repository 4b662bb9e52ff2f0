"""The grammar of a call's arguments, in which an object's properties come in any order.

llguidance's own objects keep the schema's order. So objects, and the arrays, unions and references that lead to them,
are written here as Lark rules, and llguidance gets the rest. A rule's 64-bit parameter has a bit for each property that
has been written, so the grammar's size is linear in their number.

llguidance writes only JSON, so in another notation it gets only the numbers. Those rules leave out some keywords, and
the finished call is checked.
"""

import json
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

from npgpt.text.matchers import new_matcher
from npgpt.text.notation import BARE_KEY, JSON, PYTHON_CONSTANTS, QUOTED_KEY, Notation
from npgpt.text.reply_grammar import literal
from npgpt.text.schemas import JSON_TYPES, json_type, own_types, referred

TRACKED_PROPERTIES = 64  # of an object
MAX_WORK = 2_000_000  # characters of subschemas, for all of a request's tools

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}  # as templates write
_ANY_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'  # with one spelling, so that it can't pass for a listed one
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
# Any bytes. With any *characters*, the lexer would search all of a `maxLength` to find that a string has ended.
_ANY = r"(~/[^\s\S]/)"
_PYTHON_CHARACTER = r"""([^'\\]|\\['"\\nrt])"""
_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_MINUTES = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTES}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTES})"
_UUID = "-".join(f"[0-9a-fA-F]{{{digits}}}" for digits in (8, 4, 4, 4, 12))
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}", "uuid": _UUID}

_OBJECT = {"type", "properties", "required", "additionalProperties"}
_ARRAY = {"type", "items", "prefixItems", "minItems", "maxItems"}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_LEFT_TO_LLGUIDANCE = {"const", "enum", "patternProperties", "minProperties", "maxProperties", "additionalItems"}
_SCALAR = {"minLength", "maxLength", "pattern", "format", "multipleOf"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_ENFORCED = _OBJECT | _ARRAY | _COMBINING | _LEFT_TO_LLGUIDANCE | _SCALAR | _BOUNDS


class _KeepOrder(Exception):
    """This schema can't be taken apart."""


class ArgumentsGrammar:
    """Writes rules for schemas that llguidance has accepted. `special` has the ids of `vocabulary`'s special tokens."""

    def __init__(self, notation: Notation, special: Mapping[str, int], vocabulary: Any) -> None:
        self._notation, self._special = notation, special
        self._vocabulary = None if notation == JSON else vocabulary  # JSON's rules name no special token
        self._work = 0

    def write(self, schema: dict[str, Any], name: str) -> tuple[list[str], bool]:
        """Return the rule `name` and those that it needs, and whether they enforce all that llguidance's would."""
        with suppress(_KeepOrder, RecursionError, TypeError, AttributeError):  # llguidance skips some malformed parts
            rules = self._all_rules(schema, name)
            lark = "\n".join([f"start: {name}", *rules])
            if not new_matcher(lark, self._vocabulary).is_error():  # it is if some part allows no value
                return rules, self._exact
        if self._notation == JSON:
            return [f"{name}[capture]: {_json_rule(schema)}"], True
        unlimited = ArgumentsGrammar(self._notation, self._special, self._vocabulary)
        return unlimited._all_rules({"type": "object"}, name), False

    def _all_rules(self, schema: dict[str, Any], name: str) -> list[str]:
        self._root, self._name, self._exact = schema, name, self._notation == JSON
        self._rules: list[str] = []
        self._known: dict[tuple[str, Notation], str] = {}
        return [f"{name}[capture]: {self._value(schema, self._notation)}", *self._rules]

    def _value(self, schema: Any, notation: Notation) -> str:
        """Return the name of a rule for a schema."""
        schema = self._enforced(schema)
        if (key := (self._counted(json.dumps(schema)), notation)) not in self._known:
            name = self._known[key] = f"{self._name}_{len(self._known)}"  # first, for a schema that refers to itself
            self._rules.append(f"{name}: {self._body(schema, name, notation) or self._leaf(schema, key[0])}")
        return self._known[key]

    def _either(self, schemas: Iterable[Any], notation: Notation) -> str:
        return " | ".join(self._value(schema, notation) for schema in schemas)

    def _body(self, schema: dict[str, Any], name: str, notation: Notation) -> str | None:
        kind, is_json = schema.get("type"), notation == JSON
        if key := next((key for key in schema if key in _COMBINING), None):
            rest = {other: value for other, value in schema.items() if other != key}
            if key in ("anyOf", "oneOf"):  # a oneOf that overlaps is checked at the end
                groups = [[rest, option] for option in schema[key]]
            else:
                groups = [[rest, *schema[key]] if key == "allOf" else [rest, referred(self._root, schema[key])]]
            options = list(map(self._merged, groups))
            if None not in options:
                return self._either(options, notation)
            return (
                None if is_json else self._either((dict(ChainMap(*map(self._enforced, g))) for g in groups), notation)
            )
        if is_json and not _LEFT_TO_LLGUIDANCE.isdisjoint(schema):
            return None
        if "enum" in schema or "const" in schema:
            return self._listed(schema, name, notation)
        if kind is None and (not is_json or schema.keys() & {"properties", "items"}):
            kind = list(JSON_TYPES.values())
        if isinstance(kind, list):
            return self._either((schema | {"type": each} for each in kind), notation)
        if not is_json and kind in ("boolean", "null"):
            words = ["null"] if kind == "null" else ["true", "false"]
            return self._constants(words, notation)
        if not is_json and kind == "string":
            return self._string(schema, name, notation)
        if notation.terminator:
            return f"{self._value(schema, JSON)} {self._literal(notation.terminator)}"
        if kind == "object":
            return self._object(schema, name, notation)
        if kind == "array" and (not is_json or ("prefixItems" not in schema and isinstance(schema.get("items"), dict))):
            return self._array(schema, notation)
        return None

    def _object(self, schema: dict[str, Any], name: str, notation: Notation) -> str:
        listed, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        if patterns := schema.get("patternProperties"):
            others = {"anyOf": [each for each in (*patterns.values(), others) if each is not False]}
        required = dict.fromkeys(schema.get("required", ()))
        keys = [*required, *(key for key in listed if key not in required and listed[key] is not False)]
        self._exact &= len(keys) <= TRACKED_PROPERTIES
        opening, closing, separator = map(self._literal, (notation.opening, notation.closing, notation.separator))

        def spellings(key: str) -> str:
            return " | ".join(map(_text, notation.keys(key)))

        def member(key: str, schema: Any, after: str) -> str:
            value = self._value(schema, notation.members or notation)
            before_key, after_key = map(self._literal, (notation.before_key, notation.after_key))
            return f"{before_key} {key} {after_key} {value} {name}_rest::{after}"

        members = []
        for bit, key in enumerate(keys):
            after = f"set_bit({bit}) %if bit_clear({bit})" if bit < TRACKED_PROPERTIES else "_"
            members.append(member(f"({spellings(key)})", listed.get(key, others), after))
        if others is not False:
            taken = " | ".join(map(spellings, listed | required))
            self._rules.append(f"{name.upper()}_KEY: {_any_key(notation)}" + (f" & ~({taken})" if taken else ""))
            members.append(member(f"{name.upper()}_KEY", others, "_"))
        if not members:
            return f"{opening} {closing}"
        may_end = f"%if is_ones([0:{min(len(required), TRACKED_PROPERTIES)}])" if required else ""
        is_finite = others is False and len(keys) <= TRACKED_PROPERTIES
        may_go_on = f"%if not(is_ones([0:{len(keys)}]))" if is_finite else ""
        self._rules.append(f"{name}_member::_: " + "\n | ".join(members))
        self._rules.append(f"{name}_rest::_: {closing} {may_end}\n | {separator} {name}_member::_ {may_go_on}")
        return f"{opening} {name}_member::0x0" + ("" if required else f" | {opening} {closing}")

    def _array(self, schema: dict[str, Any], notation: Notation) -> str:
        """A tuple gets all its items."""
        first, others = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(others, list):  # as older drafts write a tuple
            first, others = others, schema.get("additionalItems", True)
        least, most = schema.get("minItems", 0), len(first) if others is False else schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        separator, leading = self._literal(notation.separator), first[:most] or [others]
        items = f" {separator} ".join(self._value(each, notation) for each in leading)
        if most != len(leading):
            counts = f"{max(least - len(leading), 0)},{most - len(leading) if most else ''}"
            items += f" ({separator} {self._value(others, notation)}){{{counts}}}"
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _listed(self, schema: dict[str, Any], name: str, notation: Notation) -> str:
        """Match an `enum` or a `const`."""
        listed = [schema["const"]] if "const" in schema else schema["enum"]
        values = [each for each in listed if json_type(each) in own_types(schema)]
        if not values:
            raise _KeepOrder
        texts = [value for value in values if isinstance(value, str)]
        options = [self._string({"enum": texts}, name, notation)] if texts else []
        for value in values:
            if isinstance(value, dict):
                properties = {key: {"const": each} for key, each in value.items()}
                exact = {"properties": properties, "required": list(value), "additionalProperties": False}
                options.append(self._value({"type": "object", **exact}, notation))
            elif isinstance(value, list):
                exact = {"prefixItems": [{"const": each} for each in value], "items": False, "minItems": len(value)}
                options.append(self._value({"type": "array", **exact}, notation))
            elif not isinstance(value, str):
                options.append(self._constants([json.dumps(value)], notation))
        return " | ".join(options)

    def _constants(self, words: list[str], notation: Notation) -> str:
        others = [other for other, word in PYTHON_CONSTANTS.items() if word in words and notation.python_constants]
        return f"({' | '.join(map(_text, words + others))}) {self._literal(notation.terminator)}"

    def _string(self, schema: dict[str, Any], name: str, notation: Notation) -> str:
        """The lexer never goes back, so a string and its quotes are one lexeme, unless those are special tokens."""
        end = notation.quote + notation.terminator
        length = f"{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"
        character = _PYTHON_CHARACTER if notation.escapes else "(?s:.)"
        if notation.escapes and schema.keys() & {"enum", "pattern"}:  # they would be matched with an escape's spelling
            character = r"[^'\\]"
        terms = [_regex(character + length)]
        if not notation.escapes:
            terms.append(f"~({_ANY} {_text(end)} {_ANY})")
        if "enum" in schema:
            terms.append(f"({' | '.join(map(_text, schema['enum']))})")
        if schema.get("format") in _FORMATS:
            terms.append(_regex(_FORMATS[schema["format"]]))
        if "pattern" in schema:
            terms.append(_searching(schema["pattern"]))
        parts = [*literal(notation.quote, self._special), f"({' & '.join(terms)})", *literal(end, self._special)]
        rule = []
        for is_token, run in groupby(parts, lambda part: part.startswith("<[")):
            rule.append(text := " ".join(run))
            if not is_token:
                rule[-1] = f"{name.upper()}_TEXT{len(rule)}"
                self._rules.append(f"{rule[-1]}: {text}")
        return " ".join(rule) + (f" | {self._value(schema, JSON)}" if notation.escapes else "")

    def _literal(self, text: str) -> str:
        return " ".join(literal(text, self._special))

    def _leaf(self, schema: dict[str, Any], text: str) -> str:
        """Leave a schema to llguidance, with the definitions that it may refer to."""
        if '"$ref"' in text:
            schema = schema | {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        if _OTHER_REFERENCE.search(rule := _json_rule(schema)):
            raise _KeepOrder
        return self._counted(rule)

    def _merged(self, parts: list[Any]) -> dict[str, Any] | None:
        """Return one schema that asks for all that the parts do, if their keywords can simply be put together."""
        merged: dict[str, Any] = {}
        parts = list(map(self._enforced, parts))
        for part in parts:
            for key, value in part.items():
                if key not in merged or merged[key] == value:
                    merged[key] = value
                elif key == "required":
                    merged[key] = merged[key] + value
                elif key == "properties":
                    both = {each: {"allOf": [merged[key][each], value[each]]} for each in value if each in merged[key]}
                    merged[key] = merged[key] | value | both
                else:
                    return None
        for part in parts:  # these two mean "all but those listed beside me"
            for key, listing in ("additionalProperties", "properties"), ("items", "prefixItems"):
                if key in part and len(part.get(listing, ())) != len(merged.get(listing, ())):
                    return None
        return None if "patternProperties" in merged and all(parts) else merged

    def _enforced(self, schema: Any) -> dict[str, Any]:
        """Keep the keywords that a mask enforces."""
        if schema is True:
            return {}
        if not isinstance(schema, dict) or ("$id" in schema and schema is not self._root):
            raise _KeepOrder
        return {key: value for key, value in schema.items() if key in _ENFORCED}

    def _counted(self, text: str) -> str:
        self._work += len(text) + 20
        if self._work > MAX_WORK:
            raise _KeepOrder
        return text


def _json_rule(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": True}})


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(pattern: str) -> str:
    """Write a regex between Lark's slashes."""
    return "/" + re.sub(r"(\\.)|[/\n]", lambda found: found[1] or rf"\x{ord(found[0]):02x}", pattern) + "/"


def _searching(pattern: str) -> str:
    """Match the texts in which a schema's `pattern` is found. With anchors inside it, that is left to the check."""
    body = re.sub(r"(?<!\\)\$\Z", "", rest := pattern.removeprefix("^"))
    if re.search(r"[$^]", re.sub(r"\\.|\[(\\.|[^\]\\])*\]", "", body)):
        return _ANY
    before, after = ("" if is_anchored else _ANY for is_anchored in (rest != pattern, body != rest))
    return f"({before} {_regex(f'({body})')} {after})"


def _any_key(notation: Notation) -> str:
    if notation.bare_keys:
        return _regex(BARE_KEY)
    return _ANY_KEY if notation == JSON else f"({_ANY_KEY} | {_regex(QUOTED_KEY)})"
