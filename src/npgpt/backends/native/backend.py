"""Runs steps on a recorded plan."""

from collections.abc import Sequence

import numpy as np

from npgpt.backends.cache_layout import RECURRENT, CacheLayout, longest_sequence, pages_for, with_own_pages
from npgpt.backends.mapped import checking_mapped_files
from npgpt.backends.native.batch import Batch
from npgpt.backends.native.plan import Buffer, Plan, allocate
from npgpt.backends.native.recorder import Recorder
from npgpt.backends.native.team import Team
from npgpt.backends.ops import Network, Stage
from npgpt.backends.stages import forward, input_width, list_stage
from npgpt.backends.step import MAX_ROWS, Need, Output, Pause, Span, joint_need
from npgpt.errors import Unavailable
from npgpt.system.reserved import ReservedMemory
from npgpt.system.topology import interleave
from npgpt.weights.projection import Weights

Tap = tuple[int, Buffer]  # a buffer, and the call before which it holds the values of interest


class NativeBackend:
    def __init__(
        self, network: Network, weights: Weights, stage: Stage, layout: CacheLayout, team: Team, progress: bool = False
    ) -> None:
        self.weights, self.precision, self.weight_bytes = weights, weights.precision, weights.nbytes
        self.groups, self.budget = layout.groups, layout.budget
        self.arithmetic = f"{team.kernel_set.name} {layout.format.name} {weights.float_activations}"
        dims, slots = network.dims, longest_sequence(self.groups, self.budget, network.dims.context)
        self._batch = Batch(dims, slots, sum(group.kind != RECURRENT for group in self.groups) if dims.causal else 1)
        self._caches = [_Pages(group.pages, group.page_bytes) for group in self.groups]
        if not dims.causal:
            self._caches = [_Pages(pages_for(self._batch.rows) + MAX_ROWS, layout.step_page_bytes)]

        caches = [cache.memory.bytes for cache in self._caches]
        self._ops = ops = Recorder(weights, self._batch, layout, caches, team.threads, team.kernel_set)
        self._block_inputs: dict[int, Tap] = {}

        def before_block(index: int, x: Buffer) -> Buffer:
            self._block_inputs[index] = len(ops.calls), x
            ops.plan.sealed.add(x)  # steering changes it in place
            return x

        rows = ops.buffer(input_width(network, stage))
        hidden, logits = forward(network, ops, stage, rows, before_block)
        inputs = ops.embedded[0] if stage.embed else rows
        allocate(ops.calls, kept={each for each in (inputs, *ops.host_rows, hidden, logits) if each})
        self._inputs, self._hidden, self._logits = inputs.values, hidden.values, logits and logits.values
        self._logits_start = ops.matrix_inputs[network.output.key][0] if logits else len(ops.calls)
        self._queries = dict(zip(list_stage(network, stage).attended, ops.queries, strict=True))

        self.team, self.prefill_work = team, ops.prefill_work
        team.reserve_scratch(ops.scratch_floats)
        self.plan = Plan(ops.calls, self.team.kernel_set, progress)

    @checking_mapped_files
    def step(self, spans: Sequence[Span], pause: Pause = None) -> Output:
        need, wanted = joint_need(spans), self.prepare(spans)
        end = len(self.plan.calls) if Need.LOGITS in need else self._logits_start
        logits = self._logits[:wanted] if self._logits is not None and Need.LOGITS in need else None
        steering = [span.steer for span in spans if span.steer]
        if need in Need.LOGITS and not steering:
            self.team.run(self.plan, 0, end, pause)
            return Output(self._hidden[:wanted], logits)

        blocks = self._block_inputs if Need.LAYERS in need else {}
        matrices = self._ops.matrix_inputs if Need.MATRIX_INPUTS in need else {}
        queries = self._queries if Need.QKV in need else {}
        steered = {tap: block for block, tap in self._block_inputs.items() if any(block in each for each in steering)}
        copies, reached = dict[Tap, np.ndarray](), 0
        for tap in sorted({*steered, *blocks.values(), *matrices.values(), *queries.values()}, key=lambda tap: tap[0]):
            self.team.run(self.plan, reached, tap[0], pause)
            for span, rows in self._batch.rows_of(spans) if tap in steered else ():
                if span.steer and steered[tap] in span.steer:
                    tap[1].values[rows] += span.steer[steered[tap]]
            copies[tap], reached = tap[1].values[:wanted].copy(), tap[0]
            if pause:
                pause()
        self.team.run(self.plan, reached, end, pause)
        return Output(
            hidden=self._hidden[:wanted],
            logits=logits,
            layers=np.stack([copies[tap] for tap in blocks.values()]) if blocks else None,
            matrix_inputs={key: copies[tap] for key, tap in matrices.items()} if Need.MATRIX_INPUTS in need else None,
            qkv={block: copies[tap] for block, tap in queries.items()} if Need.QKV in need else None,
        )

    def prepare(self, spans: Sequence[Span]) -> int:
        """Make the plan ready to run these spans. Returns the number of wanted tokens."""
        spans = spans if self._batch.dims.causal else with_own_pages(spans)
        wanted, reach = self._batch.fill(spans, self._inputs)
        self._ops.adapter_rows.fill(spans)
        for buffer, read in self._ops.host_rows.items():
            for span, rows in self._batch.rows_of(spans):
                buffer.values[rows] = read(span)
        for cuts in self._ops.attention_cuts.values():
            cuts.choose(reach)
        if ReservedMemory.needs_commit:
            for span in spans:
                tables = [*span.tables[: len(self._batch.page_tables)], span.state[:2] if span.state else ()]
                for cache, pages in zip(self._caches, tables, strict=False):
                    cache.commit(pages)
        self._ops.tables.reach(reach)
        return wanted

    def read_pages(self, pages: Sequence[int | None]) -> list[bytes]:
        pairs = zip(self._caches, pages, strict=True)
        return [b"" if page is None else cache.page(page).tobytes() for cache, page in pairs]

    def write_pages(self, pages: Sequence[int | None], parts: Sequence[bytes | memoryview]) -> None:
        for cache, page, part in zip(self._caches, pages, parts, strict=True):
            if page is not None:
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
            message = f"can't reserve {size / 1e9:.1f} GB for the KV cache ({error}); lower kv_memory"
            raise Unavailable(message) from None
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
