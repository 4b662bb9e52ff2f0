"""Clients that connect and then keep the server waiting."""

import select
import socket
import sys
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest

from tests.server.raw import begin, call
from tests.support.server_process import Server, running, wait_until
from tests.support.tiny import TINY

SERVER = """
import sys, npgpt
from npgpt.server import Settings, process
from tests.support.apps import announce, app_for

settings = Settings(head_seconds=float(sys.argv[2]), max_idle_connections=int(sys.argv[3]))
if sys.argv[4:]:
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[4]),) * 2)
routes = app_for(npgpt.load(sys.argv[1], backend="numpy", threads=1), settings)
process.run(routes, process.bind("127.0.0.1", 0), settings, announce)
"""
HALF = b"GET /health HTTP/1.1\r\nHost: localhost\r\nX-Slow: "
WHOLE = HALF + b"no\r\n\r\n"
NO_BODY_YET = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n"


@contextmanager
def started(*arguments):
    """A server, and a function that opens a connection to it and sends some bytes."""
    with running([sys.executable, "-u", "-c", SERVER, TINY / "llama", *arguments]) as child, ExitStack() as clients:
        server = Server(*child)

        def connect(data):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            client.sendall(data)
            return client

        yield server, connect
        assert "Traceback" not in server.log()


def is_closed(client):
    try:
        while select.select([client], [], [], 0)[0]:
            if not client.recv(65536):
                return True
    except OSError:
        return True
    return False


def test_a_head_has_a_deadline_however_it_is_sent():
    with started(1, 100) as (server, connect), closing(server.connect()) as kept_alive:
        kept_alive.request("GET", "/health")
        kept_alive.getresponse().read()
        uploading, reused = connect(NO_BODY_YET), connect(WHOLE)
        reused.recv(1)
        reused.sendall(HALF)
        dripping = [connect(HALF), connect(NO_BODY_YET.replace(b"/tokenize", b"/nowhere"))]
        slow = [connect(b""), connect(HALF), connect(WHOLE + HALF), reused, *dripping]

        def all_closed():
            for client in dripping:
                with suppress(OSError):
                    client.send(b"a")
            return all(map(is_closed, slow))

        wait_until(all_closed, "the slow clients to be dropped", seconds=20)
        assert not is_closed(uploading)
        assert not is_closed(kept_alive.sock)


@pytest.mark.parametrize("sent", [b"", WHOLE, NO_BODY_YET], ids=["silent", "kept alive", "uploading"])
def test_idle_connections_give_way_to_new_ones_and_running_requests_stay(sent):
    with started(600, 8) as (server, connect):
        body = {"prompt": "a", "n": 16, "max_tokens": 190, "ignore_eos": True}
        with closing(begin(server, body)) as busy:
            wait_until(lambda: server.metrics()["npgpt_queue_places"], "the request to start")
            idle = [connect(sent) for _ in range(40)]
            wait_until(lambda: sum(map(is_closed, idle)) >= 32, "all but 8 to be dropped", seconds=20)
            assert call(server, None, "/health", method="GET")[0] == 200
            assert not is_closed(idle[-1])
            assert busy.getresponse().status == 200


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit")
def test_idle_connections_cannot_use_up_the_open_files():
    with started(600, 1024, 100) as (server, connect):
        idle = [connect(b"") for _ in range(150)]
        assert call(server, {"prompt": "a", "max_tokens": 1})[0] == 200
        assert sum(map(is_closed, idle)) >= 100
