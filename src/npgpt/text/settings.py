"""What a model's small JSON files say about its special tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from npgpt.errors import NpgptError
from npgpt.system.files import decode_json


@dataclass(frozen=True)
class SpecialIds:
    start: int | None  # stands in for an empty prompt
    end: tuple[int, ...]  # any of these ends a generation


def special_ids(files: Mapping[str, bytes]) -> SpecialIds:
    """From generation_config.json, else config.json. A model with no tokenizer has these too."""
    configs = {name: json_object(files, name) for name in ("generation_config.json", "config.json")}

    def ids(key: str) -> tuple[int, ...]:
        for name, config in configs.items():
            value = config.get(key)
            values = value if isinstance(value, list) else [] if value is None else [value]
            if not all(type(item) is int for item in values):
                raise NpgptError(f"{name}: {key} must be a token id or a list of them, not {value!r:.60}")
            if found := tuple(item for item in values if item >= 0):  # some configs write -1 for "none"
                return found
        return ()

    return SpecialIds(start=next(iter(ids("bos_token_id")), None), end=ids("eos_token_id"))


def named_tokens(files: Mapping[str, bytes]) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and their like."""
    entries = json_object(files, "special_tokens_map.json") | json_object(files, "tokenizer_config.json")
    texts = {key: token_text(value) for key, value in entries.items() if key.endswith("_token")}
    return {key: text for key, text in texts.items() if text}


def token_text(entry: object) -> str | None:
    """A token is written as its text, or as an object with a `content`."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


def json_object(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """The object in a file; empty if there is no such file."""
    if name not in files:
        return {}
    value = decode_json(files[name], name)
    if not isinstance(value, dict):
        raise NpgptError(f"{name} must hold a JSON object, not a {type(value).__name__}")
    return value
