"""Answers /v1/embeddings."""

import asyncio
import base64
import json
from contextlib import ExitStack
from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator

from npgpt.engine.pooling import Pooled
from npgpt.model import Model
from npgpt.server import Settings
from npgpt.server.admission import Admission
from npgpt.server.bodies import Body, Prompt, one_or_many_prompts
from npgpt.server.errors import ApiError
from npgpt.server.replies import Wire

MAX_INPUTS = 2048  # as OpenAI's
_AT_ONCE = 32  # of one request's inputs, so that other clients get their turns


class EmbeddingsBody(Body):
    ignored = {"user"}

    inputs: list[Any] = Field(alias="input", max_length=MAX_INPUTS)  # of Prompt
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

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
            jobs = await asyncio.to_thread(
                lambda: [runtime.pooler.embedding(text, self._pooling) for text in body.inputs]
            )
            for start in range(0, len(jobs), self._at_once):
                with ExitStack() as running:
                    streams = []
                    for job in jobs[start : start + self._at_once]:
                        streams.append(runtime.engine.astream(job.request))
                        running.callback(streams[-1].close)
                    for stream in streams:
                        await stream.finish()
            await wire.write(await asyncio.to_thread(self._reply, jobs, body.encoding_format), last=True)

    def _reply(self, jobs: list[Pooled], encoding: str) -> bytes:
        """Encode a vector at a time, since one call for them all would hold up every other request."""
        data = ",".join(
            json.dumps({"object": "embedding", "index": index, "embedding": _encoded(job.vector(), encoding)})
            for index, job in enumerate(jobs)
        )
        tokens = sum(len(job.request.prompt) for job in jobs)
        rest = {"object": "list", "model": self._name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        return f'{{"data":[{data}],{json.dumps(rest)[1:]}'.encode()


def _encoded(vector: np.ndarray, encoding: str) -> str | list[float]:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode() if encoding == "base64" else vector.tolist()
