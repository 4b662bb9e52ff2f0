"""Attention's two integer products on AMX's tiles. The sums are exact, and int8_attention.py scales them, so the bits
are the other sets'.

Each half of the queries is a left tile, two panels of keys or of values are the right tiles, and they make four sums.
"""

from collections.abc import Callable
from typing import Any

from npgpt.kernels import int8_attention as vectors
from npgpt.kernels.attention import Scratch, head_width
from npgpt.kernels.calls import PAGE, PIECE, SCORES, X_CODES, X_START
from npgpt.kernels.dsl import amx
from npgpt.kernels.dsl.jit import Pointer, inline
from npgpt.kernels.dsl.memory import load, opaque, prefetch_bytes, store, to_words
from npgpt.weights.format import GROUP, INT8, PANEL, TILE

_LEAST_QUERIES = 8  # that take tiles
_KEY_GROUP = INT8.block_bytes
_room_for_sums, _room_for_values = amx.stack_words(PIECE * TILE), amx.stack_words(2 * amx.WORDS)


def _with_tiles(attend_together: Callable[..., None]) -> Callable[..., None]:
    @inline
    def attend(a: Any, s: Scratch, piece: Pointer, heads: Any, queries: tuple[int, int], run: int) -> None:
        tiles, count = amx.tile_registers(), queries[1]
        if count >= _LEAST_QUERIES:
            early, late = (count // 2, amx.ROW_BYTES), (count - count // 2, amx.ROW_BYTES)
            whole = amx.ROWS, amx.ROW_BYTES
            amx.configure(tiles, (early, early, late, late, early, late, whole, whole))
        attend_together(a, Scratch(*(s[:-1] + (tiles,))), piece, heads, queries, run)  # noqa: RUF005
        if count >= _LEAST_QUERIES:
            amx.release(tiles)

    return attend


def _product(multiply: Callable[..., None]) -> Callable[..., None]:
    @inline
    def product(tiles: Pointer, sums: Pointer, count: int, left: tuple[Pointer, int], right: tuple[Any, Any]) -> None:
        """sums[count, TILE] = left[count, 64] @ two panels. `left` has its stride, in words."""
        for n in range(2):
            amx.load_tile(tiles, amx.LEFT + n, left[0] + n * (count // 2) * left[1], 4 * left[1])
            amx.load_tile(tiles, amx.RIGHT + n, right[n], amx.ROW_BYTES)
        for n in range(4):
            amx.zero_tile(tiles, amx.SUMS + n)
            multiply(tiles, amx.SUMS + n, amx.LEFT + n // 2, amx.RIGHT + n % 2)
        for n in range(4):
            amx.store_tile(tiles, amx.SUMS + n, sums + (n // 2 * (count // 2) * TILE + n % 2 * PANEL), 4 * TILE)

    return product


_times_keys, _times_values = _product(amx.multiply_signed_unsigned), _product(amx.multiply_unsigned_signed)


@inline
def _aligned_codes(a: Any, s: Scratch, g: int) -> Pointer:
    """A copy of a group of the queries' codes, a cache line each, in the free half of their memory."""
    return to_words(s.queries) + PIECE * (head_width(a) // 2 + g * PANEL)


@inline
def _start_query(a: Any, s: Scratch, q: int, kv_head: int) -> None:
    vectors.start_query(a, s, q, kv_head)
    for g in range(head_width(a) // GROUP):
        store(_aligned_codes(a, s, g) + q * PANEL, load(vectors.query_group(s, q, g) + X_CODES))


@inline
def _score_page(a: Any, s: Scratch, count: int, head: Pointer, scores: Pointer, ahead: int) -> None:
    if count < _LEAST_QUERIES:
        vectors.score_page(a, s, count, head, scores, ahead)
        return
    sums = _room_for_sums()
    for g in range(head_width(a) // GROUP):
        keys = to_words(head + g * _KEY_GROUP), to_words(head + (a.key_panel + g * _KEY_GROUP))
        _times_keys(s.tiles, sums, count, (_aligned_codes(a, s, g), PANEL), keys)
        prefetch_bytes(head + (ahead + g * GROUP * PAGE), GROUP * PAGE)
        for q in range(opaque(count)):
            for p in range(2):
                own = load(sums + (q * TILE + p * PANEL)) + vectors.query_group(s, q, g)[X_START]
                vectors.add_scores(a, s, own, q, g, (head, scores, p))


@inline
def _mix_pages(s: Scratch, count: int, block: int, pages: tuple[Pointer, ...]) -> None:
    if count < _LEAST_QUERIES:
        vectors.mix_pages(s, count, block, pages)
        return
    sums, values, half = _room_for_sums(), _room_for_values(), amx.WORDS // 2
    for d in range(s.dimensions[0], s.dimensions[1], TILE):
        for page in range(2):  # each page has half of a tile's rows, which must lie at one stride
            prefetch_bytes(pages[2 + page] + d * PAGE, TILE * PAGE)
            for p in range(2):
                rows = to_words(pages[page] + (d + p * PANEL) * PAGE)
                for at in range(0, half, PANEL):
                    store(values + (p * amx.WORDS + page * half + at), load(rows + at))
        _times_values(s.tiles, sums, count, (to_words(s.scores + block), SCORES), (values, values + amx.WORDS))
        for q in range(opaque(count)):
            for p in range(2):
                vectors.add_mixed(s, load(sums + (q * TILE + p * PANEL)), q, block, d + p * PANEL)


ARITHMETIC = vectors.ARITHMETIC._replace(
    start_query=_start_query, score_page=_score_page, mix_block=vectors.block_mixer(_mix_pages), around=_with_tiles
)
