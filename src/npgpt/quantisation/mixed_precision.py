"""Chooses the rows of an INT4 model that keep 8 bits."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, groupby, pairwise

import numpy as np

from npgpt.architectures.base import Architecture
from npgpt.backends.ops import Linear, Stage
from npgpt.backends.stages import list_stage, matrices_used
from npgpt.binding.memory import MOST_WIDENED
from npgpt.quantisation.matrix import Layout, MatrixQuantiser
from npgpt.weights.format import INT4, INT8, TILE, Format
from npgpt.weights.projection import Projection

Probe = Callable[[dict[str, Projection]], np.ndarray]  # a block's output rows, if it has these matrices

_SENSITIVE = 0.18  # a section's relative error in its block's output, divided by its share of all blocks' weights
_ERRORS_SUM = 1.1  # at most, of a block's sections, divided by the block's own error; up to 1.06 in five real models
_COMMON_TOKENS = 1 / 12  # vocabularies list the commonest tokens first


def uniform_layout(linear: Linear, format: Format) -> Layout:
    return [(0, linear.outputs, format)]


def table_layout(table: Linear, format: Format) -> Layout:
    """The few commonest tokens are most of any text, so their rows keep 8 bits."""
    common = int(table.outputs * _COMMON_TOKENS) // TILE * TILE
    if format == INT8 or not common:
        return uniform_layout(table, format)
    return [(0, common, INT8), (common, table.outputs, INT4)]


class Widener:
    """Keeps each block's most sensitive sections in int8, within a budget."""

    def __init__(self, architecture: Architecture) -> None:
        self._layers = architecture.dims.layers
        chosen = max((each.chosen for each in list_stage(architecture).mixtures), default=1)
        self._block_weights = sum(  # that a token meets
            each.outputs * each.inputs * (chosen if each.experts else 1)
            for each in matrices_used(architecture, Stage(range(self._layers)))
        )

    def layouts(
        self, block: int, quantisers: Mapping[Linear, MatrixQuantiser], probe: Probe, exact: np.ndarray, widened: int
    ) -> tuple[dict[Linear, Layout], int]:
        """`exact` is the probe's output as published. Also returns the weights `widened` up to and with this block."""
        allowed = MOST_WIDENED * self._block_weights * (block + 1) / self._layers
        wide: dict[Linear, set[int]] = {linear: set() for linear in quantisers}
        sensitive = self._sensitive(quantisers, probe, exact, allowed - widened)
        for _, linear, section, count in sorted(sensitive, key=lambda each: -each[0]):
            if widened + count <= allowed:
                wide[linear].add(section)
                widened += count
        return {linear: _layout(linear, sections) for linear, sections in wide.items()}, widened

    def _sensitive(
        self, quantisers: Mapping[Linear, MatrixQuantiser], probe: Probe, exact: np.ndarray, room: float
    ) -> Iterator[tuple[float, Linear, int, int]]:
        """Find the sections, of at most `room` weights, whose rounding moves the block's output most for each weight.

        Yields each one's sensitivity, matrix, number and size. The sections' errors add up to the block's, so one is
        probed only if enough of that is still unexplained.
        """
        narrow = {linear.key: each.nearest(uniform_layout(linear, INT4)) for linear, each in quantisers.items()}
        output = probe(narrow)
        unexplained = _ERRORS_SUM * _relative_error(exact, output)
        for linear, quantiser in quantisers.items():
            whole = {INT4: narrow[linear.key]}
            for section, (first, last) in enumerate(_sections(linear)):
                count = (last - first) * linear.inputs
                share = count / self._block_weights
                if count > room or unexplained / share <= _SENSITIVE:
                    continue
                if INT8 not in whole:
                    whole[INT8] = quantiser.nearest(uniform_layout(linear, INT8))
                parts = (
                    whole[format].parts[0].tiles(start, stop) for start, stop, format in _layout(linear, {section})
                )
                error = _relative_error(probe(narrow | {linear.key: replace(whole[INT4], parts=tuple(parts))}), output)
                unexplained -= error
                if error / share > _SENSITIVE:
                    yield error / share, linear, section, count


def _relative_error(rows: np.ndarray, reference: np.ndarray) -> float:
    """The mean, over the centred rows, of the squared error divided by the squared size."""
    return float(((rows - reference).var(1) / (reference.var(1) + 1e-20)).mean())


def _sections(linear: Linear) -> list[tuple[int, int]]:
    """A matrix's sections, joined where one would start within a tile."""
    ends = {end for end in accumulate(linear.sections) if end % TILE == 0}
    return list(pairwise(sorted({0, *ends, linear.outputs})))


def _layout(linear: Linear, wide: set[int]) -> Layout:
    """A matrix's parts, if the `wide` sections are int8 and the others int4."""
    parts = []
    for is_wide, numbered in groupby(enumerate(_sections(linear)), lambda each: each[0] in wide):
        sections = [section for _, section in numbered]
        parts.append((sections[0][0], sections[-1][1], INT8 if is_wide else INT4))
    return parts
