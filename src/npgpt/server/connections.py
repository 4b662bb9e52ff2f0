"""Limits how long, and on how many connections, the server waits for its clients. uvicorn would wait for good."""

import asyncio
import logging
from typing import Any

# Not httptools' protocol, which takes headers of any size.
from uvicorn.protocols.http.h11_impl import H11Protocol

from npgpt.server import Settings

logger = logging.getLogger(__name__)


def guarded_protocol(settings: Settings, max_idle: int) -> type[asyncio.Protocol]:
    """Make uvicorn's protocol drop a client that is too slow to send a request's head, or to read its reply.

    A connection is idle while the next move is its client's. Beyond `max_idle` of them, the longest silent is dropped,
    so a new client always gets in.
    """
    idle: dict[H11Protocol, None] = {}  # the longest silent first

    class Protocol(H11Protocol):
        _head_deadline: asyncio.TimerHandle | None = None
        _read_deadline: asyncio.TimerHandle | None = None
        _lost = False

        def connection_made(self, transport: Any) -> None:
            transport.set_write_buffer_limits(0)  # any byte that the system has no room for pauses writing
            super().connection_made(transport)
            self._review(head_begun=True)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._review(head_begun=True)  # the rest of a refused body has no longer than a head has

        def on_response_complete(self) -> None:
            self.cycle.body = bytearray()  # what was left unread of a refused body
            super().on_response_complete()
            self._review(head_begun=bool(self.conn.trailing_data[0]))

        def pause_writing(self) -> None:
            self._read_deadline = self.loop.call_later(settings.read_seconds, self._drop_reader)
            super().pause_writing()
            self._review()

        def resume_writing(self) -> None:
            _cancel(self._read_deadline)
            super().resume_writing()
            self._review()

        def connection_lost(self, exc: Exception | None) -> None:
            self._lost = True
            idle.pop(self, None)
            _cancel(self._head_deadline)
            _cancel(self._read_deadline)
            super().connection_lost(None)  # given an error, uvicorn holds all its state until the keep-alive ends

        def _review(self, head_begun: bool = False) -> None:
            """After an event, set or clear the head's deadline, and note whether the connection is idle."""
            if self._lost:
                return
            in_request = self.cycle is not None and not self.cycle.response_complete
            if in_request:
                _cancel(self._head_deadline)
                self._head_deadline = None
            elif head_begun and not self._head_deadline:
                self._head_deadline = self.loop.call_later(settings.head_seconds, self.transport.abort)
            idle.pop(self, None)
            if not in_request or self.cycle.more_body or self.flow.write_paused:
                idle[self] = None
            if len(idle) > max_idle:
                oldest = next(iter(idle))
                del idle[oldest]
                oldest.transport.abort()

        def _drop_reader(self) -> None:
            logger.warning("dropped a client that didn't read its reply for %g seconds", settings.read_seconds)
            self.transport.abort()

    return Protocol


def _cancel(deadline: asyncio.TimerHandle | None) -> None:
    if deadline:
        deadline.cancel()
