"""A tensor in a file, read only when asked."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from npgpt.checkpoints.identity import check_unchanged, identify
from npgpt.errors import BadCheckpoint
from npgpt.system.caching import cached_property
from npgpt.system.files import reading, refuse_lfs_pointer
from npgpt.weights.format import FORMATS
from npgpt.weights.matrix import Codes, InputMap

MAX_RANK = 8
MAX_TENSORS = 100_000  # in one file or map

_BEFORE_GGUF = b"ggml", b"ggmf", b"ggjt", b"ggla"  # magic numbers, which are stored little-endian


class LazyTensor(ABC):
    """A tensor that is read a slice at a time. Reading is safe from several threads, and holds no file open."""

    file: Path
    shape: tuple[int, ...]
    dtype: str  # a weight format's name ("float16", "q4_k" and so on), or a NumPy type's
    gain: float = 1.0  # these two are as in a Matrix. `rows` has applied them, and `codes` has not
    input_map: InputMap | None = None

    @property
    def coded(self) -> bool:
        """Whether it holds integer codes with scales, which `codes` gives."""
        is_numpy_type = self.dtype == "int8"  # a weight format has this name too
        return not is_numpy_type and self.dtype in FORMATS and FORMATS[self.dtype].coded

    @abstractmethod
    def rows(self, start: int, stop: int) -> np.ndarray:
        """Read a slice of the first axis, in the stored type: bfloat16 as uint16, and codes widened to float32."""

    def codes(self, start: int, stop: int) -> Codes:
        """Read the same slice of a coded matrix as its format has it."""
        raise NotImplementedError

    def read(self) -> np.ndarray:
        return self.rows(0, self.shape[0] if self.shape else 1).reshape(self.shape)

    def transposed(self) -> "LazyTensor":
        return Transposed(self)


class FileTensor(LazyTensor):
    """Little-endian values in row-major order, from a byte offset on. Its maker has checked that they are there.

    Once its file has changed, a read is refused.
    """

    def __init__(self, file: Path, dtype: str, shape: tuple[int, ...], offset: int) -> None:
        self.file, self.dtype, self.shape, self.offset = file, dtype, shape, offset
        self.identity = identify(file)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_type(self.dtype).itemsize

    def rows(self, start: int, stop: int) -> np.ndarray:
        wanted = range(self.shape[0] if self.shape else 1)[start:stop]
        dtype, row = numpy_type(self.dtype), math.prod(self.shape[1:])
        values = read_array(self.file, self.offset + wanted.start * row * dtype.itemsize, dtype, len(wanted) * row)
        check_unchanged(self.file, self.identity)
        return values.reshape(len(wanted), *self.shape[1:])


class Transposed(LazyTensor):
    """A matrix the other way round. It holds all of the original's values for as long as it lives."""

    def __init__(self, original: LazyTensor) -> None:
        self._original = original
        self.file, self.shape = original.file, original.shape[::-1]
        self.dtype = "float32" if original.coded else original.dtype

    @cached_property
    def _values(self) -> np.ndarray:
        return self._original.read().T

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self._values[start:stop]

    def transposed(self) -> LazyTensor:
        return self._original


class Computed(LazyTensor):
    """Float32 values, of which `compute(start, stop)` makes a slice."""

    def __init__(self, file: Path, shape: tuple[int, ...], compute: Callable[[int, int], np.ndarray]) -> None:
        self.file, self.shape, self.dtype, self._compute = file, shape, "float32", compute

    def rows(self, start: int, stop: int) -> np.ndarray:
        with np.errstate(all="ignore"):  # whoever reads weights checks that they are finite
            return self._compute(start, stop)


def numpy_type(dtype: str) -> np.dtype:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype).newbyteorder("<")


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def is_shape(value: Any) -> bool:
    """Whether a file's value can be an array's shape. An empty array's other sizes must be sane too."""
    return (
        isinstance(value, list | tuple)
        and len(value) <= MAX_RANK
        and all(map(is_count, value))
        and math.prod(size or 1 for size in value) < 1 << 48
    )


def read_array(path: Path, offset: int, dtype: np.dtype, count: int) -> np.ndarray:
    values = np.empty(count, dtype)
    with reading(path, BadCheckpoint) as file:
        file.seek(offset)
        if file.readinto(values.view(np.uint8).data) != values.nbytes:  # type: ignore[attr-defined]
            raise truncated(path, offset + values.nbytes, os.fstat(file.fileno()).st_size)
    return values


def peek(path: Path) -> tuple[bytes, int]:
    """Return a weight file's first bytes, and its size."""
    if path.exists() and not path.is_file():
        raise BadCheckpoint(f"{path} is not a regular file")
    with reading(path, BadCheckpoint) as file:
        start, size = file.read(64), os.fstat(file.fileno()).st_size
    refuse_lfs_pointer(start, path)
    refuse_old_ggml(start, path)
    if not start:
        raise BadCheckpoint(f"{path} is empty: download it again")
    return start, size


def refuse_old_ggml(start: bytes, path: Path) -> None:
    if (magic := start[:4][::-1]) in _BEFORE_GGUF:
        raise BadCheckpoint(
            f"{path} is in {magic.decode()}, an old GGML format that GGUF replaced, and that npgpt does not read: "
            "get the model as GGUF or safetensors, or convert it with llama.cpp's convert_llama_ggml_to_gguf.py"
        )


def check_extents(path: Path, size: int, tensors: Mapping[str, Any]) -> None:
    """Refuse tensors, each with an `offset` and `nbytes`, that overlap or end past their file's size."""
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.nbytes and tensor.offset < end:
            raise BadCheckpoint(f"{path} is damaged: tensor {name!r:.200} overlaps another")
        end = max(end, tensor.offset + tensor.nbytes)
    if end > size:
        raise truncated(path, end, size)


def truncated(path: Path, needed: int, size: int) -> BadCheckpoint:
    return BadCheckpoint(f"{path} is truncated: it has {size:,} bytes of at least {needed:,}; download it again")
