"""The NumPy backend: eager, short and slow."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npgpt.backends.numpy import ops
from npgpt.backends.ops import Activation, AttentionSpec, Linear, Network, Norm
from npgpt.backends.step import PAGE, Output, Span
from npgpt.system.arrays import ceil_div
from npgpt.weights.projection import Weights

_LARGEST_FLOAT16 = 65504


class NumpyBackend:
    def __init__(self, network: Network, weights: Weights, layers: range) -> None:
        self._network, self._weights, self._layers = network, weights, layers
        self._pages: dict[int, dict[int, np.ndarray]] = {}  # page -> layer -> [slot, key or value, head, size]

    def step(self, spans: Sequence[Span], *, trace: bool = False, pause: Callable[[], None] | None = None) -> Output:
        network, ops = self._network, _StepOps(self._weights, self._pages, spans)
        wanted = np.concatenate([np.arange(len(span.inputs))[::-1] < span.wanted for span in spans])
        x: Any = network.embed(ops) if self._layers.start == 0 else np.concatenate([span.inputs for span in spans])
        traced = []
        for ops.layer in self._layers:
            if pause:
                pause()
            traced.append(x[wanted])
            x = network.block(ops, x, ops.layer)
        layers = np.stack(traced) if trace else None
        if self._layers.stop < network.dims.layers:
            return Output(x[wanted], None, layers)
        if not wanted.any():
            return Output(x[wanted], np.empty((0, network.dims.vocab), np.float32), layers)
        hidden, logits = network.head(ops, x[wanted])
        return Output(np.asarray(hidden), np.asarray(logits), layers)

    def release(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._pages.pop(page, None)

    def close(self) -> None:
        self._pages.clear()


class _StepOps:
    def __init__(self, weights: Weights, pages: dict[int, dict[int, np.ndarray]], spans: Sequence[Span]) -> None:
        self._weights, self._pages, self._spans = weights, pages, spans
        self.layer = 0

    def embed(self, tokens: Linear, positions: Linear | None = None) -> np.ndarray:
        tables, rows = self._weights.projections, list[np.ndarray]()
        for span in self._spans:
            if isinstance(span.inputs, np.ndarray):
                rows.extend(span.inputs)
                continue
            for position, token in enumerate(span.inputs, span.position):
                row = ops.look_up(tables[tokens.key], token)
                rows.append(row + ops.look_up(tables[positions.key], position) if positions else row)
        return np.stack(rows)

    def norm(self, x: Any, norm: Norm) -> np.ndarray:
        return ops.normalise(x, norm, self._weights.norms[norm.key])

    def linear(
        self, x: Any, weight: Linear, *, activation: Activation | None = None, times: Any = None, add: Any = None
    ) -> np.ndarray:
        return ops.finish(ops.project(x, self._weights.projections[weight.key]), activation, times, add)

    def attention(self, qkv: Any, heads: AttentionSpec) -> np.ndarray:
        attended = []
        ends = np.cumsum([len(span.inputs) for span in self._spans])
        for span, rows in zip(self._spans, np.split(qkv, ends[:-1]), strict=True):
            q, k, v = ops.split_heads(rows, heads, span.slot + np.arange(len(rows)))
            cached = self._extend_cache(span, np.stack([k, v], axis=1))
            attended.append(ops.attend(q, cached[:, 0], cached[:, 1], heads))
        return np.concatenate(attended)

    def _extend_cache(self, span: Span, entries: np.ndarray) -> np.ndarray:
        """Store the span's keys and values, and return all that its sequence has."""
        if self._weights.quantised:
            entries = entries.clip(-_LARGEST_FLOAT16, _LARGEST_FLOAT16).astype(np.float16)
        end, pages = span.slot + len(entries), []
        for number in span.pages[: ceil_div(end, PAGE)]:
            layers = self._pages.setdefault(number, {})
            if self.layer not in layers:
                layers[self.layer] = np.zeros((PAGE, *entries.shape[1:]), entries.dtype)
            pages.append(layers[self.layer])
        for slot, entry in enumerate(entries, span.slot):
            pages[slot // PAGE][slot % PAGE] = entry
        return np.concatenate(pages, dtype=np.float32)[:end]
