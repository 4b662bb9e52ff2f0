"""A GGUF file's settings and table of tensors.

`gguf.GGUFReader` maps the file, believes the counts in it and makes an array for every token. This reads only the
header, through a function that may fetch it from the Hub, and checks each count first.
"""

import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from npgpt.checkpoints.tensor import MAX_TENSORS, is_shape, truncated
from npgpt.errors import BadCheckpoint, import_extra
from npgpt.system.files import refuse_lfs_pointer

MAX_HEADER_BYTES = 64 << 20
MAX_VALUES = 4_000_000  # in all the settings

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # type -> struct's code
_STRING, _ARRAY = 8, 9


class TensorInfo(NamedTuple):
    kind: str  # "F16", "Q4_0", ...
    shape: tuple[int, ...]  # [out, in]: the file lists sizes the other way round
    offset: int
    nbytes: int


class Header(NamedTuple):
    settings: dict[str, Any]
    entries: dict[str, TensorInfo]


class _Cursor:
    def __init__(self, path: Path, size: int, read: Callable[[int, int], bytes]) -> None:
        self.path, self.position = path, 0
        self._size, self._read, self._data, self._values = size, read, bytearray(), 0

    def take(self, count: int) -> bytearray:
        start, end = self.position, self.position + count
        if end > len(self._data):
            if end > self._size:
                raise truncated(self.path, end, self._size)
            if end > MAX_HEADER_BYTES:
                raise BadCheckpoint(f"{self.path} has a header over the limit of {MAX_HEADER_BYTES:,} bytes")
            self._data += self._read(len(self._data), min(2 * end + (1 << 20), self._size) - len(self._data))
            if end > len(self._data):
                raise truncated(self.path, end, len(self._data))
        self.position = end
        return self._data[start:end]

    def integer(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def value(self) -> Any:
        kind = self.integer(4)
        return self._list(self.integer(4), self.integer(8)) if kind == _ARRAY else self._list(kind, 1)[0]

    def _strings(self, count: int) -> list[str]:
        """The same as calling `string` so often, but quick for those that are already read: a vocabulary has many."""
        strings, data, at = [], self._data, self.position
        for _ in range(count):
            end = at + 8 + int.from_bytes(data[at : at + 8], "little")
            if end <= len(data):
                strings.append(data[at + 8 : end].decode(errors="replace"))
                at = end
            else:
                self.position = at
                strings.append(self.string())
                at = self.position
        self.position = at
        return strings

    def _list(self, kind: int, count: int) -> list[Any]:
        self._values += count + 1
        if self._values > MAX_VALUES:
            raise BadCheckpoint(f"{self.path} is damaged, or has more than {MAX_VALUES:,} values in its header")
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise BadCheckpoint(f"{self.path} has a setting of type {kind}, which npgpt does not read")
        layout = f"<{count}{_NUMBERS[kind]}"
        return list(struct.unpack(layout, self.take(struct.calcsize(layout))))


def read_header(path: Path, size: int, read: Callable[[int, int], bytes]) -> Header:
    """Parse a header through `read(offset, count)`. The caller checks that the tensors end within the file."""
    refuse_lfs_pointer(read(0, 64), path)
    cursor = _Cursor(path, size, read)
    if cursor.take(4) != b"GGUF":
        raise BadCheckpoint(f"{path} is not a GGUF file")
    if (version := cursor.integer(4)) not in (2, 3):
        raise BadCheckpoint(f"{path} is GGUF version {version}; npgpt reads little-endian versions 2 and 3")
    tensors, count = cursor.integer(8), cursor.integer(8)
    if max(tensors, count) > MAX_TENSORS:
        raise BadCheckpoint(f"{path} is damaged, or has more than {MAX_TENSORS:,} tensors or settings")
    settings = {cursor.string(): cursor.value() for _ in range(count)}
    entries = dict(_entry(cursor) for _ in range(tensors))
    alignment = settings.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or len(entries) < tensors:
        raise BadCheckpoint(f"{path} is damaged: its alignment is not valid, or two tensors have one name")
    start = cursor.position + -cursor.position % alignment
    return Header(settings, {name: each._replace(offset=start + each.offset) for name, each in entries.items()})


def _entry(cursor: _Cursor) -> tuple[str, TensorInfo]:
    gguf = import_extra("gguf", "gguf")
    name, rank = cursor.string(), cursor.integer(4)
    where = f"{cursor.path}: tensor {name!r:.200}"
    if not 1 <= rank <= 4:
        raise BadCheckpoint(f"{where} has {rank} axes")
    shape = tuple(cursor.integer(8) for _ in range(rank))[::-1]
    number, offset = cursor.integer(4), cursor.integer(8)
    if number not in gguf.GGML_QUANT_SIZES:
        raise BadCheckpoint(f"{where} has the type {number}, which this version of the gguf package does not know")
    block, block_bytes = gguf.GGML_QUANT_SIZES[number]
    kind = gguf.GGMLQuantizationType(number).name
    if not is_shape(shape) or 0 in shape or shape[-1] % block:
        raise BadCheckpoint(f"{where} has the shape {list(shape)}, which {kind} can't hold")
    return name, TensorInfo(kind, shape, offset, math.prod(shape) // block * block_bytes)
