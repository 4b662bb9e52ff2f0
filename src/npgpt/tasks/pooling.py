"""Requests that make one vector of a text's last hidden states: an embedding, or a classifier's logits."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from npgpt.backends.step import Need
from npgpt.backends.vectors import OTHER_POOLINGS, Head, Pool, normalised
from npgpt.engine.request import Limits, PromptReader, Request
from npgpt.errors import BadCheckpoint, ContextTooLong, InvalidRequest
from npgpt.system.caching import cached_property
from npgpt.system.checks import check_bool, check_choice, check_int
from npgpt.tasks.prompts import Prompt, Prompter
from npgpt.text.tokenizer import Encoded, check_text
from npgpt.text.tokenizer_files import POOLING, json_object

Pooling = Literal["mean", "weighted_mean", "last", "cls"]


class Pooled(NamedTuple):
    """A request, and the way to its vector once it has run."""

    request: Request
    vector: Callable[[], np.ndarray]


def _holds_text(item: object) -> bool:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], str)


def _unit_vector(vector: Callable[[], np.ndarray], size: int) -> np.ndarray:
    return normalised(vector()[:size])


class Pooler:
    """Makes one model's requests for embeddings, classes and relevance. They skip the head that predicts tokens."""

    def __init__(
        self,
        files: Mapping[str, bytes],
        prompter: Prompter,
        limits: Limits,
        read_head: Callable[[Literal["embed", "classify"]], Head],
    ) -> None:
        self._files, self._prompter, self._limits = files, prompter, limits
        self._head = cache(read_head)

    def embedding_size(self, pooling: Pooling | None, dimensions: int | None = None) -> int:
        size = self._embedder(pooling).size
        if dimensions is not None:
            return check_int("dimensions", dimensions, 1, size)
        return size if pooling else min(size, self._own_limit("truncate_dim") or size)

    def embeddings(
        self,
        texts: Iterable[Prompt],
        pooling: Pooling | None,
        truncate: bool = False,
        cache_salt: str = "",
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
    ) -> Iterator[Pooled]:
        """A job for each text. A caller that names a pooling goes without the other sentence-transformers settings."""
        head, size = self._embedder(pooling), self.embedding_size(pooling, dimensions)
        prompt = "" if pooling and prompt_name is None else self._prompt(prompt_name)
        unpooled = 0 if pooling else self._unpooled_tokens(prompt)
        check_bool("truncate", truncate)
        for text in texts:
            if _holds_text(text):
                raise InvalidRequest("embed takes one text as each item, not a list of them")
            if prompt_name is not None:
                check_text(text, "a text that follows a named prompt")
            if not isinstance(text, str):
                encoded = self._encode(text, truncate, None if pooling else self._own_longest)
            elif pooling:
                encoded = self._encode(prompt + text, truncate)
            else:
                encoded = self._encode_own(prompt, text, truncate)
            request, vector = self._job(head, encoded, cache_salt, unpooled if isinstance(text, str) else 0)
            yield Pooled(request, partial(_unit_vector, vector, size))

    @property
    def labels(self) -> int:
        return self._head("classify").size

    def classification(self, text: Prompt | tuple[str, str], truncate: bool = False, cache_salt: str = "") -> Pooled:
        """A decoder's score head reads the last token that is not padding, as in transformers."""
        if _holds_text(text) and len(text) != 2:
            raise InvalidRequest(f"classify takes one text or a pair of them as each item, not {len(text)} texts")
        check_bool("truncate", truncate)
        head, encoded = self._head("classify"), self._encode(text, truncate)
        while head.modes == ("last",) and len(encoded.ids) > 1 and encoded.ids[-1] == self._padding:
            encoded.ids.pop()
        return self._job(head, encoded, cache_salt)

    def reranking(self, query: str, documents: Iterable[str], cache_salt: str = "") -> list[Pooled]:
        """A job for each document. A pair that is too long is cut, as sentence-transformers' CrossEncoder cuts it."""
        if self._limits.dims.causal or self.labels != 1:
            raise InvalidRequest("rerank needs a cross-encoder with one label, such as ms-marco-MiniLM-L6-v2")
        check_text(query, "the query")
        query, longest = self._prompt(None) + query, self._own_longest or self._limits.longest
        pairs = self._prompter.text_tokenizer.encode_batch([(query, each) for each in documents], longest)
        return [self._job(self._head("classify"), pair, cache_salt) for pair in pairs]

    def _job(self, head: Head, encoded: Encoded, cache_salt: str, skipped: int = 0) -> Pooled:
        ids, types, cut = encoded
        first = len(ids) - 1 if head.modes == ("last",) else min(skipped, len(ids) - 1)
        pool = Pool(head, first)
        request = Request(
            ids,
            max_tokens=0,
            reader=PromptReader(pool.take, first, Need.HIDDEN),
            reuse=first > 0,
            cache_salt=cache_salt,
            truncated_tokens=cut,
            second=types.index(1) if head.typed and 1 in types else None,
        )
        return Pooled(self._limits.check(request), pool.vector)

    def _embedder(self, pooling: Pooling | None) -> Head:
        check_choice("pooling", pooling, (None, *get_args(Pooling)))
        if not pooling and self._settings.get("processing_kwargs"):
            raise BadCheckpoint(f"the model sets processing_kwargs, which npgpt does not implement: {OTHER_POOLINGS}")
        return Head((pooling,), self._limits.dims.width) if pooling else self._head("embed")

    def _encode(self, text: Any, truncate: bool, own_longest: int | None = None) -> Encoded:
        """Encode a text or a pair, and cut it if the model or the caller says so. It keeps its end token."""
        longest, prompter = own_longest or self._limits.longest, self._prompter
        if isinstance(text, str) or _holds_text(text):
            (encoded,) = prompter.text_tokenizer.encode_batch([text if isinstance(text, str) else tuple(text)], longest)
            start = prompter.text_tokenizer.prepended
            if self._limits.dims.causal and encoded.ids[len(start) : 2 * len(start)] == start:
                del encoded.ids[: len(start)]  # the text spells its start token
        else:
            ids = prompter.encode(text)
            encoded = Encoded(list(ids[:longest]), [], max(0, len(ids) - longest))
        if encoded.cut and not (truncate or own_longest):
            self._limits.room(longest + encoded.cut)
        return encoded if encoded.ids else Encoded(list(prompter.ids([])), [], 0)

    def _encode_own(self, prompt: str, text: str, truncate: bool) -> Encoded:
        """Prepare a text as sentence-transformers does: for some models, as a message in their chat template."""
        check_text(text)
        longest, modalities = self._own_longest, self._settings.get("modality_config")
        if not (isinstance(modalities, dict) and "message" in modalities):
            text = prompt + text
            return self._encode(text.lower() if self._settings.get("do_lower_case") else text, truncate, longest)
        messages = [{"role": "system", "content": prompt}] if prompt else []
        messages.append({"role": "user", "content": text})
        template = self._prompter.chat_template
        _, ids, _ = self._prompter.encode_chat(template.conversation(messages, None, {"add_generation_prompt": False}))
        if longest and len(ids) > longest:
            raise ContextTooLong(f"the text has {len(ids)} tokens, and the model embeds {longest}; shorten it")
        return Encoded(list(ids), [], 0)

    def _unpooled_tokens(self, prompt: str) -> int:
        """How many of a text's first tokens are left out of its pooling."""
        if not prompt or self._settings.get("include_prompt") is not False:
            return 0
        ids = self._encode_own("", prompt, True).ids
        return len(ids) - self._prompter.text_tokenizer.is_special(ids[-1])

    def _prompt(self, name: str | None) -> str:
        """The prompt of this name, or else the model's default one. As in sentence-transformers, two always exist."""
        own, default = self._settings.get("prompts"), self._settings.get("default_prompt_name")
        prompts = {"query": "", "document": ""} | (own if isinstance(own, dict) else {})
        check_choice("prompt_name", name, (None, *prompts))
        if name is None and default is not None and str(default) not in prompts:
            raise BadCheckpoint(f"the model's default_prompt_name is {default!r:.80}, and it has no such prompt")
        return str(prompts.get(str(default) if name is None else name) or "")

    @cached_property
    def _padding(self) -> object:
        config = json_object(self._files, "config.json")
        text_config = config.get("text_config")  # of a model that has vision too
        return (text_config if isinstance(text_config, dict) else config).get("pad_token_id")

    @cached_property
    def _settings(self) -> dict[str, object]:
        names = ("sentence_bert_config.json", "config_sentence_transformers.json", POOLING)
        longest = {"model_max_length": json_object(self._files, "tokenizer_config.json").get("model_max_length")}
        return longest | {key: value for name in names for key, value in json_object(self._files, name).items()}

    @cached_property
    def _own_longest(self) -> int | None:
        """The tokens at which sentence-transformers cuts a text, if so many fit."""
        longest = self._own_limit("max_seq_length") or self._own_limit("model_max_length")
        return longest if longest and longest <= self._limits.longest else None

    def _own_limit(self, key: str) -> int | None:
        if not (limit := self._settings.get(key)):
            return None
        if not isinstance(limit, int | float) or not limit >= 1:
            raise BadCheckpoint(f"the model's {key} is {limit!r:.40}; it must be a number of 1 or more")
        return int(min(limit, 2**62))
