"""Probabilities from one row of logits. Working row by row keeps the bits the same in any batch."""

import math

import numpy as np

from npgpt.engine.results import TokenLogprob
from npgpt.errors import NpgptError

_LANES = 512


def best(logits: np.ndarray) -> int:
    """The id of the largest logit, which must be finite. NumPy takes a NaN for the largest."""
    token = int(logits.argmax())
    if not math.isfinite(logits[token]):
        raise NpgptError("the model's logits hold NaN or infinity: its weights are damaged; download them again")
    return token


def log_total(logits: np.ndarray, scratch: np.ndarray) -> float:
    """log(sum(exp(logits))): a logit minus this is a log probability."""
    peak = logits[best(logits)]
    with np.errstate(all="ignore"):
        np.exp(np.subtract(logits, peak, out=scratch), out=scratch)
    return float(peak) + math.log(scratch.sum())


def largest(logits: np.ndarray, count: int) -> np.ndarray:
    """The ids, in rising order, of the `count` largest logits and of any that tie with the last of them."""
    if count >= len(logits):
        return np.arange(len(logits))
    peaks = logits
    if 2 * count <= _LANES <= len(logits):
        # `count` columns peak at the bound or above it, so the answer is among the few logits that reach it.
        peaks = logits[: len(logits) // _LANES * _LANES].reshape(-1, _LANES).max(axis=0)
    ids = np.flatnonzero(logits >= np.partition(peaks, -count)[-count])
    values = logits[ids]
    return ids[values >= np.partition(values, -count)[-count]]


def describe(logits: np.ndarray, token: int, top: int, scratch: np.ndarray) -> TokenLogprob:
    """The log probability of `token`, and of the `top` likeliest."""
    total, likeliest = log_total(logits, scratch), []
    if top:
        ids = largest(logits, top)
        ids = ids[np.argsort(-logits[ids], kind="stable")[:top]]
        likeliest = [(each, logit - total) for each, logit in zip(ids.tolist(), logits[ids].tolist(), strict=True)]
    return TokenLogprob(token, float(logits[token]) - total, likeliest)
