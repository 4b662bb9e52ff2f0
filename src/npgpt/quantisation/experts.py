"""Quantises a layer's experts, each for the calibration tokens that are routed to it."""

from collections.abc import Mapping

import numpy as np

from npgpt.backends.native.team import Team
from npgpt.backends.numpy import ops
from npgpt.backends.ops import Experts, Linear
from npgpt.quantisation.matrix import MatrixQuantiser
from npgpt.quantisation.mixed_precision import uniform_layout
from npgpt.quantisation.recipe import Recipe
from npgpt.quantisation.statistics import InputStatistics
from npgpt.weights.format import FORMATS, Format
from npgpt.weights.matrix import Matrix
from npgpt.weights.projection import Projection, Weights

_LEAST_TOKENS = 128  # for an expert's statistics


def calibration_tokens(logits: np.ndarray, chosen: int) -> list[np.ndarray]:
    """For each expert, the tokens that reach it and, if they are few, those that come nearest to doing so."""
    ranks = np.argsort(np.argsort(-logits, axis=1, kind="stable"), axis=1)
    return [np.argsort(rank, kind="stable")[: max(_LEAST_TOKENS, (rank < chosen).sum())] for rank in ranks.T]


def quantise_experts(
    experts: Experts, exact: Weights, met: Mapping[str, np.ndarray], recipe: Recipe, team: Team
) -> dict[str, Projection]:
    """The projections of the gate, up and down matrices. One whose codes are already as short stays as it is."""
    matrices, format = (experts.gate, experts.up, experts.down), FORMATS[recipe.quant]
    span = recipe.effort.gptq_span if recipe.thorough else 0  # a small sample gives an expert too few tokens for GPTQ
    projections = {linear.key: exact.projections[linear.key] for linear in matrices}
    rounded = [linear for linear in matrices if not _stays(projections[linear.key].parts[0], format)]
    projections |= {linear.key: _empty(linear, format) for linear in rounded}
    x, logits = met[experts.up.key], ops.project(met[experts.router.key], exact.projections[experts.router.key])
    for index, tokens in enumerate(calibration_tokens(logits, experts.chosen)):
        for linear in rounded:
            inputs = ops.expert_hidden(x[tokens], experts, index, exact) if linear is experts.down else x[tokens]
            source, layout = exact.projections[linear.key].expert(index, linear.outputs), uniform_layout(linear, format)
            quantiser = MatrixQuantiser(source, InputStatistics(inputs, span), recipe.effort, team)
            own = quantiser.gptq(layout) if span else quantiser.nearest(layout)
            place = projections[linear.key].expert(index, linear.outputs)
            place.parts[0].data[:] = own.parts[0].data
            for vector in "bias", "shift", "scale":
                getattr(place, vector)[:] = getattr(own, vector)
    return projections


def _stays(matrix: Matrix, format: Format) -> bool:
    return matrix.format.is_as_short_as(format) and matrix.gain == 1  # a folder has no place for a gain


def _empty(linear: Linear, format: Format) -> Projection:
    shift, scale = np.zeros((2, linear.experts * linear.inputs), np.float32)
    return Projection(
        (Matrix.empty(format, linear.rows, linear.inputs),), np.zeros(linear.rows, np.float32), shift, scale
    )
