"""What a model is, whether it is whole, and what it needs. No weight is read or downloaded, unless asked."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from npgpt.architectures.base import Architecture
from npgpt.backends.cache_layout import PAGE, RECURRENT, CacheLayout, cache_format
from npgpt.binding import memory, quantised_folder
from npgpt.binding.memory import in_units, process_memory
from npgpt.binding.names import bind_tensors, count_parameters
from npgpt.binding.quantised_folder import QUANTS, HeldOut, HeldOutVectors, read_manifest
from npgpt.binding.roles import roles
from npgpt.binding.spec import ModelSpec, describe
from npgpt.checkpoints.locating import locate_with_adapter
from npgpt.checkpoints.maps import list_map
from npgpt.checkpoints.source import Listing
from npgpt.checkpoints.store import ADAPTER_CONFIG, CONFIG, QUANTISED, WEIGHT_SUFFIXES, list_files
from npgpt.errors import NpgptError
from npgpt.inspection.recognise import recognise
from npgpt.inspection.verify import verify_weights
from npgpt.quantisation.recipe import Recipe
from npgpt.system.checks import short_repr
from npgpt.system.host import available_memory
from npgpt.text.chat import load_chat_template
from npgpt.text.tokenizer import load_tokenizer
from npgpt.weights.format import FORMATS
from npgpt.weights.projection import CacheCheck

_PRECISIONS = ("float32", "float16", "int8", "int4")


@dataclass
class Report:
    """None stands for what the files don't tell."""

    model: str
    base: str | None = None  # of the adapter, if there is one
    adapter: str | None = None
    architecture: str | None = None
    layers: int | None = None
    parameters: int | None = None
    width: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    head_size: int | None = None
    vocab: int | None = None
    context_length: int | None = None
    precision: str | None = None
    quantised_with: str | None = None  # by another program
    held_out: HeldOut | HeldOutVectors | None = None  # as `npgpt quantize` measured it
    int8_cache: CacheCheck | None = None  # as the quantiser measured it, which was without any adapter
    verified: str | None = None  # what was read and found whole
    commit: str | None = None
    tokenizer: bool | None = None
    chat_template: bool | None = None
    tensors: int | None = None
    shards: int | None = None
    weight_bytes: int | None = None
    download_bytes: int | None = None
    # to serve it, first start included, by precision; "stored" is its own
    memory: dict[str, int] = field(default_factory=dict)
    kv_cache: str | None = None  # the default
    kv_bytes_per_token: int | None = None
    state_bytes: int | None = None  # of each running sequence, if the model has recurrent layers
    available_memory: int = field(default_factory=lambda: available_memory(under_pressure=True))
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def inspect_model(
    model: str,
    revision: str | None = None,
    nibble_order: str | None = None,
    adapter: str | None = None,
    verify: bool = False,
) -> Report:
    report, lone_map = Report(model), _map_without_config(Path(model))
    with _noting_problems(report):
        if lone_map is None or any(name.endswith(WEIGHT_SUFFIXES) for name in list_files(lone_map.parent)):
            source, peft = locate_with_adapter(model, revision, nibble_order, adapter)
            if peft:
                report.base, report.adapter = source.name, peft.name
            report.commit = source.commit
            report.quantised_with = str(source.packing) if source.packing else None
            if isinstance(family := source.config.get("model_type"), str):  # known even if it can't be built
                report.architecture = family
            _inspect_spec(report, spec := describe(model, source, peft))
            if verify and not report.problems:
                report.verified = verify_weights(spec)
    if lone_map and report.architecture is None:
        with _noting_problems(report):
            _inspect_map(report, list_map(lone_map))
    return report


@contextmanager
def _noting_problems(report: Report) -> Iterator[None]:
    try:
        yield
    except NpgptError as error:
        report.problems.append(str(error))


def _map_without_config(path: Path) -> Path | None:
    is_json = path.suffix == ".json" and path.name != ADAPTER_CONFIG and os.path.isfile(path)
    return path if is_json and not os.path.exists(path.with_name(CONFIG)) else None


def _inspect_spec(report: Report, spec: ModelSpec) -> None:
    report.architecture = spec.config["model_type"]
    architecture, dims = spec.architecture, spec.architecture.dims
    if not spec.has_head and dims.causal:
        report.notes.append("It has no head, so it can only embed or classify texts.")
    if spec.multi_token_head:
        report.notes.append("It has a multi-token head, which can guess ahead.")
    _note_sizes(report, architecture)
    report.heads, report.kv_heads, report.head_size = dims.heads, dims.kv_heads, dims.head_size
    listing, quantised = spec.listing(), spec.source.quantised
    _note_files(report, listing)
    report.download_bytes = spec.download_bytes()
    if quantised and not spec.adapter and (check := quantised_folder.cache_check(read_manifest(spec.source.folder))):
        report.int8_cache = check
        report.notes.append(str(check))
    _note_cache(report, CacheLayout.of(architecture, cache_format(None, quantised, report.int8_cache)))
    if architecture.modality == "text":
        with _noting_problems(report):
            files = spec.metadata_files
            report.tokenizer = load_tokenizer(files) is not None
            report.chat_template = load_chat_template(files).available
    if quantised:
        _inspect_quantised(report, spec.base or spec, listing)
        return
    formats = memory.published_formats(spec, listing)
    report.precision = FORMATS[next(iter(formats))].precision
    if coded := [name.upper() for name in formats if FORMATS[name].unrotated_codes]:
        report.quantised_with = report.quantised_with or ", ".join(coded)
    report.memory = {"stored": process_memory(memory.published_bytes(spec, listing)), **report.memory}
    for quant in QUANTS:  # a first load quantises, which for a model of few layers takes more than the result
        effort = Recipe(quant).effort
        quantising = memory.quantiser_bytes(architecture, formats, quant, effort.tokens, effort.gptq_span)
        most = max(memory.quantised_bytes(spec, quant), quantising - memory.compilers_memory())
        report.memory[quant] = process_memory(most)
    if listing.tensors:
        report.problems += bind_tensors(architecture, listing.tensors).problems
    is_checked = listing.tensors and all(each.shape is not None for each in listing.tensors.values())
    if not report.problems and not is_checked:
        report.notes.append("Some tensors can be checked only once their files are downloaded.")


def _note_cache(report: Report, layout: CacheLayout) -> None:
    if not layout.groups:
        report.notes.append("An encoder: it can only embed, rerank or classify texts, and keeps no KV cache.")
        return
    groups = [group for group in layout.groups if group.kind != RECURRENT]
    report.kv_cache, report.kv_bytes_per_token = layout.format.name, sum(each.page_bytes for each in groups) // PAGE
    if window := max(group.window for group in layout.groups):
        later = in_units(sum(group.page_bytes for group in groups if not group.window) // PAGE)
        report.notes.append(f"Past its window of {window:,} tokens, a token adds only {later} to the KV cache.")
    if (last := layout.groups[-1]).kind == RECURRENT:
        report.state_bytes = last.page_bytes * last.most_pages(1)
        report.notes.append(f"A running sequence also takes {in_units(report.state_bytes)} for its recurrent state.")


def _inspect_quantised(report: Report, spec: ModelSpec, listing: Listing) -> None:
    report.memory = {"stored": process_memory(memory.weight_bytes(spec, None))}
    folder = spec.source.folder
    manifest = read_manifest(folder)
    report.precision, report.held_out = manifest["precision"], quantised_folder.read_held_out(folder)
    if not report.download_bytes and not listing.problems:
        missing = sorted(set(manifest["files"]) - list_files(folder).keys())
        report.problems += [f"{folder} lacks {short_repr(name)}, which {QUANTISED} lists" for name in missing]
        quantised_folder.map_folder(folder, spec.architecture, verify=False)  # checks names and shapes only


def _inspect_map(report: Report, listing: Listing) -> None:
    _note_files(report, listing)
    found = recognise({name: each.shape for name, each in listing.tensors.items()})
    report.architecture, report.layers = found.family, found.architecture.dims.layers
    report.problems += found.problems
    report.notes.append("This is a map of weights with no config.json beside it: no weight file was checked.")
    if found.sized:
        _note_sizes(report, found.architecture)
    elif listing.weight_bytes and not any(name.endswith("_blocks") for name in listing.tensors):  # MXFP4 isn't 16-bit
        count = listing.weight_bytes / 2
        report.memory = {each: process_memory(int(count * memory.bytes_per_weight(each))) for each in _PRECISIONS}
        report.notes.append("Memory is estimated from the map's total size, taking the weights to be 16-bit.")


def _note_sizes(report: Report, architecture: Architecture) -> None:
    dims = architecture.dims
    report.layers, report.width, report.vocab = dims.layers, dims.width, dims.vocab
    report.context_length = (
        min(dims.context, architecture.positions.outputs) if architecture.positions else dims.context
    )
    report.parameters = count_parameters(architecture)
    report.memory = {each: process_memory(memory.packed_bytes(architecture, each)) for each in _PRECISIONS}
    if looked_up := sum(table.outputs * table.inputs for table in roles(architecture).side_tables):
        report.notes.append(f"{looked_up:,} of its parameters are only looked up, and stay on disk.")
    if architecture.modality == "speech":
        report.notes.append("A speech model, for `npgpt speak`. These figures are of its GPT alone.")


def _note_files(report: Report, listing: Listing) -> None:
    report.tensors, report.weight_bytes = len(listing.tensors) or None, listing.weight_bytes or None
    report.shards = len({each.file for each in listing.tensors.values() if each.file}) or None
    report.problems += listing.problems
