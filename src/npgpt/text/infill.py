"""Fill in the middle: how each family of code models lays out the text before a gap and the text after it."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from npgpt.text.tokenizer import Tokenizer

_LAYOUTS = (  # marker tokens, around the places of the two texts
    "<fim_prefix> PREFIX <fim_suffix> SUFFIX <fim_middle>",  # StarCoder
    "<fim-prefix> PREFIX <fim-suffix> SUFFIX <fim-middle>",  # SantaCoder
    "<|fim_prefix|> PREFIX <|fim_suffix|> SUFFIX <|fim_middle|>",  # Qwen, CodeGemma
    "<｜fim▁begin｜> PREFIX <｜fim▁hole｜> SUFFIX <｜fim▁end｜>",  # DeepSeek
    "▁<PRE> PREFIX ▁<SUF> SUFFIX ▁<MID>",  # Code Llama
    "[SUFFIX] SUFFIX [PREFIX] PREFIX",  # Codestral
    "PREFIX <mask_1> SUFFIX <|endoftext|> <sep> <mask_1>",  # CodeGen2
)
_ENDS = (
    *("<|endoftext|>", "▁<EOT>", "<eom>"),
    *("<fim_pad>", "<fim-pad>", "<|fim_pad|>"),
    *("<file_sep>", "<|file_sep|>", "<|file_separator|>", "<|repo_name|>"),  # another file begins
)
_REPOSITORY_MARKERS = ("<|repo_name|>", "<repo_name>", "<reponame>")
_FILE_MARKERS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")

# llama.cpp's stand-ins, for the names that no request gives, and for a file marker that a model lacks.
_REPOSITORY_NAME, _EDITED_NAME, _DIVIDER = "myproject", "filename", "\n\n--- snippet ---\n\n"


class Infill(NamedTuple):
    layout: tuple[int | str, ...]  # the markers' ids, "PREFIX" and "SUFFIX"
    end: tuple[int, ...]  # any of these ends the middle

    def prompt(self, prefix: Sequence[int], suffix: Sequence[int]) -> list[int]:
        texts = {"PREFIX": prefix, "SUFFIX": suffix}
        return [token for part in self.layout for token in (texts[part] if isinstance(part, str) else [part])]


def find_infill(tokenizer: Tokenizer, vocab: int) -> Infill | None:
    """Return the first layout whose markers are all tokens of a model."""
    for parts in map(str.split, _LAYOUTS):
        markers = _markers(parts)
        if (ids := _find(markers, tokenizer, vocab)).keys() == set(markers):
            ends = ids | _find(_ENDS, tokenizer, vocab)
            return Infill(tuple(ids.get(part, part) for part in parts), tuple(ends.values()))
    return None


def has_infill(files: Mapping[str, bytes]) -> bool:
    """Whether a model's metadata files spell all the markers of some layout. This builds no tokenizer."""

    def spelt(marker: str) -> bool:
        return any(text.encode() in data for text in {marker, json.dumps(marker)[1:-1]} for data in files.values())

    return any(all(map(spelt, _markers(layout.split()))) for layout in _LAYOUTS)


def encode_other_files(files: Sequence[tuple[str, str]], tokenizer: Tokenizer, vocab: int, context: int) -> list[int]:
    """Return the ids that go before the edited file's, for other files' names and texts.

    The start of what is far beyond `context` tokens isn't encoded.
    """
    if not files:
        return []
    repository, separator = (
        list(_find(markers, tokenizer, vocab).values())[:1] for markers in (_REPOSITORY_MARKERS, _FILE_MARKERS)
    )
    parts = [(repository, f"{_REPOSITORY_NAME}\n")] if repository else []
    for name, text in files:
        parts += [(separator, f"{name}\n" if separator else _DIVIDER), ([], text)]
    if separator:
        parts.append((separator, f"{_EDITED_NAME}\n"))
    ids, room = list[int](), tokenizer.characters_for(context)
    for marker, text in reversed(parts):
        ids[:0] = [*marker, *tokenizer.encode_plain(text[-room:])]
        if (room := room - len(text)) <= 0:
            break
    return ids


def _markers(parts: Sequence[str]) -> list[str]:
    return [part for part in parts if part not in ("PREFIX", "SUFFIX")]


def _find(names: Sequence[str], tokenizer: Tokenizer, vocab: int) -> dict[str, int]:
    return {name: token for name in names if (token := tokenizer.token_id(name)) is not None and token < vocab}
