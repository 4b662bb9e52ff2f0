"""Streams for asyncio. An event loop must not run steps, so one thread waits on the driver in its place."""

import asyncio
import threading
from collections.abc import Iterable
from typing import Self

from npgpt.engine.driver import Driver
from npgpt.engine.request import Chunk, Generation
from npgpt.engine.state import RequestState
from npgpt.engine.streams import BaseStream


class AsyncBridge:
    """Waits on the driver for event loops, on a thread that lives only while asynchronous requests do."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._states: set[RequestState] = set()  # and not their streams, so that dropping one cancels it
        self._waiters: dict[asyncio.Future[None], tuple[RequestState, int]] = {}  # with the arguments of `wait`
        self._mutex = threading.Lock()
        self._running = False

    def add(self, state: RequestState) -> None:
        """Have a request advance until it is done, whether or not it is awaited."""
        with self._mutex:
            self._states.add(state)
            if not self._running:
                threading.Thread(target=self._run, name="npgpt-async", daemon=True).start()
                self._running = True

    async def wait(self, state: RequestState, known: int) -> None:
        """Wait until a request has more than `known` chunks, or is done."""
        if state.ready(known):
            return
        waiter = asyncio.get_running_loop().create_future()
        try:
            self._waiters[waiter] = state, known
            if not state.ready(known):  # a chunk from before the line above would wake nobody
                await waiter
        finally:
            self._waiters.pop(waiter, None)

    def _is_due(self) -> bool:
        has_chunks = any(state.generated > known for state, known in self._waiters.copy().values())
        return has_chunks or any(state.done for state in self._states.copy())

    def _run(self) -> None:
        while True:
            try:
                self._driver.wait(self._is_due)
            except BaseException as error:  # a fault in a whole step: the readers must hear of it, and later ones go on
                for state in self._states.copy():
                    state.fail(error)
            ended = {state for state in self._states.copy() if state.done}  # first, so that their readers are woken
            self._wake()
            with self._mutex:
                self._states -= ended
                self._running = bool(self._states)
                if not self._running:
                    return

    def _wake(self) -> None:
        """Wake the readers that have something to read, with one call to each event loop."""
        by_loop: dict[asyncio.AbstractEventLoop, dict[asyncio.Future[None], RequestState]] = {}
        for waiter, (state, known) in self._waiters.copy().items():
            if state.ready(known):
                self._waiters.pop(waiter, None)
                by_loop.setdefault(waiter.get_loop(), {})[waiter] = state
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
        self._bridge = bridge
        bridge.add(state)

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
            await self._bridge.wait(self._state, self._delivered + chunks - 1)
        except BaseException:
            self.close()
            raise
