"""The memory of the KV cache: one reservation, whose pages the system commits on use."""

import mmap
import sys
from collections.abc import Sequence

import numpy as np

from npgpt.errors import NpgptError
from npgpt.system.arrays import ceil_div


class Cache:
    def __init__(self, pages: int, page_bytes: int) -> None:
        self._page_bytes = page_bytes
        try:
            if sys.platform == "win32":
                self._map = mmap.mmap(-1, pages * page_bytes)
            else:  # private, so that a forked child has a cache of its own
                self._map = mmap.mmap(-1, pages * page_bytes, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise NpgptError(
                f"can't reserve {pages * page_bytes / 1e9:.1f} GB for the KV cache ({error}); lower kv_memory"
            ) from None
        self.memory = np.frombuffer(self._map, np.uint8)

    def release(self, pages: Sequence[int]) -> None:
        if not hasattr(mmap, "MADV_DONTNEED"):
            return
        for page in pages:
            start = ceil_div(page * self._page_bytes, mmap.PAGESIZE) * mmap.PAGESIZE
            stop = (page + 1) * self._page_bytes // mmap.PAGESIZE * mmap.PAGESIZE
            if start < stop:
                self._map.madvise(mmap.MADV_DONTNEED, start, stop - start)
