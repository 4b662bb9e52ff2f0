"""What generation gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

FinishReason = Literal["length", "stop"]


class TokenLogprob(NamedTuple):
    """Natural logarithms of the model's own probabilities: before any penalty, temperature or constraint."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest (id, logprob) at this place, best first


@dataclass(slots=True)
class Chunk:
    """One new token. Its text is empty while a character is incomplete, or may be the start of a stop string."""

    text: str
    tokens: list[int]  # one id; none if the request leaves no room for any
    finish_reason: FinishReason | None = None  # set in the last chunk
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob | None] | None = None  # in the first chunk
    hidden: np.ndarray | None = field(default=None, repr=False, compare=False)  # what the token was sampled from


@dataclass(frozen=True, slots=True)
class Generation:
    text: str
    tokens: list[int]  # with the end token, or the token that completed a stop string
    finish_reason: FinishReason | None  # None only for a stream that hasn't ended
    prompt_tokens: int
    cached_tokens: int = field(compare=False)  # of the prompt's, those that the cache already held
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob | None] | None = None  # nothing predicts the first token, so it has None


def as_plain_data(out: Generation) -> dict[str, Any]:
    """What the commands write as JSON."""
    result = {name: getattr(out, name) for name in ("text", "tokens", "finish_reason", "prompt_tokens")}
    for name in ("logprobs", "prompt_logprobs"):
        entries: list[TokenLogprob | None] | None = getattr(out, name)
        if entries is not None:
            result[name] = [entry and entry._asdict() for entry in entries]
    return result


class Stats(NamedTuple):
    running: int
    waiting: int
    pages: int
    pages_used: int
    pages_cached: int  # held for reuse by no request
    prompt_tokens: int  # this and the rest are totals since loading
    cached_tokens: int
    generated_tokens: int
    steps: int
