"""Runs steps eagerly in NumPy."""

from collections.abc import Iterator, Sequence
from io import BytesIO
from typing import Any

import numpy as np

from npgpt.backends.cache_layout import PAGE, CacheLayout, first_visible_page, key_frames, pages_for
from npgpt.backends.mapped import checking_mapped_files
from npgpt.backends.numpy import ops
from npgpt.backends.ops import Activation, AttentionSpec, Experts, Linear, Network, Norm, SoftCap, Stage
from npgpt.backends.step import Need, Output, Pause, Span, joint_need
from npgpt.weights.projection import Weights

Pages = dict[tuple[int, int], dict[int, np.ndarray]]  # (group, page) -> entry -> [slot, head, key then value]


class NumpyBackend:
    def __init__(self, network: Network, weights: Weights, stage: Stage, layout: CacheLayout) -> None:
        self.weights, self.precision, self.weight_bytes = weights, weights.precision, weights.nbytes
        self.groups, self.budget = layout.groups, layout.budget
        self.arithmetic = f"numpy {layout.format.name} {weights.float_activations}"
        self._network, self._stage, self._layout = network, stage, layout
        self._cache: Pages = {}

    @checking_mapped_files
    def step(self, spans: Sequence[Span], pause: Pause = None) -> Output:
        network, need = self._network, joint_need(spans)
        step = _StepOps(self.weights, self._layout, self._cache, spans)
        wanted = np.concatenate([np.arange(len(span.inputs))[::-1] < span.wanted for span in spans])
        x: Any = network.embed(step) if self._stage.embed else np.concatenate([span.inputs for span in spans])
        block_inputs = []
        for index in self._stage.blocks:
            if pause:
                pause()
            block_inputs.append(x[wanted])
            x = network.block(step, x, index)
        matrix_inputs = {key: rows[wanted] for key, rows in step.take_matrix_inputs().items()}
        hidden, logits = x[wanted], None
        if self._stage.head and wanted.any():
            step.skipped = None if Need.LOGITS in need else network.output
            hidden, logits = network.head(step, hidden)
        return Output(
            hidden=hidden,
            logits=np.asarray(logits) if logits is not None and Need.LOGITS in need else None,
            layers=np.stack(block_inputs) if Need.LAYERS in need else None,
            matrix_inputs=matrix_inputs | step.take_matrix_inputs() if Need.MATRIX_INPUTS in need else None,
        )

    def read_pages(self, pages: Sequence[int]) -> list[bytes]:
        files = [BytesIO() for _ in pages]
        for page, file in zip(enumerate(pages), files, strict=True):
            entries: dict[str, Any] = {str(entry): stored for entry, stored in self._cache.get(page, {}).items()}
            np.savez(file, **entries)
        return [file.getvalue() for file in files]

    def write_pages(self, pages: Sequence[int], parts: Sequence[bytes | memoryview]) -> None:
        for page, part in zip(enumerate(pages), parts, strict=True):
            self._cache[page] = {int(entry): stored for entry, stored in np.load(BytesIO(part)).items()}

    def release(self, group: int, pages: Sequence[int]) -> None:
        for page in pages:
            self._cache.pop((group, page), None)

    def close(self) -> None:
        self._cache.clear()


class _StepOps:
    """The operations of one step, over all its spans' rows."""

    def __init__(self, weights: Weights, layout: CacheLayout, cache: Pages, spans: Sequence[Span]) -> None:
        self._weights, self._layout, self._cache, self._spans = weights, layout, cache, spans
        self._key_frames: dict[int, np.ndarray | None] = {}  # of each entry that has been stored
        self._observing = Need.MATRIX_INPUTS in joint_need(spans)
        self._matrix_inputs: dict[str, np.ndarray] = {}
        self._last_output: np.ndarray | None = None  # of a matmul
        self._last_bias: np.ndarray | None = None
        self.skipped: Linear | None = None  # a matrix whose output nobody needs

    def take_matrix_inputs(self) -> dict[str, np.ndarray]:
        taken, self._matrix_inputs = self._matrix_inputs, {}
        return taken

    def embed(self, tokens: Linear | None, positions: Linear | None = None, *, gain: float = 1) -> np.ndarray:
        tables, rows = self._weights.projections, list[np.ndarray]()
        for span in self._spans:
            if isinstance(span.inputs, np.ndarray):
                rows.extend(span.inputs)
                continue
            for position, token in enumerate(span.inputs, span.position):
                row: Any = tables[tokens.key].read(token, token + 1)[0] * np.float32(gain) if tokens else 0
                rows.append(row + tables[positions.key].read(position, position + 1)[0] if positions else row)
        return np.stack(rows)

    def norm(self, x: Any, norm: Norm, *, add: Any = None) -> np.ndarray:
        y = ops.normalise(x, norm, self._weights.norms[norm.key])
        return y if add is None else y + add

    def linear(
        self,
        x: Any,
        weight: Linear,
        *,
        activation: Activation | SoftCap | None = None,
        times: Any = None,
        add: Any = None,
    ) -> np.ndarray:
        if self._observing:
            self._matrix_inputs[weight.key] = x
        if weight is self.skipped:
            return np.empty((0, weight.outputs), np.float32)
        y = ops.project(x, self._weights.projections[weight.key], self._weights.float_activations)
        if isinstance(activation, SoftCap):
            y = np.tanh(y / activation.limit) * activation.limit
        elif activation:
            y = ops.ACTIVATIONS[activation](y)
        if times is not None:
            y = y * times
        y = y if add is None else y + add
        self._last_output, self._last_bias = y, self._weights.projections[weight.key].bias
        return y

    def experts(self, x: Any, experts: Experts, *, add: Any = None) -> np.ndarray:
        y = ops.mix_experts(x, self.linear(x, experts.router), experts, self._weights)
        return y if add is None else y + add

    def store_kv(self, qkv: Any, attention: AttentionSpec, entry: int) -> None:
        format, bias = self._layout.format, self._last_bias if qkv is self._last_output else None
        frames = self._key_frames[entry] = key_frames(attention, bias) if format.coded else None
        for span, heads in self._heads(qkv, attention):
            k, v = np.split(heads[:, attention.heads :], 2, axis=1)
            k = ops.prepare_heads(k, attention, self._weights.norms, span, are_keys=True)
            stored = np.concatenate(ops.round_for_cache(k, v, format, frames), axis=2)
            for slot, token in enumerate(stored, span.slot):
                page = self._page(span, entry, slot // PAGE)
                if entry not in page:
                    page[entry] = np.zeros((PAGE, *token.shape), token.dtype)
                page[entry][slot % PAGE] = token

    def attend(self, queries: Any, attention: AttentionSpec, entry: int) -> np.ndarray:
        attended, frames, size = [], self._key_frames[entry], attention.head_size
        sinks = self._weights.norms[attention.sinks.key].weight if attention.sinks else None
        for span, heads in self._heads(queries, attention):
            q = ops.prepare_heads(heads[:, : attention.heads], attention, self._weights.norms, span, are_keys=False)
            end = span.slot + len(q)
            first = first_visible_page(span.slot, attention.window or end)
            seen = [self._page(span, entry, place)[entry] for place in range(first, pages_for(end))]
            cached = np.concatenate([np.zeros_like(seen[0])] * first + seen, dtype=np.float32)[:end]
            attended.append(ops.attend(q, cached[..., :-size], cached[..., -size:], attention, sinks, frames))
        return np.concatenate(attended)

    def _heads(self, rows: np.ndarray, attention: AttentionSpec) -> Iterator[tuple[Span, np.ndarray]]:
        """Each span, with its rows as [tokens, heads, size]."""
        ends = np.cumsum([len(span.inputs) for span in self._spans])
        return zip(self._spans, np.split(rows.reshape(len(rows), -1, attention.head_size), ends[:-1]), strict=True)

    def _page(self, span: Span, entry: int, place: int) -> dict[int, np.ndarray]:
        group = self._layout.entries[entry].group
        return self._cache.setdefault((group, span.tables[group][place]), {})
