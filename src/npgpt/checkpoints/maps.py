"""Files that list a checkpoint's tensors but hold none: a shard index, mixlab's weight map, an INT4 map."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from npgpt.checkpoints.source import Listed, Listing
from npgpt.checkpoints.tensor import MAX_TENSORS, is_shape
from npgpt.errors import BadCheckpoint
from npgpt.system.files import read_json

MAX_INDEXED = 400_000  # tensors: GPTQ has twelve for each expert

_LARGEST_SCALE = 1e37  # so that 8 times it is a float32


def is_file_name(name: Any) -> bool:
    """Whether it names a file directly inside a folder, on every system."""
    return isinstance(name, str) and bool(re.fullmatch(r"(?!\.\.?$)[^/\\:]{1,255}", name)) and name.isprintable()


def parse_index(index: Any, path: Path) -> dict[str, str]:
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shards, dict) or not 0 < len(shards) <= MAX_INDEXED:
        raise BadCheckpoint(f"{path} is no index of shards: it needs a weight_map of 1 to {MAX_INDEXED:,} tensors")
    for name, shard in shards.items():
        if not is_file_name(shard):
            raise BadCheckpoint(
                f"{path} puts tensor {name!r:.200} in {shard!r:.200}, which is outside its folder or no file name"
            )
    return shards


class Int4Entry(NamedTuple):
    scale: float
    shape: tuple[int, ...]

    @property
    def dtype(self) -> str:
        return "q4_0" if len(self.shape) == 2 else "float32"


def parse_int4_map(entries: Any, path: Path) -> dict[str, Int4Entry]:
    if not isinstance(entries, dict) or not 0 < len(entries) <= MAX_TENSORS:
        raise BadCheckpoint(f"{path} is no INT4 map: it must give a scale and a shape for 1 to {MAX_TENSORS:,} tensors")
    checked = {}
    for name, entry in entries.items():
        match entry:
            case {"scale": float(scale) | int(scale), "shape": shape} if (
                0 <= scale < _LARGEST_SCALE and is_shape(shape) and all(shape)
            ):
                checked[name] = Int4Entry(float(scale), tuple(shape))
            case _:
                raise BadCheckpoint(f"{path}: tensor {name!r:.200} needs a finite scale, not negative, and a shape")
    return checked


def parse_mixlab_map(entries: Any, path: Path) -> dict[str, tuple[int, ...]]:
    """Return the shapes in mixlab's weight map, by transformers' names."""
    if not isinstance(entries, list) or not 0 < len(entries) <= MAX_TENSORS:
        raise BadCheckpoint(f"{path} is no mixlab weight map: it must be a list of 1 to {MAX_TENSORS:,} tensors")
    shapes = {}
    for number, entry in enumerate(entries):
        match entry:
            case {"hf": str(name), "shape": shape} if is_shape(shape) and name not in shapes:
                shapes[name] = tuple(shape)
            case _:
                raise BadCheckpoint(f'{path}: entry {number} needs an "hf" name that no other has, and a "shape"')
    return shapes


def list_map(path: Path) -> Listing:
    """List the tensors of any kind of map, without looking at the files that it names."""
    content = read_json(path)
    if isinstance(content, list):
        shapes = parse_mixlab_map(content, path)
        return Listing({name: Listed("model.safetensors", shape, "float32") for name, shape in shapes.items()}, [])
    if isinstance(content, dict) and "weight_map" in content:
        match content.get("metadata"):
            case {"total_size": float(size) | int(size)} if 0 < size < 1 << 60:
                total = int(size)
            case _:
                total = 0
        return Listing({name: Listed(shard) for name, shard in parse_index(content, path).items()}, [], total)
    entries = parse_int4_map(content, path)
    return Listing({name: Listed("", each.shape, each.dtype) for name, each in entries.items()}, [])
