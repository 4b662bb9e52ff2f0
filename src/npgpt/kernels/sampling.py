"""Draws a token. It takes the steps, and the random numbers, of `draw` in engine/sampling.py, which explains them."""

from typing import Any

import numpy as np

from npgpt.kernels.calls import DRAW_BLOCK, Draw
from npgpt.kernels.dsl.functions import LOG2_E, exp2
from npgpt.kernels.dsl.jit import Pointer, inline, kernel
from npgpt.kernels.dsl.memory import load, store
from npgpt.kernels.dsl.vector import floats, reduce_sum, where_less
from npgpt.weights.format import PANEL

_STEP, _FIRST_FACTOR, _SECOND_FACTOR = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


@inline
def _random_shares(key: int, attempt: int) -> tuple[float, float]:
    """Two numbers from 0 up to 1, from the halves of a SplitMix64 hash."""
    x = np.uint64(key) + np.uint64(attempt) * _STEP
    x = (x ^ x >> np.uint64(30)) * _FIRST_FACTOR
    x = (x ^ x >> np.uint64(27)) * _SECOND_FACTOR
    x ^= x >> np.uint64(31)
    return float(x >> np.uint64(32)) / 4294967296.0, float(x & np.uint64(0xFFFFFFFF)) / 4294967296.0


@inline
def _exponentiate(a: Any, weights: Pointer, padded: int) -> None:
    whole, factor = a.size // PANEL * PANEL, floats(a.scale) * LOG2_E
    for at in range(whole, padded):
        weights[at] = a.logits[at] if at < a.size else -np.inf
    for at in range(0, padded, PANEL):
        store(weights + at, exp2((load((a.logits if at < whole else weights) + at) - a.peak) * factor))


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


def draw_kernel() -> Any:
    @kernel(Draw)
    def draw(a: Any, first: int, last: int, part: int, weights: Pointer) -> None:
        blocks = (a.size + DRAW_BLOCK - 1) // DRAW_BLOCK
        masses = weights + blocks * DRAW_BLOCK
        _exponentiate(a, weights, blocks * DRAW_BLOCK)
        total, floor, attempt = _sum_blocks(weights, masses, blocks, 0.0), 0.0, 0
        while True:
            attempt += 1
            of_blocks, of_places = _random_shares(a.key, attempt)
            block = _pick(masses, blocks, 0.0, of_blocks) * DRAW_BLOCK
            a.token[0] = block + _pick(weights + block, DRAW_BLOCK, floor, of_places)
            floor = weights[a.token[0]]
            passes_min_p = floor >= a.min_p
            if floor == 1 or (passes_min_p and floor > (1 - a.top_p) * total):
                return
            likelier = _sum_blocks(weights, masses, blocks, floor)
            if not likelier or (passes_min_p and likelier < a.top_p * total):
                return

    return draw
