"""Makes a quantised folder. The work goes on in a hidden folder beside it, from which a stopped job resumes."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from npgpt.binding import quantised_folder
from npgpt.binding.adapted import AdaptedSource
from npgpt.binding.heads import score_head_files
from npgpt.binding.memory import check_disk, check_quantiser_fits, quantised_bytes
from npgpt.binding.quantised_folder import draft_folder, lock_file
from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.source import Source
from npgpt.checkpoints.store import QUANTISED
from npgpt.errors import InvalidRequest, Unavailable
from npgpt.quantisation.calibration import sample_ids
from npgpt.quantisation.layerwise import Progress, quantise_stages
from npgpt.quantisation.recipe import Recipe
from npgpt.system.files import atomic_write, exclusive
from npgpt.weights.projection import Weights


def make_folder(
    spec: ModelSpec,
    recipe: Recipe,
    folder: Path,
    threads: int,
    progress: bool = False,
    check: Callable[[Path], None] = lambda _: None,
    **notes: str,
) -> None:
    """Quantise a model into `folder`. The caller holds its lock file.

    `check` raises if what is at `folder` must not be replaced. `notes` go into the manifest.
    """
    ids = sample_ids(spec, recipe.tokens, recipe.text_file)
    check_quantiser_fits(spec, recipe.quant, ids.size, recipe.gptq_span)
    draft = draft_folder(folder)
    progress_file = draft / f".{recipe.key(spec.source, ids)}.npz"
    resumed = _read_progress(progress_file)
    written = sum(file.stat().st_size for file in draft.glob("*"))  # it is either kept or removed
    check_disk(spec, quantised_bytes(spec, recipe.quant) - written, folder)
    if resumed is None:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()

    def write(weights: Weights, reached: Progress) -> None:
        quantised_folder.write_stage(draft / quantised_folder.stage_file(reached.stages - 1), weights)
        with atomic_write(progress_file) as file:
            np.savez(file, blocks=reached.stages - 1, x=reached.x, widened=reached.widened)

    quantise_stages(spec, recipe, resumed or Progress(0, ids), threads, progress, write)
    source = spec.source
    config = json.dumps(dict(source.config), indent=1).encode()
    for name, content in {**source.small_files, **score_head_files(source), "config.json": config}.items():
        with atomic_write(draft / name) as file:
            file.write(content)
    method = "thorough" if recipe.thorough else "quick"
    if isinstance(source, AdaptedSource):
        notes["adapter"] = _public_name(source.adapter)
        source = source.base
    quantised_folder.write_manifest(
        draft, precision=recipe.quant, method=method, source=_public_name(source), commit=source.commit, **notes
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
    if source.quantised:
        raise InvalidRequest(f"{source.name} is already quantised; start from the original model")
    if source.folder.resolve().is_relative_to(folder):
        raise InvalidRequest(f"{output} holds the model to be quantised: choose a new or empty folder")
    _check_replaceable(folder)
    if folder.exists() and (os.path.ismount(folder) or folder.samefile(".")):
        raise InvalidRequest(
            f"{folder} is a mount point or the current folder, which can't be replaced: "
            f"choose one inside it, such as {output / recipe.quant}"
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        with exclusive(lock_file(folder), wait=False, remove=True):
            make_folder(spec, recipe, folder, threads, progress, _check_replaceable)
    except BlockingIOError:
        raise Unavailable(f"another process is writing {output}") from None


def _check_replaceable(folder: Path) -> None:
    """Refuse to replace anything but an empty folder, or one of ours to which nothing was added."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InvalidRequest(f"{folder} is a file; quantize writes a folder")
    listed = quantised_folder.read_manifest(folder).get("files") if (folder / QUANTISED).is_file() else []
    ours = [QUANTISED, *listed] if isinstance(listed, list) else []
    if others := sorted(path.name for path in folder.iterdir() if path.name not in ours):
        raise InvalidRequest(
            f"{folder} holds {others[0]!r}, which quantize did not write: choose a new or empty folder"
        )


def _public_name(source: Source) -> str:
    """The model's name with no local path, since a folder may be shared."""
    return source.name if source.commit else Path(source.name).absolute().name


def _read_progress(file: Path) -> Progress | None:
    try:
        with np.load(file) as saved:
            return Progress(int(saved["blocks"]) + 1, saved["x"], int(saved["widened"]))
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        return None
