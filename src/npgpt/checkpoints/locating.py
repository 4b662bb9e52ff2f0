"""Finds a model by its name, and chooses the reader that its files need."""

import logging
import os
from pathlib import Path

from npgpt.checkpoints.folder import FolderSource
from npgpt.checkpoints.hub import HubStore, parse_id
from npgpt.checkpoints.readers.mixlab import MixlabSource, holds_config
from npgpt.checkpoints.readers.peft import ADAPTER_WEIGHTS, Adapter
from npgpt.checkpoints.readers.safetensors import read_table
from npgpt.checkpoints.readers.trainers import nanogpt_config
from npgpt.checkpoints.source import Source
from npgpt.checkpoints.store import ADAPTER_CONFIG, CONFIG, INT4_MAP, QUANTISED, Store, find_int4_map, weight_candidates
from npgpt.checkpoints.tensor import refuse_old_ggml
from npgpt.errors import BadCheckpoint, InvalidRequest, NpgptError
from npgpt.system.checks import check_choice
from npgpt.system.files import read_json_object

logger = logging.getLogger(__name__)


def locate(model: str | os.PathLike[str], revision: str | None = None, nibble_order: str | None = None) -> Source:
    """Find a folder, a file in one, or else a Hub model. Only metadata files are downloaded."""
    store, file = find_files(model, revision)
    return choose_reader(os.fspath(model), store, file, nibble_order)


def locate_with_adapter(
    model: str | os.PathLike[str],
    revision: str | None = None,
    nibble_order: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    adapter_revision: str | None = None,
) -> tuple[Source, Adapter | None]:
    """Find a base model and its adapter: the one that is given, the one that `model` is, or one among its files."""
    store, file = find_files(model, revision)
    name, given = os.fspath(model), None if adapter is None else locate_adapter(adapter, adapter_revision)
    if _is_adapter(store, file):
        if given:
            raise InvalidRequest(f"{name} is an adapter itself; give its base as the model, and one adapter")
        found = Adapter(name, store, file)
        return _locate_base(found, nibble_order), found
    base = choose_reader(name, store, file, nibble_order)
    if ADAPTER_CONFIG not in store.sizes or (given and given.folder.samefile(store.folder)):
        return base, given
    if given or file or CONFIG not in store.sizes or not any(each in store.sizes for each in ADAPTER_WEIGHTS):
        logger.warning("%s: the adapter that %s describes is not applied", name, store.folder / ADAPTER_CONFIG)
        return base, given
    logger.warning("%s: applying the adapter among its files, as transformers does; name the weight file not to", name)
    return base, Adapter(name, store)


def locate_adapter(adapter: str | os.PathLike[str], revision: str | None) -> Adapter:
    if not isinstance(adapter, str | os.PathLike) or not adapter:
        raise InvalidRequest(f"the adapter must be a Hub id or a path, not {adapter!r:.80}")
    store, file = find_files(adapter, revision)
    if file not in (None, ADAPTER_CONFIG, *ADAPTER_WEIGHTS):
        raise BadCheckpoint(
            f"{adapter} is no PEFT adapter: give a folder with {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS[0]}"
        )
    return Adapter(os.fspath(adapter), store, file)


def _is_adapter(store: Store, file: str | None) -> bool:
    if file is not None:
        return file in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)
    has_model = store.weights or weight_candidates(store.sizes)
    return ADAPTER_CONFIG in store.sizes and not has_model


def _locate_base(adapter: Adapter, nibble_order: str | None) -> Source:
    name, way_out = adapter.config.get("base_model_name_or_path"), "give the base as the model, and this as the adapter"
    if not isinstance(name, str) or not name:
        raise BadCheckpoint(f"the adapter {adapter.name} names no base model: {way_out}")
    try:
        return locate(name, adapter.config.get("revision") or None, nibble_order)
    except NpgptError as error:
        raise type(error)(
            f"the adapter {adapter.name} has the base {name!r:.200}, but {error}. Or {way_out}"
        ) from error


def find_files(
    model: str | os.PathLike[str], revision: str | None = None, *, tokenizer_only: bool = False
) -> tuple[Store, str | None]:
    """Find the folder that a name stands for, and the file in it, if it names one."""
    if not isinstance(model, str | os.PathLike) or not isinstance(name := os.fspath(model), str) or not name:
        what = "tokenizer" if tokenizer_only else "model"
        raise InvalidRequest(f"the {what} must be a Hub id or a path, not {model!r:.80}")
    if revision is not None and (not isinstance(revision, str) or not revision):
        raise InvalidRequest(f"revision must be a branch, tag or commit, not {revision!r:.80}")
    path = Path(os.path.expanduser(name) if name.startswith("~/") else name)
    if os.path.exists(path):
        if revision is not None:
            raise InvalidRequest(f"{name} is a local path, which has no revision: leave that out")
        path = path.absolute()
        if not (path.is_dir() or path.is_file()):
            raise BadCheckpoint(f"{name} is not a regular file")
        return (Store(path), None) if path.is_dir() else (Store(path.parent), path.name)
    hub_id = parse_id(name) if isinstance(model, str) else None
    if (
        hub_id is None
        or hub_id.repository.endswith((".json", ".safetensors", ".bin", ".pth"))
        or (hub_id.path and os.path.isdir(hub_id.repository))
    ):
        raise BadCheckpoint(f"{name!s:.300} does not exist: give a folder, a checkpoint file, or a Hub id (owner/name)")
    store = HubStore(hub_id, revision, tokenizer_only)
    return store, store.file


def choose_reader(name: str, store: Store, file: str | None, nibble_order: str | None) -> Source:
    """`file` is the weights, an index of them, or a JSON file that stands for its folder."""
    check_choice("nibble_order", nibble_order, (None, "low", "high"))
    int4_map = file if file and file.endswith(INT4_MAP) else find_int4_map(store.sizes)
    if nibble_order and not int4_map:
        logger.warning("%s has no %s, so nibble_order does not apply to it", name, INT4_MAP)
    describes = file is not None and file.endswith((".json", ".jsonc")) and not _is_index(store, file)
    weights = store.weights if file is None or describes else [file]
    if not weights and (choices := store.choices()) and (CONFIG not in store.sizes or choices[0].endswith(".gguf")):
        raise BadCheckpoint(f"{name} holds no single model: add to it a slash, and one of {', '.join(choices):.2000}")
    if QUANTISED in store.sizes and (file is None or file.startswith("npgpt")):
        return FolderSource(name, store, store.weights)
    magic = store.read(weights[0], 0, 4) if weights and not store.absent(weights[:1]) else b""
    if magic:
        refuse_old_ggml(magic, store.folder / weights[0])
    if weights and (weights[0].lower().endswith(".gguf") or magic == b"GGUF"):
        from npgpt.checkpoints.readers.gguf.source import GGUFSource

        return GGUFSource(name, store, weights[0])
    if int4_map:
        from npgpt.checkpoints.readers.per_tensor_int4 import Int4Source

        return Int4Source(name, store, weights, int4_map, nibble_order)
    if weights and _is_native_mixlab(store, weights[0]):
        return MixlabSource(name, store, weights, file if describes else None)
    is_lone_pickle = CONFIG not in store.sizes and weights and weights[0].endswith(".pt") and not store.absent(weights)
    return FolderSource(name, store, weights, nanogpt_config(store.folder / weights[0]) if is_lone_pickle else None)


def _is_index(store: Store, file: str) -> bool:
    try:
        return file.endswith(".index.json") or "weight_map" in read_json_object(store.folder / file)
    except NpgptError:
        return False


def _is_native_mixlab(store: Store, name: str) -> bool:
    try:
        table = read_table(store.folder / name)
    except NpgptError:  # not downloaded yet, another container, or damaged, which reading the tables will report
        return holds_config(store.folder / CONFIG)
    return "w0_embed" in table
