"""Reads the small files around a tokenizer: special tokens, and the older vocab.json with merges.txt."""

import json
from collections.abc import Mapping
from typing import Any

from npgpt.errors import BadCheckpoint
from npgpt.system.files import decode_json, decode_model_file

END_OF_TEXT = "<|endoftext|>"
_MATCH_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def named_tokens(files: Mapping[str, bytes]) -> dict[str, str]:
    """Return the text of `bos_token`, `eos_token` and their like."""
    entries = json_object(files, "special_tokens_map.json") | json_object(files, "tokenizer_config.json")
    texts = {key: _token_text(value) for key, value in entries.items() if key.endswith("_token")}
    return {key: text for key, text in texts.items() if text}


def _token_text(entry: object) -> str | None:
    """Return the text of a token that is written as a string, or as an object with a `content`."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


def json_object(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """Parse the JSON object in a file. It is empty if there is no such file."""
    if name not in files:
        return {}
    value = decode_json(files[name], name)
    if not isinstance(value, dict):
        raise BadCheckpoint(f"{name} must hold a JSON object, not a {type(value).__name__}")
    return value


def legacy_tokenizer_json(files: Mapping[str, bytes]) -> str:
    """Turn GPT-2's vocab.json and merges.txt into the text of a tokenizer.json."""
    vocab, config = json_object(files, "vocab.json"), json_object(files, "tokenizer_config.json")
    if not all(type(index) is int for index in vocab.values()):
        raise BadCheckpoint("vocab.json must map each token to an integer id")
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": bool(config.get("add_prefix_space")),
        "trim_offsets": True,
        "use_regex": True,
    }
    return json.dumps(
        {
            "version": "1.0",
            "truncation": None,
            "padding": None,
            "added_tokens": _added_tokens(files, vocab, config),
            "normalizer": {"type": "NFC"} if str(config.get("tokenizer_class")).startswith("GPTNeoX") else None,
            "pre_tokenizer": byte_level,
            "post_processor": None,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocab, "merges": _merges(files["merges.txt"])},
        }
    )


def _merges(data: bytes) -> list[list[str]]:
    merges = []
    for number, line in enumerate(decode_model_file(data, "merges.txt").split("\n"), start=1):
        pair = line.split()
        if not pair or (number == 1 and line.startswith("#version")):
            continue
        if len(pair) != 2:
            raise BadCheckpoint(f"merges.txt, line {number}: expected two tokens, found {line!r:.60}")
        merges.append(pair)
    return merges


def _added_tokens(files: Mapping[str, bytes], vocab: dict[str, int], config: dict[str, Any]) -> list[dict[str, Any]]:
    """Collect the added tokens from the three places where transformers has written them. The newest wins."""
    added = json_object(files, "added_tokens.json")
    if not all(type(index) is int for index in added.values()):
        raise BadCheckpoint("added_tokens.json must map each token to an integer id")
    entries = {index: {"content": text, "normalized": True} for text, index in added.items()}

    special = [END_OF_TEXT, *named_tokens(files).values()]
    for source in (config, json_object(files, "special_tokens_map.json")):
        if isinstance(more := source.get("additional_special_tokens"), list):
            special += filter(None, map(_token_text, more))
    for text in special:
        if (index := added.get(text, vocab.get(text))) is not None:
            entries[index] = {"content": text, "special": True}

    try:
        entries |= {int(index): dict(entry) for index, entry in (config.get("added_tokens_decoder") or {}).items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise BadCheckpoint("tokenizer_config.json: added_tokens_decoder must map ids to tokens") from error
    return [
        {"id": index, "content": entry.get("content")} | {flag: bool(entry.get(flag)) for flag in _MATCH_FLAGS}
        for index, entry in sorted(entries.items())
    ]
