"""Progress bars on stderr, for callers that ask for them."""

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
        yield bar.update
