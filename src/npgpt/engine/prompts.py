"""From what a caller passes (text, ids or messages, and keywords) to a request."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from npgpt.backends.ops import ModelDims
from npgpt.engine.request import Options, Request, sampling_of
from npgpt.errors import NpgptError
from npgpt.system.checks import id_sequence, short_repr
from npgpt.text.chat import load_chat_template
from npgpt.text.constraints import Constraints
from npgpt.text.tokenizer import Tokenizer
from npgpt.text.tokenizer_files import special_ids

Prompt = str | Sequence[int] | np.ndarray
Messages = Sequence[Mapping[str, Any]]

DEFAULT_MAX_TOKENS = 256

_ALWAYS_COUNTED = 200_000  # characters: the tokens of a longer text are counted only if it might fit


class Prompter:
    """One model's tokenizer, special tokens and chat template."""

    def __init__(self, files: Mapping[str, bytes], tokenizer: Tokenizer | None, dims: ModelDims) -> None:
        self._tokenizer, self._context = tokenizer, dims.context
        self.chat_template = load_chat_template(files)
        special = special_ids(files)
        named = tokenizer.token_id(tokenizer.named_tokens.get("eos_token", "")) if tokenizer else None
        named_end = () if named is None else (named,)
        self._end = special.end or named_end
        self._chat_end = (*self._end, *named_end)  # a chat model's config may still name its base model's end token
        starts = (special.start, *self._end)
        self._start = next((token for token in starts if token is not None and token < dims.vocab), None)
        self._constraints = Constraints(tokenizer, dims.vocab, list(dict.fromkeys(self._chat_end)))

    def encode(self, text: Prompt, *, add_special_tokens: bool = True) -> Sequence[int]:
        if not isinstance(text, str):
            return id_sequence("the prompt", text)
        if self._tokenizer is None:
            raise NpgptError("this model has no tokenizer files, so it takes token ids and not text")
        if len(text) > _ALWAYS_COUNTED and (least := len(text) // self._tokenizer.longest_token) > self._context:
            raise NpgptError(
                f"the prompt has {len(text)} characters, which make {least} tokens or more, "
                f"and the model's context is {self._context}; shorten it"
            )
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def ids(self, prompt: Prompt) -> Sequence[int]:
        """The ids that a sequence starts with: never none."""
        ids = self.encode(prompt) if not isinstance(prompt, str) or prompt or self._tokenizer else []
        if len(ids):
            return ids
        if self._start is None:
            raise NpgptError("the prompt is empty, and this model has no start token to stand in for it")
        return [self._start]

    def request(self, prompt: Prompt, options: Options) -> Request:
        ids = self.ids(prompt)
        return self._request(ids, {"max_tokens": DEFAULT_MAX_TOKENS, **options}, self._end, len(prompt) > 0)

    def chat_request(self, messages: Messages, options: Options) -> Request:
        ids = self.encode(self.chat_template.render(messages), add_special_tokens=False)
        return self._request(ids, options, self._chat_end, continues=False)

    def _request(self, ids: Sequence[int], options: Mapping[str, Any], end: Sequence[int], continues: bool) -> Request:
        if unknown := options.keys() - Options.__optional_keys__:
            raise NpgptError(
                f"unknown keyword {short_repr(min(unknown))}; there are {', '.join(Options.__annotations__)}"
            )
        given = {name: value for name, value in options.items() if value is not None}
        ignore_eos = given.get("ignore_eos", False)
        if not isinstance(ignore_eos, bool | np.bool_):
            raise NpgptError(f"ignore_eos must be True or False, not {short_repr(ignore_eos)}")
        constraint = None
        if "json_schema" in given or "regex" in given:
            constraint = self._constraints.start(given.get("json_schema"), given.get("regex")).copy
            end, ignore_eos = self._chat_end, False  # the end token is the only way out of a pattern that could go on
        return Request(
            prompt=ids,
            max_tokens=given.get("max_tokens", self._context),
            sampling=sampling_of(given),
            stop_ids=frozenset(() if ignore_eos else end),
            stop=given.get("stop", ()),
            tokenizer=self._tokenizer,
            continues=continues,
            constraint=constraint,
            logprobs=given.get("logprobs"),
            prompt_logprobs=given.get("prompt_logprobs"),
        )
