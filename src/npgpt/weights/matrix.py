"""Packed matrices. The layout is the same for every instruction set.

Rows are cut into panels of 16, so that a vector's lanes are 16 outputs. A panel runs along the inputs:

    floats   [input][16 rows]
    codes    [group of inputs] of:  words [j][16 rows][4 bytes], then 16 float16 scales
             8 bits: word j holds inputs 4j..4j+3, each as code + 128
             4 bits: word j holds inputs 8j..8j+3 in its low nibbles and 8j+4..8j+7 in its high ones, as code + 8

Rows are padded with zeros to a tile of two panels, and inputs to a whole group.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from npgpt.system.arrays import aligned_zeros, ceil_div, round_up
from npgpt.weights.format import FLOAT_TYPES, GROUP, PANEL, TILE, Format, to_float32


class Codes(NamedTuple):
    """Weights as small integers: weight = code x the scale of its group."""

    codes: np.ndarray  # int8 [rows, columns]
    scales: np.ndarray  # float16 [rows, groups]


@dataclass(frozen=True)
class Matrix:
    format: Format
    rows: int
    columns: int
    data: np.ndarray  # uint8, of the format's shape
    gain: float = 1.0  # multiplies every weight

    @classmethod
    def empty(cls, format: Format, rows: int, columns: int, gain: float = 1.0) -> "Matrix":
        return cls(format, rows, columns, aligned_zeros(format.shape(rows, columns), np.uint8), gain)

    def write(self, first_row: int, values: np.ndarray | Codes) -> None:
        """Pack rows, from the start of a panel on. Floats must already have the format's type."""
        first = first_row // PANEL
        if isinstance(values, Codes):
            self._write_codes(first, values)
        else:
            panels = _panels(values, self.columns)
            self.data[first : first + len(panels)].view(values.dtype)[:] = panels.transpose(0, 2, 1)

    def _write_codes(self, first: int, values: Codes) -> None:
        format, groups = self.format, self.data.shape[1]
        codes = np.add(_panels(values.codes, groups * format.group).view(np.uint8), format.zero_point, order="C")
        words: np.ndarray = codes.view(np.uint32)
        if format.bits == 4:
            words = words[..., 0::2] | words[..., 1::2] << 4
        blocks = self.data[first : first + len(words)]
        target = blocks[..., : -2 * PANEL].view(np.uint32).reshape(len(words), groups, -1, PANEL)
        target[:] = words.reshape(len(words), PANEL, groups, -1).transpose(0, 2, 3, 1)
        blocks[..., -2 * PANEL :].view(np.float16)[:] = _panels(values.scales, groups).transpose(0, 2, 1)

    @property
    def scales(self) -> np.ndarray:
        """float16 [rows, groups]"""
        scales = self.data[..., -2 * PANEL :].view(np.float16).transpose(0, 2, 1)
        return scales.reshape(-1, self.data.shape[1])[: self.rows]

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
            rows = _decode(blocks, self.format)
        else:
            rows = to_float32(blocks.view(FLOAT_TYPES[self.format.name])).transpose(0, 2, 1)
        rows = rows.reshape(len(blocks) * PANEL, -1)[start % PANEL :][: stop - start]
        rows = rows if self.format.rotated else rows[:, : self.columns]
        return rows if self.gain == 1 else rows * np.float32(self.gain)


def _panels(values: np.ndarray, columns: int) -> np.ndarray:
    """[panels, 16, columns], padded with zeros."""
    missing = (0, -len(values) % PANEL), (0, columns - values.shape[1])
    if any(after for _, after in missing):
        values = np.pad(values, missing)
    return values.reshape(-1, PANEL, columns)


def _decode(blocks: np.ndarray, format: Format) -> np.ndarray:
    words = blocks[..., : -2 * PANEL].view(np.uint32).reshape(*blocks.shape[:2], -1, PANEL).transpose(0, 3, 1, 2)
    if format.bits == 4:
        words = np.stack([words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F], axis=-1).reshape(*words.shape[:3], -1)
    codes = np.ascontiguousarray(words).view(np.uint8) - np.float32(format.zero_point)
    return codes * blocks[..., -2 * PANEL :].view(np.float16).astype(np.float32).transpose(0, 2, 1)[..., None]


_INDEX = np.arange(GROUP)
_HADAMARD = ((-1.0) ** np.bitwise_count(_INDEX[:, None] & _INDEX) / GROUP**0.5).astype(np.float32)


def hadamard(rows: np.ndarray) -> np.ndarray:
    """Pad rows to whole groups, and give each group the Hadamard transform, which is its own inverse.

    It spreads an outlier over its group, so that one scale suits the group.
    """
    if missing := -rows.shape[1] % GROUP:
        rows = np.pad(rows, ((0, 0), (0, missing)))
    return (rows.reshape(-1, GROUP) @ _HADAMARD).reshape(rows.shape)
