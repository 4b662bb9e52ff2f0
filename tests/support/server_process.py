"""Starts `npgpt serve` on a free loopback port, for the tests and the scripts that need a real server."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path


def process_memory(process, field):
    """The bytes that Linux gives for a field of a process's status, such as VmHWM."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        found = wait_until(self._announcement, "the server to start", seconds=900)
        self.name, self.port = found[1].split(" and ")[0], int(found[2])
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def _announcement(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"the server exited:\n{self.log()}")
        return re.search(r"Serving (.*) at http://127\.0\.0\.1:(\d+)/v1", self.log())

    def log(self):
        return self._log.read_text(errors="replace")

    def connect(self, timeout=120):
        return HTTPConnection("127.0.0.1", self.port, timeout=timeout)

    def send_and_never_read(self, path, body, headers=None):
        """The connection of a client that has little room for its reply, and takes none of it."""
        connection = self.connect()
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.connect(("127.0.0.1", self.port))
        connection.request("POST", path, json.dumps(body), headers or {})
        return connection

    def metrics(self, headers=None):
        """Each sample's name, with its labels, and its value. It also has the sums over all models."""
        connection = self.connect()
        connection.request("GET", "/metrics", headers=headers or {})
        lines = connection.getresponse().read().decode().splitlines()
        connection.close()
        samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        metrics = Counter()
        for name, value in samples:
            for key in {name, re.sub(r',?model="[^"]*",?', "", name).removesuffix("{}")}:
                metrics[key] += float(value)
        return dict(metrics)

    def memory(self, field):
        return process_memory(self.process, field)

    def wait_until_idle(self, headers=None):
        """Until no request has a place in the queue, and no page of the cache is in use."""
        busy = ("npgpt_queue_places", "npgpt_sequences_running", "npgpt_sequences_waiting", "npgpt_kv_pages_used")
        wait_until(lambda: not any(map(self.metrics(headers).get, busy)), "the server to free its places and pages")


class HealthWatch:
    """Asks for /health again and again while a block runs. `slowest` is the longest wait, in seconds."""

    def __init__(self, server):
        self._server = server
        self._stop = threading.Event()
        self._thread = ThreadPoolExecutor(1)
        self.slowest = 0

    def __enter__(self):
        self._watching = self._thread.submit(self._watch)
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.shutdown()
        self._watching.result()

    def _watch(self):
        while not self._stop.wait(0.05):
            start = time.monotonic()
            with closing(self._server.connect()) as connection:
                connection.request("GET", "/health")
                assert json.load(connection.getresponse()) == {"status": "ok"}
            self.slowest = max(self.slowest, time.monotonic() - start)


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} seconds for {what}")
        time.sleep(0.02)
    return result


@contextmanager
def running(command, env=None):
    """A child process and the path of its log. It is gone when the block ends."""
    with tempfile.TemporaryDirectory() as folder, open(log := Path(folder, "log"), "wb") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=env)
        try:
            yield process, log
        finally:
            process.kill()
            process.wait()


@contextmanager
def serve(model, *flags, env=None):
    first = ["-m", model] if model else []
    with running([sys.executable, "-m", "npgpt", "serve", *first, "--port", 0, *flags], env) as child:
        yield Server(*child)
