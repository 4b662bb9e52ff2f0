"""A model as a config, some metadata files, and safetensors or torch files."""

from contextlib import suppress
from pathlib import Path
from posixpath import dirname
from typing import Any

from npgpt.checkpoints.maps import parse_index, parse_mixlab_map
from npgpt.checkpoints.readers.gptq_awq import SETTINGS_FILES, Packing, parse_packing
from npgpt.checkpoints.readers.safetensors import MAX_HEADER_BYTES, parse_header, read_table
from npgpt.checkpoints.readers.trainers import undo_trainer
from npgpt.checkpoints.source import Listed, Listing, Rename, Source
from npgpt.checkpoints.store import (
    CONFIG,
    DENSE_WEIGHTS,
    HEADS,
    METADATA_FILES,
    MIXLAB_MAP,
    QUANTISED,
    SPEAKERS,
    Store,
    weight_candidates,
)
from npgpt.checkpoints.tensor import LazyTensor, peek
from npgpt.errors import BadCheckpoint, NpgptError
from npgpt.system.caching import cached_property
from npgpt.system.files import read_json, read_json_object

Tensors = dict[str, LazyTensor]


class FolderSource(Source):
    def __init__(self, name: str, store: Store, weights: list[str], config: dict[str, Any] | None = None) -> None:
        """`weights` is one index, or containers, or empty. A reader's own `config` takes the place of config.json."""
        self._index: dict[str, str] = {}
        if weights and weights[0].endswith(".json"):
            self._index = parse_index(read_json(store.folder / weights[0]), store.folder / weights[0])
        self._files = sorted(set(self._index.values())) or weights
        super().__init__(name, store, [*weights, *self._files] if self._index else weights)
        self.quantised = QUANTISED in store.sizes
        self._modules = {f"{dirname(name)}.": name for name in DENSE_WEIGHTS if name in store.sizes}  # by prefix
        self._modules |= {"": HEADS} if HEADS in store.sizes else {}
        self._described_by = [CONFIG, *self._modules.values()]
        self._downloads = [name for name in (*self._files, *self._modules.values(), SPEAKERS) if name in store.sizes]
        self._metadata = [name for name in METADATA_FILES if name != CONFIG or config is None]
        self.config = self._read_config() if config is None else config

    def _read_config(self) -> dict[str, Any]:
        if CONFIG not in self._store.sizes:
            raise BadCheckpoint(f"{self.name} has no config.json: put the model's own in the folder with its weights")
        config = read_json_object(self.folder / CONFIG)
        self.packing = self._read_packing(config.pop("quantization_config", None))
        arguments = None if "model_type" in config else config.get("model_args")
        has_audio = isinstance(arguments, dict) and "gpt_num_audio_tokens" in arguments
        if has_audio or config.get("model") == "xtts" or config.get("model_type") == "xtts_gpt":
            config["model_type"] = "xtts"
        return config

    def _read_packing(self, settings: Any) -> Packing | None:
        """Read how another program quantised the weights. config.json's settings win over those of a file beside it."""
        if isinstance(settings, dict) and settings.get("quant_method") == "mxfp4":
            return None  # its tensors say so themselves, and only experts have them
        for name, method in SETTINGS_FILES.items():
            if name in self._store.sizes and isinstance(settings or {}, dict):
                self._described_by.append(name)
                settings = {"quant_method": method} | read_json_object(self.folder / name) | (settings or {})
        return parse_packing(settings, self.name) if settings else None

    @cached_property
    def metadata_files(self) -> dict[str, bytes]:
        return self._store.contents(self._metadata)

    def tensors(self, progress: bool = False, rename: Rename = dict) -> Tensors:
        if problems := self._missing_files():
            raise BadCheckpoint(problems[0])
        self._store.fetch(self._downloads, progress)
        tables = {name: self._read_table(self.folder / name) for name in self._files}
        self.check_unchanged()
        if problems := self._misplaced(tables):
            raise BadCheckpoint(problems[0])
        return rename(self._present(self._merge(tables)))

    def module_tensors(self) -> Tensors:
        self._store.fetch(self._modules.values())
        tables = {prefix: read_container(self.folder / file) for prefix, file in self._modules.items()}
        return {prefix + name: tensor for prefix, table in tables.items() for name, tensor in table.items()}

    def _read_table(self, path: Path) -> Tensors:
        """A hook that reads one weight file's table."""
        return read_container(path)

    def _present(self, tensors: Tensors) -> Tensors:
        """A hook that gives the stored tensors transformers' names and shapes."""
        if self.packing:
            return self.packing.present(tensors, conv1d=self.config.get("model_type") == "gpt2")
        if MIXLAB_MAP in self._store.sizes and self.config.get("model_type") == "gpt2":
            path = self.folder / MIXLAB_MAP
            for name, shape in parse_mixlab_map(read_json(path), path).items():
                found = list(tensors[name].shape) if name in tensors else "missing"
                if found != list(shape) and (name, found) != ("lm_head.weight", "missing"):
                    raise BadCheckpoint(f"{path} gives tensor {name!r:.200} as {list(shape)}, but it is {found}")
        return tensors

    def listing(self, rename: Rename = dict) -> Listing:
        problems = self._missing_files()
        tables: dict[str, Tensors] = {}
        existing = [name for name in self._files if name in self._store.sizes]
        reachable = True  # one wait for a Hub that doesn't answer is enough
        for name in existing:
            try:
                if not self._store.absent([name]):
                    tables[name] = self._read_table(self.folder / name)
                elif reachable and (header := self._remote_header(name)):
                    tables[name] = dict(parse_header(self.folder / name, self._store.sizes[name], header))
                else:
                    reachable = False
            except NpgptError as error:
                problems.append(str(error))
        problems += self._misplaced(tables)
        tensors = self._merge(tables)
        mixed = self.packing and len({scheme.bits for scheme in self.packing.schemes}) > 1
        if not problems and len(tables) == len(self._files):
            try:  # in a mix of widths, only a tensor's values tell a matrix's
                tensors = {} if mixed and self.download_bytes() else self._present(tensors)
            except NpgptError as error:
                problems.append(str(error))
        listed = {name: Listed(shard) for name, shard in self._index.items() if shard not in tables}
        listed |= {name: Listed.of(tensor) for name, tensor in tensors.items()}
        if self.packing and (problems or len(tables) < len(self._files)):
            listed = {}  # their stored names would match no architecture's
        try:
            listed = rename(listed)
        except NpgptError as error:
            listed, problems = {}, [*problems, str(error)]
        return Listing(listed, problems, sum(self._store.sizes[name] for name in existing))

    def _remote_header(self, name: str) -> bytes | None:
        with suppress(NpgptError):  # offline, the tensors just stay unknown
            if name.endswith(".safetensors"):
                length = int.from_bytes(self._store.read(name, 0, 8), "little")
                return self._store.read(name, 8, length) if 0 < length <= MAX_HEADER_BYTES else None
        return None

    def _missing_files(self) -> list[str]:
        if self._files:
            missing = (name for name in self._files if name not in self._store.sizes)
            return [f"{self.name}: shard {name}, which {self._weights[0]} names, is missing" for name in missing]
        if several := weight_candidates(self._store.sizes):
            return [f"{self.name} has several weight files ({', '.join(several):.600}): add one's name to the path"]
        return [
            f"{self.name} has no weights: expected model.safetensors, pytorch_model.bin, "
            "or shards with their .index.json"
        ]

    def _misplaced(self, tables: dict[str, Tensors]) -> list[str]:
        holders = {name: shard for shard, table in tables.items() for name in table}
        return [
            f"{self.name}: {self._weights[0]} puts tensor {name!r:.200} in {shard}, but it is "
            + (f"in {holders[name]}" if name in holders else "not there")
            for name, shard in self._index.items()
            if shard in tables and name not in tables[shard]
        ]

    def _merge(self, tables: dict[str, Tensors]) -> Tensors:
        """Join the shards' tables. Of two copies of a tensor, take the one that the index names, or else the first."""
        tensors: Tensors = {}
        for shard, table in tables.items():
            tensors |= {
                name: each for name, each in table.items() if name not in tensors or self._index.get(name) == shard
            }
        return undo_trainer(tensors, self.config)


def read_container(path: Path) -> Tensors:
    """Read the table of a safetensors or torch file, whatever its name."""
    start, _ = peek(path)
    if not start.startswith(b"PK\3\4") and (start[8:9] == b"{" or start[0] != 0x80):
        return dict(read_table(path))
    from npgpt.checkpoints.readers.torch import read_state_dict

    return read_state_dict(path)
