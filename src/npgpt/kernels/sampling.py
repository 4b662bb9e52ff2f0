"""Draws tokens. It takes the steps, and the random numbers, of engine/sampling.py, which explains them."""

from typing import Any

import numpy as np

from npgpt.kernels.calls import DRAW_BLOCK, Choice, Draw
from npgpt.kernels.dsl.functions import LOG2_E, exp2
from npgpt.kernels.dsl.jit import Pointer, inline, kernel, struct_reader
from npgpt.kernels.dsl.memory import load, store, to_singles, to_words
from npgpt.kernels.dsl.vector import floats, maximum, reduce_max, reduce_sum, where_less
from npgpt.weights.format import PANEL

_STEP, _FIRST_FACTOR, _SECOND_FACTOR = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)
_read_choice, _CHOICE_FIELDS = struct_reader(Choice), len(Choice._fields)


@inline
def _random_shares(key: int, attempt: int) -> tuple[float, float]:
    """Two numbers from 0 up to 1, from the halves of a SplitMix64 hash."""
    x = np.uint64(key) + np.uint64(attempt) * _STEP
    x = (x ^ x >> np.uint64(30)) * _FIRST_FACTOR
    x = (x ^ x >> np.uint64(27)) * _SECOND_FACTOR
    x ^= x >> np.uint64(31)
    return float(x >> np.uint64(32)) / 4294967296.0, float(x & np.uint64(0xFFFFFFFF)) / 4294967296.0


@inline
def _argmax(logits: Pointer, size: int) -> int:
    """The first of the largest logits, or -1 if it is not finite or any is NaN."""
    whole, peak, start, flaws = size // DRAW_BLOCK * DRAW_BLOCK, -np.inf, 0, floats(0)
    for block in range(0, whole, DRAW_BLOCK):
        even, odd = floats(-np.inf), floats(-np.inf)
        for at in range(block, block + DRAW_BLOCK, 2 * PANEL):
            low, high = load(logits + at), load(logits + (at + PANEL))
            even, odd, flaws = maximum(low, even), maximum(high, odd), where_less(low + high, np.inf, flaws, 1.0)
        if reduce_max(maximum(even, odd)) > peak:
            peak, start = reduce_max(maximum(even, odd)), block
    best = start
    for first, last in (start, min(start + DRAW_BLOCK, whole)), (whole, size):
        for at in range(first, last):
            best = at if logits[at] > logits[best] or np.isnan(logits[at]) else best
    return best if np.isfinite(logits[best]) and not (reduce_sum(flaws) and _has_nan(logits, size)) else -1


@inline
def _has_nan(logits: Pointer, size: int) -> bool:
    for at in range(size):  # noqa: SIM110 (Numba has no generators)
        if np.isnan(logits[at]):
            return True
    return False


@inline
def _keep_top_k(logits: Pointer, size: int, k: int, kept: Pointer, ids: Pointer) -> int:
    """Copy out the k largest logits, and any that tie with the last of them, with their ids. Returns how many."""
    heap, count = kept, 0  # the k largest so far, with the least on top
    for at in range(k):
        heap[at] = -np.inf
    for start in range(0, size, PANEL):
        if start + PANEL <= size and reduce_max(load(logits + start)) < heap[0]:
            continue
        for token in range(start, min(start + PANEL, size)):
            if logits[token] >= heap[0]:
                ids[count], count = token, count + 1
                place = 0
                while 2 * place + 1 < k:
                    left = 2 * place + 1
                    child = left + 1 if left + 1 < k and heap[left + 1] < heap[left] else left
                    if heap[child] >= logits[token]:
                        break
                    heap[place], place = heap[child], child
                heap[place] = logits[token]
    least, found = heap[0], 0
    for at in range(count):
        if logits[ids[at]] >= least:
            kept[found], ids[found], found = logits[ids[at]], ids[at], found + 1
    return found


@inline
def _exponentiate(logits: Pointer, size: int, peak: float, scale: float, weights: Pointer) -> None:
    whole, padded, factor = size // PANEL * PANEL, size + -size % DRAW_BLOCK, floats(scale) * LOG2_E
    for at in range(whole, padded):
        weights[at] = logits[at] if at < size else -np.inf
    for at in range(0, padded, PANEL):
        store(weights + at, exp2((load((logits if at < whole else weights) + at) - peak) * factor))


@inline
def _sum_blocks(weights: Pointer, masses: Pointer, blocks: int, floor: float) -> float:
    """Sum the weights above `floor` in each block, and return their total."""
    total = 0.0
    for block in range(blocks):
        sums = floats(0)
        for at in range(0, DRAW_BLOCK, PANEL):
            weight = load(weights + (block * DRAW_BLOCK + at))
            sums = sums + where_less(floor, weight, weight, 0.0)
        masses[block] = reduce_sum(sums)
        total += masses[block]
    return total


@inline
def _pick(values: Pointer, count: int, floor: float, share: float) -> int:
    """The place at which the running sum of the values above `floor` passes this share of their total."""
    total = 0.0
    for at in range(count):
        total += values[at] if values[at] > floor else 0.0
    running = 0.0
    for at in range(count):
        running += values[at] if values[at] > floor else 0.0
        if running > share * total:
            return at
    return 0


@inline
def _draw(choice: Any, weights: Pointer, size: int, masses: Pointer) -> int:
    blocks = (size + DRAW_BLOCK - 1) // DRAW_BLOCK
    total, floor, attempt = _sum_blocks(weights, masses, blocks, 0.0), 0.0, 0
    while True:
        attempt += 1
        of_blocks, of_places = _random_shares(choice.key, attempt)
        block = _pick(masses, blocks, 0.0, of_blocks) * DRAW_BLOCK
        place = block + _pick(weights + block, DRAW_BLOCK, floor, of_places)
        floor = weights[place]
        passes_min_p = floor >= choice.min_p
        if floor == 1 or (passes_min_p and floor > (1 - choice.top_p) * total):
            return place
        likelier = _sum_blocks(weights, masses, blocks, floor)
        if not likelier or (passes_min_p and likelier < choice.top_p * total):
            return place


@kernel(Draw)
def draw_kernel(a: Any, first: int, last: int, part: int, weights: Pointer) -> None:
    choice = _read_choice(a.choices + first * _CHOICE_FIELDS)
    logits, size = to_singles(a.logits[0] + choice.row * a.logits[1]), choice.size
    token = a.tokens[first] = _argmax(logits, size)
    if token < 0 or not choice.scale:
        return
    peak, padded, filters = logits[token], size + -size % DRAW_BLOCK, 0 < choice.top_k < size
    ids = to_words(weights + padded)
    if filters:
        logits, size = weights, _keep_top_k(logits, size, choice.top_k, weights, ids)
    _exponentiate(logits, size, peak, choice.scale, weights)
    place = _draw(choice, weights, size, weights + 2 * padded)
    a.tokens[first] = ids[place] if filters else place
