"""Times a model end to end. Prompts are random ids, new each time, so that no cached prefix helps."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median
from typing import Any

import numpy as np

from npgpt.backends.cache_layout import PAGE, RECURRENT, longest_sequence
from npgpt.backends.native.backend import NativeBackend
from npgpt.backends.native.profile import MachineLimits, seconds_by_operation
from npgpt.backends.step import MAX_ROWS, Span, State
from npgpt.engine.streams import Stream
from npgpt.errors import InvalidRequest
from npgpt.model import Model
from npgpt.system.host import peak_memory
from npgpt.system.progress import progress_bar

Workloads = dict[str, Callable[[], float]]  # each gives its tokens a second

_SHORT_PROMPT = 16


def measure(
    model: Model, prompt_tokens: int, max_tokens: int, sequences: int, repeats: int, profile: bool, progress: bool
) -> dict[str, Any]:
    """Time prefill and decode, at these sizes or at the largest that the model's context holds."""
    backend, context = model.runtime.engine.backend, model.info.context_length
    short = min(_SHORT_PROMPT, context // 2)
    prompt, tokens = min(prompt_tokens, context - 1), min(max_tokens, context - short - 1)
    if not tokens:
        raise InvalidRequest(f"a context of {context} tokens is too short to time")
    slots = short + 1 + tokens  # sequences that waited for the cache would give another workload's figure
    if (room := longest_sequence(backend.groups, backend.budget // sequences, slots)) < slots:
        raise InvalidRequest(
            f"timing needs room for {sequences} x {slots} tokens, and the KV cache holds {sequences} x {room}: "
            "raise --kv-memory, or lower --sequences or --max-tokens"
        )
    workloads: Workloads = {
        "prefill": lambda: prefill_rate(model, prompt),
        "decode": lambda: decode_rate(started(model, sequences, short, tokens), tokens),
        "sampled_decode": lambda: decode_rate(started(model, sequences, short, tokens, greedy=False), tokens),
    }
    prefill_rate(model, short)  # brings mapped weights into memory
    rates: dict[str, list[float]] = {name: [] for name in workloads}
    with progress_bar(progress, "Timing", repeats * len(workloads), "run") as advance:
        for name in list(workloads) * repeats:
            rates[name].append(workloads[name]())
            advance(1)
    report: dict[str, Any] = {"prompt_tokens": prompt, "decoded_tokens": tokens, "sequences": sequences}
    report |= {f"{name}_tokens_per_s": median(each) for name, each in rates.items()}
    report |= {"weights_mb": backend.weight_bytes / 1e6, "peak_memory_mb": peak_memory() / 1e6}
    if profile and isinstance(backend, NativeBackend):
        report |= _shares(backend, workloads, sequences, repeats)
        report["ms_by_operation"] = _time_operations(backend, prompt, short + tokens // 2, sequences)
    return report


def _prompt(model: Model, tokens: int) -> list[int]:
    return np.random.default_rng().integers(0, min(model.info.vocab, 20_000), tokens).tolist()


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


def _shares(backend: NativeBackend, workloads: Workloads, sequences: int, repeats: int) -> dict[str, float]:
    """Compare decode with the memory's bandwidth, and prefill with the CPU's peak, measured just before and after."""
    limits, calls = MachineLimits(backend), backend.plan.calls

    def compare(limit: Callable[[], float], workload: str, each_token: float) -> tuple[float, float, float]:
        bounds, rates = [limit()], []
        for _ in range(max(repeats, 5)):
            rates.append(workloads[workload]() * each_token)
            bounds.append(limit())
        shares = [2 * rate / (before + after) for rate, (before, after) in zip(rates, pairwise(bounds), strict=True)]
        return median(bounds) / 1e9, median(rates) / 1e9, median(shares)

    decode = compare(limits.bandwidth, "decode", sum(call.weight_bytes for call in calls) / sequences)
    prefill = compare(limits.peak, "prefill", backend.prefill_work)
    names = "memory_bandwidth_gb_per_s", "decode_gb_per_s", "decode_share_of_bandwidth"
    prefill_names = "peak_gmacs_per_s", "prefill_gmacs_per_s", "prefill_share_of_peak"
    return dict(zip((*names, *prefill_names), (*decode, *prefill), strict=True))


def _time_operations(backend: NativeBackend, prompt: int, slot: int, sequences: int) -> dict[str, dict[str, float]]:
    """Time each operation of a step, in milliseconds. This spoils the KV cache, so it comes last."""
    rows = min(prompt, MAX_ROWS)

    def span(sequence: int, start: int, tokens: int) -> Span:
        count = (start + tokens) // PAGE + 1
        pages = range(sequence * count, (sequence + 1) * count)
        tables = [[page % group.pages for page in pages] for group in backend.groups if group.kind != RECURRENT]
        state = State(2 * sequence, 2 * sequence + 1) if len(tables) < len(backend.groups) else None
        return Span([1] * tokens, start, start, tables, 1, state=state)

    decode, prefill = [span(n, slot, 1) for n in range(sequences)], [span(0, prompt - rows, rows)]
    return {
        name: {label: 1e3 * seconds for label, seconds in seconds_by_operation(backend, *step).items()}
        for name, step in {"decode": (decode, 15), "prefill": (prefill, 3)}.items()
    }
