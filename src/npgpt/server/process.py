"""Binds the listening socket, and runs uvicorn on it until a signal stops it."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable, Coroutine
from typing import Any

import uvicorn
from fastapi import FastAPI

from npgpt.errors import NpgptError
from npgpt.server import Settings
from npgpt.server.connections import guarded_protocol
from npgpt.system.host import allow_open_files
from npgpt.text.constraints import Constraints


class _Listener(socket.socket):
    """Keeps the system's queue of new connections long. asyncio would cut it to what it accepts in a turn."""

    def listen(self, _backlog: int = 0, /) -> None:
        super().listen(2048)


def bind(host: str, port: int) -> socket.socket:
    """Open the port. Connections wait in its queue until `run`."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        opened = socket.create_server(address, family=family, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        raise NpgptError(f"can't listen on {host!r}, port {port} ({error}); choose another --host or --port") from error
    # asyncio turns Nagle's delay off only if the socket names its protocol, as this one does.
    return _Listener(family, kind, protocol, opened.detach())


def run(
    app: FastAPI, listener: socket.socket, settings: Settings, start: Callable[[str], Coroutine[Any, Any, None]]
) -> None:
    """Serve until SIGTERM, SIGHUP or Ctrl-C, then finish the requests that have been taken on.

    `start` gets the address, and runs beside the first requests. If it fails, the server stops with its error.
    """
    # Idle connections get at most half of the open files. The rest are for running requests and the model.
    files = allow_open_files(2 * (settings.max_idle_connections + settings.max_queue))
    max_idle = min(settings.max_idle_connections, files // 2)
    config = uvicorn.Config(
        app,
        http=guarded_protocol(settings, max_idle),
        backlog=1 + max_idle // 16,  # accepted in a turn: few, so that each is read before newer ones push it out
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,  # longer than clients keep theirs, so none sends on a connection as it closes
        timeout_graceful_shutdown=settings.shutdown_seconds,
    )
    server = uvicorn.Server(config)

    def stop(*_: object) -> None:
        server.should_exit = True

    # uvicorn raises a signal again when it has shut down. With these in place, the process goes on to a clean exit.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal.signal(signal.SIGHUP, stop)
    Constraints.index_in_steps = True
    gc.freeze()  # else a full collection walks all that Numba and the imports left, and stalls every stream
    listener.listen()
    host, port = listener.getsockname()[:2]

    async def serve() -> None:
        starting = asyncio.create_task(start(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"))
        starting.add_done_callback(lambda task: stop() if not task.cancelled() and task.exception() else None)
        await server.serve([listener])
        if starting.done():
            starting.result()

    asyncio.run(serve())
