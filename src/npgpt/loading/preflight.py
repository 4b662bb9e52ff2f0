"""Refuses a model that can't fit, before any of its weights are downloaded or read."""

import shutil
from pathlib import Path

from npgpt.errors import NpgptError, WriteError
from npgpt.host import available_memory
from npgpt.loading.blueprint import Blueprint
from npgpt.loading.footprint import QUANTS, in_units, packed_bytes, stored_bytes
from npgpt.loading.stored import is_stored

_WORKING_BYTES = 200_000_000  # kernels, buffers and the first cache pages


def memory_needed(weight_bytes: int) -> int:
    return weight_bytes + min(weight_bytes, _WORKING_BYTES)


def check_fits(blueprint: Blueprint, quant: str | None, layers: range | None = None) -> None:
    if quant not in (None, *QUANTS):
        raise NpgptError(f"unknown quant {quant!r:.80}: choose {' or '.join(QUANTS)}")
    source, architecture = blueprint
    available = available_memory()

    def needs(format: str) -> int:
        return memory_needed(packed_bytes(architecture, format, layers))

    if needs("float32") <= available:  # the usual case, and it reads no tables
        return
    if is_stored(source):
        share = packed_bytes(architecture, "int8", layers) / packed_bytes(architecture, "int8")
        needed, precision = memory_needed(int(share * source.survey().weight_bytes)), "as it is quantised"
        choices = []
    else:
        needed = needs(quant) if quant else memory_needed(stored_bytes(blueprint, source.survey(), layers))
        precision, choices = f"with --quant {quant}" if quant else "at its own precision", list(QUANTS)
    if needed <= available:
        return
    fitting = [f"--quant {each} ({in_units(needs(each))})" for each in choices if needs(each) <= available]
    way_out = "Free some memory, or choose a smaller model."
    if fitting:
        way_out = f"It would fit with {' or '.join(fitting)}."
    elif choices and quant != "int4":
        way_out = f"Even --quant int4 would need {in_units(needs('int4'))}. {way_out}"
    raise NpgptError(
        f"{source.name} needs about {in_units(needed)} of memory {precision}, "
        f"but only {in_units(available)} is available. {way_out}"
    )


def check_disk(blueprint: Blueprint, needed: int, folder: Path) -> None:
    """That `needed` bytes of quantised weights fit in `folder`. A download alone checks its own room."""
    source, existing = blueprint.source, _nearest_existing(folder)
    if existing.stat().st_dev == _nearest_existing(source.folder).stat().st_dev:
        needed += source.download_bytes()
    if needed > (free := shutil.disk_usage(existing).free):
        raise WriteError(
            f"quantising {source.name} needs about {in_units(needed)} of disk for {folder}, "
            f"but only {in_units(free)} is free"
        )


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if each.exists())
