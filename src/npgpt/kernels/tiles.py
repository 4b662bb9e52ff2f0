"""Covers some tokens times two panels of weights with the shapes that fit an instruction set's registers."""

from collections.abc import Callable

from npgpt.kernels.calls import PANEL
from npgpt.kernels.jit import Pointer, inline
from npgpt.kernels.memory import float_registers, load, opaque, store

Rows = tuple[Pointer, int]  # the first row or panel, and the stride to the next
Shape = tuple[int, int]  # tokens and panels
Accumulate = Callable[[Rows, Rows, Rows, int, int, int], None]


def tiled(add_inputs: Callable[..., None], shapes: tuple[Shape, Shape, Shape]) -> Accumulate:
    """`add_inputs(shape, totals, weights, x, inputs, ahead)` adds to one shape's totals, which are in registers."""
    large, medium, small = shapes

    @inline
    def cover(shape: Shape, start: int, out: Rows, weights: Rows, x: Rows, size: tuple[int, int], ahead: int) -> int:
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
    def accumulate(out: Rows, weights: Rows, x: Rows, count: int, inputs: int, ahead: int) -> None:
        """out[count, TILE] += x[count, inputs] @ weights, prefetching what lies `ahead` of each weight."""
        start = cover(large, 0, out, weights, x, (count, inputs), ahead)
        start = cover(medium, start, out, weights, x, (count, inputs), ahead)
        cover(small, start, out, weights, x, (count, inputs), ahead)

    return accumulate
