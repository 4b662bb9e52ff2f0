"""Describes one step's tokens to the kernels.

Tokens whose outputs are wanted take the first rows. After the last operation that writes to the cache, the plan
goes on with those rows alone, and nothing needs gathering.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from npgpt.backends.cache_layout import pages_for
from npgpt.backends.ops import ModelDims
from npgpt.backends.step import MAX_ROWS, Span
from npgpt.kernels.calls import PIECE, PIECE_FIELDS, Run


class Counts(NamedTuple):
    """Where calls find how many items they have in this step."""

    rows: np.ndarray
    pieces: np.ndarray


class Batch:
    def __init__(self, dims: ModelDims, slots: int, groups: int) -> None:
        """`slots` is the most that one sequence may fill, in each of so many groups of keys and values."""
        self.dims, self.slots = dims, slots
        self.rows = MAX_ROWS if dims.causal else max(MAX_ROWS, slots)
        self.ids, self.positions, self.types = np.zeros((3, self.rows), np.int64)  # the last two are an encoder's
        self.pieces = np.zeros(self.rows * PIECE_FIELDS, np.int64)
        self.runs = np.zeros((MAX_ROWS, len(Run._fields)), np.int64)  # for recurrences
        self.page_tables = [np.zeros(MAX_ROWS * pages_for(slots), np.int64) for _ in range(groups)]
        self._counts = np.zeros(5, np.int64)
        self.all = Counts(self._counts[0:], self._counts[1:])
        self.wanted = Counts(self._counts[2:], self._counts[3:])
        self.run_count = self._counts[4:]
        self._first_rows: list[tuple[int, int]] = []  # of each span's unwanted tokens, and of its wanted ones

    def fill(self, spans: Sequence[Span], inputs: np.ndarray) -> tuple[int, int]:
        """Describe these spans, and copy the rows that they bring to `inputs`.

        Returns the number of wanted tokens, and of slots in the longest sequence.
        """
        ids, pieces, starts = list[int](), list[int](), list[tuple[int, int]]()
        tables = [array("q") for _ in self.page_tables]

        def add(span: Span, table: int, start: int, stop: int) -> None:
            position = span.position + self.slots * span.long  # LongRoPE's second table follows the first
            end = span.slot + len(span.inputs)
            for at in range(start, stop, PIECE):
                pieces.extend((len(ids) + at - start, min(PIECE, stop - at), span.slot + at, position + at, table, end))
            if isinstance(span.inputs, np.ndarray):
                inputs[len(ids) : len(ids) + stop - start] = span.inputs[start:stop]
                ids.extend([-1] * (stop - start))
            else:
                ids.extend(span.inputs[start:stop])

        reach = table = 0
        for span in spans:
            tokens, slot, position, own_tables, wanted, _, long = span[:7]
            end = slot + len(tokens)
            pages = pages_for(end)
            for ours, own in zip(tables, own_tables):  # noqa: B905 (a draft model's may follow)
                ours.extend(own[:pages])
            starts.append((table, len(ids)))
            if wanted == end - slot == 1 and type(tokens) is array:  # decoding, which is worth a short cut
                pieces += len(ids), 1, slot, position + self.slots * long, table, end
                ids += tokens
            else:
                add(span, table, end - slot - wanted, end - slot)
            table += pages
            reach = end if end > reach else reach
        wanted, wanted_pieces = len(ids), len(pieces) // PIECE_FIELDS
        self._first_rows.clear()
        for span, (start, wanted_row) in zip(spans, starts, strict=True):
            self._first_rows.append((len(ids), wanted_row))
            if len(span.inputs) > span.wanted:
                add(span, start, 0, len(span.inputs) - span.wanted)

        for page_table, filled in zip(self.page_tables, tables, strict=True):
            page_table[:table] = filled  # which raises if a span has too few pages
        self.ids[: len(ids)] = ids
        self.pieces[: len(pieces)] = pieces
        self._counts[:] = len(ids), len(pieces) // PIECE_FIELDS, wanted, wanted_pieces, len(spans)
        if spans[0].state:
            self.runs[: len(spans)] = [_run(span, *rows) for span, rows in zip(spans, self._first_rows, strict=True)]
        if not self.dims.causal:
            for span, rows in self.rows_of(spans):
                self.positions[rows], self.types[rows] = span.positions_and_types(self.dims.padding)
        return wanted, reach

    def rows_of(self, spans: Sequence[Span]) -> Iterator[tuple[Span, np.ndarray]]:
        """Each of the spans that `fill` last took, with the row of each of its tokens."""
        for span, (unwanted, wanted) in zip(spans, self._first_rows, strict=True):
            rows = np.arange(-len(span.inputs), 0) + span.wanted
            yield span, rows + np.where(rows < 0, unwanted - rows[0], wanted)


def _run(span: Span, unwanted_row: int, wanted_row: int) -> Run:
    assert span.state
    tokens, state = len(span.inputs), span.state if span.slot else span.state._replace(source=-1)
    return Run(tokens, tokens - span.wanted, unwanted_row, wanted_row, *state)
