"""Decides, for each step, how attention is cut into chunks. No cut changes the order of a sum.

A piece and the few heads that share a KV head make one chunk. Where that leaves threads idle, a prompt's piece is cut
by its queries. For a few tokens over a long context there are two calls: the first makes the scores, cut by pages, and
the second mixes the values, cut by dimensions.
"""

import numpy as np

from npgpt.backends.native.batch import Counts
from npgpt.backends.ops import AttentionSpec
from npgpt.kernels.calls import KEY_BLOCK, PAGE, PIECE, SCORES, Cut, Phase
from npgpt.system.arrays import aligned_zeros, ceil_div, round_up
from npgpt.weights.format import TILE

_HEADS_IN_CHUNK = 6  # that share a KV head
_MOST_ROWS = 16  # of a step that takes two calls
_LEAST_ENTRIES = 32_000  # of a KV head's keys, that repay the second call
_BUSY_ENOUGH = 0.7  # the share of the threads' time that uncut chunks should fill: two calls take more in all


class AttentionCuts:
    """The `Cut` of each of the two calls, for the layers that have one kind of attention."""

    def __init__(self, attention: AttentionSpec, tokens: Counts, slots: int, threads: int) -> None:
        sharing = attention.heads // attention.kv_heads
        self.splits = ceil_div(sharing, _HEADS_IN_CHUNK)
        self.parts, self._heads = attention.kv_heads * self.splits, ceil_div(sharing, self.splits)
        self._attention, self._tokens, self._threads = attention, tokens, threads
        self._most_rows = min(_MOST_ROWS, threads) if threads > 1 else 0
        self.cuts = np.zeros((2 if self._most_rows else 1, len(Cut._fields)), np.int64)
        self.scores = aligned_zeros((ceil_div(slots, KEY_BLOCK) * self._most_rows * attention.heads * SCORES,))

    def choose(self, reach: int) -> None:
        """`reach` is the length of the step's longest sequence."""
        rows, pieces, threads = int(self._tokens.rows[0]), int(self._tokens.pieces[0]), self._threads
        chunks, queries = max(1, pieces * self.parts), min(rows, PIECE) * self._heads
        size, seen = self._attention.head_size, min(reach, self._attention.window or reach)
        first, second = Cut(pieces), Cut(0)
        if rows > self._most_rows:
            if threads > 1 and chunks < 4 * threads:
                first = Cut.of(pieces, Phase.WHOLE, by_queries=ceil_div(queries, PIECE))
        elif rows and chunks < _BUSY_ENOUGH * round_up(chunks, threads) and seen * size >= _LEAST_ENTRIES:
            runs = min(2 * max(1, threads // chunks), ceil_div(seen, PAGE))
            dimensions = min(ceil_div(size, TILE), threads)
            by_queries = min(queries, max(1, threads // (chunks * dimensions)))
            first = Cut.of(pieces, Phase.SCORES, runs=runs, rows=rows)
            second = Cut.of(pieces, Phase.VALUES, by_queries, dimensions, rows)
        self.cuts[:] = (first, second)[: len(self.cuts)]
