"""Writes a reply to its connection, and stops the work when the client goes away."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from npgpt.engine.request import Chunk, Generation, Request
from npgpt.server.errors import ApiError, as_api_error

Json = dict[str, Any]

EVENTS = "text/event-stream; charset=utf-8"


class Reply(ABC):
    """What a text route asks of the engine, and how it writes the results: whole, or as server-sent events."""

    requests: Sequence[Request]

    @abstractmethod
    def whole(self, generations: Sequence[Generation]) -> Json: ...

    @abstractmethod
    def events(self, index: int, chunk: Chunk) -> str:
        """Return the events for a chunk of the request at `index`."""

    @abstractmethod
    def last_events(self, generations: Sequence[Generation]) -> str: ...


class Wire:
    """Writes a reply's body. Headers wait for the first bytes, so an error before then still gets its status code."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.media_type = "application/json"
        self.started = False

    async def write(self, data: bytes, *, last: bool = False) -> None:
        if not self.started:
            self.started = True
            headers = [(b"content-type", self.media_type.encode())]
            if last:
                headers.append((b"content-length", b"%d" % len(data)))
            else:  # keep proxies from holding the stream back
                headers += [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})


class CancellableResponse(Response):
    """Runs `work`, and cancels it if the client disconnects, whether or not anything has been written."""

    def __init__(self, work: Callable[[Wire], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        wire = Wire(send)
        try:
            async with asyncio.TaskGroup() as tasks:
                work = tasks.create_task(self._work(wire))
                watch = tasks.create_task(_cancel_on_disconnect(receive, work))
                work.add_done_callback(lambda _: watch.cancel())
            return
        except asyncio.CancelledError:  # only a shutdown that has stopped waiting cancels this task
            failure = ApiError("the server shut down before this request was finished", 503)
        except Exception as error:
            failure = as_api_error(error)
        if not wire.started:
            await failure.response(scope)(scope, receive, send)
        elif wire.media_type == EVENTS:
            await wire.write(f"data: {failure.as_json()}\n\n".encode(), last=True)
        # Audio has no place for an error. Left unfinished, its connection is closed, and the client notices.


async def _cancel_on_disconnect(receive: Receive, work: asyncio.Task[None]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    work.cancel()
