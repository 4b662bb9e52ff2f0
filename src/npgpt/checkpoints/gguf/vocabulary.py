"""The tokenizer and chat template of a GGUF file, as transformers' files."""

import json
import logging
from pathlib import Path
from typing import Any

from npgpt.checkpoints.source import UnsupportedVocabulary
from npgpt.errors import BadCheckpoint
from npgpt.system.caching import cached_property
from npgpt.text.sentencepiece import merges
from npgpt.text.tokenizer_steps import (
    CONTRACTION,
    CONTROL,
    LEAD,
    NORMAL,
    QWEN_WORDS,
    SPACE,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    WORD,
    add_special_tokens,
    byte_level,
    piece_decoder,
    split,
    split_words,
)

logger = logging.getLogger(__name__)


def _cased_word(ending: str = "") -> str:
    """A word that ends where a capital follows a small letter."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    return f"{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}"


_DIGITS = {"type": "Digits", "individual_digits": True}

# Groups of values of tokenizer.ggml.pre.
_NEOX = ("olmo", "mpt")
_QWEN = ("qwen2", "deepseek-r1-qwen")
_LLAMA3 = ("llama3", "llama-v3", "llama-bpe")
_TEKKEN = ("tekken", "pixtral")
_SPLITTERS = {
    **dict.fromkeys(("gpt-2", "phi-2", "jais", *_NEOX), (byte_level(),)),
    **dict.fromkeys(("starcoder", "refact", "smollm", "codeshell"), (_DIGITS, byte_level())),
    **dict.fromkeys((*_LLAMA3, "smaug-bpe", "dbrx"), split_words(WORD, r"\p{N}{1,3}")),  # also SmolLM3's and Phi-4's
    **dict.fromkeys(_QWEN, QWEN_WORDS),
    **dict.fromkeys(_TEKKEN, split_words(_cased_word(), r"\p{N}", r"\r\n/")),
    "gpt-4o": split_words(_cased_word(f"{CONTRACTION}?"), r"\p{N}{1,3}", r"\r\n/"),
    "bloom": (split(r" ?[^(\s|.,!?…。，、।۔،)]+"), byte_level(use_regex=False)),
    "falcon": (
        {"type": "Punctuation", "behavior": "Contiguous"},
        byte_level(),
        {"type": "Digits", "individual_digits": False},
        split("[0-9][0-9][0-9]"),
    ),
}
_NFC = (*_NEOX, *_QWEN)
_WHOLE_WORDS = (*_LLAMA3, *_TEKKEN, "smaug-bpe", "gpt-4o")  # a word that is in the vocabulary needs no merges
_ADDS_START = (*_LLAMA3, *_TEKKEN)  # unless the file says
_USUAL = {  # by architecture, for files from before that setting
    "gptneox": "olmo",
    "falcon": "falcon",
    "starcoder": "starcoder",
    "starcoder2": "starcoder",
    "qwen2": "qwen2",
    "bloom": "bloom",
    **dict.fromkeys(("gpt2", "gptj", "phi2"), "gpt-2"),
}


def has_vocabulary(settings: dict[str, Any]) -> bool:
    return "tokenizer.ggml.tokens" in settings and settings.get("tokenizer.ggml.model") not in ("no_vocab", "none")


def tokenizer_files(settings: dict[str, Any], path: Path) -> dict[str, bytes]:
    vocabulary = _Vocabulary(settings, path)
    config = {f"{end}_token": vocabulary.named(end) for end in ("bos", "eos")}
    if isinstance(template := settings.get("tokenizer.chat_template"), str):
        config["chat_template"] = template
    files = {"tokenizer.json": vocabulary.definition(), "tokenizer_config.json": config}
    return {name: json.dumps(content, ensure_ascii=False).encode() for name, content in files.items()}


class _Vocabulary:
    def __init__(self, settings: dict[str, Any], path: Path) -> None:
        self._settings, self._path = settings, path
        tokens = self._list("tokens", str)
        types = self._list("token_type", int, len(tokens)) or [NORMAL] * len(tokens)
        while tokens and types[len(tokens) - 1] in (UNUSED, USER_DEFINED) and tokens[-1] == f"[PAD{len(tokens) - 1}]":
            tokens.pop()  # they fill the list to the embedding's rows
        self._tokens, self._types = tokens, types[: len(tokens)]
        self._ids = {token: number for number, token in reversed(list(enumerate(tokens)))}

    def _get(self, key: str, default: Any = None) -> Any:
        return self._settings.get(f"tokenizer.ggml.{key}", default)

    def _list(self, key: str, kind: type, least: int = 0) -> list[Any]:
        values = self._get(key, [])
        if not isinstance(values, list) or (values and (type(values[0]) is not kind or len(values) < least)):
            raise BadCheckpoint(f"{self._path}: tokenizer.ggml.{key} is not a full list of {kind.__name__} values")
        return list(values)

    def _unsupported(self, key: str) -> BadCheckpoint:
        return UnsupportedVocabulary(
            f"{self._path} sets tokenizer.ggml.{key} to {self._get(key)!r:.80}, which npgpt does not implement: "
            "put the model's tokenizer.json beside the file"
        )

    def named(self, role: str) -> str | None:
        number = self._get(f"{role}_token_id")
        return self._tokens[number] if type(number) is int and 0 <= number < len(self._tokens) else None

    def definition(self) -> dict[str, Any]:
        if (kind := self._get("model")) not in ("gpt2", "llama"):
            raise self._unsupported("model")
        steps, model = self._bytes() if kind == "gpt2" else self._sentence_piece()
        added = [
            self._added_token(number, token)
            for number, token in enumerate(self._tokens)
            if self._types[number] in (UNKNOWN, CONTROL, USER_DEFINED) and self._ids[token] == number
        ]
        start = self.named("bos")
        adds_start = self._get("add_bos_token", kind == "llama" or self._splitting in _ADDS_START)
        return {
            "version": "1.0",
            "added_tokens": added,
            **steps,
            "post_processor": add_special_tokens([start], [], self._ids) if adds_start and start is not None else None,
            "model": {"type": "BPE", "vocab": self._ids, **model},
        }

    def _added_token(self, number: int, token: str) -> dict[str, Any]:
        """GGUF does not record that most of Phi-3's special tokens swallow the white space after them."""
        is_phi3 = self._settings["general.architecture"] == "phi3" and self._get("model") == "llama"
        strips = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
        flags = {"single_word": False, "lstrip": False, "rstrip": strips, "normalized": False}
        return {"id": number, "content": token, "special": self._types[number] != USER_DEFINED, **flags}

    @cached_property
    def _splitting(self) -> str:
        """The name of the rule that splits text into words. Files from before April 2024 record none."""
        name = self._get("pre", "default")
        if name == "default":
            name = (
                "llama-bpe" if "<|begin_of_text|>" in self._ids else _USUAL.get(self._settings["general.architecture"])
            )
        if name is None:
            logger.warning(
                "%s has no tokenizer.ggml.pre to say how text is split into words: using GPT-2's rule, which may give "
                "other tokens than the model's own. Convert the model again, or give its tokenizer",
                self._path,
            )
            return "gpt-2"
        if not isinstance(name, str) or name not in _SPLITTERS:
            raise self._unsupported("pre")
        return name

    def _bytes(self) -> tuple[dict[str, Any], dict[str, Any]]:
        name = self._splitting
        steps = {
            "normalizer": {"type": "NFC"} if name in _NFC else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": _SPLITTERS[name]},
            "decoder": byte_level(),
        }
        return steps, {"merges": self._list("merges", str), "ignore_merges": name in _WHOLE_WORDS}

    def _sentence_piece(self) -> tuple[dict[str, Any], dict[str, Any]]:
        scores = self._list("scores", float, len(self._tokens)) or [0.0] * len(self._tokens)
        pieces = {token: scores[n] for n, token in enumerate(self._tokens) if self._types[n] == NORMAL}
        normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
        if dummy_prefix := self._get("add_space_prefix", True):
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        steps = {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": None,
            "decoder": piece_decoder(dummy_prefix),
        }
        model = {"merges": merges(pieces), "byte_fallback": True, "fuse_unk": True, "unk_token": self.named("unknown")}
        return steps, model
