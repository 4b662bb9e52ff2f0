"""The weights of XTTS that lie outside its GPT, read when asked for and checked against the shape expected."""

from collections.abc import Mapping

import numpy as np

from npgpt.checkpoints.tensor import LazyTensor
from npgpt.errors import NpgptError
from npgpt.weights.floats import all_finite, to_float32


def read_floats(tensor: LazyTensor, name: str, shape: tuple[int | None, ...]) -> np.ndarray:
    """None in `shape` stands for any size but 0."""
    sizes = zip(tensor.shape, shape, strict=False)
    if len(tensor.shape) != len(shape) or not all(size and wanted in (size, None) for size, wanted in sizes):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise NpgptError(f"{tensor.file}: {name} has the shape {list(tensor.shape)}, where XTTS-v2 needs [{expected}]")
    values = to_float32(tensor.read())
    if not all_finite(values):
        raise NpgptError(f"{tensor.file}: {name} holds NaN or infinity; the file is damaged")
    return values


class Parts:
    """The tensors whose names start with a prefix. `parts / "name"` goes one module down."""

    def __init__(self, tensors: Mapping[str, LazyTensor], prefix: str = "") -> None:
        self._tensors, self._prefix = tensors, prefix

    def __truediv__(self, module: str | int) -> "Parts":
        return Parts(self._tensors, f"{self._prefix}{module}.")

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def read(self, name: str, *shape: int | None) -> np.ndarray:
        if name not in self:
            raise NpgptError(f"the XTTS checkpoint lacks the tensor {self._prefix}{name}")
        return read_floats(self._tensors[self._prefix + name], self._prefix + name, shape)

    def weight(self, *shape: int | None) -> np.ndarray:
        """The module's weight, with its weight norm folded in if it has one."""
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
