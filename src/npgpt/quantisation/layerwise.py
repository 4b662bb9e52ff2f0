"""Quantises a model stage by stage, holding one stage's weights at a time."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

from npgpt.backends.native.team import Team
from npgpt.backends.ops import Linear, Stage, list_stage, matrices_used, smallest_stages, weights_used
from npgpt.binding.memory import MOST_WIDENED
from npgpt.binding.published import PublishedWeights
from npgpt.binding.spec import ModelSpec
from npgpt.errors import BadCheckpoint
from npgpt.kernels import library, registry
from npgpt.quantisation.calibration import run_stage
from npgpt.quantisation.experts import quantise_experts
from npgpt.quantisation.matrix import MatrixQuantiser, Part
from npgpt.quantisation.recipe import Recipe
from npgpt.system.progress import progress_bar
from npgpt.weights.format import FLOAT16, FLOAT32, FORMATS, GROUP, INT4, INT8, PANEL, TILE
from npgpt.weights.matrix import Matrix
from npgpt.weights.projection import Projection, Weights

_PROBE_TOKENS = 128
_SENSITIVE = 0.2  # a section's relative error in its block's output, divided by its share of all blocks' weights
_COMMON_TOKENS = 1 / 12  # vocabularies list the commonest tokens first


class Progress(NamedTuple):
    """All that is needed to go on after a stage."""

    stages: int  # done
    x: np.ndarray  # the calibration ids, or the rows that enter the next stage
    widened: int = 0  # weights kept in int8 so far


def quantise_stages(
    spec: ModelSpec,
    recipe: Recipe,
    start: Progress,
    threads: int,
    show_progress: bool,
    keep: Callable[[Weights, Progress], None],
) -> None:
    """Quantise each stage that is left, and hand it to `keep`. What that doesn't hold on to is freed at once."""
    stages, progress = smallest_stages(spec.architecture.dims), start
    with (
        closing(LayerwiseQuantiser(spec, recipe, threads, show_progress)) as quantiser,
        progress_bar(show_progress, f"Quantising to {recipe.quant}", len(stages), "layer") as advance,
    ):
        advance(start.stages)
        for stage in stages[start.stages :]:
            weights, progress = quantiser.quantise(stage, progress)
            keep(weights, progress)
            del weights
            advance(1)


class LayerwiseQuantiser:
    def __init__(self, spec: ModelSpec, recipe: Recipe, threads: int, show_progress: bool = False) -> None:
        self._name, self._architecture = spec.source.name, spec.architecture
        self._recipe, self._format = recipe, FORMATS[recipe.quant]
        self._published = PublishedWeights(spec, threads, show_progress)
        self._team = Team(threads, GROUP * PANEL)
        self._compile_ahead(show_progress)
        blocks = Stage(range(self._architecture.dims.layers))
        chosen = max((each.chosen for each in list_stage(self._architecture).mixtures), default=1)
        self._block_weights = sum(  # that a token meets
            each.outputs * each.inputs * (chosen if each.experts else 1)
            for each in matrices_used(self._architecture, blocks)
        )

    def _compile_ahead(self, show_progress: bool) -> None:
        """Compile what quantising and then running will need, which is quicker in one batch than one by one."""
        source, targets = self._published.format, {self._format, INT8}
        wanted = {
            registry.MATMUL: targets if source.coded else {source, *targets},
            registry.EMBED: {FLOAT16, *targets},
            registry.QUANTISE_WEIGHTS: {source},
            registry.QUANTISE_ACTIVATIONS: targets,
            registry.STORE_KV: {FLOAT32, FLOAT16},
            registry.ATTEND: {FLOAT32, FLOAT16},
        }
        names = [kernel.variant(format) for kernel, formats in wanted.items() for format in formats]
        names += [kernel.variant() for kernel in (registry.NORMALISE, registry.DRAW, registry.LEAD, registry.FOLLOW)]
        library.addresses(self._team.kernel_set, names, show_progress)

    def close(self) -> None:
        self._team.close()

    def quantise(self, stage: Stage, progress: Progress) -> tuple[Weights, Progress]:
        """Run a stage on the calibration rows as published, and round each matrix for the inputs that it met."""
        architecture = self._architecture
        exact = self._published.read(weights_used(architecture, stage), joined=True)
        exact.float_activations = True
        x, inputs = run_stage(architecture, stage, exact, progress.x, self._team.threads, observe=True)
        if not np.isfinite(x).all():
            where = f"block {stage.blocks.start}" if stage.blocks else "the embedding" if stage.embed else "the head"
            raise BadCheckpoint(f"can't quantise {self._name}: the activations of {where} overflow")

        weights = Weights(self._recipe.quant, quantised=True, norms=exact.norms)
        quantisers: dict[Linear, MatrixQuantiser] = {}
        for experts in list_stage(architecture, stage).mixtures:
            router = experts.router.key  # a rounded one would send tokens to other experts
            weights.projections[router] = _to_float16(exact.projections[router])
            span = self._recipe.gptq_span
            weights.projections |= quantise_experts(experts, exact, inputs[router], self._format, span, self._team)
        for linear in [each for each in matrices_used(architecture, stage) if each.key not in weights.projections]:
            source = exact.projections[linear.key]
            if linear is architecture.positions:
                weights.projections[linear.key] = _to_float16(source)
            elif linear is not architecture.output or stage.head:  # a tied embedding waits for the head's inputs
                is_table = linear in (architecture.tokens, architecture.output)
                quantisers[linear] = MatrixQuantiser(source, inputs.get(linear.key), self._team, centre=is_table)
                layout = self._table_layout(linear) if is_table else [(0, linear.outputs, self._format)]
                weights.projections[linear.key] = quantisers[linear].projection(layout)

        widened = progress.widened
        if stage.blocks and self._format == INT4:
            widened = self._widen_sensitive(stage, progress, weights, quantisers)
        for linear, quantiser in quantisers.items():
            if self._recipe.gptq_span and linear is not architecture.tokens:  # GPTQ would spoil the lookups
                quantiser.refine(weights.projections[linear.key], self._recipe.gptq_span)
        return weights, Progress(progress.stages + 1, x, widened)

    def _table_layout(self, table: Linear) -> list[Part]:
        """The few commonest tokens are most of any text, so their rows keep 8 bits."""
        common = int(table.outputs * _COMMON_TOKENS) // TILE * TILE
        if self._format == INT8 or not common:
            return [(0, table.outputs, self._format)]
        return [(0, common, INT8), (common, table.outputs, INT4)]

    def _widen_sensitive(
        self, stage: Stage, progress: Progress, weights: Weights, quantisers: dict[Linear, MatrixQuantiser]
    ) -> int:
        """Keep a block's most sensitive sections in int8, within a budget. Returns the weights widened so far."""
        allowed = MOST_WIDENED * self._block_weights * stage.blocks.stop / self._architecture.dims.layers
        widened = progress.widened
        wide: dict[Linear, set[int]] = {linear: set() for linear in quantisers}
        sensitive = self._sensitive(stage, progress.x[:1, :_PROBE_TOKENS], weights, quantisers)
        for _, linear, section, count in sorted(sensitive, key=lambda each: -each[0]):
            if widened + count <= allowed:
                wide[linear].add(section)
                widened += count
        for linear, quantiser in quantisers.items():
            weights.projections[linear.key] = quantiser.projection(_layout(linear, wide[linear]))
        return widened

    def _sensitive(
        self, stage: Stage, x: np.ndarray, weights: Weights, quantisers: dict[Linear, MatrixQuantiser]
    ) -> Iterator[tuple[float, Linear, int, int]]:
        """Find the sections whose rounding moves the block's output most for each weight.

        Yields each one's sensitivity, matrix, number and size.
        """

        def output(changed: dict[str, Projection]) -> np.ndarray:
            trial = replace(weights, projections=weights.projections | changed)
            (rows,), _ = run_stage(self._architecture, stage, trial, x, self._team.threads)
            return rows - rows.mean(1, keepdims=True)

        narrow = output({})
        for linear, quantiser in quantisers.items():
            for section, (start, stop) in enumerate(_sections(linear)):
                moved = output({linear.key: quantiser.projection(_layout(linear, {section}))}) - narrow
                error = (np.square(moved).sum(1) / (np.square(narrow).sum(1) + 1e-20)).mean()
                count = (stop - start) * linear.inputs
                sensitivity = float(error * self._block_weights / count)
                if sensitivity > _SENSITIVE:
                    yield sensitivity, linear, section, count


def _to_float16(table: Projection) -> Projection:
    (source,) = table.parts
    matrix = Matrix.empty(FLOAT16, source.rows, source.columns)
    matrix.write(0, source.read(0, source.rows).clip(-65504, 65504).astype(np.float16))
    return Projection((matrix,), table.bias)


def _sections(linear: Linear) -> list[tuple[int, int]]:
    """A matrix's sections, joined where one would start within a tile."""
    ends = {end for end in accumulate(linear.sections) if end % TILE == 0}
    return list(pairwise(sorted({0, *ends, linear.outputs})))


def _layout(linear: Linear, wide: set[int]) -> list[Part]:
    """A matrix's parts, if the `wide` sections are int8 and the others int4."""
    parts = []
    for is_wide, numbered in groupby(enumerate(_sections(linear)), lambda each: each[0] in wide):
        sections = [section for _, section in numbered]
        parts.append((sections[0][0], sections[-1][1], INT8 if is_wide else INT4))
    return parts
