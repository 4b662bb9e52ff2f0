"""The memory that a model's weights take, worked out without reading them."""

import math
import shutil
from collections import Counter
from pathlib import Path

from npgpt.architectures.base import Architecture
from npgpt.backends.ops import Linear, weights_used
from npgpt.binding.names import count_parameters, our_name
from npgpt.binding.packed_folder import QUANTS, is_stored
from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.source import Listing
from npgpt.errors import NpgptError, WriteError
from npgpt.system.host import available_memory
from npgpt.weights.floats import FLOAT_TYPES
from npgpt.weights.matrix import FORMATS

MOST_WIDENED = 0.1  # the share of an int4 model's weights that may be int8


def packed_bytes(architecture: Architecture, format: str, layers: range | None = None) -> int:
    matrices = (weight for weight in weights_used(architecture, layers) if isinstance(weight, Linear))
    return int(sum(_matrix_bytes(format, each.outputs, each.inputs) for each in matrices))


def bytes_per_weight(format: str) -> float:
    return _matrix_bytes(format, 256, 256) / 256**2


def _matrix_bytes(format: str, rows: int, columns: int) -> float:
    widened = MOST_WIDENED if format == "int4" else 0
    return (1 - widened) * FORMATS[format].nbytes(rows, columns) + widened * FORMATS["int8"].nbytes(rows, columns)


def published_bytes(spec: ModelSpec, listing: Listing, layers: range | None = None) -> int:
    """At the checkpoint's own precision."""
    shares = published_formats(spec, listing)
    return int(sum(share * packed_bytes(spec.architecture, format, layers) for format, share in shares.items()))


def published_formats(spec: ModelSpec, listing: Listing) -> dict[str, float]:
    """The share of the weights in each format, largest first. Where tables are unread, it is a guess."""
    source, architecture = spec
    counts = Counter[str]()
    for name, (_, shape, dtype) in listing.tensors.items():
        if shape and len(shape) == 2 and dtype and our_name(architecture, name):
            counts[dtype if dtype in FORMATS else "float32"] += math.prod(shape)
    if total := counts.total():
        return {format: count / total for format, count in counts.most_common()}
    claimed = str(source.config.get("dtype") or source.config.get("torch_dtype"))
    if listing.weight_bytes and not listing.problems:  # sizes are more truthful than configs
        wide = listing.weight_bytes > 3.5 * count_parameters(architecture)
        return {"float32" if wide else "bfloat16" if claimed == "bfloat16" else "float16": 1}
    return {claimed if claimed in FLOAT_TYPES else "float16": 1}


def in_units(size: float) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:,.1f} {unit}"


_WORKING_BYTES = 200_000_000  # kernels, buffers and the first cache pages


def memory_needed(weight_bytes: int) -> int:
    return weight_bytes + min(weight_bytes, _WORKING_BYTES)


def check_fits(spec: ModelSpec, quant: str | None, layers: range | None = None) -> None:
    if quant not in (None, *QUANTS):
        raise NpgptError(f"unknown quant {quant!r:.80}: choose {' or '.join(QUANTS)}")
    source, architecture = spec
    available = available_memory()

    def needs(format: str) -> int:
        return memory_needed(packed_bytes(architecture, format, layers))

    if needs("float32") <= available:  # the usual case, and it reads no tables
        return
    if is_stored(source):
        share = packed_bytes(architecture, "int8", layers) / packed_bytes(architecture, "int8")
        needed, precision = memory_needed(int(share * source.listing().weight_bytes)), "as it is quantised"
        choices = []
    else:
        needed = needs(quant) if quant else memory_needed(published_bytes(spec, source.listing(), layers))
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


def check_disk(spec: ModelSpec, needed: int, folder: Path) -> None:
    """That `needed` bytes of quantised weights fit in `folder`. A download alone checks its own room."""
    source, existing = spec.source, _nearest_existing(folder)
    if existing.stat().st_dev == _nearest_existing(source.folder).stat().st_dev:
        needed += source.download_bytes()
    if needed > (free := shutil.disk_usage(existing).free):
        raise WriteError(
            f"quantising {source.name} needs about {in_units(needed)} of disk for {folder}, "
            f"but only {in_units(free)} is free"
        )


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if each.exists())
