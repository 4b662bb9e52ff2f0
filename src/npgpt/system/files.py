"""Reading the small files that people save, and writing files that are whole or absent."""

import codecs
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from npgpt.errors import NpgptError, WriteError

MAX_FILE_BYTES = 256 << 20  # of a file that is read whole
MAX_JSON_BYTES = 64 << 20
MAX_JSON_DEPTH = 64

_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@contextmanager
def reading(path: str | Path) -> Iterator[BinaryIO]:
    """Open a file; what the system refuses, then or later, is an NpgptError."""
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise NpgptError(f"can't read {path}: {error.strerror or error}") from error


def refuse_lfs_pointer(start: bytes, name: str | Path) -> None:
    if start.startswith(_LFS_POINTER):
        raise NpgptError(f"{name} is a git-LFS pointer, not the file itself: install git-LFS and run `git lfs pull`")


def read_bytes(path: str | Path, limit: int = MAX_FILE_BYTES) -> bytes:
    data = bytearray()
    with reading(path) as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe
        while max(size, len(data)) <= limit:
            if not (piece := file.read(1 << 20)):
                return bytes(data)
            data += piece
    raise NpgptError(f"{path} is larger than the limit of {limit:,} bytes")


def read_text(path: str | Path, limit: int = MAX_FILE_BYTES) -> str:
    return decode_text(read_bytes(path, limit), path)


def decode_text(data: bytes, name: str | Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Every line end becomes a newline."""
    encoding = guess_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise NpgptError(
            f"{name} is not {encoding.removesuffix('-sig').upper()} text (at byte {error.start:,}): save it as UTF-8"
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def guess_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    sample = data[:4096]
    if 0 in sample:  # with no mark, wide text shows in where its zero bytes fall
        for encoding, width, places in (
            ("utf-32-le", 4, (2, 3)),
            ("utf-32-be", 4, (0, 1)),
            ("utf-16-le", 2, (1,)),
            ("utf-16-be", 2, (0,)),
        ):
            if len(data) % width == 0 and all(2 * width * sample[at::width].count(0) > len(sample) for at in places):
                return encoding
    return "utf-8"


def read_json(path: str | Path) -> Any:
    return decode_json(read_bytes(path, MAX_JSON_BYTES), path)


def decode_json(data: bytes, name: str | Path) -> Any:
    refuse_lfs_pointer(data, name)
    too_deep = NpgptError(f"{name} is nested more than {MAX_JSON_DEPTH} levels deep")
    try:
        value = json.loads(decode_text(data, name))
    except ValueError as error:
        raise NpgptError(f"{name} is not valid JSON: {error}") from error
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
        if not (level := [item for container in containers for item in container]):
            return value
    raise too_deep


@contextmanager
def atomic_write(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the path's place once the block has ended without an error."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device can't be replaced
            with open(path, "wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".{target.name[:64]}.{os.urandom(4).hex()}.tmp")
        try:
            with open(draft, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            with suppress(OSError):
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            with suppress(OSError):
                draft.unlink()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise WriteError(f"can't write {path}: {error.strerror or error}") from error


def cache_home() -> Path:
    if chosen := os.environ.get("NPGPT_CACHE"):
        return Path(chosen)
    caches = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or _home() / ".cache"
    return Path(caches) / "npgpt"


def _home() -> Path:
    """A user with no home gets the root, as in a container: never a folder named `~` in the working directory."""
    try:
        return Path.home()
    except RuntimeError:
        return Path(os.sep)


@contextmanager
def exclusive(path: Path, wait: bool = True, remove: bool = False) -> Iterator[None]:
    """Lock a file, making it if need be. Without `wait`, a lock that another holds raises BlockingIOError.

    With `remove`, the file goes with the lock, where the system lets an open file go.
    """
    while True:
        with open(path, "ab") as file:
            while not _try_to_lock(file.fileno()):
                if not wait:
                    raise BlockingIOError(f"{path} is locked")
                time.sleep(0.1)
            if remove and not os.fstat(file.fileno()).st_nlink:  # its last holder removed it
                continue
            try:
                yield
                return
            finally:
                if remove:
                    with suppress(OSError):
                        path.unlink()
                _unlock(file.fileno())  # closing is not enough while a forked child shares the file


if sys.platform == "win32":
    import msvcrt

    def _try_to_lock(descriptor: int) -> bool:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

    def _unlock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _try_to_lock(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _unlock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
