"""Reads packed weights (laid out in formats/matrix.py) as floats: one input's weights for a panel's 16 rows."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from npgpt.kernels.calls import EXACT_GROUP, GROUP, PANEL
from npgpt.kernels.jit import Pointer, Vector, inline
from npgpt.kernels.memory import load, to_halves, to_words
from npgpt.kernels.vector import fma, to_floats


class Reader(NamedTuple):
    element: str  # what a pointer to these weights steps by
    group: int  # inputs in a group
    stride: int  # elements from one group to the next
    read: Callable[..., Any]  # (a group, an input within it) -> floats


@inline
def _read_floats(group: Pointer, _: int) -> Vector:
    return load(group)


@cache
def reader(format: str) -> Reader:
    if "float" in format:
        return Reader(format, 1, PANEL, _read_floats)
    bits, size = int(format[-1]), EXACT_GROUP if format.startswith("exact") else GROUP
    in_word, code_bytes, mask, offset = 32 // bits, PANEL * size * bits // 8, (1 << bits) - 1, 1 << bits - 1

    @inline
    def read(group: Pointer, index: int) -> Vector:
        word, place = load(to_words(group) + index // in_word * PANEL), index % in_word
        codes, scales = (word >> (place % 4 * 8 + place // 4 * 4)) & mask, load(to_halves(group + code_bytes))
        return fma(to_floats(codes), scales, scales * -offset)

    return Reader("int8", size, code_bytes + 2 * PANEL, read)
