"""Attention over a paged cache, in blocks of slots with an online softmax.

In a page of floats, a KV head's keys are a tile whose rows are the 32 slots, and its values are tiles whose rows are
dimensions. Both products are then the matmul's inner loops:

    keys     [2 panels][dimension][16 slots]
    values   [panels of dimensions][slot][16 dimensions]

An int8 cache has its own arithmetic, in int8_attention.py and amx_attention.py.

Blocks start at multiples of KEY_BLOCK, and a slot that a query may not see adds exactly nothing. So the order of a
query's sums depends on its position alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from npgpt.kernels import calls
from npgpt.kernels.calls import KEY_BLOCK, PAGE, PIECE, SCORES, Cut, Phase
from npgpt.kernels.dsl.functions import LOG2_E, activate, exp2
from npgpt.kernels.dsl.jit import Lanes, Pointer, inline, kernel, struct_reader
from npgpt.kernels.dsl.memory import clear, copy_element, like, load, opaque, prefetch_bytes, present, store
from npgpt.kernels.dsl.vector import (
    floats,
    fma,
    lane,
    lane_numbers,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    sqrt,
    swap_neighbours,
    where_less,
)
from npgpt.kernels.simd import has_amx
from npgpt.kernels.tiles import WHOLE, accumulator
from npgpt.weights.format import FLOAT16, GROUP, PANEL, TILE, Format

_MASKED, _LOWEST_PEAK = -3e38, -1e38  # the score of a slot that a query may not see, and a peak that is far above it
_ROWS_A_PAGE, _ROWS_AHEAD = 4, 8  # of activations, to prefetch
_PAGES_AHEAD = 2  # of keys, where a call makes only the scores
_read_cut = struct_reader(Cut)


class Scratch(NamedTuple):
    """A thread's memory for up to PIECE queries."""

    queries: Pointer  # [group][query], as floats or quantised
    mixed: Pointer  # [tile of dimensions][query][TILE]: the values so far, weighted
    scores: Pointer  # [query][SCORES]: of one block
    peaks: Pointer  # [query]: the largest score so far
    shrinks: Pointer  # [query]
    along_axis: Pointer  # [query]
    sums: Pointer  # [query][PANEL]: of the probabilities so far, lane by lane
    byte_scales: Pointer  # for an int8 cache
    row: Pointer
    dimensions: tuple[int, int]  # those of the values that this chunk mixes
    read_next: int  # where, in a later page, mixing prefetches: its keys or, if the scores are made, its values
    tiles: Pointer  # AMX's, which `around` fills in


class Arithmetic(NamedTuple):
    """The parts of attention that depend on the cache's format."""

    slots: int  # that it mixes at a time
    store_token: Callable[..., None]  # (a, head, kv_head, place, key, value)
    start_query: Callable[..., None]  # (a, scratch, query, kv_head): takes the query from `scratch.row`
    score_page: Callable[..., None]  # (a, scratch, queries, head, scores, ahead): prefetches at head + ahead
    mix_block: Callable[..., None]  # (a, scratch, queries, (piece, cache), block, (begin, end)): from scores to values
    around: Callable[[Any], Any] = lambda attend_together: attend_together  # for registers that must be set up


@inline
def page_start(a: Any, piece: Pointer, page: int) -> int:
    return a.page_tables[piece[calls.PIECE_PAGES] + page] * a.page_stride


@inline
def head_width(a: Any) -> int:
    return (a.size + GROUP - 1) // GROUP * GROUP


@inline
def load_head(a: Any, head: Pointer, at: int) -> Lanes:
    return where_less(lane_numbers(), a.size - at, load(head + at), 0.0)


@inline
def _normalise_head(a: Any, row: Pointer, norm: Pointer) -> None:
    width, sums, squares = head_width(a), floats(0), floats(0)
    for at in range(0, width if a.centred else 0, PANEL):
        sums = sums + load(row + at)
    mean = floats(reduce_sum(sums)) / a.size
    for at in range(0, width, PANEL):
        centred = where_less(lane_numbers(), a.size - at, load(row + at) - mean, 0.0)
        squares = fma(centred, centred, squares)
    gain = 1.0 / floats(sqrt(lane(floats(reduce_sum(squares)) / a.size + a.epsilon, 0)))
    for at in range(0, width, PANEL):
        store(row + at, (load(row + at) - mean) * gain * load(norm + at) + load(norm + (width + at)))


@inline
def _prepare_head(a: Any, head: Pointer, is_key: bool, position: int, row: Pointer) -> None:
    """Copy a query or a key to `row`, padded with zeros, and apply its norm and RoPE there."""
    for at in range(0, head_width(a), PANEL):
        store(row + at, load_head(a, head, at))
    store(row + head_width(a), floats(0))
    if present(a.qk_norms):
        _normalise_head(a, row, a.qk_norms + (2 * head_width(a) if is_key else 0))
    table = a.rope + 2 * a.rope_width * position
    for at in range(0, a.rope_width, PANEL):
        x, cos, sin = load(row + at), load(table + at), load(table + (a.rope_width + at))
        if a.partner == 1:
            store(row + at, x * cos + swap_neighbours(x) * sin)
        else:
            y = load(row + (at + a.partner))
            store(row + at, x * cos - y * sin)
            store(row + (at + a.partner), y * cos + x * sin)


@inline
def shrink_sums(a: Any, s: Scratch, q: int, probabilities: Lanes) -> None:
    """Add a block's probabilities to a query's sums. What was summed relative to a smaller peak shrinks to match."""
    shrink = s.shrinks[q]
    store(s.sums + q * PANEL, fma(load(s.sums + q * PANEL), shrink, probabilities))
    for d in range(s.dimensions[0], s.dimensions[1], TILE):
        mixed = s.mixed + (d * PIECE + q * TILE)
        store(mixed, load(mixed) * shrink)
        store(mixed + PANEL, load(mixed + PANEL) * shrink)


def _arithmetic(cache: Format) -> Arithmetic:
    if cache.coded:
        from npgpt.kernels import amx_attention, int8_attention

        return amx_attention.ARITHMETIC if has_amx() else int8_attention.ARITHMETIC
    limit, accumulate = 65504.0 if cache == FLOAT16 else float("inf"), accumulator(cache)

    @inline
    def store_token(a: Any, head: Pointer, kv_head: int, place: int, key: Pointer, value: Pointer) -> None:
        narrowed = like(head, key + head_width(a))
        for d in range(0, a.size, PANEL):
            store(narrowed + d, minimum(limit, maximum(-limit, load(key + d))))
            bounded = minimum(limit, maximum(-limit, load_head(a, value, d)))
            store(head + (a.values_start + d * PAGE + place * PANEL), bounded)
        keys = head + (place // PANEL * a.key_panel + place % PANEL)
        for d in range(0, a.size // 4 * 4, 4):
            for n in range(4):
                copy_element(keys + (d + n) * PANEL, narrowed + (d + n))
        for d in range(a.size // 4 * 4, a.size):
            copy_element(keys + d * PANEL, narrowed + d)

    @inline
    def start_query(a: Any, s: Scratch, q: int, kv_head: int) -> None:
        for at in range(0, head_width(a), PANEL):
            store(s.queries + ((at // GROUP * PIECE + q) * GROUP + at % GROUP), load(s.row + at))

    @inline
    def score_page(a: Any, s: Scratch, count: int, head: Pointer, scores: Pointer, ahead: int) -> None:
        for q in range(count):
            clear(scores + q * SCORES, PAGE)
        for at in range(0, a.size, GROUP):
            keys, queries = (head + at * PANEL, a.key_panel), (s.queries + at * PIECE, GROUP, 0)
            accumulate((scores, SCORES), keys, queries, count, min(GROUP, a.size - at), (ahead, WHOLE // count), PIECE)

    @inline
    def mix_block(
        a: Any, s: Scratch, count: int, source: tuple[Pointer, Pointer], block: int, seen: tuple[int, int]
    ) -> None:
        (piece, cache), (begin, end) = source, seen
        start, stop = max(block, begin), min(block + KEY_BLOCK, end)
        for q in range(count):
            scores, peak, sums = s.scores + (q * SCORES - block), floats(s.peaks[q]), floats(0)
            for at in range(start, stop, TILE):
                low, high = exp2(load(scores + at) - peak), exp2(load(scores + (at + PANEL)) - peak)
                store(scores + at, low)
                store(scores + (at + PANEL), high)
                sums = sums + (low + high)
            shrink_sums(a, s, q, sums)
        for at in range(start, stop, PAGE):
            here, probabilities = page_start(a, piece, at // PAGE), (s.scores + (at - block), SCORES, 0)
            later = page_start(a, piece, min(at + KEY_BLOCK, end - 1) // PAGE) + s.read_next
            ahead = later - here - a.values_start, WHOLE // count
            for d in range(s.dimensions[0], s.dimensions[1], TILE):
                values = cache + (here + a.values_start + d * PAGE), PAGE * PANEL
                accumulate((s.mixed + d * PIECE, TILE), values, probabilities, count, min(PAGE, end - at), ahead, PIECE)

    return Arithmetic(PAGE, store_token, start_query, score_page, mix_block)


def store_kv_kernel(cache: Format) -> Any:
    store_token, element_bytes = _arithmetic(cache).store_token, cache.element_bytes

    @kernel(calls.Attend, cache.element)
    def store_kv(a: Any, first: int, last: int, kv_head: int, scratch: Pointer) -> None:
        for index in range(first, last):
            piece = a.pieces + index * calls.PIECE_FIELDS
            keys = a.qkv + (piece[calls.PIECE_ROW] * a.qkv_stride + (a.heads + kv_head) * a.size)
            for n in range(piece[calls.PIECE_COUNT]):
                slot, key = piece[calls.PIECE_SLOT] + n, keys + n * a.qkv_stride
                head = a.cache + (page_start(a, piece, slot // PAGE) + kv_head * a.head_entries)
                if piece[calls.PIECE_COUNT] == 1:
                    prefetch_bytes(head + slot % PAGE // PANEL * a.key_panel, a.key_panel * element_bytes)
                elif slot // PAGE < (piece[calls.PIECE_SLOT] + piece[calls.PIECE_COUNT] - 1) // PAGE:
                    following = a.cache + (page_start(a, piece, slot // PAGE + 1) + kv_head * a.head_entries)
                    share = a.head_entries // PANEL  # of the next page, for each of a few tokens
                    prefetch_bytes(following + min(n, PANEL - 1) * share, share * element_bytes)
                for column in (0, a.kv_heads * a.size):
                    prefetch_bytes(key + (_ROWS_AHEAD * a.qkv_stride + column), 4 * a.size)
                _prepare_head(a, key, True, piece[calls.PIECE_POSITION] + n, scratch)
                store_token(a, head, kv_head, slot % PAGE, scratch, key + a.kv_heads * a.size)

    return store_kv


@inline
def _carve(a: Any, scratch: Pointer, dimensions: tuple[int, int], read_next: int) -> Scratch:
    mixed = scratch + PIECE * head_width(a)
    scores = mixed + PIECE * head_width(a)
    peaks = scores + PIECE * SCORES
    sums = peaks + PIECE * PANEL
    byte_scales = sums + PIECE * PANEL
    row = byte_scales + 2 * KEY_BLOCK
    shrinks, along_axis = peaks + TILE, peaks + 2 * TILE
    return Scratch(
        scratch, mixed, scores, peaks, shrinks, along_axis, sums, byte_scales, row, dimensions, read_next, None
    )


@inline
def _mask(a: Any, scores: Pointer, head: int, slot: int, end: int, start: int, stop: int) -> None:
    """Cap a query's scores for slots `start` to `stop`, add their bias, and hide those that it may not see."""
    bias, end = a.score_bias + (head * a.score_bias_stride - slot * a.relative), min(end, slot + a.ahead)
    for at in range(start, stop if a.soft_cap else 0, PANEL):
        store(scores + at, activate(load(scores + at), calls.SOFT_CAP, lane(floats(a.soft_cap) * LOG2_E, 0)))
    for at in range(start, stop if present(a.score_bias) else 0, PANEL):
        store(scores + at, fma(load(bias + at), LOG2_E, load(scores + at)))
    for at in range(max(start, end // PANEL * PANEL), stop, PANEL):
        store(scores + at, where_less(lane_numbers(), end - at, load(scores + at), _MASKED))
    for at in range(start, min(stop, slot + 1 - a.window), PANEL):
        store(scores + at, where_less(lane_numbers(), slot + 1 - a.window - at, _MASKED, load(scores + at)))


@inline
def _raise_peaks(s: Scratch, count: int, start: int, stop: int) -> None:
    """Take a block's scores into each query's largest so far, and note by how much its earlier sums must shrink."""
    for q in range(count):
        scores, largest = s.scores + q * SCORES, floats(s.peaks[q])
        for at in range(start, stop, TILE):
            largest = maximum(largest, maximum(load(scores + at), load(scores + (at + PANEL))))
        s.shrinks[q], s.peaks[q] = s.peaks[q], reduce_max(largest)
    for q in range(0, count, PANEL):
        store(s.shrinks + q, exp2(load(s.shrinks + q) - load(s.peaks + q)))


@inline
def _prefetch_rows(a: Any, piece: Pointer, heads: tuple[int, int, int], first: int, page: int) -> None:
    """With each page, prefetch a few of these tokens' outputs, and as many of the next tokens' queries."""
    _, first_head, head_count = heads
    tokens, few = min(PIECE // head_count, piece[calls.PIECE_COUNT]), max(1, _ROWS_A_PAGE // head_count)
    for n in range(page * few, min((page + 1) * few, tokens)):
        row, column, size = piece[calls.PIECE_ROW] + first + n, first_head * a.size, 4 * head_count * a.size
        prefetch_bytes(a.out + (row * a.out_stride + column), size)
        prefetch_bytes(a.qkv + ((row + tokens) * a.qkv_stride + column), size)


@inline
def _next_query(place: tuple[int, int], heads: int) -> tuple[int, int]:
    """A piece's queries go through a token's heads, then the next token's."""
    token, head = place
    return (token, head + 1) if head + 1 < heads else (token + 1, 0)


@inline
def _start_sums(a: Any, s: Scratch, q: int, head: int) -> None:
    for d in range(s.dimensions[0], s.dimensions[1], TILE):
        clear(s.mixed + (d * PIECE + q * TILE), TILE)
    store(s.sums + q * PANEL, floats(0))
    s.peaks[q] = _LOWEST_PEAK
    if present(a.sinks):  # a first score, which has no value
        s.peaks[q], s.sums[q * PANEL] = lane(floats(a.sinks[head]) * LOG2_E, 0), 1.0


@inline
def _write_output(s: Scratch, q: int, out: Pointer) -> None:
    (first, last), gain = s.dimensions, 1.0 / floats(reduce_sum(load(s.sums + q * PANEL)))
    for d in range(first, last, PANEL):
        mixed = load(s.mixed + (d // TILE * TILE * PIECE + q * TILE + d % TILE)) * gain
        store(out + d if d + PANEL <= last else s.row, mixed)  # the next head may be another thread's
    for d in range(opaque(last % PANEL)):
        out[last // PANEL * PANEL + d] = s.row[d]


def attend_kernel(cache: Format) -> Any:
    (at_once, _, take_query, score_page, mix_block, around), element_bytes = _arithmetic(cache), cache.element_bytes

    @around
    @inline
    def attend_together(
        a: Any, s: Scratch, piece: Pointer, heads: tuple[int, int, int], queries: tuple[int, int], run: int
    ) -> None:
        """Do this call's phase for some of a piece's queries, given as the first and their number."""
        (kv_head, first_head, head_count), (first, count), cut = heads, queries, _read_cut(a.cut)
        first_slot, cache = piece[calls.PIECE_SLOT], a.cache + kv_head * a.head_entries
        origin = divmod(first, head_count)
        begin = max(0, first_slot + origin[0] + 1 - a.window) // PAGE * PAGE
        end = min(piece[calls.PIECE_END], first_slot + (first + count - 1) // head_count + a.ahead)
        if cut.phase == Phase.SCORES:
            pages = (end - begin + PAGE - 1) // PAGE
            begin, end = begin + pages * run // cut.runs * PAGE, begin + pages * (run + 1) // cut.runs * PAGE
        kept = a.scores + (piece[calls.PIECE_ROW] * a.heads + first_head * piece[calls.PIECE_COUNT] + first) * SCORES
        for at in range(begin, min(begin + KEY_BLOCK, end), PAGE):
            head = cache + page_start(a, piece, at // PAGE)
            if cut.phase == Phase.VALUES:
                size = (s.dimensions[1] - s.dimensions[0]) * PAGE
                prefetch_bytes(head + (a.values_start + s.dimensions[0] * PAGE), size * element_bytes)
            elif cut.phase == Phase.WHOLE or at < begin + _PAGES_AHEAD * PAGE:
                prefetch_bytes(head, a.values_start * element_bytes)

        n, offset = origin
        for q in range(count):
            if cut.phase != Phase.VALUES:
                query = a.qkv + ((piece[calls.PIECE_ROW] + n) * a.qkv_stride + (first_head + offset) * a.size)
                _prepare_head(a, query, False, piece[calls.PIECE_POSITION] + n, s.row)
                gain = floats(a.scale) * LOG2_E
                gain = gain * (floats(a.query_gains[first_slot + n]) if present(a.query_gains) else floats(1))
                for at in range(0, head_width(a), PANEL):
                    store(s.row + at, load(s.row + at) * gain)
                take_query(a, s, q, kv_head)
            _start_sums(a, s, q, first_head + offset)
            n, offset = _next_query((n, offset), head_count)

        for block in range(begin // KEY_BLOCK * KEY_BLOCK, end, KEY_BLOCK):
            between = kept + block // KEY_BLOCK * cut.rows * a.heads * SCORES
            for at in range(max(block, begin), min(block + KEY_BLOCK, end), PAGE):
                here, scores, ahead = page_start(a, piece, at // PAGE), s.scores + (at - block), a.values_start
                if cut.phase == Phase.VALUES:
                    for q in range(count):
                        for lanes in range(q * SCORES, q * SCORES + PAGE, PANEL):
                            store(scores + lanes, load(between + (at - block + lanes)))
                    continue
                if cut.phase == Phase.SCORES:
                    scores = between + (at - block)
                    ahead = page_start(a, piece, min(at + _PAGES_AHEAD * PAGE, end - 1) // PAGE) - here
                else:
                    _prefetch_rows(a, piece, heads, origin[0], (at - begin) // PAGE)
                score_page(a, s, count, cache + here, scores, ahead)
            if cut.phase == Phase.SCORES:
                continue
            start, stop = max(block, begin // at_once * at_once), min(block + KEY_BLOCK, end + -end % at_once)
            if present(a.score_bias) or a.soft_cap or stop > min(end, first_slot + a.ahead) or start < end - a.window:
                n, offset = origin
                for q in range(count):
                    _mask(a, s.scores + (q * SCORES - block), first_head + offset, first_slot + n, end, start, stop)
                    n, offset = _next_query((n, offset), head_count)
            _raise_peaks(s, count, start - block, stop - block)
            mix_block(a, s, count, (piece, cache), block, (begin, end))

        n, offset = origin
        for q in range(0 if cut.phase == Phase.SCORES else count):
            _write_output(s, q, a.out + ((piece[calls.PIECE_ROW] + n) * a.out_stride + (first_head + offset) * a.size))
            n, offset = _next_query((n, offset), head_count)

    @kernel(calls.Attend, cache.element)
    def attend(a: Any, item: int, last: int, part: int, scratch: Pointer) -> None:
        kv_head, split, sharing, cut = part // a.splits, part % a.splits, a.heads // a.kv_heads, _read_cut(a.cut)
        start, stop = sharing * split // a.splits, sharing * (split + 1) // a.splits
        heads = kv_head, kv_head * sharing + start, stop - start
        piece = a.pieces + item // (cut.by_queries * cut.runs) * calls.PIECE_FIELDS
        run, share = item // cut.by_queries % cut.runs, item % cut.by_queries
        queries = piece[calls.PIECE_COUNT] * (stop - start)
        dimensions, read_next, tiles = (0, a.size), 0, (a.size + TILE - 1) // TILE
        if cut.phase == Phase.VALUES:
            dimensions = tiles * run // cut.runs * TILE, min(a.size, tiles * (run + 1) // cut.runs * TILE)
            read_next = a.values_start
        s, together = _carve(a, scratch, dimensions, read_next), min(PIECE, -(-queries // cut.by_queries))
        query = share * together
        while query < queries:
            attend_together(a, s, piece, heads, (query, min(together, queries - query)), run)
            query += cut.by_queries * together

    return attend
