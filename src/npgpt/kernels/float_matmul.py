"""Float activations times a tile of weights. Each output is one running sum over the inputs, whatever the shape."""

from functools import cache

from npgpt.kernels.jit import Pointer, inline
from npgpt.kernels.memory import float_registers, opaque, prefetch
from npgpt.kernels.simd import isa
from npgpt.kernels.tiles import Accumulate, Rows, Shape, tiled
from npgpt.kernels.vector import fma
from npgpt.kernels.weights import RUN, reader


@cache
def float_accumulator(format: str) -> Accumulate:
    _, line, run_size, locate, read = reader(format)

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
    def add_inputs(shape: Shape, totals: Pointer, weights: Rows, x: Rows, inputs: int, ahead: int) -> None:
        for run in range(inputs // RUN):
            for p in range(shape[1]):
                for at in range(0, run_size, line):
                    prefetch(locate(weights[0] + p * weights[1], run) + (ahead + at))
            for place in range(RUN):
                add_input(shape, totals, weights, x, run, place)
        for place in range(opaque(inputs % RUN)):
            add_input(shape, totals, weights, x, inputs // RUN, place)

    return tiled(add_inputs, isa().FLOAT_TILES)
