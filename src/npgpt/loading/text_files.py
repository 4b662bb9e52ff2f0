"""What a caller may put in place of a model's own tokenizer and chat template, and the defaults that it may adopt."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from npgpt.checkpoints.locating import find_files
from npgpt.checkpoints.store import TOKENIZER_FILES
from npgpt.engine.request import Options, sampling_of
from npgpt.errors import BadCheckpoint, InvalidRequest
from npgpt.system.checks import check_int
from npgpt.system.files import MAX_JSON_BYTES, read_bytes, read_text
from npgpt.text.chat import TEMPLATE_FILES, load_chat_template, template_files
from npgpt.text.tokenizer_files import json_object, tokenizer_origin

logger = logging.getLogger(__name__)

_SAME_NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "no_repeat_ngram_size")
_KEYWORDS = {name: name for name in _SAME_NAMES} | {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
_NOT_IMPLEMENTED = {  # with the value at which each does nothing
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "min_length", "mirostat", "xtc_probability"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("penalty_last_n", "sequence")),
}


def with_tokenizer(files: Mapping[str, bytes], tokenizer: str | os.PathLike[str]) -> dict[str, bytes]:
    """Return a model's metadata files with another's tokenizer. The chat template stays, if that one brings none."""
    store, file = find_files(tokenizer, tokenizer_only=True)
    new = store.contents(TOKENIZER_FILES)
    if file and file.endswith((".json", ".model")) and "config" not in file and file != "vocab.json":
        store.fetch([file])  # the tokenizer itself, whatever else is beside it
        new = {name: data for name, data in new.items() if name not in ("tokenizer.json", "merges.txt")}
        new[f"tokenizer{Path(file).suffix}"] = read_bytes(store.folder / file, MAX_JSON_BYTES, BadCheckpoint)
    if tokenizer_origin(new) is None:
        raise BadCheckpoint(
            f"{os.fspath(tokenizer)} has no tokenizer: expected tokenizer.json, vocab.json with merges.txt, "
            "or tokenizer.model"
        )
    if not load_chat_template(new).available:
        new |= template_files(files)
    return {name: data for name, data in files.items() if name not in TOKENIZER_FILES} | new


def with_chat_template(files: Mapping[str, bytes], file: str | os.PathLike[str]) -> dict[str, bytes]:
    """Return a model's metadata files with the template in a Jinja file, or in the "chat_template" of a JSON file."""
    path = Path(os.path.expanduser(file))
    if not os.path.isfile(path):
        raise InvalidRequest(f"chat_template must be the name of a file, and {os.fspath(file)!r:.200} is none")
    name = "chat_template.json" if path.suffix.lower() == ".json" else TEMPLATE_FILES["default"]
    data = read_text(path, MAX_JSON_BYTES).encode()
    try:
        chosen = template_files({name: data})
        if not chosen.get(TEMPLATE_FILES["default"], b"").strip():
            raise InvalidRequest(f"{path} holds no chat template")
        load_chat_template(chosen).check()
    except BadCheckpoint as error:
        raise InvalidRequest(f"{path}: {error}") from error
    return {name: data for name, data in files.items() if name not in TEMPLATE_FILES.values()} | chosen


def generation_defaults(files: Mapping[str, bytes]) -> Options:
    """Read a model's own sampling settings, from generation_config.json or else an older config.json."""
    name = "generation_config.json" if "generation_config.json" in files else "config.json"
    config = json_object(files, name)
    defaults: dict[str, Any] = {ours: config[key] for key, ours in _KEYWORDS.items() if config.get(key) is not None}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    if defaults.get("top_k") == -1:  # vLLM's way to turn it off
        defaults["top_k"] = 0
    if unused := [key for key, idle in _NOT_IMPLEMENTED.items() if config.get(key) and config[key] != idle]:
        logger.warning("%s sets %s, which npgpt does not implement", name, ", ".join(unused))
    try:
        sampling_of(defaults)
        check_int("max_new_tokens", defaults.get("max_tokens", 0), 0)
    except InvalidRequest as error:
        raise BadCheckpoint(f"{name}: {error}") from error
    return cast(Options, defaults)
