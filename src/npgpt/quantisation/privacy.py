"""Keeps the quantiser from showing a file to people who could not read it."""

import os
import stat
from collections.abc import Collection
from pathlib import Path

from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.store import CONFIG, DENSE_WEIGHTS, METADATA_FILES, NESTED_POOLING
from npgpt.errors import InvalidRequest
from npgpt.text.tokenizer_files import POOLING


def is_public(spec: ModelSpec, destination: Path, progress: bool) -> bool:
    """Whether anybody who can reach `destination` can read all of a model's files. It downloads the weights."""
    shared = {destination.resolve(), *destination.resolve().parents}
    for part in spec.sources:
        files = {tensor.file for tensor in part.tensors(progress).values()}
        files |= {part.folder / name for name in (*METADATA_FILES, *DENSE_WEIGHTS)}
        for file in (each.resolve() for each in files if os.path.isfile(each)):
            is_reachable = all(each.stat().st_mode & stat.S_IXOTH for each in set(file.parents) - shared)
            if not (is_reachable and file.stat().st_mode & stat.S_IROTH):
                return False
    return True


def check_links(spec: ModelSpec, copied: Collection[str]) -> None:
    """Refuse to copy a small file that is a link to something else, as one in a cloned repository may be.

    A link to a file of the same name is followed, and so are those of a snapshot in the Hub's cache.
    """
    for part in spec.sources:
        folder = part.folder.resolve()
        blobs = [each.parent / "blobs" for each in folder.parents if each.name == "snapshots"]
        for name in METADATA_FILES:
            if name == CONFIG or (POOLING if name == NESTED_POOLING else name) not in copied:
                continue
            target = Path(os.path.realpath(folder / name))
            if target.is_file() and not target.match(name) and target.parent not in map(Path.resolve, blobs):
                raise InvalidRequest(
                    f"{part.folder / name} is a link to {target}, which quantize would copy into its output. "
                    "If that file is the model's own, put a copy in the link's place; if not, delete the link"
                )
