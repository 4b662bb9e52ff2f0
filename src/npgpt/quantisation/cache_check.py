"""Measures what the int8 KV cache does to a quantised model's predictions, which decides whether it is the default."""

import math

import numpy as np

from npgpt.architectures.base import Architecture
from npgpt.backends.native.team import Team
from npgpt.backends.ops import Stage
from npgpt.quantisation.calibration import compare_predictions, log_probabilities, run_stage
from npgpt.weights.projection import CacheCheck, Weights

# The promise is that a long context adds at most 0.003 to the KL from the source. The KL between the two caches is
# two or more times what is added, as each run rounds its activations differently; so the harm has room to grow.
MOST_KL = 0.002

_CACHES = "float16", "int8"


def run_with_both(
    architecture: Architecture, stage: Stage, weights: Weights, rows: np.ndarray, team: Team
) -> np.ndarray:
    """Run a stage with each cache, on inputs [2, sequences, tokens, ...]."""
    pairs = zip(rows, _CACHES, strict=True)
    return np.stack([run_stage(architecture, stage, weights, x, team, kv_cache=cache)[0] for x, cache in pairs])


def judge(architecture: Architecture, head: Weights, rows: np.ndarray, team: Team) -> CacheCheck | None:
    """Compare what the head makes of the last block's two outputs. There is no figure if either has overflowed."""
    tokens, kl, _ = compare_predictions(*(log_probabilities(architecture, head, x, team) for x in rows))
    return CacheCheck(tokens, kl, harmless=kl <= MOST_KL) if math.isfinite(kl) else None
