"""The models that `load(quant=...)` has quantised, one folder each. A hit does not import the quantiser."""

import hashlib
import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from npgpt.backends.ops import Stage
from npgpt.backends.stages import weights_used
from npgpt.binding.memory import check_quantiser_fits, quantised_bytes, side_table_bytes
from npgpt.binding.quantised_folder import folder_bytes, map_folder, partial_folder, read_manifest
from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.identity import identify, prune_records
from npgpt.checkpoints.source import Source
from npgpt.errors import NpgptError, WriteError
from npgpt.quantisation.recipe import Recipe
from npgpt.system.files import cache_home, exclusive, lock_file
from npgpt.system.sizes import size_in_bytes
from npgpt.weights.projection import Weights

logger = logging.getLogger(__name__)

DEFAULT_LIMIT = "32GB"

_SHARING_VIOLATION = 32  # Windows's error for a file that is in use


class CacheEntry(NamedTuple):
    folder: Path
    source: str
    precision: str
    bytes: int


def cache_folder() -> Path:
    return cache_home() / "quantised"


def entry_folder(spec: ModelSpec, quant: str) -> Path:
    return cache_folder() / Recipe(quant).key(spec)


def quantised_weights(spec: ModelSpec, quant: str, stage: Stage, threads: int, progress: bool) -> Weights:
    """Map a model's cached weights, quantising it first if they are not there."""
    recipe = Recipe(quant)
    folder = entry_folder(spec, quant)
    limit = size_in_bytes("NPGPT_CACHE_LIMIT", os.environ.get("NPGPT_CACHE_LIMIT") or DEFAULT_LIMIT)
    with suppress(NpgptError, OSError):  # absent or damaged
        weights = map_folder(folder, spec.architecture, stage, threads=threads)
        with suppress(OSError):
            os.utime(folder)  # which says when it was last used
        return weights
    from npgpt.quantisation.folder import make_folder

    try:
        with exclusive(lock_file(folder), remove=True):
            with suppress(NpgptError):  # another process may have made it meanwhile
                return map_folder(folder, spec.architecture, stage, threads=threads)
            origin = "+".join(map(_origin, spec.sources))
            notes: dict[str, Any] = {"origin": origin, "fingerprint": spec.fingerprint(), "paths": _local_paths(spec)}
            make_folder(spec, recipe, folder, threads, progress, cached=True, **notes)
            _evict(folder, limit)
            return map_folder(folder, spec.architecture, stage, threads=threads)
    except (OSError, WriteError) as error:
        shutil.rmtree(partial_folder(folder), ignore_errors=True)
        logger.warning("can't keep the quantised model in %s (%s); set NPGPT_CACHE", folder.parent, error)
    return _quantise_in_memory(spec, recipe, stage, threads, progress)


def _local_paths(spec: ModelSpec) -> list[str]:
    """The weight files that are not from the Hub. Without them, nothing can ask for the entry again."""
    local = (part for part in spec.sources if not part.commit)
    return sorted({str(part.folder / each.file) for part in local for each in part.listing().tensors.values()})


def _origin(source: Source) -> str:
    """Identify a checkpoint's place: a local path whatever is saved there, or one commit on the Hub."""
    place = f"{source.name}@{source.commit}" if source.commit else os.path.realpath(os.path.expanduser(source.name))
    return hashlib.sha256(os.fsencode(place)).hexdigest()[:20]


def _evict(current: Path, limit: int) -> None:
    """Delete outdated entries, then the least recently used until the cache is within its limit. `current` stays."""
    ours, found = read_manifest(current), entries()
    size = sum(entry.bytes for entry in found)
    others = [entry for entry in found if entry.folder != current]
    outdated = [entry for entry in others if _is_outdated(entry, ours)]
    for entry in sorted(others, key=lambda each: (each not in outdated, _last_used(each))):
        with suppress(OSError):
            if (entry in outdated or size > limit) and remove(entry):
                size -= entry.bytes
    remove_leftovers()


def _is_outdated(entry: CacheEntry, newest: Mapping[str, Any]) -> bool:
    """Whether an entry's checkpoint was deleted, or has other contents now, as in a training loop."""
    try:
        theirs = read_manifest(entry.folder)
        if not all(map(os.path.exists, theirs.get("paths", ()))):
            return True
    except (NpgptError, TypeError):
        return False
    place = "origin" if "origin" in theirs else "source"  # the first release wrote no origin
    is_same_model = all(theirs.get(key) == newest[key] for key in (place, "precision"))
    return is_same_model and theirs.get("fingerprint") != newest["fingerprint"]


def _last_used(entry: CacheEntry) -> int:
    identity = identify(entry.folder)
    return identity.mtime_ns if identity else 0


def remove_leftovers() -> None:
    """Delete the locks that nobody holds, and the records of folders that are gone."""
    for lock in cache_folder().glob(lock_file(Path("*")).name):
        with suppress(OSError), exclusive(lock, wait=False, remove=True):
            pass
    prune_records()


def _quantise_in_memory(spec: ModelSpec, recipe: Recipe, stage: Stage, threads: int, progress: bool) -> Weights:
    from npgpt.quantisation.calibration import take_sample
    from npgpt.quantisation.layerwise import Progress, QuantisedStage, quantise_stages

    sample, finished = take_sample(spec, recipe, hold_out=False), quantised_bytes(spec, recipe.quant, stage)
    finished += side_table_bytes(spec.architecture, recipe.quant) if stage.embed else 0
    check_quantiser_fits(spec, recipe.quant, sample.calibration.size, recipe.effort.gptq_span, kept=finished)
    kept = Weights(recipe.quant, quantised=True)
    wanted = {each.key for each in weights_used(spec.architecture, stage)}
    if stage.head and spec.multi_token_head:
        wanted |= {each.key for each in weights_used(spec.multi_token_head.architecture)}

    def keep(done: QuantisedStage) -> None:
        kept.projections |= {key: each for key, each in done.weights.projections.items() if key in wanted}
        kept.norms |= done.weights.norms

    kept.cache_check = quantise_stages(spec, recipe, Progress.start(sample), threads, progress, keep).cache_check
    return kept


def entries() -> list[CacheEntry]:
    """List the cache, with its unfinished and damaged entries."""
    found = []
    for folder in sorted(path for path in cache_folder().glob("*") if path.is_dir()):
        manifest = {"source": "(unfinished)", "precision": "-"}
        with suppress(NpgptError):
            manifest |= read_manifest(folder)
        with suppress(FileNotFoundError):  # being replaced
            name = "+".join(str(manifest[key]) for key in ("source", "adapter") if key in manifest)
            found.append(CacheEntry(folder, name, manifest["precision"], folder_bytes(folder)))
    return found


def remove(entry: CacheEntry) -> bool:
    """Delete an entry, unless another process is writing it or, on Windows, a model has it mapped.

    Elsewhere, such a model goes on working.
    """
    folder = entry.folder.with_name(entry.folder.name.lstrip(".").partition(".")[0])
    try:
        with exclusive(lock_file(folder), wait=False, remove=True):
            for file in entry.folder.iterdir():
                file.rename(file)  # fails where deleting would, so the entry stays whole
            shutil.rmtree(entry.folder)
    except OSError as error:
        if isinstance(error, BlockingIOError) or getattr(error, "winerror", None) == _SHARING_VIOLATION:
            return False
        raise
    return True
