"""Reads request bodies, within one budget for all that are arriving, being parsed or being answered."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect, Request

from npgpt.api.errors import ApiError
from npgpt.server import Settings
from npgpt.server.wire import CLIENT_LEFT

SMALL_BODY = 2**16  # bytes. A smaller body always has room: the limits on connections and the queue bound their number.
_BUDGET_BODIES = 32  # the budget, in bodies of the largest size


@dataclass(eq=False)
class Upload:
    """One request's body."""

    client: str
    size: int = 0  # bytes so far
    pieces: bytearray = field(default_factory=bytearray)
    deadline: asyncio.Timeout | None = None  # while it is arriving
    evicted: bool = False


class Uploads:
    """The budget for bodies. Only the event loop touches it.

    A client may hold no more than it leaves free, so there is always room for another. At that limit its unfinished
    bodies give way, the longest silent first, so a stalled upload can't keep out a live one either.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._budget = _BUDGET_BODIES * settings.max_body
        self._counted: dict[Upload, None] = {}  # the longest silent first

    @property
    def held(self) -> int:
        return sum(upload.size for upload in list(self._counted))

    @contextmanager
    def open(self, client: str) -> Iterator[Upload]:
        """Make a request's upload. What is read into it counts until the block ends."""
        upload = Upload(client)
        try:
            yield upload
        finally:
            self._counted.pop(upload, None)

    async def read(self, request: Request, upload: Upload) -> bytes:
        """Read a request's body. Refuse it as soon as its header, or what has arrived of it, is over a limit."""
        seconds = self._settings.body_seconds
        self._check_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(seconds) as upload.deadline:
                async for piece in request.stream():
                    if not upload.evicted:
                        self._add(upload, piece)
            body = bytes(upload.pieces)
        except TimeoutError:
            if not upload.evicted:
                raise ApiError(f"the body didn't arrive within {seconds:g} seconds", 408) from None
        except ClientDisconnect:
            raise ApiError("the client left before it had sent the body", CLIENT_LEFT) from None
        finally:
            upload.deadline = None
            upload.pieces.clear()
        if upload.evicted:
            message = "the server holds too many large request bodies; try again shortly"
            raise ApiError(message, 429, code="rate_limit_exceeded")
        return body

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body):
            raise ApiError(f"the body is over the limit of {limit:,} bytes", 413, code="request_too_large")

    def _add(self, upload: Upload, piece: bytes) -> None:
        self._check_size(upload.size + len(piece))
        upload.pieces += piece
        upload.size += len(piece)
        if upload.size < SMALL_BODY:
            return
        self._counted.pop(upload, None)
        self._counted[upload] = None
        own = [each for each in self._counted if each.client == upload.client]
        excess = sum(each.size for each in own) - (self._budget - self.held)
        for each in own:  # `upload` comes last
            if excess > 0 and each.deadline:
                excess -= 2 * each.size  # the client holds less, and more is free
                self._evict(each, each.deadline)

    def _evict(self, upload: Upload, deadline: asyncio.Timeout) -> None:
        del self._counted[upload]
        upload.evicted = True
        upload.pieces.clear()
        if not deadline.expired():
            deadline.reschedule(0)  # wakes its reader
