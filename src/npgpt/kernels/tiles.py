"""The matmul's inner loops: some tokens times two panels of weights, in the shapes that fit the registers.

Whatever the shape, each output is one running sum: over the inputs for floats, and over the groups' exact integer
sums for the integer formats.
"""

from collections.abc import Callable
from functools import cache

from npgpt.kernels.calls import X_CODES, X_SCALE, X_START
from npgpt.kernels.dsl.jit import Pointer, inline
from npgpt.kernels.dsl.memory import (
    CACHE_LINE,
    float_registers,
    int_registers,
    load,
    opaque,
    prefetch,
    prefetch_bytes,
    store,
    to_halves,
    to_singles,
    to_words,
)
from npgpt.kernels.dsl.vector import fma, ints, to_floats
from npgpt.kernels.simd import isa
from npgpt.kernels.weights import UNROLL, weight_reader
from npgpt.weights.format import GROUP, PANEL, Format

Strided = tuple[Pointer, int]  # the first row or panel, and the stride to the next
Activations = tuple[Pointer, int, int]  # the first, the stride of tokens, and that of groups of inputs
Shape = tuple[int, int]  # tokens and panels
Ahead = tuple[int, int]  # where prefetching starts, from the weights; and each token's share of it, out of WHOLE
Accumulate = Callable[[Strided, Strided, Activations, int, int, Ahead, int], None]

_FEW_TOKENS = 4
_SHARE_BITS = 16
WHOLE = 1 << _SHARE_BITS


def tiled(add_inputs: Callable[..., None], shapes: tuple[Shape, ...], format: Format) -> Accumulate:
    """`add_inputs(shape, totals, weights, x, inputs, ahead)` adds to one shape's totals, which are in registers."""
    group, group_size = format.group, format.group_bytes // format.element_bytes

    @inline
    def accumulate(
        out: Strided, weights: Strided, x: Activations, count: int, inputs: int, ahead: Ahead, most: int
    ) -> None:
        """out[count, TILE] += x[count, inputs] @ weights, in shapes of at most `most` tokens.

        Meanwhile it prefetches as many weights as it reads. Each shape takes its tokens' share of that, so that the
        memory works all the time, and not only for the first.
        """
        start, totals, size = 0, float_registers(), inputs // group * group_size
        for index in range(len(shapes)):
            tokens, panels = shape = shapes[index]
            while tokens <= min(count - start, most):
                own = ahead[0] + (size * start * ahead[1] >> _SHARE_BITS), tokens * ahead[1]
                for p in range(0, opaque(2) if panels == 1 else 2, panels):
                    y, w = out[0] + (start * out[1] + p * PANEL), weights[0] + p * weights[1]
                    for n in range(tokens * panels):
                        totals[n] = load(y + (n // panels * out[1] + n % panels * PANEL))
                    add_inputs(shape, totals, (w, weights[1]), (x[0] + start * x[1], x[1], x[2]), inputs, own)
                    for n in range(tokens * panels):
                        store(y + (n // panels * out[1] + n % panels * PANEL), totals[n])
                start += tokens

    return accumulate


@cache
def accumulator(format: Format) -> Accumulate:
    return _integer_accumulator(format) if format.integer else _float_accumulator(format)


def group_stride(format: Format) -> int:
    """The words that one token's group of quantised activations takes, for this instruction set."""
    return X_CODES + 2 * isa().PRODUCTS[format.bits].steps


def _float_accumulator(format: Format) -> Accumulate:
    """Multiplies float activations with weights of any format that is not rotated."""
    run_size, _, read = weight_reader(format)
    run_bytes = run_size * format.element_bytes
    run_stride = format.group_bytes * UNROLL // (format.group * format.element_bytes)

    @inline
    def add_input(shape: Shape, totals: Pointer, weights: Strided, x: Activations, run: int, place: int) -> None:
        (tokens, panels), column = shape, float_registers()
        for p in range(panels):
            column[p] = read(weights[0] + p * weights[1], run, place)
        for t in range(tokens):
            value = (x[0] + t * x[1])[run * UNROLL + place]
            for p in range(panels):
                totals[t * panels + p] = fma(column[p], value, totals[t * panels + p])

    @inline
    def add_inputs(shape: Shape, totals: Pointer, weights: Strided, x: Activations, inputs: int, ahead: Ahead) -> None:
        for run in range(opaque(inputs // UNROLL)):
            wanted = ahead[0] + (run * run_stride * ahead[1] >> _SHARE_BITS)
            for p in range(shape[1]):
                prefetch_bytes(weights[0] + (p * weights[1] + wanted), run_bytes)
            for place in range(UNROLL):
                add_input(shape, totals, weights, x, run, place)
        for place in range(opaque(inputs % UNROLL)):
            add_input(shape, totals, weights, x, inputs // UNROLL, place)

    return tiled(add_inputs, isa().FLOAT_TILES, format)


def _integer_accumulator(format: Format) -> Accumulate:
    """Multiplies quantised activations with codes."""
    steps, fetch, multiply, finish, _, self_term, x_step, x_second = isa().PRODUCTS[format.bits]
    stride, words = format.group_bytes, group_stride(format)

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
    def add_inputs(shape: Shape, totals: Pointer, weights: Strided, x: Activations, inputs: int, ahead: Ahead) -> None:
        groups = (inputs + GROUP - 1) // GROUP
        for g in range(groups):
            wanted = ahead[0] + (g * stride * ahead[1] >> _SHARE_BITS)
            if shape[0] > _FEW_TOKENS:
                prefetch_bytes(x[0] + min(g + 1, groups - 1) * x[2], 4 * shape[0] * words)
                for at in range(wanted, wanted + (stride * ahead[1] >> _SHARE_BITS), CACHE_LINE):
                    for p in range(shape[1]):
                        prefetch(weights[0] + (p * weights[1] + at))
            else:
                for p in range(shape[1]):
                    prefetch_bytes(weights[0] + (p * weights[1] + wanted), stride)
            add_group(shape, totals, (weights[0] + g * stride, weights[1]), (to_words(x[0]) + g * x[2], x[1]))

    return tiled(add_inputs, isa().INTEGER_TILES, format)
