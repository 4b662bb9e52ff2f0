"""What a dialect is made of: a body for each route, its replies, and the shape of its errors."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from npgpt.api.call import Call
from npgpt.api.card import Capability, Card
from npgpt.api.encoding import Json
from npgpt.api.errors import ApiError
from npgpt.engine.request import Chunk, Generation, Options, Request
from npgpt.engine.streams import BaseStream
from npgpt.model import Model

ANY_OBJECT = {"type": "object"}
MAX_CONTAINERS = 400_000  # arrays and objects in a body: each takes up to 200 bytes of memory

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
# In a body, `logprobs` is often a switch, and not a count.
_KEYWORDS = {*Options.__optional_keys__, "pooling", "dimensions", "prompt_name"} - {"logprobs"}


class JsonObject(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    # Parameters that aren't implemented, each with the values that ask for nothing.
    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Labels and hints that change no output, whatever their values.
    ignored: ClassVar[set[str]] = set()

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be an object")
        known = {field.alias or name for name, field in cls.model_fields.items()}
        given = {key: value for key, value in data.items() if value is not None}  # null asks for the default
        unknown = given.keys() - known - cls.ignored
        unknown = {key for key in unknown if given[key] not in cls.unimplemented.get(key, ())}
        if info.context is not None:  # the body is lenient
            info.context.update(unknown)
            unknown &= cls.unimplemented.keys()
        if unknown:
            key = min(unknown)
            message = f"{key!r:.60} is not supported by this server; leave it out"
            raise ApiError(message, param=key[:60], code="unsupported_parameter")
        return given


class Body(JsonObject):
    task: ClassVar[Capability | None] = "completion"  # chooses among the models, for a request that names none
    any_model: ClassVar[bool] = False  # its clients have names built in, so an unknown one is as none
    lenient: ClassVar[bool] = False  # its clients add fields with each release, so unknown ones are only reported

    model: str | None = None

    def for_model(self, card: Card, ignored: set[str]) -> Self:
        """Fit the request to what its model can do, or refuse it. `ignored` gets the fields that it goes without."""
        return self

    def idle_seconds(self) -> float | None:
        """How long the request asks for its model to stay loaded."""
        return None

    @field_validator("max_tokens", "max_reasoning_tokens", "seed", "top_k", mode="before", check_fields=False)
    @classmethod
    def _minus_one_is_off(cls, value: Any, info: ValidationInfo) -> Any:
        off = 0 if info.field_name == "top_k" else None  # None would ask for the model's own top_k
        return off if value == -1 else value

    @classmethod
    def parse(cls, content: bytes | Json, ignored: set[str] | None = None) -> Self:
        """Check a body. `ignored` gets the names of the fields that a lenient one doesn't know, at any depth."""
        try:
            data = _decode(content) if isinstance(content, bytes) else content
            return cls.model_validate(data, context=ignored if cls.lenient else None)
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


class CallBody(Body):
    """A body that runs the model. A field with the name of one of the library's keywords is that keyword."""

    adapter: str | None = None
    cache_salt: str | None = None

    @abstractmethod
    def call(self) -> Call: ...

    def load_only(self, card: Card) -> Json | None:
        """Return the reply, if the request only asks for its model to be loaded or unloaded."""
        return None

    def options(self) -> dict[str, Any]:
        """Return the keywords that the client gave, and no defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set & _KEYWORDS}

    def defaults(self) -> dict[str, Any]:
        """Return the dialect's own values for the others. The server uses them, and a bulk job its flags."""
        return {name: value for name, value in self if name in _KEYWORDS and name not in self.model_fields_set}


class Reply(ABC):
    """Writes the results of a call, whole or as a stream of events.

    It gets the streams once they have ended, and takes one result at a time: all their texts together may be huge.
    """

    stream_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    keep_alive = ": keep-alive\n\n"  # what a silent stream sends, and its clients skip

    @abstractmethod
    def whole(self, streams: Sequence[BaseStream]) -> Json: ...

    @abstractmethod
    def events(self, index: int, chunk: Chunk) -> Iterator[str]:
        """Yield the text of the events, with their framing, for a chunk of the request at `index`."""

    @abstractmethod
    def last_events(self, streams: Sequence[BaseStream]) -> str: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> str:
        """Return the events that end a stream that has failed."""


class GenerationBody(CallBody):
    # Every dialect takes these.
    timeout: float | None = Field(None, ge=0)
    max_reasoning_tokens: int | None = Field(None, ge=0)
    ignore_eos: bool = False

    @abstractmethod
    def reply(self, call: Call, requests: Sequence[Request], model_name: str) -> Reply: ...


class EmbeddingBody(CallBody):
    """A body whose texts each give a vector: an embedding, or a reranker's score."""

    task: ClassVar[Capability] = "embedding"

    @abstractmethod
    def reply(
        self, call: Call, vectors: Sequence[np.ndarray], results: Sequence[Generation], model_name: str
    ) -> Json: ...


class QueryBody(Body):
    """A body that asks about the model, or uses its tokenizer, and runs nothing."""

    @abstractmethod
    def reply(self, model: Model) -> Json: ...


class CardBody(Body):
    """A body that asks about a model, and doesn't load it."""

    task = None

    @abstractmethod
    def reply(self, card: Card) -> Json: ...


Listing = Callable[[Sequence[Card]], Json]


class Dialect(NamedTuple):
    routes: Mapping[str, type[Body]]  # for POST, by path
    error: Callable[[ApiError], Json]
    key_header: str = ""  # one that may hold the bare API key, in place of a bearer token
    listings: Mapping[str, Listing] = {}  # for GET, by path
    forbidden: tuple[str, ...] = ()  # paths at which other servers let a client change their models or files
    prefixes: tuple[str, ...] = ()  # of the paths whose errors have its shape
