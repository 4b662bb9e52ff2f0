"""The weights of XTTS that lie outside its GPT, read when asked for and checked against the shape expected."""

from collections.abc import Mapping

import numpy as np

from npgpt.architectures.xtts import short_name
from npgpt.checkpoints.source import Source
from npgpt.checkpoints.tensor import LazyTensor
from npgpt.errors import BadCheckpoint
from npgpt.weights.format import all_finite, to_float32


def read_floats(tensor: LazyTensor, name: str, shape: tuple[int | None, ...]) -> np.ndarray:
    """Read a tensor as float32, and check its shape and values. None in `shape` stands for any size but 0."""
    sizes = zip(tensor.shape, shape, strict=False)
    if len(tensor.shape) != len(shape) or not all(size and wanted in (size, None) for size, wanted in sizes):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise BadCheckpoint(
            f"{tensor.file}: {name} has the shape {list(tensor.shape)}, where XTTS-v2 needs [{expected}]"
        )
    values = to_float32(tensor.read())
    if not all_finite(values):
        raise BadCheckpoint(f"{tensor.file}: {name} holds NaN or infinity; the file is damaged")
    return values


class ModuleWeights:
    """The tensors of one torch module, by name. `weights / "name"` gives those of a submodule."""

    def __init__(self, tensors: Mapping[str, LazyTensor], prefix: str = "") -> None:
        self._tensors, self._prefix = tensors, prefix

    def __truediv__(self, module: str | int) -> "ModuleWeights":
        return ModuleWeights(self._tensors, f"{self._prefix}{module}.")

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def read(self, name: str, *shape: int | None) -> np.ndarray:
        if name not in self:
            raise BadCheckpoint(f"the XTTS checkpoint lacks the tensor {self._prefix}{name}")
        return read_floats(self._tensors[self._prefix + name], self._prefix + name, shape)

    def weight(self, *shape: int | None) -> np.ndarray:
        """Read the module's weight, with its weight norm folded in if it has one."""
        spellings = ("parametrizations.weight.original0", "parametrizations.weight.original1"), ("weight_g", "weight_v")
        for gain, direction in spellings:
            if direction in self:
                values = self.read(direction, *shape)
                lengths = np.linalg.norm(values.reshape(len(values), -1), axis=1)[:, None, None]
                return values * (self.read(gain, len(values), 1, 1) / np.maximum(lengths, 1e-30))
        return self.read("weight", *shape)

    def linear(
        self, x: np.ndarray, outputs: int | None, *, kernel: tuple[int, ...] = (), bias: bool = True
    ) -> np.ndarray:
        """Apply the module to the last axis of `x`. A convolution with a `kernel` of ones is a linear layer too."""
        weight = self.weight(outputs, x.shape[-1], *kernel)
        y = x @ weight.reshape(len(weight), -1).T
        return y + self.read("bias", len(weight)) if bias else y


def find_weights(source: Source, progress: bool) -> ModuleWeights | None:
    """Return the source's weights, or None if it holds only the GPT."""
    weights = ModuleWeights({short_name(name): tensor for name, tensor in source.tensors(progress).items()})
    return weights if "text_embedding.weight" in weights else None
