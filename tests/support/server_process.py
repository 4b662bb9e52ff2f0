"""Starts `npgpt serve` on a free loopback port, for the tests and the scripts that need a real server."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path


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

    def connect(self):
        return HTTPConnection("127.0.0.1", self.port, timeout=120)

    def metrics(self):
        """Each sample's name, with its labels, and its value."""
        connection = self.connect()
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
        connection.close()
        samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in samples}

    def wait_until_idle(self):
        """Until no request has a place in the queue, and no page of the cache is in use."""
        busy = ("npgpt_queue_places", "npgpt_sequences_running", "npgpt_sequences_waiting", "npgpt_kv_pages_used")
        wait_until(lambda: not any(map(self.metrics().get, busy)), "the server to free its places and pages")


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
    with running([sys.executable, "-m", "npgpt", "serve", "-m", model, "--port", 0, *flags], env) as child:
        yield Server(*child)
