"""The matmul kernels: sums into scratch memory, then bias, activation, gate and residual.

One core reads memory fastest from several long streams at once. So a tile here is two panels half a matrix apart, a
part's tiles lie as far apart as they can, and they take turns along the inputs. The next part goes on with each stream.
"""

from typing import Any, NamedTuple

from npgpt.kernels import calls
from npgpt.kernels.adapters import start_sums
from npgpt.kernels.amx_matmul import tile_loop
from npgpt.kernels.calls import BLOCK_GROUPS, LONGEST_TURN, MATMUL_ROOM, X_SCALE, Matmul, group_words
from npgpt.kernels.dsl import amx
from npgpt.kernels.dsl.functions import activate
from npgpt.kernels.dsl.jit import Pointer, inline, kernel
from npgpt.kernels.dsl.memory import clear, load, opaque, prefetch, prefetch_bytes, present, store
from npgpt.kernels.dsl.vector import fma
from npgpt.kernels.simd import has_amx, isa
from npgpt.kernels.tiles import (
    WHOLE,
    Accumulate,
    Activations,
    Ahead,
    Panels,
    Strided,
    accumulator,
    expander,
    group_stride,
    size_of,
)
from npgpt.kernels.weights import RUN_FACTORS, locate_group, read_factors, unpacker
from npgpt.weights.format import BFLOAT16, FLOAT32, GROUP, PANEL, TILE, Format

_MEMORY_BOUND = 2  # tokens, up to which a part's tiles take short turns
_FEW_TOKENS = 4
_SHORT_TURN = 1088  # bytes of each panel: two groups of INT4. With one, the turns' own work is a tenth of decode
_FEW_TOKENS_TURN = 256  # inputs, where factors are read first
_EXPANDED_TURN = MATMUL_ROOM * 4 // TILE * 2 // 3  # inputs, a byte each; the last turn may be half more
_LATENCY = 1024  # bytes that arrive while one line is on its way
_TILES_AT_ONCE = 2  # of registers, between which outputs are written: the stores then overlap with products
_SMALL_TILE = 4  # tokens
_MANY_TOKENS = 8  # for more than these, it can pay to look codes up ahead
_ALL_TILES = 1 << 16  # where weights are unpacked first, so that each is unpacked once


class _Chunk(NamedTuple):
    first: int  # token
    last: int
    weights: Pointer  # the matrix's, or one expert's
    bias: Pointer


@inline
def _find_chunk(a: Any, first: int, last: int) -> _Chunk:
    if not present(a.segments):
        return _Chunk(first, last, a.weights, a.bias)
    segment = a.segments + first * calls.SEGMENT_FIELDS
    panel = segment[calls.SEGMENT_EXPERT] * 2 * a.tiles
    first, last = segment[calls.SEGMENT_FIRST], segment[calls.SEGMENT_LAST]
    return _Chunk(first, last, a.weights + panel * a.panel_stride, a.bias + panel * PANEL)


@inline
def _prefetch_outputs(a: Any, bias: Pointer, first: int, last: int, panel: int) -> None:
    for row in (panel * PANEL, (panel + a.tiles) * PANEL):
        prefetch(bias + row)
        for token in range(first, last):
            prefetch(a.out + (token * a.out_stride + row))
            if present(a.add):
                prefetch(a.add + (token * a.add_stride + row))


def matmul_kernel(format: Format) -> Any:
    return _matmul(format, accumulator(format), quantised=format.coded)


def unpacking_matmul_kernel(format: Format) -> Any:
    """Multiplies float activations with any unrotated codes, a group at a time. It takes all their traits as data."""
    unpack, add_floats, size_in_panel = unpacker(format), accumulator(FLOAT32), size_of(format)

    @inline
    def accumulate(
        out: Strided, weights: Panels, x: Activations, count: int, inputs: int, ahead: Ahead, most: int
    ) -> None:
        panel, stride, traits, unpacked = weights
        for start in range(0, inputs, GROUP):
            for p in range(opaque(2)):
                wanted = panel + (p * stride + size_in_panel(weights, start) + ahead[0])
                prefetch_bytes(wanted, size_in_panel(weights, GROUP))
                unpack(unpacked + p * GROUP * PANEL, panel + p * stride, traits, start // GROUP, inputs)
            rows = x[0] + start, x[1], x[2]
            add_floats(out, (unpacked, GROUP * PANEL), rows, count, min(GROUP, inputs - start), (0, 0), most)

    return _matmul(format, accumulate, quantised=False)


def _matmul(format: Format, accumulate: Accumulate, quantised: bool) -> Any:
    """`quantised` says whether the activations are."""
    rotated, unrotated, run, midpoint = format.rotated, format.unrotated_codes, format.run, format.midpoint
    element_bytes, size_in_panel = format.element_bytes, size_of(format)
    splits = has_amx() and format == BFLOAT16  # then the activations come as terms of that type
    words, terms = group_words(format) if splits else group_stride(format) if quantised else 0, 2 if unrotated else 1
    largest_tile = (isa().INTEGER_TILES if quantised else isa().FLOAT_TILES)[0][0]
    has_factors, tiles_at_once = unrotated and quantised, _ALL_TILES if unrotated and not quantised else _TILES_AT_ONCE
    on_tiles = splits or (has_amx() and quantised)
    # A small tile of registers shares each look-up among too few tokens. A large one is faster with its weights packed.
    expands = on_tiles or (rotated and bool(format.table) and largest_tile <= _SMALL_TILE)
    loop: Any = [None] * 6
    if on_tiles:
        loop = tile_loop(format)
    elif expands:
        loop = _MANY_TOKENS + 1, _EXPANDED_TURN, None, expander(format), None, accumulator(format, expanded=True)
    fewest, expanded_turn, configure, expand, portion, accumulate_expanded = loop
    room = MATMUL_ROOM if unrotated or expands else 0  # in scratch memory, before the sums: for factors, or for weights

    @inline
    def finish(a: Any, biases: Pointer, first: int, last: int, panel: int, sums: Pointer) -> None:
        row = panel * PANEL
        bias = load(biases + row)
        offsets = a.x + (a.inputs + GROUP - 1) // GROUP * a.tokens[0] * words
        for token in range(first, last):
            y = fma(load(sums + (token - first) * TILE), a.gain, bias)
            if rotated and a.has_offsets:
                y = y + offsets[token * words + X_SCALE]
            if present(a.affines) and a.row_adapters[token] >= 0:
                gains = a.affines + (a.row_adapters[token] * 2 * a.tiles * TILE + row)
                y = fma(y, load(gains), load(gains + a.tiles * TILE))
            y = activate(y, a.activation, a.limit)
            if present(a.times):
                y = y * load(a.times + (token * a.out_stride + row))
            if present(a.add):
                y = y + load(a.add + (token * a.add_stride + row))
            store(a.out + (token * a.out_stride + row), y)

    @inline
    def take_turn(a: Any, chunk: _Chunk, matrix: Panels, panel: int, sums: Pointer, turn: tuple[int, int, int]) -> None:
        """Add some inputs to a tile's sums, and finish them if these are the last."""
        (tap, start, inputs), first, last = turn, chunk.first, chunk.last
        count, tile_tokens = last - first, min(a.tile_tokens, largest_tile)
        weights = matrix[0] + (panel * a.panel_stride + tap * a.inputs * PANEL + size_in_panel(matrix, start))
        token_stride, x_group = (words, terms * a.tokens[0] * words) if quantised or splits else (a.x_stride, GROUP)
        x = a.x + (tap * a.tap_stride + start // GROUP * x_group)
        size, share = size_in_panel(matrix, inputs // GROUP * GROUP), WHOLE // count
        ahead = a.prefetch // element_bytes if count <= tile_tokens else size + _LATENCY // element_bytes
        if splits:  # a turn's weights are all read at its start
            ahead = size + _LATENCY // element_bytes
        if has_factors and count > 1:  # once for all tokens. They lie all through the turn, so prefetch a turn ahead
            for g in range((inputs + GROUP - 1) // GROUP):
                (block, at), out = locate_group(weights, a.traits, g), matrix[3] + g * (GROUP // run) * RUN_FACTORS
                read_factors(out, (block, matrix[1], 2), a.traits, (at, GROUP // run, run), midpoint)
            ahead = size + a.prefetch if count <= tile_tokens else ahead
        elif has_factors:  # a lone token reads a block's scales, which end it, before its codes
            ahead = max(ahead, a.traits[BLOCK_GROUPS] * size_in_panel(matrix, GROUP) + _LATENCY)
        tile = weights, matrix[1], matrix[2], matrix[3]
        if expands and count >= fewest:
            expand(tile, inputs)
        ending = start + inputs == a.inputs and tap + 1 == a.taps
        token = first
        while token < last:
            stop, own = min(token + tiles_at_once * tile_tokens, last), sums + (token - first) * TILE
            if on_tiles:
                stop = token + portion(last - token)
            if ending:
                _prefetch_outputs(a, chunk.bias, token, stop, panel)
            rows = x + token * token_stride, token_stride, x_group
            own_ahead = ahead + size * (token - first) * share // WHOLE, share
            if splits or (on_tiles and stop - token >= fewest):
                accumulate_expanded(matrix[4], own, tile, rows, stop - token, inputs, own_ahead)
            elif not on_tiles and expands and count >= fewest:
                accumulate_expanded((own, TILE), tile, rows, stop - token, inputs, own_ahead, tile_tokens)
            else:
                accumulate((own, TILE), tile, rows, stop - token, inputs, own_ahead, tile_tokens)
            for side in range(opaque(2) if ending else 0):
                finish(a, chunk.bias, token, stop, panel + side * a.tiles, own + side * PANEL)
            token = stop

    @kernel(Matmul, format.element)
    def matmul(a: Any, first: int, last: int, number: int, scratch: Pointer) -> None:
        chunk = _find_chunk(a, first, last)
        count, sums = chunk.last - chunk.first, scratch + room
        matrix = chunk.weights, a.tiles * a.panel_stride, a.traits, scratch, amx.tile_registers()
        if on_tiles and count >= fewest:
            configure(matrix[4], count)
        block = GROUP * (a.traits[BLOCK_GROUPS] if unrotated else 1)
        for part in range(number * a.parts_in_chunk, (number + 1) * a.parts_in_chunk):
            tiles = (a.tiles - part + a.parts - 1) // a.parts
            turn_bytes = _SHORT_TURN if count <= _MEMORY_BOUND and tiles > 1 else a.pass_bytes
            turn = block * max(1, turn_bytes // (size_in_panel(matrix, block) * element_bytes))
            if has_factors and count > 1:
                turn = min(turn, _FEW_TOKENS_TURN if count <= _FEW_TOKENS else LONGEST_TURN)
            if expands and count >= fewest:
                turn = min(turn, expanded_turn)
            clear(sums, tiles * count * TILE)
            for n in range(2 * tiles if present(a.bundles) and a.bundle_count[0] else 0):
                panel = part + n // 2 * a.parts + n % 2 * a.tiles
                start_sums(a, sums + (n // 2 * count * TILE + n % 2 * PANEL), panel, first, last)
            for tap in range(a.taps):
                start = 0
                while start < a.inputs:
                    inputs = turn if 2 * (a.inputs - start) > 3 * turn else a.inputs - start
                    for n in range(tiles):
                        take_turn(a, chunk, matrix, part + n * a.parts, sums + n * count * TILE, (tap, start, inputs))
                    start += inputs
        if on_tiles and count >= fewest:
            amx.release(matrix[4])

    return matmul
