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
from npgpt.text.sentencepiece import merges
from npgpt.text.tokenizer_files import TOOL_TEMPLATE
from npgpt.text.tokenizer_steps import (
    CONTROL,
    NORMAL,
    SPACE,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    add_special_tokens,
    byte_level,
    piece_decoder,
)

logger = logging.getLogger(__name__)

_END_TOKENS = (  # the converter records one id of a model's list, so the others are known by their text
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<｜end▁of▁sentence｜>"),  # of a text
    *("<|im_end|>", "<|eot_id|>", "<|eot|>", "<|end|>", "<|return|>", "<end_of_turn>", "<end_of_utterance>"),  # a turn
    *("<EOT>", "▁<EOT>", "[EOT]"),
    *("<|eom_id|>", "<|call|>"),  # of a tool call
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


class Vocabulary:
    def __init__(self, settings: dict[str, Any], path: Path) -> None:
        self._settings, self._path = settings, path
        tokens = self._list("tokens", str)
        types = self._list("token_type", int, len(tokens)) or [NORMAL] * len(tokens)
        while tokens and types[len(tokens) - 1] in (UNUSED, USER_DEFINED) and tokens[-1] == f"[PAD{len(tokens) - 1}]":
            tokens.pop()  # they fill the list to the embedding's rows
        self._tokens, self._types = tokens, types[: len(tokens)]
        self._ids = {token: number for number, token in reversed(list(enumerate(tokens)))}
        self._merges = self._piece_merges() if self._get("model") == "llama" else self._list("merges", str)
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

    def _named(self, role: str) -> str | None:
        number = self._get(f"{role}_token_id")
        return self._tokens[number] if type(number) is int and 0 <= number < len(self._tokens) else None

    def _definition(self) -> dict[str, Any]:
        if (kind := self._get("model")) not in ("gpt2", "llama"):
            raise self._unsupported("model")
        steps, model = self._bytes() if kind == "gpt2" else self._sentence_piece()
        added = [
            self._added_token(number, token)
            for number, token in enumerate(self._tokens)
            if self._types[number] in (UNKNOWN, CONTROL, USER_DEFINED) and self._ids[token] == number
        ]
        adds_start = self._get("add_bos_token", kind == "llama" or self._splitter.adds_start)
        before = [start] if adds_start and (start := self._named("bos")) else []
        after = [end] if self._get("add_eos_token") and (end := self._named("eos")) else []
        return {
            "version": "1.0",
            "added_tokens": added,
            **steps,
            "post_processor": add_special_tokens(before, after, self._ids) if before or after else None,
            "model": {"type": "BPE", "vocab": self._ids, **model},
        }

    def _added_token(self, number: int, token: str) -> dict[str, Any]:
        """GGUF does not record that most of Phi-3's special tokens swallow the white space after them."""
        is_phi3 = self._settings["general.architecture"] == "phi3" and self._get("model") == "llama"
        strips = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
        flags = {"single_word": False, "lstrip": False, "rstrip": strips, "normalized": False}
        return {"id": number, "content": token, "special": self._types[number] != USER_DEFINED, **flags}

    @cached_property
    def _splitter(self) -> Splitter:
        """The rule that splits text into words. Files from before April 2024 record none."""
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
            return SPLITTERS["gpt-2"]
        if not isinstance(name, str) or name not in SPLITTERS:
            raise self._unsupported("pre")
        return SPLITTERS[name]

    def _bytes(self) -> tuple[dict[str, Any], dict[str, Any]]:
        steps = {
            "normalizer": {"type": "NFC"} if self._splitter.nfc else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": self._splitter.steps},
            "decoder": byte_level(),
        }
        return steps, {"merges": self._merges, "ignore_merges": self._splitter.whole_words}

    def _piece_merges(self) -> list[list[str]]:
        scores = self._list("scores", float, len(self._tokens)) or [0.0] * len(self._tokens)
        return merges({token: scores[n] for n, token in enumerate(self._tokens) if self._types[n] == NORMAL})

    def _sentence_piece(self) -> tuple[dict[str, Any], dict[str, Any]]:
        normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
        if dummy_prefix := self._get("add_space_prefix", True):
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        steps = {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": None,
            "decoder": piece_decoder(dummy_prefix),
        }
        model = {"merges": self._merges, "byte_fallback": True, "fuse_unk": True, "unk_token": self._named("unknown")}
        return steps, model
