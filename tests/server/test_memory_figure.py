"""`npgpt inspect` says how much memory to give a server."""

import sys
from contextlib import suppress

import psutil
import pytest

from npgpt.inspection.report import inspect_model
from tests.server.conftest import ENVIRONMENT, MODEL
from tests.support.server_process import running, wait_until


def test_the_figure_covers_a_first_start_with_its_compilers(tmp_path):
    command = [sys.executable, "-m", "npgpt", "serve", "-m", MODEL, "--port", 0]
    sizes = []
    with running(command, ENVIRONMENT | {"NUMBA_CACHE_DIR": str(tmp_path)}) as (process, log):
        server = psutil.Process(process.pid)

        def is_serving():
            if process.poll() is not None:
                pytest.fail(log.read_text())
            with suppress(psutil.NoSuchProcess):
                sizes.append(sum(each.memory_info().rss for each in (server, *server.children(recursive=True))))
            return "Serving" in log.read_text()

        wait_until(is_serving, "the server to start", seconds=900)
    assert max(sizes) <= inspect_model(str(MODEL)).memory["stored"]
