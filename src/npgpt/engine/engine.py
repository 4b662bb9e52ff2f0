"""The engine's front: check requests, queue them, and wait for them in the way that suits the caller."""

import os
import weakref
from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from npgpt.backends.ops import ModelDims
from npgpt.backends.step import MAX_OUTPUTS, PAGE, Backend
from npgpt.engine.driver import Driver
from npgpt.engine.job import Job
from npgpt.engine.request import Limits, Request
from npgpt.engine.results import Generation, Stats
from npgpt.engine.scheduler import Scheduler
from npgpt.engine.stream import Stream
from npgpt.errors import NpgptError

if TYPE_CHECKING:
    from npgpt.engine.aio import AsyncStream, Pump

Key = TypeVar("Key")


class Engine:
    """Safe from any thread. It owns the backend, and closes it: on `close`, when dropped, or at exit."""

    def __init__(
        self, backend: Backend, dims: ModelDims, pages: int, *, page_size: int, positions: int | None = None
    ) -> None:
        self.limits = Limits(dims, positions or dims.context, pages * PAGE)
        self.driver = Driver(backend, Scheduler(backend, dims.vocab, pages, page_size))
        self._pumps: dict[int, Pump] = {}  # by process: a forked child has none of its parent's threads
        self._finalizer = weakref.finalize(self, self.driver.close)

    def check(self, request: Request) -> Request:
        """Raise what submitting it would. The result has `max_tokens` cut to what fits."""
        return self.limits.fit(request)

    def stream(self, request: Request) -> Stream:
        stream = Stream(self, job := Job(self.check(request)))
        self.driver.submit(job)
        return stream

    def astream(self, request: Request) -> "AsyncStream":
        from npgpt.engine.aio import AsyncStream, Pump

        pump = self._pumps.get(os.getpid()) or self._pumps.setdefault(os.getpid(), Pump(self.driver))
        self.driver.submit(job := Job(self.check(request)))
        return AsyncStream(self, job, pump)

    async def arun(self, request: Request) -> Generation:
        return await self.astream(request)._finish()

    def run(self, requests: Iterable[Request]) -> list[Generation]:
        """The results, in order. The first error cancels the rest."""
        results: dict[int, Generation] = {}
        with closing(self.as_completed(enumerate(requests), MAX_OUTPUTS)) as outcomes:
            for index, outcome in outcomes:
                if isinstance(outcome, NpgptError):
                    raise outcome
                results[index] = outcome
        return [results[index] for index in range(len(results))]

    def as_completed(
        self, requests: Iterable[tuple[Key, Request]], window: int = 32
    ) -> Generator[tuple[Key, Generation | NpgptError], None, None]:
        """Each result, or error, as it comes. Reads only as far ahead as keeps `window` requests queued."""
        queue, live = iter(requests), dict[Job, Key]()
        try:
            while True:
                while len(live) < window and (entry := next(queue, None)):
                    key, request = entry
                    try:
                        job = Job(self.check(request))
                    except NpgptError as error:
                        yield key, error
                        continue
                    live[job] = key
                    self.driver.submit(job)
                if not live:
                    return
                self.driver.wait(partial(_any_done, tuple(live)))
                for job in [job for job in live if job.done]:
                    yield live.pop(job), job.error if isinstance(job.error, NpgptError) else job.result()
        finally:
            self.driver.cancel(live)

    def stats(self) -> Stats:
        return self.driver.stats()

    def close(self) -> None:
        """Requests that are under way end with an error."""
        self.driver.close()
        self._finalizer.detach()


def _any_done(jobs: tuple[Job, ...]) -> bool:
    return any(job.done for job in jobs)
