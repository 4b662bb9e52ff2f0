"""Makes a quantised folder. The work goes on in a hidden folder beside it, from which a stopped job resumes."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from npgpt.binding import packed_folder
from npgpt.binding.memory import check_disk, packed_bytes
from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.store import QUANTISED
from npgpt.errors import NpgptError
from npgpt.quantisation.calibration import sample_ids
from npgpt.quantisation.layerwise import LayerwiseQuantiser, Progress, Recipe
from npgpt.quantisation.room import check_room
from npgpt.system.files import atomic_write, exclusive
from npgpt.system.progress import progress_bar
from npgpt.weights.projection import Weights

METHOD = 1  # raise it when the same recipe comes to give other weights


def job_key(spec: ModelSpec, recipe: Recipe, ids: np.ndarray | None = None) -> str:
    source = spec.source
    facts = [source.fingerprint(), dict(source.config), recipe.quant, recipe.thorough, packed_folder.VERSION, METHOD]
    text = json.dumps([facts, None if ids is None else ids.tolist()], default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def run_stages(
    spec: ModelSpec,
    recipe: Recipe,
    ids: np.ndarray,
    place: Progress | None,
    threads: int,
    progress: bool,
    keep: Callable[[int, Weights, Progress], None],
) -> None:
    """`keep` gets each stage that is left after `place`: its number, its weights, and the place after it.

    Weights that it doesn't hold on to are freed before the next stage is read.
    """

    def hand_over(weights: Weights, reached: Progress) -> Progress:
        keep(reached.blocks, weights, reached)
        return reached

    layers = spec.architecture.dims.layers
    with (
        closing(LayerwiseQuantiser(spec, recipe, threads, progress)) as walk,
        progress_bar(progress, f"Quantising to {recipe.quant}", layers + 2, "layer") as advance,
    ):
        if place is None:
            place = hand_over(*walk.embedding(ids))
        advance(1 + place.blocks)
        while place.blocks < layers:
            place = hand_over(*walk.block(place))
            advance(1)
        keep(layers + 1, walk.head(place), place)


def make_folder(
    spec: ModelSpec,
    recipe: Recipe,
    folder: Path,
    threads: int,
    progress: bool = False,
    check: Callable[[Path], None] = lambda _: None,
) -> None:
    """The caller holds `lock_file(folder)`. `check` raises if what is at `folder` must not be replaced."""
    ids = sample_ids(spec, recipe.tokens, recipe.text_file)
    check_room(spec, recipe, ids.size)
    draft = draft_folder(folder)
    bookmark = draft / f".{job_key(spec, recipe, ids)}.npz"
    place = _read_place(bookmark)
    written = sum(file.stat().st_size for file in draft.glob("*"))  # it is either kept or removed
    check_disk(spec, packed_bytes(spec.architecture, recipe.quant) - written, folder)
    if place is None:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()

    def write(stage: int, weights: Weights, reached: Progress) -> None:
        packed_folder.write_stage(draft / packed_folder.stage_file(stage), weights)
        with atomic_write(bookmark) as file:
            np.savez(file, **reached._asdict())

    run_stages(spec, recipe, ids, place, threads, progress, write)
    source = spec.source
    config = json.dumps(dict(source.config), indent=1).encode()
    for name, content in (source.small_files() | {"config.json": config}).items():
        with atomic_write(draft / name) as file:
            file.write(content)
    method = "thorough" if recipe.thorough else "quick"
    packed_folder.write_manifest(
        draft, precision=recipe.quant, method=method, source=_public_name(spec), commit=source.commit
    )
    for leftover in draft.glob(".*"):
        leftover.unlink()
    replaced = draft.with_suffix(".npgpt-old")
    shutil.rmtree(replaced, ignore_errors=True)
    if folder.exists():
        check(folder)  # again, for the job may have taken hours
        folder.rename(replaced)
    draft.rename(folder)
    shutil.rmtree(replaced, ignore_errors=True)


def quantise_to(spec: ModelSpec, recipe: Recipe, output: Path, threads: int, progress: bool = False) -> None:
    """Make a folder where the user asked for one."""
    source, folder = spec.source, output.resolve()
    if packed_folder.is_stored(source):
        raise NpgptError(f"{source.name} is already quantised; start from the original model")
    if source.folder.resolve().is_relative_to(folder):
        raise NpgptError(f"{output} holds the model to be quantised: choose a new or empty folder")
    _check_replaceable(folder)
    if folder.exists() and (os.path.ismount(folder) or folder.samefile(".")):
        raise NpgptError(
            f"{folder} is a mount point or the current folder, which can't be replaced: "
            f"choose one inside it, such as {output / recipe.quant}"
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        with exclusive(lock_file(folder), wait=False, remove=True):
            make_folder(spec, recipe, folder, threads, progress, _check_replaceable)
    except BlockingIOError:
        raise NpgptError(f"another process is writing {output}") from None


def draft_folder(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.npgpt-draft")


def lock_file(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.npgpt-lock")


def _check_replaceable(folder: Path) -> None:
    """Only an empty folder, or one of ours to which nothing was added, may be replaced."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NpgptError(f"{folder} is a file; quantize writes a folder")
    listed = packed_folder.read_manifest(folder).get("files") if (folder / QUANTISED).is_file() else []
    ours = [QUANTISED, *listed] if isinstance(listed, list) else []
    if others := sorted(path.name for path in folder.iterdir() if path.name not in ours):
        raise NpgptError(f"{folder} holds {others[0]!r}, which quantize did not write: choose a new or empty folder")


def _public_name(spec: ModelSpec) -> str:
    """A folder may be shared, so it records no local path."""
    return spec.source.name if spec.source.commit else Path(spec.source.name).absolute().name


def _read_place(bookmark: Path) -> Progress | None:
    try:
        with np.load(bookmark) as saved:
            return Progress(int(saved["blocks"]), saved["x"], int(saved["widened"]))
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        return None
