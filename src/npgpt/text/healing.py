"""Token healing: a prompt that may end inside a token gives up its last tokens, and the model spells them again."""

import bisect
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from npgpt.text.tokenizer import Tokenizer

MAX_HEALED_TOKENS = 4


class Healer:
    """One model's ordinary tokens, in the order of their bytes, so that those with a common start are neighbours."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self.tokenizer = tokenizer
        spelled = ((tokenizer.token_bytes(token), token) for token in range(min(vocab, tokenizer.vocab_size)))
        ordinary = sorted((text, token) for text, token in spelled if text and not tokenizer.is_special(token))
        self._spellings = [text for text, _ in ordinary]
        self._ids = np.array([token for _, token in ordinary], np.intp)

    def split(self, ids: Sequence[int]) -> tuple[Sequence[int], bytes]:
        """Return the ids to keep, and the bytes of the rest: the longest tail that some longer token starts with."""
        kept, healed, tail = len(ids), b"", b""
        for index in reversed(range(max(0, len(ids) - MAX_HEALED_TOKENS), len(ids))):
            if self.tokenizer.is_special(ids[index]):
                break
            tail = self.tokenizer.token_bytes(ids[index]) + tail
            if tail and len(self._longer_than(tail)):
                kept, healed = index, tail
        return ids[:kept], healed

    def allowed(self, text: bytes) -> NDArray[np.intp]:
        """Return the tokens that agree with a text: those that start with it, and those that it starts with."""
        starts = (text[:length] for length in range(1, len(text) + 1))
        spans = ((bisect.bisect_left(self._spellings, each), bisect.bisect(self._spellings, each)) for each in starts)
        return np.concatenate([self._longer_than(text), *(self._ids[first:last] for first, last in spans)])

    def _longer_than(self, text: bytes) -> NDArray[np.intp]:
        last = bisect.bisect(self._spellings, text, key=lambda spelling: spelling[: len(text)])
        return self._ids[bisect.bisect(self._spellings, text) : last]


class Healing:
    """The constraint that has a generation start with some bytes, and leaves it free after them."""

    done = False

    def __init__(self, healer: Healer, text: bytes) -> None:
        self._healer, self._rest = healer, text

    def mask(self, logits: NDArray[np.float32]) -> None:
        if self._rest:
            allowed = self._healer.allowed(self._rest)
            values = logits[allowed]
            logits[:] = -np.inf
            logits[allowed] = values

    def accept(self, token: int) -> None:
        self._rest = self._rest[len(self._healer.tokenizer.token_bytes(token)) :]

    def forced_tokens(self) -> list[int]:
        return []
