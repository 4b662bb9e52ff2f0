"""From what a caller passes (text, ids or messages, and keywords) to a request."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from npgpt.engine.request import CheckedRequest, Limits, Options, Request, sampling_of
from npgpt.errors import ContextTooLong, InvalidRequest
from npgpt.system.checks import id_sequence, short_repr
from npgpt.text.chat import load_chat_template
from npgpt.text.constraints import Constraints
from npgpt.text.replies import ReplyFormat
from npgpt.text.special_tokens import SpecialTokens
from npgpt.text.tokenizer import Tokenizer
from npgpt.text.tools import Tools, check_tools

Prompt = str | Sequence[int] | np.ndarray
Messages = Sequence[Mapping[str, Any]]

DEFAULT_MAX_TOKENS = 256

_CHAT_ONLY = ("tools", "tool_choice", "template_options")
_NO_TOOLS = Tools()
_ALWAYS_COUNTED = 200_000  # characters: the tokens of a longer text are counted only if it might fit


class Prompter:
    """Makes checked requests, with one model's tokenizer, special tokens and chat template."""

    def __init__(self, files: Mapping[str, bytes], tokenizer: Tokenizer | None, limits: Limits) -> None:
        dims = limits.dims
        self.tokenizer, self._limits, self._context = tokenizer, limits, dims.context
        self.chat_template = load_chat_template(files)
        self._special = SpecialTokens(files, tokenizer, self.chat_template, dims.vocab)

    @functools.cached_property
    def _constraints(self) -> Constraints:
        return Constraints(self.tokenizer, self._limits.dims.vocab, self._special.chat_end)

    def encode(self, text: Prompt, *, add_special_tokens: bool = True) -> Sequence[int]:
        if not isinstance(text, str):
            if isinstance(text, list | tuple) and text and isinstance(text[0], str):
                raise InvalidRequest("a prompt is one text, not a list of them: use generate_batch, or a call for each")
            return id_sequence("the prompt", text)
        if self.tokenizer is None:
            raise InvalidRequest("this model has no tokenizer files, so it takes token ids and not text")
        if len(text) > _ALWAYS_COUNTED and (least := len(text) // self.tokenizer.longest_token) > self._context:
            raise ContextTooLong(
                f"the prompt has {len(text)} characters, which make {least} tokens or more, "
                f"and the model's context is {self._context}; shorten it"
            )
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if add_special_tokens and (ends := self.tokenizer.appended):  # a prompt is to be continued, and not ended
            del ids[-len(ends) :]
        return ids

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
        given, scored = self.ids(context), self.encode(text, add_special_tokens=False)
        self._limits.room(len(given) + len(scored))  # before they are copied
        return [*given, *scored], len(given)

    def request(self, prompt: Prompt, options: Mapping[str, Any]) -> CheckedRequest:
        if chat_only := [name for name in _CHAT_ONLY if options.get(name) is not None]:
            raise InvalidRequest(f"{chat_only[0]} goes with messages, and not with a prompt to continue")
        ids = self.ids(prompt)
        return self._request(ids, {"max_tokens": DEFAULT_MAX_TOKENS, **options}, self._special.end, len(prompt) > 0)

    def chat_request(self, messages: Messages, options: Mapping[str, Any], parallel: bool = True) -> CheckedRequest:
        """Without `parallel`, a reply has one tool call at most."""
        tools = check_tools(options.get("tools"), options.get("tool_choice"), parallel)
        prompt = self.chat_template.prompt(messages, tools, options.get("template_options"))
        ids = self.encode(prompt.text, add_special_tokens=False)
        return self._request(ids, options, self._special.chat_end, prompt.continues, prompt.reply_format, tools)

    def _request(
        self,
        ids: Sequence[int],
        options: Mapping[str, Any],
        end: Sequence[int],
        continues: bool,
        reply_format: ReplyFormat | None = None,
        tools: Tools = _NO_TOOLS,
    ) -> CheckedRequest:
        if unknown := options.keys() - Options.__optional_keys__:
            raise InvalidRequest(
                f"unknown keyword {short_repr(min(unknown))}; there are {', '.join(Options.__annotations__)}"
            )
        given = {name: value for name, value in options.items() if value is not None}
        ignore_eos = given.get("ignore_eos", False)
        if not isinstance(ignore_eos, bool | np.bool_):
            raise InvalidRequest(f"ignore_eos must be True or False, not {short_repr(ignore_eos)}")
        constraint = None
        patterns = {name: given[name] for name in ("json_schema", "regex") if name in given}
        if patterns or tools.definitions:
            if reply_format:
                constraint = self._constraints.start_reply(reply_format, tools, **patterns).copy
            else:
                constraint = self._constraints.start(**patterns).copy
            end, ignore_eos = self._special.chat_end, False  # the only way out of a pattern that could go on
            continues |= bool(patterns)  # a space that the pattern starts with is part of the text
        request = Request(
            prompt=ids,
            max_tokens=given.get("max_tokens", self._context),
            sampling=sampling_of(given),
            stop_ids=frozenset(() if ignore_eos else end),
            stop=given.get("stop", ()),
            tokenizer=self.tokenizer,
            continues=continues,
            constraint=constraint,
            reply_format=reply_format,
            logprobs=given.get("logprobs"),
            prompt_logprobs=given.get("prompt_logprobs"),
        )
        return self._limits.check(request)
