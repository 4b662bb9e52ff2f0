"""Runs steps on a recorded plan."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from npgpt.backends.native.batch import Batch
from npgpt.backends.native.cache import Cache
from npgpt.backends.native.plan import Plan
from npgpt.backends.native.recorder import Recorder, scratch_floats
from npgpt.backends.native.team import Team
from npgpt.backends.ops import Network
from npgpt.backends.positions import alibi_bias, rope_table
from npgpt.backends.step import PAGE, Output, Span, page_bytes
from npgpt.kernels.sets import chosen_set
from npgpt.weights.projection import Weights

_WORK_IN_CALL = 4 * 10**9  # multiplications, after which Python gets a turn: some hundredths of a second
_SLOTS_AT_ONCE = 256  # by which the position tables grow


class NativeBackend:
    def __init__(
        self, network: Network, weights: Weights, layers: range, pages: int, threads: int, progress: bool = False
    ) -> None:
        dims = network.dims
        self._slots, self._slots_ready = min(dims.context, pages * PAGE), 0
        self._batch, self.plan = Batch(self._slots), Plan()
        self._cache = Cache(pages, page_bytes(dims, len(layers), weights.quantised))
        ops = Recorder(self.plan, weights, self._batch, self._cache.memory, len(layers), self._slots, threads)

        x: Any = network.embed(ops) if layers.start == 0 else ops.buffer(dims.width, "input")
        self._inputs, self._logits = x.values, None
        self._blocks = []  # where each starts in the plan, and its input
        for index in layers:
            self._blocks.append((len(self.plan.calls), x.values))
            ops.start_stage()
            x = network.block(ops, x, index)
        if layers.stop == dims.layers:
            x, logits = network.head(ops, x)
            self._logits = logits.values  # type: ignore[attr-defined]
        self._hidden, self._turns, self._alibi = x.values, ops.turns, ops.alibi

        self.kernel_set = chosen_set()
        self.plan.link(self.kernel_set, progress)
        self.team = Team(self.kernel_set, threads, scratch_floats(dims.head_size, self._slots))
        self._table = self.plan.table.ctypes.data
        self._work = np.cumsum([(call.work, call.work_by_slot) for call in self.plan.calls], axis=0)
        self._all_work, self._all_work_by_slot = self._work[-1].tolist()

    def step(self, spans: Sequence[Span], *, trace: bool = False, pause: Callable[[], None] | None = None) -> Output:
        rows, wanted, reach = self.prepare(spans)
        end, traced = len(self.plan.calls), []
        if not trace and rows * (self._all_work + reach * self._all_work_by_slot) < _WORK_IN_CALL:
            self.team.run(self._table, 0, end)
        else:
            inputs = dict(self._blocks if trace else ())
            spells = self._work @ (rows, rows * reach) // _WORK_IN_CALL
            for first, last in pairwise(sorted({0, end, *inputs, *(np.flatnonzero(np.diff(spells)) + 1).tolist()})):
                if first in inputs:
                    traced.append(inputs[first][:wanted].copy())
                if pause and first:
                    pause()
                self.team.run(self._table, first, last)
        logits = None if self._logits is None else self._logits[:wanted]
        return Output(self._hidden[:wanted], logits, np.stack(traced) if trace else None)

    def prepare(self, spans: Sequence[Span]) -> tuple[int, int, int]:
        """Make the plan ready to run these spans."""
        rows, wanted, reach = self._batch.fill(spans, self._inputs)
        while self._slots_ready < reach:
            slots = np.arange(self._slots_ready, min(self._slots_ready + _SLOTS_AT_ONCE, self._slots))
            for rotary, table in self._turns.items():
                table[slots] = rope_table(rotary, slots)
            for heads, table in self._alibi.items():
                table[:, slots] = alibi_bias(heads, slots)
            self._slots_ready += _SLOTS_AT_ONCE
        return rows, wanted, reach

    def release(self, pages: Sequence[int]) -> None:
        self._cache.release(pages)

    def close(self) -> None:
        """End the threads. The memory goes with the last reference to this backend."""
        self.team.close()
