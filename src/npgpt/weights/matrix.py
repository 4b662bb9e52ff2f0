"""Packed matrices. The layout is the same for every instruction set.

Rows are cut into panels of 16, so that a vector's lanes are 16 outputs. A panel runs along the inputs:

    floats   [input][16 rows]
    codes    [block of inputs] of:  [group of 64 inputs][plane][word][16 rows][4 bytes], then the format's fields

A word's byte k holds inputs k, k + 4, k + 8 and so on, from its lowest bits up, as far as it has room. So with 8 bits,
word j holds inputs 4j..4j+3; with 4 bits, it holds 8j..8j+3 in its low nibbles and 8j+4..8j+7 in its high ones.
A field, such as the scales, is [entry][16 rows].

Rows are padded with zeros to a tile of two panels, and inputs to a whole block.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from npgpt.system.arrays import aligned_zeros, ceil_div, round_up
from npgpt.system.topology import interleave
from npgpt.weights.format import FLOAT_TYPES, FORMATS, GROUP, PANEL, TILE, Format, to_bfloat16, to_float32, widen_scales


class Codes(NamedTuple):
    """Weights as small integers, as `Format` explains. Each field is [rows, entries], in the format's type for it."""

    codes: np.ndarray  # uint8 [rows, columns]: a value plus the zero point, or an index into the table
    scales: np.ndarray
    multipliers: np.ndarray | None = None
    mins: np.ndarray | None = None
    zeros: np.ndarray | None = None

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> "Codes":
        return Codes._make(None if each is None else change(each) for each in self)

    @staticmethod
    def join(pieces: Sequence["Codes"]) -> "Codes":
        """The rows of all the pieces."""
        if len(pieces) == 1:
            return pieces[0]
        return Codes._make(None if each[0] is None else np.concatenate(each) for each in zip(*pieces, strict=True))

    def values(self, format: Format) -> np.ndarray:
        """The weights, as float32."""

        def spread(field: str) -> np.ndarray:
            values = widen_scales(getattr(self, field)) if field in ("scales", "mins") else getattr(self, field)
            return values.repeat(format.fields[field].span, axis=1)[:, : self.codes.shape[1]]

        table = np.array(format.table, np.float32)
        values = table[self.codes] if format.table else self.codes - np.float32(format.zero_point)
        if format.offsets == "zeros":
            values -= spread("zeros")
        values *= spread("scales") * spread("multipliers") if format.multipliers else spread("scales")
        if format.offsets == "mins":
            values -= spread("mins") * spread("zeros") if format.multipliers else spread("mins")
        return values


@dataclass(frozen=True)
class InputMap:
    """What a matrix's stored columns meet, where that is not the inputs as they come: x[order] * scale."""

    order: tuple[int, ...]
    scale: tuple[float, ...]


@dataclass(frozen=True)
class Matrix:
    format: Format
    rows: int
    columns: int
    data: np.ndarray  # uint8, of the format's shape
    gain: float = 1.0  # multiplies every weight
    input_map: InputMap | None = None

    @classmethod
    def empty(cls, format: Format, rows: int, columns: int, gain: float = 1.0) -> "Matrix":
        return cls(format, rows, columns, interleave(aligned_zeros(format.shape(rows, columns), np.uint8)), gain)

    @classmethod
    def of_floats(cls, values: np.ndarray) -> "Matrix":
        """Pack float32 or float16 rows."""
        matrix = cls.empty(FORMATS[values.dtype.name], *values.shape)
        matrix.write(0, values)
        return matrix

    @classmethod
    def of_factor(cls, values: np.ndarray) -> "Matrix":
        """Pack an adapter's float32 rows in the shortest type that holds them exactly, and in panels, not tiles."""
        with np.errstate(over="ignore"):
            types = {"bfloat16": to_bfloat16(values), "float16": values.astype(np.float16), "float32": values}
        format = next(FORMATS[name] for name, each in types.items() if np.array_equal(to_float32(each), values))
        shape = ceil_div(len(values), PANEL), values.shape[1], format.block_bytes
        matrix = cls(format, len(values), values.shape[1], aligned_zeros(shape, np.uint8))
        matrix.write(0, types[format.name])
        return matrix

    def write(self, first_row: int, values: np.ndarray | Codes) -> None:
        """Pack rows, from the start of a panel on. Floats must already have the format's type."""
        first = first_row // PANEL
        if isinstance(values, Codes):
            _encode(self.data[first : first + ceil_div(len(values.codes), PANEL)], self.format, values)
        else:
            panels = _panels(values, self.columns)
            self.data[first : first + len(panels)].view(values.dtype)[:] = panels.transpose(0, 2, 1)

    @property
    def scales(self) -> np.ndarray:
        """[rows, entries]"""
        return _field(self.data, self.format, "scales").reshape(len(self.data) * PANEL, -1)[: self.rows]

    @property
    def panel_stride(self) -> int:
        """From one panel to the next, in the format's elements."""
        return self.data.strides[0] // self.format.element_bytes

    def tiles(self, start: int, stop: int) -> "Matrix":
        """Rows from the start of a tile on, sharing this matrix's memory."""
        return replace(self, rows=stop - start, data=self.data[start // PANEL : round_up(stop, TILE) // PANEL])

    def read(self, start: int, stop: int) -> np.ndarray:
        """Rows as float32."""
        rows = self.read_rotated(start, stop)
        return hadamard(rows)[:, : self.columns] if self.format.rotated else rows

    def read_rotated(self, start: int, stop: int) -> np.ndarray:
        """Rows as float32; those of a rotated format stay rotated, in whole groups."""
        blocks = self.data[start // PANEL : ceil_div(stop, PANEL)]
        if self.format.coded:
            rows = _decode(blocks, self.format).values(self.format)
        else:
            rows = to_float32(blocks.view(FLOAT_TYPES[self.format.name])).transpose(0, 2, 1)
        rows = rows.reshape(len(blocks) * PANEL, -1)[start % PANEL :][: stop - start]
        rows = rows if self.format.rotated else rows[:, : self.columns]
        if self.input_map:
            rows = (rows * np.array(self.input_map.scale, np.float32))[:, np.argsort(self.input_map.order)]
        return rows if self.gain == 1 else rows * np.float32(self.gain)


def _panels(values: np.ndarray, columns: int) -> np.ndarray:
    """[panels, 16, columns], padded with zeros."""
    missing = (0, -len(values) % PANEL), (0, columns - values.shape[1])
    if any(after for _, after in missing):
        values = np.pad(values, missing)
    return values.reshape(-1, PANEL, columns)


def _field(blocks: np.ndarray, format: Format, name: str) -> np.ndarray:
    """A view of a field as [panel, row, block, entry]."""
    field = format.fields[name]
    entries = blocks[..., field.start : field.stop].view(field.dtype).reshape(*blocks.shape[:2], -1, PANEL)
    return entries.transpose(0, 3, 1, 2)


def _planes(blocks: np.ndarray, format: Format) -> list[tuple[int, int, np.ndarray]]:
    """Each plane's width, its place in a code, and a view of its words as [panel, row, block, group, word]."""
    words = blocks[..., : format.code_bytes].view(np.uint32).reshape(*blocks.shape[:2], -1, 2 * format.bits, PANEL)
    low, high = format.planes
    planes = np.split(words.transpose(0, 4, 1, 2, 3), [2 * low], axis=-1)
    return [(low, 0, planes[0]), (high, low, planes[1])][: 2 if high else 1]


def _encode(blocks: np.ndarray, format: Format, values: Codes) -> None:
    quads = np.ascontiguousarray(_panels(values.codes, blocks.shape[1] * format.block)).view(np.uint32).ravel()
    for width, place, target in _planes(blocks, format):
        words = quads if width == format.bits else quads >> place & 0x01010101 * (2**width - 1)
        while width < 8:
            pairs = words.view("<u8")
            words, width = (pairs | pairs >> 32 - width).astype(np.uint32), 2 * width
        target[:] = words.reshape(target.shape)
    for name in format.fields:
        target = _field(blocks, format, name)
        target[:] = _panels(getattr(values, name), target[0, 0].size).reshape(target.shape)


def _decode(blocks: np.ndarray, format: Format) -> Codes:
    rows, planes = len(blocks) * PANEL, []
    for width, place, words in _planes(blocks, format):
        quads = [words >> shift & 0x01010101 * (2**width - 1) for shift in range(0, 8, width)]
        planes.append(np.stack(quads, axis=-1).reshape(rows, -1) << place)
    fields = {name: _field(blocks, format, name).reshape(rows, -1) for name in format.fields}
    return Codes(np.ascontiguousarray(reduce(np.bitwise_or, planes)).view(np.uint8), **fields)


_INDEX = np.arange(GROUP)
_HADAMARD = ((-1.0) ** np.bitwise_count(_INDEX[:, None] & _INDEX) / GROUP**0.5).astype(np.float32)


def hadamard(rows: np.ndarray) -> np.ndarray:
    """Pad rows to whole groups, and give each group the Hadamard transform, which is its own inverse.

    It spreads an outlier over its group, so that one scale suits the group.
    """
    if missing := -rows.shape[1] % GROUP:
        rows = np.pad(rows, ((0, 0), (0, missing)))
    return (rows.reshape(-1, GROUP) @ _HADAMARD).reshape(rows.shape)
