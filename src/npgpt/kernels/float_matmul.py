"""Float activations times a tile of weights. Each output is one running sum over the inputs, whatever the shape."""

from collections.abc import Callable
from functools import cache

from npgpt.kernels.calls import PANEL
from npgpt.kernels.jit import Pointer, inline
from npgpt.kernels.memory import float_registers, load, opaque, prefetch, store
from npgpt.kernels.simd import isa
from npgpt.kernels.vector import fma
from npgpt.kernels.weights import RUN, reader

Rows = tuple[Pointer, int]  # the first row or panel, and the stride to the next
Shape = tuple[int, int]  # tokens and panels


@cache
def float_accumulator(format: str) -> Callable[[Rows, Rows, Rows, int, int, int], None]:
    _, line, run_size, locate, read = reader(format)
    large, medium, small = isa().FLOAT_TILES

    @inline
    def add_input(shape: Shape, totals: Pointer, weights: Rows, x: Rows, run: int, place: int) -> None:
        (tokens, panels), column = shape, float_registers()
        for p in range(panels):
            column[p] = read(weights[0] + p * weights[1], run, place)
        for t in range(tokens):
            value = (x[0] + t * x[1])[run * RUN + place]
            for p in range(panels):
                totals[t * panels + p] = fma(column[p], value, totals[t * panels + p])

    @inline
    def add_inputs(shape: Shape, out: Rows, weights: Rows, x: Rows, inputs: int, ahead: int) -> None:
        (tokens, panels), totals = shape, float_registers()
        for n in range(tokens * panels):
            totals[n] = load(out[0] + (n // panels * out[1] + n % panels * PANEL))
        for run in range(inputs // RUN):
            for p in range(panels):
                for at in range(0, run_size, line):
                    prefetch(locate(weights[0] + p * weights[1], run) + (ahead + at))
            for place in range(RUN):
                add_input(shape, totals, weights, x, run, place)
        for place in range(opaque(inputs % RUN)):
            add_input(shape, totals, weights, x, inputs // RUN, place)
        for n in range(tokens * panels):
            store(out[0] + (n // panels * out[1] + n % panels * PANEL), totals[n])

    @inline
    def run_shape(shape: Shape, start: int, out: Rows, weights: Rows, x: Rows, size: Shape, ahead: int) -> int:
        (tokens, panels), (count, inputs) = shape, size
        while start + tokens <= count:
            for p in range(0, opaque(2), panels):
                y, w = out[0] + (start * out[1] + p * PANEL), weights[0] + p * weights[1]
                add_inputs(shape, (y, out[1]), (w, weights[1]), (x[0] + start * x[1], x[1]), inputs, ahead)
            start += tokens
        return start

    @inline
    def accumulate(out: Rows, weights: Rows, x: Rows, count: int, inputs: int, ahead: int) -> None:
        """out[count, TILE] += x[count, inputs] @ weights, prefetching what lies `ahead` of each weight."""
        start = run_shape(large, 0, out, weights, x, (count, inputs), ahead)
        start = run_shape(medium, start, out, weights, x, (count, inputs), ahead)
        run_shape(small, start, out, weights, x, (count, inputs), ahead)

    return accumulate
