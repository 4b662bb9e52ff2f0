"""Prefixes on disk: a file for each full page and its snapshot, if any, read and written on threads of their own.

A file is a SHA-256 digest of its name and of the rest, then the number of its parts, their sizes, and the parts. Files
go in the order of their times, which are those of their last use.
"""

import hashlib
import logging
import os
import re
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import Any

from npgpt.errors import InvalidRequest
from npgpt.system.files import exclusive

logger = logging.getLogger(__name__)

Parts = Sequence[bytes | memoryview]  # a page of each group, as a backend gives them

_FOLDER = "npgpt-prefixes"
_ENTRY = re.compile(r"[0-9a-f]{40}(\.tmp)?")
_DIGEST = hashlib.sha256().digest_size
_MOST_UNWRITTEN = 256 << 20  # bytes that may wait for a slow disk. Later pages are left out
_READ_AHEAD = 16  # pages
_REFILL = 0.9  # a full folder is cut to this share of its limit, so that it is seldom listed
_BLOCK = 4096  # the least that a file takes


class PrefixStore:
    """One model's entries in a folder that other models and processes may share. Call it from one thread at a time."""

    def __init__(self, folder: str | os.PathLike[str], limit: int, model: bytes) -> None:
        """`model` is a digest of all that can change a page's bits, besides its tokens."""
        self._folder, self._limit, self._model = Path(folder).expanduser().absolute() / _FOLDER, limit, model
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self._folder.stat()
        except OSError as error:
            raise InvalidRequest(f"can't keep prefixes in {folder}: {error.strerror or error}") from error
        if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o077):
            raise InvalidRequest(f"{self._folder} must be yours alone, since prompts can be read from it: see its mode")
        self._warned = False
        self.restart()

    def restart(self) -> None:
        """Do without the threads of the process that forked this one."""
        self._readers, self._writer = ThreadPoolExecutor(2, "npgpt-prefix"), ThreadPoolExecutor(1, "npgpt-prefix")
        self._unwritten: dict[bytes, Parts] = {}

    def read(self, key: bytes, used_ns: int) -> "Future[Parts | None]":
        """Gives None for a page that is missing or damaged."""
        return _submit(self._readers, self._read, key, used_ns)

    def write(self, key: bytes, parts: Parts, used_ns: int) -> None:
        size = sum(map(len, chain(parts, *list(self._unwritten.values()))))
        if size <= _MOST_UNWRITTEN and key not in self._unwritten:
            self._unwritten[key] = parts
            _submit(self._writer, self._write, key, used_ns)

    def touch(self, used_ns: Mapping[bytes, int]) -> None:
        """Note that pages have been used again, from memory."""

        def touch_files() -> None:
            for key, when in used_ns.items():
                with suppress(OSError):
                    os.utime(self._path(key), ns=(when, when))

        _submit(self._writer, touch_files)

    def close(self) -> None:
        """Wait until all has been written."""
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown()

    def _path(self, key: bytes) -> str:
        """Not a `Path`, which interns its name: Python 3.12 would keep each one for good."""
        return os.path.join(self._folder, hashlib.blake2b(self._model + key, digest_size=20).hexdigest())

    def _read(self, key: bytes, used_ns: int) -> Parts | None:
        if parts := self._unwritten.get(key):
            return parts
        path = self._path(key)
        try:
            with open(path, "rb") as file:
                data = memoryview(file.read())
            os.utime(path, ns=(used_ns, used_ns))
        except OSError:
            return None
        if data[:_DIGEST] != _digest(path, [data[_DIGEST:]]):
            return None
        (count,) = struct.unpack_from("<q", data, _DIGEST)
        sizes = struct.unpack_from(f"<{count}q", data, _DIGEST + 8)
        return [data[start:stop] for start, stop in pairwise(accumulate(sizes, initial=_DIGEST + 8 * (1 + count)))]

    def _write(self, key: bytes, used_ns: int) -> None:
        """The digest catches a file that a crash of the machine left unfinished, so nothing waits for the disk."""
        path, parts = self._path(key), self._unwritten[key]
        content = [struct.pack(f"<{1 + len(parts)}q", len(parts), *map(len, parts)), *parts]
        content.insert(0, _digest(path, content))
        temporary = f"{path}.tmp"
        try:
            with exclusive(self._folder / "lock"):
                if self._make_room(max(sum(map(len, content)), _BLOCK), used_ns):
                    with open(temporary, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                        file.writelines(content)
                    os.utime(temporary, ns=(used_ns, used_ns))
                    os.replace(temporary, path)
        except OSError as error:
            if not self._warned:
                self._warned = True
                logger.warning("can't keep prefixes in %s: %s", self._folder, error.strerror or error)
        finally:
            del self._unwritten[key]

    def _make_room(self, size: int, used_ns: int) -> bool:
        """Count a new file in the folder's total, before it is written: a process that is killed leaves it too high.

        Nothing is pushed out for a file that would itself go sooner.
        """
        record, total = self._folder / "size", self._limit
        with suppress(OSError, ValueError):
            total = int(record.read_bytes())
        if total + size > self._limit:
            files = [(entry.stat(), entry.path) for entry in os.scandir(self._folder) if _ENTRY.fullmatch(entry.name)]
            total = sum(max(status.st_size, _BLOCK) for status, _ in files)
            for status, path in sorted(files, key=lambda file: (not file[1].endswith(".tmp"), file[0].st_mtime_ns)):
                in_the_way = total + size > _REFILL * self._limit and not used_ns < status.st_mtime_ns <= time.time_ns()
                if in_the_way or path.endswith(".tmp") or total > self._limit:
                    os.unlink(path)
                    total -= max(status.st_size, _BLOCK)
        fits = total + size <= self._limit
        record.write_bytes(b"%d" % (total + size * fits))
        return fits


class PrefixLoad:
    """A sequence's pages on their way from disk, in order."""

    def __init__(self, reads: "Iterator[Future[Parts | None]]", resumes: Callable[[Parts], bool]) -> None:
        self._resumes = resumes
        self._reads = reads  # each begins when it is taken
        self.pending = deque(islice(self._reads, 1))  # most prompts have none there
        self.unusable: list[Parts] = []  # that have arrived, but lead to no snapshot yet

    def take(self) -> list[Parts]:
        """The pages that have arrived, up to the last at which a sequence `resumes`.

        After the last page, or one that is missing, nothing is `pending`.
        """
        pages: list[Parts] = []
        while self.pending and self.pending[0].done():
            if (parts := self.pending.popleft().result()) is None:
                self.pending.clear()
                break
            self.pending.extend(islice(self._reads, _READ_AHEAD - len(self.pending)))
            self.unusable.append(parts)
            if self._resumes(parts):
                pages, self.unusable = pages + self.unusable, []
            if len(pages) >= _READ_AHEAD:  # other requests wait for the step
                break
        return pages


def _digest(path: str, content: Parts) -> bytes:
    digest = hashlib.sha256(os.path.basename(path).encode())
    for part in content:
        digest.update(part)
    return digest.digest()


def _submit(pool: ThreadPoolExecutor, work: Callable[..., Any], *arguments: Any) -> "Future[Any]":
    try:
        return pool.submit(work, *arguments)
    except RuntimeError:  # the interpreter is exiting
        nothing = Future[Any]()
        nothing.set_result(None)
        return nothing
