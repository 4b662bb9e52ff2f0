"""Who holds which page of the KV cache, and which pages are kept for prompts that start the same way."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from hashlib import blake2b

IDLE_BYTES = 64 << 20  # of pages that no request holds


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Hash a page's tokens, chained to the key of the page before it."""
    return blake2b(previous + array("q", tokens).tobytes(), digest_size=20).digest()


class PagePool:
    """A page is held (by one sequence or more), idle (its memory still committed), or blank.

    Idle pages take at most IDLE_BYTES, or as much as the longest sequence has, so that a long chat keeps its history.
    Those that a sequence would push out when it ends, it reuses at once. So they add at most IDLE_BYTES to the peak.
    """

    def __init__(self, pages: int, page_bytes: int, release: Callable[[Sequence[int]], None]) -> None:
        self.size = pages
        self._release = release
        self._allowance = self._idle_limit = IDLE_BYTES // page_bytes
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to go comes first
        self._blank: list[int] = []
        self._touched = 0  # pages from here on are blank too
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return sum(page in self._key_of for page in list(self._idle))

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def can_give(self, count: int, shared: Sequence[int] = ()) -> bool:
        """Whether `count` pages can be had, besides the `shared` ones."""
        return self.used + count + sum(page in self._idle for page in shared) <= self.size

    def hold(self, page: int) -> int:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def take(self, held: int = 0) -> int:
        """A page to write to, for a sequence that has `held` others. `can_give` must allow it."""
        none_blank = not self._blank and self._touched == self.size
        doomed = len(self._idle) + held >= self._allowance  # committing memory is slow, and its end would free some
        if self._idle and (none_blank or doomed or next(iter(self._idle)) not in self._key_of):
            return self.hold(self._evict())
        if self._blank:
            return self.hold(self._blank.pop())
        self._touched += 1
        return self.hold(self._touched - 1)

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page for reuse."""
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def give_back(self, pages: Sequence[int]) -> None:
        """End a sequence's hold. Its last pages will go first, since they are useless without the earlier ones."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._idle[page] = None
                self._idle.move_to_end(page, last=page in self._key_of)
        self._idle_limit = max(self._idle_limit, sum(page in self._key_of for page in pages))
        if surplus := [self._evict() for _ in range(len(self._idle) - self._idle_limit)]:
            self._blank += surplus
            self._release(surplus)

    def discard(self) -> None:
        """Release every page, whatever state the records are in. The pool is not used again."""
        if self._touched:
            self._release(list(range(self._touched)))

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]
        return page
