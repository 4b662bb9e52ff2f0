"""Replays what client libraries sent in a run of scripts/checks/check_clients.py."""

import base64
import json
from contextlib import closing
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response

from tests.server.raw import begin

REQUESTS = [json.loads(line) for line in Path(__file__).with_name("client_requests.jsonl").read_text().splitlines()]
CHATS = [request for request in REQUESTS if request["path"] != "/v1/embeddings"]


def replay(server, path, body):
    """The reply's JSON, or that of its last event."""
    with closing(begin(server, body | {"model": "roomy"}, path)) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    assert response.status == 200, text
    return json.loads(text.removesuffix("data: [DONE]\n\n").rpartition("data: ")[2] if body.get("stream") else text)


@pytest.mark.parametrize(
    ("path", "body"), [(each["path"], each["body"]) for each in CHATS], ids=[each["app"] for each in CHATS]
)
def test_a_request_is_answered_and_a_call_that_it_requires_fits_its_schema(roomy_server, model, path, body):
    required = body.get("tool_choice", "auto") != "auto"
    # Random weights seldom end a string, a number or a reply by themselves.
    endings = {str(model.tokenizer.encode(text)[0]): bias for text, bias in (('"', 90), ("}", 60), ("<|im_end|>", 30))}
    reply = replay(roomy_server, path, body | {"max_tokens": 200 if required else 3, "logit_bias": endings})
    if path == "/v1/responses":
        assert Response.model_validate(reply.get("response", reply)).output
        return
    (choice,) = (ChatCompletionChunk if body.get("stream") else ChatCompletion).model_validate(reply).choices
    assert choice.finish_reason in (("tool_calls",) if required else ("stop", "length"))
    if required:
        (call,), (tool,) = choice.message.tool_calls, body["tools"]
        assert call.function.name == tool["function"]["name"]
        jsonschema.validate(json.loads(call.function.arguments), tool["function"]["parameters"])


@pytest.mark.parametrize("body", [request["body"] for request in REQUESTS if request not in CHATS])
def test_an_index_gets_the_librarys_embeddings(roomy_server, model, body):
    rows = replay(roomy_server, "/v1/embeddings", body)["data"]
    vectors = [np.frombuffer(base64.b64decode(row["embedding"]), "<f4") for row in rows]
    np.testing.assert_allclose(vectors, model.embed(body["input"], pooling="mean"), atol=1e-5)
