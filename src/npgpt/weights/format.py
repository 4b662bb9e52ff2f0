"""The formats that a matrix can have in memory. Loaders and kernels take them as data; matrix.py has the layout."""

from dataclasses import dataclass

import numpy as np

from npgpt.system.arrays import ceil_div, round_up

PANEL = 16  # lanes in a vector, and so rows in a panel of a matrix
TILE = 2 * PANEL  # rows that a kernel multiplies together
GROUP = 64  # inputs that share a scale in npgpt's own quantised formats


@dataclass(frozen=True)
class Format:
    name: str
    bits: int  # of a weight, scales aside
    group: int = 1  # inputs that share a scale; floats have none
    integer: bool = False  # whether activations are quantised to int8 for it, so that the products are of integers
    rotated: bool = False  # whether each group of weights, and so of activations, has the Hadamard transform

    @property
    def coded(self) -> bool:
        """Whether a weight is a small integer times its group's scale, and not a float."""
        return self.group > 1

    @property
    def zero_point(self) -> int:
        """What is added to a code to store it unsigned."""
        return 2 ** (self.bits - 1)

    @property
    def precision(self) -> str:
        """What users are told."""
        return f"int{self.bits}" if self.coded else self.name

    @property
    def element(self) -> str:
        """The type that a kernel's pointer to these weights steps by."""
        return "int8" if self.coded else self.name

    @property
    def element_bytes(self) -> int:
        return 1 if self.coded else self.bits // 8

    @property
    def group_bytes(self) -> int:
        """The size of one group of a panel, with its float16 scales."""
        return PANEL * self.group * self.bits // 8 + (2 * PANEL if self.coded else 0)

    def shape(self, rows: int, columns: int) -> tuple[int, int, int]:
        """Panels, groups and bytes of a packed matrix."""
        return round_up(rows, TILE) // PANEL, ceil_div(columns, self.group), self.group_bytes

    def nbytes(self, rows: int, columns: int) -> int:
        panels, groups, size = self.shape(rows, columns)
        return panels * groups * size


FLOAT32 = Format("float32", 32)
FLOAT16 = Format("float16", 16)
BFLOAT16 = Format("bfloat16", 16)
# npgpt's own quantisation. A checkpoint's tensor of type "int8" is NumPy's plain type, and never this.
INT8 = Format("int8", 8, GROUP, integer=True, rotated=True)
INT4 = Format("int4", 4, GROUP, integer=True, rotated=True)
# Codes that another program chose. Activations stay floats, so that the result is that of their values.
Q8 = Format("q8", 8, group=32)
Q4 = Format("q4", 4, group=32)

FORMATS = {each.name: each for each in (FLOAT32, FLOAT16, BFLOAT16, INT8, INT4, Q8, Q4)}

# NumPy has no bfloat16, so it travels as uint16.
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
