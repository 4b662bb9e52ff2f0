"""The kinds of cache group. Each says how long a cached prefix it can use, and which pages a step needs."""

from npgpt.backends.cache_layout import PAGE, CacheGroup, first_visible_page, pages_for
from npgpt.backends.step import MAX_ROWS
from npgpt.engine.cache.keys import Keys
from npgpt.engine.cache.pool import PagePool


class FullAttention:
    """A sequence holds all its pages, and a prefix is usable up to the first that is missing."""

    required = True  # whether a step of the main model needs these pages filled

    def __init__(self, pool: PagePool, index: int, group: CacheGroup) -> None:
        self.pool, self.index, self.group = pool, index, group

    def hit(self, keys: Keys, most: int) -> int:
        """The pages in the longest cached prefix from which this group can go on, up to `most`."""
        return next((page for page in range(most) if self.pool.find(self.index, keys(page)) is None), most)

    def needed(self, filled: int, length: int) -> range:
        """The pages that a sequence must hold for its next step, when it has filled so many of its `length` slots."""
        return range(pages_for(length))


class SlidingWindow(FullAttention):
    """A sequence holds its window, and one step beyond. A prefix is usable if the window at its end is cached."""

    def hit(self, keys: Keys, most: int) -> int:
        end = most
        for page in reversed(range(most)):
            if page < first_visible_page(end * PAGE, self.group.window):
                break
            if self.pool.find(self.index, keys(page)) is None:
                end = page
        return end

    def needed(self, filled: int, length: int) -> range:
        return range(first_visible_page(filled, self.group.window), pages_for(min(length, filled + MAX_ROWS)))


class DraftCache(FullAttention):
    """A draft model's. That model catches up when it is asked to guess, and publishes its pages itself."""

    required = False
