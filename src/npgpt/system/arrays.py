"""Array sizes and memory as the kernels like them: padded, and aligned."""

import math

import numpy as np
from numpy.typing import DTypeLike


def ceil_div(count: int, size: int) -> int:
    """How many groups of `size` hold `count` items."""
    return (count + size - 1) // size


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """An array that starts on a cache line. The system commits its memory on use."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
