"""The matmul's inner loops on AMX tiles. A turn's weights are first expanded in scratch memory, as the tiles want them.

Codes give the other sets' bits: the same exact sums, scaled in the same order. So rows that fill no tile stay on VNNI.
bfloat16 weights meet each activation as three bfloat16 terms, whose sum is exact. Tiles add those products in an order
of their own, so even a lone row takes them.
"""

from collections.abc import Callable
from typing import NamedTuple

from npgpt.kernels.calls import MATMUL_ROOM, MINS, RUN_SCALE, RUN_SUM, RUN_WORDS, TERMS, X_CODES, X_SCALE
from npgpt.kernels.dsl import amx
from npgpt.kernels.dsl.amx import LEFT, RIGHT, ROW_BYTES, ROWS, SUMS
from npgpt.kernels.dsl.functions import pair_bfloats
from npgpt.kernels.dsl.jit import Lanes, Pointer, inline
from npgpt.kernels.dsl.memory import float_registers, load, opaque, prefetch_bytes, store, to_bytes, to_halves, to_words
from npgpt.kernels.dsl.vector import floats, fma, to_floats
from npgpt.kernels.tiles import SHARE_BITS, Activations, Ahead, Panels, code_words, expander, group_stride, size_of
from npgpt.kernels.weights import RUN_FACTORS
from npgpt.weights.format import GROUP, PANEL, TILE, Format

_SHORT_TURN = 256  # inputs. With half as many more, they fill the room as bfloat16, or as bytes behind their factors
_FACTORS = MATMUL_ROOM // 2  # floats of the room that are kept for those
_STRIDE = 4 * TILE  # bytes from one row to the next, of sums and of expanded weights
_DEPTH = 2 * ROWS  # bfloat16 inputs in a product: a word holds inputs k and k + 16


class TileLoop(NamedTuple):
    fewest: int  # tokens that it takes
    turn: int  # the most inputs; the last turn may be half more
    configure: Callable[[Pointer, int], None]  # (tiles, the chunk's tokens)
    expand: Callable[[Panels, int], None]  # (weights, inputs)
    portion: Callable[[int], int]  # (tokens that are left) -> those to take next
    accumulate: Callable[..., None]  # (tiles, sums [token][TILE], weights, x, tokens, inputs, ahead)


def tile_loop(format: Format) -> TileLoop:
    if format.coded:
        return _multiply_codes(format)
    return TileLoop(1, _SHORT_TURN, _configure_bfloats, _expand_bfloats, _bfloat_portion, _multiply_bfloats)


@inline
def _prefetch_share(start: Pointer, size: int, step: int, share: int) -> None:
    """Prefetch some tokens' share of the `size` bytes that each step reads of a panel."""
    prefetch_bytes(to_bytes(start) + (step * size * share >> SHARE_BITS), size * share >> SHARE_BITS)


def _multiply_codes(format: Format) -> TileLoop:
    rotated, length, runs, size_in_panel = format.rotated, format.run, GROUP // format.run, size_of(format)
    words, runs_start, expanded_at = group_stride(format), code_words(format), 0 if rotated else _FACTORS
    block_bytes, turn = format.block_bytes, (2 if rotated else 1) * _SHORT_TURN
    ring_memory, step_memory = amx.stack_words(4 * amx.WORDS), amx.stack_words(3 * turn // length)

    @inline
    def configure(tiles: Pointer, count: int) -> None:
        sums, x, weights = (ROWS, ROW_BYTES), (ROWS, length), (length // 4, ROW_BYTES)
        amx.configure(tiles, (sums, sums, sums, sums, x, x, weights, weights))

    @inline
    def list_steps(steps: Pointer, x: Activations, inputs: int) -> int:
        """List each run of each term that any token has, as 2 x run + term. Returns how many there are."""
        count = 0
        for g in range((inputs + GROUP - 1) // GROUP):
            terms = 1
            for t in range(ROWS):
                terms = max(terms, to_words(x[0])[g * x[2] + (t + 1) * words - 1])
            for n in range(terms * runs):
                steps[count], count = 2 * (g * runs + n % runs) + n // runs, count + 1
        return count

    @inline
    def locate(steps: Pointer, step: int, x: Activations) -> tuple[int, Pointer]:
        """A step's run, and the first token's term that holds it."""
        run, term = (step, 0) if rotated else (steps[step] >> 1, steps[step] & 1)
        return run, x[0] + (run // runs * x[2] + term * (x[2] // 2))

    @inline
    def multiply(tiles: Pointer, n: int, codes: Pointer, run: int, term: Pointer) -> None:
        first = X_CODES if rotated else run % runs * length // 4
        amx.zero_tile(tiles, SUMS + n)
        amx.load_tile(tiles, LEFT + n % 2, to_words(term) + first, 4 * words)
        amx.load_tile(tiles, RIGHT + n % 2, codes + run * length // 4 * TILE, _STRIDE)
        amx.multiply_signed(tiles, SUMS + n, LEFT + n % 2, RIGHT + n % 2)

    @inline
    def add_run(totals: Pointer, sums: Pointer, weights: Panels, run: int, term: Pointer) -> None:
        if rotated:
            scales, x_scales = load(to_halves(weights[0] + ((run + 1) * block_bytes - 2 * PANEL))), term + X_SCALE
        else:
            factors, about = weights[3] + run * RUN_FACTORS, term + (runs_start + run % runs * RUN_WORDS)
            scales, x_scales = load(factors), about + RUN_SCALE
        for t in range(ROWS):
            totals[t] = fma(to_floats(load(sums + t * PANEL)), scales * x_scales[t * words], totals[t])
        if not rotated and weights[2][MINS]:
            for t in range(ROWS):
                totals[t] = fma(load(factors + TILE), about[t * words + RUN_SUM], totals[t])

    @inline
    def accumulate(
        tiles: Pointer, out: Pointer, weights: Panels, x: Activations, count: int, inputs: int, ahead: Ahead
    ) -> None:
        """Four tiles take turns: a store trails its product by two steps, and the scaling trails the store by two."""
        totals, ring, steps = float_registers(), ring_memory(), step_memory()
        last = (inputs + GROUP - 1) // GROUP if rotated else list_steps(steps, x, inputs)
        step_size = size_in_panel(weights, inputs) // last
        for p in range(opaque(2)):
            panel = weights[0] + p * weights[1], weights[1], weights[2], weights[3] + p * PANEL
            for t in range(ROWS):
                totals[t] = load(out + (t * TILE + p * PANEL))
            for first in range(0, last + 4, 4):
                for n in range(4):
                    step, behind = first + n, (n + 2) % 4
                    if step < last:
                        multiply(tiles, n, to_words(panel[3]) + expanded_at, *locate(steps, step, x))
                        _prefetch_share(panel[0] + ahead[0], step_size, step, ROWS * ahead[1])
                    if 0 <= step - 2 < last:
                        amx.store_tile(tiles, SUMS + behind, ring + behind * amx.WORDS, ROW_BYTES)
                    if 0 <= step - 4 < last:
                        add_run(totals, ring + n * amx.WORDS, panel, *locate(steps, step - 4, x))
            for t in range(ROWS):
                store(out + (t * TILE + p * PANEL), totals[t])

    expand = expander(format, signed=True, start=expanded_at)
    return TileLoop(ROWS, turn, configure, expand, inline(lambda left: min(left, ROWS)), accumulate)


@inline
def _configure_bfloats(tiles: Pointer, count: int) -> None:
    rows, weights = (min(count, ROWS), ROW_BYTES), (ROWS, ROW_BYTES)
    amx.configure(tiles, (rows, rows, rows, rows, rows, rows, weights, weights))


@inline
def _bfloat_portion(left: int) -> int:
    """Two tiles of tokens, unless that would leave less than one."""
    return ROWS if 2 * ROWS < left < 3 * ROWS else min(left, 2 * ROWS)


@inline
def _load_or_zero(panel: Pointer, k: int, inputs: int) -> Lanes:
    return load(panel + k * PANEL) if k < inputs else floats(0)


@inline
def _expand_bfloats(weights: Panels, inputs: int) -> None:
    for start in range(0, inputs, _DEPTH):
        for p in range(2):
            panel, out = weights[0] + (p * weights[1] + start * PANEL), to_words(weights[3]) + (start + p) * PANEL
            if start + _DEPTH <= inputs:
                for k in range(ROWS):
                    store(out + k * TILE, pair_bfloats(load(panel + k * PANEL), load(panel + (k + ROWS) * PANEL)))
            else:
                for k in range(opaque(ROWS)):
                    low, high = _load_or_zero(panel, k, inputs - start), _load_or_zero(panel, k + ROWS, inputs - start)
                    store(out + k * TILE, pair_bfloats(low, high))


@inline
def _multiply_bfloats(
    tiles: Pointer, out: Pointer, weights: Panels, x: Activations, count: int, inputs: int, ahead: Ahead
) -> None:
    """A second tile of tokens ends with the last. Those that are in both get the same sums twice."""
    second = max(0, count - ROWS)
    for n in range(4):
        if n < 2 or second:
            amx.load_tile(tiles, SUMS + n, to_words(out) + (n // 2 * second * TILE + n % 2 * PANEL), _STRIDE)
    for step in range((inputs + _DEPTH - 1) // _DEPTH):
        terms = to_words(x[0]) + (step // 2 * x[2] + step % 2 * TERMS * PANEL)
        for p in range(2):
            _prefetch_share(weights[0] + (p * weights[1] + ahead[0]), ROWS * ROW_BYTES, step, count * ahead[1])
            amx.load_tile(tiles, RIGHT + p, to_words(weights[3]) + (step * ROWS * TILE + p * PANEL), _STRIDE)
        for n in range(2 * TERMS):
            term, half = n // 2, n % 2
            if half == 0 or second:
                amx.load_tile(tiles, LEFT + half, terms + (half * second * x[1] + term * PANEL), 4 * x[1])
                for p in range(2):
                    amx.multiply_bfloats(tiles, SUMS + 2 * half + p, LEFT + half, RIGHT + p)
    for n in range(4):
        if n < 2 or second:
            amx.store_tile(tiles, SUMS + n, to_words(out) + (n // 2 * second * TILE + n % 2 * PANEL), _STRIDE)
