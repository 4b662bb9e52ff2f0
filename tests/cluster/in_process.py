"""A stand-in for Ray that runs each stage in this process, at once. All that passes between them is pickled."""

import pickle
from contextlib import nullcontext
from types import SimpleNamespace

from npgpt.cluster import pipeline


class _Method:
    def __init__(self, method):
        self._method = method

    def options(self, **_):
        return self

    def remote(self, *arguments):
        return pickle.loads(pickle.dumps(self._method(*pickle.loads(pickle.dumps(arguments)))))


class _Actor:
    def __init__(self, actor):
        self._actor = actor

    def __getattr__(self, name):
        return _Method(getattr(self._actor, name))


def _reserve(self):
    self._share = pipeline.Share(1, len(self.layers))


def _answer(self, stage, _):
    self._actors[stage] = _Actor(pipeline.StageActor())
    return self._actors[stage].load.remote(self._options, self.layers[stage], self._share)


def run_stages_here(monkeypatch):
    ray = SimpleNamespace(is_initialized=lambda: True, get=lambda results, timeout: results)
    ray.exceptions = SimpleNamespace(RayError=(), GetTimeoutError=())
    monkeypatch.setattr(pipeline, "connect", lambda _: nullcontext(ray))
    monkeypatch.setattr(pipeline.Pipeline, "_reserve", _reserve)
    monkeypatch.setattr(pipeline.Pipeline, "_answer", _answer)
