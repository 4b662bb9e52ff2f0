"""Checks of the values that callers pass."""

import json
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from npgpt.errors import InvalidRequest
from npgpt.system.files import decode_json


def short_repr(value: object) -> str:
    """A value as a message can quote it, whatever its size."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    if value is None or isinstance(value, str | numbers.Number):
        return f"{value[:40] if isinstance(value, str) else value!r:.48}"
    return f"a value of type {type(value).__name__}"


def check_int(name: str, value: Any, least: int, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= int(value) <= most:
        span = f"of {least} or more" if most == 2**63 - 1 else f"from {least} to {most}"
        raise InvalidRequest(f"{name} must be a whole number {span}, not {short_repr(value)}")
    return int(value)


def check_float(name: str, value: Any, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not least <= value <= most:  # type: ignore[operator]
        raise InvalidRequest(f"{name} must be a number from {least:g} to {most:g}, not {short_repr(value)}")
    return float(value)


def check_bool(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise InvalidRequest(f"{name} must be True or False, not {short_repr(value)}")


def check_choice(name: str, value: object, choices: Sequence[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise InvalidRequest(f"{name} must be {' or '.join(map(repr, choices))}, not {short_repr(value)}")


def json_copy(name: str, value: object) -> Any:
    """A copy of a value that holds only what JSON can, and none of the caller's objects."""
    try:
        encoded = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{name} must hold only JSON's types: {error!s:.200}") from None
    return decode_json(encoded, name, InvalidRequest)


def float_array(name: str, values: Any, width: int) -> np.ndarray:
    """A float32 copy of finite numbers whose last axis has this width."""
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(values).astype(np.float32, order="C", casting="same_kind")
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"{name} must be an array of real numbers, not {short_repr(values)}") from error
    if array.shape[-1:] != (width,):
        raise InvalidRequest(f"{name} must have the model's width, {width}, and has the shape {array.shape}")
    if not np.isfinite(array).all():
        raise InvalidRequest(f"{name} holds NaN or infinity, or a number too large for float32")
    return array


def id_sequence(name: str, ids: Any) -> Sequence[int]:
    """`ids`, if it has a length and one dimension. Its items are left unread: there may be too many."""
    if isinstance(ids, np.ndarray):
        if ids.ndim != 1:
            raise InvalidRequest(f"{name} must be one sequence of token ids, not an array of shape {ids.shape}")
        return ids  # type: ignore[return-value]
    if isinstance(ids, str | bytes | bytearray) or not isinstance(ids, Sequence):
        raise InvalidRequest(f"{name} must be text or a list of token ids, not {short_repr(ids)}")
    return ids


def token_ids(name: str, ids: Sequence[Any], vocab: int) -> list[int]:
    """A copy of `ids` as plain integers, each a row of the vocabulary."""
    return [
        token if type(token) is int and 0 <= token < vocab else check_int(f"a token id in {name}", token, 0, vocab - 1)
        for token in (ids.tolist() if isinstance(ids, np.ndarray) else ids)
    ]
