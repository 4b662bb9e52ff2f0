"""Describes adapters to the kernels: at load, where their factors lie, and at each step, which rows take which."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from npgpt.backends.native.batch import Batch
from npgpt.backends.native.plan import Buffer, Call, activations
from npgpt.backends.step import Span
from npgpt.kernels import calls, registry
from npgpt.kernels.calls import BUNDLE
from npgpt.system.arrays import ceil_div, round_up
from npgpt.weights.format import PANEL, SCALE_TYPES, TILE
from npgpt.weights.projection import Block, LowRank, Weights


class AdapterRows:
    def __init__(self, weights: Weights, batch: Batch) -> None:
        self._batch = batch
        self._numbers = {number for each in weights.projections.values() for number in each.adapters}
        self._height = max(self._numbers, default=0) + 1  # of each table
        self._of_rows = np.full(batch.rows, -1, np.int64)
        self._bundles, self._count = np.zeros((batch.rows, calls.BUNDLE_FIELDS), np.int64), np.zeros(1, np.int64)

    def fill(self, spans: Sequence[Span]) -> None:
        """Put the rows of these spans that share an adapter in bundles."""
        if not self._numbers:
            return
        used, bundles = self._numbers.intersection(span.adapter for span in spans), []
        self._of_rows.fill(-1)
        for span, rows in self._batch.rows_of(spans) if used else ():
            self._of_rows[rows] = span.adapter if span.adapter in used else -1
        for number in sorted(used):
            own = np.flatnonzero(self._of_rows == number).tolist()
            own += own[-1:] * (-len(own) % BUNDLE)
            bundles += [(*own[at : at + BUNDLE], number) for at in range(0, len(own), BUNDLE)]
        self._count[0] = len(bundles)
        self._bundles[: len(bundles)] = bundles or 0

    def reduce(self, x: Buffer, adapters: Mapping[int, LowRank], tokens: np.ndarray) -> Call:
        """The call that multiplies x by each row's A."""
        panels = max(1, *(len(each.a.data) for each in adapters.values()))
        out, scales = activations(panels * PANEL, x.rows), np.zeros((self._height, panels * PANEL), np.float32)
        for number, each in adapters.items():
            scales[number, : len(each.scales)] = each.scales
        factors = self._factors({number: [Block(0, 0, each.a)] for number, each in adapters.items()}, 0, panels)
        arguments = calls.Reduce(out, x, tokens, self._bundles, factors, scales, panels)
        return Call(registry.REDUCE.variant(), arguments, self._count, parts=panels, label="adapter")

    def matmul_fields(self, reduced: Buffer, adapters: Mapping[int, LowRank], start: int, stop: int) -> dict[str, Any]:
        """What the matmul that makes outputs `start` to `stop` needs, to add each row's B, gain and bias."""
        blocks = {n: [block for block in each.b if start <= block.row < stop] for n, each in adapters.items()}
        width, affines = round_up(stop - start, TILE), None
        if scaled := {number: each.affine for number, each in adapters.items() if each.affine is not None}:
            affines = np.tile(np.array([[1], [0]], np.float32), (self._height, 1, width))
            for number, affine in scaled.items():
                affines[number, :, : stop - start] = affine[:, start:stop]
        return {
            "bundles": self._bundles,
            "bundle_count": self._count,
            "factors": self._factors(blocks, start, width // PANEL),
            "reduced": reduced,
            "affines": affines,
            "row_adapters": self._of_rows,
        }

    def _factors(self, blocks: Mapping[int, Iterable[Block]], start: int, panels: int) -> np.ndarray:
        """A table of so many panels, from output `start` on, for each adapter."""
        table = np.zeros((self._height, panels, calls.FACTOR_FIELDS), np.int64)
        for number, own in blocks.items():
            for row, column, matrix in own:
                entries = table[number, (row - start) // PANEL :][: ceil_div(matrix.rows, PANEL)]
                kind = list(SCALE_TYPES).index(matrix.format.name)
                entries[:] = matrix.data.ctypes.data, kind, column, matrix.columns
                entries[:, calls.FACTOR_WEIGHTS] += np.arange(len(entries)) * matrix.data.strides[0]
        return table
