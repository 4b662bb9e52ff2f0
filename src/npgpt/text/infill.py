"""Fill in the middle: how each family of code models lays out the text before a gap and the text after it."""

from collections.abc import Sequence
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


class Infill(NamedTuple):
    layout: tuple[int | str, ...]  # the markers' ids, "PREFIX" and "SUFFIX"
    end: tuple[int, ...]  # any of these ends the middle

    def prompt(self, prefix: Sequence[int], suffix: Sequence[int]) -> list[int]:
        texts = {"PREFIX": prefix, "SUFFIX": suffix}
        return [token for part in self.layout for token in (texts[part] if isinstance(part, str) else [part])]


def find_infill(tokenizer: Tokenizer, vocab: int) -> Infill | None:
    """Return the first layout whose markers are all tokens of a model."""

    def find(names: Sequence[str]) -> dict[str, int]:
        return {name: token for name in names if (token := tokenizer.token_id(name)) is not None and token < vocab}

    for parts in map(str.split, _LAYOUTS):
        markers = [part for part in parts if part not in ("PREFIX", "SUFFIX")]
        if (ids := find(markers)).keys() == set(markers):
            return Infill(tuple(ids.get(part, part) for part in parts), tuple((ids | find(_ENDS)).values()))
    return None
