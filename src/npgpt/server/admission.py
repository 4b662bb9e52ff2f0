"""Decides which requests the server takes on: by their host and API key, and by the room in the queue."""

import hmac
import ipaddress
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from starlette.requests import Request

from npgpt.api.dialects import dialect_of
from npgpt.api.errors import ApiError
from npgpt.server import Settings
from npgpt.server.playground import PLAYGROUND_FILES

_HOST = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[^:]+?)\.?)(?::[0-9]*)?")


def check_access(request: Request, settings: Settings) -> str:
    """Refuse a request for another host, with a wrong API key, or from another web page if the server has no key.

    Returns the client, which is its API key, or "" where it needs none.
    """
    path, host = request.scope["path"], request.headers.get("host")
    if settings.hosts is not None and host and not _is_own_host(host, settings.hosts):
        raise ApiError(f"this server doesn't answer to the host {host!r:.100}; start it with --allow-host NAME", 403)
    if path in ("/health", "/live") or (request.method == "OPTIONS" and allowed_origin(request, settings)):
        return ""  # a browser's preflight has no key, and gets only headers
    if settings.api_keys:
        return "" if path in PLAYGROUND_FILES else _checked_key(request, settings.api_keys)
    # Any web page can make a browser post to localhost. Browsers say which page did; other clients don't.
    origin = request.headers.get("origin")
    is_own = origin and origin == f"{request.scope['scheme']}://{host}" and _is_own_host(host, settings.hosts or ())
    if origin is None or is_own or allowed_origin(request, settings):
        return ""
    message = "without an API key, this server answers no web page but its own"
    raise ApiError(f"{message}, at localhost, an IP address or a name given to --allow-host; see --allow-origin", 403)


def allowed_origin(request: Request, settings: Settings) -> str | None:
    """Return the web page that sent a request, if it is another site's and the operator allows it."""
    origin = request.headers.get("origin", "")
    patterns = (re.escape(each).replace(r"\*", ".*") for each in settings.origins)
    is_allowed = 0 < len(origin) < 300 and any(re.fullmatch(each, origin, re.IGNORECASE) for each in patterns)
    return origin if is_allowed else None


def _is_own_host(host: str | None, allowed: Collection[str]) -> bool:
    """Check a Host header. Any other name could be another site's, which its DNS has pointed at this server."""
    if not (match := _HOST.fullmatch((host or "").lower())):
        return False
    name = match["ipv6"] or match["name"]
    try:
        return name == "localhost" or name in allowed or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def _checked_key(request: Request, keys: Collection[str]) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    bare = request.headers.get(dialect_of(request.scope["path"], request.headers).key_header or "x-api-key", "")
    given = [each.encode("latin-1").strip() for each in (bare, token if scheme.lower() == "bearer" else "") if each]
    if not (matches := [key for key in keys for each in given if hmac.compare_digest(each, key.encode())]):
        message = 'the API key is missing or wrong; send it as "Authorization: Bearer KEY"'
        raise ApiError(message, 401, code="invalid_api_key")
    return matches[0]


class Admission:
    """Counts the choices that are running or waiting. Only the event loop touches it.

    Where there are several clients, each may hold no more of the queue than it leaves free.
    """

    def __init__(self, settings: Settings) -> None:
        self._size, self._shared = settings.max_queue, len(set(settings.api_keys)) > 1
        self.max_choices = min(settings.max_choices, max(1, self._size // 2) if self._shared else self._size)
        self.queued = 0
        self._held = Counter[str]()  # by client

    @contextmanager
    def reserve(self, choices: int, client: str) -> Iterator[None]:
        """Count these choices as queued while the block runs, or refuse the request."""
        if choices > (most := self.max_choices):
            raise ApiError(f"this asks for {choices:,} choices (prompts times n), and the limit is {most:,}; split it")
        free, held = self._size - self.queued - choices, self._held[client]
        if free < 0:
            message = f"the queue is full ({self.queued:,} of {self._size:,} choices); try again shortly"
            raise ApiError(message, 429, code="rate_limit_exceeded")
        if self._shared and held + choices > max(1, free):
            message = f"with {held + choices:,} choices, this key would be over its share of the queue"
            raise ApiError(f"{message}; try again shortly", 429, code="rate_limit_exceeded")
        self.queued += choices
        self._held[client] += choices
        try:
            yield
        finally:
            self.queued -= choices
            self._held[client] -= choices
