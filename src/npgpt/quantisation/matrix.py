"""Quantises one matrix, given the statistics of the inputs that it meets."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from npgpt.backends.native.plan import Call, fixed_count
from npgpt.backends.native.team import Team
from npgpt.kernels import calls, registry
from npgpt.quantisation.recipe import Effort
from npgpt.quantisation.statistics import Compensation, InputStatistics, floored
from npgpt.system.arrays import round_up
from npgpt.weights.format import INT4, PANEL, TILE, Format
from npgpt.weights.matrix import Matrix
from npgpt.weights.projection import Projection

Layout = Sequence[tuple[int, int, Format]]  # a matrix's parts: rows from the start of a tile, and their format

_SAMPLED_PANELS = 32  # tell the size of each column
_SLAB_WEIGHTS = 1 << 22  # of a table that is read as it is rounded


class Smoothing(NamedTuple):
    """What is rounded is (weights - mean_row) / scale, and it meets (x - shift) * scale. All are float32."""

    mean_row: np.ndarray
    scale: np.ndarray
    shift: np.ndarray


class MatrixQuantiser:
    """Smooths a matrix for the inputs that it meets, and rounds it.

    A few inputs of most layers are huge and nearly constant. They would drown the others as int8, and multiply the
    weights' rounding errors. So each input's mean moves into the bias, and about half of its spread into the weights.
    """

    def __init__(
        self, exact: Projection, inputs: InputStatistics | None, effort: Effort, team: Team, *, centre: bool = False
    ) -> None:
        """`inputs` is None for a table that is only looked up. `centre` takes the mean row out of every row."""
        (self._source,) = exact.parts
        self._bias, self._inputs, self._team, self._centre = exact.bias, inputs, team, centre
        zeros = np.zeros(self._source.columns, np.float32)
        panels = partial(_sampled_panels, self._source, self._source.rows)
        mean_row = np.concatenate([*panels()]).mean(0) if centre else zeros
        size = floored(_mean_squares(panel - mean_row for panel in panels()))
        scale = (size / floored(inputs.variance) if inputs else size) ** (effort.smoothing / 2)
        scale *= np.sqrt((size / scale**2).mean())  # weights near 1 suit float16 scales
        self.smoothing = Smoothing(mean_row, scale.astype(np.float32), inputs.mean if inputs else zeros)
        self._compensation: Compensation | None = None
        self._trials = effort.trials

    def nearest(self, layout: Layout) -> Projection:
        """Round each weight to the nearest code."""
        return self._round(layout, None, calls.TRIALS_AT_ONCE)

    def gptq(self, layout: Layout) -> Projection:
        """Round the INT4 parts with GPTQ."""
        self.prepare_gptq()
        return self._round(layout, self._compensation, self._trials)

    def prepare_gptq(self) -> None:
        """Do the part of `gptq` that needs no kernel, and so can run on any thread."""
        assert self._inputs
        self._compensation = self._compensation or self._inputs.compensation(self.smoothing.scale)

    def refit(self, x: np.ndarray, missing: np.ndarray) -> None:
        """Change the matrix so that, given x, it also makes up as much as it can of what is missing in its outputs."""
        assert self._inputs
        weights, bias = self._inputs.regress(x, missing)
        weights += self._source.read(0, self._source.rows)
        self._bias = bias if self._bias is None else bias + self._bias
        self._source = Matrix.of_floats(weights)

    def _round(self, layout: Layout, compensation: Compensation | None, trials: int) -> Projection:
        parts, corrections = [], []
        for start, stop, format in layout:
            rows, own = self._source.tiles(start, stop), compensation if format == INT4 else None
            part, correction = round_matrix(self._team, rows, format, self.smoothing, own, trials)
            parts.append(part)
            corrections.append(correction)
        mean_row = self.smoothing.mean_row if self._centre else None
        if self._inputs is None:
            return Projection(tuple(parts), self._bias, None, self.smoothing.scale, mean_row)
        bias = np.concatenate(corrections) if self._bias is None else np.concatenate(corrections) + self._bias
        return Projection(tuple(parts), bias, self.smoothing.shift, self.smoothing.scale, mean_row)


def quantise_table(table: Projection, layout: Layout, effort: Effort, team: Team) -> Projection:
    """Round a table that is only looked up, a slab at a time, since it may be larger than all the other weights."""
    sample = Matrix.of_floats(np.concatenate([*_sampled_panels(table, layout[-1][1])]))
    smoothing = MatrixQuantiser(Projection((sample,)), None, effort, team, centre=True).smoothing
    parts, step = [], round_up(_SLAB_WEIGHTS // sample.columns + 1, TILE)
    for first, last, format in layout:
        parts.append(part := Matrix.empty(format, last - first, sample.columns))
        for start in range(first, last, step):
            slab = Matrix.of_floats(table.read(start, min(start + step, last)))
            rounded, _ = round_matrix(team, slab, format, smoothing, None, calls.TRIALS_AT_ONCE)
            part.tiles(start - first, start - first + slab.rows).data[:] = rounded.data
    return Projection(tuple(parts), scale=smoothing.scale, mean_row=smoothing.mean_row)


def _sampled_panels(matrix: Matrix | Projection, rows: int) -> Iterator[np.ndarray]:
    for start in range(0, rows, PANEL * max(1, rows // PANEL // _SAMPLED_PANELS)):
        yield matrix.read(start, min(start + PANEL, rows))


def _mean_squares(panels: Iterable[np.ndarray]) -> np.ndarray:
    """Of each column. A panel at a time stays in the CPU's cache."""
    sums, rows = 0, 0
    for panel in panels:
        sums += np.einsum("rk,rk->k", panel, panel, dtype=np.float64)
        rows += len(panel)
    return np.divide(sums, rows)


def round_matrix(
    team: Team, source: Matrix, format: Format, smoothing: Smoothing, compensation: Compensation | None, trials: int
) -> tuple[Matrix, np.ndarray]:
    """Round a smoothed matrix to a format. Also returns (source - mean_row) @ shift, which is exact."""
    out = Matrix.empty(format, source.rows, source.columns)
    bias_correction = np.zeros(len(out.data) * PANEL, np.float32)
    compensation = compensation or Compensation.none(source.columns)
    reach = min(trials / 44, 0.16)  # few trials do best close together
    arguments = calls.QuantiseWeights(
        out=out.data,
        bits=format.bits,
        weights=source.data,
        traits=calls.format_traits(source.format),
        panel_stride=source.panel_stride,
        columns=source.columns,
        gain=source.gain,
        mean_row=smoothing.mean_row,
        inverse_scale=1 / smoothing.scale,
        shift=smoothing.shift,
        bias_correction=bias_correction,
        levels=calls.format_traits(INT4),
        stretches=np.linspace(0.99 - reach, 0.99 + reach, trials, dtype=np.float32) * INT4.table[0],
        trials=trials,
        **compensation._asdict(),
    )
    team.reserve_scratch(calls.quantiser_scratch(compensation.span))
    kernel = registry.QUANTISE_WEIGHTS.variant(source.format)
    team.call(Call(kernel, arguments, fixed_count(1), parts=len(out.data) // 2))
    if spare := -source.rows % TILE:  # the padding rows must stay zero: clear their scales
        padding = np.arange(TILE).reshape(2, 1, PANEL) >= TILE - spare
        np.copyto(out.data[-2:, :, -2 * PANEL :].view(np.float16), 0, where=padding)
    return out, bias_correction[: source.rows]
