"""A model's files, wherever they are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from npgpt.checkpoints.tensor import LazyTensor, Transposed
from npgpt.errors import BadCheckpoint
from npgpt.system.caching import cached_property

if TYPE_CHECKING:
    from npgpt.checkpoints.readers.gguf.settings import GGUFSettings
    from npgpt.checkpoints.readers.gptq_awq import Packing

Rename = Callable[[dict[str, Any]], dict[str, Any]]  # from one table of tensors, or of what is listed, to another


class UnsupportedVocabulary(BadCheckpoint):
    """A source's tokenizer is of a kind that npgpt can't build. Its weights may still be used with another."""


class Listed(NamedTuple):
    """What is known of a tensor before any weights are downloaded."""

    file: str
    shape: tuple[int, ...] | None = None
    dtype: str | None = None

    @classmethod
    def of(cls, tensor: LazyTensor) -> "Listed":
        stored = tensor.transposed() if isinstance(tensor, Transposed) else tensor
        return cls(tensor.file.name, tensor.shape, stored.dtype)


class Listing(NamedTuple):
    tensors: dict[str, Listed]  # by the names that `Source.tensors` gives; empty if only a download would tell
    problems: list[str]  # files that are missing or damaged, and tensors that aren't where the index puts them
    weight_bytes: int = 0  # of the weight files


class Source(ABC):
    """A model's config, metadata files and tensors. Making one reads or downloads only the metadata files.

    The weights wait for `tensors`. A source knows no family: what takes one to tell is the caller's `rename`.
    """

    name: str  # as the user gave it
    folder: Path  # holds the metadata files
    config: Mapping[str, Any]  # in transformers' terms; a GGUF file has `gguf_settings` instead
    commit: str | None  # on the Hub
    quantised: bool = False  # whether it is a folder that npgpt has quantised
    packing: "Packing | None" = None  # of a GPTQ, AWQ or compressed-tensors checkpoint
    gguf_settings: "GGUFSettings | None" = None

    @cached_property
    @abstractmethod
    def metadata_files(self) -> Mapping[str, bytes]:
        """The config, generation config, tokenizer and chat template files by name: read, or built from a header."""

    def configs(self) -> dict[str, bytes]:
        """The metadata files that are made from the weights' header, whichever tokenizer is used."""
        return {}

    @abstractmethod
    def fingerprint(self) -> str:
        """Identify the weights: by the Hub commit, or by the files and their digests, which are computed only once."""

    @abstractmethod
    def download_bytes(self) -> int:
        """Count the bytes that `tensors` would still have to download."""

    @abstractmethod
    def tensors(self, progress: bool = False, rename: Rename = dict) -> Mapping[str, LazyTensor]:
        """Download the weights if need be, and read and check their tables."""

    def module_tensors(self) -> Mapping[str, LazyTensor]:
        """The tensors that lie beside the network's files: Dense modules, or a quantised folder's heads."""
        return {}

    @abstractmethod
    def listing(self, rename: Rename = dict) -> Listing:
        """List the tensors without downloading or reading weights. What is wrong with the files is not raised."""
