"""Progress bars on stderr, for callers that ask for them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(shown: bool, title: str, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar. Work that ends within half a second shows nothing."""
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
