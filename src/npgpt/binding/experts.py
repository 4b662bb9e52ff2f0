"""Presents tensors that stack a layer's experts as a matrix and a bias for each, as the families name them.

experts.gate_up_proj    [expert, gate's rows then up's, inputs]; in gpt-oss, [expert, inputs, the two in turn]
experts.down_proj       the same, for one matrix
..._bias                [expert, outputs]
..._blocks, ..._scales  MXFP4: [expert, outputs, group, 16 bytes], and [expert, outputs, group]
"""

import re
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from npgpt.architectures.base import Architecture
from npgpt.checkpoints.source import Listed
from npgpt.checkpoints.tensor import LazyTensor
from npgpt.errors import BadCheckpoint
from npgpt.weights.format import MXFP4, mxfp4_exponents
from npgpt.weights.matrix import Codes

Tensor = TypeVar("Tensor", LazyTensor, Listed)

_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(|_bias|_blocks)")


def unstack(architecture: Architecture, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    count, unstacked = architecture.dims.experts, dict(tensors)
    for name, tensor in tensors.items():
        if not count or not (match := _STACKED.fullmatch(name)):
            continue
        module, fused, suffix = match.groups()
        parts, stacked = fused.split("_"), [unstacked.pop(name)]
        if suffix == "_blocks":
            if (scales := unstacked.pop(name.removesuffix("blocks") + "scales", None)) is None:
                raise BadCheckpoint(f"tensor {name} has no _scales tensor beside it")
            stacked.append(scales)
        transposed = architecture.interleaved_experts and not suffix
        shape = _expert_shape(name, stacked, count, len(parts), transposed)
        dtype = MXFP4.name if suffix == "_blocks" else tensor.dtype
        for place, part in enumerate(parts):
            outputs = shape[0] if shape else 0
            rows = slice(place * outputs, (place + 1) * outputs)
            rows = slice(place, None, len(parts)) if architecture.interleaved_experts else rows
            for index in range(count):
                own = f"{module}.{index}.{part}_proj.{'bias' if suffix == '_bias' else 'weight'}"
                if own in tensors:
                    raise BadCheckpoint(f"tensor {own} is stored by itself, and in {name} too")
                if isinstance(tensor, Listed):
                    unstacked[own] = Listed(tensor.file, shape, dtype)
                else:
                    assert shape and dtype
                    unstacked[own] = _Expert(stacked, index, rows, transposed, shape, dtype)
    return unstacked


def _expert_shape(name: str, stacked: list[Tensor], count: int, parts: int, transposed: bool) -> tuple[int, ...] | None:
    """Check a stacked tensor, and give the shape of one part of one expert, if the tables have been read."""
    shapes = [tuple(each.shape) for each in stacked if each.shape is not None]
    if len(shapes) < len(stacked):
        return None
    match shapes:
        case [(experts, outputs)] if name.endswith("_bias"):
            inputs: tuple[int, ...] = ()
        case [(experts, first, second)] if name.endswith("_proj"):
            outputs, inputs = (second, (first,)) if transposed else (first, (second,))
        case [(experts, outputs, groups, 16), scales] if scales == shapes[0][:3] and all(
            each.dtype == "uint8" for each in stacked
        ):
            inputs = (groups * MXFP4.group,)
        case _:
            experts = outputs = 0
    if experts != count or not outputs or outputs % parts:
        found = " and ".join(f"{each.dtype} {list(each.shape or ())}" for each in stacked)
        raise BadCheckpoint(f"tensor {name} is {found}, which is not how {count} experts are stacked")
    return outputs // parts, *inputs


class _Expert(LazyTensor):
    """Some rows of one expert. Any read of it reads that whole expert."""

    def __init__(
        self, stacked: list[LazyTensor], index: int, rows: slice, transposed: bool, shape: tuple[int, ...], dtype: str
    ) -> None:
        self.file = stacked[0].file
        self.shape, self.dtype = shape, dtype
        self._stacked, self._index, self._rows, self._transposed = stacked, index, rows, transposed

    def _read(self, tensor: LazyTensor, start: int, stop: int) -> np.ndarray:
        (values,) = tensor.rows(self._index, self._index + 1)
        return np.ascontiguousarray((values.T if self._transposed else values)[self._rows][start:stop])

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self.codes(start, stop).values(MXFP4) if self.coded else self._read(self._stacked[0], start, stop)

    def codes(self, start: int, stop: int) -> Codes:
        blocks, scales = (self._read(each, start, stop) for each in self._stacked)
        pairs = blocks.reshape(len(blocks), -1).astype("<u2")  # a byte's low nibble is the earlier input's
        return Codes(((pairs | pairs << 4) & 0x0F0F).view(np.uint8), mxfp4_exponents(scales))
