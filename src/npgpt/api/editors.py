"""What code editors send: llama.cpp's /infill, and the /v1/engines/NAME/completions of Copilot and FauxPilot."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import Field

from npgpt.api.call import Call
from npgpt.api.dialect import Dialect, JsonObject, Reply
from npgpt.api.encoding import Json, event
from npgpt.api.errors import ApiError
from npgpt.api.openai.bodies import CompletionBody, TextBody
from npgpt.api.openai.choices import error_object
from npgpt.engine.request import Chunk, Generation, Request
from npgpt.engine.streams import BaseStream


class EngineBody(CompletionBody):
    """A completion at an editor's cursor, which may be inside a word, and at the end of a file of any length."""

    any_model = True
    ignored = CompletionBody.ignored | {"extra", "nwo", "code_annotations"}

    truncate: bool = True

    def options(self) -> dict[str, Any]:
        can_heal = not self.echo and self.response_format.type == "text"
        return {"heal": can_heal} | super().options()

    def call(self) -> Call:
        """Copilot sends a suffix to any model. One that can't use it goes without, as in FauxPilot."""
        return self._call(prompts=self.prompts, optional_suffix=True)


class _OtherFile(JsonObject):
    ignored = {"time"}

    filename: str = "tmp"
    text: str = ""


class InfillBody(TextBody):
    """The defaults are llama.cpp's, but for `max_tokens`."""

    task = "insert"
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

    def call(self) -> Call:
        return self._call(
            prompts=[self.input_prefix + self.prompt],
            other_files=[(file.filename, file.text) for file in self.input_extra],
            min_indent=self.n_indent,
            soft_timeout=self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None,
        ).with_defaults({"suffix": self.input_suffix})

    def reply(self, call: Call, requests: Sequence[Request], model_name: str) -> Reply:
        return InfillReply(requests[0], model_name)


class InfillReply(Reply):
    def __init__(self, request: Request, model: str) -> None:
        self._stop_ids, self._model = request.stop_ids, model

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
            yield event({"content": chunk.text, "stop": False})

    def last_events(self, streams: Sequence[BaseStream]) -> str:
        return event(self.whole(streams) | {"content": ""})

    def error_events(self, error: ApiError) -> str:
        return event(error_object(error))

    def _stop_type(self, out: Generation) -> str:
        if out.finish_reason in ("length", "timeout"):
            return "limit"
        return "eos" if out.tokens[-1] in self._stop_ids else "word"


DIALECT = Dialect({"/infill": InfillBody, "/v1/engines/{name:path}/completions": EngineBody}, error_object)
