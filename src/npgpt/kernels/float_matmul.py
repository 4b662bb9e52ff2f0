"""Float activations times a tile of weights. Each output is one running sum over the inputs, whatever the shape."""

from collections.abc import Callable
from functools import cache

from npgpt.kernels.calls import PANEL
from npgpt.kernels.jit import Pointer, inline
from npgpt.kernels.memory import float_registers, load, prefetch, store
from npgpt.kernels.simd import isa
from npgpt.kernels.vector import fma
from npgpt.kernels.weights import reader

Rows = tuple[Pointer, int]  # the first row or panel, and the stride to the next


@cache
def float_accumulator(format: str) -> Callable[[Rows, Rows, Rows, int, int, int], None]:
    _, group, group_stride, read = reader(format)
    large, medium, small = isa().FLOAT_TILES

    @inline
    def run_shape(
        shape: tuple[int, int], start: int, out: Rows, weights: Rows, x: Rows, count: int, inputs: int, ahead: int
    ) -> int:
        tokens, panels = shape
        totals, column = float_registers(), float_registers()
        while start + tokens <= count:
            for first in range(0, 2, panels):
                w, y, row = (
                    weights[0] + first * weights[1],
                    out[0] + (start * out[1] + first * PANEL),
                    x[0] + start * x[1],
                )
                for t in range(tokens):
                    for p in range(panels):
                        totals[t * panels + p] = load(y + (t * out[1] + p * PANEL))
                for g in range((inputs + group - 1) // group):
                    for k in range(group):
                        for p in range(panels):
                            at = w + (p * weights[1] + g * group_stride)
                            if k % 4 == 0:
                                prefetch(at + (ahead + k * group_stride // group))
                            column[p] = read(at, k)
                        for t in range(tokens):
                            value = row[t * x[1] + g * group + k]
                            for p in range(panels):
                                totals[t * panels + p] = fma(column[p], value, totals[t * panels + p])
                for t in range(tokens):
                    for p in range(panels):
                        store(y + (t * out[1] + p * PANEL), totals[t * panels + p])
            start += tokens
        return start

    @inline
    def accumulate(out: Rows, weights: Rows, x: Rows, count: int, inputs: int, ahead: int) -> None:
        """out[count, TILE] += x[count, inputs] @ weights, prefetching what lies `ahead` of each weight."""
        start = run_shape(large, 0, out, weights, x, count, inputs, ahead)
        start = run_shape(medium, start, out, weights, x, count, inputs, ahead)
        run_shape(small, start, out, weights, x, count, inputs, ahead)

    return accumulate
