"""Cuts a text into pieces that the model can say in one go, and encodes each as token ids."""

import logging
import re
from collections.abc import Iterator, Sequence

from npgpt.checkpoints.source import Source
from npgpt.errors import BadCheckpoint, InvalidRequest
from npgpt.speech.languages import Language
from npgpt.speech.normalise import normalise
from npgpt.system.files import decode_model_file
from npgpt.text.tokenizer import Tokenizer, check_text

MAX_CHARACTERS = 100_000

logger = logging.getLogger(__name__)

_BREAKS = r"(?<=[.!?।؟])\s|(?<=[.!?][')])\s", r"(?<=[,;:،—])\s", r"\s"  # sentences, clauses, words


def split(text: str, limit: int, level: int = 0) -> Iterator[str]:
    """Cut text into pieces of at most `limit` characters: between sentences, else at commas, else between words."""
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


class SpeechTokenizer:
    """Turns a text into the ids of its pieces, each of fewer than `max_ids` ids."""

    def __init__(self, tokenizer: Tokenizer, max_ids: int) -> None:
        self._tokenizer, self._max_ids = tokenizer, max_ids
        self.start, self.stop = self._special_id("[START]"), self._special_id("[STOP]")
        self._unknown = tokenizer.token_id("[UNK]")

    def encode(self, text: str, language: Language) -> list[list[int]]:
        check_text(text, limit=MAX_CHARACTERS)
        if self._tokenizer.token_id(f"[{language.code}]") is None:
            raise InvalidRequest(f"this model's vocabulary has no [{language.code}] token; choose another language")
        spoken = re.sub(r"\[([\w-]{1,12})\]", self._escape_special, normalise(text, language))
        if not any(map(str.isalnum, spoken)):
            raise InvalidRequest("the text has no words to speak")
        pieces = list(self._encode_pieces(spoken, language, language.max_piece))
        if unknown := sum(ids.count(self._unknown) for ids in pieces if self._unknown is not None):
            logger.warning("the model can't read %d of the text's characters; is the language right?", unknown)
        return pieces

    def _encode_pieces(self, text: str, language: Language, limit: int) -> Iterator[list[int]]:
        for piece in split(text, limit):
            ids = self._tokenizer.encode(f"[{language.code}]" + piece.replace(" ", "[SPACE]"))
            if len(ids) < self._max_ids:
                yield ids
            elif len(piece) > 1:
                yield from self._encode_pieces(piece, language, len(piece) // 2)
            else:
                raise BadCheckpoint(f"this model reads fewer than {self._max_ids} tokens at once, too few for any text")

    def _escape_special(self, match: re.Match[str]) -> str:
        """Turn a special token in the text, such as "[fr]", into "(fr)", so that it is no command to the model."""
        return match[0] if self._tokenizer.token_id(match[0]) is None else f"({match[1]})"

    def _special_id(self, token: str) -> int:
        if (found := self._tokenizer.token_id(token)) is None:
            raise BadCheckpoint(f"this model's vocabulary has no {token} token")
        return found


def find_tokenizer(sources: Sequence[Source]) -> Tokenizer:
    """Load the vocabulary of the first source that has one."""
    for source in sources:
        files = source.metadata_files
        for name in "vocab.json", "tokenizer.json":
            if name in files:
                return Tokenizer(decode_model_file(files[name], name), origin=str(source.folder / name))
    raise BadCheckpoint(f"{sources[-1].name} has no vocab.json: speech needs the one that was published with the model")
