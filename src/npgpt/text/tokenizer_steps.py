"""Parts of a tokenizer.json, from which one is made of GGUF's, SentencePiece's or GPT-2's files."""

from collections.abc import Mapping, Sequence
from typing import Any

Step = dict[str, Any]

SPACE = "▁"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5  # SentencePiece's types of piece, which GGUF shares

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or symbol before a word
WORD = rf"{CONTRACTION}|{LEAD}\p{{L}}+"


def byte_level(use_regex: bool = True) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def split(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def split_words(word: str, digits: str, after_symbols: str = r"\r\n", letters: str = r"\p{L}") -> tuple[Step, ...]:
    """The pattern that GPT-4's tokenizer began: words, digits, symbols, then white space."""
    pattern = rf"{word}|{digits}| ?[^\s{letters}\p{{N}}]+[{after_symbols}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return split(pattern), byte_level(use_regex=False)


QWEN_WORDS = split_words(WORD, r"\p{N}")


def metaspace(dummy_prefix: bool, legacy: bool) -> Step:
    scheme = ("always" if legacy else "first") if dummy_prefix else "never"
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}


def piece_decoder(dummy_prefix: bool) -> Step:
    spaces = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if dummy_prefix else []
    return {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]}


def bert_normalizer(lowercase: bool, strip_accents: bool | None, splits_chinese: bool = True) -> Step:
    settings = {"lowercase": lowercase, "strip_accents": strip_accents, "handle_chinese_chars": splits_chinese}
    return {"type": "BertNormalizer", "clean_text": True, **settings}


def word_piece(vocab: Mapping[str, int], unknown: str | None, normalizer: Step) -> dict[str, Step]:
    settings = {"unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "vocab": vocab, **settings},
    }


def add_encoder_tokens(cls: str, sep: str, ids: Mapping[str, int]) -> Step:
    """An encoder's post-processor. Those with RoBERTa's separator write it twice in a pair, and have one token type."""
    tokens = {"cls": [cls, ids[cls]], "sep": [sep, ids[sep]]}
    roberta = {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
    return tokens | (roberta if sep == "</s>" else {"type": "BertProcessing"})


def add_special_tokens(before: Sequence[str], after: Sequence[str], ids: Mapping[str, int]) -> Step:
    """The post-processor that puts these tokens around a text."""

    def around(text: str) -> list[Step]:
        start, end = ([{"SpecialToken": {"id": name, "type_id": 0}} for name in names] for names in (before, after))
        return [*start, {"Sequence": {"id": text, "type_id": 0}}, *end]

    return {
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": around("A") + around("B"),
        "special_tokens": {name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in (*before, *after)},
    }
