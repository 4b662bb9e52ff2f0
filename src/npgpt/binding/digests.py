"""Finds damage in a quantised folder by the SHA-256 digests in its manifest."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from npgpt.checkpoints.identity import SECOND, current_digests, forget_digests, identify, is_on_read_only_mount
from npgpt.checkpoints.store import QUANTISED, list_files
from npgpt.errors import BadCheckpoint
from npgpt.system.checks import short_repr

_SEAL_NS = 60 * SECOND  # by which a sealed file is older than its manifest


def verify(folder: Path, digests: Mapping[str, str], *, read_all: bool = True, threads: int = 1) -> None:
    """Check each file. Without `read_all`, read only those that are new to this machine or have changed."""
    found = current_digests(folder, digests.keys() & list_files(folder), read_all=read_all, threads=threads)
    for name, expected in digests.items():
        if found.get(name) != expected:
            forget_digests(folder)  # the fault may have been in reading
            fault = "has changed" if name in found else "is missing"
            raise BadCheckpoint(
                f"{folder} is damaged: {short_repr(name)} {fault}. Copy or make the folder again. "
                f'If you changed it on purpose, set its entry under "digests" in {QUANTISED} to null'
            )


def verify_on_load(folder: Path, manifest: Mapping[str, Any], threads: int = 1) -> None:
    """Check each file, but for those on a read-only mount whose size and time are as the quantiser left them."""
    sealed = {name for name in list_files(folder) if _is_sealed(folder, name, manifest)}
    unsealed = {name: each for name, each in manifest["digests"].items() if name not in sealed}
    verify(folder, unsealed, read_all=False, threads=threads)


def seal(folder: Path, names: Iterable[str]) -> None:
    """Record in the files' times that they have just been hashed: date each a fixed span before the manifest.

    Such a record goes with the folder into an image, needs no cache, and leaves the folder's bytes reproducible.
    A write breaks it, as does a copy that doesn't keep times.
    """
    with suppress(OSError):  # an unsealed file is just hashed
        made = (folder / QUANTISED).stat().st_mtime_ns // SECOND * SECOND
        os.utime(folder / QUANTISED, ns=(made, made))
        for name in names:
            os.utime(folder / name, ns=(made, made - _SEAL_NS))


def _is_sealed(folder: Path, name: str, manifest: Mapping[str, Any]) -> bool:
    if name not in manifest["sizes"] or not is_on_read_only_mount(folder / name):
        return False
    file, made = identify(folder / name), identify(folder / QUANTISED)
    return bool(file and made and file.size == manifest["sizes"][name] and file.mtime_ns == made.mtime_ns - _SEAL_NS)
