"""Quantises a model stage by stage, holding one stage's weights at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from npgpt.backends.native.rounder import Rounder
from npgpt.backends.ops import Linear, WeightLister, weights_used
from npgpt.binding.memory import MOST_WIDENED
from npgpt.binding.published import Published
from npgpt.binding.spec import ModelSpec
from npgpt.errors import NpgptError
from npgpt.kernels import library
from npgpt.kernels.sets import chosen_set
from npgpt.quantisation.calibration import embedded, head_inputs, run_block
from npgpt.quantisation.matrix import MatrixQuantiser, Run
from npgpt.weights.matrix import FORMATS, TILE, Matrix
from npgpt.weights.projection import Projection, Weights

_PROBE_TOKENS = 128
_SENSITIVE = 0.2  # the summed relative error that a model would have, were all its weights as sensitive
_COMMON_TOKENS = 1 / 12  # vocabularies list the commonest tokens first


@dataclass(frozen=True)
class Recipe:
    quant: str
    thorough: bool = False
    text_file: Path | None = None

    @property
    def tokens(self) -> int:
        return 8192 if self.thorough else 1024

    @property
    def refines(self) -> bool:
        """Whether codes are chosen with error feedback."""
        return self.thorough and self.quant == "int4"


class Progress(NamedTuple):
    """All that is needed to go on after a block."""

    blocks: int  # done
    x: np.ndarray  # the calibration rows that enter the next one
    widened: int  # weights kept in int8 so far


class LayerwiseQuantiser:
    def __init__(self, spec: ModelSpec, recipe: Recipe, threads: int, progress: bool = False) -> None:
        self._architecture, self._recipe, self._threads = spec.architecture, recipe, threads
        self._name, self._published = spec.source.name, Published(spec, progress)
        self._compile_ahead(progress)
        self._rounder = Rounder(threads)
        ends = self._architecture.tokens, self._architecture.positions, self._architecture.output
        matrices = [w for w in weights_used(self._architecture) if isinstance(w, Linear) and w not in ends]
        self._block_weights = sum(matrix.outputs * matrix.inputs for matrix in matrices)

    def _compile_ahead(self, progress: bool) -> None:
        """One batch is quicker than each kernel when it is first needed, and has one progress bar."""
        source = self._published.precision.replace("int", "exact")
        names = ["lead", "follow", "normalise", f"matmul_{source}", f"quantise_{source}", "embed_float16"]
        names += [f"{kernel}_{cache}" for kernel in ("remember", "attend") for cache in ("float32", "float16")]
        names += [
            f"{kernel}_{each}" for kernel in ("round", "matmul", "embed") for each in {self._recipe.quant, "int8"}
        ]
        library.addresses(chosen_set(), names, progress)

    def close(self) -> None:
        self._rounder.close()

    def embedding(self, ids: np.ndarray) -> tuple[Weights, Progress]:
        """A tied embedding waits for the head, whose inputs decide how it is rounded."""
        architecture, weights = self._architecture, self._quantised()
        exact = self._published.read([table for table in (architecture.tokens, architecture.positions) if table])
        if positions := architecture.positions:
            table = Matrix.empty(FORMATS["float16"], positions.outputs, positions.inputs)
            rows = exact.projections[positions.key].parts[0].read(0, positions.outputs)
            table.write(0, rows.clip(-65504, 65504).astype(np.float16))
            weights.projections[positions.key] = Projection((table,))
        if (tokens := architecture.tokens) is not architecture.output:
            fit = MatrixQuantiser(exact.projections[tokens.key], None, self._rounder, centre=True)
            weights.projections[tokens.key] = fit.projection(self._table_runs(tokens))
        return weights, Progress(0, embedded(architecture, exact, ids), 0)

    def block(self, place: Progress) -> tuple[Weights, Progress]:
        lister = WeightLister()
        self._architecture.block(lister, None, place.blocks)
        exact = self._published.read(list(lister.used.values()))
        x, inputs = run_block(self._architecture, place.blocks, exact, place.x, self._threads, observe=True)
        if not np.isfinite(x).all():
            raise NpgptError(f"can't quantise {self._name}: the activations of block {place.blocks} overflow")
        linears = [weight for weight in lister.used.values() if isinstance(weight, Linear)]
        fits = {each: MatrixQuantiser(exact.projections[each.key], inputs[each.key], self._rounder) for each in linears}
        weights, widened = self._quantised(exact), place.widened
        wide = set[tuple[Linear, int]]()
        for linear, fit in fits.items():
            weights.projections[linear.key] = fit.projection([(0, linear.outputs, self._recipe.quant)])
        if self._recipe.quant == "int4":
            allowed = MOST_WIDENED * self._block_weights * (place.blocks + 1) / self._architecture.dims.layers
            for _, linear, section, count in sorted(self._sensitive(place, weights, fits), key=lambda each: -each[0]):
                if widened + count <= allowed:
                    wide.add((linear, section))
                    widened += count
            for linear, fit in fits.items():
                weights.projections[linear.key] = fit.projection(
                    _runs(linear, {n for each, n in wide if each is linear})
                )
                if self._recipe.refines:
                    fit.refine(weights.projections[linear.key])
        return weights, Progress(place.blocks + 1, x, widened)

    def _sensitive(
        self, place: Progress, weights: Weights, fits: dict[Linear, MatrixQuantiser]
    ) -> Iterator[tuple[float, Linear, int, int]]:
        """Sections whose rounding moves the block's output much for each weight: how much, which, and their size."""

        def output(changed: dict[str, Projection]) -> np.ndarray:
            trial = replace(weights, projections=weights.projections | changed)
            rows = run_block(self._architecture, place.blocks, trial, place.x[:1, :_PROBE_TOKENS], self._threads)[0][0]
            return rows - rows.mean(1, keepdims=True)

        narrow = output({})
        for linear, fit in fits.items():
            for section, (start, stop) in enumerate(_sections(linear)):
                moved = output({linear.key: fit.projection(_runs(linear, {section}))}) - narrow
                error = (np.square(moved).sum(1) / (np.square(narrow).sum(1) + 1e-20)).mean()
                count = (stop - start) * linear.inputs
                sensitivity = float(error * self._block_weights / count)
                if sensitivity > _SENSITIVE:
                    yield sensitivity, linear, section, count

    def head(self, place: Progress) -> Weights:
        lister, output = WeightLister(), self._architecture.output
        self._architecture.head(lister, None)
        exact, tied = self._published.read(list(lister.used.values())), output is self._architecture.tokens
        fit = MatrixQuantiser(
            exact.projections[output.key], head_inputs(self._architecture, exact, place.x), self._rounder, centre=True
        )
        weights = self._quantised(exact)
        weights.projections[output.key] = fit.projection(self._table_runs(output))
        if self._recipe.refines and not tied:  # feedback would spoil the lookups
            fit.refine(weights.projections[output.key])
        return weights

    def _table_runs(self, table: Linear) -> list[Run]:
        """The few commonest tokens are most of any text, so their rows keep 8 bits."""
        common = int(table.outputs * _COMMON_TOKENS) // TILE * TILE
        if self._recipe.quant == "int8" or not common:
            return [(0, table.outputs, self._recipe.quant)]
        return [(0, common, "int8"), (common, table.outputs, "int4")]

    def _quantised(self, exact: Weights | None = None) -> Weights:
        return Weights(self._recipe.quant, quantised=True, norms=exact.norms if exact else {})


def _sections(linear: Linear) -> list[tuple[int, int]]:
    """A matrix's sections, joined where one would start within a tile."""
    ends = {end for end in accumulate(linear.sections) if end % TILE == 0}
    return list(pairwise(sorted({0, *ends, linear.outputs})))


def _runs(linear: Linear, wide: set[int]) -> list[Run]:
    runs = []
    for is_wide, numbered in groupby(enumerate(_sections(linear)), lambda each: each[0] in wide):
        sections = [section for _, section in numbered]
        runs.append((sections[0][0], sections[-1][1], "int8" if is_wide else "int4"))
    return runs
