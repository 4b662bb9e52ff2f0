"""Gives sequences their pages in every cache group, within one budget of bytes."""

import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from npgpt.backends.cache_layout import PAGE, pages_for
from npgpt.backends.step import MAX_ROWS, Backend
from npgpt.engine.cache.disk import Parts, PrefixLoad, PrefixStore
from npgpt.engine.cache.keys import Keys
from npgpt.engine.cache.kinds import DraftCache, FullAttention, SlidingWindow
from npgpt.engine.cache.pool import Page, PagePool, Worth
from npgpt.system.host import spare_memory

KINDS = {"full": FullAttention, "sliding": SlidingWindow, "draft": DraftCache}
DEFAULT_IDLE_BYTES = 512 << 20
_RESERVE_BYTES = 64 << 20  # of the machine's memory, which running sequences leave free
_MOST_IDLE_RESERVE = 1 << 30  # idle pages leave an eighth of the budget free, up to this
_UNCHECKED_BYTES = 16 << 20  # of pages that may be taken between two looks at that memory
_UNCHECKED_SHARE = 64  # or one in so many of the bytes that were free, if that is more


class Prefixes(NamedTuple):
    """What finished requests may keep."""

    memory: int | None = None  # bytes; by default DEFAULT_IDLE_BYTES, or the longest sequence's if that is more
    store: PrefixStore | None = None


@dataclass
class PageTables:
    """A sequence's pages in each group, by their place in it. Each step copies them, which is quick from an array."""

    pages: "list[array[int]]"
    starts: list[int]  # in each group, the places before this are no longer its own
    cached: list[int]  # the slots that it found filled in each group
    resumptions: tuple[int, ...]  # the slots at which later requests are likely to go on from this sequence
    room: int = 0  # the slots that a step may reach, until the next `extend`
    opened_ns: int = field(default_factory=time.time_ns)

    def used_ns(self, place: int) -> int:
        """When a page counts as used, on disk. Later pages go first, since they are useless without earlier ones."""
        return self.opened_ns - 1000 * place


class CacheCoordinator:
    """The groups are those of a model's backend, and then those of its draft model's."""

    def __init__(self, backends: Sequence[Backend], prefixes: Prefixes) -> None:
        self._backend, self._prefixes = backends[0], prefixes
        self._owners = [(backend, index) for backend in backends for index in range(len(backend.groups))]
        self.groups = [backend.groups[index] for backend, index in self._owners]
        idle_limit = DEFAULT_IDLE_BYTES if prefixes.memory is None else prefixes.memory
        self.pool = PagePool(self.groups, self._backend.budget, idle_limit, partial(_release, self._owners))
        self._kinds = [KINDS[group.kind](self.pool, index, group) for index, group in enumerate(self.groups)]
        self._required = [kind for kind in self._kinds if kind.required]
        self._unchecked = _UNCHECKED_BYTES
        self._idle_reserve = max(_RESERVE_BYTES, min(self._backend.budget // 8, _MOST_IDLE_RESERVE))

    def hit(self, keys: Keys, most: int) -> int:
        """The pages in the longest cached prefix, of at most so many, from which every group can go on."""
        while (shorter := min(kind.hit(keys, most) for kind in self._required)) < most:
            most = shorter
        return most

    def open(self, keys: Keys, reusable: int, length: int, spare: int) -> PageTables | None:
        """Tables for `length` slots, if that leaves `spare` pages. They hold only cached pages: `extend` them next."""
        shared = self._required[0].hit(keys, reusable)  # a group of full attention comes first
        hit = self.hit(keys, shared)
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
        if hit and self._prefixes.store:
            self._prefixes.store.touch({keys(place): tables.used_ns(place) for place in range(hit)})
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
        room = PAGE * pages_for(min(length, filled + MAX_ROWS))
        if not any(missing):
            tables.room = room
            return True
        if not self.pool.has_room([count + spare for count in missing]):
            return False
        growth = sum(group.page_bytes * count for group, count in zip(self.groups, missing, strict=True))
        if not self._machine_has(growth) and not alone:
            return False
        if self._prefixes.memory is None:  # with a window more, in case the next turn goes on from an earlier token
            kept = sum(each.page_bytes * min(pages_for(length), 2 * each.most_pages(length)) for each in self.groups)
            self.pool.idle_limit = max(self.pool.idle_limit, kept)
        columns = zip(self.groups, tables.pages, tables.starts, strict=True)
        size = sum(group.page_bytes * (len(pages) - start) for group, pages, start in columns)
        for index, count in enumerate(missing):
            for _ in range(count):
                tables.pages[index].append(self.pool.take(index, size))
                size += self.groups[index].page_bytes
        tables.room = room
        return True

    def publish(self, tables: PageTables, place: int, key: bytes, draft: bool = False, save: bool = True) -> None:
        """Offer for reuse a page that the main model, or else the draft model, has filled."""
        for kind in self._kinds:
            if kind.required != draft:
                self.pool.publish(kind.index, tables.pages[kind.index][place], key)
        if (store := self._prefixes.store) and save and not draft:
            store.write(key, self._backend.read_pages(self._at(tables, place)), tables.used_ns(place))

    def load(self, tables: PageTables, keys: Keys, places: range) -> PrefixLoad | None:
        """Begin to read these pages from disk, if there is a folder for prefixes."""
        if not (places and (store := self._prefixes.store)):
            return None
        return PrefixLoad(store.read(keys(place), tables.used_ns(place)) for place in places)

    def restore(self, tables: PageTables, place: int, key: bytes, parts: Parts) -> None:
        """Fill a page with what the disk had."""
        self._backend.write_pages(self._at(tables, place), parts)
        self.publish(tables, place, key, save=False)

    def copy(self, source: PageTables, target: PageTables, place: int) -> bool:
        """Give a sequence its own copy of another's page, if the other still holds it."""
        if held := max(source.starts) <= place:
            self._backend.write_pages(self._at(target, place), self._backend.read_pages(self._at(source, place)))
        return held

    def is_short(self) -> bool:
        """Whether the machine needs idle pages back. Any thread may ask."""
        return spare_memory() < self._idle_reserve

    def relieve(self, size: int = 0) -> int:
        """Free idle pages if the machine is short of memory, or would be with `size` bytes more.

        Returns the bytes that running sequences may then take.
        """
        spare, idle = spare_memory() - size, self.pool.idle_bytes
        self.pool.shed(self._idle_reserve - spare)
        return spare + idle - self.pool.idle_bytes - _RESERVE_BYTES

    def close(self, tables: PageTables) -> None:
        """End a sequence's hold. Its last pages will go first, since they are useless without the earlier ones."""
        self.pool.give_back(reversed(self._held(tables)))

    def _machine_has(self, size: int) -> bool:
        """Whether so many bytes are free. They may not be, within the budget, if other processes have grown."""
        self._unchecked -= size
        if self._unchecked < 0:
            spare = self.relieve(size)
            self._unchecked = min(spare, max(_UNCHECKED_BYTES, spare // _UNCHECKED_SHARE))
        return self._unchecked >= 0

    def _at(self, tables: PageTables, place: int) -> list[int]:
        return [tables.pages[kind.index][place] for kind in self._required]

    def _held(self, tables: PageTables) -> list[Page]:
        """In the order of their places."""
        places = range(min(tables.starts), max(map(len, tables.pages)))
        columns = list(enumerate(zip(tables.pages, tables.starts, strict=True)))
        return [(group, pages[at]) for at in places for group, (pages, start) in columns if start <= at < len(pages)]


def _release(owners: Sequence[tuple[Backend, int]], group: int, pages: Sequence[int]) -> None:
    """As a method, it would make a cycle, in which the weights would wait for the garbage collector."""
    backend, index = owners[group]
    backend.release(index, pages)
