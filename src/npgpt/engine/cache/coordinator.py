"""Gives sequences their pages in every cache group, within one budget of bytes."""

from array import array
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from npgpt.backends.cache_layout import PAGE, RECURRENT, pages_for
from npgpt.backends.step import MAX_PROVISIONAL, MAX_ROWS, Backend
from npgpt.engine.cache.disk import Parts, PrefixLoad, PrefixStore
from npgpt.engine.cache.keys import KeyAt, Keys, common_length, page_key
from npgpt.engine.cache.kinds import FullAttention, PageTables, Recurrent, SlidingWindow
from npgpt.engine.cache.pool import Page, PagePool
from npgpt.system.host import spare_memory

KINDS = {"full": FullAttention, "sliding": SlidingWindow, "draft": FullAttention, RECURRENT: Recurrent}
LEAST_SHARED = 16  # tokens. Fewer are not worth a wait, or the copy of a page
DEFAULT_IDLE_BYTES = 512 << 20
_RESERVE_BYTES = 64 << 20  # of the machine's memory, which running sequences leave free
_MOST_IDLE_RESERVE = 1 << 30  # idle pages leave an eighth of the budget free, up to this
_UNCHECKED_BYTES = 16 << 20  # of pages that may be taken between two looks at that memory
_UNCHECKED_SHARE = 64  # or one in so many of the bytes that were free, if that is more


class Prefixes(NamedTuple):
    """What finished requests may keep."""

    memory: int | None = None  # bytes; by default DEFAULT_IDLE_BYTES, or the longest sequence's if that is more
    store: PrefixStore | None = None


class _Successor(NamedTuple):
    """A published page, full or not, whose first tokens another sequence may have."""

    key: bytes
    tokens: "array[int]"


class CacheCoordinator:
    """The groups are those of a model's backend, and then those of its draft model's.

    A draft model catches up when it is asked to guess, and publishes its pages itself.
    """

    def __init__(self, backends: Sequence[Backend], prefixes: Prefixes) -> None:
        self._backend, self._prefixes = backends[0], prefixes
        self._owners = [(backend, index) for backend in backends for index in range(len(backend.groups))]
        self.groups = [backend.groups[index] for backend, index in self._owners]
        idle_limit = DEFAULT_IDLE_BYTES if prefixes.memory is None else prefixes.memory
        self.pool = PagePool(self.groups, self._backend.budget, idle_limit, partial(_release, self._owners))
        self._kinds = [KINDS[group.kind](self.pool, index, group) for index, group in enumerate(self.groups)]
        self._main, self._draft = self._kinds[: len(self._backend.groups)], self._kinds[len(self._backend.groups) :]
        self._attention = [kind for kind in self._main if kind.grows]
        self.recurrent, self.draft_recurrent = _recurrent(self._main), _recurrent(self._draft)
        self._successors: dict[bytes, _Successor] = {}  # the latest page to follow each key
        self._unchecked = _UNCHECKED_BYTES
        self._idle_reserve = max(_RESERVE_BYTES, min(self._backend.budget // 8, _MOST_IDLE_RESERVE))

    def hit(self, keys: KeyAt, most: int, draft: bool = False) -> int:
        """The pages in the longest cached prefix, of at most so many, from which every group can go on."""
        kinds = self._draft if draft else self._main
        while (shorter := min((kind.hit(keys, most) for kind in kinds), default=0)) < most:
            most = shorter
        return most

    def open(self, keys: Keys, reusable: int, length: int, spare: int) -> PageTables | None:
        """Tables for `length` slots, if that leaves `spare` pages. They hold only cached pages: `extend` them next."""
        shared = self._main[0].hit(keys, reusable // PAGE)  # a group of full attention comes first
        names, filled = self._into_successor(keys, shared, reusable) or (keys, PAGE * self.hit(keys, shared))
        drafted = PAGE * self.hit(keys, filled // PAGE, draft=True)
        ends = filled, shared * PAGE, length - PAGE, length - 1  # a later prompt may change this one's last tokens
        tables, more = PageTables([], [], [], {slot - slot % PAGE for slot in ends}), []
        for kind in self._kinds:
            own = filled if kind in self._main else drafted
            needed, found = kind.needed(own, length), [number or 0 for number in kind.find(names, own)]
            tables.pages.append(array("q", [0] * needed.start + found))
            tables.starts.append(needed.start)
            tables.cached.append(own)
            held = sum(self.pool.holders(kind.index, number) > 0 for number in found)
            more.append(len(needed) + spare * kind.grows - held)
        if not self.pool.has_room(more):
            return None
        self._hold(tables)
        if filled >= PAGE and self._prefixes.store:
            self._prefixes.store.touch({keys(place): tables.used_ns(place) for place in range(filled // PAGE)})
        return tables

    def fork(self, tables: PageTables) -> PageTables:
        """Tables that share all of a sequence's pages of the main model. `extend` copies those that a step changes."""
        pages = [tables.pages[kind.index][: None if kind.grows else 1] for kind in self._main]
        branch, tables.room = PageTables(pages, tables.starts[: len(pages)], [], set()), 0
        self._hold(branch)
        return branch

    def extend(self, tables: PageTables, filled: int, length: int, spare: int = 0, alone: bool = True) -> bool:
        """Ready a sequence's tables for its next step, if that leaves `spare` pages. It has filled so many slots.

        When the machine runs short, only a sequence that is `alone` may grow.
        """
        kinds, missing = self._kinds[: len(tables.pages)], []
        for kind, pages in zip(kinds, tables.pages, strict=True):
            needed = kind.needed(filled, length)
            kind.move_on(tables, needed)
            missing.append(max(0, needed.stop - len(pages)))
        last = [(kind.index, tables.pages[kind.index][filled // PAGE]) for kind in self._attention if filled % PAGE]
        borrowed = [page for page in last if not self.pool.is_private(*page)]
        if any(missing) or borrowed:
            more = missing.copy()
            for page in borrowed:
                more[page[0]] += self.pool.holders(*page) > 1
            if not self.pool.has_room([more[kind.index] + spare * kind.grows for kind in kinds]):
                return False
            if not self._machine_has(sum(kind.group.page_bytes * more[kind.index] for kind in kinds)) and not alone:
                return False
            self._take(tables, length, missing, borrowed, filled // PAGE)
        tables.room = PAGE * pages_for(min(length, filled + MAX_ROWS))
        return True

    def publish(self, tables: PageTables, keys: Keys, place: int, draft: bool = False) -> None:
        """Offer for reuse a page that the main model, or else the draft model, has filled, and a snapshot if due."""
        end, recurrent = (place + 1) * PAGE, self.draft_recurrent if draft else self.recurrent
        snapshot = bool(recurrent and recurrent.settled(tables) == end == tables.next_snapshot(end - 1))
        pages = self._publish(tables, keys, end, snapshot, draft)
        if (store := self._prefixes.store) and not draft:
            store.write(keys(place), self._backend.read_pages(pages), tables.used_ns(place))

    def offer(self, tables: PageTables, keys: Keys, filled: int, wanted: int) -> None:
        """Offer the page in which a sequence's first `wanted` slots end, full or not, and the state, if it is there."""
        end = min(filled, PAGE * pages_for(wanted))
        if end >= LEAST_SHARED and max(tables.starts) * PAGE < end:
            current = self.recurrent and end == filled <= self.recurrent.settled(tables) + MAX_PROVISIONAL
            self._publish(tables, keys, end, bool(current))

    def load(self, tables: PageTables, keys: Keys, places: range) -> PrefixLoad | None:
        """Begin to read these pages from disk, if there is a folder for prefixes."""
        if not (places and (store := self._prefixes.store)):
            return None
        return PrefixLoad((store.read(keys(place), tables.used_ns(place)) for place in places), self.resumes)

    def resumes(self, parts: Parts) -> bool:
        """Whether a sequence can go on from the end of a page that was on disk. A pipeline has each stage's parts."""
        return not self.recurrent or any(parts[self.recurrent.index :: len(self._main)])

    def restore(self, tables: PageTables, keys: Keys, place: int, parts: Parts) -> None:
        """Fill a page, and the state if there is a snapshot, with what the disk had."""
        pages: list[int | None] = [tables.pages[kind.index][place] for kind in self._attention]
        if self.recurrent:
            pages.append(tables.pages[self.recurrent.index][1] if self.resumes(parts) else None)
        self._backend.write_pages(pages, parts)
        if self.recurrent and self.resumes(parts):
            self.recurrent.advance(tables, (place + 1) * PAGE)
        self._publish(tables, keys, (place + 1) * PAGE, self.resumes(parts))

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

    def _into_successor(self, keys: Keys, place: int, reusable: int) -> tuple[KeyAt, int] | None:
        """If a sequence can go on from inside a cached page at this place: the keys that lead there, and the slot."""
        if not (page := self._successors.get(keys(place - 1))):
            return None
        common = common_length(keys.tokens(place * PAGE, min(reusable, (place + 1) * PAGE)), page.tokens)
        filled = place * PAGE + common
        if not common or filled < LEAST_SHARED or (self.recurrent and common < len(page.tokens)):
            return None

        def names(at: int) -> bytes:
            return page.key if at == place else keys(at)

        return None if any(None in kind.find(names, filled) for kind in self._main) else (names, filled)

    def _take(self, tables: PageTables, length: int, missing: list[int], borrowed: list[Page], place: int) -> None:
        """Add the `missing` pages, and put copies at a place whose pages are `borrowed`."""
        if self._prefixes.memory is None:  # with a window more, in case the next turn goes on from an earlier token
            kept = sum(each.page_bytes * min(pages_for(length), 2 * each.most_pages(length)) for each in self.groups)
            self.pool.idle_limit = max(self.pool.idle_limit, kept)
        columns = zip(self.groups, tables.pages, tables.starts, strict=False)
        size = sum(group.page_bytes * (len(pages) - start) for group, pages, start in columns)
        if borrowed:
            parts = self._backend.read_pages([dict(borrowed).get(kind.index) for kind in self._main])
            self.pool.give_back(borrowed)
            copies = {index: self.pool.take(index, size) for index, _ in borrowed}
            for index, number in copies.items():
                tables.pages[index][place] = number
            self._backend.write_pages([copies.get(kind.index) for kind in self._main], parts)
        for index, count in enumerate(missing):
            for _ in range(count):
                tables.pages[index].append(self.pool.take(index, size))
                size += self.groups[index].page_bytes

    def _publish(self, tables: PageTables, keys: Keys, end: int, state: bool, draft: bool = False) -> list[int | None]:
        """Name the page that is filled up to a slot, and perhaps the `state`. Returns them, as `read_pages` takes."""
        place, kinds = (end - 1) // PAGE, self._draft if draft else self._main
        parent, tokens = keys(place - 1), keys.tokens(place * PAGE, end)
        key = page_key(parent, tokens)
        pages = {each.index: tables.pages[each.index][place * each.grows] for each in kinds if each.grows or state}
        for index, number in pages.items():
            self.pool.publish(index, number, key)
        if not draft:
            self._successors[parent] = _Successor(key, tokens)
            if len(self._successors) > 2 * self.pool.published:  # forget those whose pages have gone
                known = self._successors.items()
                self._successors = {at: page for at, page in known if self.pool.find(0, page.key) is not None}
        return [pages.get(kind.index) for kind in kinds]

    def _hold(self, tables: PageTables) -> None:
        for page in self._held(tables):
            self.pool.hold(*page)

    def _held(self, tables: PageTables) -> list[Page]:
        """In the order of their places."""
        places = range(min(tables.starts), max(map(len, tables.pages)))
        columns = list(enumerate(zip(tables.pages, tables.starts, strict=True)))
        return [(group, pages[at]) for at in places for group, (pages, start) in columns if start <= at < len(pages)]


def _recurrent(kinds: Sequence[FullAttention]) -> Recurrent | None:
    return next((kind for kind in kinds if isinstance(kind, Recurrent)), None)


def _release(owners: Sequence[tuple[Backend, int]], group: int, pages: Sequence[int]) -> None:
    """As a method, it would make a cycle, in which the weights would wait for the garbage collector."""
    backend, index = owners[group]
    backend.release(index, pages)
