"""A model that is one GGUF file."""

import json
import logging
from functools import cached_property, partial

from npgpt.checkpoints.gguf.blocks import is_widened, open_tensor
from npgpt.checkpoints.gguf.families import Family
from npgpt.checkpoints.gguf.header import read_header
from npgpt.checkpoints.gguf.vocabulary import has_vocabulary, tokenizer_files
from npgpt.checkpoints.source import Listed, Listing, Source
from npgpt.checkpoints.store import CONFIG, TOKENIZER_FILES, Store
from npgpt.checkpoints.tensor import LazyTensor, truncated
from npgpt.errors import BadCheckpoint, NpgptError

log = logging.getLogger(__name__)


class GGUFSource(Source):
    def __init__(self, name: str, store: Store, file: str) -> None:
        self.name, self.folder, self.commit = name, store.folder, store.commit
        self._store, self._file, self._path = store, file, store.folder / file
        self._header = read_header(self._path, store.sizes[file], partial(store.read, file))
        self._family = Family(self._path, self._header)
        self.config = self._family.config()
        self._warned = False

    @cached_property
    def small_files(self) -> dict[str, bytes]:
        """Build the config and tokenizer from the header. A tokenizer beside the file is used if that fails."""
        settings, files = self._header.settings, None
        try:
            files = tokenizer_files(settings, self._path) if has_vocabulary(settings) else None
        except NpgptError:
            if "tokenizer.json" not in self._store.sizes:
                raise
        files = files or self._store.contents(TOKENIZER_FILES)
        return files | {CONFIG: json.dumps(self.config, indent=2).encode()}

    def fingerprint(self) -> str:
        return self._store.fingerprint([self._file])

    def download_bytes(self) -> int:
        return sum(self._store.sizes[name] for name in self._store.absent([self._file]))

    def tensors(self, progress: bool = False) -> dict[str, LazyTensor]:
        tensors = self._presented()
        self._store.fetch([self._file], progress)
        widened = [entry for entry in self._header.entries.values() if is_widened(entry)]
        if widened and not self._warned:
            self._warned = True
            log.warning(
                "%s: widening to float16 the %s weights (%d of %d tensors), which no packed format of npgpt holds",
                self.name,
                ", ".join(sorted({entry.kind for entry in widened})),
                len(widened),
                len(tensors),
            )
        return tensors

    def listing(self) -> Listing:
        size = self._store.sizes[self._file]
        try:
            return Listing({name: Listed.of(tensor) for name, tensor in self._presented().items()}, [], size)
        except NpgptError as error:
            return Listing({}, [str(error)], size)

    def _presented(self) -> dict[str, LazyTensor]:
        entries, size = self._header.entries, self._store.sizes[self._file]
        end = 0
        for name, entry in sorted(entries.items(), key=lambda item: item[1].offset):
            if entry.offset < end:
                raise BadCheckpoint(f"{self._path} is damaged: tensor {name!r:.200} overlaps another")
            end = entry.offset + entry.nbytes
        if end > size:
            raise truncated(self._path, end, size)
        return dict(self._family.present(name, open_tensor(self._path, name, entry)) for name, entry in entries.items())
