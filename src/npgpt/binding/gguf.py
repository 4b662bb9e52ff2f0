"""Undoes llama.cpp's conversion, so that a GGUF file has its family's config, tensor names and order of rows.

GGUF names a tensor by its job, and holds a matrix as a Linear describes it: [outputs, inputs], with all of q, then k,
then v. So the way back to the published tensors is read off the architecture.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from npgpt.architectures import FAMILIES, GGUF_FAMILIES, unsupported
from npgpt.architectures.base import Architecture, Converted, GGUFWeights
from npgpt.backends.ops import Linear, Norm, Vector
from npgpt.binding.names import placed_ranges
from npgpt.checkpoints.readers.gguf.blocks import Reordered
from npgpt.checkpoints.readers.gguf.settings import GGUFSettings
from npgpt.checkpoints.tensor import Computed, LazyTensor
from npgpt.errors import BadCheckpoint
from npgpt.weights.format import to_float32
from npgpt.weights.matrix import Codes, InputMap


def gguf_config(settings: GGUFSettings) -> dict[str, Any]:
    """The config.json that a file's settings stand for. Bulk jobs record its digest, so its keys keep their order."""
    name = settings.architecture
    if not isinstance(name, str) or name not in GGUF_FAMILIES:
        raise BadCheckpoint(
            f"{settings.path} has the architecture {name!r:.80}{unsupported(name)}; "
            f"in GGUF, npgpt runs {', '.join(GGUF_FAMILIES)}"
        )
    family = GGUF_FAMILIES[name]
    config, own = settings.common(), family.load().gguf_config(settings)
    if "model_type" not in own:
        config["model_type"] = next(name for name, each in FAMILIES.items() if each is family)
    settings.refuse_unused()
    return config | own


def gguf_weights(architecture: Architecture) -> GGUFWeights:
    """Each weight by its name in GGUF, in every form that a file may have. A multi-token head is one more block."""
    blocks = [architecture.gguf_block(n) for n in range(architecture.dims.layers)]
    if head := architecture.multi_token_head():
        blocks.append(head.gguf_block(0))
    named = {f"blk.{n}.{name}": weight for n, block in enumerate(blocks) for name, weight in block.items()}
    return architecture.gguf_ends() | named


def rename_gguf(
    config: Mapping[str, Any], architecture: Architecture, stored: dict[str, LazyTensor]
) -> dict[str, LazyTensor]:
    """Give a GGUF file's tensors the names, and the order of rows, that they were published with."""
    weights, published = gguf_weights(architecture), {}
    for name, tensor in stored.items():
        module, kind = (name, "weight") if name in weights else name.rpartition(".")[::2]
        if module not in weights or kind not in ("weight", "bias"):
            raise BadCheckpoint(
                f"{tensor.file} has the tensor {name!r:.200}, which npgpt's {config['model_type']} does not use"
            )
        if (weight := weights[module]) is None:
            continue
        for ours, restored in _restored(architecture, weight, name, tensor):
            if f"{ours}.{kind}" in published:
                raise BadCheckpoint(f"{tensor.file}: tensor {name} and another both stand for {ours}.{kind}")
            published[f"{ours}.{kind}"] = restored
    return published


def _restored(
    architecture: Architecture, listed: Linear | Vector | Converted, name: str, tensor: LazyTensor
) -> Iterator[tuple[str, LazyTensor]]:
    """The published modules that a GGUF tensor was made from, each with its tensor."""
    weight, places, columns, negative_exp = listed if isinstance(listed, Converted) else Converted(listed)
    if isinstance(weight, Vector):
        shape = weight.shape or (weight.width,)
        if (name.endswith(".bias") and weight.bias) or _squeezed(tensor.shape) != _squeezed(shape):
            yield weight.key, tensor  # binding checks its shape
            return

        def restore(values: np.ndarray) -> np.ndarray:
            values = np.log(-values) if negative_exp else values - (weight.offset if isinstance(weight, Norm) else 0)
            return values if places is None else values[places]

        yield weight.key, _undone(tensor, shape, restore)
        return

    expected = (weight.outputs,) if name.endswith(".bias") else (weight.outputs, weight.inputs)
    if (1, *tensor.shape) == expected:
        tensor = _undone(tensor, expected, np.asarray)
    orders = {rows.name: np.full(rows.total, -1, np.int32) for rows in weight.ranges if tensor.shape == expected}
    if sum(map(len, orders.values())) != weight.outputs or (places is not None and len(places) != weight.outputs):
        raise BadCheckpoint(
            f"{tensor.file}: tensor {name} has the shape {list(tensor.shape)}, but the settings give {list(expected)}"
        )
    for rows, start in placed_ranges(weight):  # note where each published row is
        orders[rows.name][rows.start : rows.stop] = np.arange(start, start + rows.stop - rows.start)
    if columns is not None and not _is_in_order(columns, weight.inputs):
        tensor = _Columns(tensor, columns)
    for module, order in orders.items():
        order = order if places is None else places[order]
        if architecture.gguf_adjacent_pairs and re.search(r"\.[qk]_proj$", module):
            order = order.reshape(-1, architecture.dims.head_size // 2, 2).swapaxes(1, 2).ravel()
        restored = tensor if _is_in_order(order, weight.outputs) else Reordered(tensor, order)
        yield module, restored.transposed() if weight.transposed and len(expected) == 2 else restored


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _is_in_order(order: np.ndarray, size: int) -> bool:
    return np.array_equal(order, np.arange(size))


def _undone(tensor: LazyTensor, shape: tuple[int, ...], undo: Callable[[np.ndarray], np.ndarray]) -> LazyTensor:
    """A small tensor, with its axes of size 1 put back, and a change of its values undone."""
    return Computed(tensor.file, shape, lambda start, stop: undo(to_float32(tensor.read()).reshape(shape))[start:stop])


class _Columns(LazyTensor):
    """Column i is the original's column `order[i]`. Codes stay as they are, and their inputs are reordered."""

    def __init__(self, original: LazyTensor, order: np.ndarray) -> None:
        self.file, self.shape, self.dtype = original.file, original.shape, original.dtype
        self.input_map = InputMap(tuple(np.argsort(order).tolist()), (1.0,) * len(order))
        self._original, self._order = original, order

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self._original.rows(start, stop).take(self._order, axis=-1)

    def codes(self, start: int, stop: int) -> Codes:
        return self._original.codes(start, stop)
