"""PyTorch's .bin and .pth files, zip and legacy, without torch."""

import io
import math
import struct
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from npgpt.checkpoints.identity import check_unchanged, identify
from npgpt.checkpoints.readers.unpickle import BadPickle, unpickle
from npgpt.checkpoints.tensor import FileTensor, LazyTensor, is_count, is_shape, numpy_type, peek, truncated
from npgpt.errors import BadCheckpoint
from npgpt.system.files import reading

MAX_PICKLE_BYTES = 16 << 20
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

_SPAN_BYTES = 4 << 20  # read at once, of a view that skips most of what it spans
_WRAPPERS = ("model", "state_dict", "model_state_dict", "module")  # keys under which a trainer saves the weights


class _View(LazyTensor):
    """Part of a storage, which is a tensor of one axis. The first element and the strides count elements."""

    def __init__(self, storage: Any, first: Any, shape: Any, strides: Any, *_: Any) -> None:
        has_strides = is_shape(shape) and len(strides) == len(shape) and all(map(is_count, strides))
        if not (isinstance(storage, FileTensor) and is_count(first) and has_strides):
            raise BadPickle("a tensor's storage, offset, shape or strides are not valid")
        count, (elements,) = math.prod(shape), storage.shape
        if count and (count > elements or first + _span(shape, strides) > elements):
            raise BadPickle(f"a tensor of shape {list(shape)} reaches outside its {elements:,} stored elements")
        self.file, self.dtype, self.shape = storage.file, storage.dtype, tuple(shape)
        self._storage, self._first = storage, first
        self._strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))

    def rows(self, start: int, stop: int) -> np.ndarray:
        shape, strides = self.shape or (1,), self._strides or (0,)
        wanted = range(shape[0])[start:stop]
        return self._gather(self._first + wanted.start * strides[0], (len(wanted), *shape[1:]), strides)

    def _gather(self, first: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
        dtype, span = numpy_type(self.dtype), _span(shape, strides)
        if 0 in shape:
            return np.empty(shape, dtype)
        if span <= max(math.prod(shape), _SPAN_BYTES // dtype.itemsize):
            values = self._storage.rows(first, first + span)
            return np.ascontiguousarray(np.ndarray(shape, dtype, values, 0, [s * dtype.itemsize for s in strides]))
        axis = max(range(len(shape)), key=lambda at: (shape[at] - 1) * strides[at])
        half = shape[axis] // 2
        parts = [
            self._gather(first + skipped * strides[axis], (*shape[:axis], size, *shape[axis + 1 :]), strides)
            for skipped, size in ((0, half), (half, shape[axis] - half))
        ]
        return np.concatenate(parts, axis)


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Inert:
    """Stands in for an object that a checkpoint holds beside its tensors."""

    def __init__(self, *_: Any) -> None:
        pass


def _tensor_with_state(rebuild: Any, _type: Any, arguments: Any, _state: Any) -> _View:
    if rebuild is not _View or type(arguments) is not tuple:
        raise BadPickle("it has a kind of tensor that is not dense")
    return _View(*arguments[:4])


_STORAGES = {
    **{"Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Double": "float64", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
}
_XTTS_CLASSES = (
    *(f"TTS.tts.configs.xtts_config.{name}" for name in ("XttsConfig", "XttsArgs", "XttsAudioConfig")),
    *(f"TTS.tts.models.xtts.{name}" for name in ("XttsArgs", "XttsAudioConfig")),
    "TTS.config.shared_configs.BaseDatasetConfig",
)
_BUILTINS = ("set", "frozenset", "bytes", "bytearray", "complex", "range", "xrange", "dict", "list", "int", "long")
_TRAINING_STATE = (  # what trainers save beside the weights: settings, schedules and the states of random generators
    *(f"{module}.{name}" for module in ("builtins", "__builtin__") for name in _BUILTINS),
    *(f"torch.{name}" for name in ("Size", "device", "Tensor", *_STORAGES.values())),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray", "_codecs.encode", "collections.Counter", "argparse.Namespace"),
    *(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
)
_NAMES: dict[str, Any] = {
    "collections.OrderedDict": lambda: {},
    "collections.defaultdict": lambda *_: {},
    "torch._utils._rebuild_tensor_v2": _View,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_state,
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    **dict.fromkeys((*_XTTS_CLASSES, *_TRAINING_STATE), Inert),
}


def _storage(path: Path, storages: dict[str, FileTensor], reference: Any) -> FileTensor:
    """Find or add the storage that a pickle refers to. Its offset is set once the whole pickle has been read."""
    match reference:
        case ("storage", str(dtype), str(key), _, elements, *view) if (
            dtype in _STORAGES.values() and is_count(elements) and view in ([], [None]) and len(key) < 256
        ):
            storage = storages.get(key) or storages.setdefault(key, FileTensor(path, dtype, (elements,), -1))
            if (storage.dtype, storage.shape) == (dtype, (elements,)):
                return storage
    raise BadPickle("it describes a storage in a way that is not valid")


def read_pickle(path: Path) -> Any:
    """Read what was saved, with a LazyTensor for each tensor. A hostile file's containers may contain themselves."""
    identity = identify(path)
    start, size = peek(path)
    try:
        with reading(path, BadCheckpoint) as file:
            saved = (_read_zip if start.startswith(b"PK") else _read_legacy)(file, path, size)
    except BadPickle as error:
        raise BadCheckpoint(f"{path} can't be read as a PyTorch checkpoint: {error}") from error
    check_unchanged(path, identity)
    return saved


def read_state_dict(path: Path) -> dict[str, LazyTensor]:
    saved = read_pickle(path)
    if isinstance(saved, dict):
        saved = next((saved[key] for key in _WRAPPERS if isinstance(saved.get(key), dict)), saved)
        if found := {key: each for key, each in saved.items() if type(key) is str and isinstance(each, LazyTensor)}:
            return found
    raise BadCheckpoint(f"{path} holds no state dict (tensors by name)")


class _Directory:
    """The file as `zipfile` sees it, which reads at once a directory of whatever size the archive claims."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell

    def read(self, count: int = -1) -> bytes:
        if count > MAX_PICKLE_BYTES:
            raise ValueError(f"its directory is over the limit of {MAX_PICKLE_BYTES:,} bytes")
        return self._file.read(count)


def _read_zip(file: BinaryIO, path: Path, size: int) -> Any:
    try:
        with zipfile.ZipFile(_Directory(file)) as archive:
            members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error) as error:
        raise BadPickle(f"it is truncated or damaged ({error!s:.100}); download it again") from error

    def place(name: str, nbytes: int = 0) -> int:
        """Find where a member's bytes start. Its own header's extra field is longer than the directory says."""
        if (member := members.get(name)) is None or member.file_size < nbytes:
            raise BadPickle(f"its member {name!r} is missing or too short")
        if member.compress_type != zipfile.ZIP_STORED:
            raise BadPickle(f"its member {name!r} is compressed, which torch.save never does")
        file.seek(min(max(member.header_offset, 0), size))
        if len(header := file.read(30)) < 30 or not header.startswith(b"PK\3\4"):
            raise BadPickle(f"its member {name!r} is damaged")
        offset = file.tell() + sum(struct.unpack("<HH", header[26:]))
        if offset + member.file_size > size:
            raise truncated(path, offset + member.file_size, size)
        return offset

    def read(name: str) -> bytes:
        file.seek(place(name))
        if members[name].file_size > MAX_PICKLE_BYTES:
            raise BadPickle(f"its member {name!r} is over the limit of {MAX_PICKLE_BYTES:,} bytes")
        return file.read(members[name].file_size)

    if "byteorder" in members and read("byteorder") != b"little":
        raise BadPickle("it is not little-endian")
    storages: dict[str, FileTensor] = {}
    saved = unpickle(io.BytesIO(read("data.pkl")), _NAMES, partial(_storage, path, storages))
    for key, storage in storages.items():
        storage.offset = place(f"data/{key}", storage.nbytes)
    return saved


def _read_legacy(file: BinaryIO, path: Path, size: int) -> Any:
    """Read the legacy format: five pickles, then each storage as a 64-bit count of elements and its bytes."""
    storages: dict[str, FileTensor] = {}
    data, refer = io.BytesIO(file.read(min(size, MAX_PICKLE_BYTES))), partial(_storage, path, storages)
    if unpickle(data, _NAMES, refer) != LEGACY_MAGIC:
        raise BadPickle("it does not start with torch's magic number")
    _, system, saved, keys = (unpickle(data, _NAMES, refer) for _ in range(4))
    if not isinstance(system, dict) or system.get("little_endian") is not True:
        raise BadPickle("it is not little-endian")
    if not isinstance(keys, list) or not all(type(key) is str for key in keys) or set(keys) != set(storages):
        raise BadPickle("its list of storages does not match its tensors")
    end = data.tell()
    for key in keys:
        storage = storages[key]
        storage.offset, end = end + 8, end + 8 + storage.nbytes
        if end > size:
            raise truncated(path, end, size)
        file.seek(storage.offset - 8)
        if int.from_bytes(file.read(8), "little") != storage.shape[0]:
            raise BadPickle(f"its storage {key!r} is not as long as its pickle says")
    return saved
