"""The models that `load(quant=...)` has quantised: one folder each, in our stored format."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from npgpt.backends.census import weights_used
from npgpt.calibration.job import draft_folder, job_key, lock_file, make_folder, run_stages
from npgpt.calibration.room import check_room
from npgpt.calibration.sample import sample_ids
from npgpt.calibration.walk import Place, Recipe
from npgpt.errors import NpgptError, WriteError
from npgpt.folders import cache_home
from npgpt.formats.weights import Weights
from npgpt.loading import stored
from npgpt.loading.blueprint import Blueprint
from npgpt.loading.footprint import packed_bytes
from npgpt.locks import exclusive

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    folder: Path
    source: str
    precision: str
    bytes: int


def cache_folder() -> Path:
    return cache_home() / "quantised"


def quantised(blueprint: Blueprint, quant: str, layers: range | None, threads: int, progress: bool) -> Weights:
    recipe = Recipe(quant)
    folder = cache_folder() / job_key(blueprint, recipe)
    with suppress(NpgptError, OSError):  # absent or damaged
        return stored.map_folder(folder, blueprint.architecture, layers)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(lock_file(folder)):
            with suppress(NpgptError):  # another process may have made it meanwhile
                return stored.map_folder(folder, blueprint.architecture, layers)
            make_folder(blueprint, recipe, folder, threads, progress)
            return stored.map_folder(folder, blueprint.architecture, layers)
    except (OSError, WriteError) as error:
        shutil.rmtree(draft_folder(folder), ignore_errors=True)
        logger.warning("can't keep the quantised model in %s (%s); set NPGPT_CACHE", folder.parent, error)
    return _in_memory(blueprint, recipe, layers, threads, progress)


def _in_memory(blueprint: Blueprint, recipe: Recipe, layers: range | None, threads: int, progress: bool) -> Weights:
    ids, size = sample_ids(blueprint, recipe.tokens), packed_bytes(blueprint.architecture, recipe.quant, layers)
    check_room(blueprint, recipe, ids.size, size)
    kept = Weights(recipe.quant, quantised=True)
    wanted = {each.key for each in weights_used(blueprint.architecture, layers)}

    def keep(stage: int, weights: Weights, reached: Place) -> None:
        kept.projections |= {key: each.compacted() for key, each in weights.projections.items() if key in wanted}
        kept.norms |= weights.norms

    run_stages(blueprint, recipe, ids, None, threads, progress, keep)
    return kept


def entries() -> list[Entry]:
    """Unfinished and damaged ones too."""
    found = []
    for folder in sorted(path for path in cache_folder().glob("*") if path.is_dir()):
        manifest = {"source": "(unfinished)", "precision": "-"}
        with suppress(NpgptError):
            manifest |= stored.read_manifest(folder)
        with suppress(FileNotFoundError):  # being replaced
            size = sum(file.stat().st_size for file in folder.iterdir())
            found.append(Entry(folder, str(manifest["source"]), manifest["precision"], size))
    return found


def remove(entry: Entry) -> bool:
    """Unless a process is making it. Models that have it mapped go on working."""
    folder = entry.folder.with_name(entry.folder.name.lstrip(".").partition(".")[0])
    try:
        with exclusive(lock_file(folder), wait=False):
            shutil.rmtree(entry.folder)
    except BlockingIOError:
        return False
    return True
