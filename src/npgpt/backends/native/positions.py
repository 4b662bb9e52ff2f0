"""The tables by position that attention reads. They are filled only as far as steps reach."""

from collections.abc import Callable

import numpy as np

from npgpt.backends.ops import AttentionSpec, Rotary
from npgpt.system.arrays import aligned_zeros, round_up
from npgpt.weights.format import PANEL

_SLOTS_AT_ONCE = 256


def _rope_lanes(rotary: Rotary, slots: np.ndarray, long: bool = False) -> np.ndarray:
    """RoPE's table as the kernels read it: in whole vectors, and with adjacent pairs' entries doubled."""
    table = rotary.table(slots, long)
    if rotary.adjacent or rotary.dims == 2:
        table = table.repeat(2, axis=2)
        table[:, 1, ::2] *= -1
    lanes = np.zeros((len(slots), 2, round_up(table.shape[2], PANEL)), np.float32)
    lanes[:, 0] = 1
    lanes[..., : table.shape[2]] = table
    return lanes


class PositionTables:
    def __init__(self, slots: int, room: int) -> None:
        """A sequence fills at most so many `slots`, and kernels may read up to `room`."""
        self._slots, self._room, self._ready = slots, room, 0
        self._tables: dict[object, np.ndarray] = {}
        self._sources: list[tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]] = []  # views by slot, and their rows

    def reach(self, count: int) -> None:
        while self._ready < count:
            slots = np.arange(self._ready, min(self._ready + _SLOTS_AT_ONCE, self._slots))
            for table, rows in self._sources:
                table[slots] = rows(slots)
            self._ready += _SLOTS_AT_ONCE

    def rope(self, rotary: Rotary) -> np.ndarray:
        if rotary not in self._tables:
            rows = self._room * (2 if rotary.long_divisors else 1)
            table = self._tables[rotary] = aligned_zeros((rows, *_rope_lanes(rotary, np.arange(1)).shape[1:]))
            self._sources.append((table, lambda slots: _rope_lanes(rotary, slots)))
            if rotary.long_divisors:
                self._sources.append((table[self._slots :], lambda slots: _rope_lanes(rotary, slots, long=True)))
        return self._tables[rotary]

    def query_gains(self, attention: AttentionSpec) -> np.ndarray:
        if attention.query_growth not in self._tables:
            table = self._tables[attention.query_growth] = aligned_zeros((self._room,))
            self._sources.append((table, attention.query_gains))
        return self._tables[attention.query_growth]

    def alibi(self, attention: AttentionSpec) -> np.ndarray:
        if attention not in self._tables:
            table = self._tables[attention] = aligned_zeros((attention.heads, self._room))
            self._sources.append((table.T, lambda slots: attention.alibi_bias(slots).T))
        return self._tables[attention]

    def relative_bias(self, attention: AttentionSpec, buckets: np.ndarray) -> np.ndarray:
        if attention not in self._tables:
            offsets = np.arange(-self._room, self._room)
            self._tables[attention] = np.ascontiguousarray(attention.relative_bias(buckets, offsets))
        return self._tables[attention]
