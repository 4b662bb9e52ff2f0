"""Quantises one matrix, given inputs that it meets."""

from collections.abc import Sequence

import numpy as np

from npgpt.backends.native.plan import Call, fixed_count
from npgpt.backends.native.team import Team
from npgpt.kernels import calls, registry
from npgpt.quantisation.gptq import GPTQ
from npgpt.weights.format import GROUP, PANEL, TILE, Format
from npgpt.weights.matrix import Codes, Matrix, hadamard
from npgpt.weights.projection import Projection

Part = tuple[int, int, Format]  # rows from the start of a tile, and their format

_SAMPLED_PANELS = 32  # tell the size of each column
_GPTQ_ROWS = 4096


class MatrixQuantiser:
    """Smooths a matrix for the inputs that it meets, and rounds it.

    A few inputs of most layers are huge and nearly constant. They would drown the others as int8, and multiply the
    weights' rounding errors. So each input's mean moves into the bias, and half of its spread into the weights.
    """

    def __init__(self, exact: Projection, x: np.ndarray | None, team: Team, *, centre: bool = False) -> None:
        """`x` is None for a table that is only looked up. `centre` takes the mean row out of every row."""
        (self._source,) = exact.parts
        self._bias, self._x, self._team = exact.bias, x, team
        rows, columns = self._source.rows, self._source.columns
        starts = range(0, rows, PANEL * max(1, rows // PANEL // _SAMPLED_PANELS))
        sample = np.concatenate([self._source.read(start, min(start + PANEL, rows)) for start in starts])
        self._centre, self._mean_row = centre, sample.mean(0) if centre else np.zeros(columns, np.float32)
        size = _floored(np.square(sample - self._mean_row, dtype=np.float64).mean(0))
        self._shift, variance = np.zeros(columns, np.float32), np.ones(columns)
        if x is not None:
            self._shift, variance = _moments(x)
        scale = (size / _floored(variance)) ** 0.25
        scale *= np.sqrt((size / scale**2).mean())  # weights near 1 suit float16 scales
        self._scale = scale.astype(np.float32)
        self._rounded: dict[Format, Matrix] = {}
        self._bias_correction = np.zeros(rows, np.float32)

    def projection(self, layout: Sequence[Part]) -> Projection:
        """Round each weight to the nearest code. The projections of one matrix share their memory."""
        parts = tuple(self._whole(format).tiles(start, stop) for start, stop, format in layout)
        mean_row = self._mean_row if self._centre else None
        if self._x is None:
            return Projection(parts, self._bias, None, self._scale, mean_row)
        bias = self._bias_correction if self._bias is None else self._bias_correction + self._bias
        return Projection(parts, bias, self._shift, self._scale, mean_row)

    def _whole(self, format: Format) -> Matrix:
        if format not in self._rounded:
            self._rounded[format], self._bias_correction = round_to_nearest(
                self._team, self._source, format, self._mean_row, self._scale, self._shift
            )
        return self._rounded[format]

    def refine(self, projection: Projection, gptq_span: int) -> None:
        """Choose a projection's codes again, in place, with GPTQ."""
        assert self._x is not None
        spans = [slice(at, at + gptq_span) for at in range(0, len(self._scale), gptq_span)]
        solvers = [GPTQ(hadamard((self._x[:, span] - self._shift[span]) * self._scale[span])) for span in spans]
        first = 0
        for part in projection.parts:
            scales = part.scales.copy()
            for start in range(0, part.rows, _GPTQ_ROWS):
                stop = min(start + _GPTQ_ROWS, part.rows)
                rows = hadamard((self._source.read(first + start, first + stop) - self._mean_row) / self._scale)
                codes = [
                    solver.codes(rows[:, span], scales[start:stop, span.start // GROUP :], part.format.bits)
                    for span, solver in zip(spans, solvers, strict=True)
                ]
                part.write(start, Codes(np.hstack(codes).view(np.uint8) + part.format.zero_point, scales[start:stop]))
            first += part.rows


def round_to_nearest(
    team: Team, source: Matrix, format: Format, mean_row: np.ndarray, scale: np.ndarray, shift: np.ndarray
) -> tuple[Matrix, np.ndarray]:
    """Round (source - mean_row) / scale to a format. Also returns (source - mean_row) @ shift, which is exact."""
    out = Matrix.empty(format, source.rows, source.columns)
    bias_correction = np.zeros(len(out.data) * PANEL, np.float32)
    arguments = calls.QuantiseWeights(
        out=out.data,
        bits=format.bits,
        weights=source.data,
        traits=calls.format_traits(source.format),
        panel_stride=source.panel_stride,
        columns=source.columns,
        gain=source.gain,
        mean_row=mean_row.astype(np.float32),
        inverse_scale=(1 / scale).astype(np.float32),
        shift=shift.astype(np.float32),
        bias_correction=bias_correction,
    )
    team.call(Call(registry.QUANTISE_WEIGHTS.variant(source.format), arguments, fixed_count(1), parts=len(out.data)))
    if spare := -source.rows % TILE:  # the padding rows must stay zero: clear their scales
        padding = np.arange(TILE).reshape(2, 1, PANEL) >= TILE - spare
        np.copyto(out.data[-2:, :, -2 * PANEL :].view(np.float16), 0, where=padding)
    return out, bias_correction[: source.rows]


def _moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and variance, without a copy of x."""
    mean = x.mean(0, dtype=np.float64)
    return mean.astype(np.float32), np.maximum(np.einsum("tk,tk->k", x, x, dtype=np.float64) / len(x) - mean**2, 0)


def _floored(squares: np.ndarray) -> np.ndarray:
    """Raise small mean squares towards the median: an input that was quiet in the sample may be large on other text."""
    return squares + 0.3 * np.median(squares) + 1e-6 * squares.mean() + 1e-20
