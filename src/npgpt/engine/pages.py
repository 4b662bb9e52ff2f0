"""Who holds which page of the KV cache, and which pages are kept for prompts that start the same way."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import blake2b

from npgpt.backends.cache_layout import PAGE, first_visible_page, pages_for, pages_in_window
from npgpt.backends.step import MAX_ROWS, Backend
from npgpt.system.host import spare_memory

IDLE_BYTES = 64 << 20  # of pages that no request holds
_RESERVE_BYTES = 64 << 20  # of the machine's memory, which the cache leaves free
_UNCHECKED_BYTES = 16 << 20  # of pages that may be taken between two looks at that memory


def root_key(salt: str, long: bool) -> bytes:
    """What a sequence's chain of keys starts from: all but its tokens that decides whose pages it may share."""
    return blake2b(bytes([long]) + salt.encode(), digest_size=20, person=b"root").digest()


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Hash a page's tokens, chained to the key of the page before it."""
    return blake2b(previous + array("q", tokens).tobytes(), digest_size=20).digest()


class MemoryGuard:
    """Stops the cache's growth when the machine runs short, as it can within the budget if other processes grow too."""

    def __init__(self, page_bytes: int) -> None:
        self._page_bytes = page_bytes
        self._unchecked = _UNCHECKED_BYTES

    def allows(self, pages: int) -> bool:
        """Whether the machine has the memory for this many more pages."""
        if pages <= 0:
            return True
        self._unchecked -= pages * self._page_bytes
        if self._unchecked < 0:
            self._unchecked = min(spare_memory() - _RESERVE_BYTES - pages * self._page_bytes, _UNCHECKED_BYTES)
        return self._unchecked >= 0


class PagePool:
    """A page is held (by one sequence or more), idle (its memory still committed), or blank.

    At most `allowance` pages idle, or as many as the longest sequence has, so that a long chat keeps its history.
    Those that a sequence would push out when it ends, it reuses at once. So they add at most that many to the peak.
    """

    def __init__(self, pages: int, allowance: int, release: Callable[[Sequence[int]], None]) -> None:
        self.size = pages
        self._release = release
        self._allowance = self._idle_limit = allowance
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

    @property
    def idle(self) -> int:
        return len(self._idle)

    def used_with(self, count: int, shared: Sequence[int] = ()) -> int:
        """How many pages would be held with `count` more, and the `shared` ones."""
        return self.used + count + sum(page in self._idle for page in shared)

    def hold(self, page: int) -> int:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def take(self, held: int = 0) -> int:
        """A page to write to, for a sequence that has `held` others. One must be free."""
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
        self.shed(self.idle - self._idle_limit)

    def shed(self, count: int) -> None:
        """Free the memory of this many idle pages."""
        if surplus := [self._evict() for _ in range(count)]:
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


@dataclass
class PageTable:
    """A sequence's pages, by their place in it. Each step copies them, which is far quicker from an array."""

    pages: "array[int]"
    window_pages: "array[int]"
    passed: int = 0  # the first window pages are no longer its own


class PageAllocator:
    """Gives sequences their pages, and, if the model has a sliding window, their window pages. Both share one budget.

    A window page that a sequence has passed stays cached for a while, since a prefix is of use only with its window.
    """

    def __init__(
        self, backend: Backend, window: int | None, page_bytes: int, release: Callable[[Sequence[int]], None]
    ) -> None:
        """`page_bytes` and `release` are for a page with its draft model's, if there is one."""
        self._window, self._window_pages, window_bytes = 0, backend.pages, 0
        if window:
            self._window, self._window_pages, window_bytes = window, backend.window_pages, backend.window_bytes
        self._in_window = min(pages_in_window(self._window), self._window_pages)
        self.pool = PagePool(backend.pages, IDLE_BYTES // max(page_bytes - window_bytes, PAGE), release)
        allowance = max(IDLE_BYTES // max(window_bytes, PAGE), 2 * self._in_window)
        self._windows = PagePool(self._window_pages, allowance, lambda pages: backend.release((), pages))

    def open(self, key: Callable[[int], bytes], reusable: int, length: int, spare: int) -> PageTable | None:
        """A table for `length` slots, if that leaves `spare` pages. It holds only the cached ones: `extend` it next.

        Up to `reusable` pages are looked for, by their `key`.
        """
        shared, windows, usable, run = array("q"), array("q"), 0, 0
        while len(shared) < reusable and (page := self.pool.find(key(len(shared)))) is not None:
            window_page = self._windows.find(key(len(shared)))
            shared.append(page)
            windows.append(window_page or 0)
            run = 0 if window_page is None else run + 1
            if not self._window or run >= len(shared) - self._first_visible(len(shared) * PAGE):
                usable = len(shared)
        table = PageTable(shared[:usable], windows[: usable if self._window else 0], self._first_visible(usable * PAGE))
        missing, missing_windows = self._missing(table, usable * PAGE, length)
        visible = table.window_pages[table.passed :]
        if not self._fits(
            self.pool.used_with(missing + spare, table.pages), self._windows.used_with(missing_windows + spare, visible)
        ):
            return None
        for pool, pages in (self.pool, table.pages), (self._windows, visible):
            for page in pages:
                pool.hold(page)
        return table

    def extend(self, table: PageTable, filled: int, length: int, spare: int = 0) -> bool:
        """Ready a table for its sequence's next step, if that leaves `spare` pages. It has filled so many slots."""
        if (first := self._first_visible(filled)) > table.passed:
            self._windows.give_back(table.window_pages[table.passed : first][::-1])
            table.passed = first
        missing, missing_windows = self._missing(table, filled, length)
        if not (missing or missing_windows):
            return True
        pool, windows = self.pool, self._windows
        if not self._fits(pool.used + missing + spare, windows.used + missing_windows + spare):
            return False
        for _ in range(missing):
            table.pages.append(pool.take(len(table.pages)))
        for _ in range(missing_windows):
            table.window_pages.append(windows.take(len(table.window_pages) - table.passed))
        while not self._fits(pool.used + pool.idle, windows.used + windows.idle):
            (windows if windows.idle else pool).shed(1)
        return True

    def publish(self, table: PageTable, index: int, key: bytes) -> None:
        """Offer a sequence's full page for reuse."""
        self.pool.publish(table.pages[index], key)
        if self._window:
            self._windows.publish(table.window_pages[index], key)

    def close(self, table: PageTable) -> None:
        self.pool.give_back(table.pages)
        self._windows.give_back(table.window_pages[table.passed :])

    def discard(self) -> None:
        self.pool.discard()
        self._windows.discard()

    def _first_visible(self, slot: int) -> int:
        return first_visible_page(slot, self._window) if self._window else 0

    def _missing(self, table: PageTable, filled: int, length: int) -> tuple[int, int]:
        """A sequence has pages for all its tokens, but window pages only as far as one step reaches."""
        reach = min(length, filled + MAX_ROWS) if self._window else 0
        return max(0, pages_for(length) - len(table.pages)), max(0, pages_for(reach) - len(table.window_pages))

    def _fits(self, pages: int, window_pages: int) -> bool:
        """The budget buys all the pages with one window's, or all the window pages with as many others, or a mix."""
        most, pairs = self.pool.size, self._window_pages
        within_mix = (pages - pairs) * (pairs - self._in_window) <= (pairs - window_pages) * (most - pairs)
        return pages <= most and window_pages <= pairs and within_mix
