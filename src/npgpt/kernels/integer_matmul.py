"""Rounds activations to int8, and multiplies them with a tile of codes.

A group of rounded activations is 32-bit words: [float32 scale][the sums' starting word][codes].
Each output is one running float sum over the groups' exact integer sums, whatever the shape.
"""

from typing import Any

from npgpt.kernels.calls import GROUP, PANEL, Round
from npgpt.kernels.functions import SPREAD, hadamard, nearest
from npgpt.kernels.jit import Pointer, inline, kernel
from npgpt.kernels.memory import (
    float_registers,
    int_registers,
    load,
    opaque,
    prefetch,
    store,
    to_bytes,
    to_halves,
    to_singles,
    to_words,
)
from npgpt.kernels.simd import isa
from npgpt.kernels.tiles import Accumulate, Rows, Shape, tiled
from npgpt.kernels.vector import absolute, floats, fma, ints, lane, maximum, peak, to_floats, total
from npgpt.kernels.weights import group_bytes

_SCALE, _START, _CODES = range(3)
_VECTORS = GROUP // PANEL


def round_kernel(format: str) -> Any:
    product = isa().PRODUCTS[format]
    prepare, words = product.prepare, _CODES + 2 * product.steps

    @kernel(Round)
    def round_rows(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
        values = float_registers()
        for token in range(first, last):
            x, common = a.x + token * a.x_stride, floats(0)
            for g in range(a.groups):
                out = a.out + (token * a.out_stride + g * words)
                for v in range(_VECTORS):
                    at = g * GROUP + v * PANEL
                    value = load(x + at)
                    common = fma(value, load(a.common + at), common)
                    values[v] = (value - load(a.shift + at)) * load(a.scale + at)
                values[0], values[1], values[2], values[3] = hadamard(values[0], values[1], values[2], values[3])
                largest = floats(1e-30)
                for v in range(_VECTORS):
                    largest = maximum(largest, absolute(values[v]))
                top = floats(peak(largest))
                for v in range(_VECTORS):
                    store(to_bytes(out + _CODES) + v * PANEL, nearest(values[v] * (127.0 / top)))
                to_singles(out)[_SCALE] = lane(top * (1 / (127 * SPREAD)), 0)
            for g in range(a.groups):  # a pass of its own: loading codes just after storing them would stall
                out = a.out + (token * a.out_stride + g * words)
                out[_START] = prepare(out + _CODES)
            a.offsets[token] = total(common)  # NaN if any input is not finite, which the codes would hide

    return round_rows


def integer_accumulator(format: str) -> tuple[Accumulate, int]:
    """With the words that a group of its activations takes."""
    steps, fetch, multiply, finish, _, self_term, x_step, x_second = isa().PRODUCTS[format]
    stride, words = group_bytes(format), _CODES + 2 * steps

    @inline
    def add_group(shape: Shape, totals: Pointer, weights: Rows, x: Rows) -> None:
        tokens, panels = shape
        sums, own, firsts, seconds = int_registers(), int_registers(), int_registers(), int_registers()
        for p in range(panels):
            own[p] = ints(0)
            for t in range(tokens):
                sums[t * panels + p] = ints(x[0][t * x[1] + _START])
        for step in range(opaque(steps) if tokens > 1 else steps):  # unrolled, a large shape spills its sums
            for p in range(panels):
                firsts[p], seconds[p] = fetch(to_words(weights[0] + p * weights[1]), step)
                if self_term:
                    own[p] = multiply(own[p], firsts[p], seconds[p], ints(0), ints(0))
            for t in range(tokens):
                codes = x[0] + (t * x[1] + _CODES + step * x_step)
                for p in range(panels):
                    n = t * panels + p
                    sums[n] = multiply(sums[n], firsts[p], seconds[p], ints(codes[0]), ints(codes[x_second]))
        for p in range(panels):
            scales = load(to_halves(weights[0] + (p * weights[1] + stride - 2 * PANEL)))
            for t in range(tokens):
                n, x_scale = t * panels + p, to_singles(x[0])[t * x[1] + _SCALE]
                totals[n] = fma(to_floats(finish(sums[n]) - own[p]), scales * x_scale, totals[n])

    @inline
    def add_inputs(shape: Shape, totals: Pointer, weights: Rows, x: Rows, inputs: int, ahead: int) -> None:
        for g in range((inputs + GROUP - 1) // GROUP):
            for p in range(shape[1]):
                for line in range(0, stride, 64):
                    prefetch(weights[0] + (p * weights[1] + g * stride + ahead + line))
            add_group(shape, totals, (weights[0] + g * stride, weights[1]), (to_words(x[0]) + g * words, x[1]))

    return tiled(add_inputs, isa().INTEGER_TILES), words
