"""The memory that a model's weights take, worked out without reading them."""

import math
from collections import Counter

from npgpt.architectures.base import Architecture
from npgpt.backends.census import weights_used
from npgpt.backends.ops import Linear
from npgpt.checkpoints.source import Survey
from npgpt.formats.floats import FLOAT_TYPES
from npgpt.formats.matrix import FORMATS
from npgpt.loading.binding import count_parameters, our_name
from npgpt.loading.blueprint import Blueprint

QUANTS = ("int8", "int4")
MOST_WIDENED = 0.1  # the share of an int4 model's weights that may be int8


def packed_bytes(architecture: Architecture, format: str, layers: range | None = None) -> int:
    matrices = (weight for weight in weights_used(architecture, layers) if isinstance(weight, Linear))
    return int(sum(_matrix_bytes(format, each.outputs, each.inputs) for each in matrices))


def bytes_per_weight(format: str) -> float:
    return _matrix_bytes(format, 256, 256) / 256**2


def _matrix_bytes(format: str, rows: int, columns: int) -> float:
    widened = MOST_WIDENED if format == "int4" else 0
    return (1 - widened) * FORMATS[format].nbytes(rows, columns) + widened * FORMATS["int8"].nbytes(rows, columns)


def stored_bytes(blueprint: Blueprint, survey: Survey, layers: range | None = None) -> int:
    """At the checkpoint's own precision."""
    shares = stored_formats(blueprint, survey)
    return int(sum(share * packed_bytes(blueprint.architecture, format, layers) for format, share in shares.items()))


def stored_formats(blueprint: Blueprint, survey: Survey) -> dict[str, float]:
    """The share of the weights in each format, largest first. Where tables are unread, it is a guess."""
    source, architecture = blueprint
    counts = Counter[str]()
    for name, (_, shape, dtype) in survey.tensors.items():
        if shape and len(shape) == 2 and dtype and our_name(architecture, name):
            counts[dtype if dtype in FORMATS else "float32"] += math.prod(shape)
    if total := counts.total():
        return {format: count / total for format, count in counts.most_common()}
    claimed = str(source.config.get("dtype") or source.config.get("torch_dtype"))
    if survey.weight_bytes and not survey.problems:  # sizes are more truthful than configs
        wide = survey.weight_bytes > 3.5 * count_parameters(architecture)
        return {"float32" if wide else "bfloat16" if claimed == "bfloat16" else "float16": 1}
    return {claimed if claimed in FLOAT_TYPES else "float16": 1}


def in_units(size: float) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:,.1f} {unit}"
