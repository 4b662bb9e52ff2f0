"""Requests that make one vector of a text's last hidden states: an embedding, or a classifier's logits."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from npgpt.backends.step import Need, Output
from npgpt.engine.request import Limits, PromptReader, Request
from npgpt.errors import BadCheckpoint, ContextTooLong, InvalidRequest
from npgpt.system.caching import cached_property
from npgpt.system.checks import check_bool, check_choice
from npgpt.system.files import decode_json
from npgpt.tasks.prompts import Prompt, Prompter
from npgpt.text.tokenizer import check_text
from npgpt.text.tokenizer_files import POOLING, json_object

Pooling = Literal["mean", "weighted_mean", "last"]

POOLINGS: tuple[Pooling, ...] = get_args(Pooling)

_MODES: dict[str, Pooling] = {  # by sentence-transformers' names; a sum's scale is lost when it is normalised
    **dict.fromkeys(("mean", "mean_tokens", "mean_sqrt_len_tokens"), "mean"),
    **dict.fromkeys(("weightedmean", "weightedmean_tokens"), "weighted_mean"),
    "lasttoken": "last",
}
_MODULES = ("Transformer", "Pooling", "Normalize")


class Pooled(NamedTuple):
    """A request, and the way to its vector once it has run."""

    request: Request
    vector: Callable[[], np.ndarray]


class Pooler:
    """Makes one model's requests for embeddings and classes. They skip the head that predicts tokens."""

    def __init__(
        self, files: Mapping[str, bytes], prompter: Prompter, limits: Limits, read_head: Callable[[], np.ndarray | None]
    ) -> None:
        self._files, self._prompter, self._limits, self._read_head = files, prompter, limits, read_head

    def pooling(self, given: Pooling | None) -> Pooling:
        """Check the caller's choice, or else take the model's own."""
        check_choice("pooling", given, (None, *POOLINGS))
        return given or self._own_pooling

    def embedding(self, text: Prompt, pooling: Pooling | None, truncate: bool = False, cache_salt: str = "") -> Pooled:
        """A caller that names a pooling also goes without the model's other sentence-transformers settings."""
        is_own, pooling = pooling is None, self.pooling(pooling)
        longest = self._longest(truncate, self._own_longest if is_own else None)
        ids, cut = self._own_ids(text, longest) if is_own and isinstance(text, str) else self._ids(text, longest)
        weights = np.arange(1.0, len(ids) + 1) if pooling == "weighted_mean" else np.ones(len(ids))
        total = _Sum(weights, first=len(ids) - 1 if pooling == "last" else 0)
        return Pooled(total.request(ids, cut, cache_salt), lambda: _normalised(total.value))

    def classification(self, text: Prompt, truncate: bool = False, cache_salt: str = "") -> Pooled:
        """The score head reads the last token that is not padding, as in transformers."""
        head = self.score_head
        ids, cut = self._ids(text, self._longest(truncate, None))
        while len(ids) > 1 and ids[-1] == self._padding:
            ids.pop()
        total = _Sum(np.ones(len(ids)), first=len(ids) - 1)
        request = total.request(ids, cut, cache_salt)
        return Pooled(request, lambda: (head * np.append(total.value, 1)).sum(1).astype(np.float32))

    @cached_property
    def score_head(self) -> np.ndarray:
        if (head := self._read_head()) is None:
            raise InvalidRequest("this checkpoint has no score head (score.weight), so it is no classifier")
        return head

    def _longest(self, truncate: bool, own: int | None) -> int | None:
        """The tokens at which a text is cut. With None, one that is too long is refused."""
        check_bool("truncate", truncate)
        room = self._limits.longest
        return own if own and own <= room else room if truncate else None

    def _own_ids(self, text: str, longest: int | None) -> tuple[list[int], int]:
        """Prepare a text as sentence-transformers does: for some models, as a message in their chat template."""
        check_text(text)
        prompt, modalities = self._default_prompt, self._settings.get("modality_config")
        if not (isinstance(modalities, dict) and "message" in modalities):
            text = prompt + text
            return self._ids(text.lower() if self._settings.get("do_lower_case") else text, longest)
        messages = [{"role": "system", "content": prompt}] if prompt else []
        messages.append({"role": "user", "content": text})
        template = self._prompter.chat_template
        _, ids, _ = self._prompter.encode_chat(template.conversation(messages, None, {"add_generation_prompt": False}))
        if longest and len(ids) > longest:
            raise ContextTooLong(f"the text has {len(ids)} tokens, and the model embeds {longest}; shorten it")
        return list(self._limits.check_ids(ids)), 0

    def _ids(self, text: Prompt, longest: int | None) -> tuple[list[int], int]:
        """A text's first ids, and how many more it has.

        It keeps the end token that its tokenizer appends: such models are trained to pool at it.
        """
        tokenizer, ends, unread = self._prompter.tokenizer, [], 0
        if isinstance(text, str) and tokenizer:
            ends = tokenizer.appended
            if longest:
                most = tokenizer.characters_for(longest)
                text, unread = text[:most], tokenizer.count(text[most:])
        ids = self._prompter.encode(text, any_length=longest is not None)
        kept = ids[: longest and longest - len(ends)]
        self._limits.room(max(1, len(kept)))  # before they are copied
        return list(self._limits.check_ids(self._prompter.ids([*kept, *ends]))), len(ids) - len(kept) + unread

    @cached_property
    def _padding(self) -> object:
        config = json_object(self._files, "config.json")
        text_config = config.get("text_config")  # of a model that has vision too
        return (text_config if isinstance(text_config, dict) else config).get("pad_token_id")

    @cached_property
    def _settings(self) -> dict[str, object]:
        names = ("sentence_bert_config.json", "config_sentence_transformers.json", POOLING)
        return {key: value for name in names for key, value in json_object(self._files, name).items()}

    @cached_property
    def _own_pooling(self) -> Pooling:
        way_out = "choose mean, weighted_mean or last, with pooling= or --pooling"
        if POOLING not in self._files:
            raise InvalidRequest(f"this model has no pooling config, so it wasn't made for embeddings: {way_out}")
        modules = decode_json(self._files.get("modules.json", b"[]"), "modules.json")
        if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
            raise BadCheckpoint("modules.json must hold a list of objects")
        for module in modules:
            if (kind := str(module.get("type")).rpartition(".")[2]) not in _MODULES:
                raise BadCheckpoint(f"modules.json has a {kind:.80} module, which npgpt does not implement")
        for key in ("truncate_dim", "processing_kwargs"):
            if self._settings.get(key):
                raise BadCheckpoint(f"the model sets {key}, which npgpt does not implement: {way_out}")
        flags = [key for key, value in self._settings.items() if key.startswith("pooling_mode_") and value]
        modes = self._settings.get("pooling_mode") or [flag.removeprefix("pooling_mode_") for flag in flags]
        match [modes] if isinstance(modes, str) else modes:
            case [str(mode)] if mode in _MODES:
                return _MODES[mode]
        raise BadCheckpoint(f"the model pools by {modes!r:.80}, which npgpt does not implement: {way_out}")

    @cached_property
    def _own_longest(self) -> int | None:
        """The tokens at which sentence-transformers cuts a text. Its newer versions keep that with the tokenizer."""
        longest = json_object(self._files, "tokenizer_config.json").get("model_max_length")
        if not (longest := self._settings.get("max_seq_length") or longest):
            return None
        if not isinstance(longest, int | float) or not longest >= 1:
            raise BadCheckpoint(f"max_seq_length or model_max_length is {longest!r:.40}, and no number of tokens")
        return int(min(longest, 2**62))

    @cached_property
    def _default_prompt(self) -> str:
        prompts, name = self._settings.get("prompts"), self._settings.get("default_prompt_name")
        prompt = prompts.get(name) if isinstance(prompts, dict) and isinstance(name, str) else None
        if prompt and self._settings.get("include_prompt") is False and self._own_pooling != "last":
            raise BadCheckpoint("the pooling config sets include_prompt to false, which npgpt does not implement")
        return prompt if isinstance(prompt, str) else ""


class _Sum:
    """A weighted sum of hidden states. It adds a token at a time, so it has the same bits however they are chunked."""

    def __init__(self, weights: np.ndarray, first: int) -> None:
        self._weights, self._first = weights, first
        self._state: tuple[int, np.ndarray] = first, np.zeros(1)  # the next token, and the sum so far

    def request(self, ids: Sequence[int], cut: int, cache_salt: str) -> Request:
        reader = PromptReader(self._take, self._first, Need.HIDDEN)
        return Request(ids, 0, reader=reader, reuse=self._first > 0, cache_salt=cache_salt, truncated_tokens=cut)

    @property
    def value(self) -> np.ndarray:
        if not np.isfinite(total := self._state[1]).all():
            raise BadCheckpoint("the model's hidden states hold NaN or infinity: its weights are damaged")
        return total

    def _take(self, index: int, output: Output) -> None:
        start, total = self._state
        for token, row in enumerate(output.hidden[start - index :], start):
            total = total + self._weights[token : token + 1] * row
        self._state = max(start, index + len(output.hidden)), total


def _normalised(vector: np.ndarray) -> np.ndarray:
    return (vector / max(np.sqrt(np.square(vector).sum()), 1e-12)).astype(np.float32)
