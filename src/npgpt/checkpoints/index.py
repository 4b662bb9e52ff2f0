"""The index of a sharded checkpoint: which file holds each tensor."""

import re
from pathlib import Path
from typing import Any

from npgpt.checkpoints.tensor import MAX_TENSORS
from npgpt.errors import NpgptError


def is_file_name(name: Any) -> bool:
    """Whether it names a file directly inside a folder, on every system."""
    return isinstance(name, str) and bool(re.fullmatch(r"(?!\.\.?$)[^/\\:]{1,255}", name)) and name.isprintable()


def parse_index(index: Any, path: Path) -> dict[str, str]:
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shards, dict) or not 0 < len(shards) <= MAX_TENSORS:
        raise NpgptError(f"{path} is no index of shards: it needs a weight_map of 1 to {MAX_TENSORS:,} tensors")
    for name, shard in shards.items():
        if not is_file_name(shard):
            raise NpgptError(
                f"{path} puts tensor {name!r:.200} in {shard!r:.200}, which is outside its folder or no file name"
            )
    return shards
