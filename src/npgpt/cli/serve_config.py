"""Reads `serve --config`: a TOML file whose keys are the command's flags, with a table for each model."""

import difflib
import tomllib
from collections.abc import Container, Mapping
from typing import Any

import click

from npgpt.errors import InvalidRequest
from npgpt.system.files import read_text

_TYPES = {"integer": (int,), "float": (int, float), "boolean": (bool,)}  # by the first word of click's names for them


def read_config(
    path: str, context: click.Context, server_flags: Container[str]
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return the flags at the top of a file, and those of each model. A model's table has none of `server_flags`."""
    try:
        top = tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{path} is not valid TOML: {error}") from None
    if not top:
        raise InvalidRequest(f"{path} has no settings")
    tables = top.pop("models", {})
    if not isinstance(tables, dict):
        raise InvalidRequest(f"{path}: models must hold a table for each model, as in [models.NAME]")
    flags = {_key(flag): flag for flag in context.command.params if flag.name not in ("config", "quiet")}
    of_model = {key: flag for key, flag in flags.items() if flag.name not in server_flags}
    models = {}
    for name, table in tables.items():
        if not name or not isinstance(table, dict):
            raise InvalidRequest(f"{path}: models.{name} must be a table with a name, as in [models.NAME]")
        models[name] = _checked(table, of_model, context, f"{path}: models.{name}.")
    return _checked(top, flags, context, f"{path}: "), models


def _key(flag: click.Parameter) -> str:
    return max(flag.opts, key=len).removeprefix("--").replace("-", "_")


def _checked(
    table: Mapping[str, Any], flags: Mapping[str, click.Parameter], context: click.Context, place: str
) -> dict[str, Any]:
    values = {}
    for key, value in table.items():
        if not (flag := flags.get(key.replace("-", "_"))):
            hints = [f"did you mean {near}?" for near in difflib.get_close_matches(key, flags, 1)]
            hints += ['a name with a dot needs quotes, as in [models."a.b"]'] if isinstance(value, dict) else []
            raise InvalidRequest("; ".join([f"{place}{key} is no setting that can go there", *hints]))
        if flag.name == "lora" and isinstance(value, dict):
            value = [f"{name}={path}" if isinstance(path, str) else path for name, path in value.items()]
        items = value if flag.multiple and isinstance(value, list) else [value]
        kind = flag.type.name.split()[0]
        types = _TYPES.get(kind, (str, int) if getattr(flag, "metavar", None) == "SIZE" else (str,))
        if not all(type(item) in types for item in items):
            raise InvalidRequest(f"{place}{key} must be of the type {kind if kind in _TYPES else 'string'}")
        if flag.name in values:
            raise InvalidRequest(f"{place}{key} is given twice")
        try:
            values[str(flag.name)] = flag.type_cast_value(context, items if flag.multiple else value)
        except (click.BadParameter, OverflowError) as error:
            raise InvalidRequest(f"{place}{key}: {error}") from None
    return values
