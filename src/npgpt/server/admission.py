"""Decides which requests the server takes on: by their API key, their size, and the room in the queue."""

import asyncio
import hmac
import ipaddress
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request

from npgpt.server import Settings
from npgpt.server.errors import CLIENT_LEFT, ApiError
from npgpt.server.playground import PLAYGROUND_FILES


def check_access(request: Request, settings: Settings) -> None:
    """Refuse a request with a wrong API key, or one from another web page if the server has no key."""
    if request.scope["path"] == "/health":
        return
    if not settings.api_key:
        # Any web page can make a browser post to localhost. Browsers say which page did; other clients don't.
        if "origin" in request.headers and not _from_own_page(request):
            raise ApiError(
                "without an API key, this server answers no web page but its own, at localhost or an IP address", 403
            )
        return
    if request.scope["path"] in PLAYGROUND_FILES:
        return
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode("latin-1"), settings.api_key.encode()):
        message = 'the API key is missing or wrong; send it as "Authorization: Bearer KEY"'
        raise ApiError(message, 401, code="invalid_api_key")


def _from_own_page(request: Request) -> bool:
    """Any name but localhost could be another site's, which its DNS has pointed at this server."""
    origin = request.headers["origin"]
    if origin != f"{request.scope['scheme']}://{request.headers.get('host')}":
        return False
    try:
        name = urlsplit(origin).hostname or ""
        return name == "localhost" or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


async def read_body(request: Request, settings: Settings) -> bytes:
    """Read a request's body. Refuse it as soon as its header, or what has arrived of it, is over the limit."""
    body = bytearray()
    size = int(request.headers.get("content-length", 0))
    try:
        if size <= settings.max_body:
            async with asyncio.timeout(settings.body_seconds):
                async for piece in request.stream():
                    body += piece
                    if len(body) > settings.max_body:
                        break
    except TimeoutError:
        raise ApiError(f"the body didn't arrive within {settings.body_seconds:g} seconds", 408) from None
    except ClientDisconnect:
        raise ApiError("the client left before it had sent the body", CLIENT_LEFT) from None
    if max(size, len(body)) > settings.max_body:
        raise ApiError(f"the body is over the limit of {settings.max_body:,} bytes", 413, code="request_too_large")
    return bytes(body)


class Admission:
    """Counts the choices that are running or waiting. Only the event loop touches it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.taken = 0

    @contextmanager
    def places(self, choices: int) -> Iterator[None]:
        """Hold a place in the queue for each choice while the block runs, or refuse the request."""
        queue = self._settings.max_queue
        if choices > (most := min(self._settings.max_choices, queue)):
            raise ApiError(f"this asks for {choices:,} choices (prompts times n), and the limit is {most:,}; split it")
        if self.taken + choices > queue:
            message = f"the queue is full ({self.taken:,} of {queue:,} places are taken); try again shortly"
            raise ApiError(message, 429, code="rate_limit_exceeded")
        self.taken += choices
        try:
            yield
        finally:
            self.taken -= choices
