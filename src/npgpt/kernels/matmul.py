"""The matmul kernels: a tile of outputs at a time into scratch memory, then bias, activation, gate and residual."""

from typing import Any

from npgpt.kernels.calls import GROUP, PANEL, TILE, Matmul
from npgpt.kernels.float_matmul import float_accumulator
from npgpt.kernels.functions import activate
from npgpt.kernels.integer_matmul import integer_multiplier
from npgpt.kernels.jit import Pointer, inline, kernel
from npgpt.kernels.memory import load, present, store
from npgpt.kernels.vector import floats, fma
from npgpt.kernels.weights import reader

_AHEAD = 1024  # elements


@inline
def _finish(a: Any, first: int, last: int, tile: int, sums: Pointer) -> None:
    for token in range(first, last):
        for column in range(0, TILE, PANEL):
            row = tile * TILE + column
            y = fma(load(sums + ((token - first) * TILE + column)), a.gain, load(a.bias + row))
            if present(a.offsets):
                y = y + a.offsets[token]
            y = activate(y, a.activation)
            if present(a.times):
                y = y * load(a.times + (token * a.out_stride + row))
            if present(a.add):
                y = y + load(a.add + (token * a.add_stride + row))
            store(a.out + (token * a.out_stride + row), y)


def _integer_sums(format: str) -> Any:
    multiply = integer_multiplier(format)

    @inline
    def sum_tile(a: Any, weights: Pointer, x: Pointer, count: int, sums: Pointer) -> None:
        multiply((sums, TILE), (weights, a.panel_stride), (x, a.x_stride), count, (a.inputs + GROUP - 1) // GROUP)

    return sum_tile


def _float_sums(format: str) -> Any:
    accumulate = float_accumulator(format)

    @inline
    def sum_tile(a: Any, weights: Pointer, x: Pointer, count: int, sums: Pointer) -> None:
        for at in range(0, count * TILE, PANEL):
            store(sums + at, floats(0))
        for tap in range(a.taps):
            w, rows = weights + tap * a.inputs * PANEL, x + tap * a.tap_stride
            accumulate((sums, TILE), (w, a.panel_stride), (rows, a.x_stride), count, a.inputs, _AHEAD)

    return sum_tile


def matmul_kernel(format: str) -> Any:
    sum_tile = _integer_sums(format) if format.startswith("int") else _float_sums(format)

    @kernel(Matmul, reader(format).element)
    def matmul(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
        for tile in range(part * a.tiles, min((part + 1) * a.tiles, a.total_tiles)):
            sum_tile(a, a.weights + 2 * tile * a.panel_stride, a.x + first * a.x_stride, last - first, scratch)
            _finish(a, first, last, tile, scratch)

    return matmul
