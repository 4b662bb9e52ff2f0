"""The steps of loading, from the top down: describe the model, then build its engine, its backend and its weights."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from npgpt.backends.cache_layout import CacheLayout, cache_format, sequence_bytes
from npgpt.backends.native.backend import NativeBackend
from npgpt.backends.native.draw import NativeDraw
from npgpt.backends.native.team import Team
from npgpt.backends.ops import Stage
from npgpt.backends.stages import weights_used
from npgpt.backends.step import Backend
from npgpt.binding import quantised_folder
from npgpt.binding.heads import read_head
from npgpt.binding.memory import check_kv_fits, check_weights_fit, default_kv_memory, kv_budget
from npgpt.binding.published import PublishedWeights
from npgpt.binding.spec import ModelSpec, open_spec
from npgpt.engine.drafts.lookup import LookupDrafter
from npgpt.engine.drafts.model import ModelDrafter
from npgpt.engine.drafts.speculator import Drafter, Speculator
from npgpt.engine.engine import Engine
from npgpt.errors import BadCheckpoint, InvalidRequest
from npgpt.loading.adapters import with_named_adapters
from npgpt.loading.defaults import generation_defaults
from npgpt.loading.draft import DraftSpec, head_drafter, open_draft
from npgpt.loading.options import LoadOptions, files_digest
from npgpt.loading.prefixes import open_prefixes
from npgpt.tasks.pooling import Pooler
from npgpt.tasks.prompts import Prompter
from npgpt.text.tokenizer import load_tokenizer
from npgpt.weights.projection import Weights

logger = logging.getLogger(__name__)

BuildBackend = Callable[[ModelSpec, LoadOptions, DraftSpec | None], Backend]


class Runtime(NamedTuple):
    """A loaded text model, as npgpt's own packages use it: the last two make requests, and `engine` runs them."""

    spec: ModelSpec
    engine: Engine
    prompter: Prompter
    pooler: Pooler


def load_text_model(options: LoadOptions, backend: BuildBackend | None = None) -> Runtime:
    """Describe a model, then load its weights, and meanwhile its tokenizer, on another thread."""
    spec = open_text_model(options)
    dims, files = spec.architecture.dims, spec.metadata_files
    defaults = generation_defaults(files) if options.model_defaults else None
    with ThreadPoolExecutor(1, "npgpt-tokenizer") as pool, ExitStack() as on_error:
        tokenizer = pool.submit(load_tokenizer, files)
        engine = on_error.enter_context(closing(build_engine(spec, options, backend)))
        prompter = Prompter(files, tokenizer.result(), engine.limits, defaults, spec.adapters)
        pooler = Pooler(files, prompter, engine.limits, partial(read_head, spec))
        on_error.pop_all()
    if options.tokenizer and prompter.tokenizer and prompter.tokenizer.vocab_size > dims.vocab:
        message = "the tokenizer %s has %d tokens, and the model only %d: a prompt with any other will be refused"
        logger.warning(message, options.tokenizer, prompter.tokenizer.vocab_size, dims.vocab)
    return Runtime(spec, engine, prompter, pooler)


def open_text_model(options: LoadOptions) -> ModelSpec:
    spec = open_model(options)
    if spec.architecture.modality != "text":
        raise InvalidRequest(f"{spec.name} is a speech model: use `npgpt speak`, or npgpt.load_speech()")
    return spec


def open_model(options: LoadOptions) -> ModelSpec:
    """Find a text or speech model, and describe it with the options' tokenizer, template and adapters."""
    spec = open_spec(options.model, options.revision, options.nibble_order, options.adapter, options.adapter_revision)
    spec = replace(spec, tokenizer=options.tokenizer, chat_template=options.chat_template)
    if options.digest is not None and options.digest != files_digest(spec.metadata_files):
        raise BadCheckpoint(f"the config or the tokenizer of {options.model} is not the one that the job began with")
    return with_named_adapters(spec, options)


def build_engine(spec: ModelSpec, options: LoadOptions, backend: BuildBackend | None = None) -> Engine:
    """Build the engine of any model. A pipeline brings a `backend` of its own."""
    dims, draft = spec.architecture.dims, open_draft(spec, options, load_weights)
    with ExitStack() as on_error:
        main = on_error.enter_context(closing((backend or build_backend)(spec, options, draft)))
        prefixes = open_prefixes(spec, options, main)
        if options.backend == "numpy":  # its bits depend on the rows in a step, so a draft could change an output
            engine = Engine(main, dims, has_head=spec.has_head, prefixes=prefixes)
        else:
            drafters: list[Drafter] = [LookupDrafter()]
            small, team = None, main.team if isinstance(main, NativeBackend) else None
            if draft:  # it runs in this process, on the main model's threads if those are here too
                network, layout = draft.spec.architecture, draft.layout.within(main.budget, dims.context, main.groups)
                whole, threads = Stage.whole(network.dims), team or Team(options.thread_count)
                small = NativeBackend(network, draft.weights, whole, layout, threads, options.progress)
                drafters.append(ModelDrafter(small, network.dims, small.weight_bytes / main.weight_bytes))
            elif options.speculate and isinstance(main, NativeBackend) and (head := head_drafter(spec, options, main)):
                drafters.append(head)
            speculator = Speculator(drafters) if options.speculate else None
            draw = NativeDraw(dims.vocab, team or Team(1), options.progress)
            engine = Engine(main, dims, draw, speculator, spec.has_head, small, prefixes)
        on_error.pop_all()
    return engine


def build_backend(
    spec: ModelSpec, options: LoadOptions, draft: DraftSpec | None = None, *, stage: Stage | None = None
) -> Backend:
    """Load a stage (by default, the whole model), with a KV cache that leaves room for a `draft` model."""
    network = spec.architecture
    stage = stage or Stage.whole(network.dims)
    draft_bytes = draft.weight_bytes if draft else 0
    check_kv_fits(options.kv_memory)
    weights = load_weights(spec, options, stage, draft_bytes)
    weights = replace(weights, float_activations=options.activations == "float32")
    layout = CacheLayout.of(network, cache_format(options.kv_cache, weights.quantised, weights.cache_check), stage)
    draft_groups = draft.layout.groups if draft else ()
    page_bytes = sequence_bytes([*layout.groups, *draft_groups], 1)
    budget = kv_budget(page_bytes, options.kv_memory, default_kv_memory(weights, options.engines, draft_bytes))
    layout = layout.within(budget, network.dims.context, draft_groups)
    if options.backend == "numpy":
        from npgpt.backends.numpy.backend import NumpyBackend

        return NumpyBackend(network, weights, stage, layout)
    return NativeBackend(network, weights, stage, layout, Team(options.thread_count), options.progress)


def load_weights(spec: ModelSpec, options: LoadOptions, stage: Stage, draft_bytes: int = 0) -> Weights:
    """Load a stage's weights. Its one adapter is merged into them, unless they are codes; named ones never are."""
    read = partial(_read_weights, options=options, stage=stage, draft_bytes=draft_bytes)
    if spec.adapters or (spec.base and (spec.source.quantised or (options.quant is None and spec.base.is_coded()))):
        from npgpt.binding.unmerged import load_named, load_unmerged

        return (load_named if spec.adapters else load_unmerged)(spec, stage, read, options.progress)
    return read(spec)


def _read_weights(spec: ModelSpec, options: LoadOptions, stage: Stage, draft_bytes: int) -> Weights:
    """Map a quantised folder, read weights as they were published, or quantise them and keep that for next time."""
    source, quant = spec.source, options.quant
    check_weights_fit(spec, quant, stage, draft_bytes)
    if source.quantised:
        precision = quantised_folder.read_manifest(source.folder)["precision"]
        if quant not in (None, precision):
            raise InvalidRequest(f"{source.name} is already {precision}; for {quant}, start from the original model")
        return quantised_folder.map_weights(spec, stage, options.progress, options.thread_count)
    if quant is None:
        published = PublishedWeights(spec, options.thread_count, options.progress)
        return published.read(weights_used(spec.architecture, stage), progress=options.progress)
    from npgpt.quantisation.cache import quantised_weights

    return quantised_weights(spec, quant, stage, options.thread_count, options.progress)
