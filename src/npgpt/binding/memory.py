"""Will it fit? What weights, the quantiser and the KV cache take, worked out before any weight is read."""

import logging
import math
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from npgpt.architectures.base import Architecture
from npgpt.backends.cache_layout import PAGE
from npgpt.backends.ops import Stage, smallest_stages
from npgpt.backends.stages import input_width, matrices_used
from npgpt.binding.names import count_parameters, our_name
from npgpt.binding.quantised_folder import QUANTS
from npgpt.binding.roles import roles
from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.source import Listing
from npgpt.errors import InvalidRequest, Unavailable, WriteError
from npgpt.kernels.library import MOST_COMPILERS
from npgpt.system.host import available_memory, default_threads, total_memory
from npgpt.system.sizes import size_in_bytes
from npgpt.weights.format import FLOAT_TYPES, FORMATS, INT4, INT8
from npgpt.weights.projection import Weights

logger = logging.getLogger(__name__)

MOST_WIDENED = 0.1  # the share of an int4 model's weights that may be int8
HELD_OUT_TOKENS = 2048  # at most

_WORKING_BYTES = 200_000_000  # kernels, buffers and the first cache pages
_LEAST_PAGE_COST = 4096 * PAGE  # backends reserve tables and scratch for each slot too, which can outweigh a tiny page
_SERVER_BYTES = 300_000_000  # a server's process without its weights, with what a first load leaves behind
_COMPILER_BYTES = 320_000_000  # each of the processes that compile kernels on a first start
_QUANTISER_SLACK = 1.3  # for temporaries, and the stage that is still being written
_OVERRIDE = "If the system reports too little, set NPGPT_MEMORY to what npgpt may use."


def in_units(size: float) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:,.1f} {unit}"


def parse_size(size: int | float | str) -> int:
    return size_in_bytes("kv_memory", size)


def packed_bytes(architecture: Architecture, format: str, stage: Stage | None = None) -> int:
    """The size of a stage's matrices in a format, without the side tables, of which little is ever in memory."""
    matrices = set(matrices_used(architecture, stage)) - roles(architecture).side_tables
    return int(math.fsum(_matrix_bytes(format, each.rows, each.inputs, bool(each.experts)) for each in matrices))


def side_table_bytes(architecture: Architecture, format: str) -> int:
    return int(sum(_matrix_bytes(format, each.rows, each.inputs) for each in roles(architecture).side_tables))


def quantised_bytes(spec: ModelSpec, quant: str, stage: Stage | None = None) -> int:
    """The same once npgpt has quantised them. Experts whose published codes are already as short stay as they are."""
    size = packed_bytes(spec.architecture, quant, stage)
    if not spec.architecture.dims.experts:
        return size
    published, target = (FORMATS[name] for name in published_formats(spec, spec.listing())), FORMATS[quant]
    kept = next((format for format in published if format.unrotated_codes), target)
    kept = kept if kept.is_as_short_as(target) else target
    stacks = [(each.rows, each.inputs) for each in matrices_used(spec.architecture, stage) if each.experts]
    return size + sum(kept.nbytes(*shape) - target.nbytes(*shape) for shape in stacks)


def bytes_per_weight(format: str) -> float:
    return _matrix_bytes(format, 256, 256) / 256**2


def _matrix_bytes(name: str, rows: int, columns: int, experts: bool = False) -> float:
    format = FORMATS[name]
    widened = MOST_WIDENED if format == INT4 and not experts else 0
    return (1 - widened) * format.nbytes(rows, columns) + widened * INT8.nbytes(rows, columns)


def published_bytes(spec: ModelSpec, listing: Listing, stage: Stage | None = None) -> int:
    """The size of a stage's matrices at the checkpoint's own precision."""
    shares = published_formats(spec, listing)
    return int(sum(share * packed_bytes(spec.architecture, format, stage) for format, share in shares.items()))


def published_formats(spec: ModelSpec, listing: Listing) -> dict[str, float]:
    """The share of the weights in each format, largest first. Where tables are unread, it is a guess."""
    architecture = spec.architecture
    counts = Counter[str]()
    for name, (_, shape, dtype) in listing.tensors.items():
        if shape and len(shape) == 2 and dtype and our_name(architecture, name):
            counts[dtype if dtype in FORMATS else "float32"] += math.prod(shape)
    if total := counts.total():
        return {format: count / total for format, count in counts.most_common()}
    claimed = str(spec.config.get("dtype") or spec.config.get("torch_dtype"))
    if listing.weight_bytes and not listing.problems:  # sizes are more truthful than configs
        wide = listing.weight_bytes > 3.5 * count_parameters(architecture)
        return {"float32" if wide else "bfloat16" if claimed == "bfloat16" else "float16": 1}
    return {claimed if claimed in FLOAT_TYPES else "float16": 1}


def weight_bytes(spec: ModelSpec, quant: str | None, stage: Stage | None = None) -> int:
    """What a stage's weights will take once they are loaded."""
    architecture = spec.architecture
    if spec.source.quantised:
        whole = packed_bytes(architecture, "int8") + side_table_bytes(architecture, "int8")
        return spec.listing().weight_bytes * packed_bytes(architecture, "int8", stage) // whole
    return quantised_bytes(spec, quant, stage) if quant else published_bytes(spec, spec.listing(), stage)


def memory_needed(weight_bytes: int) -> int:
    """What a process that is already running must still be able to take, to run weights of this size."""
    return weight_bytes + min(weight_bytes, _WORKING_BYTES)


def compilers_memory() -> int:
    """What the first start on this machine takes for a while, to compile its kernels."""
    return _COMPILER_BYTES * min(default_threads(), MOST_COMPILERS)


def process_memory(weight_bytes: int) -> int:
    """All that a server takes for weights of this size, at the peak of its first start. Its KV cache comes on top."""
    return weight_bytes + _SERVER_BYTES + compilers_memory()


def _fits(needed: int, what: str) -> bool:
    """Whether so much memory can be had. Warns if other programs would have to give way."""
    if needed <= (free := available_memory()):
        return True
    if fits := needed <= available_memory(under_pressure=True):
        message = "%s needs about %s of memory, and only %s is free, so other programs may slow down"
        logger.warning(message, what, in_units(needed), in_units(free))
    return fits


def check_weights_fit(spec: ModelSpec, quant: str | None, stage: Stage | None = None, draft_bytes: int = 0) -> None:
    """Refuse a model whose weights can't fit in memory beside its draft model's, and say what would."""

    def needs(quant: str | None) -> int:
        return memory_needed(weight_bytes(spec, quant, stage) + draft_bytes)

    if memory_needed(packed_bytes(spec.architecture, "float32", stage) + draft_bytes) <= available_memory():
        return  # the usual case, and it reads no tables
    if _fits(needed := needs(quant), spec.name):
        return
    precision, choices = f"with --quant {quant}" if quant else "at its own precision", list(QUANTS)
    if spec.source.quantised:
        precision, choices = "as it is quantised", []
    available = available_memory(under_pressure=True)
    if draft_bytes:
        precision += f", {in_units(draft_bytes)} of it for the draft model"
    fitting = [f"--quant {each} ({in_units(needs(each))})" for each in choices if needs(each) <= available]
    way_out = "Free some memory, or choose a smaller model."
    if fitting:
        way_out = f"It would fit with {' or '.join(fitting)}."
    elif choices and quant != "int4":
        way_out = f"Even --quant int4 would need {in_units(needs('int4'))}. {way_out}"
    raise Unavailable(
        f"{spec.name} needs about {in_units(needed)} of memory {precision}, "
        f"but only {in_units(available)} is available. {way_out} {_OVERRIDE}"
    )


def widest_rows(architecture: Architecture) -> int:
    """The most values that a token takes from one block to the next."""
    return max(input_width(architecture, stage) for stage in smallest_stages(architecture.dims))


def quantiser_bytes(
    architecture: Architecture,
    formats: Mapping[str, float],
    quant: str,
    tokens: int,
    gptq_span: int,
    refit: bool = False,
) -> int:
    """What quantising the largest stage takes. `formats` gives the share of the published weights in each."""
    width = widest_rows(architecture)

    def held(stage: Stage) -> float:
        matrices = set(matrices_used(architecture, stage)) - roles(architecture).side_tables
        copies = [*formats.items(), (quant, 2 if refit and stage.head else 1)]
        weights = sum(share * FORMATS[name].nbytes(m.rows, m.inputs) for m in matrices for name, share in copies)
        weights += side_table_bytes(architecture, quant) if stage.embed else 0  # as published, they are read in slabs
        inputs, widest = sum(m.inputs for m in matrices), max((m.inputs for m in matrices), default=0)
        span = min(widest, gptq_span)
        covariances = 4 * sum(matrix.inputs * min(matrix.inputs, span) for matrix in matrices)
        rows = 4 * tokens * width * (4 if refit else 2)
        rows += 4 * min(tokens, HELD_OUT_TOKENS) * width * 4  # with each KV cache, in and out
        solving = covariances + 24 * span**2  # GPTQ's feedback, and a Cholesky factor in the making
        if refit and stage.blocks:  # the last matrix's inputs, and three float copies of it
            solving += 4 * widest * (tokens + 3 * architecture.dims.width)
        return weights + rows + covariances + max(4 * tokens * inputs, solving)

    return int(_QUANTISER_SLACK * max(map(held, smallest_stages(architecture.dims))))


def check_quantiser_fits(
    spec: ModelSpec, quant: str, tokens: int, gptq_span: int, refit: bool = False, kept: int = 0
) -> None:
    """Refuse to quantise if a stage can't fit in memory, beside `kept` bytes of finished ones."""

    def needs(formats: Mapping[str, float]) -> int:
        return kept + quantiser_bytes(spec.architecture, formats, quant, tokens, gptq_span, refit) + _WORKING_BYTES

    if needs({"float32": 1}) <= available_memory():  # the usual case, and it reads no tables
        return
    if not _fits(needed := needs(published_formats(spec, spec.listing())), f"quantising {spec.name}"):
        available = available_memory(under_pressure=True)
        raise Unavailable(
            f"quantising {spec.name} needs about {in_units(needed)} of memory, but only {in_units(available)} is "
            f"available. Free some memory, {'try --fast, ' if refit else ''}"
            f"or run `npgpt quantize` on a larger machine and load the folder that it makes. {_OVERRIDE}"
        )


def check_disk(spec: ModelSpec, needed: int, folder: Path) -> None:
    """Refuse to quantise if `needed` bytes, and a download to the same disk, can't fit in `folder`."""
    existing = _nearest_existing(folder)
    if existing.stat().st_dev == _nearest_existing(spec.source.folder).stat().st_dev:
        needed += spec.download_bytes()
    if needed > (free := shutil.disk_usage(existing).free):
        raise WriteError(
            f"quantising {spec.name} needs about {in_units(needed)} of disk for {folder}, "
            f"but only {in_units(free)} is free"
        )


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def check_kv_fits(kv_memory: int | str | None) -> None:
    """Refuse a budget that this machine could never give."""
    if kv_memory is not None and (budget := parse_size(kv_memory)) > (total := total_memory()):
        raise InvalidRequest(
            f"kv_memory is {in_units(budget)}, but this process can have only {in_units(total)} of memory in all; "
            "lower it, or leave it out"
        )


def default_kv_memory(weights: Weights, engines: int = 1, draft_bytes: int = 0) -> int:
    """Half of the memory that the loaded weights leave, shared among the engines on this machine."""
    mapped = draft_bytes + (weights.nbytes if weights.mapped else 0)
    return available_memory(mapped=mapped, under_pressure=True) // (2 * engines)


def kv_budget(page_bytes: int, kv_memory: int | str | None, default: int) -> int:
    """The bytes that the KV cache may take: `kv_memory`, or else the default, less for a model with tiny pages.

    `page_bytes` is what the shortest sequence needs.
    """
    if kv_memory is None:
        return max(1, default // max(page_bytes, _LEAST_PAGE_COST)) * page_bytes
    if (budget := parse_size(kv_memory)) < page_bytes:
        raise InvalidRequest(f"kv_memory must be at least {page_bytes} bytes, which hold {PAGE} tokens of this model")
    return budget
