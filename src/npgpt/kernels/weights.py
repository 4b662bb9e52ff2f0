"""Reads packed weights (laid out in formats/matrix.py) as floats: one input's weights for a panel's 16 rows."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from npgpt.kernels.calls import EXACT_GROUP, GROUP, PANEL
from npgpt.kernels.jit import Pointer, Vector, inline
from npgpt.kernels.memory import load, to_halves, to_words
from npgpt.kernels.vector import fma, to_floats

RUN = 8  # inputs that a kernel reads in one unrolled go


class Reader(NamedTuple):
    element: str  # what a pointer to these weights steps by
    line: int  # elements in a cache line
    run_size: int  # elements that a run takes, scales aside
    locate: Callable[..., Any]  # (panel, run) -> where its weights start
    read: Callable[..., Any]  # (panel, run, input within the run) -> floats


def group_bytes(format: str) -> int:
    return PANEL * (EXACT_GROUP if format.startswith("exact") else GROUP) * int(format[-1]) // 8 + 2 * PANEL


@inline
def _locate_floats(panel: Pointer, run: int) -> Pointer:
    return panel + run * RUN * PANEL


@inline
def _read_floats(panel: Pointer, run: int, place: int) -> Vector:
    return load(panel + (run * RUN + place) * PANEL)


@cache
def reader(format: str) -> Reader:
    if "float" in format:
        return Reader(format, 16 if format == "float32" else 32, RUN * PANEL, _locate_floats, _read_floats)
    bits, stride = int(format[-1]), group_bytes(format)
    in_word, run_size, mask, offset = 32 // bits, PANEL * RUN * bits // 8, (1 << bits) - 1, 1 << bits - 1
    runs = stride // run_size

    @inline
    def locate(panel: Pointer, run: int) -> Pointer:
        return panel + (run // runs * stride + run % runs * run_size)

    @inline
    def read(panel: Pointer, run: int, place: int) -> Vector:
        word, place = load(to_words(locate(panel, run)) + place // in_word * PANEL), place % in_word
        codes = (word >> (place % 4 * 8 + place // 4 * 4)) & mask
        scales = load(to_halves(panel + (run // runs * stride + runs * run_size)))
        return fma(to_floats(codes), scales, scales * -offset)

    return Reader("int8", 64, run_size, locate, read)
