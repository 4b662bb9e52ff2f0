"""/infill, /v1/engines/NAME/completions and /v1/embeddings."""

import json
import shutil
from contextlib import closing

import numpy as np
import openai
import pytest

import npgpt
from tests.server.conftest import BACKEND, MODEL
from tests.server.raw import begin, call
from tests.support.heads import GOLDEN, TEXTS, without_head

LONG = "the cat sat. " * 200 + "a th"
EDITING = {"heal": True, "truncate": True, "temperature": 0, "max_tokens": 6}
VIM = {"n_indent": 0, "samplers": ["top_k", "infill"], "cache_prompt": True, "t_max_predict_ms": -1, "id_slot": 0}


@pytest.fixture(scope="module")
def coder(tmp_path_factory, start_server):
    """A server of a model with fill-in-the-middle tokens, and the same model in this process."""
    folder = shutil.copytree(MODEL, tmp_path_factory.mktemp("coder") / "model")
    markers = {f"<|fim_{name}|>": token for token, name in enumerate(("prefix", "suffix", "middle"), 300)}
    (folder / "added_tokens.json").write_text(json.dumps(markers))
    with start_server(model=folder) as server, npgpt.load(folder, backend=BACKEND, threads=1) as model:
        yield server, model


@pytest.fixture(scope="module")
def embedder(tmp_path_factory, start_server):
    folder = without_head(tmp_path_factory.mktemp("embedder") / "model", "gpt_neox")
    with start_server("--pooling", "mean", "--max-choices", 2, model=folder) as server:
        yield server


def test_infill_whole_and_streamed(coder):
    server, model = coder
    expected = model.generate("the cat\na th", suffix=" end", **EDITING)
    body = {"input_prefix": "the cat\n", "prompt": "a th", "input_suffix": " end", "input_extra": []}
    body |= {"n_predict": 6, "temperature": 0, **VIM}
    status, reply = call(server, body, "/infill")
    assert (status, reply["content"], reply["tokens_evaluated"]) == (200, expected.text, expected.prompt_tokens)
    assert (reply["stop"], reply["stop_type"]) == (True, "limit")
    with closing(begin(server, body | {"stream": True}, "/infill")) as connection:
        events = [json.loads(line[6:]) for line in connection.getresponse().read().splitlines() if line]
    assert "".join(event["content"] for event in events) == expected.text
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    assert call(server, body | {"logit_bias": {"301": 100}, "heal": False}, "/infill")[1]["stop_type"] == "eos"
    assert call(server, {"input_prefix": LONG, "n_predict": 0}, "/infill")[1]["content"] == ""


def test_copilots_route_heals_truncates_and_uses_a_suffix_if_it_can(coder, server, model):
    body = {"model": "x", "prompt": LONG, "suffix": " end", "extra": {"language": "c"}, "max_tokens": 6}
    for (each, same), suffix in ((coder, " end"), ((server, model), None)):
        status, reply = call(each, body | {"temperature": 0}, "/v1/engines/codegen/completions")
        assert (status, reply["choices"][0]["text"]) == (200, same.generate(LONG, suffix=suffix, **EDITING).text)


def test_infill_needs_a_models_markers(server):
    status, reply = call(server, {"input_prefix": "a", "input_suffix": "b"}, "/infill")
    assert status == 400 and "fill-in-the-middle" in reply["error"]["message"]


@pytest.mark.parametrize("encoding", [openai.omit, "float"])  # left to itself, the client asks for base64
def test_embeddings(embedder, encoding):
    reply = embedder.client.embeddings.create(model=embedder.name, input=TEXTS, encoding_format=encoding)
    assert [each.index for each in reply.data] == list(range(len(TEXTS)))
    np.testing.assert_allclose([each.embedding for each in reply.data], np.load(GOLDEN)["gpt_neox mean"], atol=1e-4)
    assert embedder.client.embeddings.create(model=embedder.name, input=[5, 6, 7]).usage.prompt_tokens == 3
    embedder.wait_until_idle()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": []}, "non-empty list"),
        ({"input": ["a"] * 2049}, "at most 2048"),
        ({"input": ["a", LONG]}, "context"),
        ({"input": [10**6]}, "token id"),
        ({"input": "a", "dimensions": 3000}, "dimensions"),
    ],
)
def test_bad_inputs(embedder, body, message):
    status, reply = call(embedder, body, "/v1/embeddings")
    assert status == 400 and message in reply["error"]["message"]


def test_each_kind_of_model_says_what_it_lacks(embedder, server):
    assert "has no head" in call(embedder, {"prompt": "a"})[1]["error"]["message"]
    assert "--pooling" in call(server, {"input": "a"}, "/v1/embeddings")[1]["error"]["message"]
