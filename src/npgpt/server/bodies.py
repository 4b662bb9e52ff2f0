"""The request bodies. Types and OpenAI's ranges are checked here; the model checks the rest."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from npgpt.server.errors import ApiError
from npgpt.text.chat import MAX_MESSAGES

Prompt = str | list[int]
_Count = Annotated[int, Field(ge=0)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopLogprobs = Annotated[int, Field(ge=0, le=20)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    # OpenAI's parameters that aren't implemented, each with the values that ask for nothing.
    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be an object")
        known = {field.alias or name for name, field in cls.model_fields.items()}
        given = {key: value for key, value in data.items() if value is not None}  # null asks for the default
        for key, value in given.items():
            if key not in known and value not in cls.unimplemented.get(key, ()):
                message = f"{key!r:.60} is not supported by this server; leave it out"
                raise ApiError(message, param=key[:60], code="unsupported_parameter")
        return given


class Body(_Object):
    model: str | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate(json.loads(content))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = ".".join(f"{part!s:.60}" for part in first["loc"]) or None
            reason = first["msg"].removeprefix("Value error, ")
            raise ApiError(f"{param or 'the body'}: {reason:.300}", param=param) from None
        except (ValueError, RecursionError) as error:
            raise ApiError(f"the body is not valid JSON: {error!s:.200}") from None


class _StreamOptions(_Object):
    unimplemented = {"include_obfuscation": (False, True)}
    include_usage: bool = False


class _NamedSchema(_Object):
    definition: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool = True  # the output is always held to the schema


class _ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema", "regex"]
    json_schema: _NamedSchema | None = None
    regex: str | None = None

    @model_validator(mode="after")
    def _has_its_pattern(self) -> Self:
        for kind in ("json_schema", "regex"):
            if (self.type == kind) != (getattr(self, kind) is not None):
                raise ValueError(f'"{kind}" and "type": "{kind}" go together')
        return self

    def options(self) -> dict[str, Any]:
        if self.type == "json_object":
            return {"json_schema": {"type": "object"}}
        if self.json_schema is not None:
            return {"json_schema": self.json_schema.definition}
        return {} if self.regex is None else {"regex": self.regex}


class TextBody(Body):
    """What the two text routes share. The defaults are OpenAI's, not the library's."""

    max_tokens: _Count | None = None
    n: int = Field(1, ge=1)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    logit_bias: dict[int, float] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[str] = Field([], max_length=16)
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = None  # a label for the caller's own records

    # Not in OpenAI's API.
    top_k: _Count = 0
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, gt=0)
    ignore_eos: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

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
        same = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "logit_bias", "stop", "ignore_eos")
        penalties = ("frequency_penalty", "presence_penalty", "repetition_penalty")
        return {name: getattr(self, name) for name in same + penalties} | self.response_format.options()


class CompletionBody(TextBody):
    unimplemented = {"best_of": (1,), "suffix": ("",)}

    prompts: list[Any] = Field([""], alias="prompt")  # of Prompt
    max_tokens: _Count = 16
    logprobs: _TopLogprobs | None = None
    echo: bool = False

    @field_validator("prompts", mode="before")
    @classmethod
    def _one_or_many_prompts(cls, value: Any) -> list[Prompt]:
        def is_prompt(item: Any) -> bool:
            return isinstance(item, str) or (isinstance(item, list) and set(map(type, item)) == {int})

        if is_prompt(value):
            return [value]
        if isinstance(value, list) and value and all(map(is_prompt, value)):
            return value
        raise ValueError("must be a string, a non-empty list of token ids, or a non-empty list of either")

    def options(self) -> dict[str, Any]:
        return super().options() | {"logprobs": self.logprobs, "prompt_logprobs": self.logprobs if self.echo else None}


class _Message(_Object):
    unimplemented = {"tool_calls": ([],), "annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("only parts of text are supported")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True) | {"role": "system" if self.role == "developer" else self.role}


class ChatBody(TextBody):
    unimplemented = {
        "tools": ([],),
        "tool_choice": ("none", "auto"),  # with no tools, these mean the same
        "functions": ([],),
        "function_call": ("none", "auto"),
        "parallel_tool_calls": (False, True),
        "modalities": (["text"],),
        "store": (False,),
        "metadata": ({},),
        "service_tier": ("auto", "default"),
        "verbosity": ("medium",),
    }

    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    safety_identifier: str | None = None  # two more labels
    prompt_cache_key: str | None = None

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
