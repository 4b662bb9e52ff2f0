"""What the engine is asked to do, the checks that let kernels trust it, and what it gives back."""

import copy
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from npgpt.backends.ops import ModelDims
from npgpt.backends.step import Need, Output
from npgpt.errors import ContextTooLong, InvalidRequest
from npgpt.system.checks import check_float, check_int, id_sequence, short_repr, token_ids
from npgpt.text.reply_parser import CallDelta, ReplyFormat, ToolCall
from npgpt.text.tokenizer import Tokenizer, check_text

_LARGEST = 1e6  # of a factor or an offset: adjusted logits then stay far inside float32
_FLOAT_RANGES = {
    "temperature": (0, _LARGEST),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1 / _LARGEST, _LARGEST),
    "frequency_penalty": (-_LARGEST, _LARGEST),
    "presence_penalty": (-_LARGEST, _LARGEST),
}
_INT_RANGES = {"top_k": (0, 2**63 - 1), "min_tokens": (0, 2**63 - 1), "no_repeat_ngram_size": (0, 100)}

LogitsProcessor = Callable[[list[int], np.ndarray], np.ndarray]

# Gets a depth and the logits of each live branch: at depth 0, of the prompt alone. After Ctrl-C it may get a depth
# again. Gives the next branches as (parent's row, token), at most MAX_BRANCHES, or none to end the request.
Branch = Callable[[int, np.ndarray], Sequence[tuple[int, int]]]
MAX_BRANCHES = 64


class Options(TypedDict, total=False):
    """What `generate` and its relatives take."""

    max_tokens: int | None
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    no_repeat_ngram_size: int
    logit_bias: Mapping[int, float] | None
    logits_processor: LogitsProcessor | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    logprobs: int | None
    prompt_logprobs: int | None
    ignore_eos: bool
    json_schema: Mapping[str, Any] | str | type | None
    regex: str | None
    truncate: bool
    cache_salt: str | None
    timeout: float | None
    adapter: str | None
    steer: Mapping[int, ArrayLike] | None
    heal: bool  # these two are not for chat
    suffix: str | None
    tools: Sequence[Mapping[str, Any]] | None  # these four are for chat
    tool_choice: str | Mapping[str, Any] | None
    template_options: Mapping[str, Any] | None
    max_reasoning_tokens: int | None


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen. Making one checks it."""

    temperature: float = 0.8
    top_p: float = 0.95
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    min_tokens: int = 0
    no_repeat_ngram_size: int = 0
    logits_processor: LogitsProcessor | None = None

    def __post_init__(self) -> None:
        fields = vars(self)  # it is frozen
        fields |= {name: check_float(name, fields[name], *span) for name, span in _FLOAT_RANGES.items()}
        fields |= {name: check_int(name, fields[name], *span) for name, span in _INT_RANGES.items()}
        if self.logits_processor is not None and not callable(self.logits_processor):
            raise InvalidRequest(f"logits_processor must be a Python function, not {short_repr(self.logits_processor)}")
        if self.seed is not None:
            fields["seed"] = check_int("seed", self.seed, 0, 2**64 - 1)
        if self.logit_bias is not None:
            fields["logit_bias"] = _checked_bias(self.logit_bias)

    def with_seed(self, seed: int) -> "Sampling":
        """A copy for a seed of 64 bits. `replace` would check the biases again, and copy them."""
        sampling = copy.copy(self)
        vars(sampling)["seed"] = seed
        return sampling


def sampling_of(options: Mapping[str, Any]) -> Sampling:
    return Sampling(**{name: options[name] for name in options.keys() & Sampling.__dataclass_fields__.keys()})


def _checked_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise InvalidRequest(f"logit_bias must map token ids to numbers, not {short_repr(bias)}")
    return {
        check_int("a token id in logit_bias", token, 0): check_float(
            "a value in logit_bias", value, -_LARGEST, _LARGEST
        )
        for token, value in bias.items()
    }


MAX_TOP_LOGPROBS = 1000
MAX_STOPS = 256
MAX_STOP_LENGTH = 1000
ONLY_ENCODES = "this model is an encoder, so it predicts no tokens: it can embed, rerank or classify texts"


class Constraint(Protocol):
    """Narrows the choice of tokens, given those chosen so far."""

    @property
    def done(self) -> bool: ...

    def mask(self, logits: np.ndarray, /) -> None: ...

    def accept(self, token: int, /) -> None: ...

    def forced_tokens(self) -> Sequence[int]: ...

    def finish(self) -> None:
        """Raise if a complete value in the text, which has ended, breaks a rule that no mask could enforce."""


class PromptReader(NamedTuple):
    """Sees the model's output for each prompt token from `first` on, a few rows at a time."""

    take: Callable[[int, Output], None]  # gets the index of the first row; after Ctrl-C, may get some rows again
    first: int = 0
    need: Need = Need.LOGITS

    def read(self, index: int, output: Output, rows: slice) -> None:
        """Take these rows of a step's output."""
        logits = None if output.logits is None else output.logits[rows]
        layers = None if output.layers is None else output.layers[:, rows]
        qkv = output.qkv and {block: values[rows] for block, values in output.qkv.items()}
        self.take(index, Output(output.hidden[rows], logits, layers, qkv=qkv))


class Tails(NamedTuple):
    """Ways to go on from a prompt, whose logits are wanted. Their maker checks that each has ids, and fits."""

    ids: Sequence[Sequence[int]]
    # Gets a tail's number (None for the prompt's last token), a place in it, and rows from there; perhaps again.
    take: Callable[[int | None, int, np.ndarray], None]


@dataclass(frozen=True)
class Request:
    """What to generate or to read. It holds no state, so it may be submitted many times."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_ids: Collection[int] = frozenset()
    stop: Sequence[str] = ()
    tokenizer: Tokenizer | None = None
    continues: bool = True  # the new text goes on from the prompt's, so its first word keeps its space
    healed_bytes: int = 0  # the new tokens start by spelling the prompt's end again, which is no part of their text
    constraint: Callable[[], Constraint] | None = None  # makes one in its first state
    json_schema: Any = None  # as the caller gave it, for `Generation.parsed`
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    reader: PromptReader | None = None  # in place of `prompt_logprobs`
    branch: Branch | None = None  # in place of the sampler. It is called `max_tokens` times at most
    tails: Tails | None = None  # in place of the sampler too
    prefix: np.ndarray | None = None  # float32 [rows, width] before the prompt, whose learned positions start at 0
    seen: Sequence[int] = ()  # the repetition penalty counts these as it counts the prompt
    keep_hidden: bool = False
    adapter: int = 0  # these three are as in a Span, and their maker checks them
    steer: Mapping[int, np.ndarray] | None = None
    second: int | None = None
    reuse: bool = True  # take pages from the prefix cache, and leave them there
    cache_salt: str = ""  # only requests with the same one share pages
    client: str = ""  # each gets an equal share of the engine
    call: object = None  # the same in all that a caller asked for at once, which together get one share of its client's
    deadline: float | None = None  # by the monotonic clock
    truncated_tokens: int = 0  # that were cut from the prompt
    reply_format: ReplyFormat | None = None  # splits reasoning and tool calls from the text
    cut_call_as_text: bool = True  # an incomplete call ends the text, for a caller that reads no call deltas
    min_indent: int = 0  # a new line with fewer spaces and tabs ends the text
    soft_timeout: float | None = None  # seconds from the first new token, after which a line's end ends the text
    columnar: bool = False  # results hold tokens and logprobs in columns that are to be iterated, and not in lists


class CheckedRequest(Request):
    """A request that has passed its engine's limits."""


@dataclass(frozen=True)
class Limits:
    """What one sequence may hold."""

    dims: ModelDims
    longest: int  # the most slots that a sequence may fill: the context, or what the KV budget holds
    has_head: bool = True  # whether the model gives logits

    def check(self, request: Request) -> CheckedRequest:
        """Return a checked copy, with no more `max_tokens` than there is room for."""
        if isinstance(request, CheckedRequest):
            return request
        vocab, prefix = self.dims.vocab, self._checked_prefix(request.prefix)
        prompt = id_sequence("the prompt", request.prompt)
        room = self.room(len(prompt), 0 if prefix is None else len(prefix))
        reads_logits = request.prompt_logprobs is not None or (request.reader and Need.LOGITS in request.reader.need)
        if not self.dims.causal and (request.max_tokens or reads_logits):
            raise InvalidRequest(ONLY_ENCODES)
        if not self.has_head and (request.max_tokens or reads_logits):
            raise InvalidRequest("this checkpoint has no head (lm_head.weight), so it can only embed or classify texts")
        check_text(request.cache_salt, "cache_salt")
        token_ids("logit_bias", list(request.sampling.logit_bias or ()), vocab)
        return replace(
            CheckedRequest(**vars(request)),
            prompt=token_ids("the prompt", prompt, vocab),
            max_tokens=min(check_int("max_tokens", request.max_tokens, 0), room),
            stop=_checked_stops(request.stop, request.tokenizer),
            logprobs=_checked_top("logprobs", request.logprobs),
            prompt_logprobs=_checked_top("prompt_logprobs", request.prompt_logprobs),
            prefix=prefix,
            seen=token_ids("the seen ids", request.seen, vocab),
            reuse=request.reuse and prefix is None and not request.steer,
        )

    def check_ids(self, ids: Sequence[int]) -> Sequence[int]:
        """Check a sequence of ids by itself, before an array is allocated by their number."""
        return self.check(Request(ids, 0)).prompt

    def room(self, ids: int, rows: int = 0) -> int:
        """How many tokens may follow a prompt of this many ids and prefix rows."""
        if not ids:
            raise InvalidRequest("the prompt has no tokens")
        context = min(self.dims.context, rows + (self.dims.max_ids or self.dims.context))
        if rows + ids > context:
            raise ContextTooLong(
                f"the prompt has {rows + ids} tokens, and the model's context is {context}; shorten it"
            )
        if rows + ids > self.longest:
            raise ContextTooLong(
                f"the prompt has {rows + ids} tokens, and the KV cache holds {self.longest}; raise kv_memory"
            )
        return min(context, self.longest) - rows - ids

    def _checked_prefix(self, prefix: np.ndarray | None) -> np.ndarray | None:
        if prefix is None:
            return None
        width = self.dims.width
        if not isinstance(prefix, np.ndarray) or prefix.dtype != np.float32 or prefix.shape[1:] != (width,):
            raise InvalidRequest(f"a prefix must be a float32 array of shape [rows, {width}]")
        if not np.isfinite(prefix).all():
            raise InvalidRequest("the prefix holds NaN or infinity")
        return prefix.copy()


def _checked_top(name: str, count: int | None) -> int | None:
    return None if count is None else check_int(name, count, 0, MAX_TOP_LOGPROBS)


def _checked_stops(stop: object, tokenizer: Tokenizer | None) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or len(stops) > MAX_STOPS:
        raise InvalidRequest(f"stop must be a string or a list of at most {MAX_STOPS} strings, not {short_repr(stop)}")
    for text in stops:
        check_text(text, "a stop string")
        if not 1 <= len(text) <= MAX_STOP_LENGTH:
            raise InvalidRequest(f"a stop string must have 1 to {MAX_STOP_LENGTH} characters, not {len(text)}")
    if stops and tokenizer is None:
        raise InvalidRequest("stop strings need a tokenizer, and this model has none")
    return tuple(stops)


FinishReason = Literal["length", "stop", "tool_calls", "timeout"]


class TokenLogprob(NamedTuple):
    """Natural logarithms of the model's own probabilities: before any penalty, temperature or constraint."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest (id, logprob) at this place, best first


@dataclass(slots=True)
class Chunk:
    """One new token. Its text is empty while a character is incomplete, or may be the start of a stop string."""

    text: str
    tokens: list[int]  # one id; none if the request leaves no room for any, or at a timeout
    finish_reason: FinishReason | None = None  # set in the last chunk
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob | None] | None = None  # in the first chunk
    hidden: np.ndarray | None = field(default=None, repr=False, compare=False)  # what the token was sampled from
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # in the last chunk
    call_deltas: tuple[CallDelta, ...] = ()  # the calls as they are written
    text_logprobs: list[TokenLogprob] | None = field(default=None, repr=False)  # of the tokens that `text` shows first


@dataclass(frozen=True, slots=True)
class Generation:
    text: str
    tokens: list[int]  # with the end token, or the token that completed a stop string
    finish_reason: FinishReason | None  # None only for a stream that hasn't ended
    prompt_tokens: int
    cached_tokens: int = field(compare=False)  # of the prompt's, those that the cache already held
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob | None] | None = None  # nothing predicts the first token, so it has None
    drafted_tokens: int = field(default=0, compare=False)  # guesses that speculation checked
    accepted_tokens: int = field(default=0, compare=False)  # of those, the ones that each saved a step
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    truncated_tokens: int = 0  # that `truncate` cut from the prompt
    call_deltas: tuple[CallDelta, ...] = field(default=(), repr=False)  # one for each call, even an incomplete one
    text_logprobs: list[TokenLogprob] | None = field(default=None, repr=False)  # without reasoning, calls and markers
    json_schema: Any = field(default=None, repr=False, compare=False)  # that the text was held to

    @property
    def parsed(self) -> Any:
        """The pydantic instance, or else the JSON value, that a `json_schema` asked for. None if it is not whole."""
        if self.json_schema is None or self.finish_reason != "stop":
            return None
        try:
            json.loads(self.text)
        except ValueError:  # a stop cut it off
            return None
        return getattr(self.json_schema, "model_validate_json", json.loads)(self.text)


def as_plain_data(out: Generation) -> dict[str, Any]:
    """What the commands write as JSON."""
    result = {name: getattr(out, name) for name in ("text", "tokens", "finish_reason", "prompt_tokens")}
    for name in ("logprobs", "prompt_logprobs"):
        entries: list[TokenLogprob | None] | None = getattr(out, name)
        if entries is not None:
            result[name] = [entry and entry._asdict() for entry in entries]
    if out.truncated_tokens:
        result["truncated_tokens"] = out.truncated_tokens
    if out.reasoning:
        result["reasoning"] = out.reasoning
    if out.tool_calls:
        result["tool_calls"] = [asdict(call) for call in out.tool_calls]
    return result
