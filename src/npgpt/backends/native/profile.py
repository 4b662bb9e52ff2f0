"""Where a step's time goes, and how fast this machine reads memory and multiplies."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from statistics import median

import numpy as np

from npgpt.backends.native.backend import NativeBackend
from npgpt.backends.native.plan import Call, Plan, fixed_count
from npgpt.backends.native.team import Team
from npgpt.backends.step import Span
from npgpt.kernels import calls
from npgpt.kernels.registry import MULTIPLY_REGISTERS, READ_MEMORY
from npgpt.system.arrays import aligned_zeros
from npgpt.weights.format import FLOAT32, INT4, INT8

_PART_WORDS = 16 * 12 * 101  # no power of two: streams that far apart would crowd the same banks and cache sets
_PARTS = 7001  # half a gigabyte, which no processor's cache holds
_WAYS_TO_READ = (1, 1024), (1, 3072), (2, 1024), (3, 512), (4, 256), (4, 512), (6, 256)  # streams, and words ahead
_SWEEPS = 7


def _timed(team: Team, plan: Plan, first: int, last: int) -> float:
    start = time.perf_counter()
    team.run(plan, first, last)
    return time.perf_counter() - start


def seconds_by_operation(backend: NativeBackend, spans: Sequence[Span], repeats: int) -> dict[str, float]:
    """Runs the plan a call at a time, less what Python adds to each. It overwrites the spans' cache pages."""
    seconds, timed = defaultdict[str, float](float), partial(_timed, backend.team, backend.plan)
    backend.prepare(spans)
    overhead = median(timed(0, 0) for _ in range(100))
    runs = [[timed(row, row + 1) for row in range(len(backend.plan.calls))] for _ in range(repeats)]
    for call, times in zip(backend.plan.calls, zip(*runs, strict=True), strict=True):
        seconds[call.label] += max(0, median(times) - overhead)
    return dict(seconds)


class MachineLimits:
    """Measures what the backend's threads can do at best. Take turns with what is compared: a shared machine drifts."""

    def __init__(self, backend: NativeBackend) -> None:
        self._team, self._format = backend.team, FLOAT32
        if backend.precision.startswith("int") and not backend.weights.float_activations:
            self._format = INT8 if backend.precision == "int8" else INT4
        self._memory = aligned_zeros((_PARTS * _PART_WORDS,), np.int32)
        self._memory.fill(1)
        self._way = max(_WAYS_TO_READ, key=lambda way: median(self._read(*way) for _ in range(3)))

    def bandwidth(self) -> float:
        """Bytes a second, reading memory in the way that suits this CPU best."""
        return median(self._read(*self._way) for _ in range(_SWEEPS))

    def peak(self) -> float:
        """Multiply-adds a second, in a loop that only multiplies registers as the model's matmuls do."""
        done, parts = np.zeros(1, np.int64), 64 * self._team.threads
        arguments = calls.MultiplyRegisters(done, rounds=20_000)
        call = Call(MULTIPLY_REGISTERS.variant(self._format), arguments, fixed_count(1), parts=parts)
        seconds = median(self._seconds(call) for _ in range(_SWEEPS))
        return int(done[0]) * parts / seconds

    def _read(self, streams: int, ahead: int) -> float:
        arguments = calls.ReadMemory(self._memory, _PART_WORDS // streams, streams, len(self._memory) // streams, ahead)
        return self._memory.nbytes / self._seconds(Call(READ_MEMORY.variant(), arguments, fixed_count(1), parts=_PARTS))

    def _seconds(self, call: Call) -> float:
        return _timed(self._team, Plan([call], self._team.kernel_set), 0, 1)
