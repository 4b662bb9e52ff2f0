"""Finds what can draft for a model: the one that `draft=` names, if it fits, or else its own multi-token head."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from npgpt.architectures.base import linear
from npgpt.backends.cache_layout import CacheLayout, cache_format
from npgpt.backends.native.backend import NativeBackend
from npgpt.backends.ops import Stage
from npgpt.backends.stages import matrices_used, weights_used
from npgpt.binding.memory import weight_bytes
from npgpt.binding.published import PublishedWeights
from npgpt.binding.spec import ModelSpec, open_spec
from npgpt.checkpoints.source import UnsupportedVocabulary
from npgpt.engine.drafts.head import PAGES, HeadDrafter
from npgpt.errors import InvalidRequest
from npgpt.loading.options import LoadOptions
from npgpt.system.caching import cached_property
from npgpt.text.tokenizer import load_tokenizer
from npgpt.text.tokenizer_files import tokenizer_origin
from npgpt.weights.projection import Weights

logger = logging.getLogger(__name__)

# A head guesses among these alone. Ids are in order of frequency, and the rest cost much to read.
_COMMON_TOKENS = 98_304

LoadWeights = Callable[[ModelSpec, LoadOptions, Stage], Weights]


@dataclass(frozen=True)
class DraftSpec:
    """A draft model: how to load it, and what it adds to the main model's memory. Its weights are read on first use."""

    spec: ModelSpec
    options: LoadOptions
    weight_bytes: int
    load: LoadWeights

    @cached_property
    def weights(self) -> Weights:
        return self.load(self.spec, self.options, Stage.whole(self.spec.architecture.dims))

    @cached_property
    def layout(self) -> CacheLayout:
        format = cache_format(self.options.kv_cache, True, self.weights.cache_check)
        return CacheLayout.of(self.spec.architecture, format, kind="draft")


def open_draft(main: ModelSpec, options: LoadOptions, load: LoadWeights) -> DraftSpec | None:
    if options.draft is None or not options.speculate:
        return None
    if options.backend != "native":
        logger.warning("the %s backend does not speculate, so the draft model is not loaded", options.backend)
        return None
    spec = open_spec(options.draft)
    if spec.architecture.modality != "text":
        raise InvalidRequest(f"the draft model {spec.name} is a speech model; give a text model")
    for each in main, spec:
        if not each.has_head:
            raise InvalidRequest(f"{each.name} predicts no tokens, so it can't be a draft model or have one")
    if options.tokenizer is not None and not _has_tokenizer(spec):
        spec = replace(spec, tokenizer=options.tokenizer)
    if difference := _vocabulary_difference(main, spec, borrowed=options.tokenizer is not None):
        raise InvalidRequest(f"the draft model {spec.name} needs the vocabulary of {main.name}, but {difference}")
    own = replace(options, quant=None if spec.source.quantised else "int4")
    return DraftSpec(spec, own, weight_bytes(spec, own.quant), load)


def head_drafter(spec: ModelSpec, options: LoadOptions, main: NativeBackend) -> HeadDrafter | None:
    """Build the drafter of a model's multi-token head, if it has one. Quantised weights include the head's."""
    network, weights = spec.architecture.multi_token_head(), main.weights
    if network is None:
        return None
    projections, norms = dict(weights.projections), weights.norms
    if missing := [each for each in weights_used(network) if each.key not in projections and each.key not in norms]:
        if weights.quantised or not spec.multi_token_head:
            return None
        own = PublishedWeights(spec.multi_token_head, options.thread_count).read(missing)
        projections, norms = projections | own.projections, norms | own.norms
    if network.output.outputs > _COMMON_TOKENS:
        projections["common_tokens"] = projections[network.output.key].first_outputs(_COMMON_TOKENS)
        network = network.replace(output=linear("common_tokens", _COMMON_TOKENS, network.dims.width))
    weights = replace(weights, projections=projections, norms=norms)
    layout = CacheLayout.of(network, cache_format(options.kv_cache, True, None)).with_pages(PAGES)
    backend = NativeBackend(network, weights, Stage.whole(network.dims), layout, main.team, options.progress)
    read = {each.key for each in matrices_used(network)} - {network.tokens.key} | {network.output.key}
    return HeadDrafter(backend, sum(projections[key].nbytes for key in read) / main.weight_bytes)


def _has_tokenizer(spec: ModelSpec) -> bool:
    try:
        return tokenizer_origin(spec.metadata_files) is not None
    except UnsupportedVocabulary:
        return False


def _vocabulary_difference(main: ModelSpec, draft: ModelSpec, borrowed: bool) -> str | None:
    """Say how the two models' tokens differ, if they do. Their heads may have different numbers of spare rows.

    A `borrowed` tokenizer says nothing of how many tokens a model has.
    """
    files = main.metadata_files, draft.metadata_files
    if not borrowed and "tokenizer.json" in files[0] and files[0]["tokenizer.json"] == files[1].get("tokenizer.json"):
        return None
    ours, theirs = map(load_tokenizer, files)
    sizes = main.architecture.dims.vocab, draft.architecture.dims.vocab
    padding = max(128, sizes[0] // 100)  # without both tokenizers, the heads' sizes are all that there is to go by
    if ours and theirs:
        if not borrowed:
            padding = 0
            sizes = ours.vocab_size, theirs.vocab_size
        for token in range(min(ours.vocab_size, theirs.vocab_size)):
            if (expected := ours.token_bytes(token)) != (found := theirs.token_bytes(token)):
                return f"its token {token} is {found[:40]!r}, and not {expected[:40]!r}"
    return None if abs(sizes[0] - sizes[1]) <= padding else f"it has {sizes[1]:,} tokens, and not {sizes[0]:,}"
