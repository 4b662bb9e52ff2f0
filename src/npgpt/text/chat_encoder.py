"""Turns a conversation into ids. Only the template's own text gives the tokens that mark its turns."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from npgpt.errors import InvalidRequest
from npgpt.text.chat import ChatPrompt, ChatTemplate, Conversation
from npgpt.text.tokenizer import Markers, Tokenizer

_BRACKETS = "<>[]|｜"
_STAND_INS = range(0x20000, 0x2A6E0)  # rare ideographs: they have no case, and no normaliser or `repr` changes them


class ChatEncoder:
    """A template may cut, join and wrap what it is given, so no check of the messages alone finds every forged marker.

    So a conversation is rendered again with stand-ins for its brackets. The markers that are left are the template's.
    """

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, markers: Mapping[str, int]) -> None:
        self._template, self._tokenizer = template, tokenizer
        self._markers = Markers(tokenizer, markers)
        bare = [text for text in self._markers.ids if set(_BRACKETS).isdisjoint(text)]
        self._suspect = re.compile("|".join([f"[{re.escape(_BRACKETS)}]", *map(re.escape, bare)]))
        self._replaced = sorted({*_BRACKETS, *(text[0] for text in bare)})
        # What stands for a character that the vocabulary lacks is special too, but marks nothing.
        self._ids = set(self._markers.ids.values()).difference(tokenizer.encode_continuation("\U0010fffd"))

    def encode(self, conversation: Conversation, prompt: ChatPrompt) -> list[int]:
        """Return the ids of a conversation's prompt. Unless it forges a marker, they are those of its whole text."""
        stand_ins = dict(zip(self._replaced, _unused_characters(prompt.text), strict=False))

        def mask(text: str) -> str:
            return self._suspect.sub(lambda found: stand_ins[found[0][0]] + found[0][1:], text)

        masked = _with_texts(conversation, mask)
        own = prompt.text if masked == conversation else self._template.apply(masked).text
        allowed = Counter(self._markers.ids[text] for _, text in self._markers.find(own))
        ids = self._tokenizer.encode(prompt.text, add_special_tokens=False)
        if not self._excess(ids, allowed):
            return ids

        for stand_in in stand_ins.values():
            own = own.replace(json.dumps(stand_in)[1:-1], stand_in)
        text = own.translate({ord(stand_in): character for character, stand_in in stand_ins.items()})
        forged = [start for start, marker in self._markers.find(text) if not own.startswith(marker, start)]
        ids = self._tokenizer.encode_apart(text, forged)
        if excess := self._excess(ids, allowed):  # such as a marker in other letters, which the tokenizer normalises
            raise InvalidRequest(
                f"a message holds text that the tokenizer takes for {self._tokenizer.decode(excess)!r}"
            )
        return ids

    def _excess(self, ids: list[int], allowed: Counter[int]) -> list[int]:
        return list(Counter(filter(self._ids.__contains__, ids)) - allowed)[:1]


def _unused_characters(text: str) -> Iterator[str]:
    used = set() if text.isascii() else set(text)
    yield from (character for character in map(chr, _STAND_INS) if character not in used)
    raise InvalidRequest("the messages hold every one of the ideographs from U+20000 to U+2A6DF; leave some out")


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Copy a value, with each text in it changed: keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_with_texts(key, change): _with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_texts(item, change) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{each.name: _with_texts(getattr(value, each.name), change) for each in fields(value)})
    return value
