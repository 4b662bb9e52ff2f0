"""Progress, for callers that ask for it: as bars on stderr, or as calls of their own function."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int, int], object]  # gets what is being done, how much of it is, and how much there is

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def reporting(listener: Listener | None) -> Iterator[None]:
    """Give a function the progress of all the work that this thread begins, in place of any bars."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def progress_bar(shown: bool, title: str, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar, from any thread. Work that ends within half a second shows nothing."""
    if total and (listener := _listener.get()):
        done, lock = 0, threading.Lock()

        def advance(count: int) -> None:
            nonlocal done
            with lock:
                done += count
                listener(title, done, total)

        advance(0)
        yield advance
        return
    if not shown:
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(desc=title, total=total, unit=unit, unit_scale=unit == "B", leave=False, delay=0.5) as bar:
        # tqdm draws only when it advances, and a first step, such as compiling a kernel, may take seconds.
        first_draw = threading.Timer(0.6, bar.update, [0])
        first_draw.start()
        try:
            yield bar.update
        finally:
            first_draw.cancel()
            first_draw.join()
