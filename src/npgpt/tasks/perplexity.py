"""How well a model predicts a text, alone or beside a reference, a window at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npgpt.engine.engine import Engine
from npgpt.engine.sampling import argmax
from npgpt.engine.scheduler import MAX_OUTPUTS
from npgpt.errors import InvalidRequest
from npgpt.system.checks import check_int
from npgpt.tasks import scoring

Advance = Callable[[int], object]  # told of each number of tokens done


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    tokens: int  # that were scored


class Windows(NamedTuple):
    """Windows of `context` tokens that start `stride` apart. Each scores the tokens that no earlier one holds."""

    context: int
    stride: int
    start: Sequence[int]  # the tokenizer's start token. If a text begins with it, so does each window

    @classmethod
    def checked(cls, limit: int, context: int | None, stride: int | None, start: Sequence[int]) -> "Windows":
        """By default they are as long as `limit`, and lie back to back."""
        context = limit if context is None else check_int("context", context, 2, limit)
        return cls(context, context if stride is None else check_int("stride", stride, 1, context), start)

    def over(self, ids: Sequence[int]) -> Iterator[tuple[Sequence[int], int]]:
        """Yield each window, and how many of its tokens the one before it held too."""
        if len(ids) < 2:
            raise InvalidRequest(f"perplexity needs a text of at least 2 tokens, and this one has {len(ids)}")
        start = list(self.start) if list(ids[: len(self.start)]) == list(self.start) else []
        size = check_int("context", self.context, len(start) + 1) - len(start)
        overlap = max(0, size - self.stride)
        for first in range(len(start), max(len(start) + 1, len(ids) - overlap), size - overlap):
            yield [*start, *ids[first : first + size]], len(start) + overlap if first > len(start) else 0


def measure(engine: Engine, ids: Sequence[int], windows: Windows, advance: Advance = lambda _: None) -> Perplexity:
    """Nothing predicts a window's first token, so that is never scored."""
    loss, scored = 0.0, 0
    for window, seen in windows.over(ids):
        scores = scoring.score(engine, window, given=max(1, seen))
        loss -= float(scores.sum(dtype=np.float64))
        scored += len(scores)
        advance(len(window) - seen)
    return Perplexity(_exp(loss / scored), scored)


def compare(
    engine: Engine, reference: Engine, ids: Sequence[int], windows: Windows, advance: Advance
) -> dict[str, float]:
    """Adds KL(reference || model) and top-1 agreement, as means over all positions: a window's last one too."""
    loss = reference_loss = divergence = 0.0
    scored = agreed = 0
    for window, seen in windows.over(ids):
        first = max(0, seen - 1)  # its row predicts the first token to score
        rows = zip(_rows(engine, window, first), _rows(reference, window, first), strict=True)
        for target, (ours, theirs) in enumerate(rows, first + 1):
            (log_q, _), (log_p, p) = _softmax(ours), _softmax(theirs)
            if target > seen:
                agreed += argmax(ours) == argmax(theirs)
                divergence += float((p * (log_p - log_q)).sum())
                advance(1)
            if target < len(window):
                loss -= float(log_q[window[target]])
                reference_loss -= float(log_p[window[target]])
                scored += 1
    return {
        "perplexity": _exp(loss / scored),
        "tokens": scored,
        "reference_perplexity": _exp(reference_loss / scored),
        "perplexity_ratio": _exp((loss - reference_loss) / scored),
        "kl": divergence / len(ids),
        "top1_agreement": agreed / len(ids),
    }


def _rows(engine: Engine, window: Sequence[int], first: int) -> Iterator[np.ndarray]:
    """Logits, a step's worth at a time. The prefix cache holds the earlier tokens, so none is computed twice."""
    for start in range(first, len(window), MAX_OUTPUTS):
        yield from scoring.logits(engine, window[: start + MAX_OUTPUTS], start, reuse=True)


def _softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Log probabilities and probabilities in float64, since a good model's KL is near float32's rounding error."""
    shifted = np.subtract(logits, logits.max(), dtype=np.float64)
    weights = np.exp(shifted)
    total = weights.sum()
    return shifted - math.log(total), weights / total


def _exp(x: float) -> float:
    return math.exp(min(x, 709))  # the largest that a float, or JSON, can hold
