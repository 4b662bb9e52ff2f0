"""Makes one vector of a text's last hidden states, with the same bits in any batch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from npgpt.backends.step import Output
from npgpt.errors import BadCheckpoint

OTHER_POOLINGS = "choose mean, weighted_mean, last or cls, with pooling= or --pooling"


class Head(NamedTuple):
    """The way from a text's last hidden states to its vector."""

    modes: tuple[str, ...]  # of pooling, whose vectors are joined: a Pooling, "max" or "mean_sqrt_len"
    size: int  # of the result
    steps: tuple[Callable[[np.ndarray], np.ndarray], ...] = ()
    typed: bool = False  # whether the model has a token type for the second text of a pair


class Pool:
    """Pools hidden states. A sum goes token by token, so it has the same bits however they are chunked."""

    def __init__(self, head: Head, first: int) -> None:
        self._head, self._first = head, first
        self._state: tuple[int, dict[str, np.ndarray]] = first, {}  # the next token, and each mode's row so far

    def take(self, index: int, output: Output) -> None:
        start, pooled = self._state
        rows, stop = output.hidden[start - index :], index + len(output.hidden)
        if len(rows):
            self._state = stop, {mode: _fold(mode, pooled.get(mode), rows, start) for mode in self._head.modes}

    def vector(self) -> np.ndarray:
        stop, pooled = self._state
        count = stop - self._first
        divisors = {"mean": count, "mean_sqrt_len": count**0.5, "weighted_mean": count * (self._first + 1 + stop) / 2}
        vector = np.concatenate([pooled[mode] / divisors.get(mode, 1) for mode in self._head.modes])
        if not np.isfinite(vector).all():
            raise BadCheckpoint("the model's hidden states hold NaN or infinity: its weights are damaged")
        for step in self._head.steps:
            vector = step(vector)
        return vector


def _fold(mode: str, pooled: np.ndarray | None, rows: np.ndarray, start: int) -> np.ndarray:
    """Add the rows of the tokens from `start` on to what has been pooled. A mean is left as a sum."""
    if mode == "weighted_mean":
        rows = rows * np.arange(start + 1, start + 1 + len(rows), dtype=np.float32)[:, None]
    if pooled is not None:
        rows = np.vstack([pooled, rows])
    if mode in ("cls", "last"):
        return rows[0 if mode == "cls" else -1].copy()
    return rows.max(0) if mode == "max" else rows.sum(0)


def normalised(vector: np.ndarray) -> np.ndarray:
    return vector / max(np.sqrt(np.square(vector).sum()), 1e-12)
