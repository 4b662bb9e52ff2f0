"""Attention over a paged cache.

In a page, a KV head's keys are a tile whose rows are the 32 slots, and its values are tiles whose rows are
dimensions. Both products are then the float matmul, and every sum runs in the order of the slots:

    keys     [2 panels][dimension][16 slots]
    values   [panels of dimensions][slot][16 dimensions]
"""

from typing import Any

from npgpt.kernels import calls
from npgpt.kernels.calls import PAGE, PIECE, PIECE_COUNT, PIECE_FIELDS, PIECE_PAGES, PIECE_ROW, PIECE_SLOT
from npgpt.kernels.dsl.functions import exp
from npgpt.kernels.dsl.jit import Pointer, inline, kernel
from npgpt.kernels.dsl.memory import clear, copy_element, like, load, present, store
from npgpt.kernels.dsl.vector import floats, lane_numbers, maximum, minimum, reduce_max, reduce_sum, where_less
from npgpt.kernels.tiles import float_accumulator
from npgpt.weights.format import FLOAT16, PANEL, TILE, Format

_head_entries = inline(calls.head_entries)
_MASKED = -3e38  # the score of a slot that a query may not see


@inline
def _page_offset(a: Any, piece: Pointer, page: int, kv_head: int) -> int:
    return a.pieces[piece[PIECE_PAGES] + page] * a.page_stride + kv_head * _head_entries(a.size)


@inline
def _apply_rope(a: Any, head: Pointer, slot: int) -> None:
    rope = a.rope + 2 * a.pairs * slot
    for pair in range(a.pairs):
        at, cos, sin = pair * a.pair_stride, rope[pair], rope[a.pairs + pair]
        x, y = head[at], head[at + a.partner]
        head[at], head[at + a.partner] = x * cos - y * sin, y * cos + x * sin


def store_kv_kernel(cache: Format) -> Any:
    limit = 65504.0 if cache == FLOAT16 else float("inf")

    @inline
    def narrow(target: Pointer, source: Pointer, count: int) -> None:
        value = where_less(lane_numbers(), count, load(source), 0.0)
        store(target, minimum(limit, maximum(-limit, value)))

    @kernel(calls.Attend, cache.element)
    def store_kv(a: Any, first: int, last: int, kv_head: int, scratch: Pointer) -> None:
        narrowed = like(a.cache, scratch)
        for index in range(first, last):
            piece = a.pieces + index * PIECE_FIELDS
            for n in range(piece[PIECE_COUNT]):
                slot = piece[PIECE_SLOT] + n
                key = a.qkv + ((piece[PIECE_ROW] + n) * a.qkv_stride + (a.heads + kv_head) * a.size)
                page, place = a.cache + _page_offset(a, piece, slot // PAGE, kv_head), slot % PAGE
                _apply_rope(a, key, slot)
                for d in range(0, a.size, PANEL):
                    narrow(narrowed + d, key + d, a.size - d)
                    narrow(page + ((a.size + d) * PAGE + place * PANEL), key + (a.kv_heads * a.size + d), a.size - d)
                keys = page + (place // PANEL * a.size * PANEL + place % PANEL)
                for d in range(a.size):
                    copy_element(keys + d * PANEL, narrowed + d)

    return store_kv


@inline
def _softmax(a: Any, scores: Pointer, head: int, slot: int, start: int, stop: int) -> float:
    """Turn one query's scores for slots `start` to `stop` into unnormalised probabilities, and return their sum."""
    if present(a.alibi):
        for at in range(start, stop, PANEL):
            store(scores + at, load(scores + at) + load(a.alibi + (head * a.alibi_stride + at)))
    for at in range(start, slot + 1 - a.window):
        scores[at] = _MASKED
    for at in range(slot + 1, stop):
        scores[at] = _MASKED
    largest, sums = floats(_MASKED), floats(0)
    for at in range(start, stop, TILE):
        largest = maximum(largest, maximum(load(scores + at), load(scores + (at + PANEL))))
    top = reduce_max(largest)
    for at in range(start, stop, PANEL):
        probs = exp(load(scores + at) - top)
        store(scores + at, probs)
        sums = sums + probs
    return reduce_sum(sums)


def attend_kernel(cache: Format) -> Any:
    accumulate = float_accumulator(cache)

    @inline
    def attend_together(
        a: Any, piece: Pointer, heads: tuple[int, int, int], first: int, count: int, scratch: Pointer
    ) -> None:
        """Queries `first` to `first + count` of a piece, which go through a token's heads, then the next token's."""
        kv_head, first_head, head_count = heads
        width = (a.size + TILE - 1) // TILE * TILE
        end = piece[PIECE_SLOT] + (first + count - 1) // head_count + 1
        first_page = max(0, piece[PIECE_SLOT] + first // head_count + 1 - a.window) // PAGE
        pages = (end + PAGE - 1) // PAGE
        stride = pages * PAGE + PANEL
        sums, queries = scratch, scratch + TILE
        mixed, scores = queries + PIECE * width, queries + 2 * PIECE * width

        for q in range(count):
            n, head = (first + q) // head_count, first_head + (first + q) % head_count
            query = a.qkv + ((piece[PIECE_ROW] + n) * a.qkv_stride + head * a.size)
            for d in range(0, a.size, PANEL):
                store(queries + (q * width + d), load(query + d) * a.scale)
            _apply_rope(a, queries + q * width, piece[PIECE_SLOT] + n)
            clear(scores + (q * stride + first_page * PAGE), (pages - first_page) * PAGE)
        clear(mixed, count * width)

        first_values = _page_offset(a, piece, first_page, kv_head) + a.size * PAGE
        for page in range(first_page, pages):
            here = _page_offset(a, piece, page, kv_head)
            following = _page_offset(a, piece, page + 1, kv_head) if page + 1 < pages else first_values
            keys = a.cache + here, a.size * PANEL
            accumulate((scores + page * PAGE, stride), keys, (queries, width), count, a.size, following - here)

        for q in range(count):
            n, head = (first + q) // head_count, first_head + (first + q) % head_count
            sums[q] = _softmax(a, scores + q * stride, head, piece[PIECE_SLOT] + n, first_page * PAGE, pages * PAGE)

        for page in range(first_page, pages):
            here, slots = _page_offset(a, piece, page, kv_head), min(PAGE, end - page * PAGE)
            ahead = _page_offset(a, piece, min(page + 1, pages - 1), kv_head) - here
            for d in range(0, width, TILE):
                values = a.cache + (here + (a.size + d) * PAGE), PAGE * PANEL
                accumulate((mixed + d, width), values, (scores + page * PAGE, stride), count, slots, ahead)

        for q in range(count):
            n, head = (first + q) // head_count, first_head + (first + q) % head_count
            out, whole = a.out + ((piece[PIECE_ROW] + n) * a.out_stride + head * a.size), a.size // PANEL * PANEL
            for d in range(0, whole, PANEL):
                store(out + d, load(mixed + (q * width + d)) / sums[q])
            for d in range(whole, a.size):
                out[d] = mixed[q * width + d] / sums[q]

    @kernel(calls.Attend, cache.element)
    def attend(a: Any, first: int, last: int, part: int, scratch: Pointer) -> None:
        kv_head, split, sharing = part // a.splits, part % a.splits, a.heads // a.kv_heads
        start, stop = sharing * split // a.splits, sharing * (split + 1) // a.splits
        heads = kv_head, kv_head * sharing + start, stop - start
        for index in range(first, last):
            piece = a.pieces + index * PIECE_FIELDS
            queries = piece[PIECE_COUNT] * (stop - start)
            for query in range(0, queries, PIECE):
                attend_together(a, piece, heads, query, min(PIECE, queries - query), scratch)

    return attend
