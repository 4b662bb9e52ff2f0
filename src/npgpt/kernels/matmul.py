"""The matmul kernels: sums into scratch memory, then bias, activation, gate and residual.

One core reads memory fastest from several long streams at once. So a tile here is two panels half a matrix apart, a
part's tiles lie as far apart as they can, and they take turns along the inputs. The next part goes on with each stream.
"""

from typing import Any

from npgpt.kernels.calls import Matmul
from npgpt.kernels.dsl.functions import activate
from npgpt.kernels.dsl.jit import Pointer, inline, kernel
from npgpt.kernels.dsl.memory import clear, load, opaque, present, store
from npgpt.kernels.dsl.vector import fma
from npgpt.kernels.tiles import float_accumulator, integer_accumulator
from npgpt.kernels.weights import UNROLL, weight_reader
from npgpt.weights.format import GROUP, PANEL, TILE, Format

_FEW_TOKENS = 4  # up to here memory is the limit, and turns are short
_SHORT_TURN, _LONG_TURN = 512, 12288  # bytes of each panel; a long turn still stays in the first-level cache
_AHEAD = 768  # bytes


@inline
def _finish(a: Any, first: int, last: int, panel: int, sums: Pointer) -> None:
    row = panel * PANEL
    for token in range(first, last):
        y = fma(load(sums + (token - first) * TILE), a.gain, load(a.bias + row))
        if present(a.offsets):
            y = y + a.offsets[token]
        y = activate(y, a.activation)
        if present(a.times):
            y = y * load(a.times + (token * a.out_stride + row))
        if present(a.add):
            y = y + load(a.add + (token * a.add_stride + row))
        store(a.out + (token * a.out_stride + row), y)


def matmul_kernel(format: Format) -> Any:
    run_size, locate, _ = weight_reader(format)
    accumulate, x_group = integer_accumulator(format) if format.integer else (float_accumulator(format), GROUP)
    group_bytes = run_size * format.element_bytes * GROUP // UNROLL
    short, long = (GROUP * max(1, turn // group_bytes) for turn in (_SHORT_TURN, _LONG_TURN))
    near, far = _AHEAD // format.element_bytes, _LONG_TURN // format.element_bytes

    @kernel(Matmul, format.element)
    def matmul(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
        count, half = last - first, a.tiles * a.panel_stride
        turn, ahead = (short, near) if count <= _FEW_TOKENS else (long, far)
        tiles = (a.tiles - part + a.parts - 1) // a.parts
        clear(scratch, tiles * count * TILE)
        for tap in range(a.taps):
            start = 0
            while start < a.inputs:
                x = a.x + (first * a.x_stride + tap * a.tap_stride + start // GROUP * x_group), a.x_stride
                for n in range(tiles):
                    panel = a.weights + ((part + n * a.parts) * a.panel_stride + tap * a.inputs * PANEL)
                    sums, weights = (scratch + n * count * TILE, TILE), (locate(panel, start // UNROLL), half)
                    accumulate(sums, weights, x, count, min(turn, a.inputs - start), ahead)
                start += turn
        for n in range(tiles):
            for side in range(opaque(2)):
                _finish(
                    a, first, last, part + n * a.parts + side * a.tiles, scratch + (n * count * TILE + side * PANEL)
                )

    return matmul
