"""Streams for asyncio. An event loop must not run steps, so one thread waits on the driver in its place."""

import asyncio
import threading
from collections.abc import Iterable
from typing import Self

from npgpt.engine.driver import Driver
from npgpt.engine.request import Chunk, Generation
from npgpt.engine.state import RequestState
from npgpt.engine.streams import BaseStream


class _Listener:
    """What the bridge knows of a stream. It doesn't hold the stream, so that dropping one cancels it."""

    def __init__(self, state: RequestState) -> None:
        self.state = state
        self.known = 0  # wake the reader when the request has more chunks than this, or is done
        self.waiter: asyncio.Future[None] | None = None  # only the reader sets this
        self.woken: asyncio.Future[None] | None = None  # and only the bridge this

    def due(self) -> bool:
        return self.state.done or (self.waiter is not self.woken and self.state.generated > self.known)


class AsyncBridge:
    """Waits on the driver for event loops, on a thread that lives only while asynchronous requests do."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._listeners: dict[_Listener, None] = {}
        self._mutex = threading.Lock()
        self._running = False

    def listen(self, state: RequestState) -> _Listener:
        listener = _Listener(state)
        with self._mutex:
            self._listeners[listener] = None
            if not self._running:
                threading.Thread(target=self._run, name="npgpt-async", daemon=True).start()
                self._running = True
        return listener

    async def wait(self, listener: _Listener, known: int) -> None:
        """Wait until the request has more than `known` chunks, or is done."""
        while not listener.state.ready(known):
            waiter = asyncio.get_running_loop().create_future()
            listener.known, listener.waiter = known, waiter
            if not listener.state.ready(known):  # a chunk from before the line above would wake nobody
                await waiter

    def _run(self) -> None:
        listeners = self._listeners
        while True:
            with self._mutex:
                if not listeners:
                    self._running = False
                    return
            try:
                self._driver.wait(lambda: any(listener.due() for listener in list(listeners)))
            except BaseException as error:  # a fault in a whole step: the readers must hear of it, and later ones go on
                for listener in list(listeners):
                    listener.state.fail(error)
            self._wake([listener for listener in list(listeners) if listener.due()])

    def _wake(self, due: list[_Listener]) -> None:
        """Wake these readers, with one call to each event loop."""
        by_loop: dict[asyncio.AbstractEventLoop, dict[asyncio.Future[None], RequestState]] = {}
        for listener in due:
            if listener.state.done:
                del self._listeners[listener]
            waiter = listener.woken = listener.waiter
            if waiter is not None and not waiter.done():
                by_loop.setdefault(waiter.get_loop(), {})[waiter] = listener.state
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

    def __init__(self, driver: Driver, state: RequestState, owner: object, bridge: AsyncBridge) -> None:
        super().__init__(driver, state, owner)
        self._bridge, self._listener = bridge, bridge.listen(state)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        await self.wait_for(1)
        if chunk := self._next():
            return chunk
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def counts(self) -> dict[str, int]:
        """Its tokens so far, even if it has failed."""
        state = self._state
        return {
            "prompt_tokens": len(state.request.prompt),
            "cached_tokens": state.cached_tokens or 0,
            "completion_tokens": len(state.transcript.tokens),
        }

    async def finish(self) -> Generation:
        """Wait for the end, with no wake-up for each token."""
        await self.wait_for(self._state.request.max_tokens + 2)
        return self.result()

    async def wait_for(self, chunks: int) -> None:
        """Wait until this many unread chunks are there, or the request has ended."""
        try:
            await self._bridge.wait(self._listener, self._delivered + chunks - 1)
        except BaseException:
            self.close()
            raise
