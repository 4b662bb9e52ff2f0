"""From what a caller passes (text, ids or messages, and keywords) to a request."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from npgpt.engine.request import ONLY_ENCODES, CheckedRequest, Limits, Options, Request, sampling_of
from npgpt.errors import ContextTooLong, InvalidRequest
from npgpt.system.caching import cached_property
from npgpt.system.checks import (
    check_bool,
    check_choice,
    check_float,
    check_int,
    float_array,
    id_sequence,
    short_repr,
    token_ids,
)
from npgpt.text.chat import ChatPrompt, Conversation, load_chat_template
from npgpt.text.chat_encoder import ChatEncoder
from npgpt.text.healing import Healer, Healing
from npgpt.text.infill import Infill, find_infill
from npgpt.text.reasoning_limit import limit_reasoning
from npgpt.text.reply_parser import ReplyFormat
from npgpt.text.special_tokens import SpecialTokens
from npgpt.text.tokenizer import Tokenizer, check_text
from npgpt.text.tools import NO_TOOLS, Tools, check_tools
from npgpt.text.truncation import shortened

if TYPE_CHECKING:
    from npgpt.text.constraints import Constraints

Prompt = str | Sequence[int] | np.ndarray
Messages = Sequence[Mapping[str, Any]]

DEFAULT_MAX_TOKENS = 256

_CHAT_ONLY = ("tools", "tool_choice", "template_options", "max_reasoning_tokens")
_LARGEST_STEER = 1e7  # above any model's own activations, and its fourth power stays far inside float32
_ALWAYS_COUNTED = 200_000  # characters: the tokens of a longer text are counted only if it might fit


class ReadOptions(TypedDict, total=False):
    """Of the keywords of `generate`, those that bear on reading a text."""

    adapter: str | None
    steer: Mapping[int, ArrayLike] | None
    cache_salt: str | None


class BeamOptions(ReadOptions, total=False):
    ignore_eos: bool
    stop_token_ids: Sequence[int] | None


def check_keywords(options: Mapping[str, Any], kind: type) -> None:
    if unknown := options.keys() - kind.__annotations__.keys():
        raise InvalidRequest(f"unknown keyword {short_repr(min(unknown))}; there are {', '.join(kind.__annotations__)}")


class Prompter:
    """Makes checked requests, with one model's tokenizer, special tokens and chat template."""

    def __init__(
        self,
        files: Mapping[str, bytes],
        tokenizer: Tokenizer | None,
        limits: Limits,
        defaults: Options | None = None,
        adapters: Iterable[str] = (),
    ) -> None:
        self.tokenizer, self._limits = tokenizer, limits
        self._adapters = [None, *adapters]  # their names, by their numbers
        self._context, self._vocab = limits.dims.context, limits.dims.vocab
        self.defaults = defaults or Options()  # the model's own, for the keywords that a caller leaves out
        self.chat_template = load_chat_template(files)
        self._special = SpecialTokens(files, tokenizer, self.chat_template, self._vocab)
        self.infill = find_infill(tokenizer, self._vocab) if tokenizer else None

    @cached_property
    def _constraints(self) -> "Constraints":
        from npgpt.text.constraints import Constraints

        return Constraints(self.tokenizer, self._vocab, self._special.chat_end, self._special.markers.values())

    @cached_property
    def _healer(self) -> Healer:
        if self.tokenizer is None:
            raise InvalidRequest("heal needs a tokenizer, and this model has none")
        return Healer(self.tokenizer, self._vocab)

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self.chat_template, self.text_tokenizer, self._special.turn_markers)

    @property
    def text_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequest(
                "this model has no tokenizer files, so it takes token ids and not text; or use --tokenizer"
            )
        return self.tokenizer

    def encode(self, text: Prompt, *, any_length: bool = False) -> Sequence[int]:
        """The ids of a text that begins a sequence."""
        if not isinstance(text, str):
            if isinstance(text, list | tuple) and text and isinstance(text[0], str):
                raise InvalidRequest("a prompt is one text, not a list of them: use generate_batch, or a call for each")
            return id_sequence("the prompt", text)
        if not any_length:
            self._refuse_huge(text)
        ids, ends = self.text_tokenizer.encode_document(text), self.text_tokenizer.appended
        return ids[: len(ids) - len(ends)] if self._limits.dims.causal else ids  # a prompt is continued, not ended

    def _refuse_huge(self, text: str) -> None:
        if (least := self._least_tokens(text)) > self._context:
            raise ContextTooLong(
                f"the prompt has {len(text)} characters, which make {least} tokens or more, "
                f"and the model's context is {self._context}; shorten it"
            )

    def _least_tokens(self, text: str) -> int:
        """A lower bound, which spares encoding a text that can't fit."""
        return len(text) // self.text_tokenizer.longest_token if len(text) > _ALWAYS_COUNTED else 0

    def ids(self, prompt: Prompt) -> Sequence[int]:
        """The ids that a sequence starts with: never none."""
        ids = self.encode(prompt) if not isinstance(prompt, str) or prompt or self.tokenizer else []
        if len(ids):
            return ids
        if self._special.start is None:
            raise InvalidRequest("the prompt is empty, and this model has no start token to stand in for it")
        return [self._special.start]

    def scored_ids(self, text: Prompt, context: Prompt | None) -> tuple[Sequence[int], int]:
        """The whole sequence to score, and how many of its first tokens are given and not scored."""
        if context is None:
            return self.ids(text), 1
        given = self.ids(context)
        if not isinstance(text, str):
            scored = self.encode(text)
        else:
            self._refuse_huge(text)
            tokenizer = self.text_tokenizer
            begins = len(given) == 1 and given[0] in (self._special.start, *tokenizer.prepended)  # no text is before it
            scored = tokenizer.encode(text, add_special_tokens=False) if begins else tokenizer.encode_continuation(text)
        self._limits.room(len(given) + len(scored))  # before they are copied
        return [*given, *scored], len(given)

    def option_ids(self, option: Prompt, context: Sequence[int]) -> tuple[int, ...]:
        """The ids of one of the texts that may follow a context."""
        ids, given = self.scored_ids(option, context)
        if given == len(ids):
            raise InvalidRequest("an option is empty, so it has no score to compare")
        return tuple(token_ids("an option", ids[given:], self._vocab))

    def reading(self, options: Mapping[str, Any]) -> Request:
        """A request with no prompt, which has what `ReadOptions` decide."""
        check_keywords(options, ReadOptions)
        adapter, steer, salt = options.get("adapter"), options.get("steer"), options.get("cache_salt")
        check_choice("adapter, a name in load's adapters,", adapter, self._adapters)
        if not isinstance(steer, Mapping | None):
            raise InvalidRequest(f"steer must map blocks' numbers to vectors, not {short_repr(steer)}")
        vectors, dims = {}, self._limits.dims
        for key, vector in (steer or {}).items():
            block = check_int("a block in steer", key, 0, dims.layers - 1)
            vectors[block] = vector = float_array(f"steer[{block}]", vector, dims.width)
            if vector.ndim != 1:
                raise InvalidRequest(f"steer[{block}] must be one vector, and has the shape {vector.shape}")
            check_float(f"the largest magnitude in steer[{block}]", float(np.abs(vector).max()), 0, _LARGEST_STEER)
        number = self._adapters.index(adapter)
        return Request((), 0, adapter=number, steer=vectors or None, cache_salt="" if salt is None else salt)

    def request(self, prompt: Prompt, options: Mapping[str, Any], extra: Sequence[int] = ()) -> CheckedRequest:
        """`extra` has ids that go before the prompt and its infill markers. They are the first to be cut."""
        return next(self.requests([prompt], options, extra=extra))

    def requests(
        self,
        prompts: Iterable[Prompt],
        options: Mapping[str, Any],
        longest: int | None = None,
        extra: Sequence[int] = (),
    ) -> Iterator[CheckedRequest]:
        """A request for each prompt. They share what the options give, such as a compiled schema."""
        if chat_only := [name for name in _CHAT_ONLY if options.get(name) is not None]:
            raise InvalidRequest(f"{chat_only[0]} goes with messages, and not with a prompt to continue")
        given = self._given(options, {"max_tokens": DEFAULT_MAX_TOKENS})
        budget = self._budget(given, longest)
        infill, suffix, unread = self._suffix(given.get("suffix"), budget)
        shared = self._without_prompt(given, (*self._special.end, *(infill.end if infill else ())), bool(infill))
        for prompt in prompts:
            start, ids, length = self._split_start(prompt, budget, plain=bool(infill))
            before, after = extra, suffix
            length += len(extra) + len(suffix) + unread
            if budget is not None:
                markers = len(infill.prompt([], [])) if infill else 0
                ids, after = _truncated(ids, suffix, max(1, budget - len(start) - markers))
                before = extra[max(0, len(start) + markers + len(extra) + len(ids) + len(after) - budget) :]
            cut = length - len(before) - len(ids) - len(after)
            self._limits.room(max(1, len(start) + len(before) + len(ids) + len(after)))  # before they are copied
            healed = b""
            if given.get("heal") and given.get("max_tokens") != 0:
                ids, healed = self._heal(token_ids("the prompt", ids, self._vocab), given, alone=not (start or infill))
            whole = self.ids([*start, *before, *(infill.prompt(ids, after) if infill else ids)])
            request = replace(
                shared, prompt=whole, continues=shared.continues or bool(len(prompt)), truncated_tokens=cut
            )
            if healed:
                request = replace(request, healed_bytes=len(healed), constraint=partial(Healing, self._healer, healed))
            yield self._limits.check(request)

    def chat_request(
        self, messages: Messages, options: Mapping[str, Any], parallel: bool = True, longest: int | None = None
    ) -> CheckedRequest:
        """Without `parallel`, a reply has one tool call at most."""
        return next(self.chat_requests([messages], options, parallel, longest))

    def chat_requests(
        self, chats: Iterable[Messages], options: Mapping[str, Any], parallel: bool = True, longest: int | None = None
    ) -> Iterator[CheckedRequest]:
        """A request for each conversation. They share what the options give, as those of `requests` do."""
        if not self._limits.dims.causal:
            raise InvalidRequest(ONLY_ENCODES)
        given = self._given(options, {})
        if given.get("heal") or "suffix" in given:
            raise InvalidRequest("heal and suffix go with a prompt to continue, and not with messages")
        tools = check_tools(given.get("tools"), given.get("tool_choice"), parallel)
        shared = cache(partial(self._without_prompt, given, self._special.chat_end, tools=tools))
        for messages in chats:
            conversation = self.chat_template.conversation(messages, tools, given.get("template_options"))
            prompt, ids, cut = self.encode_chat(conversation, self._budget(given, longest))
            if longest and len(ids) > longest:
                raise ContextTooLong(f"the system messages, the tools and the last turn don't fit in {longest} tokens")
            request = shared(prompt.continues, prompt.reply_format)
            yield self._limits.check(replace(request, prompt=ids, truncated_tokens=cut))

    def encode_chat(
        self, conversation: Conversation, budget: int | None = None, *, any_length: bool = False
    ) -> tuple[ChatPrompt, list[int], int]:
        """A conversation's prompt and its ids, and how many tokens were cut to keep it within a `budget`."""
        prompt = self.chat_template.apply(conversation)
        if budget is None:
            if not any_length:
                self._refuse_huge(prompt.text)
            return prompt, self._chat_encoder.encode(conversation, prompt), 0

        def fitting(part: Conversation, rendered: ChatPrompt) -> list[int]:
            ids = self._chat_encoder.encode(part, rendered) if self._least_tokens(rendered.text) <= budget else []
            return ids if len(ids) <= budget else []

        if ids := fitting(conversation, prompt):
            return prompt, ids, 0
        kept = shortened(conversation, lambda part: bool(fitting(part, self.chat_template.apply(part))))
        shorter, ids, _ = self.encode_chat(kept)
        return shorter, ids, 0 if kept == conversation else max(1, self.text_tokenizer.count(prompt.text) - len(ids))

    def _given(self, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords that have values, with the model's defaults. Only for `max_tokens` is None not the default."""
        check_keywords(options, Options)
        chosen = {name: value for name, value in options.items() if value is not None or name == "max_tokens"}
        given = {name: value for name, value in {**defaults, **self.defaults, **chosen}.items() if value is not None}
        for name in ("ignore_eos", "heal", "truncate"):
            check_bool(name, given.get(name, False))
        if "min_tokens" in chosen and "max_tokens" in given:
            check_int("min_tokens", chosen["min_tokens"], 0, check_int("max_tokens", given["max_tokens"], 0))
        return given

    def _budget(self, given: Mapping[str, Any], longest: int | None) -> int | None:
        """The most tokens that a prompt keeps, if it is to be truncated."""
        if not given.get("truncate"):
            return None
        wanted = check_int("max_tokens", given.get("max_tokens", DEFAULT_MAX_TOKENS), 0)
        slots = self._limits.longest
        return min(slots - wanted if wanted < slots else slots // 2, longest or slots)

    def _split_start(self, prompt: Prompt, budget: int | None, plain: bool) -> tuple[list[int], Sequence[int], int]:
        """The tokenizer's start token, if a prompt has it; the ids after it; and their number before any cut.

        What is far beyond `budget` is only counted. A `plain` text, such as the code before a gap, has no markers.
        """
        tokenizer, unread = self.tokenizer, 0
        if tokenizer is None:
            ids = [] if isinstance(prompt, str) and not prompt else self.encode(prompt)
            return [], ids, len(ids)
        if isinstance(prompt, str) and budget and len(prompt) > 2 * (most := tokenizer.characters_for(budget)):
            prompt, unread = prompt[-most:], tokenizer.count(prompt[:-most])
        start = tokenizer.prepended
        if plain and isinstance(prompt, str):
            if budget is None:
                self._refuse_huge(prompt)
            ids = tokenizer.encode_plain(prompt, continues=False)
        else:
            ids = self.encode(prompt, any_length=budget is not None)
            start = start if token_ids("the prompt", ids[: len(start)], self._vocab) == start else []
            ids = ids[len(start) :] if start else ids
        return start, ids, len(ids) + unread

    def _suffix(self, suffix: Any, budget: int | None) -> tuple[Infill | None, Sequence[int], int]:
        """The layout for a suffix, its ids, and how many lie far beyond `budget`. An empty one needs no markers."""
        if suffix is not None:
            check_text(suffix, "suffix")
            if self.infill and self.tokenizer:
                most = self.tokenizer.characters_for(budget or self._context)
                unread = self.tokenizer.count(suffix[most:]) if budget else 0
                return self.infill, self.tokenizer.encode_plain(suffix[:most]), unread
        if suffix:
            raise InvalidRequest(
                "suffix needs a model with fill-in-the-middle tokens, such as StarCoder or Qwen2.5-Coder"
            )
        return None, [], 0

    def _heal(self, ids: list[int], given: Mapping[str, Any], alone: bool) -> tuple[Sequence[int], bytes]:
        """Split off the end of a prompt. If no other token comes before it, something of it may have to stay."""
        if given.keys() & {"json_schema", "regex"}:
            raise InvalidRequest("heal can't be combined with json_schema or regex")
        fixed = int(alone and self._special.start is None)
        kept, healed = self._healer.split(ids[fixed:])
        return [*ids[:fixed], *kept], healed

    def _without_prompt(
        self,
        given: Mapping[str, Any],
        end: Sequence[int],
        continues: bool,
        reply_format: ReplyFormat | None = None,
        tools: Tools = NO_TOOLS,
    ) -> Request:
        """All of a request that its keywords decide."""
        timeout = check_float("timeout", given.get("timeout", 0), 0, 1e9)
        ignore_eos = given.get("ignore_eos", False)
        stop_ids = token_ids("stop_token_ids", _id_list(given.get("stop_token_ids", ())), self._vocab)
        constraint = None
        patterns = {name: given[name] for name in ("json_schema", "regex") if name in given}
        if patterns or tools.definitions:
            constraint = self._constraints.compile(reply_format, tools, **patterns).matcher
            end, ignore_eos = self._special.chat_end, False  # the only way out of a pattern that could go on
            continues |= bool(patterns)  # a space that the pattern starts with is part of the text
        limited = None
        if "max_reasoning_tokens" in given:
            limited = limit_reasoning(constraint, reply_format, self.text_tokenizer, given["max_reasoning_tokens"])
        return replace(
            self.reading({name: given.get(name) for name in ReadOptions.__annotations__}),
            max_tokens=given.get("max_tokens", self._context),
            sampling=sampling_of(given),
            stop_ids=frozenset(stop_ids).union(() if ignore_eos else end),
            stop=given.get("stop", ()),
            tokenizer=self.tokenizer,
            continues=continues,
            constraint=limited or constraint,
            json_schema=given.get("json_schema"),
            reply_format=reply_format,
            call=object(),
            deadline=time.monotonic() + timeout if "timeout" in given else None,
            logprobs=given.get("logprobs"),
            prompt_logprobs=given.get("prompt_logprobs"),
        )


def _truncated(prefix: Sequence[int], suffix: Sequence[int], budget: int) -> tuple[Sequence[int], Sequence[int]]:
    """Keep the tokens nearest to the gap. The suffix gets a quarter of the budget, and what the prefix leaves."""
    suffix = suffix[: max(budget // 4, budget - len(prefix))]
    return prefix[max(0, len(prefix) + len(suffix) - budget) :], suffix


def _id_list(ids: Any) -> Any:
    if not isinstance(ids, list | tuple | set | frozenset | np.ndarray) or getattr(ids, "ndim", 1) != 1:
        raise InvalidRequest(f"stop_token_ids must be a list of token ids, not {short_repr(ids)}")
    return ids
