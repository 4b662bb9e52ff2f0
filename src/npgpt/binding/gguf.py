"""Undoes llama.cpp's conversion, so that a GGUF file has its family's config, tensor names and order of rows.

GGUF names a tensor by its job, and holds a matrix as a Linear describes it: [outputs, inputs], with all of q, then k,
then v. So the way back to the published tensors is read off the architecture.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from npgpt.architectures import GGUF_FAMILIES
from npgpt.architectures.base import Architecture
from npgpt.backends.ops import Linear, Norm, Vector
from npgpt.checkpoints.readers.gguf.blocks import Reordered
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings
from npgpt.checkpoints.tensor import LazyTensor
from npgpt.errors import BadCheckpoint
from npgpt.weights.format import to_float32


def gguf_config(settings: GGUFSettings) -> dict[str, Any]:
    """The config.json that a file's settings stand for."""
    name = settings.architecture
    if not isinstance(name, str) or name not in GGUF_FAMILIES:
        raise BadCheckpoint(
            f"{settings.path} has the architecture {name!r:.80}; in GGUF, npgpt runs {', '.join(GGUF_FAMILIES)}"
        )
    config = settings.common() | GGUF_FAMILIES[name].gguf_config(settings)
    settings.refuse_unused()
    return config


def gguf_weights(architecture: Architecture) -> dict[str, Linear | Vector]:
    """Each weight by its name in GGUF. Where q, k and v may be apart or joined, both forms are listed."""
    blocks = {
        f"blk.{n}.{name}": weight
        for n in range(architecture.dims.layers)
        for name, weight in architecture.gguf_block(n).items()
    }
    return architecture.gguf_ends() | blocks


def rename_gguf(
    config: Mapping[str, Any], architecture: Architecture, stored: dict[str, LazyTensor]
) -> dict[str, LazyTensor]:
    """Give a GGUF file's tensors the names, and the order of rows, that they were published with."""
    weights, published = gguf_weights(architecture), {}
    for name, tensor in stored.items():
        module, _, kind = name.rpartition(".")
        if module not in weights or kind not in ("weight", "bias"):
            raise BadCheckpoint(
                f"{tensor.file} has the tensor {name!r:.200}, which npgpt's {config['model_type']} does not use"
            )
        for ours, restored in _restored(architecture, weights[module], name, tensor):
            if f"{ours}.{kind}" in published:
                raise BadCheckpoint(f"{tensor.file}: tensor {name} and another both stand for {ours}.{kind}")
            published[f"{ours}.{kind}"] = restored
    return published


def _restored(
    architecture: Architecture, weight: Linear | Vector, name: str, tensor: LazyTensor
) -> Iterator[tuple[str, LazyTensor]]:
    """The published modules that a GGUF tensor was made from, each with its tensor."""
    if isinstance(weight, Vector):
        yield weight.key, _Shifted(tensor, -weight.offset) if isinstance(weight, Norm) and weight.offset else tensor
        return
    expected = (weight.outputs,) if name.endswith(".bias") else (weight.outputs, weight.inputs)
    if tensor.shape != expected:
        raise BadCheckpoint(
            f"{tensor.file}: tensor {name} has the shape {list(tensor.shape)}, but the settings give {list(expected)}"
        )
    orders = {rows.name: np.empty(rows.total, np.int32) for rows in weight.ranges}  # where each published row is
    start = 0
    for rows in weight.ranges:
        orders[rows.name][rows.start : rows.stop] = np.arange(start, start + rows.stop - rows.start)
        start += rows.stop - rows.start
    for module, order in orders.items():
        if architecture.gguf_adjacent_pairs and re.search(r"\.[qk]_proj$", module):
            order = order.reshape(-1, architecture.dims.head_size // 2, 2).swapaxes(1, 2).ravel()
        restored = tensor if np.array_equal(order, np.arange(weight.outputs)) else Reordered(tensor, order)
        yield module, restored.transposed() if weight.transposed and len(expected) == 2 else restored


class _Shifted(LazyTensor):
    """A norm's weight plus a number: GGUF holds Gemma's with their 1 already added."""

    def __init__(self, original: LazyTensor, shift: float) -> None:
        self.file, self.shape, self.dtype = original.file, original.shape, "float32"
        self._original, self._shift = original, np.float32(shift)

    def rows(self, start: int, stop: int) -> np.ndarray:
        return to_float32(self._original.rows(start, stop)) + self._shift
