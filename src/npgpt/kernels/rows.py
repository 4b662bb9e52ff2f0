"""Kernels that make one row of activations a token: embedding, norms, scaling and gathering."""

from typing import Any

from npgpt.kernels.calls import PIECE_COUNT, PIECE_FIELDS, PIECE_POSITION, PIECE_ROW, Embed, Gather, Normalise, Scale
from npgpt.kernels.dsl.functions import HADAMARD_GAIN, hadamard, sigmoid
from npgpt.kernels.dsl.jit import Pointer, inline, kernel
from npgpt.kernels.dsl.memory import load, opaque, prefetch, prefetch_bytes, present, store
from npgpt.kernels.dsl.vector import floats, fma, lane, lane_numbers, reduce_sum, sqrt, where_less
from npgpt.kernels.weights import unpacker
from npgpt.weights.format import GROUP, PANEL, TILE, Format


def embed_kernel(format: Format) -> Any:
    unpack = unpacker(format)

    @inline
    def look_up(a: Any, row: int, out: Pointer, scratch: Pointer) -> None:
        panel, growth = a.weights + row // PANEL * a.panel_stride, HADAMARD_GAIN if a.rotated else 1
        for start in range(0, a.columns, GROUP):
            unpack(scratch + GROUP, panel, a.traits, start // GROUP, a.columns)
            for k in range(opaque(GROUP)):
                scratch[k] = scratch[GROUP + k * PANEL + row % PANEL]
            values = load(scratch), load(scratch + PANEL), load(scratch + 2 * PANEL), load(scratch + 3 * PANEL)
            if a.rotated:
                values = hadamard(*values)
            for v, value in enumerate(values):
                at = start + v * PANEL
                value = where_less(lane_numbers(), a.columns - at, value * a.gain / growth, 0.0)
                value = fma(value, load(a.scale + at), load(a.mean_row + at))
                store(out + at, load(out + at) + value if a.adds else value)

    @kernel(Embed, format.element)
    def embed(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
        for index in range(first, last):
            piece = a.pieces + index * PIECE_FIELDS
            for n in range(piece[PIECE_COUNT]):
                token = piece[PIECE_ROW] + n
                row = (piece[PIECE_POSITION] + n if a.by_position else a.ids[token]) - a.first_row
                if a.ids[token] >= 0 and 0 <= row < a.rows:
                    look_up(a, row, a.out + token * a.out_stride, scratch)

    return embed


@kernel(Normalise)
def normalise_kernel(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
    if first == 0:  # after a pass through all the weights, these are in no cache
        prefetch_bytes(a.weight, 4 * a.width)
        prefetch_bytes(a.bias, 4 * a.width if present(a.bias) else 0)
    for run in range(first * a.runs, last * a.runs):  # each overwrites what the one before wrote past its end
        start = run // a.runs * a.x_stride + run % a.runs * a.width
        x, sums, squares = a.x + start, floats(0), floats(0)
        if present(a.bias):
            for at in range(0, a.width, TILE):
                sums = sums + (load(x + at) + load(x + (at + PANEL)))
        mean = floats(reduce_sum(sums)) / a.width
        for at in range(0, a.width, TILE):
            low = where_less(lane_numbers(), a.width - at, load(x + at) - mean, 0.0)
            high = where_less(lane_numbers(), a.width - at - PANEL, load(x + (at + PANEL)) - mean, 0.0)
            squares = squares + fma(low, low, high * high)
        gain = 1.0 / floats(sqrt(lane(floats(reduce_sum(squares)) / a.width + a.epsilon, 0)))
        for at in range(0, a.width, PANEL):
            prefetch(x + (a.x_stride + at))
            y = (load(x + at) - mean) * gain * load(a.weight + at)
            y = y + load(a.bias + at) if present(a.bias) else y
            store(a.out + (start + at), y + load(a.add + (start + at)) if present(a.add) else y)


@kernel(Scale)
def scale_kernel(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
    size = PANEL if a.run == 1 else a.run
    for token in range(first, last):
        x, gates, out = a.x + token * a.x_stride, a.gates + token * a.gates_stride, token * a.out_stride
        for run in range((a.width + size - 1) // size):
            start, factor = run * size, floats(a.factor)
            if present(a.gates):
                factor = sigmoid(load(gates + start) if a.run == 1 else floats(gates[run]))
            for at in range(start, start + size, PANEL):  # the next run overwrites what is past this one
                y = where_less(lane_numbers(), a.width - at, load(x + at) * factor, 0.0)
                store(a.out + (out + at), y + load(a.add + (out + at)) if present(a.add) else y)


@kernel(Gather)
def gather_kernel(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
    for row in range(first, last):
        x, out = a.x + (a.rows[row] if present(a.rows) else row) * a.x_stride, a.out + row * a.x_stride
        if present(a.columns):
            for k in range(a.width):
                out[k] = x[a.columns[k]] * a.scale[k]
        else:
            for at in range(0, a.width + PANEL, PANEL):  # a whole tile: a clamped matmul leaves ones in its padding
                store(out + at, load(x + at))
