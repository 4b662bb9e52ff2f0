"""The arguments of `load`, checked once. They can be sent to another process."""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import wraps
from inspect import signature
from typing import Literal, ParamSpec, Self, TypeVar

from npgpt.binding.memory import parse_size
from npgpt.binding.quantised_folder import QUANTS
from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.source import Source
from npgpt.errors import InvalidRequest
from npgpt.kernels.registry import CACHE_FORMATS
from npgpt.system.checks import check_bool, check_choice, check_int, short_repr
from npgpt.system.host import MAX_THREADS, default_threads
from npgpt.system.progress import Listener, reporting
from npgpt.system.sizes import size_in_bytes

BACKENDS = ("native", "numpy")

P = ParamSpec("P")
K = TypeVar("K", bound="SharedKeywords")
R = TypeVar("R")


@dataclass(frozen=True)
class SharedKeywords:
    """The arguments that text and speech models have in common."""

    model: str | os.PathLike[str]
    _: KW_ONLY
    quant: Literal["int8", "int4"] | None = None
    revision: str | None = None
    threads: int | None = None
    backend: Literal["native", "numpy"] = "native"
    kv_memory: int | str | None = None
    kv_cache: Literal["float32", "float16", "int8"] | None = None
    activations: Literal["auto", "float32"] = "auto"
    nibble_order: str | None = None
    progress: bool | Listener = False


@dataclass(frozen=True, kw_only=True)
class LoadKeywords(SharedKeywords):
    """The signature of `npgpt.load`."""

    prefix_memory: int | str | None = None
    prefix_dir: str | os.PathLike[str] | None = None
    prefix_disk: int | str = "8GiB"
    speculate: bool = True
    draft: str | os.PathLike[str] | None = None
    adapter: str | os.PathLike[str] | None = None
    adapters: Mapping[str, str | os.PathLike[str]] | None = None
    tokenizer: str | os.PathLike[str] | None = None
    chat_template: str | os.PathLike[str] | None = None
    model_defaults: bool = False


def with_signature(keywords: Callable[P, K]) -> Callable[[Callable[[K], R]], Callable[P, R]]:
    """Let a function of one dataclass be called with its fields, which `help` and editors then show.

    Where `progress` is a listener, that gets the function's progress, and the function itself sees False.
    """

    def decorate(function: Callable[[K], R]) -> Callable[P, R]:
        @wraps(function)
        def call(*arguments: P.args, **named: P.kwargs) -> R:
            given = keywords(*arguments, **named)
            if not callable(given.progress):
                return function(given)
            with reporting(given.progress):
                return function(replace(given, progress=False))

        vars(call)["__signature__"] = signature(keywords).replace(return_annotation=function.__annotations__["return"])
        return call

    return decorate


@dataclass(frozen=True, kw_only=True)
class LoadOptions(LoadKeywords):
    """The same, checked, with what bulk jobs and clusters set."""

    progress: bool = False  # whether to draw bars; `load` has given a function to `reporting`
    digest: str | None = None  # that the metadata files must have
    adapter_revision: str | None = None
    adapter_revisions: Mapping[str, str | None] = field(default_factory=dict)  # of `adapters`, by name
    engines: int = 1  # that share this machine's memory

    @classmethod
    def of(cls, keywords: SharedKeywords) -> Self:
        return cls(**{each.name: getattr(keywords, each.name) for each in fields(cls) if each.name in vars(keywords)})

    def __post_init__(self) -> None:
        check_choice("quant", self.quant, (None, *QUANTS))
        check_choice("backend", self.backend, BACKENDS)
        check_choice("kv_cache", self.kv_cache, (None, *CACHE_FORMATS))
        check_choice("activations", self.activations, ("auto", "float32"))
        check_bool("progress", self.progress)
        check_bool("speculate", self.speculate)
        check_bool("model_defaults", self.model_defaults)
        if not isinstance(self.chat_template, str | os.PathLike | None):
            raise InvalidRequest(f"chat_template must be the name of a file, not {short_repr(self.chat_template)}")
        if self.adapters is not None and not (
            isinstance(self.adapters, Mapping) and all(name and isinstance(name, str) for name in self.adapters)
        ):
            raise InvalidRequest(f"adapters must map names to folders or Hub ids, not {short_repr(self.adapters)}")
        if self.kv_memory is not None:
            parse_size(self.kv_memory)
        if self.prefix_dir == "" or not isinstance(self.prefix_dir, str | os.PathLike | None):
            raise InvalidRequest(f"prefix_dir must be the name of a folder, not {short_repr(self.prefix_dir)}")
        self.prefix_limits()
        if self.threads is not None:
            check_int("threads", self.threads, 1, MAX_THREADS)

    @property
    def thread_count(self) -> int:
        return int(self.threads or default_threads())

    def prefix_limits(self) -> tuple[int | None, int]:
        """The bytes that prefixes may take in memory, if that was given, and on disk."""
        memory = self.prefix_memory
        if memory is not None:
            memory = 0 if type(memory) is int and memory == 0 else size_in_bytes("prefix_memory", memory)
        return memory, check_int("prefix_disk", size_in_bytes("prefix_disk", self.prefix_disk), 1)

    def pinned(self, spec: ModelSpec) -> Self:
        """Options that give the same model from any working directory, and whatever is pushed to the Hub meanwhile."""
        pinned = replace(self, revision=spec.commit, digest=files_digest(spec.metadata_files))
        for name in ("draft", "tokenizer", "chat_template"):
            if (path := getattr(self, name)) is not None and os.path.exists(path):
                pinned = replace(pinned, **{name: os.path.abspath(path)})
        if self.prefix_dir is not None:
            pinned = replace(pinned, prefix_dir=os.path.abspath(os.path.expanduser(self.prefix_dir)))
        if spec.adapter:
            adapter = spec.adapter.source
            pinned = replace(pinned, adapter=_pinned_name(adapter), adapter_revision=adapter.commit)
        if named := {name: each.sources[-1] for name, each in spec.adapters.items()}:
            paths = {name: _pinned_name(each) for name, each in named.items()}
            pinned = replace(pinned, adapters=paths, adapter_revisions={name: named[name].commit for name in named})
        return replace(pinned, model=_pinned_name(spec.source))


def _pinned_name(source: Source) -> str:
    return source.name if source.commit else os.path.abspath(os.path.expanduser(source.name))


def files_digest(files: Mapping[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name, data in sorted(files.items()):
        digest.update(f"{name} {len(data)}\n".encode() + data)
    return digest.hexdigest()
