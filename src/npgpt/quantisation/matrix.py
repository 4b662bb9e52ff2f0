"""Quantises one matrix, given inputs that it meets."""

from collections.abc import Sequence

import numpy as np

from npgpt.backends.native.rounder import Rounder
from npgpt.kernels.calls import GROUP, PANEL
from npgpt.quantisation.gptq import GPTQ, SPAN
from npgpt.weights.matrix import FORMATS, Codes, Matrix, hadamard
from npgpt.weights.projection import Projection

Run = tuple[int, int, str]  # rows from the start of a tile, and their format

_SAMPLED_PANELS = 32  # tell the size of each column
_FEEDBACK_ROWS = 4096


class MatrixQuantiser:
    """A few inputs of most layers are huge and nearly constant. They would drown the others as int8, and multiply the
    weights' rounding errors. So each input's mean moves into the bias, and half of its spread into the weights.
    """

    def __init__(self, exact: Projection, x: np.ndarray | None, rounder: Rounder, *, centre: bool = False) -> None:
        """`x` is None for a table that is only looked up. `centre` takes out the row that all rows have in common."""
        (self._source,), self._bias, self._x, self._rounder = exact.parts, exact.bias, x, rounder
        rows, columns = self._source.rows, self._source.columns
        starts = range(0, rows, PANEL * max(1, rows // PANEL // _SAMPLED_PANELS))
        sample = np.concatenate([self._source.read(start, min(start + PANEL, rows)) for start in starts])
        self._centre, self._common = centre, sample.mean(0) if centre else np.zeros(columns, np.float32)
        size = _floored(np.square(sample - self._common, dtype=np.float64).mean(0))
        self._shift, variance = np.zeros(columns, np.float32), np.ones(columns)
        if x is not None:
            self._shift, variance = _moments(x)
        scale = (size / _floored(variance)) ** 0.25
        scale *= np.sqrt((size / scale**2).mean())  # weights near 1 suit float16 scales
        self._scale = scale.astype(np.float32)
        self._rounded: dict[str, Matrix] = {}
        self._moved = np.zeros(rows, np.float32)

    def projection(self, runs: Sequence[Run]) -> Projection:
        """Each weight rounded to the nearest code. Projections of one Fit share their memory."""
        parts = tuple(self._whole(format).tiles(start, stop) for start, stop, format in runs)
        common = self._common if self._centre else None
        if self._x is None:
            return Projection(parts, self._bias, None, self._scale, common)
        bias = self._moved if self._bias is None else self._moved + self._bias
        return Projection(parts, bias, self._shift, self._scale, common)

    def _whole(self, format: str) -> Matrix:
        if format not in self._rounded:
            self._rounded[format], self._moved = self._rounder.round(
                self._source, FORMATS[format], self._common, self._scale, self._shift
            )
        return self._rounded[format]

    def refine(self, projection: Projection) -> None:
        """Choose a projection's codes again, in place, with error feedback."""
        assert self._x is not None
        spans = [slice(at, at + SPAN) for at in range(0, len(self._scale), SPAN)]
        feedbacks = [GPTQ(hadamard((self._x[:, span] - self._shift[span]) * self._scale[span])) for span in spans]
        first = 0
        for part in projection.parts:
            scales = part.scales.copy()
            for start in range(0, part.rows, _FEEDBACK_ROWS):
                stop = min(start + _FEEDBACK_ROWS, part.rows)
                rows = hadamard((self._source.read(first + start, first + stop) - self._common) / self._scale)
                codes = [
                    feedback.codes(rows[:, span], scales[start:stop, span.start // GROUP :], part.format.bits)
                    for span, feedback in zip(spans, feedbacks, strict=True)
                ]
                part.write(start, Codes(np.hstack(codes), scales[start:stop]))
            first += part.rows


def _moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and variance, without a copy of x."""
    mean = x.mean(0, dtype=np.float64)
    return mean.astype(np.float32), np.maximum(np.einsum("tk,tk->k", x, x, dtype=np.float64) / len(x) - mean**2, 0)


def _floored(squares: np.ndarray) -> np.ndarray:
    """An input that the sample never stirred may still move on other text."""
    return squares + 0.3 * np.median(squares) + 1e-6 * squares.mean() + 1e-20
