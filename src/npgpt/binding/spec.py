"""All that is known of a model before any weight is downloaded or read."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from npgpt.architectures import build_architecture
from npgpt.architectures.base import Architecture
from npgpt.binding.adapted import CODED, Adaptation
from npgpt.binding.experts import unstack
from npgpt.binding.heads import lacks_head
from npgpt.binding.text_files import with_adapter_files, with_chat_template, with_tokenizer
from npgpt.checkpoints.locating import locate_with_adapter
from npgpt.checkpoints.readers.peft import Adapter
from npgpt.checkpoints.source import Listing, Rename, Source, UnsupportedVocabulary
from npgpt.checkpoints.store import CONFIG
from npgpt.checkpoints.tensor import LazyTensor
from npgpt.system.caching import cached_property

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class ModelSpec:
    """A model in transformers' terms, whatever its files' format, with its adapter and the caller's overrides."""

    name: str  # as the caller gave it
    source: Source  # the files as their reader gives them; with an adapter, the base's
    config: Mapping[str, Any]
    architecture: Architecture
    rename: Rename  # from the reader's table to the tensors that the family names
    has_head: bool = True  # whether it can predict tokens
    adapter: Adaptation | None = None
    base: "ModelSpec | None" = None  # the same model without its adapter
    adapters: Mapping[str, "ModelSpec"] = field(default_factory=dict)  # the same model with each of its named adapters
    tokenizer: Name | None = None  # these two take the place of the model's own
    chat_template: Name | None = None

    @property
    def commit(self) -> str | None:
        return self.source.commit

    @property
    def sources(self) -> list[Source]:
        """The model's files, then its adapter's."""
        return [self.source, self.adapter.source] if self.adapter else [self.source]

    @cached_property
    def metadata_files(self) -> Mapping[str, bytes]:
        """The configs, tokenizer and chat template: the model's own, under its adapter's, under the caller's."""
        config = {CONFIG: json.dumps(dict(self.config), indent=2).encode()}
        try:
            files = config | dict(self.source.metadata_files)
        except UnsupportedVocabulary:
            if self.tokenizer is None:
                raise
            files = config | self.source.configs()
        if self.adapter:
            files = with_adapter_files(files, self.adapter.source.metadata_files) | config
        if self.tokenizer is not None:
            files = with_tokenizer(files, self.tokenizer)
        return files if self.chat_template is None else with_chat_template(files, self.chat_template)

    @cached_property
    def multi_token_head(self) -> "ModelSpec | None":
        """The same files as a network that guesses the token after the next, if they have one."""
        head = self.architecture.multi_token_head()
        names = self.listing().tensors if head and self.has_head else ()
        return replace(self, architecture=head) if head and any("mtp.fc." in name for name in names) else None

    def fingerprint(self) -> str:
        """Identify the published weights. The first call for local files reads them all."""
        return "+".join(source.fingerprint() for source in self.sources)

    def download_bytes(self) -> int:
        return sum(source.download_bytes() for source in self.sources)

    def is_coded(self) -> bool:
        """Whether another program quantised the weights. It downloads none."""
        return bool(self.source.packing) or any(each.dtype in CODED for each in self.listing().tensors.values())

    def tensors(self, progress: bool = False) -> Mapping[str, LazyTensor]:
        """Download the weights if need be, and read their tables. An adapter is merged as a tensor is read."""
        tensors = self.source.tensors(progress, self.rename)
        return self.adapter.merge(tensors, progress) if self.adapter else tensors

    def listing(self) -> Listing:
        """List the same tensors with no download. What is wrong with the files is not raised."""
        listing = self.source.listing(self.rename)
        return self.adapter.listing(listing, self.source.quantised) if self.adapter else listing


def open_spec(
    model: Name,
    revision: str | None = None,
    nibble_order: str | None = None,
    adapter: Name | None = None,
    adapter_revision: str | None = None,
) -> ModelSpec:
    """Find a model and its adapter, and describe them."""
    source, peft = locate_with_adapter(model, revision, nibble_order, adapter, adapter_revision)
    return describe(os.fspath(model), source, peft)


def describe(name: str, source: Source, adapter: Adapter | None = None) -> ModelSpec:
    """Read the config, build the family, name the tensors, and fit the adapter to them."""
    if source.gguf_settings:
        from npgpt.binding.gguf import gguf_config, rename_gguf

        config = gguf_config(source.gguf_settings)
        architecture = build_architecture(config)
        base = ModelSpec(source.name, source, config, architecture, partial(rename_gguf, config, architecture))
    else:
        architecture = build_architecture(source.config)
        base = ModelSpec(source.name, source, source.config, architecture, partial(unstack, architecture))
    if adapter is None:
        return _with_its_head(base)
    fitted = Adaptation(adapter, base.name, base.config, architecture)
    adapted = replace(base, name=name, config=fitted.config, architecture=build_architecture(fitted.config))
    return _with_its_head(replace(adapted, adapter=fitted, base=_with_its_head(base)))


def _with_its_head(spec: ModelSpec) -> ModelSpec:
    """Where the files have no head, the embedding fills that place, and is never used there."""
    if not lacks_head(spec):
        return spec
    return replace(spec, architecture=spec.architecture.replace(output=spec.architecture.tokens), has_head=False)
