"""A model's folder: which of its files matter, going by their names, and reading them."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from npgpt.checkpoints.identity import check_unchanged, current_digests, identify
from npgpt.errors import BadCheckpoint
from npgpt.system.files import MAX_JSON_BYTES, read_bytes, read_json_object, reading, refuse_lfs_pointer
from npgpt.text.tokenizer_files import POOLING, SENTENCEPIECE_FILES, TOOL_TEMPLATE, tokenizer_origin

CONFIG = "config.json"
QUANTISED = "npgpt.json"
ADAPTER_CONFIG = "adapter_config.json"
INT4_MAP = "int4_metadata.json"
MIXLAB_MAP = "weight_map.json"
SPEAKERS = "speakers_xtts.pth"
HEADS = "npgpt_heads.safetensors"  # a quantised folder's; an older one has the next
SCORE_HEAD = "npgpt_score.json"
NESTED_POOLING = "1_Pooling/config.json"

CHAT_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", TOOL_TEMPLATE)
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    *SENTENCEPIECE_FILES,
    *CHAT_TEMPLATE_FILES,
)
DENSE_FOLDERS = ("2_Dense", "3_Dense", "4_Dense")
DENSE_WEIGHTS = tuple(f"{path}/{name}" for path in DENSE_FOLDERS for name in ("pytorch_model.bin", "model.safetensors"))
POOLING_FILES = (  # sentence-transformers'
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    NESTED_POOLING,
    POOLING,
    *(f"{path}/config.json" for path in DENSE_FOLDERS),
)
METADATA_FILES = (CONFIG, "generation_config.json", QUANTISED, SCORE_HEAD, *TOKENIZER_FILES, *POOLING_FILES)
NESTED_FILES = tuple(name for name in (*METADATA_FILES, *DENSE_WEIGHTS) if "/" in name)
_SETTINGS = (MIXLAB_MAP, ADAPTER_CONFIG, "quantize_config.json", "quant_config.json")  # of the weights
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".st", ".gguf")

USUAL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model.pth",
)
_AURALIS = ("gpt2_model.safetensors", "xtts-v2.safetensors")
_NOT_A_MODEL = ("training_args.bin", "optimizer.*", "scheduler.*", "rng_state*", "adapter_model.*", "*mmproj*")
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\..*)")
_XTTS_EXTRAS = (SPEAKERS, "dvae.pth", "mel_stats.pth")


def choose_weights(names: Collection[str]) -> list[str]:
    """Choose the files to read: one index, or containers. Empty if there is no clear choice."""
    if QUANTISED in names:
        return sorted(name for name in names if fnmatchcase(name, "npgpt-*.safetensors"))
    marked = [name for name in weight_candidates(names) if "int4" in name.lower()]
    if find_int4_map(names) and len(marked) == 1:
        return marked
    for name in USUAL_WEIGHTS:
        if name in names:
            return [name]
    if parts := [name for name in _AURALIS if name in names]:
        return parts
    for suffix in (".safetensors.index.json", ".index.json", *WEIGHT_SUFFIXES):
        if found := [name for name in weight_candidates(names) if name.endswith(suffix)]:
            return found if len(found) == 1 else []
    return []


def weight_candidates(names: Collection[str]) -> list[str]:
    """List the files that could each be a model's weights. A split GGUF counts as its first part."""
    unwanted = (".*", *_NOT_A_MODEL, *_XTTS_EXTRAS, *DENSE_WEIGHTS)
    candidates: dict[object, str] = {}
    for name in sorted(names):
        if name.endswith((".index.json", *WEIGHT_SUFFIXES)) and not any(fnmatchcase(name, each) for each in unwanted):
            if (shard := _SHARD.fullmatch(name)) is None:
                candidates[name] = name
            elif name.endswith(".gguf"):
                candidates.setdefault(shard.groups(), name)
    return list(candidates.values())


def find_int4_map(names: Collection[str]) -> str | None:
    found = sorted(name for name in names if name.endswith(INT4_MAP) and not name.startswith("."))
    return INT4_MAP if INT4_MAP in found else found[0] if len(found) == 1 else None


def descriptive_files(names: Collection[str], weights: list[str]) -> list[str]:
    """List the metadata files that describe a model, and the maps of its weights."""
    maps = [name for name in weights if name.endswith(".json")]
    wanted = (*METADATA_FILES, *_SETTINGS, find_int4_map(names), *maps)
    return [name for name in wanted if name is not None and name in names and not _is_spare(name, names)]


def _is_spare(name: str, names: Collection[str]) -> bool:
    """Whether a file is a SentencePiece model or a vocab.txt, and some other file defines the tokenizer."""
    return name in (*SENTENCEPIECE_FILES, "vocab.txt") and name != tokenizer_origin(names)


class Store:
    """A local folder. The Hub's store adds files that are yet to be downloaded."""

    commit: str | None = None

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sizes = list_files(folder)  # of every file, here or not
        self.weights = choose_weights(self.sizes)
        self._identities = {name: identify(folder / name) for name in self.sizes}

    def fetch(self, names: Iterable[str], progress: bool = False) -> None:
        """Download those of these files that are absent. In a local folder, check that they are unchanged."""
        self.check_unchanged(names)

    def check_unchanged(self, names: Iterable[str]) -> None:
        """Refuse files that have changed since the folder was listed, so that no model mixes two versions."""
        for name in names:
            check_unchanged(self.folder / name, self._identities.get(name))

    def absent(self, names: Iterable[str]) -> list[str]:
        """List those of these files that `fetch` would download."""
        return []

    def read(self, name: str, offset: int, count: int) -> bytes:
        """Read part of a file, or less at its end, without downloading all of it."""
        with reading(self.folder / name, BadCheckpoint) as file:
            file.seek(offset)
            return file.read(count)

    def contents(self, names: Iterable[str]) -> dict[str, bytes]:
        """Read those of these metadata files that are in the folder."""
        wanted = [name for name in names if name in self.sizes and not _is_spare(name, self.sizes)]
        here = [name for name in wanted if not self.absent([name])]
        files = {name: read_bytes(self.folder / name, MAX_JSON_BYTES, BadCheckpoint) for name in here}
        self.check_unchanged(files)
        for name, data in files.items():
            refuse_lfs_pointer(data, self.folder / name)
        return {POOLING if name == NESTED_POOLING else name: data for name, data in files.items()}

    def choices(self) -> list[str]:
        """List the models in a folder that is not one itself, by what would have to be added to its name."""
        return [name for name in weight_candidates(self.sizes) if name.endswith(".gguf")]

    def fingerprint(self, names: Collection[str]) -> str:
        """Hash these files' paths, sizes and times, and after an "@" their content. One that is missing is left out."""
        present = {name: identity for name in sorted(names) if (identity := self._identities.get(name))}
        places = "".join(
            f"{(self.folder / name).resolve()}\0{each.size}\0{each.mtime_ns}\0" for name, each in present.items()
        )
        digests = self._stated_digests()
        digests |= current_digests(self.folder, [name for name in present if not digests.get(name)])
        self.check_unchanged(present)
        content = str([digests[name] for name in present])
        return "@".join(hashlib.sha256(os.fsencode(text)).hexdigest()[:40] for text in (places, content))

    def _stated_digests(self) -> dict[str, str]:
        """Those in a quantised folder's manifest, to which a load holds the files."""
        stated = read_json_object(self.folder / QUANTISED).get("digests") if QUANTISED in self.sizes else None
        return stated if isinstance(stated, dict) else {}


def list_files(folder: Path) -> dict[str, int]:
    """Return the sizes of a folder's files, with the nested ones that matter.

    Only regular files count: reading a pipe with a model file's name would never end.
    """
    try:
        names = *os.listdir(folder), *NESTED_FILES
        return {name: os.path.getsize(folder / name) for name in names if os.path.isfile(folder / name)}
    except OSError as error:
        raise BadCheckpoint(f"can't read the folder {folder}: {error.strerror or error}") from error
