"""Text to ids and back. The only module that speaks to `tokenizers`, in its 0.2x and 1.x forms."""

import codecs
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import tokenizers

from npgpt.errors import BadCheckpoint, InvalidRequest
from npgpt.system.caching import cached_property
from npgpt.system.checks import check_int
from npgpt.text.tokenizer_files import named_tokens, tokenizer_definition, tokenizer_origin

MAX_TEXT_CHARACTERS = 16_000_000
MAX_TOKEN_ID = 9_999_999

_COUNTED_AT_ONCE = 200_000  # characters
_BRACKETED = re.compile(r"▁?[<\[].+[>\]]")
_FALLBACK_BYTE = re.compile(r"<0x([89A-Fa-f][0-9A-Fa-f])>")  # only a byte above ASCII can be part of a character
_LARGE_NUMBER = re.compile(r":\s*[0-9]{8}")
_MARKER = re.compile(r"<(?!0x)[^<>\s]{2,}>")  # such as <|im_end|>, which fine-tunes often add as a plain token

# Byte-level BPE spells a visible byte as itself, and the others in order from U+0100.
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + rank): byte for rank, byte in enumerate(_HIDDEN)}


class Encoded(NamedTuple):
    """A text or a pair of texts, as an encoder reads it."""

    ids: list[int]
    types: list[int]  # the token type of each
    cut: int  # how many tokens truncation dropped


class Tokenizer:
    """Encodes and decodes text, from any thread. Decoding joins tokens' bytes, so streamed text is the same."""

    def __init__(self, definition: str, names: Mapping[str, str] | None = None, origin: str = "tokenizer.json") -> None:
        self.definition = definition  # the tokenizer.json text: what tokenizers 1.x writes back, nothing else reads
        self.named_tokens = dict(names or {})  # "eos_token" -> "<|endoftext|>"
        try:
            self._inner, decoder = _build(definition)
        except BaseException as error:  # 0.2x raises a bare Exception, and a Rust panic is not even that
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            raise BadCheckpoint(f"{origin} is not a usable tokenizer ({error!s:.200}); download it again") from error
        if "BPEDecoder" in decoder or "CTC" in decoder:
            raise BadCheckpoint(f"{origin}: a decoder that rewrites earlier text is not supported ({decoder:.80})")
        self.vocab_size: int = self._inner.get_vocab_size()
        self._byte_level = "ByteLevel" in decoder
        self._byte_fallback = "ByteFallback" in decoder
        self.has_bytes = self._byte_level or self._byte_fallback  # so it can spell any text
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return the ids of `text`, after the start token if this tokenizer adds one."""
        check_text(text)
        return self._encoding(text, add_special_tokens).ids

    def encode_batch(self, texts: Iterable[str | tuple[str, str]], longest: int | None = None) -> list[Encoded]:
        """Encode texts or pairs with their special tokens, in `longest` tokens each: the longer text is cut first."""
        first_tokens = functools.cache(functools.partial(self._first_tokens, longest=longest))  # pairs share a query
        single = [(token, 0) for token in (*self.prepended, None, *self.appended)]
        encoded = []
        for item in texts:
            parts = item if isinstance(item, tuple) and len(item) == 2 else (item,)
            for part in parts:
                check_text(part)
            bodies, lengths = zip(*map(first_tokens, parts), strict=True)
            layout = self._pair_layout if len(parts) == 2 else single
            room = sum(lengths) if longest is None else longest - len(layout) + len(parts)
            if room < 0:
                raise InvalidRequest(f"a limit of {longest} tokens leaves no room for the model's special tokens")
            kept = _longest_first(lengths, room)
            cut_bodies = (body[:length] for body, length in zip(bodies, kept, strict=True))
            ids, types = list[int](), list[int]()
            for token, kind in layout:
                ids += next(cut_bodies) if token is None else [token]
                types += [kind] * (len(ids) - len(types))
            encoded.append(Encoded(ids, types, sum(lengths) - sum(kept)))
        return encoded

    def encode_continuation(self, text: str) -> list[int]:
        """Return the ids of a text that follows another: with no special tokens, and no space put before it."""
        encode = functools.partial(self.encode, add_special_tokens=False)
        if not self._prepends_space:
            return encode(text)
        lead, ids = encode("\0"), encode("\0" + text)  # no token joins that character with another
        return ids[len(lead) :] if ids[: len(lead)] == lead else encode(text)

    def encode_plain(self, text: str, *, continues: bool = True) -> list[int]:
        """Return the ids of a text in which a marker's spelling is only text. With `continues`, it follows another."""
        return self.encode_apart(text, [start for start, _ in self._all_markers.find(text)], continues=continues)

    def encode_apart(self, text: str, markers: Sequence[int], *, continues: bool = False) -> list[int]:
        """Return a text's ids, breaking up the markers that start at these places, so that they stay text."""
        first, *rest = (text[start:stop] for start, stop in pairwise([0, *(at + 1 for at in markers), len(text)]))
        ids = self.encode_continuation(first) if continues else self.encode(first, add_special_tokens=False)
        return ids + [token for piece in rest for token in self.encode_continuation(piece)]

    def encode_document(self, text: str) -> list[int]:
        """As `encode`, but a text that spells its start token doesn't get a second one."""
        ids, start = self.encode(text), self.prepended
        return ids[len(start) :] if start and ids[len(start) : 2 * len(start)] == start else ids

    def count(self, text: str) -> int:
        """Count a text's tokens in little memory. Each place where a long one is split may add one."""
        pieces = (text[start : start + _COUNTED_AT_ONCE] for start in range(0, len(text), _COUNTED_AT_ONCE))
        return sum(len(self.encode(piece, add_special_tokens=False)) for piece in pieces)

    def decode(self, ids: Iterable[int] | int) -> str:
        """Return the text of `ids`, special tokens included. An id that only the model's head has gives no text."""
        if hasattr(ids, "tolist"):  # an array, or one of its items
            ids = ids.tolist()
        if isinstance(ids, int):
            ids = [ids]
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise InvalidRequest(f"decode takes a list of token ids, not {type(ids).__name__}")
        stream = self.stream()
        return "".join([stream.push(check_int("a token id", token, 0, 2**31 - 1)) for token in ids]) + stream.flush()

    def stream(self, *, continues: bool = False, skip: int = 0) -> "StreamDecoder":
        """Start decoding a stream, without its first `skip` bytes.

        With `continues`, it follows other text, so its first word keeps its space.
        """
        return StreamDecoder(self, continues, skip)

    def token_bytes(self, token: int, *, first: bool = False) -> bytes:
        """Return the bytes that a token adds to a text, or begins it with if it comes `first`."""
        if first and not self._byte_level:
            return self._spell(token, first=True)
        if (spelling := self._bytes.get(token)) is None:
            spelling = self._spell(token, first=False)
            if spelling:  # unknown ids are unbounded, so they are not kept
                self._bytes[token] = spelling
        return spelling

    def token_id(self, token: str) -> int | None:
        """Return the id of a vocabulary entry, such as "<|endoftext|>"."""
        return self._inner.token_to_id(token)

    def is_special(self, token: int) -> bool:
        """Whether a token marks something, such as the end of a turn, and is no ordinary text."""
        piece = self._inner.id_to_token(token)
        if piece is None or not piece.strip("▁"):
            return False
        return bool(_MARKER.fullmatch(piece)) or not self._inner.decode([token], skip_special_tokens=True)

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """The added tokens that are marked as special, by their text."""
        return {token.content: index for index, token in self._added_tokens.items() if token.special}

    @cached_property
    def bracketed_tokens(self) -> dict[str, int]:
        """The added tokens that are shaped like markers. The others, such as runs of spaces, are ordinary words."""
        added = {token.content: index for index, token in self._added_tokens.items()}
        return {text: index for text, index in added.items() if _BRACKETED.fullmatch(text)}

    @property
    def _added_tokens(self) -> Mapping[int, Any]:
        inner = self._inner
        return inner.added_tokens if hasattr(inner, "added_tokens") else inner.get_added_tokens_decoder()

    @cached_property
    def _all_markers(self) -> "Markers":
        return Markers(self, self.special_tokens | self.bracketed_tokens)

    @cached_property
    def _prepends_space(self) -> bool:
        return any(self.token_bytes(token).startswith(b" ") for token in self.encode("a", add_special_tokens=False))

    @cached_property
    def prepended(self) -> list[int]:
        """The special tokens that `encode` puts before a text."""
        around = self.encode("")
        return around[: len(around) - len(self.appended)]

    @cached_property
    def appended(self) -> list[int]:
        """The special tokens that `encode` puts after a text. Most tokenizers put none."""
        try:
            bare, whole = self.encode("a", add_special_tokens=False), self.encode("a")
        except InvalidRequest:  # a tokenizer of notes or molecules may have no letters
            return []
        return whole[len(whole) - whole[::-1].index(bare[-1]) :] if bare else []

    @cached_property
    def longest_token(self) -> int:
        """An upper bound on the characters of one token, so a prompt that can't fit needn't be encoded."""
        return max(map(len, self._inner.get_vocab()), default=1)

    def characters_for(self, tokens: int) -> int:
        """Enough characters for this many tokens, and for a cut beyond them not to change them."""
        return (tokens + 100) * self.longest_token

    def _encoding(self, text: str | tuple[str, str], add_special_tokens: bool) -> Any:
        try:
            if hasattr(self._inner, "encode_batch_fast"):  # in 0.2x, `encode` holds the GIL
                return self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
            return self._inner.encode(text, add_special_tokens=add_special_tokens)
        except Exception as error:
            raise InvalidRequest(f"the model's tokenizer can't encode this text ({error!s:.200})") from error

    def _first_tokens(self, text: str, longest: int | None) -> tuple[list[int], int]:
        """Return at least a text's first `longest` ids, and the number of all. A huge one's end is only counted."""
        is_huge = longest is not None and len(text) > _COUNTED_AT_ONCE
        read = max(_COUNTED_AT_ONCE, self.characters_for(longest or 0)) if is_huge else len(text)
        ids = self._encoding(text[:read], False).ids
        if is_huge and len(ids) < (longest or 0):  # it is mostly white space, say
            ids, read = self._encoding(text, False).ids, len(text)
        return ids, len(ids) + self.count(text[read:])

    @cached_property
    def _pair_layout(self) -> list[tuple[int | None, int]]:
        """The id and the type of each token around a pair. None stands for a text."""
        word, pair = self.encode("a", add_special_tokens=False), self._encoding(("a", "a"), True)
        tokens = zip(pair.ids, pair.type_ids, strict=True)
        return [(None if token == word[0] else token, kind) for token, kind in tokens if token not in word[1:]]

    def _spell(self, token: int, first: bool) -> bytes:
        piece = self._inner.id_to_token(token)
        if piece is None:
            return b""
        if self._byte_level:
            try:
                return bytes([_BYTE_OF[character] for character in piece])
            except KeyError:  # an added token is plain text
                return piece.encode()
        if self._byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # The decoder treats a text's first token apart. A token after itself shows the other case.
        once = self._inner.decode([token], skip_special_tokens=False)
        return (once if first else self._inner.decode([token, token], skip_special_tokens=False)[len(once) :]).encode()


class Markers:
    """Finds some tokens' spellings in a text. There may be thousands, which is too many for one regex."""

    def __init__(self, tokenizer: Tokenizer, tokens: Mapping[str, int]) -> None:
        decoded = {tokenizer.token_bytes(token).decode(errors="ignore"): token for token in tokens.values()}
        self.ids = {text: token for text, token in (decoded | dict(tokens)).items() if len(text.strip()) > 1}
        self._lengths = sorted({len(text) for text in self.ids}, reverse=True)
        self._starts = re.compile("|".join({f"(?={re.escape(text[:2])})" for text in self.ids}) or "(?!)")

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """Yield the start and the spelling of each. Where several start at one place, it is the longest."""
        for found in self._starts.finditer(text):
            start = found.start()
            if marker := next((each for n in self._lengths if (each := text[start : start + n]) in self.ids), None):
                yield start, marker


class StreamDecoder:
    """Turns ids into text one at a time, and holds back a character until all its bytes have come."""

    def __init__(self, tokenizer: Tokenizer, continues: bool, skip: int) -> None:
        self._tokenizer = tokenizer
        self._skip = skip
        self._first = not continues
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        spelling = self._tokenizer.token_bytes(token, first=self._first)
        if self._first and self._tokenizer.token_bytes(token):
            self._first = False
        if self._skip:
            spelling, self._skip = spelling[self._skip :], max(0, self._skip - len(spelling))
        return self._utf8.decode(spelling)

    @property
    def in_character(self) -> bool:
        """Whether it is holding back the first bytes of a character."""
        return bool(self._utf8.getstate()[0])

    def skips(self, token: int) -> bool:
        """Whether all of a next token would be among the skipped bytes."""
        return self._skip > 0 and self._skip >= len(self._tokenizer.token_bytes(token))

    def flush(self) -> str:
        """End the text. Returns U+FFFD if the ids ended inside a character."""
        return self._utf8.decode(b"", final=True)


def load_tokenizer(files: Mapping[str, bytes]) -> Tokenizer | None:
    """Build the tokenizer from a model's metadata files, or return None if they hold none."""
    origin = tokenizer_origin(files)
    if origin is None or (definition := tokenizer_definition(files, origin)) is None:
        return None
    described = "vocab.json with merges.txt" if origin == "vocab.json" else origin
    return Tokenizer(definition, named_tokens(files), described)


def check_text(text: object, what: str = "the text", limit: int = MAX_TEXT_CHARACTERS) -> None:
    if not isinstance(text, str):
        raise InvalidRequest(f"{what} must be a string, not {type(text).__name__}")
    if len(text) > limit:
        raise InvalidRequest(f"{what} has {len(text):,} characters, and the limit is {limit:,}; split or shorten it")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(
            f"{what} is not valid Unicode: a lone surrogate, U+{ord(text[error.start]):04X}, "
            f"is at character {error.start}; check how it was decoded"
        ) from None


def _longest_first(lengths: Sequence[int], room: int) -> list[int]:
    """Share room between one or two texts, as transformers does. An odd token goes to the longer, or the second."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]


def _build(definition: str) -> tuple[Any, str]:
    """Build the library's tokenizer, with padding and truncation off, and describe its decoder."""
    if _LARGE_NUMBER.search(definition):  # the library sizes tables by the largest id, and aborts if it can't
        vocab = json.loads(definition)["model"]["vocab"]
        if isinstance(vocab, dict) and max(vocab.values()) > MAX_TOKEN_ID:
            raise ValueError(f"it has a token id above {MAX_TOKEN_ID:,}")
    inner: Any = tokenizers.Tokenizer.from_str(definition)
    decoder = repr(inner.decoder)
    if hasattr(inner, "compile"):
        inner.padding = inner.truncation = None
        return inner.compile(), decoder
    inner.no_padding()
    inner.no_truncation()
    return inner, decoder
