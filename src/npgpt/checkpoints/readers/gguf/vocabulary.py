"""The tokenizer and chat template of a GGUF file, as transformers' files."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from npgpt.checkpoints.readers.gguf.splitters import SPLITTERS, Splitter
from npgpt.checkpoints.source import UnsupportedVocabulary
from npgpt.errors import BadCheckpoint
from npgpt.system.caching import cached_property
from npgpt.text.sentencepiece import merges, piece_steps
from npgpt.text.tokenizer_files import TOOL_TEMPLATE
from npgpt.text.tokenizer_steps import (
    CONTROL,
    NORMAL,
    SPACE,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    add_encoder_tokens,
    add_special_tokens,
    bert_normalizer,
    byte_level,
    piece_decoder,
    word_piece,
)

logger = logging.getLogger(__name__)

_END_TOKENS = (  # the converter records one id of a model's list, so the others are known by their text
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<｜end▁of▁sentence｜>"),  # of a text
    *("<|im_end|>", "<|eot_id|>", "<|eot|>", "<|end|>", "<|return|>", "<end_of_turn>", "<end_of_utterance>"),  # a turn
    *("<EOT>", "▁<EOT>", "[EOT]", "<turn|>"),
    *("<|eom_id|>", "<|call|>", "<|tool_response>"),  # of a tool call
)
_SYMBOL = re.compile(rf"[^\w\s{SPACE}]|_")
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_ROLE = re.compile("system|user|assistant|tool", re.IGNORECASE)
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


def _word_piece_spelling(token: str, kind: int) -> str:
    """GGUF marks the pieces that begin a word, and BERT those that don't. Older files leave "[unused0]" unmarked."""
    if token.startswith(SPACE):
        return token[1:]
    return f"##{token}" if kind == NORMAL and not _BRACKETED.fullmatch(token) else token


class Vocabulary:
    def __init__(self, settings: dict[str, Any], path: Path) -> None:
        self._settings, self._path = settings, path
        self._architecture = str(settings.get("general.architecture"))
        tokens = self._list("tokens", str)
        types = self._list("token_type", int, len(tokens)) or [NORMAL] * len(tokens)
        while tokens and types[len(tokens) - 1] in (UNUSED, USER_DEFINED) and tokens[-1] == f"[PAD{len(tokens) - 1}]":
            tokens.pop()  # they fill the list to the embedding's rows
        self._kind, self._types = self._get("model"), types[: len(tokens)]
        if self._kind == "bert":
            tokens = list(map(_word_piece_spelling, tokens, self._types))
        elif self._kind == "gemma4":  # the converter retypes some special tokens, so that llama.cpp prints them
            self._types = [CONTROL if kind == USER_DEFINED else kind for kind in self._types]
        self._tokens = tokens
        self._ids = {token: number for number, token in reversed(list(enumerate(tokens)))}
        self._merges = self._piece_merges() if self._kind == "llama" else self._list("merges", str)
        for token in self._mistyped_markers():
            self._types[self._ids[token]] = CONTROL

    def files(self) -> dict[str, bytes]:
        config = {f"{end}_token": self._named(end) for end in ("bos", "eos")}
        if template := self._template():
            config["chat_template"] = template
        contents = {"tokenizer.json": self._definition(), "tokenizer_config.json": config}
        files = {name: json.dumps(content, ensure_ascii=False).encode() for name, content in contents.items()}
        if template := self._template(".tool_use"):
            files[TOOL_TEMPLATE] = template.encode()
        return files

    def end_tokens(self) -> list[int]:
        """The ids of the control tokens whose text shows that they end a generation."""
        ends = {token: self._ids[token] for token in _END_TOKENS if self._has_type(token, CONTROL)}
        if {"<|return|>", "<|call|>"} <= ends.keys():
            ends.pop("<|end|>", None)  # in gpt-oss it ends the reasoning, and the answer follows
        return sorted(ends.values())

    def _mistyped_markers(self) -> list[str]:
        """Find the start, end and chat template's markers that an exporter typed as normal or unused.

        A marker has a letter and a symbol, and no merge makes it. A template may build it around a role, too.
        """
        named = {token for role in ("bos", "eos", "eot", "eom") if (token := self._named(role))}
        templates = self._template() + self._template(".tool_use")
        merged = (pair.replace(" ", "") if isinstance(pair, str) else "".join(pair) for pair in self._merges)
        unmerged = (set(self._ids) if templates else set(named)).difference(merged)
        return [
            token
            for token in unmerged.union(filter(_BRACKETED.fullmatch, named))
            if self._has_type(token, NORMAL, UNUSED)
            and any(map(str.isalpha, token))
            and _SYMBOL.search(token)
            and (token in named or all(part in templates for part in _ROLE.split(token)))
        ]

    def _has_type(self, token: str, *types: int) -> bool:
        return token in self._ids and self._types[self._ids[token]] in types

    def _template(self, suffix: str = "") -> str:
        template = self._settings.get(f"tokenizer.chat_template{suffix}")
        return template if isinstance(template, str) else ""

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

    def _named(self, role: str, default: int | None = None) -> str | None:
        number = self._get(f"{role}_token_id", default)
        return self._tokens[number] if type(number) is int and 0 <= number < len(self._tokens) else None

    def _definition(self) -> dict[str, Any]:
        pieces = dict.fromkeys(("llama", "gemma4"), self._sentence_piece)
        kinds = {"gpt2": self._bytes, "bert": self._word_piece, "t5": self._unigram, **pieces}
        if str(self._kind) not in kinds:
            raise self._unsupported("model")
        steps = kinds[self._kind]()
        added = [
            self._added_token(number, token)
            for number, token in enumerate(self._tokens)
            if self._types[number] in (UNKNOWN, CONTROL, USER_DEFINED) and self._ids[token] == number
        ]
        # The keys keep this order, since a bulk job records the file's digest.
        last = {"post_processor": self._post_processor(), "model": steps.pop("model")}
        return {"version": "1.0", "added_tokens": added, **steps, **last}

    def _post_processor(self) -> dict[str, Any] | None:
        if "bert" in self._architecture:
            usual = (101, 102) if self._kind == "bert" else (None, None)
            cls = self._named("cls") or self._named("bos", usual[0])
            sep = self._named("seperator") or self._named("eos", usual[1])  # as GGUF spells it
            if cls and sep:
                return add_encoder_tokens(cls, sep, self._ids)
        usually_starts = self._splitter.adds_start if self._kind == "gpt2" else self._kind == "llama"
        adds_start = self._kind == "gemma4" or self._get("add_bos_token", usually_starts)  # its first files say no
        before = [start] if adds_start and (start := self._named("bos")) else []
        after = [end] if self._get("add_eos_token") and (end := self._named("eos")) else []
        return add_special_tokens(before, after, self._ids) if before or after else None

    def _added_token(self, number: int, token: str) -> dict[str, Any]:
        """GGUF does not record that most of Phi-3's special tokens swallow the white space after them."""
        is_phi3 = self._architecture == "phi3" and self._kind == "llama"
        strips = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
        flags = {"single_word": False, "lstrip": False, "rstrip": strips, "normalized": False}
        return {"id": number, "content": token, "special": self._types[number] != USER_DEFINED, **flags}

    @cached_property
    def _splitter(self) -> Splitter:
        """The rule that splits text into words. Files from before April 2024 record none."""
        name = self._get("pre", "default")
        if name == "default":
            name = "llama-bpe" if "<|begin_of_text|>" in self._ids else _USUAL.get(self._architecture)
        if name is None:
            logger.warning(
                "%s has no tokenizer.ggml.pre to say how text is split into words: using GPT-2's rule, which may give "
                "other tokens than the model's own. Convert the model again, or give its tokenizer",
                self._path,
            )
            return SPLITTERS["gpt-2"]
        if not isinstance(name, str) or name not in SPLITTERS:
            raise self._unsupported("pre")
        return SPLITTERS[name]

    def _bytes(self) -> dict[str, Any]:
        return {
            "normalizer": {"type": "NFC"} if self._splitter.nfc or self._get("normalizer.nfc") else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": self._splitter.steps},
            "decoder": byte_level(),
            "model": self._bpe(ignore_merges=self._splitter.whole_words),
        }

    def _bpe(self, **settings: object) -> dict[str, Any]:
        return {"type": "BPE", "vocab": self._ids, "merges": self._merges, **settings}

    def _scores(self) -> list[float]:
        return self._list("scores", float, len(self._tokens)) or [0.0] * len(self._tokens)

    def _piece_merges(self) -> list[list[str]]:
        scores = self._scores()
        return merges({token: scores[n] for n, token in enumerate(self._tokens) if self._types[n] == NORMAL})

    def _sentence_piece(self) -> dict[str, Any]:
        normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
        if dummy_prefix := self._get("add_space_prefix", self._kind == "llama"):
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": None,
            "decoder": piece_decoder(dummy_prefix),
            "model": self._bpe(byte_fallback=True, fuse_unk=True, unk_token=self._named("unknown")),
        }

    def _unigram(self) -> dict[str, Any]:
        charsmap = bytes(byte % 256 for byte in self._list("precompiled_charsmap", int))  # they may be signed
        steps = piece_steps(charsmap, self._get("remove_extra_whitespaces"), self._get("add_space_prefix"), legacy=True)
        vocab = list(zip(self._tokens, self._scores(), strict=False))
        return steps | {"model": {"type": "Unigram", "vocab": vocab, "unk_id": self._get("unknown_token_id", 2)}}

    def _word_piece(self) -> dict[str, Any]:
        """Older files don't record whether text is lowercased, but only a cased vocabulary has capitals."""
        lowercase = self._get("normalizer.lowercase", "A" not in self._ids)
        normalizer = bert_normalizer(lowercase, self._get("normalizer.strip_accents"))
        return word_piece(self._ids, self._named("unknown", 100), normalizer)
