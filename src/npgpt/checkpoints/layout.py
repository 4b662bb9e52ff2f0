"""Which of a folder's files matter, going by their names."""

from collections.abc import Collection
from fnmatch import fnmatchcase

CONFIG = "config.json"
QUANTISED = "npgpt.json"
INT4_MAP = "int4_metadata.json"
MIXLAB_MAP = "weight_map.json"
SPEAKERS = "speakers_xtts.pth"

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
SMALL_FILES = (CONFIG, "generation_config.json", QUANTISED, *TOKENIZER_FILES)
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".st", ".gguf")

USUAL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model.pth",
)
_AURALIS = ("gpt2_model.safetensors", "xtts-v2.safetensors")
_NOT_A_MODEL = ("training_args.bin", "optimizer.*", "scheduler.*", "rng_state*", "adapter_model.*", "*-of-[0-9]*")
_XTTS_EXTRAS = (SPEAKERS, "dvae.pth", "mel_stats.pth")


def choose_weights(names: Collection[str]) -> list[str]:
    """The files to read: one index, or containers. Empty if there is no clear choice."""
    if QUANTISED in names:
        return sorted(name for name in names if fnmatchcase(name, "npgpt-*.safetensors"))
    if int4_map(names) and len(marked := [name for name in candidates(names) if "int4" in name.lower()]) == 1:
        return marked
    for name in USUAL_WEIGHTS:
        if name in names:
            return [name]
    if parts := [name for name in _AURALIS if name in names]:
        return parts
    for suffix in (".safetensors.index.json", ".index.json", *WEIGHT_SUFFIXES):
        if found := [name for name in candidates(names) if name.endswith(suffix)]:
            return found if len(found) == 1 else []
    return []


def candidates(names: Collection[str]) -> list[str]:
    return sorted(
        name
        for name in names
        if name.endswith((".index.json", *WEIGHT_SUFFIXES))
        and not any(fnmatchcase(name, pattern) for pattern in (".*", *_NOT_A_MODEL, *_XTTS_EXTRAS))
    )


def int4_map(names: Collection[str]) -> str | None:
    found = sorted(name for name in names if name.endswith(INT4_MAP) and not name.startswith("."))
    return INT4_MAP if INT4_MAP in found else found[0] if len(found) == 1 else None


def wanted_first(names: Collection[str], weights: list[str]) -> list[str]:
    """The small files that describe a model, and the maps of its weights."""
    maps = [name for name in weights if name.endswith(".json")]
    return [name for name in (*SMALL_FILES, MIXLAB_MAP, int4_map(names), *maps) if name is not None and name in names]
