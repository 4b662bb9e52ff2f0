"""Write PyTorch checkpoints without torch, tensor by tensor, at any size. For tests and the full-size runs."""

import math
import pickle
import struct
import zipfile
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

STORAGES = {  # bfloat16 travels as uint16
    **{"float32": "Float", "float16": "Half", "uint16": "BFloat16", "float64": "Double", "bool": "Bool"},
    **{"int64": "Long", "int32": "Int", "int16": "Short", "int8": "Char", "uint8": "Byte"},
}


class Streamed(NamedTuple):
    """A tensor whose values are made as they are written: arrays that add up to its shape, in row-major order."""

    dtype: object
    shape: tuple[int, ...]
    chunks: Iterable[np.ndarray]


def write_torch(path, tensors, legacy=False):
    """Save a dict of arrays, Streamed tensors and further such dicts, as torch.save would.

    Unless `legacy`, `path` may be an open file.
    """
    storages = []
    body = pickle.PROTO + b"\2" + _pickled(tensors, storages, legacy) + pickle.STOP
    if legacy:
        with open(path, "wb") as file:
            for value in 0x1950A86A20F9469CFC6C, 1001, {"protocol_version": 1001, "little_endian": True}:
                pickle.dump(value, file, 2)
            file.write(body)
            pickle.dump([str(key) for key in range(len(storages))], file, 2)
            for tensor in storages:
                file.write(struct.pack("<q", math.prod(tensor.shape)))
                _write_values(file, tensor)
        return
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in ("data.pkl", body), ("byteorder", "little"), ("version", "3\n"):
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for key, tensor in enumerate(storages):
            with archive.open(zipfile.ZipInfo(f"archive/data/{key}"), "w", force_zip64=True) as member:
                _write_values(member, tensor)


def _dtype(tensor):
    return np.dtype(np.uint16 if str(tensor.dtype) == "bfloat16" else tensor.dtype)


def _write_values(file, tensor):
    written = 0
    for chunk in tensor.chunks if isinstance(tensor, Streamed) else [tensor]:
        file.write(np.ascontiguousarray(chunk, _dtype(tensor)).reshape(-1).view(np.uint8).data)
        written += chunk.size
    if written != math.prod(tensor.shape):
        raise ValueError(f"{written} values don't fill the shape {tensor.shape}")


def _plain(value):
    """The opcodes that push a value. Its memo entries are overwritten before they could be read."""
    return pickle.dumps(value, 2)[2:-1]


def _global(module, name):
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items):
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _pickled(value, storages, legacy):
    ordered_dict = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    if isinstance(value, dict):
        items = b"".join(_plain(key) + _pickled(item, storages, legacy) for key, item in value.items())
        return ordered_dict + pickle.MARK + items + pickle.SETITEMS
    if not isinstance(value, np.ndarray | np.generic | Streamed):
        return _plain(value)
    shape = tuple(map(int, value.shape))
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    storage_type = _global("torch", STORAGES[_dtype(value).name] + "Storage")
    fields = str(len(storages)), "cpu", math.prod(shape), *([None] if legacy else [])
    storages.append(value)
    storage = _tuple(_plain("storage"), storage_type, *map(_plain, fields)) + pickle.BINPERSID
    arguments = _tuple(storage, *map(_plain, (0, shape, strides, False)), ordered_dict)
    return _global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE
