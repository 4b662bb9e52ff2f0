"""How well a model predicts a text, alone or beside a reference, over windows that lie back to back."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from npgpt.engine import scoring
from npgpt.engine.engine import Engine
from npgpt.engine.sampling import argmax
from npgpt.engine.scheduler import MAX_OUTPUTS
from npgpt.errors import InvalidRequest

Advance = Callable[[int], object]  # told of each number of tokens done


def measure(engine: Engine, ids: Sequence[int], context: int, advance: Advance) -> dict[str, float]:
    """Each window starts afresh, so its first token is not scored."""
    loss, scored = 0.0, 0
    for window in _windows(ids, context):
        loss -= float(scoring.score(engine, window).sum(dtype=np.float64))
        scored += len(window) - 1
        advance(len(window))
    return {"perplexity": _exp(loss / scored), "tokens": scored}


def compare(engine: Engine, reference: Engine, ids: Sequence[int], context: int, advance: Advance) -> dict[str, float]:
    """Adds KL(reference || model) and top-1 agreement, as means over all positions: a window's last one too."""
    loss = reference_loss = divergence = 0.0
    scored = agreed = 0
    for window in _windows(ids, context):
        rows = zip(_rows(engine, window), _rows(reference, window), strict=True)
        for target, (ours, theirs) in enumerate(rows, 1):
            agreed += argmax(ours) == argmax(theirs)
            (log_q, _), (log_p, p) = _softmax(ours), _softmax(theirs)
            divergence += float((p * (log_p - log_q)).sum())
            if target < len(window):
                loss -= float(log_q[window[target]])
                reference_loss -= float(log_p[window[target]])
                scored += 1
            advance(1)
    return {
        "perplexity": _exp(loss / scored),
        "tokens": scored,
        "reference_perplexity": _exp(reference_loss / scored),
        "perplexity_ratio": _exp((loss - reference_loss) / scored),
        "kl": divergence / len(ids),
        "top1_agreement": agreed / len(ids),
    }


def _windows(ids: Sequence[int], context: int) -> Iterator[Sequence[int]]:
    if len(ids) < 2:
        raise InvalidRequest(f"perplexity needs a text of at least 2 tokens, and this one has {len(ids)}")
    return (ids[start : start + context] for start in range(0, len(ids), context))


def _rows(engine: Engine, window: Sequence[int]) -> Iterator[np.ndarray]:
    """Logits, a step's worth at a time. The prefix cache holds the earlier tokens, so none is computed twice."""
    for start in range(0, len(window), MAX_OUTPUTS):
        yield from scoring.logits(engine, window[: start + MAX_OUTPUTS], start, reuse=True)


def _softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Log probabilities and probabilities in float64, since a good model's KL is near float32's rounding error."""
    shifted = np.subtract(logits, logits.max(), dtype=np.float64)
    weights = np.exp(shifted)
    total = weights.sum()
    return shifted - math.log(total), weights / total


def _exp(x: float) -> float:
    return math.exp(min(x, 709))  # the largest that a float, or JSON, can hold
