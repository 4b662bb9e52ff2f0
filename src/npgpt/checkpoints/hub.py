"""Models on the Hugging Face Hub. A model that is whole in the cache needs neither the network nor huggingface_hub.

<cache>/models--owner--name/refs/<revision>        a commit
                            snapshots/<commit>/    the files that have been downloaded
                            trees/<commit>.json    every file's size, where huggingface_hub has kept them
                            npgpt/<commit>.json    the same, where we have
"""

import json
import logging
import os
import re
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from npgpt.checkpoints import hub_client, layout
from npgpt.checkpoints.index import is_file_name, parse_index
from npgpt.checkpoints.store import Store, list_files
from npgpt.checkpoints.tensor import is_count
from npgpt.errors import NpgptError
from npgpt.system.files import atomic_write, read_json, read_text
from npgpt.system.progress import progress_bar

log = logging.getLogger(__name__)

_PART = r"[A-Za-z0-9_][\w.-]{0,95}"
_MODEL = re.compile(rf"({_PART}(?:/{_PART})?)(?:/([^/\\:]+\.\w+))?", re.ASCII)
_REVISION = re.compile(r"\w[\w.+@=-]*(/\w[\w.+@=-]*)*")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def parse_id(model: str) -> tuple[str, str | None] | None:
    """The repository, and the file in it if the name is "owner/name/file"."""
    match = _MODEL.fullmatch(model)
    return (match[1], match[2]) if match and "--" not in match[1] and ".." not in match[1] else None


def cache_root() -> Path:
    home = os.getenv("HF_HOME") or os.path.join(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    root = os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(root))).absolute()


class HubStore(Store):
    """One commit of a repository. Making one downloads the small files that the cache lacks."""

    commit: str

    def __init__(self, repository: str, revision: str | None, file: str | None = None) -> None:
        revision = revision or "main"
        if len(revision) > 200 or not _REVISION.fullmatch(revision):
            raise NpgptError(f"revision {revision!r:.200} is no branch, tag or commit")
        self._repository, self._file = repository, file
        self._home = cache_root() / "--".join(("models", *repository.split("/")))
        ref = self._home / "refs" / revision
        cached = read_text(ref, 1024).strip() if os.path.isfile(ref) else revision
        self._here: dict[str, int] = {}
        if known := _COMMIT.fullmatch(cached):
            listing = self._kept_listing(cached)
            self._open(cached, listing)
            if not self.absent(self._small_files()) and (listing or self._looks_whole()):
                return
        try:
            self._open(*hub_client.describe(repository, cached if known else revision))
            self.fetch(self._small_files())
        except NpgptError as error:
            if not (layout.CONFIG in self._here or self._has_weights()):
                raise
            log.warning("going on with the files in the cache, which may not be all: %s", error)
            self.sizes = {
                name: size for name, size in self.sizes.items() if name in self._here or name not in self._small_files()
            }
            return
        notes = {self._home / "npgpt" / f"{self.commit}.json": json.dumps({"files": _as_tree(self.sizes)})}
        for path, text in (notes if known else notes | {ref: self.commit}).items():
            with suppress(OSError, NpgptError):  # a read-only cache only means asking again
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(path) as note:
                    note.write(text.encode())

    def _open(self, commit: str, listing: dict[str, int]) -> None:
        self.commit, self.folder = commit, self._home / "snapshots" / commit
        self._here = list_files(self.folder) if os.path.isdir(self.folder) else {}
        self.sizes = {name: size for name, size in listing.items() if is_file_name(name)} | self._here

    def _kept_listing(self, commit: str) -> dict[str, int]:
        for keeper in ("npgpt", "trees"):
            with suppress(NpgptError, KeyError, TypeError, AttributeError):
                files = read_json(self._home / keeper / f"{commit}.json")["files"]
                return {name: each["size"] for name, each in files.items() if is_count(each["size"])}
        return {}

    def _small_files(self) -> list[str]:
        spare = ("vocab.json", "merges.txt") if "tokenizer.json" in self.sizes else ()
        return [name for name in layout.wanted_first(self.sizes, self.weights()) if name not in spare]

    def weights(self) -> list[str]:
        """The same weights in a worse container win if they are in the cache."""
        if self._file:
            return [self._file]
        best, cached = layout.choose_weights(self.sizes), layout.choose_weights(self._here)
        return cached if {*best, *cached} <= {*layout.USUAL_WEIGHTS} and self._has_weights() else best

    def _has_weights(self) -> bool:
        names = [self._file] if self._file else layout.choose_weights(self._here)
        if not names or self.absent(names):
            return False
        path = self.folder / names[0]
        return path.suffix != ".json" or not self.absent(set(parse_index(read_json(path), path).values()))

    def _looks_whole(self) -> bool:
        """With no listing to go by, as in a cache that an older client filled."""
        described = layout.CONFIG in self._here and ("tokenizer.json" in self._here or "vocab.json" in self._here)
        return self._has_weights() and (described or str(self._file).endswith(".gguf"))

    def absent(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self._here]

    def fetch(self, names: Iterable[str], progress: bool = False) -> None:
        if not (absent := self.absent(names)):
            return
        total = sum(self.sizes[name] for name in absent)
        free = shutil.disk_usage(next(each for each in self.folder.parents if os.path.exists(each))).free
        if total > free:
            raise NpgptError(
                f"{self._repository} needs a download of {total / 1e9:.2f} GB, but {cache_root()} has "
                f"{free / 1e9:.2f} GB free: make room, or set HF_HUB_CACHE to another disk"
            )
        hub_client.resolve(self._repository, self.commit)  # fails at once when offline; a download retries for long
        with progress_bar(progress, "downloading", total, "B") as advance:
            for name in absent:
                hub_client.download(self._repository, self.commit, name, cache_root(), advance)
                self._here = list_files(self.folder) if os.path.isdir(self.folder) else {}
                if name not in self._here:
                    raise NpgptError(f"the Hub did not send {name} of {self._repository} at commit {self.commit}")

    def read(self, name: str, offset: int, count: int) -> bytes:
        if name in self._here:
            return super().read(name, offset, count)
        return hub_client.read_range(self._repository, self.commit, name, offset, count)

    def fingerprint(self, names: Collection[str]) -> str:
        return self.commit if self._file is None else f"{self.commit}-{self._file.encode().hex()}"


def _as_tree(sizes: dict[str, int]) -> dict[str, dict[str, int]]:
    return {name: {"size": size} for name, size in sizes.items()}
