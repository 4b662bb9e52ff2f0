"""Writes a reply to its connection, and stops the work when the client goes away."""

import asyncio
import os
import threading
import time
import traceback
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import IO, Any, TypeVar

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from npgpt.api.dialects import dialect_of
from npgpt.api.encoding import Json, json_pieces
from npgpt.api.errors import ApiError, as_api_error

T = TypeVar("T")
Work = Callable[["Wire"], Coroutine[Any, Any, None]]

CLIENT_LEFT = 499  # nginx's status for a client that closed its connection

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_WRITE_BYTES = 2**18  # a longer reply is sent in parts
_TURN_SECONDS = 0.02  # of encoding one reply, before other requests get their turns


def error_response(error: ApiError, scope: Scope, headers: Mapping[str, str] | None = None) -> Response:
    """Write an error in its route's dialect, and note it for the log."""
    if error.status != CLIENT_LEFT:
        scope["error"] = str(error)
    content = "".join(json_pieces(dialect_of(scope["path"], Headers(scope=scope)).error(error)))
    return Response(content, error.status, headers or _ERROR_HEADERS.get(error.status), "application/json")


@contextmanager
def cancellable(items: Iterable[T]) -> Iterator[Iterator[T]]:
    """Yield an iterator for another thread. It stops at its next item once the block has ended."""
    ended = threading.Event()
    try:
        yield takewhile(lambda _: not ended.is_set(), items)
    finally:
        ended.set()


async def in_thread(items: Iterable[T]) -> list[T]:
    """Run a slow generator beside the event loop, for as long as its request lasts."""
    with cancellable(items) as wanted:
        return await asyncio.to_thread(list, wanted)


class Wire:
    """Writes a reply's body. Headers wait for the first bytes, so an error before then still gets its status code."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.media_type = "application/json"
        self.started = False
        self.error_events: Callable[[ApiError], str] | None = None  # if the reply is a stream of events
        self._writing = asyncio.Lock()  # choices stream side by side, and an event may take many writes
        self._last_write = time.monotonic()

    async def keep_alive(self, writers: Collection[asyncio.Task[None]], event: str, seconds: float) -> None:
        """Until these tasks have ended, send an event whenever they have written nothing for so long."""
        due = time.monotonic() + seconds
        while (await asyncio.wait(writers, timeout=due - time.monotonic()))[1]:
            if self._last_write + seconds <= time.monotonic():
                await self.write_text([event])
            due = self._last_write + seconds

    async def write_json(self, value: Json) -> None:
        await self.write_text(json_pieces(value), last=True)

    async def write_text(self, pieces: Iterable[str], *, last: bool = False) -> None:
        async with self._writing:
            unsent, since = bytearray(), time.perf_counter()
            for piece in pieces:
                unsent += piece.encode()
                if len(unsent) >= _WRITE_BYTES:
                    await self.write(bytes(unsent))
                    unsent.clear()
                if time.perf_counter() - since > _TURN_SECONDS:
                    await asyncio.sleep(0)
                    since = time.perf_counter()
            if unsent or last:
                await self.write(bytes(unsent), last=last)

    async def write_file(self, file: IO[bytes]) -> None:
        """Send all of a file as the body."""
        await self._start(file.seek(0, os.SEEK_END))
        file.seek(0)
        while part := file.read(_WRITE_BYTES):
            await self.write(part)
            await asyncio.sleep(0)
        await self.write(b"", last=True)

    async def write(self, data: bytes, *, last: bool = False) -> None:
        if not self.started:
            await self._start(len(data) if last else None)
        for start in range(0, len(data) or 1, _WRITE_BYTES):  # a client has a limited time to read each part
            end = start + _WRITE_BYTES
            more = not last or end < len(data)
            await self._send({"type": "http.response.body", "body": data[start:end], "more_body": more})
        self._last_write = time.monotonic()

    async def _start(self, length: int | None) -> None:
        self.started = True
        headers = [(b"content-type", self.media_type.encode())]
        if length is None:  # keep proxies from holding the stream back
            headers += [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
        else:
            headers.append((b"content-length", b"%d" % length))
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})


class CancellableResponse(Response):
    """Runs `work`, and cancels it if the client disconnects, whether or not anything has been written."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        wire = Wire(send)
        try:
            async with asyncio.TaskGroup() as tasks:
                work = tasks.create_task(self._answer(wire))
                watch = tasks.create_task(_cancel_on_disconnect(receive, work))
                work.add_done_callback(lambda _: watch.cancel())
            failure = None if work.cancelled() else work.result()
        except asyncio.CancelledError:  # only a shutdown that has stopped waiting cancels this task
            failure = ApiError("the server shut down before this request was finished", 503)
        if failure is None:
            return
        scope["error"] = str(failure)
        if not wire.started:
            await error_response(failure, scope)(scope, receive, send)
        elif wire.error_events:
            with suppress(TimeoutError):
                async with asyncio.timeout(1):  # a client that doesn't read must not hold up a shutdown
                    await wire.write(wire.error_events(failure).encode(), last=True)
        # Audio and JSON have no place for an error. Left unfinished, the connection is closed, and the client notices.

    async def _answer(self, wire: Wire) -> ApiError | None:
        try:
            await self._work(wire)
        except BaseException as error:
            # asyncio's errors are in reference cycles, which would keep all that the request holds until a collection.
            traceback.clear_frames(error.__traceback__)
            if isinstance(error, asyncio.CancelledError):
                raise
            return as_api_error(error)
        return None


async def _cancel_on_disconnect(receive: Receive, work: asyncio.Task[Any]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    work.cancel()
