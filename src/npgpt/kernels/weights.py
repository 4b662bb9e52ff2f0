"""Reads packed weights (laid out in weights/matrix.py) as floats: one input's weights for a panel's 16 rows."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from npgpt.kernels.dsl.jit import Pointer, Vector, inline
from npgpt.kernels.dsl.memory import load, to_halves, to_words
from npgpt.kernels.dsl.vector import fma, to_floats
from npgpt.weights.format import PANEL, Format

UNROLL = 8  # inputs in a run: a kernel reads them in one unrolled go


class WeightReader(NamedTuple):
    run_size: int  # elements that a run takes, scales aside
    locate: Callable[..., Any]  # (panel, run) -> where its weights start
    read: Callable[..., Any]  # (panel, run, input within the run) -> floats


@inline
def _locate_floats(panel: Pointer, run: int) -> Pointer:
    return panel + run * UNROLL * PANEL


@inline
def _read_floats(panel: Pointer, run: int, place: int) -> Vector:
    return load(panel + (run * UNROLL + place) * PANEL)


@cache
def weight_reader(format: Format) -> WeightReader:
    if not format.coded:
        return WeightReader(UNROLL * PANEL, _locate_floats, _read_floats)
    stride, zero_point = format.group_bytes, format.zero_point
    in_word = 32 // format.bits
    mask = 2**format.bits - 1
    run_size = PANEL * UNROLL * format.bits // 8
    runs = format.group // UNROLL

    @inline
    def locate(panel: Pointer, run: int) -> Pointer:
        return panel + (run // runs * stride + run % runs * run_size)

    @inline
    def read(panel: Pointer, run: int, place: int) -> Vector:
        word, place = load(to_words(locate(panel, run)) + place // in_word * PANEL), place % in_word
        codes = (word >> (place % 4 * 8 + place // 4 * 4)) & mask
        scales = load(to_halves(panel + (run // runs * stride + runs * run_size)))
        return fma(to_floats(codes), scales, scales * -zero_point)

    return WeightReader(run_size, locate, read)
