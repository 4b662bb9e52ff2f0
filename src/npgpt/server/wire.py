"""Writes a reply to its connection, and stops the work when the client goes away."""

import asyncio
import json
import os
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from types import GeneratorType
from typing import IO, Any, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from npgpt.engine.request import Chunk, Request
from npgpt.engine.streams import BaseStream
from npgpt.server.errors import ApiError, as_api_error

Json = dict[str, Any]  # a generator in it stands for an array, whose items are made as they are written
T = TypeVar("T")

EVENTS = "text/event-stream; charset=utf-8"

_WRITE_BYTES = 2**18  # a longer reply is sent in parts
_TURN_SECONDS = 0.02  # of encoding one reply, before other requests get their turns
_SLICE = 2**16  # of a long string or list
_encode = json.JSONEncoder(separators=(",", ":")).encode


def json_pieces(value: Any) -> Iterator[str]:
    """Encode a value bit by bit, so that a large one is never in memory as text, nor a generator as a list."""
    if isinstance(value, GeneratorType):
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from json_pieces(item)
        yield "]"
    elif not _is_large(value):
        yield _encode(value)
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{_encode(key)}:"
            yield from json_pieces(item)
        yield "}"
    else:
        opening, separator, closing = ("[", ",", "]") if isinstance(value, list) else ('"', "", '"')
        for start in range(0, len(value), _SLICE):
            yield (separator if start else opening) + _encode(value[start : start + _SLICE])[1:-1]
        yield closing


def _is_large(value: Any) -> bool:
    if type(value) is dict:
        return any(map(_is_large, value.values()))
    return type(value) is GeneratorType or (type(value) in (str, list) and len(value) > _SLICE)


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


def prompt_details(cached: int, truncated: int) -> Json:
    """The details of a prompt in OpenAI's `usage`, which has no count of the tokens that were cut."""
    return {"cached_tokens": cached} | ({"truncated_tokens": truncated} if truncated else {})


class Reply(ABC):
    """What a text route asks of the engine, and how it writes the results: whole, or as server-sent events.

    It gets the streams once they have ended, and takes one result at a time: all their texts together may be huge.
    """

    requests: Sequence[Request]

    @abstractmethod
    def whole(self, streams: Sequence[BaseStream]) -> Json: ...

    @abstractmethod
    def events(self, index: int, chunk: Chunk) -> Iterator[str]:
        """Yield the text of the events for a chunk of the request at `index`."""

    @abstractmethod
    def last_events(self, streams: Sequence[BaseStream]) -> str: ...

    def error_events(self, error: ApiError) -> str:
        """Return the events that end a stream that has failed."""
        return _error_event(error)


def _error_event(error: ApiError) -> str:
    return f"data: {error.as_json()}\n\n"


class Wire:
    """Writes a reply's body. Headers wait for the first bytes, so an error before then still gets its status code."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.media_type = "application/json"
        self.started = False
        self.error_events: Callable[[ApiError], str] = _error_event
        self._writing = asyncio.Lock()  # choices stream side by side, and an event may take many writes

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

    def __init__(self, work: Callable[[Wire], Coroutine[Any, Any, None]]) -> None:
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
        if not wire.started:
            await failure.response(scope)(scope, receive, send)
        elif wire.media_type == EVENTS:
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
