"""The output, which is also the record of what is done.

A row is done when its result, which carries its line number, is in the file with its newline. Nothing else has to
agree with that, so there is no moment at which a kill can lose a row or repeat one.
"""

import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from npgpt.bulk.state import check_state, state_path, write_state
from npgpt.errors import InvalidRequest, NpgptError, Unavailable, WriteError
from npgpt.system.files import atomic_write, exclusive, lock_file, writing

_SYNC_SECONDS = 5


class Journal:
    """A job's open output file. `line in journal` says whether that line of the input has its result."""

    def __init__(self, path: Path, file: BinaryIO, last_line: int) -> None:
        self._path, self._file, self._last_line = path, file, last_line
        self._done = bytearray(last_line // 8 + 1)  # a bit a line
        self._synced = time.monotonic()
        self._size = 0  # that the file should have
        self.rows = self.errors = self.cut_short = 0

    def __contains__(self, line: Any) -> bool:
        return bool(self._done[line >> 3] >> (line & 7) & 1)

    def append(self, result: Mapping[str, Any]) -> None:
        """Write a result, unless its line has one already."""
        if result["line"] in self:
            return
        data = json.dumps(result).encode() + b"\n"
        with writing(self._path):
            self.check_size()
            while data:
                written = self._file.write(data)
                data = data[written:]
                self._size += written
            if time.monotonic() > self._synced + _SYNC_SECONDS:
                self._sync()
        self._count(result)
        if self._is_gone():
            raise WriteError(f"{self._path} was deleted or replaced while the job ran")

    def finish(self, state: Mapping[str, Any]) -> None:
        """Leave the results on disk, under a name, with their state beside them."""
        if self.rows and self._is_gone():
            raise WriteError(
                f"{self._path} was deleted or replaced while the job ran. The {self.rows:,} results so far are in "
                f"{self._rescue(state)}; to go on from them, run the job again with that as its output"
            )
        self._sync()
        if self.rows and not state_path(self._path).exists():
            write_state(self._path, state)

    def check_size(self) -> None:
        if os.fstat(self._file.fileno()).st_size != self._size:
            raise WriteError(f"another program changed {self._path} while the job ran; run the job again to mend it")

    def _is_gone(self) -> bool:
        try:
            return not os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))
        except (FileNotFoundError, NotADirectoryError):
            return True

    def _rescue(self, state: Mapping[str, Any]) -> Path:
        """Copy the open file, which may have no name any more, to one that is free."""
        names = (self._path.with_stem(f"{self._path.stem}.rescued-{number}") for number in count(1))
        path = next(name for name in names if not name.exists())
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file.seek(0)
        with atomic_write(path) as copy:
            shutil.copyfileobj(self._file, copy)
        write_state(path, state)
        return path

    def _sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def recover(self) -> None:
        """Count the results that are there, and cut off one that was half written."""
        self._file.seek(0)
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            for number, text in enumerate(lines, 1):
                if text.endswith(b"\n"):
                    self._size += len(text)
                    if text.strip():
                        self._count(self._parse(number, text))
        self._file.truncate(self._size)

    def _parse(self, number: int, text: bytes) -> dict[str, Any]:
        with suppress(ValueError, RecursionError, TypeError, KeyError):
            result = json.loads(text)
            if type(line := result["line"]) is int and 1 <= line <= self._last_line and line not in self:
                return result
        raise InvalidRequest(f"line {number} of {self._path} is damaged or a repeat; delete that line and try again")

    def _count(self, result: Mapping[str, Any]) -> None:
        self._done[result["line"] >> 3] |= 1 << (result["line"] & 7)
        self.rows += 1
        self.errors += "error" in result
        self.cut_short += "cut_short" in result


@contextmanager
def open_journal(path: Path, state: Mapping[str, Any], last_line: int) -> Iterator[Journal]:
    """Begin the job that `state` describes, or resume it. No other run can open the output meanwhile."""
    if path.exists() and not path.is_file():
        raise InvalidRequest(f"{path} is not a regular file; a job that can resume must be able to read its output")
    is_new = not path.exists()
    with ExitStack() as stack:
        with writing(path):
            file = stack.enter_context(path.open("a+b", buffering=0))
            try:  # beside the file that a link points to, so that runs under either name meet
                stack.enter_context(exclusive(lock_file(path.resolve()), wait=False, remove=True))
            except BlockingIOError:
                raise Unavailable(f"another run is writing {path}; wait for it, or stop it") from None
            journal = Journal(path, file, last_line)
            if path.stat().st_size:
                check_state(path, state)
                journal.recover()
            else:
                write_state(path, state)
        try:
            yield journal
            journal.check_size()
        except NpgptError:
            if is_new and not journal.rows:  # the job never started
                stack.callback(_remove_if_empty, path, file)
            raise
        finally:
            with writing(path):
                journal.finish(state)


def _remove_if_empty(path: Path, file: BinaryIO) -> None:
    file.close()  # Windows can't delete an open file
    with suppress(OSError):
        if not path.stat().st_size:
            path.unlink()
            state_path(path).unlink()
