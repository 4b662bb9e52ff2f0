"""Answers code editors: llama.cpp's /infill, and the /v1/engines/NAME/completions of Copilot and FauxPilot."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field, field_validator

from npgpt.engine.request import Chunk, Generation, Request
from npgpt.engine.streams import BaseStream
from npgpt.model import Model
from npgpt.server.bodies import CompletionBody, JsonObject, TextBody
from npgpt.server.errors import ApiError
from npgpt.server.text import TextService, variants
from npgpt.server.wire import Json, Reply, Wire
from npgpt.text.infill import encode_other_files


class EngineBody(CompletionBody):
    """A completion at an editor's cursor, which may be inside a word, and at the end of a file of any length."""

    ignored = CompletionBody.ignored | {"extra", "nwo", "code_annotations"}

    truncate: bool = True

    @field_validator("model", mode="before")
    @classmethod
    def _any_model(cls, _name: Any) -> None:
        """These clients have their models' names built in."""

    def options(self) -> dict[str, Any]:
        can_heal = not self.echo and self.response_format.type == "text"
        return super().options() | ({} if "heal" in self.model_fields_set else {"heal": can_heal})


class _OtherFile(JsonObject):
    ignored = {"time"}

    filename: str = "tmp"
    text: str = ""


class InfillBody(TextBody):
    """The defaults are llama.cpp's, but for `max_tokens`."""

    unimplemented = {"n_cmpl": (1,), "n_probs": (0,)}
    ignored = TextBody.ignored | {
        *("id_slot", "response_fields", "return_tokens", "timings_per_token"),
        *("samplers", "t_max_prompt_ms"),  # editors always send these
    }

    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: list[_OtherFile] = Field([], max_length=1024, fail_fast=True)
    prompt: str = ""  # the cursor's line, up to the cursor
    n: int = Field(1, ge=1, le=1)
    max_tokens: int | None = Field(128, ge=0)
    temperature: float = Field(0.8, ge=0, le=2)
    top_p: float = Field(0.95, ge=0, le=1)
    top_k: int | None = Field(40, ge=0)
    min_p: float = Field(0.05, ge=0, le=1)
    truncate: bool = True
    heal: bool = True
    n_indent: int = Field(0, ge=0)
    t_max_predict_ms: float = Field(0, le=2**63)  # 0 or less: no limit


class InfillReply(Reply):
    def __init__(self, request: Request, model: str) -> None:
        self.requests, self._model = [request], model

    def whole(self, streams: Sequence[BaseStream]) -> Json:
        out = streams[0].result()
        return {
            "content": out.text,
            "model": self._model,
            "stop": True,
            "stop_type": self._stop_type(out),
            "tokens_predicted": len(out.tokens),
            "tokens_evaluated": out.prompt_tokens,
            "tokens_cached": out.cached_tokens,
            "truncated": out.truncated_tokens > 0,
        }

    def events(self, index: int, chunk: Chunk) -> Iterator[str]:
        if chunk.text:
            yield f"data: {json.dumps({'content': chunk.text, 'stop': False})}\n\n"

    def last_events(self, streams: Sequence[BaseStream]) -> str:
        return f"data: {json.dumps(self.whole(streams) | {'content': ''})}\n\n"

    def _stop_type(self, out: Generation) -> str:
        if out.finish_reason == "length":
            return "limit"
        return "eos" if out.tokens[-1] in self.requests[0].stop_ids else "word"


class EditorService:
    def __init__(self, model: Model, name: str, text: TextService) -> None:
        self._prompter, self._name, self._text = model.runtime.prompter, name, text
        self._info = model.info

    async def complete(self, body: EngineBody, wire: Wire) -> None:
        """Copilot sends a suffix to any model. One that can't use it goes without, as in FauxPilot."""
        await self._text.complete(body if self._prompter.infill else body.model_copy(update={"suffix": None}), wire)

    async def infill(self, body: InfillBody, wire: Wire) -> None:
        await self._text.answer(
            1, self._requests(body), lambda made: InfillReply(made[0], self._name), body.stream, wire
        )

    def _requests(self, body: InfillBody) -> Iterator[Request]:
        tokenizer, info = self._prompter.tokenizer, self._info
        files = [(file.filename, file.text) for file in body.input_extra]
        if files and tokenizer is None:
            raise ApiError("input_extra needs a tokenizer, and this model has none", param="input_extra")
        extra = encode_other_files(files, tokenizer, info.vocab, info.context_length) if tokenizer else []
        options = body.options() | {"suffix": body.input_suffix}
        (request,) = self._prompter.requests([body.input_prefix + body.prompt], options, body.longest, extra)
        timeout = body.t_max_predict_ms / 1000 if body.t_max_predict_ms > 0 else None
        yield from variants(replace(request, min_indent=body.n_indent, soft_timeout=timeout), body)
