"""Runs one stage of a model on calibration rows, and keeps what goes into each of its matrices."""

from dataclasses import replace
from typing import Any

import numpy as np

from npgpt.architectures.base import Architecture
from npgpt.backends import eager
from npgpt.backends.native.backend import NativeBackend
from npgpt.backends.ops import Linear, Norm, Ops, Tensor
from npgpt.backends.step import MAX_ROWS, PAGE, Span
from npgpt.formats.weights import Weights

_PAGES = range(MAX_ROWS // PAGE)


class _Block:
    """A network whose middle block is one of an architecture's. It is also that block's Ops, passing each call on."""

    def __init__(self, architecture: Architecture, index: int) -> None:
        self._architecture, self._index = architecture, index
        self.geometry = replace(architecture.geometry, layers=3)
        self.inputs: dict[str, np.ndarray] = {}

    def block(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        self.embed, self.norm, self.attention, self._linear = ops.embed, ops.norm, ops.attention, ops.linear
        return self._architecture.block(self, x, self._index)

    def linear(self, x: Any, weight: Linear, **fused: Any) -> Tensor:
        self.inputs[weight.key] = x.values
        return self._linear(x, weight, **fused)


def run_block(
    architecture: Architecture, index: int, weights: Weights, x: np.ndarray, threads: int, observe: bool = False
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A block's output for x [sequences, tokens, width], and if asked, its matrices' inputs as [all tokens, inputs]."""
    block, (sequences, tokens, _) = _Block(architecture, index), x.shape
    backend = NativeBackend(block, weights, range(1, 2), len(_PAGES), threads)  # type: ignore[arg-type]
    buffers = block.inputs if observe else {}
    seen = {key: np.empty((sequences * tokens, rows.shape[1]), np.float32) for key, rows in buffers.items()}
    out = np.empty_like(x)
    try:
        for n, rows in enumerate(x):
            out[n] = backend.step([Span(rows, 0, 0, _PAGES, tokens)]).hidden
            for key, inputs in seen.items():
                inputs[n * tokens : (n + 1) * tokens] = buffers[key][:tokens]
    finally:
        backend.close()
        vars(block).clear()  # it holds the plan's buffers
    return out, seen


def embedded(architecture: Architecture, weights: Weights, ids: np.ndarray) -> np.ndarray:
    tokens, positions = (
        weights.projections[t.key] if t else None for t in (architecture.tokens, architecture.positions)
    )
    assert tokens
    x = np.array([[eager.look_up(tokens, token) for token in sequence] for sequence in ids])
    return x + positions.parts[0].read(0, ids.shape[1]) if positions else x


class _HeadOps:
    """Stops short of the head's matmul."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def norm(self, x: Any, norm: Norm) -> Tensor:
        return eager.normalise(x, norm, self._weights.norms[norm.key])

    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        return x


def head_inputs(architecture: Architecture, weights: Weights, x: np.ndarray) -> np.ndarray:
    return np.asarray(architecture.head(_HeadOps(weights), x.reshape(-1, x.shape[-1]))[1])  # type: ignore[arg-type]
