"""Decides which tokens start and end a text, where a model's config, tokenizer and chat template may disagree."""

import logging
from collections.abc import Callable, Mapping

from npgpt.errors import BadCheckpoint
from npgpt.system.caching import cached_property
from npgpt.text.chat import ChatTemplate
from npgpt.text.reply_parser import REASONING_FORMATS
from npgpt.text.tokenizer import Tokenizer
from npgpt.text.tokenizer_files import END_OF_TEXT, json_object

logger = logging.getLogger(__name__)


class SpecialTokens:
    """The ids of one model's special tokens. All are rows of its embedding, of which there are `vocab`."""

    def __init__(
        self, files: Mapping[str, bytes], tokenizer: Tokenizer | None, template: ChatTemplate, vocab: int
    ) -> None:
        self._tokenizer, self._template, self._vocab = tokenizer, template, vocab
        self._configs = {name: json_object(files, name) for name in ("generation_config.json", "config.json")}
        if isinstance(nested := self._configs["config.json"].get("text_config"), dict):  # of a model with vision too
            self._configs["config.json's text_config"] = nested
        self.end = self._ids("eos", logging.WARNING)  # any of these ends a generation
        self.start = next(iter(self._ids("bos", logging.INFO) or self.end), None)  # stands in for an empty prompt
        if tokenizer and tokenizer.appended:
            logger.info(
                "the tokenizer ends each text with %r; prompts go without", tokenizer.decode(tokenizer.appended)
            )

    @cached_property
    def chat_end(self) -> tuple[int, ...]:
        """The end tokens, and the one that the chat template writes after a reply."""
        if self._tokenizer is None:
            return self.end
        after_reply = self._tokenizer.encode(self._template.after_reply(), add_special_tokens=False)
        first = [token for token in after_reply if self._tokenizer.token_bytes(token).strip()][:1]
        markers = [token for token in first if self._tokenizer.is_special(token) and token < self._vocab]
        return tuple(dict.fromkeys([*self.end, *markers]))

    @cached_property
    def markers(self) -> dict[str, int]:
        """The added tokens that give a prompt its structure: the special ones, and those that the template writes."""
        return self._special_or(self._template.writes)

    @cached_property
    def turn_markers(self) -> dict[str, int]:
        """The tokens that no message may spell: the special ones, and any other that marks a turn.

        Reasoning and calls are left out, unless they are special: a model's own replies hold them, and come back.
        """
        chat = self._template.plain_chat()
        reasoning = {text for each in REASONING_FORMATS if not each.resumption for text in (each.opening, each.closing)}
        return self._special_or(lambda text: text in chat and text not in reasoning)

    def _special_or(self, is_marker: Callable[[str], bool]) -> dict[str, int]:
        if self._tokenizer is None:
            return {}
        bracketed = self._tokenizer.bracketed_tokens.items()
        return self._tokenizer.special_tokens | {text: token for text, token in bracketed if is_marker(text)}

    def _ids(self, role: str, log_level: int) -> tuple[int, ...]:
        """Return the config's tokens for a role, then the tokenizer's.

        A config that leaves the tokenizer's out, and has ordinary text instead, kept that id from some other model.
        """
        ids, tokenizer = self._configured(f"{role}_token_id"), self._tokenizer
        if tokenizer is None:
            return tuple(ids)
        stale = [token for token in ids if not tokenizer.is_special(token)]
        name = tokenizer.named_tokens.get(f"{role}_token", END_OF_TEXT if stale == ids else "")
        named = tokenizer.token_id(name)
        if named is None or named in ids or named >= self._vocab:
            return tuple(ids)
        if stale:
            message = "the config's %s_token_id %d is ordinary text, so the tokenizer's %r is used in its place"
            logger.log(log_level, message, role, stale[0], name)
        return (*(token for token in ids if token not in stale), named)

    def _configured(self, key: str) -> list[int]:
        for name, config in self._configs.items():
            value = config.get(key)
            values = value if isinstance(value, list) else [] if value is None else [value]
            if not all(type(item) is int for item in values):
                raise BadCheckpoint(f"{name}: {key} must be a token id or a list of them, not {value!r:.60}")
            if found := [item for item in values if 0 <= item < self._vocab]:  # some configs write -1 for "none"
                return found
        return []
