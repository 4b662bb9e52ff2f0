"""The pages of all groups: who holds them, which are kept idle, and in what order those go."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum

from npgpt.backends.cache_layout import CacheGroup

Page = tuple[int, int]  # a group, and a number within it


class Worth(IntEnum):
    """Of an idle page. All of a lower worth go before any of a higher one."""

    NONE = 0  # it has no key
    LOW = 1
    USUAL = 2


class PagePool:
    """A page is held (by one sequence or more), idle (its memory still committed), or blank.

    Held and idle pages together stay within the budget, and idle ones within `idle_limit`. Among pages of one worth,
    the least recently used goes first, whatever its group.
    """

    def __init__(
        self, groups: Sequence[CacheGroup], budget: int, idle_limit: int, release: Callable[[int, Sequence[int]], None]
    ) -> None:
        self._groups, self._budget, self._release = groups, budget, release
        self.idle_limit = idle_limit
        self.held_bytes = self.idle_bytes = 0
        self.held = [0] * len(groups)  # pages
        self._holders: dict[Page, int] = {}
        self._idle = [OrderedDict[Page, None]() for _ in Worth]  # the next to go comes first
        self._blank = [list[int]() for _ in groups]
        self._touched = [0] * len(groups)  # a group's pages from here on are blank too
        self._page_of = [dict[bytes, int]() for _ in groups]
        self._key_of: dict[Page, bytes] = {}

    @property
    def cached(self) -> int:
        """The idle pages that can be found again."""
        return len(self._idle[Worth.LOW]) + len(self._idle[Worth.USUAL])

    @property
    def published(self) -> int:
        return len(self._key_of)

    def find(self, group: int, key: bytes) -> int | None:
        return self._page_of[group].get(key)

    def holders(self, group: int, number: int) -> int:
        return self._holders.get((group, number), 0)

    def is_private(self, group: int, number: int) -> bool:
        """Whether no other sequence holds a page, or could find it."""
        return self._holders[group, number] == 1 and (group, number) not in self._key_of

    def has_room(self, more: Sequence[int]) -> bool:
        """Whether so many more pages of each group could be held."""
        counts = list(zip(self._groups, self.held, more, strict=False))
        within_budget = self.held_bytes + sum(group.page_bytes * count for group, _, count in counts) <= self._budget
        return within_budget and all(held + count <= group.pages for group, held, count in counts)

    def hold(self, group: int, number: int) -> int:
        page, size = (group, number), self._groups[group].page_bytes
        if page not in self._holders:
            for queue in self._idle:
                if page in queue:
                    del queue[page]
                    self.idle_bytes -= size
            self.held[group] += 1
            self.held_bytes += size
        self._holders[page] = self._holders.get(page, 0) + 1
        return number

    def take(self, group: int, own_bytes: int) -> int:
        """Hold a page to write to, for a sequence that has so many bytes. There must be room.

        Committing memory is slow, so the sequence reuses at once the pages that it would push out when it ends.
        """
        size, blank = self._groups[group].page_bytes, self._blank[group]
        if worthless := next((page for page in self._idle[Worth.NONE] if page[0] == group), None):
            return self.hold(*worthless)
        while any(self._idle) and (
            self.idle_bytes + own_bytes + size > self.idle_limit
            or self.idle_bytes + self.held_bytes + size > self._budget
            or (not blank and self._touched[group] == self._groups[group].pages)
        ):
            if (page := self._evict())[0] == group:
                return self.hold(*page)
            self._free([page])
        if not blank:
            blank.append(self._touched[group])
            self._touched[group] += 1
        return self.hold(group, blank.pop())

    def publish(self, group: int, number: int, key: bytes) -> None:
        """Offer a page for reuse. It loses the key that it had when it was less full."""
        if key not in self._page_of[group]:
            self._page_of[group].pop(self._key_of.get((group, number), key), None)
            self._page_of[group][key] = number
            self._key_of[group, number] = key

    def give_back(self, pages: Iterable[Page], worth: Worth = Worth.USUAL) -> None:
        """End a sequence's hold on some pages. They will go in this order."""
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._idle[worth if page in self._key_of else Worth.NONE][page] = None
                size = self._groups[page[0]].page_bytes
                self.held[page[0]] -= 1
                self.held_bytes -= size
                self.idle_bytes += size
        self.shed(self.idle_bytes - self.idle_limit)

    def shed(self, size: int) -> None:
        """Free the memory of idle pages, of at least this many bytes if there are so many."""
        left, pages = max(0, self.idle_bytes - size), []
        while self.idle_bytes > left:
            pages.append(self._evict())
        self._free(pages)

    def discard(self) -> None:
        """Release every page, whatever state the records are in. The pool is not used again."""
        self._free((group, number) for group, count in enumerate(self._touched) for number in range(count))

    def _evict(self) -> Page:
        page, _ = next(filter(None, self._idle)).popitem(last=False)
        self.idle_bytes -= self._groups[page[0]].page_bytes
        if page in self._key_of:
            del self._page_of[page[0]][self._key_of.pop(page)]
        return page

    def _free(self, pages: Iterable[Page]) -> None:
        by_group = defaultdict[int, list[int]](list)
        for group, number in pages:
            by_group[group].append(number)
        for group, numbers in by_group.items():
            self._blank[group] += numbers
            self._release(group, numbers)
