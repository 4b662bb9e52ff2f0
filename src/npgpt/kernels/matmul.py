"""The matmul kernels: sums into scratch memory, then bias, activation, gate and residual.

One core reads memory fastest from several long streams at once. So a tile here is two panels half a matrix apart, a
part's tiles lie as far apart as they can, and they take turns along the inputs. The next part goes on with each stream.
"""

from typing import Any

from npgpt.kernels.calls import X_SCALE, Matmul
from npgpt.kernels.dsl.functions import activate
from npgpt.kernels.dsl.jit import Pointer, inline, kernel
from npgpt.kernels.dsl.memory import clear, load, opaque, prefetch, present, store
from npgpt.kernels.dsl.vector import fma
from npgpt.kernels.simd import isa
from npgpt.kernels.tiles import WHOLE, accumulator, group_stride
from npgpt.kernels.weights import UNROLL, weight_reader
from npgpt.weights.format import GROUP, PANEL, TILE, Format

_FEW_TOKENS = 4  # up to here memory is the limit, and a part's tiles take short turns
_SHORT_TURN = 512  # bytes of each panel
_LATENCY = 1024  # bytes that arrive while one line is on its way
_TILES_AT_ONCE = 2  # of registers, between which outputs are written: the stores then overlap with products


@inline
def _prefetch_outputs(a: Any, first: int, last: int, panel: int) -> None:
    for row in (panel * PANEL, (panel + a.tiles) * PANEL):
        prefetch(a.bias + row)
        for token in range(first, last):
            prefetch(a.out + (token * a.out_stride + row))
            if present(a.add):
                prefetch(a.add + (token * a.add_stride + row))


def matmul_kernel(format: Format) -> Any:
    locate, accumulate, integer = weight_reader(format).locate, accumulator(format), format.integer
    element_bytes, words = format.element_bytes, group_stride(format) if integer else 0
    group_bytes = format.nbytes(TILE, GROUP) // 2
    largest_tile = (isa().INTEGER_TILES if integer else isa().FLOAT_TILES)[0][0]

    @inline
    def finish(a: Any, first: int, last: int, panel: int, sums: Pointer) -> None:
        row = panel * PANEL
        bias = load(a.bias + row)
        offsets = a.x + (a.inputs + GROUP - 1) // GROUP * a.tokens[0] * words
        for token in range(first, last):
            y = fma(load(sums + (token - first) * TILE), a.gain, bias)
            if integer and a.has_offsets:
                y = y + offsets[token * words + X_SCALE]
            y = activate(y, a.activation)
            if present(a.times):
                y = y * load(a.times + (token * a.out_stride + row))
            if present(a.add):
                y = y + load(a.add + (token * a.add_stride + row))
            store(a.out + (token * a.out_stride + row), y)

    @inline
    def take_turn(a: Any, first: int, last: int, panel: int, sums: Pointer, tap: int, start: int, inputs: int) -> None:
        """Add some inputs to a tile's sums, and finish them if these are the last."""
        count, tile_tokens = last - first, min(a.tile_tokens, largest_tile)
        weights = locate(a.weights + (panel * a.panel_stride + tap * a.inputs * PANEL), start // UNROLL)
        token_stride, x_group = (words, a.tokens[0] * words) if integer else (a.x_stride, GROUP)
        x = a.x + (tap * a.tap_stride + start // GROUP * x_group)
        size, share = inputs // GROUP * group_bytes // element_bytes, WHOLE // count
        ahead = a.prefetch // element_bytes if count <= tile_tokens else size + _LATENCY // element_bytes
        ending = start + inputs == a.inputs and tap + 1 == a.taps
        token = first
        while token < last:
            stop, own = min(token + _TILES_AT_ONCE * tile_tokens, last), sums + (token - first) * TILE
            if ending:
                _prefetch_outputs(a, token, stop, panel)
            accumulate(
                (own, TILE),
                (weights, a.tiles * a.panel_stride),
                (x + token * token_stride, token_stride, x_group),
                stop - token,
                inputs,
                (ahead + size * (token - first) * share // WHOLE, share),
                tile_tokens,
            )
            for side in range(opaque(2) if ending else 0):
                finish(a, token, stop, panel + side * a.tiles, own + side * PANEL)
            token = stop

    @kernel(Matmul, format.element)
    def matmul(a: Any, first: int, last: int, chunk: int, scratch: Pointer) -> None:
        count = last - first
        for part in range(chunk * a.parts_in_chunk, (chunk + 1) * a.parts_in_chunk):
            tiles = (a.tiles - part + a.parts - 1) // a.parts
            few = count <= _FEW_TOKENS
            turn = GROUP * max(1, (_SHORT_TURN if few and tiles > 1 else a.pass_bytes) // group_bytes)
            clear(scratch, tiles * count * TILE)
            for tap in range(a.taps):
                start = 0
                while start < a.inputs:
                    inputs = turn if 2 * (a.inputs - start) > 3 * turn else a.inputs - start
                    for n in range(tiles):
                        take_turn(a, first, last, part + n * a.parts, scratch + n * count * TILE, tap, start, inputs)
                    start += inputs

    return matmul
