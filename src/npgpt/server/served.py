"""One model of the operator's table: its names and state, and how it is described, downloaded and loaded."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from npgpt.api.card import Capability, Card
from npgpt.backends.cache_layout import CacheLayout, cache_format, longest_sequence, sequence_bytes
from npgpt.binding.heads import can_rerank
from npgpt.binding.memory import memory_needed, parse_size, published_formats, weight_bytes
from npgpt.binding.names import count_parameters
from npgpt.binding.quantised_folder import read_manifest
from npgpt.binding.spec import ModelSpec, open_spec
from npgpt.checkpoints.hub_client import cache_only
from npgpt.checkpoints.source import Source
from npgpt.loading.load import load_text_model, open_model
from npgpt.loading.options import LoadOptions
from npgpt.model import Model
from npgpt.tasks.pooling import Pooling
from npgpt.text.chat import load_chat_template
from npgpt.text.infill import has_infill
from npgpt.text.tokenizer_files import POOLING
from npgpt.weights.format import FORMATS

if TYPE_CHECKING:
    from npgpt.speech import SpeechModel

_KV_SHARE = 4  # with several models, each one's KV cache may take one in so many of the bytes that its weights leave


@dataclass(eq=False)
class Served:
    names: tuple[str, ...]  # the first is listed. A request's `model` is only ever compared with these
    options: LoadOptions
    keep_alive: float = math.inf  # idle seconds, after which it is unloaded
    pooling: Pooling | None = None  # for embeddings, in place of the model's own
    load_speech: "Callable[[], SpeechModel] | None" = None  # for the case that it is a speech model
    speech_base: str | None = None  # the whole speech model, if this one is only its GPT
    load_pipeline: Callable[[], Model] | None = None  # if its weights are to be in other processes

    # `describe` sets these. A model that couldn't be found has no card.
    card: Card | None = None
    memory: int = 0  # the bytes that it counts as: its weights, its buffers, and the cache of one longest sequence
    to_download: list[Source] = field(default_factory=list)

    # The table's own.
    fetched: "Future[None] | None" = None  # its download, or the reason that it has no card
    loading: "asyncio.Task[None] | None" = None
    model: Any = None  # a Model or a SpeechModel, while it is loaded
    loads: int = 0
    users: int = 0  # requests that use it, or wait for its load
    clients: set[str] = field(default_factory=set)  # that have used it since it loaded
    idle_seconds: float = math.inf  # `keep_alive`, or what its only client asked for
    last_used: float = 0
    timer: asyncio.TimerHandle | None = None

    @property
    def adapters(self) -> tuple[str, ...]:
        return tuple(self.options.adapters or ())

    def describe(self, budget: int | None) -> None:
        """Find the model's files, and read no weight. `budget` is the memory that it shares with other models."""
        options = self.options
        spec = open_model(options)
        drafts = [open_spec(options.draft)] if options.draft else []
        needed = [spec, *spec.adapters.values(), *drafts]
        card = card_of(self.names[0], spec, options.quant)
        if "speech" in card.capabilities:  # its vocoder is no part of the architecture
            card = replace(card, weight_bytes=max(card.weight_bytes, spec.listing().weight_bytes))
            needed += [open_spec(self.speech_base)] if self.speech_base else []
        if budget is not None:  # a lone model's load downloads it
            self.to_download = [source for each in needed for source in each.sources]
        if not self.load_pipeline:
            self.memory = memory_needed(card.weight_bytes + sum(weight_bytes(each, "int4") for each in drafts))
            quantised = bool(options.quant or spec.source.quantised)
            layout = CacheLayout.of(spec.architecture, cache_format(options.kv_cache, quantised, None))
            if budget is not None and options.kv_memory is None:
                share = max((budget - self.memory) // _KV_SHARE, sequence_bytes(layout.groups, 1), 1)
                self.options = options = replace(options, kv_memory=share)
            if options.kv_memory is not None:
                longest = longest_sequence(layout.groups, parse_size(options.kv_memory), card.context)
                card = replace(card, context=longest)
            self.memory += sequence_bytes(layout.groups, card.context)
        self.card = card

    def download(self) -> None:
        sources, self.to_download = self.to_download, []  # they hold tokenizers' files
        for source in sources:
            if source.download_bytes():
                source.tensors(self.options.progress)

    def load(self) -> "Model | SpeechModel":
        """Load the model and run it once, so that no client waits for kernels to compile."""
        if self.load_speech and self.card and "speech" in self.card.capabilities:
            return self.load_speech()
        model = self.load_pipeline() if self.load_pipeline else Model(load_text_model(self.options))
        if model.runtime.spec.has_head:
            model.generate([0], max_tokens=1)
        return model

    def load_from_cache(self) -> "Model | SpeechModel":
        with cache_only("the server downloads only at its start; run `npgpt pull`, or start it again"):
            return self.load()


def card_of(name: str, spec: ModelSpec, quant: str | None = None) -> Card:
    dims, source = spec.architecture.dims, spec.source
    if source.quantised:
        quant = read_manifest(source.folder)["precision"]
    return Card(
        name,
        _capabilities(spec),
        family=spec.config.get("model_type", ""),
        format="gguf" if source.gguf_settings else "safetensors",
        precision=quant or FORMATS[next(iter(published_formats(spec, spec.listing())))].precision,
        parameters=count_parameters(spec.architecture),
        width=dims.width,
        context=dims.context,
        weight_bytes=weight_bytes(spec, quant),
        modified=source.folder.stat().st_mtime,
    )


def _capabilities(spec: ModelSpec) -> tuple[Capability, ...]:
    if spec.architecture.modality == "speech":
        return ("speech",)
    files = spec.metadata_files
    template, generates = load_chat_template(files), spec.has_head and POOLING not in files
    can: dict[Capability, bool] = {
        "completion": generates,
        "tools": generates and template.available,
        "thinking": generates and template.reasons,
        "insert": generates and has_infill(files),
        "embedding": POOLING in files,
        "rerank": POOLING not in files and can_rerank(spec),
    }
    return tuple(name for name, able in can.items() if able)
