"""Ollama's API. Its routes that manage models only read the operator's table."""

import hashlib
import json
import math
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from npgpt.api.call import Call, Timing
from npgpt.api.card import Card
from npgpt.api.dialect import ANY_OBJECT, CallBody, CardBody, Dialect, EmbeddingBody, GenerationBody, JsonObject, Reply
from npgpt.api.encoding import Json, json_pieces
from npgpt.api.errors import ApiError
from npgpt.api.openai.choices import logprob_objects
from npgpt.engine.request import Chunk, Generation, Request
from npgpt.engine.streams import BaseStream
from npgpt.text.chat import MAX_MESSAGES
from npgpt.text.reply_parser import ToolCall

_API_VERSION = "0.33.0"  # the release of Ollama whose API this follows; apps refuse old ones
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "max_tokens": None}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})"
_NEVER = 100 * 365 * 86400  # seconds, in place of for ever


def error_object(error: ApiError) -> Json:
    return {"error": str(error)}


def _seconds(value: Any) -> Any:
    """Read a duration as Go writes it, such as "1h30m"."""
    if not isinstance(value, str):
        return value
    if len(value) > 100 or not re.fullmatch(rf"[-+]?(?:[0-9]+|(?:{_DURATION_PART})+)", value):
        raise ValueError('must be a number of seconds, or a duration such as "5m"')
    parts = [float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, value)]
    return (-1 if value.startswith("-") else 1) * sum(parts) if parts else float(value)


class _Options(JsonObject):
    max_tokens: int | None = Field(default=None, alias="num_predict")
    repetition_penalty: float | None = Field(default=None, alias="repeat_penalty")
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: list[str] = Field(default=[], max_length=16, fail_fast=True)
    num_ctx: int = 0

    def keywords(self) -> Json:
        given = {name: getattr(self, name) for name in self.model_fields_set - {"num_ctx"}}
        off = {"max_tokens": None, "seed": None, "top_k": 0}  # what a negative number stands for
        return given | {name: value for name, value in off.items() if given.get(name, 0) < 0}


class _Run(CallBody):
    """What the bodies that run a model share."""

    lenient = True

    keep_alive: Annotated[float | None, BeforeValidator(_seconds)] = None
    truncate: bool = True

    def idle_seconds(self) -> float | None:
        return math.inf if self.keep_alive and not 0 < self.keep_alive < _NEVER else self.keep_alive


class _Generation(_Run, GenerationBody):
    unimplemented = {"images": ([],), "template": ("",)}

    settings: _Options = Field(_Options(), alias="options")
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def for_model(self, card: Card, ignored: set[str]) -> Self:
        if self.top_logprobs and not self.logprobs:
            ignored.add("top_logprobs")
        if self.think and "thinking" not in card.capabilities:
            raise ApiError(f"{card.name!r} does not support thinking", param="think")
        return self

    def defaults(self) -> Json:
        return super().defaults() | _DEFAULTS

    def _chat(self, messages: list[Json], **fields: Any) -> Call:
        variables: Json = {} if self.think is None else {"enable_thinking": bool(self.think)}
        if isinstance(self.think, str):
            variables["reasoning_effort"] = self.think
        if messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]:
            variables["continue_final_message"] = True
        return self._call({"template_options": variables, "suffix": None}, messages=messages, **fields)

    def _call(self, own_options: Json, **fields: Any) -> Call:
        options = self.options() | self.settings.keywords() | own_options
        if self.logprobs:
            options["logprobs"] = self.top_logprobs
        if self.format != "":
            options["json_schema"] = {"schema": ANY_OBJECT if self.format == "json" else self.format, "strict": False}
        longest = max(0, self.settings.num_ctx) if self.truncate else 0
        return Call(options, stream=self.stream, longest=longest or None, exact_longest=False, **fields)

    def _loaded(self, card: Card, empty: Json) -> Json:
        reason = "unload" if self.keep_alive == 0 else "load"
        return {"model": self.model or card.name, "created_at": _time(), **empty, "done": True, "done_reason": reason}


class _Message(JsonObject):
    unimplemented = {"images": ([],)}

    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(lambda role: str(role).lower())]
    content: str = ""
    thinking: str | None = None
    tool_calls: list[dict[str, Any]] = Field([], fail_fast=True)
    tool_name: str | None = None
    tool_call_id: str | None = None


def _with_type_lists(tool: Json) -> Json:
    """The Python client writes a union of types as one text, such as "integer, string"."""
    match tool:
        case {"function": {"parameters": {"properties": dict(properties)}}}:
            for schema in properties.values():
                match schema:
                    case {"type": str(types)} if ", " in types:
                        schema["type"] = types.split(", ")
    return tool


class ChatBody(_Generation):
    messages: list[_Message] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Annotated[Json, AfterValidator(_with_type_lists)]] = Field([], fail_fast=True)

    def load_only(self, card: Card) -> Json | None:
        return None if self.messages else self._loaded(card, _chat_fields("", ""))

    def call(self) -> Call:
        """Clients leave out the ids of calls, so results are paired with calls by their order."""
        messages, unanswered = [], deque[Any]()
        for place, message in enumerate(self.messages):
            calls = [each | {"id": each.get("id") or f"{place}.{n}"} for n, each in enumerate(message.tool_calls)]
            turn: Json = {"role": message.role, "content": message.content, "reasoning": message.thinking}
            if message.role == "tool":
                paired = unanswered.popleft() if unanswered else None
                turn |= {"tool_call_id": message.tool_call_id or paired, "name": message.tool_name}
            elif calls:
                unanswered = deque(each["id"] for each in calls)
            messages.append(turn | {"tool_calls": calls})
        return self._chat(messages)

    def reply(self, call: Call, requests: Sequence[Request], model_name: str) -> Reply:
        return LinesReply(call.timing, requests[0], self.model or model_name, _chat_fields, with_context=False)


class GenerateBody(_Generation):
    prompt: str = ""
    system: str = ""
    suffix: str = ""
    raw: bool = False
    context: list[int] = Field([], fail_fast=True)
    _is_chat: bool = True  # its prompt goes through the chat template

    def for_model(self, card: Card, ignored: set[str]) -> Self:
        self._is_chat = not (self.raw or self.suffix) and bool("tools" in card.capabilities or self.system)
        if not self._is_chat:
            ignored.update(name for name in ("system", "think") if getattr(self, name))
        return super().for_model(card, ignored)

    def load_only(self, card: Card) -> Json | None:
        return None if self.prompt or self.suffix else self._loaded(card, _text_fields("", ""))

    def call(self) -> Call:
        if self.raw and (self.system or self.context):
            raise ApiError("raw can't be combined with system or context", param="raw")
        if not self._is_chat:
            return self._call({"suffix": self.suffix or None}, prompts=[self.prompt], context=self.context)
        system = [{"role": "system", "content": self.system}] if self.system else []
        return self._chat([*system, {"role": "user", "content": self.prompt}], context=self.context)

    def reply(self, call: Call, requests: Sequence[Request], model_name: str) -> Reply:
        return LinesReply(call.timing, requests[0], self.model or model_name, _text_fields, with_context=not self.raw)


def _chat_fields(text: str, thinking: str | None, calls: Sequence[ToolCall] = ()) -> Json:
    message: Json = {"role": "assistant", "content": text} | ({"thinking": thinking} if thinking else {})
    if calls:
        message["tool_calls"] = [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}
            for index, call in enumerate(calls)
        ]
    return {"message": message}


def _text_fields(text: str, thinking: str | None, calls: Sequence[ToolCall] = ()) -> Json:
    return {"response": text} | ({"thinking": thinking} if thinking else {})


class LinesReply(Reply):
    """A reply of either route. `fields` gives its text, its thinking and its calls their places."""

    stream_type = "application/x-ndjson"

    def __init__(
        self, timing: Timing, request: Request, model: str, fields: Callable[..., Json], with_context: bool
    ) -> None:
        self._timing, self._request, self._fields, self._with_context = timing, request, fields, with_context
        self._head = {"model": model, "created_at": _time()}
        self.keep_alive = _line(self._head | fields("", "") | {"done": False})  # clients can't skip a blank line
        self._before, _, self._after = self.keep_alive.rpartition('""')

    def whole(self, streams: Sequence[BaseStream]) -> Json:
        out = streams[0].result()
        return self._object(out) | self._ending(out)

    def events(self, index: int, chunk: Chunk) -> Iterator[str]:
        if chunk.reasoning or chunk.tool_calls or chunk.logprobs:
            yield _line(self._object(chunk) | {"done": False})
        elif chunk.text:  # nearly every token comes this way, so it builds no dict
            yield f"{self._before}{json.dumps(chunk.text)}{self._after}"

    def last_events(self, streams: Sequence[BaseStream]) -> str:
        return _line(self._head | self._fields("", "") | self._ending(streams[0].result()))

    def error_events(self, error: ApiError) -> str:
        return _line(error_object(error))

    def _object(self, part: Chunk | Generation) -> Json:
        logprobs = {"logprobs": logprob_objects(self._request.tokenizer, part.logprobs)} if part.logprobs else {}
        return self._head | self._fields(part.text, part.reasoning, part.tool_calls) | logprobs

    def _ending(self, out: Generation) -> Json:
        timing, now = self._timing, time.perf_counter()
        reason = "stop" if out.finish_reason == "tool_calls" else out.finish_reason
        ending = {"created_at": _time(), "done": True, "done_reason": reason, **_counts(timing, [out])}
        ending["prompt_eval_duration"] = _nanoseconds(timing.first_token - timing.started)
        ending |= {"eval_count": len(out.tokens), "eval_duration": _nanoseconds(now - timing.first_token)}
        return ending | ({"context": [*self._request.prompt, *out.tokens]} if self._with_context else {})


def _listed(texts: Any) -> Any:
    return [] if texts == "" else [texts] if isinstance(texts, str) else texts


class EmbedBody(_Run, EmbeddingBody):
    input: Annotated[list[str], Field(max_length=2048, fail_fast=True), BeforeValidator(_listed)] = []
    dimensions: Annotated[int | None, AfterValidator(lambda count: count or None)] = None  # 0: all

    def load_only(self, card: Card) -> Json | None:
        return None if self.input else {"model": self.model or card.name, "embeddings": []}

    def call(self) -> Call:
        return Call(self.options(), self.input)

    def reply(self, call: Call, vectors: Sequence[np.ndarray], results: Sequence[Generation], model_name: str) -> Json:
        rows = (vector for vector in vectors)
        return {"model": self.model or model_name, "embeddings": rows, **_counts(call.timing, results)}


class OneEmbeddingBody(_Run, EmbeddingBody):
    prompt: str = ""

    def load_only(self, card: Card) -> Json | None:
        return None if self.prompt else {"embedding": []}

    def call(self) -> Call:
        return Call(self.options(), [self.prompt])

    def reply(self, call: Call, vectors: Sequence[np.ndarray], results: Sequence[Generation], model_name: str) -> Json:
        return {"embedding": vectors[0]}


class _Named(CardBody):
    lenient = True
    ignored = {"name"}

    @model_validator(mode="before")
    @classmethod
    def _older_name(cls, data: Any) -> Any:
        return data | {"model": data.get("model") or data.get("name")} if isinstance(data, dict) else data


class ShowBody(_Named):
    def reply(self, card: Card) -> Json:
        sizes = {f"{card.family}.context_length": card.context, f"{card.family}.embedding_length": card.width}
        return _description(card) | {
            "model_info": {"general.architecture": card.family, "general.parameter_count": card.parameters, **sizes},
            "parameters": f"num_ctx {card.context}",
            # Editors fill in the middle only if they find the suffix here.
            "template": "{{ .Prompt }}" + "{{ .Suffix }}" * ("insert" in card.capabilities),
        }


class PullBody(_Named):
    """Nothing is downloaded: a model is in the table, or is not found."""

    def reply(self, card: Card) -> Json:
        return {"status": "success"}


def _description(card: Card) -> Json:
    size = f"{card.parameters / 1e9:.1f}B" if card.parameters >= 1e9 else f"{card.parameters / 1e6:.3g}M"
    details = {"parent_model": card.parent, "format": card.format, "family": card.family, "families": [card.family]}
    details |= {"parameter_size": size, "quantization_level": card.precision}
    return {"modified_at": _time(card.modified), "details": details, "capabilities": card.capabilities}


def _tag(card: Card) -> Json:
    name = card.name if ":" in card.name else f"{card.name}:latest"
    digest = hashlib.sha256(ascii((name, card.modified, card.precision)).encode()).hexdigest()  # only a label
    return {"name": name, "model": name, "size": card.weight_bytes, "digest": digest, **_description(card)}


def _running(card: Card) -> Json:
    expires = min(card.expires, time.time() + _NEVER)
    return _tag(card) | {"expires_at": _time(expires), "size_vram": 0, "context_length": card.context}


def _counts(timing: Timing, results: Sequence[Generation]) -> Json:
    cut = sum(out.truncated_tokens for out in results)
    return {
        "total_duration": _nanoseconds(time.perf_counter() - timing.arrived),
        "load_duration": _nanoseconds(timing.started - timing.arrived),
        "prompt_eval_count": sum(out.prompt_tokens for out in results),
    } | ({"truncated_tokens": cut} if cut else {})


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))


def _time(seconds: float | None = None) -> str:
    return datetime.fromtimestamp(seconds or time.time(), UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _line(data: Json) -> str:
    return "".join(json_pieces(data)) + "\n"


DIALECT = Dialect(
    routes={
        "/api/chat": ChatBody,
        "/api/generate": GenerateBody,
        "/api/embed": EmbedBody,
        "/api/embeddings": OneEmbeddingBody,
        "/api/show": ShowBody,
        "/api/pull": PullBody,
    },
    error=error_object,
    listings={
        "/api/tags": lambda cards: {"models": list(map(_tag, cards))},
        "/api/ps": lambda cards: {"models": [_running(card) for card in cards if card.expires]},
        "/api/version": lambda _: {"version": _API_VERSION},
    },
    forbidden=("/api/create", "/api/push", "/api/copy", "/api/delete", "/api/blobs/{digest:path}"),
    prefixes=("/api/",),
)
