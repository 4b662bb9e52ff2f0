"""Runs one stage of a model on calibration rows, and keeps what goes into each of its matrices."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from npgpt.architectures.base import Architecture
from npgpt.backends.native.backend import NativeBackend
from npgpt.backends.numpy import ops
from npgpt.backends.ops import Linear, Norm, Ops, Tensor
from npgpt.backends.step import MAX_ROWS, PAGE, Span
from npgpt.binding.spec import ModelSpec
from npgpt.errors import NpgptError
from npgpt.system.files import read_text
from npgpt.text.tokenizer import Tokenizer, load_tokenizer
from npgpt.weights.projection import Weights

_PAGES = range(MAX_ROWS // PAGE)


class _Block:
    """A network whose middle block is one of an architecture's. It is also that block's Ops, passing each call on."""

    def __init__(self, architecture: Architecture, index: int) -> None:
        self._architecture, self._index = architecture, index
        self.dims = replace(architecture.dims, layers=3)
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
    x = np.array([[ops.look_up(tokens, token) for token in sequence] for sequence in ids])
    return x + positions.parts[0].read(0, ids.shape[1]) if positions else x


class _HeadOps:
    """Stops short of the head's matmul."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def norm(self, x: Any, norm: Norm) -> Tensor:
        return ops.normalise(x, norm, self._weights.norms[norm.key])

    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        return x


def head_inputs(architecture: Architecture, weights: Weights, x: np.ndarray) -> np.ndarray:
    return np.asarray(architecture.head(_HeadOps(weights), x.reshape(-1, x.shape[-1]))[1])  # type: ignore[arg-type]


BUILT_IN = Path(__file__).with_name("sample.txt")
_WINDOW_CHARACTERS = 16 * MAX_ROWS  # enough for a sequence in any tokenizer


def sample_ids(spec: ModelSpec, tokens: int, text_file: Path | None = None) -> np.ndarray:
    """[sequences, length]: at most about `tokens` ids, from places spread evenly over the text."""
    architecture = spec.architecture
    dims, positions = architecture.dims, architecture.positions
    length = min(MAX_ROWS, tokens // 8, dims.context, positions.outputs if positions else MAX_ROWS)
    sequences = min(tokens // length, 32)
    speech = spec.source.config.get("model_type") == "xtts"  # its ids are audio codes
    tokenizer = None if speech else load_tokenizer(spec.source.small_files())
    if text_file:
        if tokenizer is None:
            raise NpgptError(f"{spec.source.name} does not read text through a tokenizer: leave out --calibration")
        return _from_text(text_file, tokenizer, dims.vocab, sequences, length)
    if tokenizer is not None:
        with suppress(NpgptError):  # a tokenizer for notes or molecules may not read our text
            return _from_text(BUILT_IN, tokenizer, dims.vocab, sequences, length)
    return np.random.default_rng(0).integers(0, dims.vocab, (sequences, length))


def _from_text(file: Path, tokenizer: Tokenizer, vocab: int, sequences: int, length: int) -> np.ndarray:
    text = read_text(file)
    if len(text) > sequences * _WINDOW_CHARACTERS:
        starts = np.linspace(0, len(text) - _WINDOW_CHARACTERS, sequences).astype(int)
        text = "".join(text[start : start + _WINDOW_CHARACTERS] for start in starts)
    ids = np.array([token for token in tokenizer.encode(text, add_special_tokens=False) if token < vocab])
    if len(ids) < length:
        raise NpgptError(f"{file} has {len(ids)} tokens; calibration needs at least {length}")
    starts = np.linspace(0, len(ids) - length, min(sequences, len(ids) // length)).astype(int)
    return ids[starts[:, None] + np.arange(length)]
