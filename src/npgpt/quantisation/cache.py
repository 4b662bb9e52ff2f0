"""The models that `load(quant=...)` has quantised, one folder each. A hit does not import the quantiser."""

import hashlib
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from npgpt.backends.ops import Stage, weights_used
from npgpt.binding.adapted import AdaptedSource
from npgpt.binding.memory import check_quantiser_fits, quantised_bytes
from npgpt.binding.quantised_folder import draft_folder, map_folder, read_manifest
from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.source import Source
from npgpt.errors import NpgptError, WriteError
from npgpt.quantisation.recipe import Recipe
from npgpt.system.files import cache_home, exclusive, lock_file
from npgpt.weights.projection import Weights

logger = logging.getLogger(__name__)

_SHARING_VIOLATION = 32  # Windows's error for a file that is in use


class CacheEntry(NamedTuple):
    folder: Path
    source: str
    precision: str
    bytes: int


def cache_folder() -> Path:
    return cache_home() / "quantised"


def entry_folder(source: Source, quant: str) -> Path:
    return cache_folder() / Recipe(quant).key(source)


def quantised_weights(spec: ModelSpec, quant: str, stage: Stage, threads: int, progress: bool) -> Weights:
    """Map a model's cached weights, quantising it first if they are not there."""
    recipe, folder = Recipe(quant), entry_folder(spec.source, quant)
    with suppress(NpgptError, OSError):  # absent or damaged
        return map_folder(folder, spec.architecture, stage)
    from npgpt.quantisation.folder import make_folder

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(lock_file(folder)):
            with suppress(NpgptError):  # another process may have made it meanwhile
                return map_folder(folder, spec.architecture, stage)
            origin = _origin(spec.source)
            make_folder(spec, recipe, folder, threads, progress, origin=origin)
            _remove_outdated(folder)
            return map_folder(folder, spec.architecture, stage)
    except (OSError, WriteError) as error:
        shutil.rmtree(draft_folder(folder), ignore_errors=True)
        logger.warning("can't keep the quantised model in %s (%s); set NPGPT_CACHE", folder.parent, error)
    return _quantise_in_memory(spec, recipe, stage, threads, progress)


def _origin(source: Source) -> str:
    """Identify a checkpoint's place: a local path whatever is saved there, or one commit on the Hub."""
    if isinstance(source, AdaptedSource):
        return f"{_origin(source.base)}+{_origin(source.adapter)}"
    place = f"{source.name}@{source.commit}" if source.commit else os.path.realpath(os.path.expanduser(source.name))
    return hashlib.sha256(os.fsencode(place)).hexdigest()[:20]


def _remove_outdated(current: Path) -> None:
    """Delete the entries for earlier contents of the same checkpoint, or a training loop would fill the disk."""
    ours = read_manifest(current)
    for entry in entries():
        with suppress(NpgptError, OSError):
            theirs = read_manifest(entry.folder)
            place = "origin" if "origin" in theirs else "source"  # the first release wrote no origin
            if all(theirs.get(key) == ours[key] for key in (place, "precision")) and entry.folder != current:
                remove(entry)


def _quantise_in_memory(spec: ModelSpec, recipe: Recipe, stage: Stage, threads: int, progress: bool) -> Weights:
    from npgpt.quantisation.calibration import take_sample
    from npgpt.quantisation.layerwise import Progress, QuantisedStage, quantise_stages

    sample, finished = take_sample(spec, recipe, hold_out=False), quantised_bytes(spec, recipe.quant, stage)
    check_quantiser_fits(spec, recipe.quant, sample.calibration.size, recipe.effort.gptq_span, kept=finished)
    kept = Weights(recipe.quant, quantised=True)
    wanted = {each.key for each in weights_used(spec.architecture, stage)}

    def keep(done: QuantisedStage) -> None:
        kept.projections |= {key: each for key, each in done.weights.projections.items() if key in wanted}
        kept.norms |= done.weights.norms

    quantise_stages(spec, recipe, Progress.start(sample), threads, progress, keep)
    return kept


def entries() -> list[CacheEntry]:
    """List the cache, with its unfinished and damaged entries."""
    found = []
    for folder in sorted(path for path in cache_folder().glob("*") if path.is_dir()):
        manifest = {"source": "(unfinished)", "precision": "-"}
        with suppress(NpgptError):
            manifest |= read_manifest(folder)
        with suppress(FileNotFoundError):  # being replaced
            size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
            name = "+".join(str(manifest[key]) for key in ("source", "adapter") if key in manifest)
            found.append(CacheEntry(folder, name, manifest["precision"], size))
    return found


def remove(entry: CacheEntry) -> bool:
    """Delete an entry, unless another process is writing it or, on Windows, a model has it mapped.

    Elsewhere, such a model goes on working.
    """
    folder = entry.folder.with_name(entry.folder.name.lstrip(".").partition(".")[0])
    try:
        with exclusive(lock_file(folder), wait=False):
            for file in entry.folder.iterdir():
                file.rename(file)  # fails where deleting would, so the entry stays whole
            shutil.rmtree(entry.folder)
    except OSError as error:
        if isinstance(error, BlockingIOError) or getattr(error, "winerror", None) == _SHARING_VIOLATION:
            return False
        raise
    return True
