"""A lock between processes, which the system frees when its holder dies."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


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
