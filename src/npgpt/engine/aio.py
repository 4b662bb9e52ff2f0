"""Streams for asyncio. An event loop must not run steps, so one thread waits on the driver in its place."""

import asyncio
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from npgpt.engine.driver import Driver
from npgpt.engine.job import Job
from npgpt.engine.results import Chunk, Generation
from npgpt.engine.stream import BaseStream

if TYPE_CHECKING:
    from npgpt.engine.engine import Engine


class _Listener:
    """What the pump knows of a stream. It doesn't hold the stream, so that dropping one cancels it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.known = 0  # wake the reader when the job has more chunks than this, or is done
        self.waiter: asyncio.Future[None] | None = None  # only the reader sets this
        self.woken: asyncio.Future[None] | None = None  # and only the pump this

    def due(self) -> bool:
        return self.job.done or (self.waiter is not self.woken and len(self.job.chunks) > self.known)


class Pump:
    """A caller like any other, on a thread that lives only while asynchronous requests do."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._listeners: dict[_Listener, None] = {}
        self._mutex = threading.Lock()
        self._running = False

    def listen(self, job: Job) -> _Listener:
        listener = _Listener(job)
        with self._mutex:
            self._listeners[listener] = None
            if not self._running:
                threading.Thread(target=self._pump, name="npgpt-async", daemon=True).start()
                self._running = True
        return listener

    async def wait(self, listener: _Listener, known: int) -> None:
        """Until the job has more than `known` chunks, or is done."""
        while not listener.job.has_news(known):
            waiter = asyncio.get_running_loop().create_future()
            listener.known, listener.waiter = known, waiter
            if not listener.job.has_news(known):  # news from before the line above would wake nobody
                await waiter

    def _pump(self) -> None:
        listeners = self._listeners
        while True:
            with self._mutex:
                if not listeners:
                    self._running = False
                    return
            try:
                self._driver.wait(lambda: any(listener.due() for listener in list(listeners)))
            except Exception as error:  # a fault in a step: the readers must hear of it
                for listener in list(listeners):
                    listener.job.fail(error)
            self._wake([listener for listener in list(listeners) if listener.due()])

    def _wake(self, due: list[_Listener]) -> None:
        """One call to each event loop for a whole step."""
        by_loop: dict[asyncio.AbstractEventLoop, dict[asyncio.Future[None], Job]] = {}
        for listener in due:
            if listener.job.done:
                del self._listeners[listener]
            waiter = listener.woken = listener.waiter
            if waiter is not None and not waiter.done():
                by_loop.setdefault(waiter.get_loop(), {})[waiter] = listener.job
        for loop, waiters in by_loop.items():
            try:
                loop.call_soon_threadsafe(_resolve, waiters)
            except RuntimeError:  # the loop has closed
                self._driver.cancel(waiters.values())


def _resolve(waiters: Iterable[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)


class AsyncStream(BaseStream):
    """An asynchronous iterator of chunks, for one task at a time. Cancelling that task cancels the request."""

    def __init__(self, engine: "Engine", job: Job, pump: Pump) -> None:
        super().__init__(engine, job)
        self._pump, self._listener = pump, pump.listen(job)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        await self._wait(self._given)
        if chunk := self._next():
            return chunk
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def _finish(self) -> Generation:
        await self._wait(self._job.request.max_tokens + 1)
        return self.result()

    async def _wait(self, known: int) -> None:
        try:
            await self._pump.wait(self._listener, known)
        except BaseException:
            self.close()
            raise
