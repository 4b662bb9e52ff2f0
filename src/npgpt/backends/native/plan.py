"""A plan: a flat table of kernel calls, and everything that they point to."""

import struct
from typing import Any, NamedTuple

import numpy as np

from npgpt.kernels import library
from npgpt.kernels.calls import ROW_FIELDS
from npgpt.kernels.sets import KernelSet


class Call(NamedTuple):
    kernel: str
    arguments: Any  # one of the tuples in kernels/calls.py
    items: int  # the address of the number of items
    block: int  # items in a chunk
    parts: int
    label: str = ""  # what a profile calls it
    work: int = 0  # multiplications for each token
    work_by_slot: int = 0  # and for each slot that it attends to
    weight_bytes: int = 0


def pack(arguments: Any) -> bytes:
    """Each argument takes eight bytes."""
    kinds = type(arguments).__annotations__.values()
    return struct.pack("=" + "".join("f4x" if kind is float else "q" for kind in kinds), *arguments)


class Plan:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.table = np.empty((0, ROW_FIELDS), np.int64)
        self._owned: list[np.ndarray] = []

    def hold(self, array: np.ndarray | None) -> Any:
        """An array's address, which stays valid as long as the plan lives."""
        if array is None:
            return 0
        self._owned.append(array)
        return array.ctypes.data

    def link(self, kernel_set: KernelSet, progress: bool = False) -> None:
        """Make the table, compiling what the cache lacks."""
        kernels = library.addresses(kernel_set, ["lead", "follow", *(call.kernel for call in self.calls)], progress)
        packed = [pack(call.arguments) for call in self.calls]
        places = self.hold(np.frombuffer(b"".join(packed), np.int64).copy()) + np.cumsum([0, *map(len, packed)])
        rows = [
            (kernels[call.kernel], place, call.items, call.block, call.parts)
            for call, place in zip(self.calls, places, strict=False)
        ]
        self.table = np.array(rows, np.int64)
