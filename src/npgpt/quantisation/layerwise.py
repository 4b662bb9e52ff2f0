"""Quantises a model stage by stage, holding one stage's weights at a time."""

from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from npgpt.architectures.base import Architecture
from npgpt.backends.native.team import Team
from npgpt.backends.ops import Linear, Stage, smallest_stages
from npgpt.backends.stages import last_matrix, list_stage, matrices_used, weights_used
from npgpt.binding.published import PublishedWeights
from npgpt.binding.roles import own_weights, roles
from npgpt.binding.spec import ModelSpec
from npgpt.errors import BadCheckpoint
from npgpt.kernels import library, registry
from npgpt.quantisation.calibration import Sample, compare_predictions, log_probabilities, run_stage
from npgpt.quantisation.experts import quantise_experts
from npgpt.quantisation.matrix import Layout, MatrixQuantiser, quantise_table
from npgpt.quantisation.mixed_precision import Widener, table_layout, uniform_layout
from npgpt.quantisation.recipe import Recipe
from npgpt.quantisation.statistics import InputStatistics
from npgpt.system.host import one_blas_thread
from npgpt.system.progress import progress_bar
from npgpt.weights.format import FLOAT16, FLOAT32, FORMATS, INT4, INT8
from npgpt.weights.matrix import Matrix
from npgpt.weights.projection import Affine, CacheCheck, Projection, Weights

_PROBE_TOKENS = 128
# The promise is that the int8 KV cache adds at most 0.003 to the KL from the source in a long context. The KL between
# the two caches is two or more times what is added, as each run rounds its activations differently.
_MOST_CACHE_KL = 0.002


class Progress(NamedTuple):
    """All that is needed to go on after a stage. Each array has ids at first, and then the next stage's input rows."""

    stages: int  # done
    calibration: np.ndarray  # as the source computes them
    held_out: np.ndarray  # the same, but they stop before the head
    refitted: np.ndarray  # the calibration rows as the re-fitted blocks compute them; empty if there are to be none
    # [2, ...]: the rounded blocks' held-out rows with each KV cache, which stop before the head
    both_caches: np.ndarray
    widened: int = 0  # weights kept in int8 so far
    cache_check: CacheCheck | None = None  # from the head on

    @classmethod
    def start(cls, sample: Sample) -> "Progress":
        return cls(0, sample.calibration, sample.held_out, sample.calibration[:0], np.stack([sample.for_cache] * 2))


class QuantisedStage(NamedTuple):
    weights: Weights
    alternative: Weights | None  # after an optional step: a re-fitted block, or a tied head that GPTQ has rounded
    progress: Progress


def quantise_stages(
    spec: ModelSpec,
    recipe: Recipe,
    progress: Progress,
    threads: int,
    show_progress: bool,
    keep: Callable[[QuantisedStage], None],
) -> Progress:
    """Quantise each stage that is left, and hand it to `keep`. What that doesn't hold on to is freed at once."""
    stages = smallest_stages(spec.architecture.dims)
    with (
        closing(LayerwiseQuantiser(spec, recipe, threads, show_progress)) as quantiser,
        # BLAS's idle threads spin on the team's cores, which only large products make up for.
        nullcontext() if recipe.thorough else one_blas_thread(),
        progress_bar(show_progress, f"Quantising to {recipe.quant}", len(stages), "layer") as advance,
    ):
        advance(progress.stages)
        for stage in stages[progress.stages :]:
            keep(done := quantiser.quantise(stage, progress))
            progress = done.progress
            del done
            advance(1)
    return progress


class LayerwiseQuantiser:
    def __init__(self, spec: ModelSpec, recipe: Recipe, threads: int, show_progress: bool = False) -> None:
        self._name, self._architecture, self._drafter = spec.name, spec.architecture, spec.multi_token_head
        self._roles, blocks = roles(spec.architecture), range(spec.architecture.dims.layers)
        self._tables = spec.architecture.tokens, spec.architecture.output
        self._tied = spec.architecture.tokens if spec.architecture.tokens in self._roles.multiplied else None
        self._refits = any(last_matrix(spec.architecture, block) for block in blocks)
        self._recipe, self._effort, self._format = recipe, recipe.effort, FORMATS[recipe.quant]
        self._published = PublishedWeights(spec, threads, show_progress)
        self._team, self._widener = Team(threads), Widener(spec.architecture)
        self._run = partial(run_stage, spec.architecture, team=self._team)
        self._compile_ahead(show_progress)
        self._pool = ThreadPoolExecutor(threads, "npgpt-quantise")

    def _compile_ahead(self, show_progress: bool) -> None:
        """Compile what quantising and then running will need, which is quicker in one batch than one by one."""
        source, targets = self._published.format, {self._format, INT8}
        caches = {FLOAT32, FLOAT16, INT8} if self._format == INT4 else {FLOAT32, FLOAT16}
        wanted = {
            registry.MATMUL: targets if source.coded else {source, *targets},
            registry.EMBED: {FLOAT16, *targets},
            registry.QUANTISE_WEIGHTS: {source},
            registry.QUANTISE_ACTIVATIONS: targets,
            registry.STORE_KV: caches,
            registry.ATTEND: caches,
        }
        names = [kernel.variant(format) for kernel, formats in wanted.items() for format in formats]
        names += [kernel.variant() for kernel in (registry.NORMALISE, registry.DRAW, registry.LEAD, registry.FOLLOW)]
        library.addresses(self._team.kernel_set, names, show_progress)

    def close(self) -> None:
        self._team.close()
        self._pool.shutdown()

    def quantise(self, stage: Stage, progress: Progress) -> QuantisedStage:
        """Run a stage on the calibration rows as published, and round each matrix for the inputs that it met."""
        architecture, effort = self._architecture, self._effort
        weights = Weights(self._recipe.quant, quantised=True, float_activations=True)
        if stage.head and self._drafter:
            weights.projections, weights.norms = self._multi_token_head(self._drafter)
        exact = replace(self._published.read(weights_used(architecture, stage), joined=True), float_activations=True)
        x, inputs = self._run(stage, exact, progress.calibration, observed=exact.projections)
        if not np.isfinite(x).all():
            where = f"block {stage.blocks.start}" if stage.blocks else "the embedding" if stage.embed else "the head"
            raise BadCheckpoint(f"can't quantise {self._name}: the activations of {where} overflow")
        held_out = progress.held_out if stage.head else self._run(stage, exact, progress.held_out)[0]

        weights.norms |= exact.norms
        weights.projections |= self._floats_and_experts(architecture, stage, exact, inputs, self._recipe)
        for table in self._roles.side_tables if stage.embed else ():
            source, layout = exact.projections[table.key], table_layout(table, self._format)
            weights.projections[table.key] = quantise_table(source, layout, effort, self._team)
        quantisers = self._quantisers(stage, exact, inputs, done=weights.projections)
        del inputs
        layouts, widened = self._layouts(stage, progress, x, weights, quantisers)
        for linear, quantiser in quantisers.items():
            rounding = quantiser.gptq if self._takes_gptq(linear) else quantiser.nearest
            weights.projections[linear.key] = rounding(layouts[linear])

        alternative, refitted = None, progress.refitted
        if effort.optional_steps and held_out.size:  # which alone can tell whether they help
            changed = self._tied if stage.head else None
            if stage.blocks and (changed := last_matrix(architecture, stage.blocks.start)):
                unrounded = _having(weights, {changed.key: exact.projections[changed.key]})
                quantisers[changed].refit(*self._shortfall(stage, unrounded, changed, refitted, wanted=x))
            if changed:
                alternative = _having(weights, {changed.key: quantisers[changed].gptq(layouts[changed])})
            if self._refits:
                refitted = self._run(stage, alternative or weights, refitted)[0] if stage.blocks else x

        both, check = progress.both_caches, None
        if both.size and stage.head:
            tokens, kl, _ = compare_predictions(
                *(log_probabilities(architecture, weights, y, self._team) for y in both)
            )
            check = CacheCheck(tokens, kl, harmless=kl <= _MOST_CACHE_KL) if np.isfinite(kl) else None
        elif both.size:
            run = partial(self._run, stage, exact if stage.embed else weights)  # a tied embedding waits for the head
            both = np.stack([run(both[0], kv_cache="float16")[0], run(both[1], kv_cache="int8")[0]])
        after = Progress(progress.stages + 1, x, held_out, refitted, both, widened, check)
        return QuantisedStage(weights, alternative, after)

    def _multi_token_head(self, head: ModelSpec) -> tuple[dict[str, Projection], dict[str, Affine]]:
        """Round its own weights to the nearest codes, as for inputs of white noise. An error costs only a guess."""
        network, normal = head.architecture, np.random.default_rng(0).standard_normal
        own = own_weights(network)
        exact = PublishedWeights(head, self._team.threads).read(own, joined=True)
        matrices = [each for each in own if isinstance(each, Linear)]
        noise = {each.key: normal((_PROBE_TOKENS, each.inputs), np.float32) for each in matrices}
        done = self._floats_and_experts(network, None, exact, noise, replace(self._recipe, thorough=False))
        for each in matrices:
            if each.key not in done:
                source, inputs = exact.projections[each.key], InputStatistics(noise[each.key], span=0)
                quantiser = MatrixQuantiser(source, inputs, self._effort, self._team)
                done[each.key] = quantiser.nearest(uniform_layout(each, self._format))
        return done, exact.norms

    def _takes_gptq(self, linear: Linear) -> bool:
        return bool(self._effort.gptq_span) and linear is not self._architecture.tokens  # it can spoil the lookups

    def _shortfall(
        self, block: Stage, weights: Weights, last: Linear, x: np.ndarray, wanted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The inputs of a block's last matrix, and what its output lacks for the errors of all before that matrix."""
        output, inputs = self._run(block, weights, x, observed={last.key})
        return inputs[last.key], np.subtract(wanted, output, out=output)[..., : last.outputs].reshape(-1, last.outputs)

    def _floats_and_experts(
        self,
        network: Architecture,
        stage: Stage | None,
        exact: Weights,
        inputs: Mapping[str, np.ndarray],
        recipe: Recipe,
    ) -> dict[str, Projection]:
        keys = [each.key for each in matrices_used(network, stage) if each in roles(network).floats]
        projections = {key: _to_float16(exact.projections[key]) for key in keys}
        for experts in list_stage(network, stage).mixtures:
            projections |= quantise_experts(experts, exact, inputs, recipe, self._team)
        return projections

    def _quantisers(
        self, stage: Stage, exact: Weights, inputs: Mapping[str, np.ndarray], done: Collection[str]
    ) -> dict[Linear, MatrixQuantiser]:
        waiting = None if stage.head else self._tied  # a tied embedding waits for the head's inputs
        matrices = [each for each in matrices_used(self._architecture, stage) if each.key not in done]
        matrices = [each for each in matrices if each is not waiting]
        widest_first = sorted(matrices, key=lambda each: -each.inputs)  # so that the pool's threads end together
        # Matrices may share their rows.
        rows = {id(x): x for each in widest_first if (x := inputs.get(each.key)) is not None}
        measured = self._pool.map(partial(InputStatistics, span=self._effort.gptq_span), rows.values())
        statistics = dict(zip(rows, measured, strict=True))

        def prepare(linear: Linear) -> MatrixQuantiser:
            source, met = exact.projections[linear.key], statistics.get(id(inputs.get(linear.key)))
            quantiser = MatrixQuantiser(source, met, self._effort, self._team, centre=linear in self._tables)
            if self._takes_gptq(linear) and not self._recipe.thorough:  # large ones wait until the inputs are freed
                quantiser.prepare_gptq()
            return quantiser

        prepared = {each: self._pool.submit(prepare, each) for each in widest_first}
        return {each: prepared[each].result() for each in matrices}

    def _layouts(
        self,
        stage: Stage,
        progress: Progress,
        x: np.ndarray,
        weights: Weights,
        quantisers: Mapping[Linear, MatrixQuantiser],
    ) -> tuple[dict[Linear, Layout], int]:
        """Each matrix's parts, and the weights widened so far. `x` is the stage's output as published."""
        residual = np.s_[0, :_PROBE_TOKENS, : self._architecture.dims.width]

        def probe(projections: dict[str, Projection]) -> np.ndarray:
            output, _ = self._run(stage, _having(weights, projections), progress.calibration[:1, :_PROBE_TOKENS])
            return output[residual]

        if stage.blocks and self._format == INT4:
            return self._widener.layouts(stage.blocks.start, quantisers, probe, x[residual], progress.widened)
        layouts = {
            each: (table_layout if each in self._tables else uniform_layout)(each, self._format) for each in quantisers
        }
        return layouts, progress.widened


def _having(weights: Weights, projections: Mapping[str, Projection]) -> Weights:
    return replace(weights, projections={**weights.projections, **projections})


def _to_float16(table: Projection) -> Projection:
    (source,) = table.parts
    matrix = Matrix.of_floats(source.read(0, source.rows).clip(-65504, 65504).astype(np.float16))
    return Projection((matrix,), table.bias)
