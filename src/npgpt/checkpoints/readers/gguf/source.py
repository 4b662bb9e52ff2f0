"""A model that is one GGUF file, or the parts of a split one."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from npgpt.checkpoints.readers.gguf.blocks import is_widened, open_tensor
from npgpt.checkpoints.readers.gguf.header import Header, TensorInfo, read_header
from npgpt.checkpoints.readers.gguf.settings import ROPE_TENSORS, GGUFSettings
from npgpt.checkpoints.readers.gguf.vocabulary import Vocabulary, has_vocabulary
from npgpt.checkpoints.source import Listed, Listing, Rename, Source
from npgpt.checkpoints.store import TOKENIZER_FILES, Store
from npgpt.checkpoints.tensor import MAX_TENSORS, LazyTensor, check_extents
from npgpt.errors import BadCheckpoint, NpgptError
from npgpt.system.caching import cached_property
from npgpt.text.tokenizer_files import POOLING

logger = logging.getLogger(__name__)

MAX_PARTS = 1000

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


class GGUFSource(Source):
    """`file` may be any part of a split file. Tensors have GGUF's names, and the config is bare."""

    gguf_settings: GGUFSettings

    def __init__(self, name: str, store: Store, file: str) -> None:
        self._parts = _read_parts(store, file)
        super().__init__(name, store, list(self._parts))
        self._holders = {tensor: part for part, header in self._parts.items() for tensor in header.entries}
        self._entries = {tensor: self._parts[part].entries[tensor] for tensor, part in self._holders.items()}
        first = self._weights[0]
        self._values = self._parts[first].settings
        self.gguf_settings = GGUFSettings(store.folder / first, Header(self._values, self._entries), self._read)
        self.config = {"model_type": self.gguf_settings.architecture}
        self._warned = False

    @cached_property
    def metadata_files(self) -> dict[str, bytes]:
        """Build the configs and tokenizer from the header."""
        vocabulary, files = self._vocabulary(), None
        with self._unless_tokenizer_is_beside():
            files = vocabulary and vocabulary.files()
        return (files or self._store.contents(TOKENIZER_FILES)) | self._configs(vocabulary)

    def configs(self) -> dict[str, bytes]:
        return self._configs(self._vocabulary())

    def tensors(self, progress: bool = False, rename: Rename = dict) -> dict[str, LazyTensor]:
        tensors = rename(self._table())  # which may refuse them before the download
        self._store.fetch(self._parts, progress)
        widened = [entry for entry in self._entries.values() if is_widened(entry)]
        if widened and not self._warned:
            self._warned = True
            logger.warning(
                "%s: widening to float16 the %s weights (%d of %d tensors), which no packed format of npgpt holds: "
                "they take several times their size in memory, and are read as much more slowly",
                self.name,
                ", ".join(sorted({entry.kind for entry in widened})),
                len(widened),
                len(self._entries),
            )
        return tensors

    def listing(self, rename: Rename = dict) -> Listing:
        size = sum(self._store.sizes[part] for part in self._parts)
        try:
            return Listing({name: Listed.of(tensor) for name, tensor in rename(self._table()).items()}, [], size)
        except NpgptError as error:
            return Listing({}, [str(error)], size)

    def _unless_tokenizer_is_beside(self) -> AbstractContextManager[None]:
        """A vocabulary that can't be read is an error only if there is no other."""
        return suppress(NpgptError) if "tokenizer.json" in self._store.sizes else nullcontext()

    def _vocabulary(self) -> Vocabulary | None:
        with self._unless_tokenizer_is_beside():
            if has_vocabulary(self._values):
                return Vocabulary(self._values, self.gguf_settings.path)
        return None

    def _configs(self, vocabulary: Vocabulary | None) -> dict[str, bytes]:
        generation, recorded = self.gguf_settings.sampling(), self.gguf_settings.end_tokens
        if vocabulary and (others := [end for end in vocabulary.end_tokens() if end not in recorded]):
            generation["eos_token_id"] = recorded + others
        configs = {"generation_config.json": generation, POOLING: self.gguf_settings.pooling()}
        return {name: json.dumps(config, indent=2).encode() for name, config in configs.items() if config}

    def _read(self, tensor: str) -> bytes:
        part, entry = self._holders[tensor], self._entries[tensor]
        check_extents(self.folder / part, self._store.sizes[part], {tensor: entry})
        return self._store.read(part, entry.offset, entry.nbytes)

    def _table(self) -> dict[str, LazyTensor]:
        for part, header in self._parts.items():
            check_extents(self.folder / part, self._store.sizes[part], header.entries)
        tensors: dict[str, LazyTensor] = {}
        for name, entry in self._entries.items():
            path = self.folder / self._holders[name]
            for own, matrix in _by_expert(name, entry) if name not in ROPE_TENSORS else ():
                tensors[own] = open_tensor(path, name, matrix)
                if len(tensors) > MAX_TENSORS:
                    raise BadCheckpoint(f"{path} has more than {MAX_TENSORS:,} tensors, counting each expert's")
        return tensors


def _by_expert(name: str, entry: TensorInfo) -> Iterator[tuple[str, TensorInfo]]:
    """Cut a stack such as `ffn_up_exps.weight` into `ffn_up_exps.0.weight` and so on. Other tensors stay whole."""
    module, _, kind = name.rpartition(".")
    if not module.endswith("_exps") or len(entry.shape) < 2:
        yield name, entry
        return
    size = entry.nbytes // entry.shape[0]
    for n in range(entry.shape[0]):
        yield f"{module}.{n}.{kind}", TensorInfo(entry.kind, entry.shape[1:], entry.offset + n * size, size)


def _read_parts(store: Store, file: str) -> dict[str, Header]:
    """Read the header of each part of a file, in order, and check that they belong together."""

    def header_of(name: str) -> Header:
        return read_header(store.folder / name, store.sizes[name], partial(store.read, name))

    path, given, match = store.folder / file, header_of(file), _PART.fullmatch(file)
    count = given.settings.get("split.count", 0)
    if count in (0, 1):
        return {file: given}
    if type(count) is not int or not 1 < count <= MAX_PARTS:
        raise BadCheckpoint(f"{path} says that it is split in {count!r:.80} parts; npgpt reads at most {MAX_PARTS:,}")
    if not match or int(match[3]) != count or not 1 <= int(match[2]) <= count:
        raise BadCheckpoint(f"{path} is one of {count} parts, which must be named NAME-00001-of-{count:05}.gguf, ...")
    names = [f"{match[1]}-{number:05}-of-{count:05}{match[4]}" for number in range(1, count + 1)]
    if missing := [name for name in names if name not in store.sizes]:
        raise BadCheckpoint(f"{path} is split in {count} parts, and lacks {len(missing)}: {', '.join(missing[:5])}")

    total = given.settings.get("split.tensors.count")
    parts: dict[str, Header] = {}
    tensors: set[str] = set()
    for number, name in enumerate(names):
        header = given if name == file else header_of(name)
        for key, expected in {"split.no": number, "split.count": count, "split.tensors.count": total}.items():
            if (found := header.settings.get(key)) != expected:
                raise BadCheckpoint(
                    f"{store.folder / name} is misnamed, or part of another file: "
                    f"its {key} is {found!r:.80}, not {expected!r:.80}"
                )
        if repeated := tensors & header.entries.keys():
            raise BadCheckpoint(f"{store.folder / name} repeats the tensor {min(repeated)!r:.200} of an earlier part")
        tensors.update(header.entries)
        if len(tensors) > MAX_TENSORS:
            raise BadCheckpoint(f"the parts of {path} have more than {MAX_TENSORS:,} tensors")
        parts[name] = header._replace(settings={}) if number else header  # the first has the model's settings
    if len(tensors) != total:
        raise BadCheckpoint(f"the parts of {path} are mismatched: they hold {len(tensors)} tensors of {total!r:.80}")
    return parts
