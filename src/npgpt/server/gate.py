"""What every request passes before a route sees it."""

import asyncio
import hmac
import time

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from npgpt.server.errors import ApiError
from npgpt.server.metrics import Metrics
from npgpt.server.settings import Settings

_CLIENT_LEFT = 499  # nginx's status for it


class Gate:
    """Checks the API key, and counts the request. Plain ASGI: all that it adds to a token is one call."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics
        self._key = settings.api_key.encode() if settings.api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived, begun, status = time.perf_counter(), 0, _CLIENT_LEFT

        async def observed(message: Message) -> None:
            nonlocal begun, status
            if "status" in message:
                begun = message["status"]
            elif not message.get("more_body"):
                status = begun
            await send(message)

        try:
            refusal = self._refusal(scope)
            await (refusal.response() if refusal else self._app)(scope, receive, observed)
        finally:
            route = getattr(scope.get("route"), "path", "other")  # never the client's own text
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - arrived)

    def _refusal(self, scope: Scope) -> ApiError | None:
        if scope["path"] == "/health":
            return None
        headers = Headers(scope=scope)
        if self._key is None:
            # Any web page can make a browser post to localhost. Browsers say which page did; other clients don't.
            if "origin" in headers:
                return ApiError("requests from web pages are served only when the server has an API key", 403)
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode("latin-1"), self._key):
            return None
        message = 'the API key is missing or wrong; send it as "Authorization: Bearer KEY"'
        return ApiError(message, 401, code="invalid_api_key")


async def read_body(request: Request, settings: Settings) -> bytes:
    """Refused as soon as its header, or what has arrived of it, is over the limit."""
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
        raise ApiError("the client left before it had sent the body", _CLIENT_LEFT) from None
    if max(size, len(body)) > settings.max_body:
        raise ApiError(f"the body is over the limit of {settings.max_body:,} bytes", 413, code="request_too_large")
    return bytes(body)
