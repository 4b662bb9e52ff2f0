"""Gives sequences their pages in every cache group, within one budget of bytes."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from npgpt.backends.cache_layout import PAGE, pages_for
from npgpt.backends.step import Backend
from npgpt.engine.cache.keys import Keys
from npgpt.engine.cache.kinds import DraftCache, FullAttention, SlidingWindow
from npgpt.engine.cache.pool import Page, PagePool, Worth
from npgpt.system.host import spare_memory

KINDS = {"full": FullAttention, "sliding": SlidingWindow, "draft": DraftCache}

_RESERVE_BYTES = 64 << 20  # of the machine's memory, which the cache leaves free
_UNCHECKED_BYTES = 16 << 20  # of pages that may be taken between two looks at that memory


@dataclass
class PageTables:
    """A sequence's pages in each group, by their place in it. Each step copies them, which is quick from an array."""

    pages: "list[array[int]]"
    starts: list[int]  # in each group, the places before this are no longer its own
    cached: list[int]  # the slots that it found filled in each group
    resumptions: tuple[int, ...]  # the slots at which later requests are likely to go on from this sequence


class CacheCoordinator:
    """The groups are those of a model's backend, and then those of its draft model's."""

    def __init__(self, backends: Sequence[Backend], idle_limit: int, keeps_longest: bool) -> None:
        """With `keeps_longest`, `idle_limit` grows to the longest sequence, so that a long chat keeps its history."""
        self._owners = [(backend, index) for backend in backends for index in range(len(backend.groups))]
        self.groups = [backend.groups[index] for backend, index in self._owners]
        self.budget, self._keeps_longest = backends[0].budget, keeps_longest
        self.pool = PagePool(self.groups, self.budget, idle_limit, self._release)
        self._kinds = [KINDS[group.kind](self.pool, index, group) for index, group in enumerate(self.groups)]
        self._required = [kind for kind in self._kinds if kind.required]
        self._unchecked = _UNCHECKED_BYTES

    def open(self, keys: Keys, reusable: int, length: int, spare: int) -> PageTables | None:
        """Tables for `length` slots, if that leaves `spare` pages. They hold only cached pages: `extend` them next.

        The prefix is the longest, of at most `reusable` pages, from which every group can go on.
        """
        hit = shared = self._required[0].hit(keys, reusable)  # a group of full attention comes first
        while (shorter := min(kind.hit(keys, hit) for kind in self._required)) < hit:
            hit = shorter
        tables, more = PageTables([], [], [], (hit * PAGE, shared * PAGE, length - PAGE, length)), []
        for kind in self._kinds:
            own = hit if kind.required else kind.hit(keys, hit)
            needed = kind.needed(own * PAGE, length)
            found = [self.pool.find(kind.index, keys(page)) or 0 for page in range(needed.start, own)]
            tables.pages.append(array("q", [0] * needed.start + found))
            tables.starts.append(needed.start)
            tables.cached.append(own * PAGE)
            more.append(len(needed) + spare - sum(self.pool.is_held(kind.index, number) for number in found))
        if not self.pool.has_room(more):
            return None
        for page in self._held(tables):
            self.pool.hold(*page)
        return tables

    def extend(self, tables: PageTables, filled: int, length: int, spare: int = 0, alone: bool = True) -> bool:
        """Ready a sequence's tables for its next step, if that leaves `spare` pages. It has filled so many slots.

        When the machine runs short, only a sequence that is `alone` may grow.
        """
        missing = []
        for kind, pages in zip(self._kinds, tables.pages, strict=True):
            needed = kind.needed(filled, length)
            for place in range(tables.starts[kind.index], needed.start):  # a window has moved on
                wanted = any(place in kind.needed(slot, slot) for slot in tables.resumptions)
                tables.starts[kind.index] = place + 1
                self.pool.give_back([(kind.index, pages[place])], Worth.USUAL if wanted else Worth.LOW)
            missing.append(max(0, needed.stop - len(pages)))
        if not any(missing):
            return True
        if not self.pool.has_room([count + spare for count in missing]):
            return False
        growth = sum(group.page_bytes * count for group, count in zip(self.groups, missing, strict=True))
        if not self._machine_has(growth) and not alone:
            return False
        if self._keeps_longest:  # with a window more, in case the next turn goes on from an earlier token
            kept = sum(each.page_bytes * min(pages_for(length), 2 * each.most_pages(length)) for each in self.groups)
            self.pool.idle_limit = max(self.pool.idle_limit, kept)
        columns = zip(self.groups, tables.pages, tables.starts, strict=True)
        size = sum(group.page_bytes * (len(pages) - start) for group, pages, start in columns)
        for index, count in enumerate(missing):
            for _ in range(count):
                tables.pages[index].append(self.pool.take(index, size))
                size += self.groups[index].page_bytes
        return True

    def publish(self, tables: PageTables, place: int, key: bytes, draft: bool) -> None:
        """Offer for reuse a page that the main model, or else the draft model, has filled."""
        for kind in self._kinds:
            if kind.required != draft:
                self.pool.publish(kind.index, tables.pages[kind.index][place], key)

    def close(self, tables: PageTables) -> None:
        """End a sequence's hold. Its last pages will go first, since they are useless without the earlier ones."""
        self.pool.give_back(reversed(self._held(tables)))

    def _machine_has(self, size: int) -> bool:
        """Whether so many bytes are free. They may not be, within the budget, if other processes have grown."""
        self._unchecked -= size
        if self._unchecked < 0:
            self._unchecked = min(spare_memory() - _RESERVE_BYTES - size, _UNCHECKED_BYTES)
        return self._unchecked >= 0

    def _held(self, tables: PageTables) -> list[Page]:
        """In the order of their places."""
        places = range(min(tables.starts), max(map(len, tables.pages)))
        columns = list(enumerate(zip(tables.pages, tables.starts, strict=True)))
        return [(group, pages[at]) for at in places for group, (pages, start) in columns if start <= at < len(pages)]

    def _release(self, group: int, pages: Sequence[int]) -> None:
        backend, index = self._owners[group]
        backend.release(index, pages)
