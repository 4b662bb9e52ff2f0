"""A request's chunks, as they come."""

from typing import Self

from npgpt.engine.driver import Driver
from npgpt.engine.request import Chunk, Generation
from npgpt.engine.state import RequestState


class BaseStream:
    def __init__(self, driver: Driver, state: RequestState, owner: object) -> None:
        self._driver, self._state = driver, state
        self._owner = owner  # an engine closes when it is dropped, so its streams keep it alive
        self._delivered = 0
        self._closed = False

    def close(self) -> None:
        """Cancel the request, and free its cache. Dropping the stream does the same."""
        self._closed = True
        self._driver.cancel([self._state])

    @property
    def progress(self) -> tuple[int, int]:
        """How many of the prompt's tokens have been read, and how many it has. Any thread may ask."""
        total = len(self._state.request.prompt)
        return min(self._state.prompt_read, total), total

    def result(self) -> Generation:
        """All that has been generated so far."""
        return self._state.result()

    def __del__(self) -> None:
        if not self._state.done:
            self.close()

    def ready(self) -> bool:
        """Whether the next chunk, or the end, can be had without waiting."""
        return self._state.ready(self._delivered)

    def _next(self) -> Chunk | None:
        """Once `ready`: the next chunk, or None at the end."""
        state = self._state
        if self._closed:
            return None
        if self._delivered < state.generated:
            self._delivered += 1
            return state.transcript.chunk(self._delivered - 1)
        if state.error is not None:
            raise state.error
        return None


class Stream(BaseStream):
    """An iterator of chunks. It holds no lock between them, so it may be read slowly, or from any thread."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            self._driver.wait(self.ready)
        except BaseException:
            self.close()
            raise
        if chunk := self._next():
            return chunk
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
