"""The grammar of a call's arguments, in which an object's properties come in any order.

llguidance's own objects keep the schema's order. So objects, and the arrays, unions and references that lead to them,
are written here as Lark rules, and llguidance gets the rest. A rule's 64-bit parameter has a bit for each property that
has been written, so the grammar's size is linear in their number.
"""

import json
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

TRACKED_PROPERTIES = 64  # of an object
MAX_WORK = 2_000_000  # characters of subschemas, for all of a request's tools

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}  # as templates write
_ANY_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'  # with one spelling, so that it can't pass for a listed one
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')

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
    """Writes rules for schemas that llguidance has accepted. `compiles` says whether it accepts a Lark grammar."""

    def __init__(self, compiles: Callable[[str], bool]) -> None:
        self._compiles = compiles
        self._work = 0

    def write(self, schema: dict[str, Any], name: str) -> tuple[list[str], bool]:
        """Return the rule `name` and those that it needs, and whether they enforce all that llguidance's would."""
        self._root, self._name, self._exact = schema, name, True
        self._rules: list[str] = []
        self._known: dict[str, str] = {}
        try:
            self._rules.append(f"{name}[capture]: {self._value(schema)}")
            if self._compiles("\n".join([f"start: {name}", *self._rules])):  # not if some part allows no value
                return self._rules, self._exact
        except (_KeepOrder, RecursionError):
            pass
        return [f"{name}[capture]: {_json_rule(schema)}"], True

    def _value(self, schema: Any) -> str:
        """Return the name of a rule for a schema."""
        schema = self._enforced(schema)
        if (text := self._counted(json.dumps(schema))) not in self._known:
            name = self._known[text] = f"{self._name}_{len(self._known)}"  # first, for a schema that refers to itself
            self._rules.append(f"{name}: {self._body(schema, name) or self._leaf(schema, text)}")
        return self._known[text]

    def _body(self, schema: dict[str, Any], name: str) -> str | None:
        kind = schema.get("type")
        if key := next((key for key in schema if key in _COMBINING), None):
            rest = {other: value for other, value in schema.items() if other != key}
            if key in ("anyOf", "oneOf"):  # a oneOf that overlaps is checked at the end
                options = [self._merged([rest, option]) for option in schema[key]]
            else:
                options = [self._merged([rest, *schema[key]] if key == "allOf" else [rest, self._target(schema[key])])]
            return None if None in options else " | ".join(map(self._value, options))
        if not _LEFT_TO_LLGUIDANCE.isdisjoint(schema):
            return None
        if kind is None and schema.keys() & {"properties", "items"}:
            kind = ["object", "array", "string", "number", "boolean", "null"]
        if isinstance(kind, list):
            return " | ".join(self._value(schema | {"type": each}) for each in kind)
        if kind == "object":
            return self._object(schema, name)
        if kind == "array" and "prefixItems" not in schema and isinstance(schema.get("items"), dict):
            return self._array(schema)
        return None

    def _object(self, schema: dict[str, Any], name: str) -> str:
        listed, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        required = dict.fromkeys(schema.get("required", ()))
        keys = [*required, *(key for key in listed if key not in required and listed[key] is not False)]
        self._exact &= len(keys) <= TRACKED_PROPERTIES
        members = []
        for bit, key in enumerate(keys):
            after = f"set_bit({bit}) %if bit_clear({bit})" if bit < TRACKED_PROPERTIES else "_"
            members.append(f'{_key(key)} ": " {self._value(listed.get(key, others))} {name}_rest::{after}')
        if others is not False:
            taken = " | ".join(map(_key, listed | required))
            self._rules.append(f"{name.upper()}_KEY: {_ANY_KEY}" + (f" & ~({taken})" if taken else ""))
            members.append(f'{name.upper()}_KEY ": " {self._value(others)} {name}_rest::_')
        if not members:
            return '"{" "}"'
        may_end = f"%if is_ones([0:{min(len(required), TRACKED_PROPERTIES)}])" if required else ""
        is_finite = others is False and len(keys) <= TRACKED_PROPERTIES
        may_go_on = f"%if not(is_ones([0:{len(keys)}]))" if is_finite else ""
        self._rules.append(f"{name}_member::_: " + "\n | ".join(members))
        self._rules.append(f'{name}_rest::_: "}}" {may_end}\n | ", " {name}_member::_ {may_go_on}')
        return f'"{{" {name}_member::0x0' + ("" if required else ' | "{" "}"')

    def _array(self, schema: dict[str, Any]) -> str | None:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return None
        item = self._value(schema["items"])
        more = "" if most == 1 else f'(", " {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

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

    def _target(self, reference: str) -> Any:
        start, *path = unquote(reference).split("/")
        target: Any = self._root if start == "#" else None
        for step in path:
            key = step.replace("~1", "/").replace("~0", "~")
            members = {str(index): each for index, each in enumerate(target)} if isinstance(target, list) else target
            target = members.get(key) if isinstance(members, dict) else None
        return target

    def _counted(self, text: str) -> str:
        self._work += len(text) + 20
        if self._work > MAX_WORK:
            raise _KeepOrder
        return text


def _json_rule(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": True}})


def _key(name: str) -> str:
    """Match a property's name, with its quotes."""
    return json.dumps(json.dumps(name, ensure_ascii=False), ensure_ascii=False)
