"""Kernels that make one row of activations a token: embedding and norms."""

from typing import Any

from npgpt.kernels.calls import PANEL, PIECE_COUNT, PIECE_FIELDS, PIECE_POSITION, PIECE_ROW, Embed, Normalise
from npgpt.kernels.jit import Pointer, inline, kernel
from npgpt.kernels.memory import load, present, store
from npgpt.kernels.vector import floats, fma, lane, lane_numbers, root, total, where_less
from npgpt.kernels.weights import reader


def embed_kernel(format: str) -> Any:
    element, group, group_stride, read = reader(format)

    @inline
    def look_up(a: Any, row: int, out: Pointer, scratch: Pointer) -> None:
        panel = a.weights + row // PANEL * a.panel_stride
        for k in range(a.columns):
            store(scratch, read(panel + k // group * group_stride, k % group))
            value = scratch[row % PANEL] * a.gain * a.scale[k] + a.common[k]
            out[k] = out[k] + value if a.by_position else value

    @kernel(Embed, element)
    def embed(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
        for index in range(first, last):
            piece = a.pieces + index * PIECE_FIELDS
            for n in range(piece[PIECE_COUNT]):
                token = piece[PIECE_ROW] + n
                row = (piece[PIECE_POSITION] + n if a.by_position else a.ids[token]) - a.first_row
                if a.ids[token] >= 0 and 0 <= row < a.rows:
                    look_up(a, row, a.out + token * a.out_stride, scratch)

    return embed


def normalise_kernel() -> Any:
    @kernel(Normalise)
    def normalise(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
        for token in range(first, last):
            x, sums, squares = a.x + token * a.stride, floats(0), floats(0)
            if present(a.bias):
                for at in range(0, a.width, PANEL):
                    sums = sums + load(x + at)
            mean = floats(total(sums)) / a.width
            for at in range(0, a.width, PANEL):
                centred = where_less(lane_numbers(), a.width - at, load(x + at) - mean, 0.0)
                squares = fma(centred, centred, squares)
            gain = 1.0 / floats(root(lane(floats(total(squares)) / a.width + a.epsilon, 0)))
            for at in range(0, a.width, PANEL):
                y = (load(x + at) - mean) * gain * load(a.weight + at)
                store(a.out + (token * a.stride + at), y + load(a.bias + at) if present(a.bias) else y)

    return normalise
