"""The kinds of cache group. Each says how long a cached prefix it can use, and which pages a step needs."""

import time
from array import array
from dataclasses import dataclass, field

from npgpt.backends.cache_layout import PAGE, CacheGroup, first_visible_page, pages_for
from npgpt.backends.step import MAX_ROWS, Span, State
from npgpt.engine.cache.keys import KeyAt
from npgpt.engine.cache.pool import PagePool, Worth

SNAPSHOT_INTERVAL = 1024  # slots


@dataclass(eq=False)
class PageTables:
    """A sequence's pages in each group, by their place in it. Each step copies them, which is quick from an array."""

    pages: "list[array[int]]"
    starts: list[int]  # in each group, the places before this are no longer its own
    cached: list[int]  # the slots that it found filled in each group
    resumptions: set[int]  # the slots at which other requests are likely to go on from this sequence
    room: int = 0  # the slots that a step may reach, until the next `extend`
    opened_ns: int = field(default_factory=time.time_ns)

    def used_ns(self, place: int) -> int:
        """When a page counts as used, on disk. Later pages go first, since they are useless without earlier ones."""
        return self.opened_ns - 1000 * place

    def next_snapshot(self, start: int) -> int:
        """The first slot after `start` at which a recurrent state is worth keeping."""
        regular = start - start % SNAPSHOT_INTERVAL + SNAPSHOT_INTERVAL
        return min([regular, *(slot for slot in self.resumptions if slot > start)])


class FullAttention:
    """A sequence holds all its pages, and a prefix is usable up to the first that is missing."""

    grows = True  # whether a longer sequence needs more pages

    def __init__(self, pool: PagePool, index: int, group: CacheGroup) -> None:
        self.pool, self.index, self.group = pool, index, group

    def hit(self, keys: KeyAt, most: int) -> int:
        """The pages in the longest cached prefix from which this group can go on, up to `most`."""
        return next((page for page in range(most) if self.pool.find(self.index, keys(page)) is None), most)

    def needed(self, filled: int, length: int) -> range:
        """The pages that a sequence must hold for its next step, when it has filled so many of its `length` slots."""
        return range(pages_for(length))

    def find(self, keys: KeyAt, filled: int) -> list[int | None]:
        """The cached pages from which it goes on after so many slots. They are the first of those `needed`."""
        return [self.pool.find(self.index, keys(place)) for place in self.needed(filled, filled)]

    def move_on(self, tables: PageTables, needed: range) -> None:
        """Give back the pages that a sequence has finished with."""
        for place in range(tables.starts[self.index], needed.start):
            wanted = any(place in self.needed(slot, slot + 1) for slot in tables.resumptions)
            tables.starts[self.index] = place + 1
            self.pool.give_back([(self.index, tables.pages[self.index][place])], Worth.USUAL if wanted else Worth.LOW)


class SlidingWindow(FullAttention):
    """A sequence holds its window, and one step beyond. A prefix is usable if the window at its end is cached."""

    def hit(self, keys: KeyAt, most: int) -> int:
        end = most
        for page in reversed(range(most)):
            if page < first_visible_page(end * PAGE, self.group.window):
                break
            if self.pool.find(self.index, keys(page)) is None:
                end = page
        return end

    def needed(self, filled: int, length: int) -> range:
        return range(first_visible_page(filled, self.group.window), pages_for(min(length, filled + MAX_ROWS)))


class Recurrent(FullAttention):
    """A sequence holds two pages: its state, which a step only reads, and one to which the step writes the next.

    So a state is shared without a copy. One that is kept under the key of the page in which it ends is a snapshot,
    and a prefix is usable only up to one.
    """

    grows = False

    def __init__(self, pool: PagePool, index: int, group: CacheGroup) -> None:
        super().__init__(pool, index, group)
        self._settled: dict[int, int] = {}  # by page

    def hit(self, keys: KeyAt, most: int) -> int:
        return next((end for end in range(most, 0, -1) if self.pool.find(self.index, keys(end - 1)) is not None), 0)

    def needed(self, filled: int, length: int) -> range:
        return range(2)

    def find(self, keys: KeyAt, filled: int) -> list[int | None]:
        return [self.pool.find(self.index, keys((filled - 1) // PAGE))] if filled else []

    def move_on(self, tables: PageTables, needed: range) -> None:
        pages = tables.pages[self.index]
        if len(pages) == 2 and not self.pool.is_private(self.index, pages[1]):
            wanted = self._settled[pages[1]] in tables.resumptions
            self.pool.give_back([(self.index, pages.pop())], Worth.USUAL if wanted else Worth.LOW)

    def settled(self, tables: PageTables) -> int:
        """The tokens that a sequence's state has taken in, without the provisional ones. It must have one."""
        return self._settled[tables.pages[self.index][0]]

    def state(self, tables: PageTables, slot: int, provisional: int = 0) -> State:
        """For a span that starts at this slot."""
        source, target = tables.pages[self.index]
        return State(source, target, slot and slot - self._settled[source], provisional)

    def commit(self, tables: PageTables, span: Span) -> None:
        """Go on from the state that a span has left."""
        assert span.state
        self.advance(tables, span.slot + len(span.inputs) - span.state.provisional)

    def advance(self, tables: PageTables, settled: int) -> None:
        """Go on from the second page, which now holds the state after so many tokens."""
        source, target = pages = tables.pages[self.index]
        self._settled[target] = settled
        if not self.pool.is_private(self.index, source):
            tables.room = 0
        pages.reverse()
