import os
import warnings
from contextlib import contextmanager

import openai
import pytest

import npgpt
from tests.support.server_process import serve
from tests.support.tiny import TINY, copy_with_tools

MODEL = TINY / "llama"
BACKEND = "numpy"
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "NPGPT_API_KEY"}


@contextmanager
def _started(*flags, model=MODEL, env=None):
    with serve(model, "--backend", BACKEND, "--threads", 1, *flags, env=ENVIRONMENT | (env or {})) as server:
        transport = openai.DefaultHttpxClient(trust_env=False)  # no proxy, whatever the environment says
        key = (env or {}).get("NPGPT_API_KEY", "none").splitlines()[0]
        with openai.OpenAI(base_url=server.url, api_key=key, max_retries=0, http_client=transport) as server.client:
            yield server
        assert "Traceback" not in server.log()


@pytest.fixture(autouse=True)
def _completions_are_not_deprecated_here():
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)  # the client says so on each call


@pytest.fixture(scope="session")
def start_server():
    """A real server process, with the official client as its `client`."""
    return _started


@pytest.fixture(scope="session")
def server():
    with _started("--name", "tiny") as running:
        yield running


@pytest.fixture(scope="session")
def roomy_folder(tmp_path_factory):
    return copy_with_tools(tmp_path_factory.mktemp("roomy") / "roomy")


@pytest.fixture(scope="session")
def roomy_server(roomy_folder):
    with _started("--pooling", "mean", model=roomy_folder) as running:
        yield running


@pytest.fixture(scope="session")
def model():
    """The same model as the server's, in this process."""
    with npgpt.load(MODEL, backend=BACKEND, threads=1) as loaded:
        yield loaded
