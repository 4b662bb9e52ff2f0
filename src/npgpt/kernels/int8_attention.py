"""Attention's arithmetic for an int8 cache: both products are sums of bytes, and exact.

A KV head's share of a page holds, in this order:

    keys          a tile in the INT8 format, whose rows are the slots. Its codes are unsigned, and meet signed queries
    along axis    a float a slot: the key's exact coordinate along its head's axis (see `key_frames` in cache_layout.py)
    value scales  a float a slot
    values        signed, as [panels of dimensions][8 words][16 dimensions][4 slots]. Slots n and n + 16 are neighbours

A probability, times its value's scale, becomes an unsigned byte, with one scale for each BYTE_BLOCK slots. The softmax
divides by the sum of the probabilities from before that rounding.

AVX2 adds products in 16 bits. So two neighbours in a query add up to at most 128 in size, and the four probabilities
that lie 16 slots apart in a block to at most 257. Every kernel set rounds in this way, so that their bits agree.
"""

from collections.abc import Callable
from typing import Any

from npgpt.kernels.attention import Arithmetic, Scratch, head_width, load_head, page_start, shrink_sums
from npgpt.kernels.calls import BYTE_BLOCK, KEY_BLOCK, PAGE, PIECE, SCORES, X_CODES, X_SCALE, X_START
from npgpt.kernels.dsl.functions import rough_exp2, round_to_int
from npgpt.kernels.dsl.jit import Lanes, Pointer, inline
from npgpt.kernels.dsl.memory import (
    copy_element,
    int_registers,
    load,
    opaque,
    prefetch,
    prefetch_bytes,
    store,
    store_shorts,
    to_halves,
    to_singles,
    to_words,
)
from npgpt.kernels.dsl.vector import (
    absolute,
    floats,
    fma,
    ints,
    lane,
    lane_numbers,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    to_floats,
    where_less,
)
from npgpt.kernels.quantise import quantise_group, rotate_group, round_group
from npgpt.kernels.simd import isa
from npgpt.weights.format import GROUP, INT8, PANEL, TILE

_KEY_GROUP = INT8.block_bytes
_QUERY = X_CODES + GROUP // 4  # words in a group of a query
_BLOCKS = KEY_BLOCK // BYTE_BLOCK
_SIGN_BITS = -0x7F7F7F80  # of four bytes: flipping them adds 128 to each
_dot, _dot_twice, _SIGNED = isa().BYTE_DOTS
_TILES = isa().ATTENTION_TILES


@inline
def _split_off_axis(a: Any, row: Pointer, axis: Pointer) -> float:
    """Take a row's component along an axis out of it, and return its length."""
    products = floats(0)
    for at in range(0, head_width(a), PANEL):
        products = fma(load(row + at), load(axis + at), products)
    length = reduce_sum(products)
    for at in range(0, head_width(a), PANEL):
        store(row + at, load(row + at) - load(axis + at) * length)
    return length


@inline
def _store_token(a: Any, head: Pointer, kv_head: int, place: int, key: Pointer, value: Pointer) -> None:
    width, extras = head_width(a), to_singles(head + a.extras_start)
    frame, group = a.key_frames + 2 * kv_head * width, to_words(key + width)
    for d in range(0, width, PANEL):
        store(key + d, load(key + d) - load(frame + d))
    extras[place] = _split_off_axis(a, key, frame + width)
    for g in range(width // GROUP):
        quantise_group(group, key + g * GROUP)
        keys = head + (place // PANEL * a.key_panel + g * _KEY_GROUP)
        for word in range(PANEL):
            to_words(keys)[word * PANEL + place % PANEL] = group[X_CODES + word] ^ (0 if _SIGNED else _SIGN_BITS)
        store(to_halves(group), minimum(65504.0, to_singles(group)[X_SCALE]))
        copy_element(to_halves(keys + GROUP * PANEL) + place % PANEL, to_halves(group))

    largest, not_finite = floats(1e-30), floats(0)
    for d in range(0, a.size, PANEL):
        largest = maximum(largest, absolute(load_head(a, value, d)))
        not_finite = fma(load_head(a, value, d), 0.0, not_finite)
    top, byte = floats(reduce_max(largest)), place % PANEL * 2 + place // PANEL
    for d in range(0, a.size, PANEL):
        store(group, round_to_int(load_head(a, value, d) * (127.0 / top)))
        for n in range(PANEL):  # the word's other bytes may be another thread's
            head[a.values_start + d * PAGE + (byte // 4 * PANEL + n) * 4 + byte % 4] = group[n]
    extras[PAGE + place] = lane(top / 127.0 + reduce_sum(not_finite), 0)


@inline
def query_group(s: Scratch, q: int, g: int) -> Pointer:
    return to_words(s.queries) + (g * PIECE + q) * _QUERY


@inline
def start_query(a: Any, s: Scratch, q: int, kv_head: int) -> None:
    """Round the query in `s.row`."""
    s.along_axis[q] = _split_off_axis(a, s.row, a.key_frames + (2 * kv_head + 1) * head_width(a))
    for g in range(head_width(a) // GROUP):
        query, group = query_group(s, q, g), s.row + g * GROUP
        values = load(group), load(group + PANEL), load(group + 2 * PANEL), load(group + 3 * PANEL)
        top, codes = rotate_group(group, values, True), floats(0)
        gain = lane(127.0 / floats(top), 0)
        round_group(query, group, top, gain)
        for at in range(0, GROUP, PANEL):
            codes = codes + to_floats(round_to_int(load(group + at) * gain))
        query[X_START] = 0 if _SIGNED else -128 * int(reduce_sum(codes))


@inline
def add_scores(a: Any, s: Scratch, sums: Lanes, q: int, g: int, page: tuple[Pointer, Pointer, int]) -> None:
    """Scale the sums of a group of a query and a panel of keys, and add them to the earlier groups' scores."""
    head, scores, panel = page
    out, keys = scores + (q * SCORES + panel * PANEL), head + (panel * a.key_panel + g * _KEY_GROUP)
    exact = load(to_singles(head + a.extras_start) + panel * PANEL) * s.along_axis[q]
    scales = load(to_halves(keys + GROUP * PANEL)) * to_singles(query_group(s, q, g))[X_SCALE]
    store(out, fma(to_floats(sums), scales, load(out) if g else exact))


@inline
def _score_tile(
    a: Any, s: Scratch, shape: tuple[int, int], first: int, page: tuple[Pointer, Pointer, int, int]
) -> None:
    """Some queries times one or both panels of a page's keys."""
    (tokens, panels), (head, scores, panel, ahead), sums = shape, page, int_registers()
    unrolled = 4 if tokens == 1 else 2  # words; with more, AVX2 spills a sum
    for g in range(head_width(a) // GROUP):
        queries, keys = query_group(s, first, g), head + (panel * a.key_panel + g * _KEY_GROUP)
        later = head + (ahead + (2 * g + panel) * GROUP * PANEL)
        for n in range(tokens * panels):
            sums[n] = ints(queries[n // panels * _QUERY + X_START])
        for turn in range(opaque(PANEL // unrolled)):
            for step in range(unrolled):
                word = unrolled * turn + step
                for p in range(panels):
                    prefetch(later + (p * GROUP + 4 * word) * PANEL)
                for n in range(tokens * panels):
                    codes = load(to_words(keys + n % panels * a.key_panel) + word * PANEL)
                    sums[n] = _dot(sums[n], codes, ints(queries[n // panels * _QUERY + X_CODES + word]))
        for n in range(tokens * panels):
            add_scores(a, s, sums[n], first + n // panels, g, (head, scores, panel + n % panels))


@inline
def score_page(a: Any, s: Scratch, count: int, head: Pointer, scores: Pointer, ahead: int) -> None:
    first = 0
    for index in range(len(_TILES)):
        tokens, panels = shape = _TILES[index]
        while first + tokens <= opaque(count):  # or for NEON, LLVM unrolls this loop up to PIECE
            for n in range(opaque(2 // panels)):
                _score_tile(a, s, shape, first, (head, scores, n * panels, ahead))
            first += tokens


@inline
def _exponentiate(s: Scratch, q: int, scales: Pointer, start: int, stop: int) -> Lanes:
    """Turn a query's scores into probabilities times the values' scales, and return the probabilities' sums."""
    scores, peak, sums = s.scores + q * SCORES, floats(s.peaks[q]), floats(0)
    for block in range(start, stop, BYTE_BLOCK):
        fours = floats(0)
        for at in range(opaque(BYTE_BLOCK // PANEL)):  # unrolled, it spills
            here = block + at * PANEL
            probabilities = rough_exp2(load(scores + here) - peak)
            weights = probabilities * load(scales + here)
            store(scores + here, weights)
            sums, fours = sums + probabilities, fours + weights
        sums = fma(fours, 0.0, sums)  # the codes would hide a NaN
        s.byte_scales[q * _BLOCKS + block // BYTE_BLOCK] = reduce_max(fours)
    return sums


@inline
def _round_probabilities(s: Scratch, count: int, start: int, stop: int) -> None:
    """Each block's bytes take the place of its first floats."""
    gains = s.byte_scales + PIECE * _BLOCKS
    for at in range(0, count * _BLOCKS, PANEL):
        tops = maximum(load(s.byte_scales + at), 1e-30)
        store(gains + at, 255.0 / tops)
        store(s.byte_scales + at, tops * (1 / 255))
    for q in range(count):
        for block in range(start, stop, BYTE_BLOCK):
            weights, gain = s.scores + (q * SCORES + block), floats(gains[q * _BLOCKS + block // BYTE_BLOCK])
            for page in range(2):
                low, high = load(weights + page * PAGE), load(weights + (page * PAGE + PANEL))
                shorts = round_to_int(low * gain) | round_to_int(high * gain) << 8
                store_shorts(weights + page * PAGE // 4, shorts ^ 0x8080 if _SIGNED else shorts)


@inline
def add_mixed(s: Scratch, sums: Lanes, q: int, block: int, d: int) -> None:
    """Scale the sums of a block of a query's probabilities and a panel of values, and add them to the earlier ones."""
    mixed = s.mixed + (d // TILE * TILE * PIECE + q * TILE + d % TILE)
    store(mixed, fma(to_floats(sums), s.byte_scales[q * _BLOCKS + block // BYTE_BLOCK], load(mixed)))


@inline
def _mix_tile(s: Scratch, shape: tuple[int, int], first: int, block: int, d: int, pages: tuple[Pointer, ...]) -> None:
    """Some queries' probabilities times two pages' values, from dimension `d` on. It prefetches two other pages."""
    (tokens, panels), sums = shape, int_registers()
    codes = to_words(s.scores + (first * SCORES + block))
    for n in range((tokens + 1) * panels):
        sums[n] = ints(0)
    missing = sums + tokens * panels  # where each probability is multiplied less 128
    for word in range(opaque(PAGE // 4)):  # unrolled, a large shape spills its sums
        for p in range(panels):
            at = (d + p * PANEL) * PAGE + 4 * word * PANEL
            prefetch(pages[2] + at)
            prefetch(pages[3] + at)
            early, late = load(to_words(pages[0] + at)), load(to_words(pages[1] + at))
            for t in range(tokens):
                own, n = codes + (t * SCORES + word), t * panels + p
                sums[n] = _dot_twice(sums[n], ints(own[0]), early, ints(own[PAGE // 4]), late)
            if _SIGNED:
                missing[p] = _dot_twice(missing[p], ints(_SIGN_BITS), early, ints(_SIGN_BITS), late)
    for n in range(tokens * panels):
        add_mixed(s, sums[n] - missing[n % panels], first + n // panels, block, d + n % panels * PANEL)


@inline
def mix_pages(s: Scratch, count: int, block: int, pages: tuple[Pointer, ...]) -> None:
    first = 0
    for index in range(len(_TILES)):
        tokens, panels = shape = _TILES[index]
        while first + tokens <= opaque(count):
            d = s.dimensions[0]
            while d < s.dimensions[1]:
                _mix_tile(s, shape, first, block, d, pages)
                d += panels * PANEL
            first += tokens


def block_mixer(mix_pages: Callable[..., None]) -> Callable[..., None]:
    """`mix_pages(scratch, queries, block, pages)` mixes the values of two pages, and prefetches two more."""

    @inline
    def mix_block(
        a: Any, s: Scratch, count: int, source: tuple[Pointer, Pointer], block: int, seen: tuple[int, int]
    ) -> None:
        (piece, cache), (begin, end) = source, seen
        start, stop = max(block, begin // BYTE_BLOCK * BYTE_BLOCK), min(block + KEY_BLOCK, end + -end % BYTE_BLOCK)

        def head_at(slot: int) -> Pointer:
            """Where a block reaches beyond the pages that are seen, another stands in. Its probabilities are zero."""
            return cache + page_start(a, piece, min(max(slot, begin), end - 1) // PAGE)

        scales = s.byte_scales + 2 * PIECE * _BLOCKS
        for at in range(start, stop, PANEL):  # a slot that is not filled may hold anything
            stored = load(to_singles(head_at(at) + a.extras_start) + (PAGE + at % PAGE))
            store(scales + (at - block), where_less(lane_numbers(), end - at if at >= begin else 0, stored, 0.0))
        for q in range(count):
            shrink_sums(a, s, q, _exponentiate(s, q, scales, start - block, stop - block))
        _round_probabilities(s, count, start - block, stop - block)
        for at in range(start, stop, BYTE_BLOCK):
            ahead = head_at(at + KEY_BLOCK), head_at(at + KEY_BLOCK + PAGE)
            pages = (
                head_at(at) + a.values_start,
                head_at(at + PAGE) + a.values_start,
                ahead[0] + s.read_next,
                ahead[1] + s.read_next,
            )
            for keys in ahead:  # the part that is beyond the values' size, with their scales
                prefetch_bytes(keys + (a.head_entries - a.values_start), 2 * a.values_start - a.head_entries)
            mix_pages(s, count, at - block, pages)

    return mix_block


ARITHMETIC = Arithmetic(BYTE_BLOCK, _store_token, start_query, score_page, block_mixer(mix_pages))
