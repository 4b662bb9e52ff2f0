"""JSON Schemas as callers give them: taken out of their wrappings, and tidied for llguidance."""

import json
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from npgpt.errors import InvalidRequest
from npgpt.system.checks import short_repr

Schema = Mapping[str, Any] | str | type  # the last is a pydantic class

JSON_TYPES = {dict: "object", list: "array", str: "string", float: "number", bool: "boolean", type(None): "null"}

# What APIs put around a schema. JSON Schema would ignore an object under these keys, and so allow any JSON.
_WRAPPER_KEYS = ("response_format", "format", "json_schema", "schema", "function", "parameters", "input_schema")
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function")
_SCHEMA_KEYS = frozenset({"properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"})  # in no wrapper

# Keywords that hold schemas: by name, or else one or a list.
_NAMED = frozenset({"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"})
_UNNAMED = frozenset(
    {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "allOf", "anyOf", "oneOf", "not"}
    | {"additionalProperties", "unevaluatedProperties", "propertyNames", "if", "then", "else"}
)
# Beside `properties`, these may list more of the same object's.
_MORE_PROPERTIES = frozenset(
    {"$ref", "allOf", "anyOf", "oneOf", "if"}
    | {"dependentSchemas", "dependentRequired", "dependencies", "unevaluatedProperties"}
)
_OWN_VALUES = frozenset({"properties", "additionalProperties", "items", "prefixItems", "$defs", "definitions"})
_LITERALS = frozenset({"const", "enum", "default", "examples"})  # keywords that hold data


def schema_text(schema: Any) -> str:
    """Return a schema as JSON. A pydantic class gets only its own fields, unless it allows extra ones."""
    if isinstance(schema, str):
        return schema
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = closed(schema.model_json_schema())
    if not isinstance(schema, Mapping):
        raise InvalidRequest(f"json_schema must be a mapping, JSON text or a pydantic class, not {short_repr(schema)}")
    try:
        return json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"the JSON Schema is not JSON: {error!s:.200}") from error


def unwrapped(schema: Any) -> tuple[Any, bool]:
    """Take a schema out of a `response_format`, a `{name, schema}` or a function, and say if that was `strict`."""
    strict = False
    while isinstance(schema, dict) and schema.get("type") in _WRAPPER_TYPES and _SCHEMA_KEYS.isdisjoint(schema):
        strict |= schema.get("strict") is True
        if inner := [schema[key] for key in _WRAPPER_KEYS if isinstance(schema.get(key), dict)]:
            schema = inner[0]
        elif schema.get("type") == "json_object":
            schema = {"type": "object"}
        elif wrong := [key for key in ("json_schema", "schema") if key in schema]:
            raise InvalidRequest(f'"{wrong[0]}" must hold a JSON Schema, not {short_repr(schema[wrong[0]])}')
        else:
            break
    return schema, strict


def map_subschemas(schema: dict[str, Any], change: Callable[[Any], Any], keywords: frozenset[str]) -> dict[str, Any]:
    """Return a schema with `change` applied to each schema directly under one of `keywords`."""
    changed = dict(schema)
    for key in keywords.intersection(schema):
        value = schema[key]
        if key in _NAMED and isinstance(value, dict):
            changed[key] = {name: change(each) for name, each in value.items()}
        else:
            changed[key] = list(map(change, value)) if isinstance(value, list) else change(value)
    return changed


def json_type(value: Any) -> str:
    return JSON_TYPES.get(type(value), "number")


def referred(root: Any, reference: str) -> Any:
    """Return the part of a schema that a `$ref` points to, or None if it is no pointer into it."""
    start, *path = unquote(reference).split("/")
    target: Any = root if start == "#" else None
    try:
        for step in path:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target


def own_types(schema: dict[str, Any]) -> set[str]:
    """Return the types that a schema's `type` allows. An integer counts as a number."""
    named = schema.get("type", JSON_TYPES.values())
    return {"number" if name == "integer" else name for name in ([named] if isinstance(named, str) else named)}


def property_types(root: Any, name: str) -> set[str]:
    """Return the types that an object's valid schema may allow for one of its properties."""
    known: dict[tuple[int, bool], set[str]] = {}

    def types(schema: Any, of_property: bool) -> set[str]:
        if not isinstance(schema, dict):
            return set() if schema is False else set(JSON_TYPES.values())
        if (key := (id(schema), of_property)) not in known:
            found = known[key] = own_types({} if of_property else schema)  # first, for one that refers to itself
            if of_property:
                others = "patternProperties" in schema or schema.get("additionalProperties")
                found &= types(schema.get("properties", {}).get(name, others), False)
            elif "enum" in schema or "const" in schema:
                found &= set(map(json_type, schema.get("enum", [schema.get("const")])))
            for part in (*schema.get("allOf", ()), referred(root, schema.get("$ref", ""))):
                found &= types(part, of_property)
            for options in filter(None, map(schema.get, ("anyOf", "oneOf"))):
                found &= {each for option in options for each in types(option, of_property)}
        return known[key]

    return types(root, True)


def closed(root: dict[str, Any]) -> dict[str, Any]:
    """Allow each object only the properties that it lists, unless it says otherwise or another schema adds to it."""
    combined = [schema for schema in _reachable([root], root).values() if _is_combined(schema)]
    left_open = _reachable(combined, root)

    def close(schema: Any) -> Any:
        if not isinstance(schema, dict) or id(schema) in left_open or "allOf" in schema:
            return schema
        schema = map_subschemas(schema, close, _OWN_VALUES | {"anyOf"})
        listed, required = schema.get("properties"), schema.get("required", [])
        if isinstance(listed, dict) and isinstance(required, list) and all(str(name) in listed for name in required):
            schema.setdefault("additionalProperties", False)
        return schema

    return close(root)


def _is_combined(schema: dict[str, Any]) -> bool:
    """Whether more than one schema may list the properties of its object."""
    if "properties" in schema:
        return not _MORE_PROPERTIES.isdisjoint(schema)
    return isinstance(parts := schema.get("allOf"), list) and len(parts) + ("$ref" in schema) > 1


def _reachable(schemas: list[Any], root: Any) -> dict[int, Any]:
    """Return some schemas and all that they hold or refer to, by their ids."""
    found, pending = {}, list(schemas)
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            map_subschemas(schema, pending.append, _NAMED | _UNNAMED)
            pending.append(referred(root, str(schema.get("$ref", ""))))
    return found


def possible_schemas(root: Any) -> list[dict[str, Any]]:
    """Return each object in a schema, since a `$ref` may point to any, but for literals that none points into."""
    objects = _objects(root)
    references = {str(each["$ref"]) for each in objects if "$ref" in each}
    schemas = _reachable([root, *(referred(root, each) for each in references)], root)
    # A pointer that may start at an id, and not at the root, may lead into any literal whose keyword it names.
    inner_ids = any(isinstance(each.get(key), str) for each in objects if each is not root for key in ("$id", "id"))
    steps = {step for each in references if inner_ids or not each.startswith("#") for step in unquote(each).split("/")}
    literals = [schema.get(key) for schema in schemas.values() for key in _LITERALS - steps]
    data = set(map(id, _objects(literals))).difference(schemas)
    return [each for each in objects if id(each) not in data]


def _objects(value: Any) -> list[dict[str, Any]]:
    """Return the objects in a JSON value, in the order in which they end."""
    found, pending = [], [value]
    while pending:
        if isinstance(part := pending.pop(), dict):
            found.append(part)
            pending += part.values()
        elif isinstance(part, list):
            pending += part
    return found[::-1]


def simplified(schema: Any) -> Any:
    """Drop each keyword that llguidance refuses although it limits nothing, such as zod's `propertyNames`."""
    if not isinstance(schema, dict):
        return schema
    schema = map_subschemas(schema, simplified, _NAMED | _UNNAMED)
    if schema.get("propertyNames") in (True, {}, {"type": "string"}):
        del schema["propertyNames"]
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    return schema
