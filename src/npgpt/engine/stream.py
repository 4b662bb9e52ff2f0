"""A request's chunks, as they come."""

from typing import TYPE_CHECKING, Self

from npgpt.engine.job import Job
from npgpt.engine.results import Chunk, Generation

if TYPE_CHECKING:
    from npgpt.engine.engine import Engine


class BaseStream:
    def __init__(self, engine: "Engine", job: Job) -> None:
        self._engine, self._job = engine, job
        self._given = 0
        self._closed = False

    def close(self) -> None:
        """Cancel the request, and free its cache. Dropping the stream does the same."""
        self._closed = True
        self._engine.driver.cancel([self._job])

    def result(self) -> Generation:
        """All that has been generated so far."""
        return self._job.result()

    def __del__(self) -> None:
        if not self._job.done:
            self.close()

    def _has_news(self) -> bool:
        return self._job.has_news(self._given)

    def _next(self) -> Chunk | None:
        """Once there is news: the next chunk, or None at the end."""
        job = self._job
        if self._closed:
            return None
        if self._given < len(job.chunks):
            self._given += 1
            return job.chunks[self._given - 1]
        if job.error is not None:
            raise job.error
        return None


class Stream(BaseStream):
    """An iterator of chunks. It holds no lock between them, so it may be read slowly, or from any thread."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            self._engine.driver.wait(self._has_news)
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
