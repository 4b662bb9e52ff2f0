"""Where a step's time goes, and how fast this machine reads memory."""

import time
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

import numpy as np

from npgpt.backends.native.backend import NativeBackend
from npgpt.backends.native.plan import Call, fixed_count
from npgpt.backends.step import Span
from npgpt.kernels import calls
from npgpt.kernels.registry import READ_MEMORY
from npgpt.system.arrays import aligned_zeros

_PART_WORDS = 16 * 12 * 101  # no power of two: streams that far apart would crowd the same banks and cache sets
_PARTS = 7001  # half a gigabyte, which no processor's cache holds
_STREAMS = 1, 2, 3, 4, 6


def seconds_by_operation(backend: NativeBackend, spans: Sequence[Span], repeats: int) -> dict[str, float]:
    """Runs the plan a call at a time, less what Python adds to each. It overwrites the spans' cache pages."""
    seconds = defaultdict[str, float](float)

    def timed(first: int, last: int) -> float:
        start = time.perf_counter()
        backend.team.run(backend.plan, first, last)
        return time.perf_counter() - start

    backend.prepare(spans)
    overhead = median(timed(0, 0) for _ in range(100))
    runs = [[timed(row, row + 1) for row in range(len(backend.plan.calls))] for _ in range(repeats)]
    for call, times in zip(backend.plan.calls, zip(*runs, strict=True), strict=True):
        seconds[call.label] += max(0, median(times) - overhead)
    return dict(seconds)


def memory_bandwidth(backend: NativeBackend) -> float:
    """Bytes a second that the backend's threads can read: the best of several sweeps, in one to six streams each."""
    memory = aligned_zeros((_PARTS * _PART_WORDS,), np.int32)
    memory.fill(1)
    best = 0.0
    for streams in _STREAMS * 8:
        arguments = calls.ReadMemory(memory, _PART_WORDS // streams, streams, len(memory) // streams)
        start = time.perf_counter()
        backend.team.call(Call(READ_MEMORY.variant(), arguments, fixed_count(1), parts=_PARTS))
        best = max(best, memory.nbytes / (time.perf_counter() - start))
    return best
