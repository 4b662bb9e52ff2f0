"""The sampling settings that a model's authors chose, which a caller may adopt."""

import logging
from collections.abc import Mapping
from typing import Any, cast

from npgpt.engine.request import Options, sampling_of
from npgpt.errors import BadCheckpoint, InvalidRequest
from npgpt.system.checks import check_int
from npgpt.text.tokenizer_files import json_object

logger = logging.getLogger(__name__)

_SAME_NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "no_repeat_ngram_size")
_KEYWORDS = {name: name for name in _SAME_NAMES} | {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
_NOT_IMPLEMENTED = {  # with the value at which each does nothing
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "min_length", "mirostat", "xtc_probability"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("penalty_last_n", "sequence")),
}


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
