"""Makes a quantised folder. The work goes on in a hidden folder beside it, from which a stopped job resumes."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from npgpt.backends.native.team import Team
from npgpt.backends.ops import Stage, Vector
from npgpt.backends.stages import last_matrix, weights_used
from npgpt.binding import memory, quantised_folder
from npgpt.binding.heads import head_files
from npgpt.binding.quantised_folder import folder_bytes, partial_folder, stage_file
from npgpt.binding.roles import roles
from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.source import Source
from npgpt.checkpoints.store import QUANTISED
from npgpt.errors import InvalidRequest, Unavailable
from npgpt.quantisation.calibration import Sample, take_sample
from npgpt.quantisation.layerwise import Progress, QuantisedStage, quantise_stages
from npgpt.quantisation.privacy import check_links, is_public
from npgpt.quantisation.recipe import Recipe, used_files
from npgpt.quantisation.validation import Validator, alternative_file
from npgpt.system.files import atomic_write, exclusive, lock_file
from npgpt.weights.format import FLOAT16
from npgpt.weights.projection import CacheCheck

_TABLE_BYTES = 1024


def make_folder(
    spec: ModelSpec,
    recipe: Recipe,
    folder: Path,
    threads: int,
    progress: bool = False,
    cached: bool = False,
    encoding: str | None = None,
    **notes: Any,
) -> None:
    """Quantise a model into `folder`. The caller holds its lock file.

    A `cached` one replaces whatever is there, and is no more readable than its source. Any other is compared with
    the source on held-out tokens. That and `notes` go into the manifest.
    """
    sample, effort = take_sample(spec, recipe, hold_out=not cached, encoding=encoding), recipe.effort
    memory.check_quantiser_fits(spec, recipe.quant, sample.calibration.size, effort.gptq_span, effort.optional_steps)
    unfinished = partial_folder(folder)
    progress_file = unfinished / f".{recipe.key(spec, *sample)}.npz"
    resumed = _read_progress(progress_file)
    reusable = folder_bytes(unfinished)  # a partial folder is kept or removed
    memory.check_disk(spec, _peak_bytes(spec, recipe, sample) - reusable, folder)
    if resumed is None:
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
    if is_private := cached and not is_public(spec, folder.parent, progress):
        unfinished.chmod(0o700)

    def write(stage: QuantisedStage) -> None:
        path = unfinished / stage_file(stage.progress.stages - 1)
        quantised_folder.write_stage(path, stage.weights)
        if stage.alternative:
            quantised_folder.write_stage(alternative_file(path), stage.alternative)
        with atomic_write(progress_file) as file:
            fields, verdict = stage.progress._asdict(), stage.progress.cache_check
            fields["cache_check"] = json.dumps(verdict and asdict(verdict))
            np.savez(file, **fields)

    with _in_background(write) as keep:
        end = quantise_stages(spec, recipe, resumed or Progress.start(sample), threads, progress, keep)
    if end.cache_check:
        notes["int8_cache"] = asdict(end.cache_check)
    if sample.held_out.size:
        with closing(Team(threads)) as team:
            validator = Validator(spec, recipe.quant, sample.held_out, end, team)
            notes |= validator.keep_best([unfinished / stage_file(number) for number in range(end.stages)])
    config = json.dumps(dict(spec.config), indent=1).encode()
    for name, content in {**used_files(spec), **head_files(spec), "config.json": config}.items():
        (unfinished / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(unfinished / name) as file:
            file.write(content)
    method = "thorough" if recipe.thorough else "quick"
    if spec.adapter:
        notes["adapter"] = _public_name(spec.adapter.source)
    quantised_folder.write_manifest(
        unfinished,
        threads,
        precision=recipe.quant,
        method=method,
        source=_public_name(spec.source),
        commit=spec.commit,
        **notes,
    )
    if is_private:
        for path in unfinished.rglob("*"):
            path.chmod(path.stat().st_mode & 0o700)
    replaced = unfinished.with_suffix(".npgpt-old")
    shutil.rmtree(replaced, ignore_errors=True)
    if folder.exists():
        if not cached:
            _check_replaceable(folder)  # again, for the job may have taken hours
        folder.rename(replaced)
    for leftover in unfinished.glob(".*"):  # last, so that a job which fails before this can resume
        leftover.unlink()
    unfinished.rename(folder)
    shutil.rmtree(replaced, ignore_errors=True)


@contextmanager
def _in_background(write: Callable[[QuantisedStage], None]) -> Iterator[Callable[[QuantisedStage], None]]:
    """Write each stage while the next is quantised. After a failure, no later one is written."""
    with ThreadPoolExecutor(1, "npgpt-write") as pool:
        last = pool.submit(lambda: None)

        def submit(stage: QuantisedStage) -> None:
            nonlocal last
            last.result()
            last = pool.submit(write, stage)

        yield submit
        last.result()


def _peak_bytes(spec: ModelSpec, recipe: Recipe, sample: Sample) -> int:
    """Count the most that the partial folder holds at once."""
    architecture, drafter = spec.architecture, spec.multi_token_head
    size = memory.quantised_bytes(spec, recipe.quant) + sum(map(len, used_files(spec).values()))
    size += memory.quantised_bytes(drafter, recipe.quant) if drafter else 0  # with the tables again, to be safe
    for each in weights_used(architecture):  # float32 vectors, and an entry in a file's table
        values = 2 * each.width if isinstance(each, Vector) else each.rows + 3 * each.inputs * (each.experts or 1)
        size += 4 * values + _TABLE_BYTES
    size += sum(FLOAT16.nbytes(each.rows, each.inputs) for each in roles(architecture).floats)
    size += memory.side_table_bytes(architecture, recipe.quant)
    rows = sample.calibration.size + sample.held_out.size + 2 * sample.for_cache.size
    if recipe.effort.optional_steps and sample.held_out.size:
        twice = [Stage(range(n, n + 1)) for n in range(architecture.dims.layers) if last_matrix(architecture, n)]
        twice += [Stage(head=True)] if architecture.output is architecture.tokens else []
        size += sum(memory.packed_bytes(architecture, recipe.quant, stage) for stage in twice)
        rows += sample.calibration.size
    return size + 2 * 4 * rows * memory.widest_rows(architecture)  # the resume file, and the one that replaces it


def quantise_to(
    spec: ModelSpec, recipe: Recipe, output: Path, threads: int, progress: bool = False, encoding: str | None = None
) -> None:
    """Make a folder where the user asked for one. `encoding` is that of the recipe's text file."""
    source, folder = spec.source, output.resolve()
    if source.quantised:
        raise InvalidRequest(f"{spec.name} is already quantised; start from the original model")
    if source.folder.resolve().is_relative_to(folder):
        raise InvalidRequest(f"{output} holds the model to be quantised: choose a new or empty folder")
    check_links(spec, used_files(spec))
    _check_replaceable(folder)
    if folder.exists() and (os.path.ismount(folder) or folder.samefile(".")):
        raise InvalidRequest(
            f"{folder} is a mount point or the current folder, which can't be replaced: "
            f"choose one inside it, such as {output / recipe.quant}"
        )
    try:
        with exclusive(lock_file(folder), wait=False, remove=True):
            make_folder(spec, recipe, folder, threads, progress, encoding=encoding)
    except BlockingIOError:
        raise Unavailable(f"another process is writing {output}") from None


def _check_replaceable(folder: Path) -> None:
    """Refuse to replace anything but an empty folder, or one of ours to which nothing was added."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InvalidRequest(f"{folder} is a file; quantize writes a folder")
    ours = [QUANTISED, *quantised_folder.read_manifest(folder)["files"]] if (folder / QUANTISED).is_file() else []
    expected = {folder / part for name in ours for part in (name, Path(name).parent)}
    if other := next((str(path.relative_to(folder)) for path in folder.rglob("*") if path not in expected), None):
        raise InvalidRequest(f"{folder} holds {other!r}, which quantize did not write: choose a new or empty folder")


def _public_name(source: Source) -> str:
    """The model's name with no local path, since a folder may be shared."""
    return source.name if source.commit else Path(source.name).absolute().name


def _read_progress(file: Path) -> Progress | None:
    try:
        with np.load(file) as saved:
            rows = saved["calibration"], saved["held_out"], saved["refitted"], saved["both_caches"]
            check = json.loads(saved["cache_check"].item())
            return Progress(int(saved["stages"]), *rows, int(saved["widened"]), check and CacheCheck(**check))
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        return None
