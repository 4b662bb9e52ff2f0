"""A plan: a flat table of kernel calls, and the buffers that pass activations from one call to the next."""

import struct
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from npgpt.kernels import library
from npgpt.kernels.calls import ROW_FUSED, FloatRows
from npgpt.kernels.registry import FOLLOW, LEAD
from npgpt.kernels.sets import KernelSet
from npgpt.system.arrays import aligned_zeros, round_up
from npgpt.weights.format import GROUP, PANEL, TILE

_LONG = 10**6


class Buffer:
    """A row of 32-bit values for each token, padded with zeros. It has no memory until `allocate` gives it some."""

    memory: np.ndarray

    def __init__(self, width: int, stride: int, rows: int) -> None:
        self.rows, self.width, self.stride = self.shape = rows, width, stride

    @property
    def values(self) -> np.ndarray:
        return self.memory[:, : self.width]


def activations(width: int, rows: int) -> Buffer:
    """A new buffer of float32 rows.

    A row has room for a whole tile after any column. Its stride is never a power of two, which would crowd the CPU's
    cache.
    """
    return Buffer(width, round_up(width, GROUP) + TILE + PANEL, rows)


class Columns(NamedTuple):
    """A buffer, from one of its columns on."""

    buffer: Buffer
    first: int


class Streams(NamedTuple):
    """Where a matmul's threads begin to read: spread evenly over `span` bytes, and again `half` further on."""

    address: int = 0
    span: int = 0
    half: int = 0


class Call(NamedTuple):
    kernel: str  # a variant in kernels/registry.py
    arguments: Any  # one of the tuples in kernels/calls.py
    items: np.ndarray  # its first int64 is the number of items, read each time that the call runs
    block: int = 1  # items in a chunk
    parts: int = 1  # chunks for each block of items
    by_part: bool = False  # whether a thread goes through one part's items, and not through one block's parts
    label: str = ""  # what a profile calls it
    work: int = 0  # multiplications for each token
    nanoseconds: int = _LONG  # that an item takes one core, roughly: a short call is not worth all the threads
    weight_bytes: int = 0
    streams: Streams | None = None
    fused: tuple["Call", ...] = ()  # run on each chunk right after this one, while its data is in the CPU's cache

    def given(self, **arguments: Any) -> "Call":
        """This call, with some of its arguments replaced."""
        return self._replace(arguments=self.arguments._replace(**arguments))

    def fuse(self, other: "Call") -> "Call":
        """Add a call whose every chunk needs only the same chunk of this one."""
        return self._replace(
            fused=(*self.fused, other),
            label=self.label if other.label in self.label else f"{self.label} + {other.label}",
            work=self.work + other.work,
            nanoseconds=self.nanoseconds + other.nanoseconds,
            weight_bytes=self.weight_bytes + other.weight_bytes,
        )


def fixed_count(items: int) -> np.ndarray:
    """`Call.items` for a call that always does the same work."""
    return np.array([items], np.int64)


class CallList:
    """The calls of a plan while it is recorded, and which of them makes each buffer."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.calls: list[Call] = []
        self.makers: dict[Buffer, int] = {}  # the last call that writes each buffer
        self.sealed: set[Buffer] = set()  # that may change between calls, so that no reader may join their maker
        self._constants: dict[tuple[float, int], np.ndarray] = {}

    def add(self, call: Call, out: Buffer | None = None, fuse: bool = False) -> None:
        self.calls.append(self.calls.pop().fuse(call) if fuse else call)
        if out:
            self.makers[out] = len(self.calls) - 1

    def by_rows(self, kernel: str, arguments: Any, rows: np.ndarray, width: int, label: str) -> Call:
        """A call of a kernel that works token by token, on so many values of each."""
        return Call(kernel, arguments, rows, 4 if self.threads <= 4 else 1, label=label, nanoseconds=width // 4)

    def vector(self, values: np.ndarray | None, size: int, default: float = 0, spare: int = 0) -> np.ndarray:
        """`size` float32 values, or several runs of them, padded with zeros to whole groups and by `spare` or more."""
        padded = round_up(size + spare, GROUP)
        if values is not None:
            values = np.pad(values.reshape(-1, size), ((0, 0), (0, padded - size))).ravel() if padded > size else values
            return np.ascontiguousarray(values, np.float32)
        if (default, size) not in self._constants:
            self._constants[default, size] = aligned_zeros((round_up(size + TILE, GROUP),))
            self._constants[default, size][:size] = default
        return self._constants[default, size]


def allocate(calls: Sequence[Call], kept: Collection[Buffer]) -> None:
    """Give each buffer memory from its first use to its last; a `kept` one has it for the whole plan.

    Only buffers of one shape share memory, so that their padding stays zero.
    """
    uses = [_buffers(call) for call in calls]
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    free = defaultdict[tuple[int, int, int], list[np.ndarray]](list)
    for buffer in kept:
        buffer.memory = aligned_zeros((buffer.rows, buffer.stride))
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            if not hasattr(buffer, "memory"):
                spare = free[buffer.shape]  # the last one freed is likeliest to be in the CPU's cache
                buffer.memory = spare.pop() if spare else aligned_zeros((buffer.rows, buffer.stride))
        for buffer in buffers:
            if last_use[buffer] == index and buffer not in kept:
                free[buffer.shape].append(buffer.memory)


def _buffers(call: Call) -> list[Buffer]:
    arguments = (value for each in (call, *call.fused) for value in each.arguments)
    values = (value.buffer if type(value) is Columns else value for value in arguments)
    return list(dict.fromkeys(value for value in values if type(value) is Buffer))


class Plan:
    """Calls, linked into the table that the team's leader walks. It keeps alive all that they point to."""

    def __init__(self, calls: Sequence[Call], kernel_set: KernelSet, progress: bool = False) -> None:
        self.calls = calls
        rows = [*calls, *(fused for call in calls for fused in call.fused)]
        kernels = library.addresses(kernel_set, [LEAD.name, FOLLOW.name, *(row.kernel for row in rows)], progress)
        packed = [pack(row.arguments) for row in rows]
        self._arguments = np.frombuffer(b"".join(packed), np.int64)
        fields, arguments = [], self._arguments.ctypes.data
        for row, own, upcoming in zip(rows, packed, chain(_upcoming_streams(calls), repeat(Streams())), strict=False):
            cut = row.items.ctypes.data, row.block, row.parts, row.by_part, row.nanoseconds
            fields.append((kernels[row.kernel], arguments, *cut, *upcoming, 0))
            arguments += len(own)
        self._table = np.array(fields, np.int64)
        self.address = self._table.ctypes.data
        spare = len(calls)
        for index, call in enumerate(calls):
            for _ in call.fused:
                self._table[index, ROW_FUSED] = self.address + spare * self._table.strides[0]
                index, spare = spare, spare + 1


def _upcoming_streams(calls: Sequence[Call]) -> list[Streams]:
    """For each call, the weights that are read next: after the last, those of the next step."""
    upcoming = [next((call.streams for call in calls if call.streams), Streams())]
    for call in reversed(calls[1:]):
        upcoming.append(call.streams or upcoming[-1])
    return upcoming[::-1]


def struct_format(arguments_type: type, integer: str = "q") -> str:
    """How a kernel's arguments lie in memory: in eight bytes each, and as many for a stride."""
    kinds = arguments_type.__annotations__.values()
    return "=" + "".join(["f4x" if kind is float else integer * (1 + (kind is FloatRows)) for kind in kinds])


def pack(arguments: Any) -> bytes:
    """Lay a kernel's arguments out as it reads them."""
    values: list[float] = []
    for kind, value in zip(type(arguments).__annotations__.values(), arguments, strict=True):
        values += [value] if kind in (int, float) else _locate(value)[: 1 + (kind is FloatRows)]
    return struct.pack(struct_format(type(arguments)), *values)


def _locate(value: np.ndarray | Buffer | Columns | None) -> tuple[int, int]:
    """Its address, and the floats from one row to the next."""
    if value is None:
        return 0, 0
    if isinstance(value, Columns):
        return _locate(value.buffer.memory[:, value.first :])
    array = value.memory if isinstance(value, Buffer) else value
    return array.ctypes.data, array.strides[0] // 4
