"""Runs steps eagerly in NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npgpt.backends.cache_layout import PAGE, CacheLayout, first_visible_page, key_frames, pages_for
from npgpt.backends.mapped import checking_mapped_files
from npgpt.backends.numpy import ops
from npgpt.backends.ops import Activation, AttentionSpec, Experts, Linear, Network, Norm, SoftCap, Stage
from npgpt.backends.step import Need, Output, Pause, Span, joint_need
from npgpt.weights.projection import Weights

Pages = dict[tuple[bool, int], dict[int, np.ndarray]]  # (windowed, page) -> layer -> [slot, head, key then value]


class NumpyBackend:
    def __init__(
        self, network: Network, weights: Weights, stage: Stage, layout: CacheLayout, pages: int, window_pages: int = 0
    ) -> None:
        self.weights, self.precision, self.weight_bytes = weights, weights.precision, weights.nbytes
        self.pages, self.page_bytes = pages, layout.page_bytes
        self.window_pages, self.window_bytes = window_pages or pages, layout.size(windowed=True)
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

    def release(self, pages: Sequence[int], window_pages: Sequence[int] = ()) -> None:
        for windowed, numbers in (False, pages), (True, window_pages):
            for page in numbers:
                self._cache.pop((windowed, page), None)

    def close(self) -> None:
        self._cache.clear()


class _StepOps:
    """The operations of one step, over all its spans' rows."""

    def __init__(self, weights: Weights, layout: CacheLayout, cache: Pages, spans: Sequence[Span]) -> None:
        self._weights, self._layout, self._cache, self._spans = weights, layout, cache, spans
        self._layer = 0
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

    def attention(self, qkv: Any, heads: AttentionSpec) -> np.ndarray:
        attended, sinks = [], self._weights.norms[heads.sinks.key].weight if heads.sinks else None
        bias = self._last_bias if qkv is self._last_output else None
        frames = key_frames(heads, bias) if self._layout.format.coded else None
        ends = np.cumsum([len(span.inputs) for span in self._spans])
        for span, rows in zip(self._spans, np.split(qkv, ends[:-1]), strict=True):
            split = ops.split_heads(rows, heads, self._weights.norms, span.slot + np.arange(len(rows)), span.long)
            q, k, v = ops.round_for_cache(split, self._layout.format, frames)
            cached = self._store_kv(span, heads, np.concatenate([k, v], axis=2))
            attended.append(ops.attend(q, cached[..., : k.shape[2]], cached[..., k.shape[2] :], heads, sinks))
        self._layer += 1
        return np.concatenate(attended)

    def _store_kv(self, span: Span, heads: AttentionSpec, entries: np.ndarray) -> np.ndarray:
        """Store the span's keys and values, and return all that its sequence has. Those out of sight may be zeros."""
        end, windowed = span.slot + len(entries), self._layout.is_windowed(heads)
        first = first_visible_page(span.slot, heads.window or end)
        blank = np.zeros((PAGE, *entries.shape[1:]), entries.dtype)
        pages = [blank] * first
        for number in ((windowed and span.window_pages) or span.pages)[first : pages_for(end)]:
            layers = self._cache.setdefault((windowed, number), {})
            if self._layer not in layers:
                layers[self._layer] = blank.copy()
            pages.append(layers[self._layer])
        for slot, entry in enumerate(entries, span.slot):
            pages[slot // PAGE][slot % PAGE] = entry
        return np.concatenate(pages, dtype=np.float32)[:end]
