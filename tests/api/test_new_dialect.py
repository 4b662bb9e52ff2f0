"""A dialect with its own framing, errors and key header needs one module and an entry in DIALECTS."""

import json
from contextlib import closing

from starlette.testclient import TestClient

import npgpt
from npgpt.api import dialects
from npgpt.api.call import Call
from npgpt.api.dialect import Dialect, GenerationBody, Reply
from npgpt.server import Settings, app
from tests.support.apps import app_for
from tests.support.tiny import TINY


def error_object(error):
    return {"problem": str(error)}


class LinesReply(Reply):
    stream_type = "application/x-ndjson"
    keep_alive = '{"said": ""}\n'

    def whole(self, streams):
        return {"said": streams[0].result().text}

    def events(self, index, chunk):
        yield json.dumps({"said": chunk.text}) + "\n"

    def last_events(self, streams):
        return '{"said": ""}\n'

    def error_events(self, error):
        return json.dumps(error_object(error)) + "\n"


class SayBody(GenerationBody):
    text: str
    stream: bool = False
    temperature: float = 0
    max_tokens: int = 5

    def call(self):
        return Call(self.options(), [self.text], stream=self.stream)

    def reply(self, call, requests, model_name):
        return LinesReply()


def test_a_new_dialect_is_served(monkeypatch):
    for module in (dialects, app):
        monkeypatch.setattr(module, "DIALECTS", [*module.DIALECTS, Dialect({"/say": SayBody}, error_object, "x-key")])
    with npgpt.load(TINY / "llama", backend="numpy", threads=1) as model:
        expected = model.generate("Hi", temperature=0, max_tokens=5).text
        served = app_for(model, Settings(api_keys=("k",)))
        with closing(TestClient(served, headers={"x-key": "k"})) as client:
            assert client.post("/say", json={"text": "Hi"}).json() == {"said": expected}
            streamed = client.post("/say", json={"text": "Hi", "stream": True})
            assert streamed.headers["content-type"] == "application/x-ndjson"
            assert "".join(json.loads(line)["said"] for line in streamed.iter_lines()) == expected
            assert client.post("/say", json={}).json() == {"problem": "text: Field required"}
            refused = client.post("/say", json={"text": "Hi"}, headers={"x-key": "wrong"})
            assert (refused.status_code, list(refused.json())) == (401, ["problem"])
            assert "error" in client.post("/v1/completions", json={}).json()
