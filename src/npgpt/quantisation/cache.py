"""The models that `load(quant=...)` has quantised: one folder each, in our stored format."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from npgpt.backends.ops import weights_used
from npgpt.binding import packed_folder
from npgpt.binding.memory import packed_bytes
from npgpt.binding.spec import ModelSpec
from npgpt.errors import NpgptError, WriteError
from npgpt.quantisation.calibration import sample_ids
from npgpt.quantisation.folder import draft_folder, job_key, lock_file, make_folder, run_stages
from npgpt.quantisation.layerwise import Progress, Recipe
from npgpt.quantisation.room import check_room
from npgpt.system.files import cache_home, exclusive
from npgpt.weights.projection import Weights

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    folder: Path
    source: str
    precision: str
    bytes: int


def cache_folder() -> Path:
    return cache_home() / "quantised"


def quantised(spec: ModelSpec, quant: str, layers: range | None, threads: int, progress: bool) -> Weights:
    recipe = Recipe(quant)
    folder = cache_folder() / job_key(spec, recipe)
    with suppress(NpgptError, OSError):  # absent or damaged
        return packed_folder.map_folder(folder, spec.architecture, layers)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(lock_file(folder)):
            with suppress(NpgptError):  # another process may have made it meanwhile
                return packed_folder.map_folder(folder, spec.architecture, layers)
            make_folder(spec, recipe, folder, threads, progress)
            return packed_folder.map_folder(folder, spec.architecture, layers)
    except (OSError, WriteError) as error:
        shutil.rmtree(draft_folder(folder), ignore_errors=True)
        logger.warning("can't keep the quantised model in %s (%s); set NPGPT_CACHE", folder.parent, error)
    return _in_memory(spec, recipe, layers, threads, progress)


def _in_memory(spec: ModelSpec, recipe: Recipe, layers: range | None, threads: int, progress: bool) -> Weights:
    ids, size = sample_ids(spec, recipe.tokens), packed_bytes(spec.architecture, recipe.quant, layers)
    check_room(spec, recipe, ids.size, size)
    kept = Weights(recipe.quant, quantised=True)
    wanted = {each.key for each in weights_used(spec.architecture, layers)}

    def keep(stage: int, weights: Weights, reached: Progress) -> None:
        kept.projections |= {key: each.compacted() for key, each in weights.projections.items() if key in wanted}
        kept.norms |= weights.norms

    run_stages(spec, recipe, ids, None, threads, progress, keep)
    return kept


def entries() -> list[Entry]:
    """Unfinished and damaged ones too."""
    found = []
    for folder in sorted(path for path in cache_folder().glob("*") if path.is_dir()):
        manifest = {"source": "(unfinished)", "precision": "-"}
        with suppress(NpgptError):
            manifest |= packed_folder.read_manifest(folder)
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
