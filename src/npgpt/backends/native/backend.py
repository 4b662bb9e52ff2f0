"""Runs steps on a recorded plan."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npgpt.backends.cache_layout import CacheLayout, longest_sequence
from npgpt.backends.mapped import checking_mapped_files
from npgpt.backends.native.batch import Batch
from npgpt.backends.native.plan import Buffer, Plan, activations, allocate
from npgpt.backends.native.recorder import Recorder, rope_lanes
from npgpt.backends.native.team import Team
from npgpt.backends.ops import Network, Stage
from npgpt.backends.step import Need, Output, Pause, Span, joint_need
from npgpt.errors import Unavailable
from npgpt.system.reserved import ReservedMemory
from npgpt.system.topology import interleave
from npgpt.weights.projection import Weights

_SLOTS_AT_ONCE = 256  # by which the position tables grow

Tap = tuple[int, Buffer]  # a buffer, and the call before which it holds the values of interest


class NativeBackend:
    def __init__(
        self,
        network: Network,
        weights: Weights,
        stage: Stage,
        layout: CacheLayout,
        team: Team,
        progress: bool = False,
    ) -> None:
        self.weights, self.precision, self.weight_bytes = weights, weights.precision, weights.nbytes
        self.groups, self.budget = layout.groups, layout.budget
        self.arithmetic = f"{team.kernel_set.name} {layout.format.name} {weights.float_activations}"
        self._caches = [_Pages(group.pages, group.page_bytes) for group in self.groups]
        self._batch = Batch(longest_sequence(self.groups, self.budget, network.dims.context), len(self.groups))
        self._slots_ready = 0  # of the position tables

        caches = [cache.memory.bytes for cache in self._caches]
        self._ops = ops = Recorder(weights, self._batch, layout, caches, team.threads, team.kernel_set)
        x: Any = network.embed(ops) if stage.embed else activations(network.dims.width)
        inputs = ops.embedded[0] if stage.embed else x
        self._block_inputs: list[Tap] = []
        for index in stage.blocks:
            self._block_inputs.append((len(ops.calls), x))
            x = network.block(ops, x, index)
        outputs: tuple[Any, Any] = network.head(ops, x) if stage.head else (x, None)
        hidden, logits = outputs
        allocate(ops.calls, kept={each for each in (inputs, hidden, logits) if isinstance(each, Buffer)})
        self._inputs, self._hidden = inputs.values, hidden.values
        self._logits = logits.values if isinstance(logits, Buffer) else None
        self._logits_start = ops.matrix_inputs[network.output.key][0] if stage.head else len(ops.calls)

        self.team, self.prefill_work = team, ops.prefill_work
        team.reserve_scratch(ops.scratch_floats)
        self.plan = Plan(ops.calls, self.team.kernel_set, progress)

    @checking_mapped_files
    def step(self, spans: Sequence[Span], pause: Pause = None) -> Output:
        need = joint_need(spans)
        wanted = self.prepare(spans)
        logits = None if self._logits is None else self._logits[:wanted]
        blocks = self._block_inputs if Need.LAYERS in need else []
        matrices = self._ops.matrix_inputs if Need.MATRIX_INPUTS in need else {}
        copies, reached = dict[Tap, np.ndarray](), 0
        for tap in sorted([*blocks, *matrices.values()], key=lambda tap: tap[0]):
            self.team.run(self.plan, reached, tap[0], pause)
            copies[tap], reached = tap[1].values[:wanted].copy(), tap[0]
            if pause:
                pause()
        self.team.run(self.plan, reached, len(self.plan.calls) if Need.LOGITS in need else self._logits_start, pause)
        return Output(
            hidden=self._hidden[:wanted],
            logits=logits if Need.LOGITS in need else None,
            layers=np.stack([copies[tap] for tap in blocks]) if blocks else None,
            matrix_inputs={key: copies[tap] for key, tap in matrices.items()} if Need.MATRIX_INPUTS in need else None,
        )

    def prepare(self, spans: Sequence[Span]) -> int:
        """Make the plan ready to run these spans. Returns the number of wanted tokens."""
        wanted, reach = self._batch.fill(spans, self._inputs)
        for cuts in self._ops.attention_cuts.values():
            cuts.choose(reach)
        if ReservedMemory.needs_commit:
            for span in spans:
                for cache, pages in zip(self._caches, span.tables, strict=False):
                    cache.commit(pages)
        while self._slots_ready < reach:
            slots = np.arange(self._slots_ready, min(self._slots_ready + _SLOTS_AT_ONCE, self._batch.slots))
            for rotary, table in self._ops.rope.items():
                table[slots] = rope_lanes(rotary, slots)
                if rotary.long_divisors:
                    table[self._batch.slots + slots] = rope_lanes(rotary, slots, long=True)
            for attention, table in self._ops.alibi.items():
                table[:, slots] = attention.alibi_bias(slots)
            self._slots_ready += _SLOTS_AT_ONCE
        return wanted

    def read_pages(self, pages: Sequence[int]) -> list[bytes]:
        return [cache.page(page).tobytes() for cache, page in zip(self._caches, pages, strict=True)]

    def write_pages(self, pages: Sequence[int], parts: Sequence[bytes | memoryview]) -> None:
        for cache, page, part in zip(self._caches, pages, parts, strict=True):
            cache.page(page)[:] = np.frombuffer(part, np.uint8)

    def release(self, group: int, pages: Sequence[int]) -> None:
        self._caches[group].release(pages)

    def close(self) -> None:
        """End the threads. The memory goes with the last reference to this backend."""
        self.team.close()


class _Pages:
    """The KV cache's memory for one group."""

    def __init__(self, count: int, page_bytes: int) -> None:
        size, self._page_bytes = count * page_bytes, page_bytes
        self._committed: set[int] = set()
        try:
            self.memory = ReservedMemory(size)
        except (OSError, OverflowError) as error:
            raise Unavailable(
                f"can't reserve {size / 1e9:.1f} GB for the KV cache ({error}); lower kv_memory"
            ) from None
        interleave(self.memory.bytes)

    def page(self, number: int) -> np.ndarray:
        if self.memory.needs_commit:
            self.commit([number])
        return self.memory.bytes[number * self._page_bytes : (number + 1) * self._page_bytes]

    def commit(self, pages: Sequence[int]) -> None:
        for page in set(pages) - self._committed:
            self.memory.commit(page * self._page_bytes, (page + 1) * self._page_bytes)
            self._committed.add(page)

    def release(self, pages: Sequence[int]) -> None:
        self._committed.difference_update(pages)
        for page in pages:
            self.memory.release(page * self._page_bytes, (page + 1) * self._page_bytes)
