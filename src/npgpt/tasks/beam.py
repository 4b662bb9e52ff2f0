"""Beam search, with the results of transformers' defaults. The engine runs the beams as branches of one request."""

from dataclasses import replace
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from npgpt.engine.engine import Engine
from npgpt.engine.request import MAX_BRANCHES, FinishReason, Generation, Request, TokenLogprob
from npgpt.engine.sampling import token_logprob
from npgpt.system.checks import check_float, check_int


class _Beam(NamedTuple):
    score: float  # the sum of its log probabilities; once it has ended, with the length penalty
    steps: tuple[TokenLogprob, ...]


def beam_search(engine: Engine, request: Request, beams: int, length_penalty: float) -> list[Generation]:
    """The best `beams` ways to go on from a request's prompt, best first."""
    vocab, ends = engine.limits.dims.vocab, request.stop_ids
    beams = check_int("beams", beams, 1, min(MAX_BRANCHES, vocab))
    length_penalty = check_float("length_penalty", length_penalty, -10, 10)
    scratch = np.empty(vocab, np.float32)
    history = [([_Beam(0, ())], list[_Beam]())]  # before each step: the beams that are running, and the best that ended

    def advance(depth: int, logits: np.ndarray) -> list[tuple[int, int]]:
        parents, ended = history[depth]
        candidates = [
            (parents[row].score + logprob, row, token, logprob)
            for row in range(len(parents))
            for token, logprob in token_logprob(logits[row], 0, beams + len(ends), scratch).top
        ]
        candidates.sort(key=itemgetter(0), reverse=True)
        penalty, running, branches = (depth + 1) ** length_penalty, [], list[tuple[int, int]]()
        for rank, (score, row, token, logprob) in enumerate(candidates):
            steps = (*parents[row].steps, TokenLogprob(token, logprob, []))
            if token not in ends and depth + 1 < request.max_tokens:
                running.append(_Beam(score, steps))
                branches.append((row, token))
            elif rank < beams:
                ended = sorted([*ended, _Beam(score / penalty, steps)], key=attrgetter("score"), reverse=True)[:beams]
            if len(running) == beams:
                break
        history[depth + 1 :] = [(running, ended)]
        may_improve = running and (len(ended) < beams or running[0].score / penalty > ended[-1].score)
        return branches if may_improve else []

    (outcome,) = engine.run([replace(request, branch=advance)])
    return [_generation(outcome, request, beam) for beam in history[-1][1] or [_Beam(0, ())] * beams]


def _generation(outcome: Generation, request: Request, beam: _Beam) -> Generation:
    tokens, text = [step.token for step in beam.steps], ""
    stopped = bool(tokens) and tokens[-1] in request.stop_ids
    if request.tokenizer:
        decoder = request.tokenizer.stream(continues=request.continues)
        text = "".join(map(decoder.push, tokens[:-1] if stopped else tokens)) + decoder.flush()
    reason: FinishReason = "stop" if stopped else "length"
    return replace(outcome, text=text, tokens=tokens, finish_reason=reason, logprobs=list(beam.steps))
