"""One real server with several models: its config, its log, its guards, and each dialect's errors."""

import json
import re
import sys
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import npgpt
from npgpt.cli.serve import command
from npgpt.errors import InvalidRequest
from tests.server.conftest import ENVIRONMENT
from tests.server.raw import begin, call
from tests.support.encoders import embedder
from tests.support.server_process import running, wait_until
from tests.support.tiny import TINY

KEY = {"Authorization": "Bearer sesame"}
RERANKER, LORA = TINY.parent / "encoders" / "bert", TINY.parent / "adapters" / "lora"
GREEDY = {"prompt": "Hello", "max_tokens": 8, "temperature": 0}
MESSAGES = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
POSTS = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens", "/api/chat"), MESSAGES),
    **{
        path: {"prompt": "a"}
        for path in ("/v1/completions", "/tokenize", "/api/generate", "/api/embeddings", "/infill")
    },
    **{path: {"input": "a"} for path in ("/v1/embeddings", "/v1/responses", "/api/embed", "/v1/audio/speech")},
    **{path: {"query": "a", "documents": ["b"]} for path in ("/rerank", "/v1/rerank", "/v2/rerank")},
    **{"/api/show": {}, "/api/pull": {}, "/detokenize": {"tokens": [5]}},
}
FORBIDDEN = ("/api/create", "/api/push", "/api/copy", "/api/delete", "/api/blobs/sha256:00")
GETS = ("/v1/models", "/v1/models/chat", "/api/tags", "/api/ps", "/api/version", "/metrics")


@pytest.fixture(scope="module")
def embedder_folder(tmp_path_factory):
    return embedder(tmp_path_factory.mktemp("embedder") / "model")


@pytest.fixture(scope="module")
def several(start_server, tmp_path_factory, embedder_folder):
    config = tmp_path_factory.mktemp("config") / "serve.toml"
    config.write_text(f"""
        log_format = "json"
        allow-origin = ["https://*.site.example"]
        max_choices = 3
        [models.chat]
        model = '{TINY / "llama"}'
        lora = {{ tuned = '{LORA}' }}
        [models."gpt2.1"]
        model = '{TINY / "gpt2"}'
        kv_memory = 100_000
        [models.embedder]
        model = '{embedder_folder}'
        [models.reranker]
        model = '{RERANKER}'
    """)
    with start_server("--config", config, "--max-choices", 4, model=None, env={"NPGPT_API_KEY": "sesame"}) as server:
        yield server


def message_of(path, reply):
    """An error's text, from where its dialect puts it."""
    if path.startswith("/api/"):
        assert list(reply) == ["error"] and isinstance(reply["error"], str)
        return reply["error"]
    assert reply.keys() == ({"type", "error"} if path.startswith("/v1/messages") else {"error"})
    return reply["error"]["message"]


def lines(server, **wanted):
    def found():
        records = map(json.loads, server.log().splitlines())
        return [record for record in records if wanted.items() <= record.items()]

    return wait_until(found, "a line in the log")


def test_lists_load_nothing_and_each_model_gives_its_own_text(several):
    def names(path):
        return [each["name"] for each in call(several, None, path, KEY, "GET")[1]["models"]]

    assert names("/api/tags") == [f"{name}:latest" for name in ("chat", "tuned", "gpt2.1", "embedder", "reranker")]
    assert call(several, {"name": "embedder:latest"}, "/api/show", KEY)[1]["capabilities"] == ["embedding"]
    assert names("/api/ps") == ["chat:latest", "tuned:latest"]
    context = several.client.models.retrieve("gpt2.1").context_length
    for name, folder in ("gpt2.1", "gpt2"), (None, "llama"):
        with npgpt.load(TINY / folder, backend="numpy") as model:
            expected = model.generate(**GREEDY).text
        assert call(several, GREEDY | {"model": name}, headers=KEY)[1]["choices"][0]["text"] == expected
    assert several.client.models.retrieve("gpt2.1").context_length == context
    assert several.metrics(KEY)['npgpt_generated_tokens_total{model="gpt2.1"}'] == 8 + 1  # and its first run
    unload = {"model": "gpt2.1:latest", "keep_alive": 0}
    assert [call(several, unload, "/api/generate", KEY)[1]["done_reason"] for _ in range(2)] == ["unload"] * 2
    assert "gpt2.1:latest" not in names("/api/ps")
    assert several.metrics(KEY)['npgpt_model_loads_total{model="gpt2.1"}'] == 1
    assert [call(several, GREEDY | {"n": n}, headers=KEY)[0] for n in (4, 5)] == [200, 400]  # the flag comes first


def test_an_adapter_is_a_model_or_a_field(several):
    with npgpt.load(TINY / "llama", backend="numpy", adapters={"tuned": LORA}) as model:
        base, tuned = (model.generate(**GREEDY, adapter=name).text for name in (None, "tuned"))
    assert base != tuned
    for choice in {"model": "tuned"}, {"adapter": "tuned"}:
        assert call(several, GREEDY | choice, headers=KEY)[1]["choices"][0]["text"] == tuned
        raw = {"prompt": "Hello", "raw": True, "stream": False, "options": {"temperature": 0, "num_predict": 8}}
        assert call(several, raw | choice, "/api/generate", KEY)[1]["response"] == tuned
    assert call(several, GREEDY | {"adapter": str(LORA)}, headers=KEY)[0] == 400
    assert several.client.models.retrieve("tuned").parent == "chat"


def test_embeddings_go_to_the_embedder_in_both_dialects(several, embedder_folder):
    texts = ["a cat", "dogs " * 500]
    with npgpt.load(embedder_folder, backend="numpy") as model:
        expected, whole = model.embed(texts, dimensions=8, truncate=True), model.embed(texts[:1])
    asked = {"input": texts, "dimensions": 8, "truncate": True}
    rows = call(several, asked, "/v1/embeddings", KEY)[1]["data"]
    assert ["truncated_tokens" in row for row in rows] == [False, True]
    np.testing.assert_allclose([row["embedding"] for row in rows], expected, atol=1e-6)
    np.testing.assert_allclose(call(several, asked, "/api/embed", KEY)[1]["embeddings"], expected, atol=1e-6)
    np.testing.assert_allclose(
        [call(several, {"prompt": "a cat"}, "/api/embeddings", KEY)[1]["embedding"]], whole, atol=1e-6
    )
    status, reply = call(several, GREEDY | {"model": "embedder"}, headers=KEY)
    assert status == 400 and "embed" in reply["error"]["message"]


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_gives_the_best_documents_first(several, path):
    documents = ["one", "a cat sat", "the third of them", "", "five " * 500]
    with npgpt.load(RERANKER, backend="numpy") as model:
        logits = model.rerank("cats", documents)
    best = np.argsort(-logits)[:3].tolist()
    body = {"query": "cats", "documents": [{"text": documents[0]}, *documents[1:]], "top_n": 3}
    results = call(several, body, path, KEY)[1]["results"]
    assert [(each["index"], each["document"]["text"]) for each in results] == [(at, documents[at]) for at in best]
    np.testing.assert_allclose(
        [each["relevance_score"] for each in results], 1 / (1 + np.exp(-logits[best])), atol=1e-5
    )
    assert call(several, body | {"model": "chat"}, path, KEY)[0] == 400


def test_no_route_gets_round_the_key(several):
    listed = message_of("/none", call(several, {}, "/none", KEY)[1]).partition("has ")[2].split(", ")
    assert {path for path in listed if "{" not in path} - {*POSTS, *GETS} == {"/health", "/live"}
    for headers in {}, {"x-api-key": "wrong"}, {"Origin": "https://a.site.example"}:
        for method, paths in ("POST", [*POSTS, *FORBIDDEN, "/api/none"]), ("GET", GETS):
            for path in paths:
                status, reply = call(several, None, path, headers, method)
                assert status == 401 and (headers or "API key" in message_of(path, reply))
    for path in "/v1/messages", "/v1/chat/completions", "/api/show":
        assert call(several, MESSAGES, path, {"x-api-key": "sesame"})[0] == 200
    assert call(several, None, "/v1/models", {"x-api-key": "sesame"}, "GET")[0] == 200


@pytest.mark.parametrize("path", POSTS)
def test_no_route_loads_a_folder_or_a_hub_id_and_errors_have_its_shape(several, path):
    for name in str(TINY / "qwen2"), "nobody/nothing":
        status, reply = call(several, POSTS[path] | {"model": name}, path, KEY)
        assert status == 404 and message_of(path, reply)
    status, reply = call(several, b"{", path, KEY)
    assert status == 400 and "JSON" in message_of(path, reply)


@pytest.mark.parametrize("path", FORBIDDEN)
def test_no_route_changes_the_models(several, path):
    status, reply = call(several, {"model": "chat"}, path, KEY, "DELETE" if "delete" in path else "POST")
    assert status == 403 and message_of(path, reply)


def test_the_log_has_each_requests_figures_and_none_of_its_text(several):
    body = GREEDY | {"prompt": "A private matter. " * 4}
    for id in "first", 'a "second"':
        with closing(begin(several, body, headers=KEY | {"X-Request-Id": id})) as connection:
            response = connection.getresponse()
            usage = json.load(response)["usage"]
        assert response.headers["X-Request-Id"] == id
    (line,) = lines(several, id=id)
    assert (line["status"], line["path"], line["model"]) == (200, "/v1/completions", "chat")
    assert [line[name] for name in ("prompt_tokens", "completion_tokens")] == [usage["prompt_tokens"], 8]
    assert line["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"] > 0
    assert line["waited_ms"] <= line["first_token_ms"] <= line["total_ms"]
    with closing(begin(several, {"model": "A private name"}, headers=KEY)) as connection:
        (line,) = lines(several, id=connection.getresponse().headers["X-Request-Id"])
    assert "is not served" in line["error"]
    assert "private" not in several.log() and "sesame" not in several.log()
    assert lines(several, message="loaded", model="chat")[0]["kv_memory"] > 0


@pytest.mark.parametrize(("origin", "allowed"), [("https://a.site.example", True), ("https://site.example.org", False)])
def test_only_an_allowed_page_may_read_replies(several, origin, allowed):
    asking = {"Origin": origin, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    with closing(begin(several, None, "/v1/messages", asking, "OPTIONS")) as connection:
        response = connection.getresponse()
    expected = (204, "x-api-key") if allowed else (401, None)
    assert (response.status, response.headers["Access-Control-Allow-Headers"]) == expected
    with closing(begin(several, GREEDY, headers=KEY | {"Origin": origin})) as connection:
        assert connection.getresponse().headers["Access-Control-Allow-Origin"] == (origin if allowed else None)


SLOW_START = """
import pathlib, sys, time
from npgpt.cli import main
from npgpt.server.served import Served

def load(self, load=Served.load):
    while not pathlib.Path(sys.argv[1]).exists():
        time.sleep(0.01)
    return load(self)

Served.load = load
main(["serve", "-m", sys.argv[2], "--port", "0", "--backend", "numpy", "--allow-origin", "app://*"])
"""


def test_the_port_opens_before_the_load_and_a_request_waits(tmp_path):
    with running([sys.executable, "-c", SLOW_START, tmp_path / "go", TINY / "llama"], ENVIRONMENT) as (_, log):
        port = int(wait_until(lambda: re.search(r"Listening at .*:(\d+)", log.read_text()), "the port")[1])
        server = SimpleNamespace(connect=lambda: HTTPConnection("127.0.0.1", port, timeout=60))
        with closing(begin(server, GREEDY, headers={"Origin": "app://notes"})) as waiting:
            assert [call(server, None, path, method="GET")[0] for path in ("/live", "/health")] == [200, 503]
            (tmp_path / "go").touch()
            assert waiting.getresponse().status == 200
        assert call(server, None, "/health", method="GET")[0] == 200


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot = 1", "prot is no setting.*did you mean port"),
        ("port = 70000", "port: 70000 is not in the range"),
        ("port = true", "port must be of the type integer"),
        ("api_key = 1234", "api_key must be of the type string"),
        ("keep_alive = nan", "keep.alive"),
        pytest.param("keep_alive = " + "9" * 400, "keep_alive: int too large", id="beyond a float"),
        pytest.param("port = " + "9" * 5000, "not valid TOML", id="beyond Python's digits"),
        ("[models.a]\nport = 1", r"models\.a\.port is no setting"),
        ("[models.a]\nquant = 'int5'", r"models\.a\.quant: 'int5'"),
        ("[models.a]\nkv_memory = 'lots'", r"models\.a: kv_memory"),
        ("[models.qwen2.5]", "needs quotes"),
        ("[[models]]", r"\[models\.NAME\]"),
        ("", "has no settings"),
        ("port = ", "not valid TOML.*line 1"),
    ],
)
def test_a_mistake_in_the_config_is_named_with_its_key(tmp_path, text, message):
    (path := tmp_path / "serve.toml").write_text(text + "\n")
    with pytest.raises(InvalidRequest, match=message):
        CliRunner().invoke(command, ["--config", str(path), "-m", str(tmp_path / "none")], catch_exceptions=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_may_be_saved_as_windows_saves_it(tmp_path, encoding):
    (path := tmp_path / "serve.toml").write_text("# Né\nport = 81\nname = 'Zoë'\n", encoding, newline="\r\n")
    flags = command.make_context("serve", ["--config", str(path)]).params
    assert (flags["port"], flags["names"]) == (81, ("Zoë",))
