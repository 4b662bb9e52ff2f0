"""OpenAI's request bodies, and vLLM's for tokens. Types and ranges are checked here; the model checks the rest."""

import base64
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_validator, model_validator

from npgpt.api.call import Call
from npgpt.api.dialect import ANY_OBJECT, Body, EmbeddingBody, GenerationBody, JsonObject, QueryBody, Reply
from npgpt.api.encoding import Json
from npgpt.api.errors import ApiError
from npgpt.api.openai.choices import ChatReply, CompletionReply, input_usage
from npgpt.engine.request import Generation, Request
from npgpt.model import Model
from npgpt.tasks.pooling import Pooling
from npgpt.tasks.prompts import Prompter
from npgpt.text.chat import MAX_MESSAGES

_Count = Annotated[int, Field(ge=0)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopLogprobs = Annotated[int, Field(ge=0, le=20)]

_LLAMA_CPP_NAMES = {
    "repeat_penalty": "repetition_penalty",
    "n_predict": "max_tokens",
    **dict.fromkeys(("reasoning_budget_tokens", "thinking_budget_tokens"), "max_reasoning_tokens"),
}


class _StreamOptions(JsonObject):
    ignored = {"include_obfuscation"}

    include_usage: bool = False


class NamedSchema(JsonObject):
    ignored = {"name", "description"}

    definition: dict[str, Any] = Field(default=ANY_OBJECT, alias="schema")
    strict: bool = False


class _ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema", "regex"]
    json_schema: NamedSchema | None = None
    regex: str | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")  # llama.cpp's, with json_object

    @model_validator(mode="after")
    def _has_its_pattern(self) -> Self:
        for kind in ("json_schema", "regex"):
            if (self.type == kind) != (getattr(self, kind) is not None):
                raise ValueError(f'"{kind}" and "type": "{kind}" go together')
        if self.definition is not None and self.type != "json_object":
            raise ValueError('"schema" goes with "type": "json_object", or inside "json_schema"')
        return self

    def options(self) -> dict[str, Any]:
        if self.type == "json_object":
            return {"json_schema": {"schema": self.definition or ANY_OBJECT, "strict": False}}
        if self.json_schema is not None:
            return {"json_schema": {"schema": self.json_schema.definition, "strict": self.json_schema.strict}}
        return {} if self.regex is None else {"regex": self.regex}


class TextBody(GenerationBody):
    """What the text routes share. The defaults are OpenAI's, not the library's."""

    ignored = {
        *("metadata", "client_metadata", "store", "storage_routing", "service_tier", "prediction", "verbosity"),
        *("user", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt"),
    }

    max_tokens: _Count | None = None  # None: to the end of the context
    n: int = Field(1, ge=1)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    logit_bias: dict[int, float] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[str] = Field([], max_length=16, fail_fast=True)
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    # Not in OpenAI's API.
    top_k: _Count | None = None
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, gt=0)
    min_tokens: _Count | None = None
    stop_token_ids: list[int] | None = Field(None, fail_fast=True)
    no_repeat_ngram_size: _Count | None = None
    truncate: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # keep at most this many; -1: all that fit

    @model_validator(mode="before")
    @classmethod
    def _other_spellings(cls, data: Any) -> Any:
        """Take llama.cpp's names, and a `best_of` that asks for no more than `n`."""
        if not isinstance(data, dict):
            return data
        data = dict(data)
        for theirs, ours in _LLAMA_CPP_NAMES.items():
            if (value := data.pop(theirs, None)) is not None and data.get(ours) is None:
                data[ours] = value
        if data.get("best_of") in (1, data.get("n")):
            data.pop("best_of", None)
        return data

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        stops = [stop] if isinstance(stop, str) else stop
        return [each for each in stops if each != ""] if isinstance(stops, list) else stops

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _ids_as_keys(cls, biases: Any) -> Any:
        if not isinstance(biases, dict) or not all(
            key.isdecimal() and len(key) < 10 and type(bias) in (int, float) and -100 <= bias <= 100
            for key, bias in biases.items()
        ):
            raise ValueError('must map token ids to numbers from -100 to 100, such as {"50256": -100}')
        return {int(key): bias for key, bias in biases.items()}

    def options(self) -> dict[str, Any]:
        options = super().options() | self.response_format.options()
        if self.seed is not None:
            options["seed"] %= 2**64
        return options | ({"truncate": True} if self.truncate_prompt_tokens else {})

    def _call(self, **fields: Any) -> Call:
        longest = max(0, self.truncate_prompt_tokens or 0) or None
        return Call(self.options(), n=self.n, stream=self.stream, longest=longest, **fields)


def _one_or_many_prompts(value: Any) -> list[Any]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and set(map(type, item)) == {int})

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and value and all(map(is_prompt, value)):
        return value
    raise ValueError("must be a string, a non-empty list of token ids, or a non-empty list of either")


_Prompts = Annotated[list[Any], BeforeValidator(_one_or_many_prompts)]


class CompletionBody(TextBody):
    prompts: _Prompts = Field([""], alias="prompt")
    max_tokens: _Count | None = 16
    logprobs: _TopLogprobs | None = None
    echo: bool = False
    suffix: str | None = None
    heal: bool = False  # not in OpenAI's API

    def options(self) -> dict[str, Any]:
        if self.echo and (self.suffix or self.heal):
            raise ApiError("echo can't be combined with suffix or heal", param="echo")
        options = super().options() | ({"suffix": None} if self.suffix == "" else {})
        if self.logprobs is not None:
            options |= dict.fromkeys(("logprobs", "prompt_logprobs") if self.echo else ("logprobs",), self.logprobs)
        return options

    def call(self) -> Call:
        return self._call(prompts=self.prompts)

    def reply(self, call: Call, requests: Sequence[Request], model_name: str) -> Reply:
        return CompletionReply(call, requests, model_name, self.stream_options.include_usage, self.echo)


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("only parts of text are supported")
    return "\n".join(map(str, texts))


Content = Annotated[str, BeforeValidator(_joined_parts)]


class Message(JsonObject):
    ignored = {"parsed", "annotations"}  # clients send a reply back as they hold it

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def for_template(self) -> dict[str, Any]:
        message = dict(self) | {"role": "system" if self.role == "developer" else self.role}
        refusal = message.pop("refusal")  # the assistant said it in place of an answer
        return message | {"content": refusal} if refusal and not self.content else message


class ConversationBody(TextBody):
    """What the routes that go through the chat template share."""

    tools: list[Json] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None

    # vLLM's.
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @abstractmethod
    def conversation(self) -> list[dict[str, Any]]: ...

    def options(self) -> dict[str, Any]:
        variables = {"reasoning_effort", "add_generation_prompt", "continue_final_message"} & self.model_fields_set
        template_options = {name: getattr(self, name) for name in variables} | self.chat_template_kwargs
        return super().options() | ({"template_options": template_options} if template_options else {})

    def call(self) -> Call:
        return self._call(messages=self.conversation(), parallel_tool_calls=self.parallel_tool_calls)


class ChatBody(ConversationBody):
    unimplemented = {"functions": ([],), "function_call": ("none", "auto"), "modalities": (["text"],)}

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0

    def conversation(self) -> list[dict[str, Any]]:
        return [message.for_template() for message in self.messages]

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError('top_logprobs needs "logprobs": true', param="top_logprobs")
        options = super().options()
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if "logprobs" in self.model_fields_set:
            options["logprobs"] = self.top_logprobs if self.logprobs else None
        return options

    def reply(self, call: Call, requests: Sequence[Request], model_name: str) -> Reply:
        return ChatReply(call, requests, model_name, self.stream_options.include_usage)


class EmbeddingsBody(EmbeddingBody):
    ignored = {"user"}

    inputs: _Prompts = Field(alias="input", max_length=2048)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    # Not in OpenAI's API.
    truncate: bool = False
    pooling: Pooling | None = None
    prompt_name: str | None = None

    def call(self) -> Call:
        return Call(self.options(), self.inputs)

    def reply(self, call: Call, vectors: Sequence[np.ndarray], results: Sequence[Generation], model_name: str) -> Json:
        data = (
            {"object": "embedding", "index": index, "embedding": self._encoded(vectors[index])}
            | ({"truncated_tokens": out.truncated_tokens} if out.truncated_tokens else {})
            for index, out in enumerate(results)
        )
        return {"data": data, "object": "list", "model": model_name, "usage": input_usage(results)}

    def _encoded(self, vector: np.ndarray) -> str | np.ndarray:
        is_text = self.encoding_format == "base64"
        return base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_text else vector


class SpeechBody(Body):
    task = "speech"
    unimplemented = {"instructions": ("",), "stream_format": ("audio",)}

    input: str = Field(min_length=1, max_length=4096)
    voice: str | None = None  # a preset's name, never a file's
    response_format: Literal["mp3", "opus", "flac", "wav", "pcm"] = "mp3"
    speed: float = Field(1, ge=0.25, le=4)

    # Not in OpenAI's API.
    language: str = "en"
    seed: _Count | None = None
    max_tokens: _Count | None = None  # audio codes for each piece of the text


class TokenizeBody(QueryBody):
    prompt: str | None = None
    add_special_tokens: bool | None = None  # by default to a prompt, and not to messages, whose template has its own
    messages: list[Message] | None = Field(None, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Json] = Field([], fail_fast=True)
    add_generation_prompt: bool = True
    chat_template_kwargs: Json = {}

    def reply(self, model: Model) -> Json:
        tokens = self._tokens(model.runtime.prompter)
        return {"count": len(tokens), "max_model_len": model.runtime.engine.limits.longest, "tokens": tokens}

    def _tokens(self, prompter: Prompter) -> list[int]:
        if (self.prompt is None) == (self.messages is None):
            raise ApiError('give either "prompt" or "messages"')
        tokenizer = prompter.text_tokenizer
        if self.prompt is not None:
            if self.add_special_tokens is False:
                return tokenizer.encode(self.prompt, add_special_tokens=False)
            return tokenizer.encode_document(self.prompt)
        variables = {"add_generation_prompt": self.add_generation_prompt} | self.chat_template_kwargs
        messages = [message.for_template() for message in self.messages or ()]
        ids = Call({"tools": self.tools, "template_options": variables}, messages=messages).chat_ids(prompter)
        return [*tokenizer.prepended, *ids, *tokenizer.appended] if self.add_special_tokens else ids


class DetokenizeBody(QueryBody):
    tokens: list[int] = Field(fail_fast=True)

    def reply(self, model: Model) -> Json:
        return {"prompt": model.runtime.prompter.text_tokenizer.decode(self.tokens)}
