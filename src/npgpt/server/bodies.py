"""The request bodies. Types and OpenAI's ranges are checked here; the model checks the rest."""

import json
import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from npgpt.engine.request import Options
from npgpt.server.errors import ApiError
from npgpt.text.chat import MAX_MESSAGES

Prompt = str | list[int]
_Count = Annotated[int, Field(ge=0)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopLogprobs = Annotated[int, Field(ge=0, le=20)]

MAX_CONTAINERS = 400_000  # arrays and objects in a body: each takes up to 200 bytes of memory
MAX_TEMPLATE_DATA = 1_000_000  # characters of tools, of all calls, or of template options: templates indent them

ANY_OBJECT = {"type": "object"}

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_SAME_AS_KEYWORDS = Options.__optional_keys__ - {"seed", "logprobs"}


class JsonObject(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    # OpenAI's parameters that aren't implemented, each with the values that ask for nothing.
    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Labels and hints that change no output, whatever their values.
    ignored: ClassVar[set[str]] = set()

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be an object")
        known = {field.alias or name for name, field in cls.model_fields.items()}
        given = {key: value for key, value in data.items() if value is not None}  # null asks for the default
        for key, value in given.items():
            if key not in known and key not in cls.ignored and value not in cls.unimplemented.get(key, ()):
                message = f"{key!r:.60} is not supported by this server; leave it out"
                raise ApiError(message, param=key[:60], code="unsupported_parameter")
        return given


class Body(JsonObject):
    model: str | None = None

    @field_validator("max_tokens", "seed", "top_k", mode="before", check_fields=False)
    @classmethod
    def _minus_one_is_off(cls, value: Any, info: ValidationInfo) -> Any:
        off = 0 if info.field_name == "top_k" else None  # None would ask for the model's own top_k
        return off if value == -1 else value

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate(_decode(content))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = ".".join(f"{part!s:.60}" for part in first["loc"]) or None
            reason = first["msg"].removeprefix("Value error, ")
            raise ApiError(f"{param or 'the body'}: {reason:.300}", param=param) from None
        except (ValueError, RecursionError) as error:
            raise ApiError(f"the body is not valid JSON: {error!s:.200}") from None


def _decode(content: bytes) -> Any:
    """Parse JSON, unless it has so many arrays and objects that they would take many times its size."""
    text = content.decode(json.detect_encoding(content), "surrogatepass")
    limit = max(MAX_CONTAINERS, len(text) // 10)  # it grows with --max-body
    if text.count("[") + text.count("{") > limit:
        outside = _STRING.sub("", text)
        if outside.count("[") + outside.count("{") > limit:
            raise ApiError(f"the body is over the limit of {limit:,} arrays and objects", 413, code="request_too_large")
    return json.loads(text)


class _StreamOptions(JsonObject):
    unimplemented = {"include_obfuscation": (False, True)}
    include_usage: bool = False


class _NamedSchema(JsonObject):
    definition: dict[str, Any] = Field(default=ANY_OBJECT, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool = False


class _ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema", "regex"]
    json_schema: _NamedSchema | None = None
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


class TextBody(Body):
    """What the text routes share. The defaults are OpenAI's, not the library's."""

    ignored = {
        *("metadata", "client_metadata", "store", "storage_routing", "service_tier", "prediction", "verbosity"),
        *("prompt_cache_retention", "prompt_cache_options", "cache_prompt"),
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
    user: str | None = None  # labels for the caller's own records
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    # Not in OpenAI's API.
    top_k: _Count | None = None
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, gt=0)
    ignore_eos: bool = False
    min_tokens: _Count | None = None
    stop_token_ids: list[int] | None = Field(None, fail_fast=True)
    no_repeat_ngram_size: _Count | None = None
    cache_salt: str | None = None
    truncate: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # keep at most this many; -1: all that fit

    @model_validator(mode="before")
    @classmethod
    def _other_spellings(cls, data: Any) -> Any:
        """Take llama.cpp's names, and a `best_of` that asks for no more than `n`."""
        if not isinstance(data, dict):
            return data
        data = dict(data)
        for theirs, ours in (("repeat_penalty", "repetition_penalty"), ("n_predict", "max_tokens")):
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
        """Return the library's keywords, but for the seed, which each choice has to itself."""
        same = {name: value for name, value in self if name in _SAME_AS_KEYWORDS}
        return same | {"truncate": self.truncate or bool(self.truncate_prompt_tokens)} | self.response_format.options()

    @property
    def longest(self) -> int | None:
        """The most tokens that the prompt may keep, if the body says."""
        return max(0, self.truncate_prompt_tokens or 0) or None

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Put a model's own defaults in the place of OpenAI's."""
        unset = type(self).model_fields.keys() - self.model_fields_set
        return self.model_copy(update={name: value for name, value in defaults.items() if name in unset})


def one_or_many_prompts(value: Any) -> list[Prompt]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and set(map(type, item)) == {int})

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and value and all(map(is_prompt, value)):
        return value
    raise ValueError("must be a string, a non-empty list of token ids, or a non-empty list of either")


class CompletionBody(TextBody):
    prompts: list[Any] = Field([""], alias="prompt")  # of Prompt
    max_tokens: _Count | None = 16
    logprobs: _TopLogprobs | None = None
    echo: bool = False
    suffix: str | None = None
    heal: bool = False  # not in OpenAI's API

    @field_validator("prompts", mode="before")
    @classmethod
    def _one_or_many_prompts(cls, value: Any) -> list[Prompt]:
        return one_or_many_prompts(value)

    def options(self) -> dict[str, Any]:
        if self.echo and (self.suffix or self.heal):
            raise ApiError("echo can't be combined with suffix or heal", param="echo")
        return super().options() | {
            "suffix": self.suffix or None,
            "logprobs": self.logprobs,
            "prompt_logprobs": self.logprobs if self.echo else None,
        }


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("only parts of text are supported")
    return "\n".join(map(str, texts))


def check_template_data(data: Any, what: str = "of JSON") -> Any:
    if (size := len(json.dumps(data, ensure_ascii=False, separators=(",", ":")))) > MAX_TEMPLATE_DATA:
        raise ValueError(f"{size:,} characters {what}, and the limit is {MAX_TEMPLATE_DATA:,}")
    return data


Content = Annotated[str, BeforeValidator(_joined_parts)]
ToolList = Annotated[list[dict[str, Any]], Field(fail_fast=True), AfterValidator(check_template_data)]
TemplateOptions = Annotated[dict[str, Any], AfterValidator(check_template_data)]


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


def _calls_fit_a_template(messages: list[Message]) -> list[Message]:
    check_template_data([message.tool_calls for message in messages if message.tool_calls], "of tool calls")
    return messages


Messages = Annotated[
    list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True), AfterValidator(_calls_fit_a_template)
]


class ConversationBody(TextBody):
    """What the routes that go through the chat template share."""

    tools: ToolList = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None

    # vLLM's.
    chat_template_kwargs: TemplateOptions = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @abstractmethod
    def conversation(self) -> list[dict[str, Any]]: ...

    def options(self) -> dict[str, Any]:
        variables = {"reasoning_effort", "add_generation_prompt", "continue_final_message"} & self.model_fields_set
        template_options = {name: getattr(self, name) for name in variables} | self.chat_template_kwargs
        return super().options() | {"template_options": template_options}


class ChatBody(ConversationBody):
    unimplemented = {
        "functions": ([],),
        "function_call": ("none", "auto"),  # with no functions, these mean the same
        "modalities": (["text"],),
    }

    messages: Messages = Field(min_length=1)
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0

    def conversation(self) -> list[dict[str, Any]]:
        return [message.for_template() for message in self.messages]

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError('top_logprobs needs "logprobs": true', param="top_logprobs")
        return super().options() | {
            "max_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }


class SpeechBody(Body):
    unimplemented = {"instructions": ("",), "stream_format": ("audio",)}

    input: str = Field(min_length=1, max_length=4096)
    voice: str | None = None  # a preset's name, never a file's
    response_format: Literal["mp3", "opus", "flac", "wav", "pcm"] = "mp3"
    speed: float = Field(1, ge=0.25, le=4)

    # Not in OpenAI's API.
    language: str = "en"
    seed: _Count | None = None
    max_tokens: _Count | None = None  # audio codes for each piece of the text
