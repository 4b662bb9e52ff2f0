"""The table of a safetensors file: a 64-bit length, that much JSON, then the data.

The safetensors library gives no offsets, needs another package for bfloat16, and refuses mixlab's padding.
"""

from pathlib import Path
from typing import Any

import numpy as np

from npgpt.checkpoints.identity import check_unchanged, identify
from npgpt.checkpoints.tensor import MAX_TENSORS, FileTensor, check_extents, is_count, is_shape, peek, read_array
from npgpt.errors import BadCheckpoint
from npgpt.system.files import decode_json

MAX_HEADER_BYTES = 16 << 20

DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
}


def read_table(path: Path) -> dict[str, FileTensor]:
    """Read a file's tensors by name. Each lies within the file, and overlaps no other."""
    identity = identify(path)
    start, size = peek(path)
    length = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{":
        raise BadCheckpoint(f"{path} is not a safetensors file, or is truncated: download it again")
    if length > MAX_HEADER_BYTES:
        raise BadCheckpoint(f"{path} claims a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    table = parse_header(path, size, read_array(path, 8, np.dtype(np.uint8), length).tobytes())
    check_unchanged(path, identity)
    return table


def parse_header(path: Path, size: int, text: bytes) -> dict[str, FileTensor]:
    header = decode_json(text, f"the header of {path}")
    if not isinstance(header, dict) or len(header) > MAX_TENSORS:
        raise BadCheckpoint(f"the header of {path} must be an object of at most {MAX_TENSORS:,} tensors")
    header.pop("__metadata__", None)
    entries = {name: _entry(path, name, fields, 8 + len(text)) for name, fields in header.items()}
    check_extents(path, size, entries)
    return entries


def _entry(path: Path, name: str, fields: Any, data_start: int) -> FileTensor:
    where = f"{path}: tensor {name!r:.200}"
    match fields:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [start, end]} if (
            is_shape(shape) and is_count(start) and is_count(end)
        ):
            if dtype not in DTYPES:
                raise BadCheckpoint(f"{where} has the type {dtype!r:.40}; npgpt reads {', '.join(DTYPES)}")
            entry = FileTensor(path, DTYPES[dtype], tuple(shape), data_start + start)
            if end - start != entry.nbytes:
                raise BadCheckpoint(f"{where} has {end - start:,} bytes, but {dtype} {shape} takes {entry.nbytes:,}")
            return entry
    raise BadCheckpoint(f"{where} has no valid dtype, shape and data_offsets")
