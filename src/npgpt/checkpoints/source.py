"""A model's files, wherever they are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from npgpt.checkpoints.store import Store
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

    config: Mapping[str, Any]  # in transformers' terms; a GGUF file has `gguf_settings` instead
    quantised: bool = False  # whether it is a folder that npgpt has quantised
    packing: "Packing | None" = None  # of a GPTQ, AWQ or compressed-tensors checkpoint
    gguf_settings: "GGUFSettings | None" = None

    def __init__(self, name: str, store: Store, weights: list[str]) -> None:
        self.name = name  # as the user gave it
        self.folder = store.folder
        self.commit = store.commit  # on the Hub
        self._store = store
        self._weights = weights  # the files that hold tensors, and their index
        self._described_by: list[str] = []  # other files that decide what the weights are
        self._downloads = weights

    @cached_property
    @abstractmethod
    def metadata_files(self) -> Mapping[str, bytes]:
        """The config, tokenizer and chat template files by name. A config that the reader made is not among them."""

    def configs(self) -> dict[str, bytes]:
        """The metadata files that are made from the weights' header, whichever tokenizer is used."""
        return {}

    def fingerprint(self) -> str:
        """Identify the weights: by the Hub commit, or by the files and their digests, which are computed only once."""
        return self._store.fingerprint({*self._described_by, *self._weights})

    def check_unchanged(self) -> None:
        """Refuse to go on if the weights' files are no longer those that were there when the config was read."""
        self._store.check_unchanged(self._weights)

    def download_bytes(self) -> int:
        """Count the bytes that `tensors` would still have to download."""
        return sum(self._store.sizes[name] for name in self._store.absent(self._downloads))

    @abstractmethod
    def tensors(self, progress: bool = False, rename: Rename = dict) -> Mapping[str, LazyTensor]:
        """Download the weights if need be, and read and check their tables."""

    def module_tensors(self) -> Mapping[str, LazyTensor]:
        """The tensors that lie beside the network's files: Dense modules, or a quantised folder's heads."""
        return {}

    @abstractmethod
    def listing(self, rename: Rename = dict) -> Listing:
        """List the tensors without downloading or reading weights. What is wrong with the files is not raised."""
