"""Token healing: a prompt that may end inside a token gives up its last tokens, and the model spells them again."""

import bisect
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from npgpt.text.tokenizer import Tokenizer

MAX_HEALED_TOKENS = 4

_TRIED_ENDINGS = 8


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
        """Return the tokens that start with a text, and those at which the tokenizer could split its start off.

        A model may find " w" likelier than " world", but has never seen " wor" spelt from " w", and goes on badly.
        """
        starts = [text[:length] for length in range(1, len(text) + 1) if len(self._spelt(text[:length]))]
        usual = [start for start in starts[:-1] if self._splits_after(start, text[len(start) :])]
        return np.concatenate([self._longer_than(text), *map(self._spelt, usual + starts[-1:])])

    def _splits_after(self, start: bytes, rest: bytes) -> bool:
        """Whether `start` is the first token, with `rest` after it or one of the commonest tokens that extend that."""
        spell = self.tokenizer.token_bytes
        endings = [rest, *map(spell, np.sort(self._longer_than(rest))[:_TRIED_ENDINGS].tolist())]
        splits = (self.tokenizer.encode_continuation((start + each).decode(errors="ignore")) for each in endings)
        return any(ids and spell(ids[0]) == start for ids in splits)

    def _spelt(self, text: bytes) -> NDArray[np.intp]:
        return self._ids[bisect.bisect_left(self._spellings, text) : bisect.bisect(self._spellings, text)]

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

    def finish(self) -> None:
        """The masks leave nothing to check."""
