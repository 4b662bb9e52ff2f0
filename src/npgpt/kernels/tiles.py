"""The matmul's inner loops: some tokens times two panels of weights, in the shapes that fit the registers.

Whatever the shape, each output is one running sum: over the inputs for floats, and over the groups' exact integer
sums for the integer formats.
"""

from collections.abc import Callable
from functools import cache

from npgpt.kernels.calls import X_CODES, X_SCALE, X_START
from npgpt.kernels.dsl.jit import Pointer, inline
from npgpt.kernels.dsl.memory import (
    float_registers,
    int_registers,
    load,
    opaque,
    prefetch,
    store,
    to_halves,
    to_singles,
    to_words,
)
from npgpt.kernels.dsl.vector import fma, ints, to_floats
from npgpt.kernels.simd import isa
from npgpt.kernels.weights import UNROLL, weight_reader
from npgpt.weights.format import GROUP, PANEL, Format

CACHE_LINE = 64  # bytes

Strided = tuple[Pointer, int]  # the first row or panel, and the stride to the next
Shape = tuple[int, int]  # tokens and panels
Accumulate = Callable[[Strided, Strided, Strided, int, int, int], None]


def tiled(add_inputs: Callable[..., None], shapes: tuple[Shape, Shape, Shape]) -> Accumulate:
    """`add_inputs(shape, totals, weights, x, inputs, ahead)` adds to one shape's totals, which are in registers."""
    large, medium, small = shapes

    @inline
    def cover(
        shape: Shape, start: int, out: Strided, weights: Strided, x: Strided, size: tuple[int, int], ahead: int
    ) -> int:
        (tokens, panels), (count, inputs), totals = shape, size, float_registers()
        while start + tokens <= count:
            for p in range(0, opaque(2), panels):
                y, w = out[0] + (start * out[1] + p * PANEL), weights[0] + p * weights[1]
                for n in range(tokens * panels):
                    totals[n] = load(y + (n // panels * out[1] + n % panels * PANEL))
                add_inputs(shape, totals, (w, weights[1]), (x[0] + start * x[1], x[1]), inputs, ahead)
                for n in range(tokens * panels):
                    store(y + (n // panels * out[1] + n % panels * PANEL), totals[n])
            start += tokens
        return start

    @inline
    def accumulate(out: Strided, weights: Strided, x: Strided, count: int, inputs: int, ahead: int) -> None:
        """out[count, TILE] += x[count, inputs] @ weights, prefetching what lies `ahead` of each weight."""
        start = cover(large, 0, out, weights, x, (count, inputs), ahead)
        start = cover(medium, start, out, weights, x, (count, inputs), ahead)
        cover(small, start, out, weights, x, (count, inputs), ahead)

    return accumulate


@cache
def float_accumulator(format: Format) -> Accumulate:
    """Multiplies float activations with weights of any format that is not rotated."""
    run_size, locate, read = weight_reader(format)
    line = CACHE_LINE // format.element_bytes

    @inline
    def add_input(shape: Shape, totals: Pointer, weights: Strided, x: Strided, run: int, place: int) -> None:
        (tokens, panels), column = shape, float_registers()
        for p in range(panels):
            column[p] = read(weights[0] + p * weights[1], run, place)
        for t in range(tokens):
            value = (x[0] + t * x[1])[run * UNROLL + place]
            for p in range(panels):
                totals[t * panels + p] = fma(column[p], value, totals[t * panels + p])

    @inline
    def add_inputs(shape: Shape, totals: Pointer, weights: Strided, x: Strided, inputs: int, ahead: int) -> None:
        for run in range(inputs // UNROLL):
            for p in range(shape[1]):
                for at in range(0, run_size, line):
                    prefetch(locate(weights[0] + p * weights[1], run) + (ahead + at))
            for place in range(UNROLL):
                add_input(shape, totals, weights, x, run, place)
        for place in range(opaque(inputs % UNROLL)):
            add_input(shape, totals, weights, x, inputs // UNROLL, place)

    return tiled(add_inputs, isa().FLOAT_TILES)


def integer_accumulator(format: Format) -> tuple[Accumulate, int]:
    """Multiplies quantised activations with codes. Also returns the words that a group of those activations takes."""
    steps, fetch, multiply, finish, _, self_term, x_step, x_second = isa().PRODUCTS[format.bits]
    stride, words = format.group_bytes, X_CODES + 2 * steps

    @inline
    def add_group(shape: Shape, totals: Pointer, weights: Strided, x: Strided) -> None:
        tokens, panels = shape
        sums, own, firsts, seconds = int_registers(), int_registers(), int_registers(), int_registers()
        for p in range(panels):
            own[p] = ints(0)
            for t in range(tokens):
                sums[t * panels + p] = ints(x[0][t * x[1] + X_START])
        for step in range(opaque(steps) if tokens > 1 else steps):  # unrolled, a large shape spills its sums
            for p in range(panels):
                firsts[p], seconds[p] = fetch(to_words(weights[0] + p * weights[1]), step)
                if self_term:
                    own[p] = multiply(own[p], firsts[p], seconds[p], ints(0), ints(0))
            for t in range(tokens):
                codes = x[0] + (t * x[1] + X_CODES + step * x_step)
                for p in range(panels):
                    n = t * panels + p
                    sums[n] = multiply(sums[n], firsts[p], seconds[p], ints(codes[0]), ints(codes[x_second]))
        for p in range(panels):
            scales = load(to_halves(weights[0] + (p * weights[1] + stride - 2 * PANEL)))
            for t in range(tokens):
                n, x_scale = t * panels + p, to_singles(x[0])[t * x[1] + X_SCALE]
                totals[n] = fma(to_floats(finish(sums[n]) - own[p]), scales * x_scale, totals[n])

    @inline
    def add_inputs(shape: Shape, totals: Pointer, weights: Strided, x: Strided, inputs: int, ahead: int) -> None:
        for g in range((inputs + GROUP - 1) // GROUP):
            for p in range(shape[1]):
                for line in range(0, stride, CACHE_LINE):
                    prefetch(weights[0] + (p * weights[1] + g * stride + ahead + line))
            add_group(shape, totals, (weights[0] + g * stride, weights[1]), (to_words(x[0]) + g * words, x[1]))

    return tiled(add_inputs, isa().INTEGER_TILES), words
