"""Requests that read a sequence and generate nothing."""

from collections.abc import Sequence

import numpy as np

from npgpt.backends.step import Need, Output
from npgpt.engine.engine import Engine
from npgpt.engine.request import PromptReader, Request
from npgpt.engine.sampling import log_sum_exp


def logits(engine: Engine, ids: Sequence[int], first: int = 0, *, reuse: bool = False) -> np.ndarray:
    """float32 [tokens - first, vocab]"""
    ids = engine.limits.check_ids(ids)
    result = np.empty((len(ids) - first, engine.limits.dims.vocab), np.float32)

    def take(index: int, output: Output) -> None:
        result[index - first :][: len(output.hidden)] = output.logits

    engine.run([Request(ids, 0, reader=PromptReader(take, first), reuse=reuse)])
    return result


def score(engine: Engine, ids: Sequence[int], given: int = 1) -> np.ndarray:
    """float32 log p of each token after the first `given`. Only one step's logits exist at a time."""
    request, result = score_request(engine, ids, given)
    engine.run([request])
    return result


def score_request(engine: Engine, ids: Sequence[int], given: int) -> tuple[Request, np.ndarray]:
    """A request, and the scores that running it fills in."""
    ids = engine.limits.check_ids(ids)
    result = np.empty(len(ids) - given, np.float32)
    scratch = np.empty(engine.limits.dims.vocab, np.float32)

    def take(index: int, output: Output) -> None:
        assert output.logits is not None
        for target, row in enumerate(output.logits, index + 1):
            result[target - given] = float(row[ids[target]]) - log_sum_exp(row, scratch)

    if not len(result):
        return Request(ids, 0), result
    # A context is worth caching: the next call often has the same one.
    return Request(ids[:-1], 0, reader=PromptReader(take, given - 1), reuse=given > 1), result


def hidden_states(engine: Engine, ids: Sequence[int]) -> np.ndarray:
    """float32 [layers + 1, tokens, width]: what goes into each block, then what comes out of the final norm."""
    ids, dims = engine.limits.check_ids(ids), engine.limits.dims
    result = np.empty((dims.layers + 1, len(ids), dims.width), np.float32)

    def take(index: int, output: Output) -> None:
        rows = slice(index, index + len(output.hidden))
        result[:-1, rows], result[-1, rows] = output.layers, output.hidden

    engine.run([Request(ids, 0, reader=PromptReader(take, need=Need.LAYERS), reuse=False)])
    return result
