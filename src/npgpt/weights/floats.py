"""The float types of published weights. NumPy has no bfloat16, so it travels as uint16."""

import numpy as np

FLOAT_TYPES: dict[str, np.dtype] = {"float32": np.dtype("<f4"), "float16": np.dtype("<f2"), "bfloat16": np.dtype("<u2")}


def to_float32(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint16:
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32, copy=False)


def to_bfloat16(values: np.ndarray) -> np.ndarray:
    """Round to nearest, ties to even."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def all_finite(values: np.ndarray) -> bool:
    if values.itemsize == 2:  # NumPy's float16 arithmetic is slow: look at the exponent bits
        infinity = 0x7F80 if values.dtype == np.uint16 else 0x7C00
        return bool((values.view(np.uint16) & 0x7FFF).max(initial=0) < infinity)
    return bool(np.isfinite(values).all())
