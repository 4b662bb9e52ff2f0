"""The arguments of `load`, checked once. They can be sent to another process."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from npgpt.binding.adapted import AdaptedSource
from npgpt.binding.memory import parse_size
from npgpt.binding.quantised_folder import QUANTS
from npgpt.checkpoints.source import Source, UnsupportedVocabulary
from npgpt.checkpoints.store import CONFIG, POOLING_FILES
from npgpt.errors import InvalidRequest
from npgpt.kernels.registry import CACHE_FORMATS
from npgpt.loading.text_files import with_chat_template, with_tokenizer
from npgpt.system.checks import check_bool, check_choice, check_int, short_repr
from npgpt.system.host import MAX_THREADS, default_threads
from npgpt.text.tokenizer_files import TOOL_TEMPLATE

BACKENDS = ("native", "numpy")


@dataclass(frozen=True)
class LoadOptions:
    model: str | os.PathLike[str]
    quant: str | None = None
    revision: str | None = None
    threads: int | None = None
    backend: str = "native"
    kv_memory: int | str | None = None
    nibble_order: str | None = None
    progress: bool = False
    kv_cache: str | None = None
    speculate: bool = True
    draft: str | os.PathLike[str] | None = None
    adapter: str | os.PathLike[str] | None = None
    tokenizer: str | os.PathLike[str] | None = None
    chat_template: str | os.PathLike[str] | None = None
    model_defaults: bool = False
    activations: str = "auto"

    # Set by bulk jobs and clusters, and not by users.
    digest: str | None = None  # that the metadata files must have
    adapter_revision: str | None = None
    engines: int = 1  # that share this machine's memory

    def __post_init__(self) -> None:
        check_choice("quant", self.quant, (None, *QUANTS))
        check_choice("backend", self.backend, BACKENDS)
        check_choice("kv_cache", self.kv_cache, (None, *CACHE_FORMATS))
        check_choice("activations", self.activations, ("auto", "float32"))
        check_bool("speculate", self.speculate)
        check_bool("model_defaults", self.model_defaults)
        if not isinstance(self.chat_template, str | os.PathLike | None):
            raise InvalidRequest(f"chat_template must be the name of a file, not {short_repr(self.chat_template)}")
        if self.kv_memory is not None:
            parse_size(self.kv_memory)
        if self.threads is not None:
            check_int("threads", self.threads, 1, MAX_THREADS)

    @property
    def thread_count(self) -> int:
        return int(self.threads or default_threads())

    def metadata_files(self, source: Source) -> Mapping[str, bytes]:
        """The model's metadata files, with the tokenizer and the chat template that these options choose."""
        try:
            files = source.metadata_files
        except UnsupportedVocabulary:
            if self.tokenizer is None:
                raise
            files = source.configs() | {CONFIG: json.dumps(dict(source.config)).encode()}
        if self.tokenizer is not None:
            files = with_tokenizer(files, self.tokenizer)
        return files if self.chat_template is None else with_chat_template(files, self.chat_template)

    def pinned(self, source: Source) -> Self:
        """Options that give the same model from any working directory, and whatever is pushed to the Hub meanwhile."""
        pinned = replace(self, revision=source.commit, digest=metadata_files_digest(source))
        for name in ("draft", "tokenizer", "chat_template"):
            if (path := getattr(self, name)) is not None and os.path.exists(path):
                pinned = replace(pinned, **{name: os.path.abspath(path)})
        if isinstance(source, AdaptedSource):
            pinned = replace(pinned, adapter=_pinned_name(source.adapter), adapter_revision=source.adapter.commit)
            source = source.base
        return replace(pinned, model=_pinned_name(source))


def _pinned_name(source: Source) -> str:
    return source.name if source.commit else os.path.abspath(os.path.expanduser(source.name))


def metadata_files_digest(source: Source) -> str:
    """Hash the config, the tokenizer and the chat template, wherever they are kept.

    Stored jobs hold this digest, so it leaves out the files that npgpt has come to read since they began. A job's
    state covers those in other ways.
    """
    digest, from_header = hashlib.sha256(), source.configs().get("generation_config.json")
    for name, data in sorted(source.metadata_files.items()):
        if name not in (*POOLING_FILES, TOOL_TEMPLATE) and data != from_header:
            digest.update(f"{name} {len(data)}\n".encode() + data)
    return digest.hexdigest()
