"""Writes JSON of any size, and server-sent events."""

import json
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

import numpy as np
from pydantic_core import to_json

Json = dict[str, Any]  # a generator in it stands for an array, whose items are made as they are written

_SLICE = 2**16  # of a long string or list
_encode = json.JSONEncoder(separators=(",", ":")).encode


def event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def named_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\n" + event({"type": kind, **fields})


def json_pieces(value: Any) -> Iterator[str]:
    """Encode a value bit by bit, so that a large one is never in memory as text, nor a generator as a list."""
    if isinstance(value, GeneratorType):
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, np.ndarray):
        yield to_json(value.tolist()).decode()  # it prints floats seven times as fast as `json`
    elif not _is_large(value):
        yield _encode(value)
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{_encode(key)}:"
            yield from json_pieces(item)
        yield "}"
    else:
        opening, separator, closing = ("[", ",", "]") if isinstance(value, list) else ('"', "", '"')
        for start in range(0, len(value), _SLICE):
            yield (separator if start else opening) + _encode(value[start : start + _SLICE])[1:-1]
        yield closing


def _is_large(value: Any) -> bool:
    if type(value) is dict:
        return any(map(_is_large, value.values()))
    return type(value) in (GeneratorType, np.ndarray) or (type(value) in (str, list) and len(value) > _SLICE)
