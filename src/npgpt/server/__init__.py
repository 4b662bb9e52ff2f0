"""The HTTP server. Its settings are here, as all its modules need the `server` extra."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    """What the person who runs the server decides."""

    api_keys: tuple[str, ...] = field(default=(), repr=False)  # each is a client; with none, all callers are one
    hosts: frozenset[str] | None = None  # names that it answers to, beside localhost and IP addresses; None for any
    origins: tuple[str, ...] = ()  # of other web pages that may use it; a * in one stands for any text
    max_body: int = 4 * 2**20  # bytes
    max_choices: int = 128  # prompts times `n`, in one request
    max_queue: int = 256  # choices running or waiting, over all requests
    max_idle_connections: int = 1024  # on which the server waits for its client to send or to read
    head_seconds: float = 30  # for a client to send a request's line and headers
    body_seconds: float = 30  # for a client to send its body
    read_seconds: float = 30  # for a client to make room for more of its reply
    keep_alive_seconds: float = 2  # of silence on a stream, after which it sends a sign of life
    shutdown_seconds: int = 300  # for running requests to finish
