"""Requests that score given tokens. Each starts from a `base`, which has the caller's keywords."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npgpt.backends.step import Need, Output
from npgpt.engine.engine import Engine
from npgpt.engine.request import MAX_BRANCHES, PromptReader, Request
from npgpt.engine.sampling import log_sum_exp

_PLAIN = Request((), 0)
_LONGEST_BRANCH = 16  # a branch takes a step for each token, so a longer option is read as a prompt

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
    requests, scores = [], dict[Tokens, np.ndarray]()
    by_stem = defaultdict[Tokens, list[Tokens]](list)  # options that differ only at their end need the same branch
    for option in sorted(set(options)):
        if len(option) > _LONGEST_BRANCH and not base.steer:  # steered prompts share no pages
            request, scores[option] = score_request(engine, [*context, *option], len(context), base)
            requests.append(request)
        else:
            by_stem[option[:-1]].append(option)
    groups = list(by_stem.values())
    for start in range(0, len(groups), MAX_BRANCHES):
        some = {each: np.empty(len(each), np.float32) for group in groups[start:][:MAX_BRANCHES] for each in group}
        requests.append(_tree_request(replace(base, prompt=context), some))
        scores |= some
    engine.run(requests)
    sums = np.array([scores[option].sum(dtype=np.float64) for option in options])
    weights = np.exp(sums - sums.max())
    return (weights / weights.sum()).astype(np.float32)


def _tree_request(base: Request, scores: dict[Tokens, np.ndarray]) -> Request:
    """A request that fills in the scores of these ways to go on from its prompt. Each common start is one branch."""

    def rows_at(depth: int) -> dict[Tokens, int]:
        starts = dict.fromkeys(option[:depth] for option in scores if len(option) > depth)
        return {start: row for row, start in enumerate(starts)}

    def branch(depth: int, logits: np.ndarray) -> list[tuple[int, int]]:
        rows, scratch = rows_at(depth), np.empty_like(logits[0])
        totals = [log_sum_exp(row, scratch) for row in logits]
        for option, result in scores.items():
            if len(option) > depth:
                row = rows[option[:depth]]
                result[depth] = float(logits[row, option[depth]]) - totals[row]
        return [(rows[start[:-1]], start[-1]) for start in rows_at(depth + 1)]

    return replace(base, max_tokens=max(map(len, scores)), branch=branch)


def hidden_states(engine: Engine, ids: Sequence[int], base: Request = _PLAIN) -> np.ndarray:
    """float32 [layers + 1, tokens, width]: what goes into each block, then what comes out of the final norm."""
    ids, dims = engine.limits.check_ids(ids), engine.limits.dims
    result = np.empty((dims.layers + 1, len(ids), dims.width), np.float32)

    def take(index: int, output: Output) -> None:
        rows = slice(index, index + len(output.hidden))
        result[:-1, rows], result[-1, rows] = output.layers, output.hidden

    engine.run([replace(base, prompt=ids, reader=PromptReader(take, need=Need.LAYERS), reuse=False)])
    return result
