"""Runs steps eagerly in NumPy."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from io import BytesIO
from typing import Any

import numpy as np

from npgpt.backends.cache_layout import PAGE, CacheLayout, first_visible_page, key_frames, pages_for, with_own_pages
from npgpt.backends.mapped import checking_mapped_files
from npgpt.backends.numpy import ops
from npgpt.backends.ops import (
    AttentionSpec,
    Convolution,
    DeltaRule,
    Experts,
    Linear,
    ModelDims,
    Network,
    Nonlinearity,
    Norm,
    SideStream,
    SoftCap,
    Stage,
    Vector,
)
from npgpt.backends.stages import forward
from npgpt.backends.step import Need, Output, Pause, Span, joint_need
from npgpt.weights.projection import Weights

Pages = dict[tuple[int, int], dict[str, np.ndarray]]  # by group and page. An entry is [slot, head, key then value]

Advance = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]  # a state and a row -> a state and a row


class NumpyBackend:
    def __init__(self, network: Network, weights: Weights, stage: Stage, layout: CacheLayout) -> None:
        self.weights, self.precision, self.weight_bytes = weights, weights.precision, weights.nbytes
        self.groups, self.budget = layout.groups, layout.budget
        self.arithmetic = f"numpy {layout.format.name} {weights.float_activations}"
        self._network, self._stage, self._layout = network, stage, layout
        self._cache: Pages = {}

    @checking_mapped_files
    def step(self, spans: Sequence[Span], pause: Pause = None) -> Output:
        network, need, stage = self._network, joint_need(spans), self._stage
        if not network.dims.causal:
            spans = with_own_pages(spans)
        step = _StepOps(self.weights, self._layout, self._cache if self.groups else {}, spans, network.dims)
        wanted = np.concatenate([np.arange(len(span.inputs))[::-1] < span.wanted for span in spans])
        block_inputs = []

        def before_block(index: int, x: np.ndarray) -> np.ndarray:
            if pause:
                pause()
            step.block = index
            if any(span.steer for span in spans):
                x = np.concatenate([rows + (span.steer or {}).get(index, 0) for span, rows in step.by_span(x)])
            block_inputs.append(x[wanted])
            return x

        rows = None if stage.embed else np.concatenate([span.inputs for span in spans])
        x, _ = forward(network, step, stage._replace(head=False), rows, before_block)
        step.matrix_inputs = {key: rows[wanted] for key, rows in step.matrix_inputs.items()}  # as the head's will be
        hidden: Any = x[wanted]
        logits = None
        if stage.head and wanted.any():
            step.adapters = step.adapters[wanted]
            step.skipped = None if Need.LOGITS in need else network.output
            hidden, logits = network.head(step, hidden)
        return Output(
            hidden=hidden,
            logits=np.asarray(logits) if logits is not None and Need.LOGITS in need else None,
            layers=np.stack(block_inputs) if Need.LAYERS in need else None,
            matrix_inputs=step.matrix_inputs if Need.MATRIX_INPUTS in need else None,
            qkv={block: rows[wanted] for block, rows in step.queries.items()} if Need.QKV in need else None,
        )

    def read_pages(self, pages: Sequence[int | None]) -> list[bytes]:
        files = [BytesIO() for _ in pages]
        for (group, page), file in zip(enumerate(pages), files, strict=True):
            if page is not None:
                np.savez(file, allow_pickle=False, **self._cache.get((group, page), {}))
        return [file.getvalue() for file in files]

    def write_pages(self, pages: Sequence[int | None], parts: Sequence[bytes | memoryview]) -> None:
        for (group, page), part in zip(enumerate(pages), parts, strict=True):
            if page is not None:
                self._cache[group, page] = dict(np.load(BytesIO(part)))

    def release(self, group: int, pages: Sequence[int]) -> None:
        for page in pages:
            self._cache.pop((group, page), None)

    def close(self) -> None:
        self._cache.clear()


class _StepOps:
    """The operations of one step, over all its spans' rows."""

    def __init__(
        self, weights: Weights, layout: CacheLayout, cache: Pages, spans: Sequence[Span], dims: ModelDims
    ) -> None:
        self._dims, self.block = dims, 0
        self.streams: dict[SideStream, Any] = {}
        self.queries: dict[int, np.ndarray] = {}  # by block
        self._weights, self._layout, self._cache, self._spans = weights, layout, cache, spans
        self.adapters = np.repeat([span.adapter for span in spans], [len(span.inputs) for span in spans])  # by row
        self._key_frames: dict[int, np.ndarray | None] = {}  # of each entry that has been stored
        self._observing = Need.MATRIX_INPUTS in joint_need(spans)
        self.matrix_inputs: dict[str, np.ndarray] = {}
        self._last_output: np.ndarray | None = None  # of a matmul
        self._last_bias: np.ndarray | None = None
        self.skipped: Linear | None = None  # a matrix whose output nobody needs

    def by_span(self, rows: np.ndarray) -> Iterator[tuple[Span, np.ndarray]]:
        ends = np.cumsum([len(span.inputs) for span in self._spans])
        return zip(self._spans, np.split(rows, ends[:-1]), strict=True)

    def embed(
        self, tokens: Linear | None, positions: Linear | None = None, types: Linear | None = None, *, gain: float = 1
    ) -> np.ndarray:
        tables, rows = self._weights.projections, list[np.ndarray]()
        for span in self._spans:
            if isinstance(span.inputs, np.ndarray):
                rows.extend(span.inputs)
                continue
            for token, *places in zip(span.inputs, *span.positions_and_types(self._dims.padding), strict=True):
                row: Any = tables[tokens.key].read(token, token + 1)[0] * np.float32(gain) if tokens else 0
                for table, at in zip((positions, types), places, strict=True):
                    row = row + tables[table.key].read(at, at + 1)[0] if table else row
                rows.append(row)
        return np.stack(rows)

    def given(self, width: int) -> np.ndarray:
        return np.concatenate([np.asarray(span.given) for span in self._spans])

    def norm(self, x: Any, norm: Norm, *, add: Any = None) -> np.ndarray:
        return _plus(ops.normalise(x.reshape(-1, norm.width), norm, self._weights.norms).reshape(x.shape), add)

    def scale(self, x: Any, factor: float | Vector, *, add: Any = None) -> np.ndarray:
        return _plus(x * (self._weights.norms[factor.key].weight if isinstance(factor, Vector) else factor), add)

    def gate(self, x: Any, gates: Any, *, add: Any = None) -> np.ndarray:
        return _plus(x * ops.sigmoid(gates).repeat(x.shape[1] // gates.shape[1], axis=1), add)

    def columns(self, x: Any, start: int, stop: int) -> np.ndarray:
        return x[:, start:stop]

    def join(self, *parts: Any) -> np.ndarray:
        return np.concatenate(parts, axis=1)

    def linear(
        self, x: Any, weight: Linear, *, activation: Nonlinearity = None, times: Any = None, add: Any = None
    ) -> np.ndarray:
        if self._observing:
            self.matrix_inputs[weight.key] = x
        if weight is self.skipped:
            return np.empty((0, weight.outputs), np.float32)
        projection = self._weights.projections[weight.key]
        y = ops.project(x, projection, self._weights.float_activations)
        for number, adapter in projection.adapters.items():
            if (rows := self.adapters == number).any():
                y[rows] = ops.adapt(x[rows], y[rows], adapter)
        if isinstance(activation, SoftCap):
            y = np.tanh(y / activation.limit) * activation.limit
        elif activation:
            y = ops.ACTIVATIONS[activation](y)
        if times is not None:
            y = y * times
        y = _plus(y, add)
        self._last_output, self._last_bias = y, projection.bias
        return y

    def experts(self, x: Any, experts: Experts, *, by: Any = None, add: Any = None) -> np.ndarray:
        logits = self.linear(x if by is None else by, experts.router)
        return _plus(ops.mix_experts(x, logits, experts, self._weights), add)

    def causal_conv(self, x: Any, convolution: Convolution) -> np.ndarray:
        affine = self._weights.norms[convolution.weight.key]
        empty = np.zeros((convolution.taps - 1, x.shape[1]), x.dtype)
        return self._recur(x, convolution.weight.key, empty, partial(ops.convolve, convolution, affine))

    def gated_delta(self, qkv: Any, gates: Any, rule: DeltaRule) -> np.ndarray:
        empty = np.zeros((rule.value_heads, rule.key_size, rule.value_size), np.float32)
        advance = partial(ops.apply_delta_rule, rule, self._weights.norms)
        return self._recur(self.join(qkv, gates), rule.log_decay.key, empty, advance)

    def _recur(self, x: np.ndarray, name: str, empty: np.ndarray, advance: Advance) -> np.ndarray:
        """Run a recurrence from each span's state, a token at a time."""
        group, outputs = len(self._layout.groups) - 1, []
        for span, rows in self.by_span(x):
            assert span.state
            source, target, replayed, provisional = span.state
            state = self._cache[group, source][name] if span.slot else empty
            if replayed:
                rows = np.concatenate([self._cache[group, source][f"{name} inputs"][:replayed], rows])
            page, settled = self._cache.setdefault((group, target), {}), len(rows) - provisional
            page[name], page[f"{name} inputs"] = state, rows[settled:].copy()
            for index, row in enumerate(rows):
                state, output = advance(state, row)
                if index < settled:
                    page[name] = state
                if index >= replayed:
                    outputs.append(output)
        return np.stack(outputs)

    def store_kv(self, qkv: Any, attention: AttentionSpec, entry: int) -> None:
        self.streams[SideStream.of_entry(entry, attention)] = qkv
        format, bias = self._layout.format, self._last_bias if qkv is self._last_output else None
        frames = self._key_frames[entry] = key_frames(attention, bias) if format.coded else None
        for span, heads in self._heads(qkv, attention):
            k, v = np.split(heads[:, attention.heads :], 2, axis=1)
            k = ops.prepare_heads(k, attention, self._weights.norms, span, are_keys=True)
            stored = np.concatenate(ops.round_for_cache(k, v, format, frames), axis=2)
            for slot, token in enumerate(stored, span.slot):
                page = self._page(span, entry, slot // PAGE)
                if str(entry) not in page:
                    page[str(entry)] = np.zeros((PAGE, *token.shape), token.dtype)
                page[str(entry)][slot % PAGE] = token

    def attend(self, queries: Any, attention: AttentionSpec, entry: int) -> np.ndarray:
        attended, frames, size = [], self._key_frames[entry], attention.head_size
        self.queries[self.block] = queries
        for span, heads in self._heads(queries, attention):
            q = ops.prepare_heads(heads[:, : attention.heads], attention, self._weights.norms, span, are_keys=False)
            end = span.slot + len(q)
            first = first_visible_page(span.slot, attention.window or end)
            seen = [self._page(span, entry, place)[str(entry)] for place in range(first, pages_for(end))]
            cached = np.concatenate([np.zeros_like(seen[0])] * first + seen, dtype=np.float32)[:end]
            k, v = np.split(cached, [-size], axis=-1)
            probs = ops.attention_weights(q, k, attention, self._weights.norms, self._dims.causal, frames)
            attended.append(ops.mix_values(probs, v, rounded=frames is not None))
        return np.concatenate(attended)

    def _heads(self, rows: np.ndarray, attention: AttentionSpec) -> Iterator[tuple[Span, np.ndarray]]:
        """Each span, with its rows as [tokens, heads, size]."""
        return self.by_span(rows.reshape(len(rows), -1, attention.head_size))

    def _page(self, span: Span, entry: int, place: int) -> dict[str, np.ndarray]:
        group = self._layout.entries[entry].group
        return self._cache.setdefault((group, span.tables[group][place]), {})


def _plus(y: np.ndarray, add: np.ndarray | None) -> np.ndarray:
    return y if add is None else y + add
