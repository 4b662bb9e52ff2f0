"""Answers /v1/embeddings."""

import base64
from contextlib import ExitStack
from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator

from npgpt.model import Model
from npgpt.server import Settings
from npgpt.server.admission import Admission
from npgpt.server.bodies import Body, Prompt, one_or_many_prompts
from npgpt.server.errors import ApiError
from npgpt.server.wire import Wire, in_thread

MAX_INPUTS = 2048  # as OpenAI's
_AT_ONCE = 32  # of one request's inputs, so that other clients get their turns


class EmbeddingsBody(Body):
    ignored = {"user"}

    inputs: list[Any] = Field(alias="input", max_length=MAX_INPUTS)  # of Prompt
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    cache_salt: str | None = None
    truncate: bool = False  # not in OpenAI's API

    @field_validator("inputs", mode="before")
    @classmethod
    def _one_or_many_inputs(cls, value: Any) -> list[Prompt]:
        return one_or_many_prompts(value)


class EmbeddingService:
    def __init__(self, model: Model, name: str, admission: Admission, settings: Settings) -> None:
        self._model, self._name, self._admission = model, name, admission
        self._pooling = settings.pooling
        self._at_once = min(_AT_ONCE, settings.max_choices, settings.max_queue)

    async def embed(self, body: EmbeddingsBody, wire: Wire) -> None:
        runtime, width = self._model.runtime, self._model.info.width
        if body.dimensions not in (None, width):
            raise ApiError(f"this model's embeddings have {width} dimensions, and no other number", param="dimensions")
        with self._admission.places(min(len(body.inputs), self._at_once)):
            settings = self._pooling, body.truncate, body.cache_salt or ""
            jobs = await in_thread(runtime.pooler.embedding(text, *settings) for text in body.inputs)
            cuts = [{"truncated_tokens": cut} if (cut := job.request.truncated_tokens) else {} for job in jobs]
            tokens = sum(len(job.request.prompt) for job in jobs)
            vectors: list[np.ndarray] = []
            while jobs:
                batch, jobs = jobs[: self._at_once], jobs[self._at_once :]  # a finished job's float64 sum is let go
                with ExitStack() as running:
                    streams = []
                    for job in batch:
                        streams.append(runtime.engine.astream(job.request))
                        running.callback(streams[-1].close)
                    for stream in streams:
                        await stream.finish()
                vectors += [job.vector() for job in batch]
            data = (
                {"object": "embedding", "index": index, "embedding": _encoded(vector, body.encoding_format)}
                | cuts[index]
                for index, vector in enumerate(vectors)
            )
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            await wire.write_json({"data": data, "object": "list", "model": self._name, "usage": usage})


def _encoded(vector: np.ndarray, encoding: str) -> str | list[float]:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode() if encoding == "base64" else vector.tolist()
