"""From what people write to the pieces of text that the model reads."""

import logging
import re
import unicodedata
from collections.abc import Iterator

from npgpt.errors import NpgptError
from npgpt.speech.english import mark_streets, rewrite_english
from npgpt.speech.languages import Language
from npgpt.speech.numbers import spell_numbers
from npgpt.text.tokenizer import Tokenizer, check_text

MAX_CHARACTERS = 100_000

_log = logging.getLogger(__name__)

_TYPOGRAPHY = str.maketrans(
    dict.fromkeys('"“”„«»\u00ad\u200b\ufeff', "") | {"‘": "'", "’": "'", "…": "...", "İ": "i"}
    | {chr(code): " " for code in (*range(32), *range(127, 160))}
)  # fmt: skip
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")  # text piped from a terminal program has them
_BREAKS = r"(?<=[.!?।؟])\s|(?<=[.!?][')])\s", r"(?<=[,;:،—])\s", r"\s"  # sentences, clauses, words


def normalise(text: str, language: Language) -> str:
    """The text as it is said: in lower case, with numbers, abbreviations and symbols in words."""
    text = re.sub(r"\S{1,256}", lambda word: unicodedata.normalize("NFC", word[0]), text)  # its cost is quadratic
    text = re.sub(" +", " ", _COLOUR.sub("", text).translate(_TYPOGRAPHY))
    text = rewrite_english(mark_streets(text).lower()) if language.code == "en" else text.lower()
    text = spell_numbers(text, language)
    if language.abbreviations:
        short = "|".join(map(re.escape, language.abbreviations))
        text = re.sub(rf"\b({short})\.(\w?)", lambda m: language.abbreviations[m[1]] + (m[2] and " " + m[2]), text)
    for symbol, word in language.symbols.items():
        if symbol not in ".-":
            text = text.replace(symbol, f" {word} ")
    return " ".join(text.split())


def split(text: str, limit: int, level: int = 0) -> Iterator[str]:
    """Pieces of at most `limit` characters, cut between sentences if possible, else at commas, else between words."""
    if level == len(_BREAKS):
        yield from (text[start : start + limit] for start in range(0, len(text), limit))
        return
    piece = ""
    for part in re.split(_BREAKS[level], text):
        if piece and len(piece) + 1 + len(part) <= limit:
            piece += " " + part
            continue
        if piece:
            yield piece
        *full, piece = split(part, limit, level + 1) if len(part) > limit else [part]
        yield from full
    if piece:
        yield piece


class Reader:
    """Turns a text into the ids of its pieces, each of fewer than `most` ids."""

    def __init__(self, tokenizer: Tokenizer, most: int) -> None:
        self._tokenizer, self._most = tokenizer, most
        self.start, self.stop = self._special("[START]"), self._special("[STOP]")
        self._unknown = tokenizer.token_id("[UNK]")

    def read(self, text: str, language: Language) -> list[list[int]]:
        if isinstance(text, str) and len(text) > MAX_CHARACTERS:
            raise NpgptError(f"the text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}; split it")
        check_text(text)
        self._special(f"[{language.code}]")
        spoken = re.sub(r"\[([\w-]{1,12})\]", self._disarm, normalise(text, language))
        if not any(map(str.isalnum, spoken)):
            raise NpgptError("the text has no words to speak")
        pieces = list(self._encode(spoken, language, language.piece))
        if unknown := sum(ids.count(self._unknown) for ids in pieces if self._unknown is not None):
            _log.warning("the model can't read %d of the text's characters; is the language right?", unknown)
        return pieces

    def _encode(self, text: str, language: Language, limit: int) -> Iterator[list[int]]:
        for piece in split(text, limit):
            ids = self._tokenizer.encode(f"[{language.code}]" + piece.replace(" ", "[SPACE]"))
            if len(ids) < self._most:
                yield ids
            elif len(piece) > 1:
                yield from self._encode(piece, language, len(piece) // 2)
            else:
                raise NpgptError(f"this model reads fewer than {self._most} tokens at once, too few for any text")

    def _disarm(self, match: re.Match[str]) -> str:
        """A "[fr]" in the text is not a command to the model."""
        return match[0] if self._tokenizer.token_id(match[0]) is None else f"({match[1]})"

    def _special(self, token: str) -> int:
        if (found := self._tokenizer.token_id(token)) is None:
            raise NpgptError(f"this model's vocabulary has no {token} token")
        return found
