"""A plan: a flat table of kernel calls, and the buffers that pass activations from one call to the next."""

import struct
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from npgpt.backends.step import MAX_ROWS
from npgpt.kernels import library
from npgpt.kernels.registry import FOLLOW, LEAD
from npgpt.kernels.sets import KernelSet
from npgpt.system.arrays import aligned_zeros


class Buffer:
    """A row of 32-bit values for each token, padded with zeros. It has no memory until `allocate` gives it some."""

    memory: np.ndarray

    def __init__(self, width: int, stride: int) -> None:
        self.width, self.stride = width, stride

    @property
    def values(self) -> np.ndarray:
        return self.memory[:, : self.width]


class Columns(NamedTuple):
    """A buffer, from one of its columns on."""

    buffer: Buffer
    first: int


class Call(NamedTuple):
    kernel: str  # a variant in kernels/registry.py
    arguments: Any  # one of the tuples in kernels/calls.py
    items: np.ndarray  # its first int64 is the number of items, read each time that the call runs
    block: int = 1  # items in a chunk
    parts: int = 1  # chunks for each block of items
    label: str = ""  # what a profile calls it
    work: int = 0  # multiplications for each token
    work_by_slot: int = 0  # and for each slot that it attends to
    weight_bytes: int = 0


def fixed_count(items: int) -> np.ndarray:
    """`Call.items` for a call that always does the same work."""
    return np.array([items], np.int64)


def allocate(calls: Sequence[Call], kept: Collection[Buffer]) -> None:
    """Give each buffer memory from its first use to its last; a `kept` one has it for the whole plan.

    Only buffers of one shape share memory, so that their padding stays zero.
    """
    uses = [_buffers(call) for call in calls]
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    free = defaultdict[tuple[int, int], list[np.ndarray]](list)
    for buffer in kept:
        buffer.memory = aligned_zeros((MAX_ROWS, buffer.stride))
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            if not hasattr(buffer, "memory"):
                spare = free[buffer.width, buffer.stride]  # the last one freed is likeliest to be in the CPU's cache
                buffer.memory = spare.pop() if spare else aligned_zeros((MAX_ROWS, buffer.stride))
        for buffer in buffers:
            if last_use[buffer] == index and buffer not in kept:
                free[buffer.width, buffer.stride].append(buffer.memory)


def _buffers(call: Call) -> list[Buffer]:
    values = (value.buffer if type(value) is Columns else value for value in call.arguments)
    return list(dict.fromkeys(value for value in values if type(value) is Buffer))


class Plan:
    """Calls, linked into the table that the team's leader walks. It keeps alive all that they point to."""

    def __init__(self, calls: Sequence[Call], kernel_set: KernelSet, progress: bool = False) -> None:
        names = [LEAD.variant(), FOLLOW.variant(), *(call.kernel for call in calls)]
        kernels = library.addresses(kernel_set, names, progress)
        self.calls = calls
        self._arguments = np.frombuffer(b"".join([pack(call.arguments) for call in calls]), np.int64)
        rows, arguments = [], self._arguments.ctypes.data
        for call in calls:
            rows.append((kernels[call.kernel], arguments, _address(call.items), call.block, call.parts))
            arguments += 8 * len(call.arguments)
        self._table = np.array(rows, np.int64)
        self.address = self._table.ctypes.data


def pack(arguments: Any) -> bytes:
    """Lay a kernel's arguments out as it reads them, in eight bytes each."""
    kinds = type(arguments).__annotations__.values()
    values = [value if kind in (int, float) else _address(value) for kind, value in zip(kinds, arguments, strict=True)]
    return struct.pack("=" + "".join(["f4x" if kind is float else "q" for kind in kinds]), *values)


def _address(value: np.ndarray | Buffer | Columns | None) -> int:
    if value is None:
        return 0
    if isinstance(value, Columns):
        return _address(value.buffer) + 4 * value.first
    return (value.memory if isinstance(value, Buffer) else value).ctypes.data
