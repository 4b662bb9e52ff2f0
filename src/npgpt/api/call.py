"""What a request asks for, in no dialect, and the engine's requests for it."""

import hashlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from npgpt.api.encoding import Json
from npgpt.api.errors import ApiError
from npgpt.engine.request import Limits, Request
from npgpt.errors import ContextTooLong
from npgpt.tasks.pooling import Pooled, Pooler
from npgpt.tasks.prompts import DEFAULT_MAX_TOKENS, Messages, Prompt, Prompter
from npgpt.text.infill import encode_other_files
from npgpt.text.tools import check_tools

MAX_LOGPROBS = 2_000_000  # in one reply, alternatives included
MAX_TEMPLATE_DATA = 1_000_000  # characters of tools, of all calls, or of template options: templates indent them


@dataclass
class Timing:
    """Moments in a request's life, by `time.perf_counter`. One that is still to come is 0."""

    arrived: float = field(default_factory=time.perf_counter)
    started: float = 0  # its model was ready
    first_token: float = 0


@dataclass(frozen=True)
class Call:
    """Prompts to continue or to embed, or a conversation to answer."""

    options: Mapping[str, Any]  # the keywords of `generate`, `chat` or `embed`
    prompts: Sequence[Prompt] = ()
    messages: Messages | None = None
    n: int = 1  # choices for each prompt
    stream: bool = False
    client: str = ""  # its API key, if the server has keys
    longest: int | None = None  # the most tokens that `truncate` keeps
    exact_longest: bool = True  # if not, a conversation that can't be cut to `longest` may fill the context
    context: Sequence[int] = ()  # ids of earlier turns, which go before the prompt's, as far as they fit
    timing: Timing = field(default_factory=Timing, compare=False)
    parallel_tool_calls: bool = True
    query: str | None = None  # against which a reranker scores the prompts

    # For code editors.
    other_files: Sequence[tuple[str, str]] = ()  # names and texts, which go before the prompt
    optional_suffix: bool = False  # a model that can't fill in the middle goes without it
    min_indent: int = 0
    soft_timeout: float | None = None

    @property
    def choices(self) -> int:
        return (len(self.prompts) or 1) * self.n

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Call":
        return replace(self, options={**defaults, **self.options})

    def requests(self, prompter: Prompter, limits: Limits) -> Iterator[Request]:
        """Yield a request for each choice. Choice i of a prompt is what the prompt gives alone with `seed + i`.

        To keep within MAX_LOGPROBS, it lowers `max_tokens` if the call gave none, or else ends with an error.
        """
        total = 0
        for request in self._prompt_requests(prompter, limits):
            if self.context:
                request = self._after_context(request, prompter, limits)
            request = replace(request, min_indent=self.min_indent, soft_timeout=self.soft_timeout)
            if request.logprobs is not None:
                each = request.logprobs + 1
                if self.options.get("max_tokens") is None:
                    allowed = max(1, MAX_LOGPROBS // (self.choices * each))
                    request = replace(request, max_tokens=min(request.max_tokens, allowed))
                echoed = 0 if request.prompt_logprobs is None else len(request.prompt)
                total += self.n * each * (request.max_tokens + echoed)
            seed, with_seed = request.sampling.seed, request.sampling.with_seed
            for index in range(self.n):
                yield request if seed is None else replace(request, sampling=with_seed((seed + index) % 2**64))
        if total > MAX_LOGPROBS:
            message = f"this asks for up to {total:,} logprobs, and the limit is {MAX_LOGPROBS:,}"
            raise ApiError(f"{message}; split it, or ask for fewer", param="logprobs")

    def embeddings(self, pooler: Pooler) -> Iterator[Pooled]:
        """Yield the work for each prompt's embedding or, given a query, its score."""
        options, salt = self.options, self._salt()
        if options.get("adapter"):
            raise ApiError("an adapter is only for generating; ask for its base model", param="adapter")
        if self.query is not None:
            yield from pooler.reranking(self.query, map(str, self.prompts), salt)
            return
        named = {name: options.get(name) for name in ("dimensions", "prompt_name")}
        yield from pooler.embeddings(
            self.prompts, options.get("pooling"), options.get("truncate", False), salt, **named
        )

    def chat_ids(self, prompter: Prompter) -> list[int]:
        """Encode the conversation, whether or not it fits the context."""
        self._check_template_data()
        tools = check_tools(self.options.get("tools"), self.options.get("tool_choice"))
        conversation = prompter.chat_template.conversation(self.messages, tools, self.options.get("template_options"))
        return prompter.encode_chat(conversation, any_length=True)[1]

    def _check_template_data(self) -> None:
        calls = [each["tool_calls"] for each in self.messages or () if each.get("tool_calls")]
        for param, what, data in (
            ("tools", "JSON", self.options.get("tools")),
            ("chat_template_kwargs", "JSON", self.options.get("template_options")),
            ("messages", "tool calls", calls),
        ):
            try:
                size = len(json.dumps(data, ensure_ascii=False, separators=(",", ":")))
            except RecursionError:
                raise ApiError(f"{param}: too many levels of {what}", param=param) from None
            if size > MAX_TEMPLATE_DATA:
                message = f"{size:,} characters of {what}, and the limit is {MAX_TEMPLATE_DATA:,}"
                raise ApiError(f"{param}: {message}", param=param)

    def _prompt_requests(self, prompter: Prompter, limits: Limits) -> Iterator[Request]:
        options = {**self.options, "cache_salt": self._salt()}
        if self.messages is not None:
            return iter([self._chat_request(prompter, self.messages, options)])
        if self.optional_suffix and not prompter.infill:
            options["suffix"] = None
        tokenizer, dims = prompter.tokenizer, limits.dims
        if self.other_files and tokenizer is None:
            raise ApiError("input_extra needs a tokenizer, and this model has none", param="input_extra")
        extra = encode_other_files(self.other_files, tokenizer, dims.vocab, dims.context) if tokenizer else []
        return prompter.requests(self.prompts, options, self.longest, extra)

    def _chat_request(self, prompter: Prompter, messages: Messages, options: Json) -> Request:
        self._check_template_data()
        try:
            return prompter.chat_request(messages, options, self.parallel_tool_calls, self.longest)
        except ContextTooLong:
            if self.exact_longest:
                raise
            return prompter.chat_request(messages, options, self.parallel_tool_calls)

    def _after_context(self, request: Request, prompter: Prompter, limits: Limits) -> Request:
        start = prompter.tokenizer.prepended if prompter.tokenizer else []
        new = request.prompt[len(start) :] if list(request.prompt[: len(start)]) == start else request.prompt
        room = min(self.longest or limits.longest, limits.longest - min(request.max_tokens, DEFAULT_MAX_TOKENS))
        cut = min(len(self.context), max(0, len(self.context) + len(new) - room))
        changes: Json = {"prompt": [*self.context[cut:], *new], "truncated_tokens": request.truncated_tokens + cut}
        return limits.check(Request(**vars(request) | changes))

    def _salt(self) -> str:
        """Join the client and the salt that it asked for, so that no other pair gives the same salt."""
        return hashlib.sha256(json.dumps([self.client, self.options.get("cache_salt") or ""]).encode()).hexdigest()
