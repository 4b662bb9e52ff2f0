"""Load, limits, the API key, and shutting down."""

import json
import random
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest

from tests.server.conftest import ENVIRONMENT
from tests.server.raw import begin, call
from tests.support.server_process import Server, running, wait_until
from tests.support.tiny import TINY

KEY = {"Authorization": "Bearer sesame"}
HEAVY = {"prompt": "a", "n": 128, "max_tokens": 190, "ignore_eos": True}


@pytest.fixture(scope="module")
def guarded(start_server):
    with start_server("--max-body", 1000, "--max-queue", 128, env={"NPGPT_API_KEY": "sesame"}) as server:
        yield server


def test_32_clients_with_disconnects_get_what_they_get_alone(start_server):
    def ask(server, number, leave=False):
        rng = random.Random(number)
        prompt = [7] * rng.choice((0, 70)) + rng.choices(range(3, 300), k=rng.choice((1, 7, 60)))
        options = {"max_tokens": rng.randint(5, 60), "seed": number, "logprobs": 2, "echo": number % 5 == 0}
        if number % 2:
            return server.client.completions.create(model="llama", prompt=prompt, **options).choices
        with server.client.completions.create(model="llama", prompt=prompt, stream=True, **options) as stream:
            return next(stream).choices if leave else [choice for chunk in stream for choice in chunk.choices]

    # The cache holds only a few of them at once, so the rest wait or are made to start again.
    with start_server("--backend", "native", "--kv-memory", "600KB") as server, ThreadPoolExecutor(32) as clients:
        together = list(clients.map(lambda number: ask(server, number, leave=number % 8 == 0), range(64)))
        server.wait_until_idle()
        metrics = server.metrics()
        assert metrics["npgpt_steps_total"] < metrics["npgpt_generated_tokens_total"]
        assert metrics["npgpt_drafted_tokens_total"] >= metrics["npgpt_accepted_tokens_total"]
        assert together == [ask(server, number, leave=number % 8 == 0) for number in range(64)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(server, stream):
    before = server.metrics()["npgpt_generated_tokens_total"]
    with closing(begin(server, HEAVY | {"stream": stream})):
        wait_until(lambda: server.metrics()["npgpt_sequences_running"], "the request to start")
    server.wait_until_idle()
    assert server.metrics()["npgpt_generated_tokens_total"] - before < 128 * 190 / 2


def test_the_api_key(guarded):
    assert guarded.client.completions.create(model="llama", prompt="a", max_tokens=1).usage.completion_tokens == 1
    with pytest.raises(openai.AuthenticationError) as caught:
        guarded.client.with_options(api_key="sesam").models.list()
    assert caught.value.code == "invalid_api_key"
    assert call(guarded, {}, headers={"Authorization": "Bearer sésame"})[0] == 401
    assert [call(guarded, None, path, method="GET")[0] for path in ("/health", "/metrics")] == [200, 401]


def test_a_large_body_gets_413_before_it_is_sent(guarded):
    assert call(guarded, None, headers=KEY | {"Content-Length": str(10**12)})[0] == 413
    chunked = iter([b" " * 600, b" " * 600])
    with closing(guarded.connect()) as connection:
        connection.request("POST", "/v1/completions", chunked, KEY)
        assert connection.getresponse().status == 413
    assert call(guarded, b'{"max_tokens": 1}'.ljust(1000), headers=KEY)[0] == 200


def test_a_full_queue_gets_429(guarded):
    with closing(begin(guarded, HEAVY | {"stream": True}, headers=KEY)) as connection, connection.getresponse():
        with pytest.raises(openai.RateLimitError) as caught:
            guarded.client.completions.create(model="llama", prompt="a")
        assert caught.value.response.headers["Retry-After"] == "1"
    wait_until(lambda: call(guarded, {"max_tokens": 1}, headers=KEY)[0] == 200, "the queue to empty")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_finishes_what_is_running(start_server, name, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may themselves run under nohup
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    with start_server() as server:
        waiting = begin(server, HEAVY | {"n": 16})
        wait_until(lambda: server.metrics()["npgpt_sequences_running"], "the request to start")
        streamed = begin(server, HEAVY | {"n": 2, "stream": True}).getresponse()
        server.process.send_signal(getattr(signal, name))
        events = streamed.read()
        assert events.count(b'"length"') == 2
        assert events.endswith(b"data: [DONE]\n\n")
        assert json.load(waiting.getresponse())["usage"]["completion_tokens"] == 16 * 190
        assert server.process.wait(60) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_a_request_that_outlasts_the_shutdown_gets_503(start_server):
    with start_server("--shutdown-seconds", 1) as server:
        connections = [begin(server, HEAVY) for _ in range(2)]
        wait_until(lambda: server.metrics()["npgpt_queue_places"] == 256, "the requests to arrive")
        server.process.send_signal(signal.SIGTERM)
        assert max(connection.getresponse().status for connection in connections) == 503
        assert server.process.wait(60) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGHUP")
def test_under_nohup_a_hangup_changes_nothing():
    command = ["nohup", sys.executable, "-m", "npgpt", "serve", "-m", TINY / "llama", "--port", 0, "--backend", "numpy"]
    with running(command, ENVIRONMENT) as child:
        server = Server(*child)
        server.process.send_signal(signal.SIGHUP)
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(2)
        assert call(server, {"max_tokens": 1})[0] == 200


def test_the_listed_context_is_what_the_kv_cache_holds(start_server):
    with start_server("--kv-memory", "100kB") as server:
        card = call(server, None, "/v1/models", method="GET")[1]["data"][0]
        longest = card["max_model_len"]
        assert card["context_length"] == longest
        assert [call(server, {"prompt": [5] * n, "max_tokens": 0})[0] for n in (longest, longest + 1)] == [200, 400]


IMPATIENT_SERVER = """
import asyncio, gc, socket, sys, npgpt
from npgpt.server import Settings, process
from tests.support.apps import announce, app_for

settings, listener = Settings(max_queue=8, read_seconds=1), process.bind("127.0.0.1", 0)
listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that a small reply fills it
routes = app_for(npgpt.load(sys.argv[1], backend="numpy", threads=1), settings)

@routes.post("/connections")
def connections_in_memory():
    gc.collect()
    return sum(isinstance(each, asyncio.Protocol) for each in gc.get_objects())

process.run(routes, listener, settings, announce)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_clients_that_never_read_are_dropped():
    body = {"prompt": [5] * 150, "n": 8, "echo": True, "logprobs": 20, "max_tokens": 1}
    with running([sys.executable, "-u", "-c", IMPATIENT_SERVER, TINY / "llama"]) as child, ExitStack() as clients:
        server = Server(*child)
        for dropped, stream in enumerate((True, False), 1):  # each takes the whole queue
            clients.enter_context(closing(server.send_and_never_read("/v1/completions", body | {"stream": stream})))
            wait_until(lambda dropped=dropped: server.log().count("dropped a client") == dropped, "the client's end")
            server.wait_until_idle()
        assert len(call(server, body)[1]["choices"]) == 8
        last = clients.enter_context(closing(server.send_and_never_read("/detokenize", {"tokens": [70] * 50_000})))
        last.getresponse()  # the server has no more to do for it than to close it
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert server.log().count("dropped a client") == 3
        assert "Traceback" not in server.log()


def test_a_connection_that_is_reset_is_freed_at_once():
    with running([sys.executable, "-u", "-c", IMPATIENT_SERVER, TINY / "llama"]) as child:
        server = Server(*child)
        for _ in range(5):
            with closing(server.send_and_never_read("/tokenize", {"prompt": "a"})) as client:
                client.sock.recv(1)  # closing with the rest unread sends a reset
        wait_until(
            lambda: call(server, {}, "/connections")[1] == 1, "only the asking connection to be left", seconds=10
        )


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = [sys.executable, "-m", "npgpt", "serve", "-m", TINY / "llama", "--port", port]
        run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode != 0
    assert f"port {port}" in run.stderr
    assert "Traceback" not in run.stderr
