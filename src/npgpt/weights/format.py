"""The formats that a matrix can have in memory. Loaders and kernels take them as data; matrix.py has the layout."""

from dataclasses import dataclass
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from npgpt.system.arrays import ceil_div, round_up
from npgpt.system.caching import cached_property

PANEL = 16  # lanes in a vector, and so rows in a panel of a matrix
TILE = 2 * PANEL  # rows that a kernel multiplies together
GROUP = 64  # inputs that kernels take together, and that share a scale in npgpt's own quantised formats

# NumPy has no bfloat16, so it travels as uint16.
FLOAT_TYPES: dict[str, np.dtype] = {"float32": np.dtype("<f4"), "float16": np.dtype("<f2"), "bfloat16": np.dtype("<u2")}
SCALE_TYPES = FLOAT_TYPES | {"exponent": np.dtype("i1")}  # the last is of a power of two


class Field(NamedTuple):
    """Values that follow the codes in a block, such as their scales: one a row for each `span` inputs."""

    dtype: np.dtype
    span: int
    start: int  # bytes
    stop: int


@dataclass(frozen=True)
class Format:
    """Floats, or codes: weight = scale x multiplier x value - min x zero.

    A code's value is its entry in `table`, or else itself less the zero point. A multiplier or a zero that a format
    lacks is 1. With offsets="zeros", the min is the scale; with no offsets, it is 0.
    """

    name: str
    bits: int  # of a weight, scales aside
    group: int = 1  # inputs that share a scale, or a multiplier; floats have none
    rotated: bool = False  # whether each group of weights, and so of activations, has the Hadamard transform
    table: tuple[int, ...] = ()
    scale_type: str = "float16"
    multipliers: bool = False  # if so, a scale and a min serve 256 inputs, and each group has a byte that scales them
    offsets: Literal["mins", "zeros"] | None = None
    paired: bool = False  # whether activations are scaled so that two neighbours' sum fits a byte: faster on AVX2

    @property
    def coded(self) -> bool:
        """Whether a weight is a small integer times its group's scale, and not a float."""
        return self.group > 1

    @property
    def unrotated_codes(self) -> bool:
        """Whether another program chose the codes, so that nothing is rotated."""
        return self.coded and not self.rotated

    @property
    def value_bits(self) -> int:
        """The bits that a code's value takes. npgpt's 4-bit formats share their kernels, and so the larger's."""
        table = _INT4_VALUES if self.rotated and self.table else self.table
        return max(map(abs, table)).bit_length() + 1 if table else self.bits

    @property
    def midpoint(self) -> int:
        """The middle of the unsigned values' range. Integer products are taken from it, to keep them small."""
        return 2 ** (self.value_bits - 1)

    @property
    def zero_point(self) -> int:
        """What is added to a value to make it unsigned."""
        return 0 if self.offsets == "mins" else self.midpoint

    @property
    def planes(self) -> tuple[int, int]:
        """A code's low bits and its high bits lie apart, so that both fill whole bytes."""
        low = 1 << self.bits.bit_length() - 1
        return low, self.bits - low

    @property
    def run(self) -> int:
        """Inputs whose integer products are summed before they are scaled. Activations have a scale for each run."""
        return GROUP if self.rotated else 16 if self.bits in (2, 3, 6) else 32

    @property
    def coding(self) -> str:
        """Formats that differ only in their scales or tables have this in common, and share compiled kernels."""
        if self.unrotated_codes:
            return f"q{self.bits}{f'_table{self.value_bits}' if self.table else ''}"
        return self.precision if self.table else self.name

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
    def block(self) -> int:
        """Inputs whose codes and scales lie together."""
        return 256 if self.multipliers else max(GROUP, self.group) if self.coded else 1

    @property
    def code_bytes(self) -> int:
        return PANEL * self.block * self.bits // 8

    @cached_property
    def fields(self) -> dict[str, Field]:
        floats = SCALE_TYPES[self.scale_type], self.block if self.multipliers else self.group
        integers = np.dtype(np.int8), self.group
        kinds = {
            "scales": self.coded and floats,
            "multipliers": self.multipliers and integers,
            "mins": self.offsets == "mins" and floats,
            "zeros": (self.offsets == "zeros" or (self.offsets and self.multipliers)) and integers,
        }
        fields, end = {}, self.code_bytes
        for name, kind in kinds.items():
            if kind:
                dtype, span = kind
                fields[name] = Field(dtype, span, end, end := end + PANEL * self.block // span * dtype.itemsize)
        return fields

    @cached_property
    def block_bytes(self) -> int:
        """The size of one block of a panel."""
        return max((field.stop for field in self.fields.values()), default=self.code_bytes)

    def is_as_short_as(self, target: "Format") -> bool:
        """Whether these are codes already, which quantising to `target` would not shorten."""
        return self.coded and self.bits <= target.bits

    def shape(self, rows: int, columns: int) -> tuple[int, int, int]:
        """Panels, blocks and bytes of a packed matrix."""
        return round_up(rows, TILE) // PANEL, ceil_div(columns, self.block), self.block_bytes

    def nbytes(self, rows: int, columns: int) -> int:
        panels, blocks, size = self.shape(rows, columns)
        return panels * blocks * size


def grouped_format(bits: int, group: int, scale_type: str, zeros: bool) -> Format:
    """A float scale, and perhaps a zero point, for each 32, 64 or 128 inputs: what GPTQ and its kin write."""
    name = f"q{bits}_g{group}_{scale_type}{'_zeros' * zeros}"
    return Format(name, bits, group, scale_type=scale_type, offsets="zeros" if zeros else None)


# Rotated weights are near Gaussian, so the levels lie closer in the middle. They are small so that AVX2 can sum a
# group's products in two 16-bit halves: the sizes of each half's values must add up to at most HALF_GROUP_BUDGET.
_INT4_VALUES = -20, -16, -13, -10, -8, -6, -4, -2, 0, 2, 4, 6, 8, 10, 13, 17
HALF_GROUP_BUDGET = (2**15 - 1) // 127
_IQ4_VALUES = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_DOUBLED_FP4 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))

FLOAT32 = Format("float32", 32)
FLOAT16 = Format("float16", 16)
BFLOAT16 = Format("bfloat16", 16)
# npgpt's own quantisation. A checkpoint's tensor of type "int8" is NumPy's plain type, and never this.
INT8 = Format("int8", 8, GROUP, rotated=True, paired=True)
UNPAIRED_INT8 = Format("unpaired_int8", 8, GROUP, rotated=True)  # in folders whose manifest doesn't say `paired`
INT4 = Format("int4", 4, GROUP, rotated=True, table=_INT4_VALUES)
EVEN_INT4 = Format("even_int4", 4, GROUP, rotated=True, table=tuple(range(-8, 8)))  # in folders of version 1
MXFP4 = Format("mxfp4", 4, 32, table=_DOUBLED_FP4, scale_type="exponent")
_GGUF = (
    *(Format(f"q{bits}_0", bits, 32) for bits in (4, 5, 8)),
    *(Format(f"q{bits}_1", bits, 32, offsets="mins") for bits in (4, 5)),
    *(Format(f"q{bits}_k", bits, 32, multipliers=True, offsets="mins") for bits in (4, 5)),
    Format("q2_k", 2, 16, multipliers=True, offsets="mins"),
    *(Format(f"q{bits}_k", bits, 16, multipliers=True) for bits in (3, 6)),
    Format("iq4_nl", 4, 32, table=_IQ4_VALUES),
    Format("iq4_xs", 4, 32, table=_IQ4_VALUES, multipliers=True),
)
_GROUPED = (grouped_format(*traits) for traits in product((2, 3, 4, 8), (32, 64, 128), FLOAT_TYPES, (False, True)))

_OWN = INT8, UNPAIRED_INT8, EVEN_INT4, INT4
FORMATS = {each.name: each for each in (FLOAT32, FLOAT16, BFLOAT16, *_OWN, MXFP4, *_GGUF, *_GROUPED)}


def to_float32(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint16:
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32, copy=False)


def widen_scales(scales: np.ndarray) -> np.ndarray:
    """Any of SCALE_TYPES as float32. As in MXFP4, the largest exponent stands for NaN."""
    if scales.dtype != np.int8:
        return to_float32(scales)
    return np.where(scales < 127, ((scales.astype(np.int32) + 127) << 23).view(np.float32), np.float32(np.nan))


def mxfp4_exponents(stored: np.ndarray) -> np.ndarray:
    """MXFP4's scales, given its bytes for them. They are halved, since the table is doubled."""
    return (np.maximum(stored, 1) - 128).view(np.int8)


def to_bfloat16(values: np.ndarray) -> np.ndarray:
    """Round to nearest, ties to even."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def all_finite(values: np.ndarray) -> bool:
    if values.itemsize == 2:  # NumPy's float16 arithmetic is slow: look at the exponent bits
        infinity = 0x7F80 if values.dtype == np.uint16 else 0x7C00
        return bool((values.view(np.uint16) & 0x7FFF).max(initial=0) < infinity)
    return bool(np.isfinite(values).all())
