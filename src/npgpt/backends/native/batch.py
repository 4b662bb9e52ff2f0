"""Describes one step's tokens to the kernels.

Tokens whose outputs are wanted take the first rows. Once the last block has stored its keys and values, the plan
goes on with those rows alone, and nothing needs gathering.
"""

from collections.abc import Sequence

import numpy as np

from npgpt.backends.step import MAX_ROWS, Span
from npgpt.kernels.calls import PAGE, PIECE, PIECE_FIELDS
from npgpt.system.arrays import ceil_div

ROWS, PIECES, WANTED_ROWS, WANTED_PIECES = range(4)
_PAGE_TABLES = MAX_ROWS * PIECE_FIELDS  # they follow the pieces


class Batch:
    def __init__(self, slots: int) -> None:
        self.counts = np.zeros(4, np.int64)
        self.ids = np.zeros(MAX_ROWS, np.int64)
        self.pieces = np.zeros(_PAGE_TABLES + MAX_ROWS * ceil_div(slots, PAGE), np.int64)

    def fill(self, spans: Sequence[Span], inputs: np.ndarray) -> tuple[int, int, int]:
        """Rows that spans bring go to `inputs`. Returns the tokens, those wanted, and the longest sequence's slots."""
        ids, pieces, pages, tables, reach = list[int](), list[int](), list[int](), [], 0

        def add(span: Span, table: int, start: int, stop: int) -> None:
            for at in range(start, stop, PIECE):
                pieces.extend((len(ids) + at - start, min(PIECE, stop - at), span.slot + at, span.position + at, table))
            if isinstance(span.inputs, np.ndarray):
                inputs[len(ids) : len(ids) + stop - start] = span.inputs[start:stop]
                ids.extend([-1] * (stop - start))
            else:
                ids.extend(span.inputs[start:stop])

        for span in spans:
            count = len(span.inputs)
            tables.append(_PAGE_TABLES + len(pages))
            pages.extend(span.pages[: ceil_div(span.slot + count, PAGE)])
            reach = max(reach, span.slot + count)
            add(span, tables[-1], count - span.wanted, count)
        wanted, wanted_pieces = len(ids), len(pieces) // PIECE_FIELDS
        for span, table in zip(spans, tables, strict=True):
            if len(span.inputs) > span.wanted:
                add(span, table, 0, len(span.inputs) - span.wanted)

        self.ids[: len(ids)] = ids
        self.pieces[: len(pieces)] = pieces
        self.pieces[_PAGE_TABLES : _PAGE_TABLES + len(pages)] = pages
        self.counts[:] = len(ids), len(pieces) // PIECE_FIELDS, wanted, wanted_pieces
        return len(ids), wanted, reach
