"""Tells whether a file is still the same: by its status while that holds, and else by its SHA-256 digest.

A record in the cache keeps the digests of a folder's files, so that a warm start reads none of them.
"""

import ctypes
import hashlib
import json
import os
import stat
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, Self

from npgpt.errors import BadCheckpoint, NpgptError
from npgpt.system.files import atomic_write, cache_home, read_bytes, read_json, reading

SECOND = 10**9

_TEXT_FILES = ".json", ".txt", ".jinja"  # whose line ends git may change
_BAD_RECORD = NpgptError, LookupError, TypeError, ValueError, AttributeError


class Identity(NamedTuple):
    """What changes when a file is written to or replaced. Only the first two survive a copy into an image."""

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int

    @classmethod
    def of(cls, file: Path | int) -> Self:
        status = os.stat(file)
        changed = status.st_ctime_ns
        if sys.platform == "win32" and stat.S_ISREG(status.st_mode):
            changed = _windows_change_time(file)
        return cls(status.st_size, status.st_mtime_ns, changed, status.st_ino)

    def has_size_and_time(self, other: Self) -> bool:
        """Whether it has another's size and time, or that time in whole seconds, as an image's layer keeps it."""
        return self.size == other.size and self.mtime_ns in (other.mtime_ns, other.mtime_ns // SECOND * SECOND)


if sys.platform == "win32":
    import msvcrt
    from ctypes.wintypes import HANDLE

    _SHARE_ALL, _OPEN_EXISTING, _BASIC_INFO = 7, 3, 0
    _kernel32 = ctypes.WinDLL("kernel32")
    _kernel32.CreateFileW.restype = HANDLE

    def _windows_change_time(file: Path | int) -> int:
        """Return a file's ChangeTime, or 0 if it has none. `st_ctime` is its creation there, which no write moves."""
        info = (ctypes.c_int64 * 5)()  # a FILE_BASIC_INFO
        with ExitStack() as stack:
            if isinstance(file, int):
                handle = HANDLE(msvcrt.get_osfhandle(file))
            else:
                handle = HANDLE(_kernel32.CreateFileW(str(file), 0, _SHARE_ALL, None, _OPEN_EXISTING, 0, None))
                stack.callback(_kernel32.CloseHandle, handle)
            _kernel32.GetFileInformationByHandleEx(handle, _BASIC_INFO, info, ctypes.sizeof(info))
        return info[3] * 100


def identify(path: Path) -> Identity | None:
    try:
        return Identity.of(path)
    except OSError:
        return None


def check_unchanged(path: Path, identity: Identity | None) -> None:
    """Refuse a file that is not as it was. Called after a read, this vouches for what was read."""
    if identity is not None and identify(path) != identity:
        raise BadCheckpoint(f"{path} was changed or replaced while it was being read: load the model again")


def is_on_read_only_mount(path: Path) -> bool:
    try:
        return bool(os.statvfs(path).f_flag & os.ST_RDONLY)
    except (OSError, AttributeError):  # Windows has no statvfs
        return False


def digest(path: Path) -> str:
    if path.suffix in _TEXT_FILES:
        return hashlib.sha256(read_bytes(path, error_type=BadCheckpoint).replace(b"\r\n", b"\n")).hexdigest()
    with reading(path, BadCheckpoint) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def current_digests(folder: Path, names: Iterable[str], *, read_all: bool = False, threads: int = 1) -> dict[str, str]:
    """Return the digests of those files that exist, reading only the ones that have changed since they were recorded.

    On a read-only mount, whose inodes are not those of the image's build, the size and the time decide.
    """
    recorded = _read_record(folder)
    found, stale = {}, {}
    for name in names:
        path = folder / name
        if (now := identify(path)) is None:
            continue
        if name in recorded and not read_all:
            then, found[name] = recorded[name]
            if now == then or (now.has_size_and_time(then) and is_on_read_only_mount(path)):
                continue
        stale[name] = now
    with ThreadPoolExecutor(threads, "npgpt-hash") as pool:
        found.update(zip(stale, pool.map(digest, (folder / name for name in stale)), strict=True))
    for name, now in stale.items():
        check_unchanged(folder / name, now)
    if stale:
        _write_record(folder, recorded | {name: (now, found[name]) for name, now in stale.items()})
    return found


def forget_digests(folder: Path) -> None:
    with suppress(OSError):
        _record_file(folder).unlink()


def prune_records() -> None:
    """Delete the records of folders that are gone."""
    for record in (cache_home() / "verified").glob("[!.]*"):
        with suppress(*_BAD_RECORD):
            if os.path.isdir(read_json(record)["folder"]):
                continue
        with suppress(OSError):
            record.unlink()


def _record_file(folder: Path) -> Path:
    return cache_home() / "verified" / hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:20]


def _read_record(folder: Path) -> dict[str, tuple[Identity, str]]:
    try:
        files = read_json(_record_file(folder))["files"]
        return {name: (Identity(*map(int, status)), str(each)) for name, (status, each) in files.items()}
    except _BAD_RECORD:
        return {}


def _write_record(folder: Path, files: dict[str, tuple[Identity, str]]) -> None:
    """Keep a record if the cache can be written. It names the folder, so only that folder's readers may read it."""
    record = _record_file(folder)
    with suppress(OSError, NpgptError):
        record.parent.mkdir(parents=True, exist_ok=True)
        prune_records()
        kept = {name: each for name, each in files.items() if os.path.exists(folder / name)}
        with atomic_write(record) as file:
            file.write(json.dumps({"folder": os.path.realpath(folder), "files": kept}).encode())
        record.chmod(record.stat().st_mode & (folder.stat().st_mode | 0o600))
