"""Times a model end to end. Prompts are random ids, new each time, so that no cached prefix helps."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from npgpt.backends.cache_layout import longest_sequence
from npgpt.engine.streams import Stream
from npgpt.errors import InvalidRequest
from npgpt.model import Model


def _prompt(model: Model, tokens: int) -> list[int]:
    return np.random.default_rng().integers(0, min(model.info.vocab, 20_000), tokens).tolist()


def check_room(model: Model, sequences: int, tokens: int) -> None:
    """Sequences that waited for the cache, or were cut short by it, would give another workload's figure."""
    backend = model.runtime.engine.backend
    if (room := longest_sequence(backend.groups, backend.budget // sequences, tokens)) < tokens:
        raise InvalidRequest(
            f"timing needs room for {sequences} x {tokens} tokens, and the KV cache holds {sequences} x {room}: "
            "raise --kv-memory, or lower --sequences or --max-tokens"
        )


def prefill_rate(model: Model, tokens: int) -> float:
    prompt, start = _prompt(model, tokens), time.perf_counter()
    model.generate(prompt, max_tokens=1, temperature=0)
    return tokens / (time.perf_counter() - start)


def started(model: Model, sequences: int, prompt: int, tokens: int, greedy: bool = True) -> list[Stream]:
    """Streams that have given their first token, and have `tokens` more to give."""
    options: dict[str, Any] = {"max_tokens": 1 + tokens, "ignore_eos": True} | ({"temperature": 0} if greedy else {})
    streams = [model.stream(_prompt(model, prompt), **options) for _ in range(sequences)]
    for stream in streams:
        next(stream)
    return streams


def decode_rate(streams: Sequence[Stream], tokens: int) -> float:
    """Tokens a second over all streams, for the next `tokens` of each."""
    made, start = -sum(len(stream.result().tokens) for stream in streams), time.perf_counter()
    for _ in range(tokens):
        for stream in streams:
            next(stream)
    seconds = time.perf_counter() - start
    return (made + sum(len(stream.result().tokens) for stream in streams)) / seconds
