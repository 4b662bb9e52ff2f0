"""A tensor in a file, read only when asked."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path

import numpy as np

from npgpt.formats.matrix import Codes


class StoredTensor(ABC):
    """Reading is safe from several threads, and holds no file open."""

    file: Path
    shape: tuple[int, ...]
    dtype: str  # a weight format's name ("float32", "float16", "bfloat16", "exact8", "exact4"), or a NumPy type's
    gain: float = 1.0  # of the exact formats: weight = code x scale x gain

    @abstractmethod
    def rows(self, start: int, stop: int) -> np.ndarray:
        """A slice of the first axis, in the stored type: bfloat16 as uint16, and codes widened to float32."""

    def codes(self, start: int, stop: int) -> Codes:
        """The same slice of a matrix in one of the exact formats, with a scale for each 32 columns."""
        raise NotImplementedError

    def read(self) -> np.ndarray:
        return self.rows(0, self.shape[0])

    def transposed(self) -> "StoredTensor":
        return Transposed(self)


class Transposed(StoredTensor):
    """A matrix the other way round. It holds all of the original's values for as long as it lives."""

    def __init__(self, original: StoredTensor) -> None:
        self._original = original
        self.file, self.shape = original.file, original.shape[::-1]
        self.dtype = "float32" if original.dtype.startswith("exact") else original.dtype

    @cached_property
    def _values(self) -> np.ndarray:
        return self._original.read().T

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self._values[start:stop]

    def transposed(self) -> StoredTensor:
        return self._original
