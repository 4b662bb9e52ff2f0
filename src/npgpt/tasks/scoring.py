"""Requests that score given tokens. Each starts from a `base`, which has the caller's keywords."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npgpt.backends.step import Need, Output
from npgpt.engine.engine import Engine
from npgpt.engine.request import PromptReader, Request, Tails
from npgpt.engine.sampling import log_sum_exp

_PLAIN = Request((), 0)

Tokens = tuple[int, ...]


def logits(
    engine: Engine, ids: Sequence[int], first: int = 0, *, reuse: bool = False, base: Request = _PLAIN
) -> np.ndarray:
    """float32 [tokens - first, vocab]"""
    ids = engine.limits.check_ids(ids)
    result = np.empty((len(ids) - first, engine.limits.dims.vocab), np.float32)

    def take(index: int, output: Output) -> None:
        result[index - first :][: len(output.hidden)] = output.logits

    engine.run([replace(base, prompt=ids, reader=PromptReader(take, first), reuse=reuse)])
    return result


def score(engine: Engine, ids: Sequence[int], given: int = 1, base: Request = _PLAIN) -> np.ndarray:
    """float32 log p of each token after the first `given`. Only one step's logits exist at a time."""
    request, result = score_request(engine, ids, given, base)
    engine.run([request])
    return result


def score_request(engine: Engine, ids: Sequence[int], given: int, base: Request = _PLAIN) -> tuple[Request, np.ndarray]:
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
    return replace(base, prompt=ids[:-1], reader=PromptReader(take, given - 1), reuse=given > 1), result


def choose(engine: Engine, context: Sequence[int], options: Sequence[Tokens], base: Request) -> np.ndarray:
    """float32 [options]: the softmax of their summed scores. They have been checked, and none is empty."""
    scores = {option: np.empty(len(option), np.float32) for option in options}
    dims, by_rope = engine.limits.dims, defaultdict[bool, dict[Tokens, np.ndarray]](dict)
    for option, result in scores.items():  # past LongRoPE's short context, the context has other keys too
        by_rope[len(context) + len(option) - 1 > (dims.short_context or dims.context)][option] = result
    engine.run([replace(base, prompt=context, max_tokens=1, tails=_tails(some)) for some in by_rope.values()])
    sums = np.array([scores[option].sum(dtype=np.float64) for option in options])
    weights = np.exp(sums - sums.max())
    return (weights / weights.sum()).astype(np.float32)


def _tails(scores: dict[Tokens, np.ndarray]) -> Tails:
    """Tails that fill in the scores of these options. Those that differ only in their last token share one."""
    by_stem = defaultdict[Tokens, list[Tokens]](list)
    for option in scores:
        if len(option) > 1:
            by_stem[option[:-1]].append(option)
    groups = list(by_stem.values())

    def take(tail: int | None, start: int, logits: np.ndarray) -> None:
        scratch = np.empty_like(logits[0])
        for target, row in enumerate(logits, 0 if tail is None else start + 1):
            total = log_sum_exp(row, scratch)
            for option in scores if tail is None else groups[tail]:
                scores[option][target] = float(row[option[target]]) - total

    return Tails(list(by_stem), take)


def hidden_states(engine: Engine, ids: Sequence[int], base: Request = _PLAIN) -> np.ndarray:
    """float32 [layers + 1, tokens, width]: what goes into each block, then what comes out of the final norm."""
    ids, dims = engine.limits.check_ids(ids), engine.limits.dims
    result = np.empty((dims.layers + 1, len(ids), dims.width), np.float32)

    def take(index: int, output: Output) -> None:
        rows = slice(index, index + len(output.hidden))
        result[:-1, rows], result[-1, rows] = output.layers, output.hidden

    engine.run([replace(base, prompt=ids, reader=PromptReader(take, need=Need.LAYERS), reuse=False)])
    return result
