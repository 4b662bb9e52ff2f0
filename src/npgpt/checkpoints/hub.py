"""Models on the Hugging Face Hub.

Only huggingface_hub writes to its cache. It takes a third of a second to import, so a model that is whole in the
cache is found here without it:

<cache>/models--owner--name/refs/<revision>        a commit
                            snapshots/<commit>/    the files that have been downloaded
                            trees/<commit>.json    the size of every file of the commit
"""

import logging
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from posixpath import basename, dirname, join
from typing import TYPE_CHECKING, NamedTuple

from npgpt.checkpoints import hub_client
from npgpt.checkpoints.hub_client import COMMIT
from npgpt.checkpoints.maps import is_file_name, parse_index
from npgpt.checkpoints.store import (
    ADAPTER_CONFIG,
    CONFIG,
    METADATA_FILES,
    NESTED_FILES,
    QUANTISED,
    USUAL_WEIGHTS,
    Store,
    choose_weights,
    descriptive_files,
    weight_candidates,
)
from npgpt.checkpoints.tensor import is_count
from npgpt.errors import BadCheckpoint, InvalidRequest, NpgptError, Unavailable
from npgpt.system.files import read_bytes, read_json
from npgpt.system.progress import progress_bar
from npgpt.text.tokenizer_files import tokenizer_origin

if TYPE_CHECKING:
    from huggingface_hub import DeleteCacheStrategy

logger = logging.getLogger(__name__)

_PART = r"[A-Za-z0-9_][\w.-]{0,95}"
_ID = re.compile(rf"({_PART}(?:/{_PART})?)(?:/([^:]*))?", re.ASCII)  # a repository, and a path in it
_TAGGED = re.compile(r"(.*?)(?::([\w.-]+))?", re.ASCII | re.DOTALL)
_ADDRESS = re.compile(r"\w+://|(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_REVISION = re.compile(r"\w[\w.+@=-]*(/\w[\w.+@=-]*)*")
_SPLIT = re.compile(r"-\d+(?=-of-\d+\.gguf$)")  # the number of a split file's part
_STAND_FOR_FOLDER = ("README.md", ADAPTER_CONFIG, *(name for name in METADATA_FILES if name.endswith(".json")))


class HubId(NamedTuple):
    repository: str
    path: str = ""  # of a file or a folder in it
    tag: str = ""  # chooses among GGUF files, as Q4_0 does
    revision: str = ""  # that an address names


def parse_id(model: str) -> HubId | None:
    """Read "owner/name", with a path in it or a ":TAG", or the address of a page or file. None if it is neither."""
    name, tag = _TAGGED.fullmatch(model).groups("")  # type: ignore[union-attr]  # anything matches
    plain = _ID.fullmatch(name)
    found = hub_client.parse_address(name) if _ADDRESS.match(name) else plain and (*plain.groups(""), "")
    if not found:
        return None
    repository, path, revision = found
    path = path.rstrip("/")
    if "--" in repository or ".." in repository or (path and not _is_path(path)):
        return None
    return HubId(repository, dirname(path) if basename(path) in _STAND_FOR_FOLDER else path, tag, revision)


def cache_root() -> Path:
    home = os.getenv("HF_HOME") or os.path.join(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    root = os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(root))).absolute()


def cached_candidates() -> Iterator[tuple[str, str | None, Path]]:
    """Yield the id, revision and path of each folder and GGUF file in the cache that could be a model.

    They are the main branch's, whose revision is None, or else the newest commit's.
    """
    for home in sorted(cache_root().glob("models--*")):
        with suppress(OSError, ValueError, NpgptError):  # it has no snapshot, or is being removed
            main = _commit_of(home, "main")
            snapshot = max((home / "snapshots").iterdir(), key=lambda each: (each.name == main, each.stat().st_mtime))
            files, repository = _downloaded(snapshot), home.name.split("--")[1:]
            is_model = any(not name.endswith(".gguf") for name in choose_weights(_files_in("", files)))
            for path in [""] * is_model + _models_among(files):
                name = "/".join([*repository, path]).rstrip("/")
                yield name, None if snapshot.name == main else snapshot.name, snapshot / path


def plan_removal(model: str) -> "DeleteCacheStrategy":
    """Find what the cache holds of a repository, or of the folder or the file that the id names, in all revisions."""
    from huggingface_hub import scan_cache_dir

    absent = InvalidRequest(f"{model!r:.200} is not a downloaded model; `npgpt list` shows the names")
    if not (hub_id := parse_id(model)) or not cache_root().is_dir():
        raise absent
    cache = scan_cache_dir(cache_root())
    repos = frozenset(each for each in cache.repos if (each.repo_type, each.repo_id) == ("model", hub_id.repository))
    if not (revisions := [revision for each in repos for revision in each.revisions]):
        raise absent
    if not (hub_id.path or hub_id.tag):  # another name for the repository may hold the same commits
        return replace(cache, repos=repos).delete_revisions(*(each.commit_hash for each in revisions))
    files = {
        file: file.file_path.relative_to(each.snapshot_path).as_posix() for each in revisions for file in each.files
    }
    try:
        folder, name = _choose(hub_id, dict.fromkeys(files.values(), 0))
    except BadCheckpoint:
        raise absent from None
    named = _SPLIT.sub("", join(folder, name) if name else folder)
    return cache.delete_files(*(file for file in files if f"{_SPLIT.sub('', files[file])}/".startswith(f"{named}/")))


class HubStore(Store):
    """One folder of one commit of a repository. Making one downloads the metadata files that the cache lacks."""

    commit: str
    file: str | None  # that the id names, in the folder

    def __init__(self, hub_id: HubId, revision: str | None, tokenizer_only: bool = False) -> None:
        revision = revision or hub_id.revision or "main"
        if len(revision) > 200 or not _REVISION.fullmatch(revision):
            raise InvalidRequest(f"revision {revision!r:.200} is no branch, tag or commit")
        self._id, self._repository, self._tokenizer_only = hub_id, hub_id.repository, tokenizer_only
        self._home = cache_root() / "--".join(("models", *hub_id.repository.split("/")))
        self._paths: dict[str, int] = {}  # the sizes of all files of the commit
        self._cached: dict[str, int] = {}  # the sizes of the folder's files that have been downloaded
        self._identities = {}  # a commit's files never change
        self._subfolder, self.file, self.commit = "", None, ""
        self.folder, self.weights = self._home, []
        self._revision = _commit_of(self._home, revision)
        if not COMMIT.fullmatch(self._revision):
            self._revision = revision
        elif self._open_cached(self._revision):
            return
        try:
            self._open(*hub_client.list_repository(self._repository, self._revision))
            # Naming the cached files too has the client record the revision and its listing, even if none is absent.
            self._download([*self._metadata_files(), *self._cached])
        except NpgptError as error:
            if not self._is_usable():
                raise self._explained(error) from error.__cause__
            logger.warning("going on with the files in the cache, which may not be all: %s", error)
            for name in self.absent(self._metadata_files()):
                self.sizes.pop(name, None)

    def choices(self) -> list[str]:
        return _models_among(_within(self._subfolder, self._paths))

    def absent(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self._cached]

    def fetch(self, names: Iterable[str], progress: bool = False) -> None:
        if absent := self.absent(names):
            self._check_disk(sum(self.sizes[name] for name in absent))
            try:
                hub_client.resolve(self._repository, self.commit)  # to fail at once offline
                self._download(absent, progress)
            except Unavailable as error:
                raise self._explained(error) from error.__cause__

    def read(self, name: str, offset: int, count: int) -> bytes:
        if name in self._cached:
            return super().read(name, offset, count)
        path = join(self._subfolder, name)
        return hub_client.read_range(self._repository, self.commit, path, self.sizes[name], offset, count)

    def fingerprint(self, names: Collection[str]) -> str:
        path = join(self._subfolder, self.file or "")
        return f"{self.commit}-{path.encode().hex()}" if path else self.commit

    def _open(self, commit: str, listing: dict[str, int]) -> None:
        snapshot = self._home / "snapshots" / commit
        downloaded = _downloaded(snapshot)
        self._paths = {path: size for path, size in listing.items() if _is_path(path)} | downloaded
        self._subfolder, self.file = _choose(self._id, self._paths)
        self.commit, self.folder = commit, snapshot / self._subfolder
        self.sizes, self._cached = _files_in(self._subfolder, self._paths), _files_in(self._subfolder, downloaded)
        self.weights = [self.file] if self.file else self._choose_weights()

    def _choose_weights(self) -> list[str]:
        """The same weights in a worse container win if they are in the cache."""
        best = choose_weights(self.sizes)
        cached = choose_weights(self._cached) if self.absent(best) else best
        is_same = cached != best and {*best, *cached} <= {*USUAL_WEIGHTS}
        return cached if is_same and _holds_weights(self.folder, self._cached, cached) else best

    def _open_cached(self, commit: str) -> bool:
        """Open a commit as the cache has it, and say whether that is enough to go on without the Hub."""
        with suppress(NpgptError, KeyError, TypeError, AttributeError):
            files = read_json(self._home / "trees" / f"{commit}.json")["files"]
            self._open(commit, {name: each["size"] for name, each in files.items() if is_count(each["size"])})
            return not self.absent(self._metadata_files())
        try:
            self._open(commit, {})  # older clients keep no listing
        except BadCheckpoint:
            return False
        if not self.file and QUANTISED not in self._cached and not {*self.weights} <= {*USUAL_WEIGHTS}:
            return False  # they may have been asked for by name, and not be the repository's main weights
        described = CONFIG in self._cached and ("vocab.json" in self._cached or bool(tokenizer_origin(self._cached)))
        return self._is_usable() and (described or ADAPTER_CONFIG in self._cached or str(self.file).endswith(".gguf"))

    def _metadata_files(self) -> list[str]:
        is_checked = QUANTISED in self.sizes  # against digests of all its files
        spare = ("vocab.json", "merges.txt") if "tokenizer.json" in self.sizes and not is_checked else ()
        return [name for name in descriptive_files(self.sizes, self.weights) if name not in spare]

    def _is_usable(self) -> bool:
        """Whether the cache has what matters most."""
        if self._tokenizer_only:
            return tokenizer_origin(self._cached) is not None
        is_adapter = ADAPTER_CONFIG in self._cached and any(name.startswith("adapter_model.") for name in self._cached)
        return is_adapter or _holds_weights(self.folder, self._cached, self.weights)

    def _explained(self, error: NpgptError) -> NpgptError:
        """Add to a network's failure that the cache has part of this model, and whether it has all of an older one."""
        if not isinstance(error, Unavailable) or not self._cached:
            return error
        message = f"{error}. Its download was interrupted, or never began, and goes on at the next try"
        for snapshot in sorted((self._home / "snapshots").iterdir(), key=os.path.getmtime, reverse=True):
            files = _files_in(self._subfolder, _downloaded(snapshot))
            weights = [self.file] if self.file else choose_weights(files)
            if snapshot.name != self.commit and _holds_weights(snapshot / self._subfolder, files, weights):
                return Unavailable(f"{message}; the cache has all of the weights at the revision {snapshot.name}")
        return Unavailable(message)

    def _check_disk(self, needed: int) -> None:
        free = shutil.disk_usage(next(each for each in self.folder.parents if os.path.exists(each))).free
        if needed > free:
            raise Unavailable(
                f"{self._repository} needs a download of {needed / 1e9:.2f} GB, but {cache_root()} has "
                f"{free / 1e9:.2f} GB free: make room, or set HF_HUB_CACHE to another disk"
            )

    def _download(self, names: list[str], progress: bool = False) -> None:
        if not names:
            return
        paths = [join(self._subfolder, name) for name in names]
        with progress_bar(
            progress, "downloading", sum(self.sizes[name] for name in self.absent(names)), "B"
        ) as advance:
            hub_client.download(self._repository, self._revision, paths, cache_root(), advance)
        self._revision = self.commit  # a branch may move on
        self._open(self.commit, self._paths)
        if absent := self.absent(names):
            raise Unavailable(f"the Hub did not send {absent[0]} of {self._repository} at commit {self.commit}")


def _choose(hub_id: HubId, paths: dict[str, int]) -> tuple[str, str | None]:
    """Find the folder that an id names, and the file in it, if it names one."""
    path, inside = hub_id.path, _within(hub_id.path, paths)
    if path and path not in paths and not inside:
        choices = f"; it has {', '.join(found):.1000}" if (found := _gguf_files(paths)) else ""
        raise BadCheckpoint(f"{hub_id.repository}/{path:.300} is not on the Hub{choices}")
    if hub_id.tag:
        tagged = re.compile(rf"(?:^|[-._/]){re.escape(hub_id.tag)}(?:[-./]|$)", re.IGNORECASE)
        found = list(filter(tagged.search, _gguf_files(inside)))
        if len(found) != 1:
            choices = ", ".join(found or _gguf_files(inside)) or "none"
            raise BadCheckpoint(
                f"{hub_id.repository} has {len(found) or 'no'} GGUF files of the type {hub_id.tag:.80}: "
                f"add one's name to the id. It has {choices:.1000}"
            )
        path = join(path, found[0])
    folder, _, file = path.rpartition("/")
    return (folder, file) if path in paths else (path, None)


def _commit_of(home: Path, revision: str) -> str:
    """What the cache has recorded for a branch or a tag, or else the revision itself."""
    ref = home / "refs" / revision
    return read_bytes(ref, 1024).decode(errors="replace").strip() if os.path.isfile(ref) else revision


def _models_among(paths: Collection[str]) -> list[str]:
    return sorted({*_gguf_files(paths), *(dirname(path) for path in paths if path.endswith(f"/{CONFIG}"))})


def _is_path(path: str) -> bool:
    return all(map(is_file_name, path.split("/")))


def _within(folder: str, paths: dict[str, int]) -> dict[str, int]:
    """The files under a folder, at any depth, by their paths from it."""
    prefix = join(folder, "")
    return {path.removeprefix(prefix): size for path, size in paths.items() if path.startswith(prefix)}


def _files_in(folder: str, paths: dict[str, int]) -> dict[str, int]:
    return {name: size for name, size in _within(folder, paths).items() if "/" not in name or name in NESTED_FILES}


def _gguf_files(paths: Collection[str]) -> list[str]:
    return [path for path in weight_candidates(paths) if path.endswith(".gguf")]


def _downloaded(snapshot: Path) -> dict[str, int]:
    files = (path for path in snapshot.rglob("*") if os.path.isfile(path))
    return {path.relative_to(snapshot).as_posix(): os.path.getsize(path) for path in files}


def _holds_weights(folder: Path, files: Collection[str], names: list[str]) -> bool:
    """Whether these files of a folder include the weight files `names`, and any shards that those name."""
    if not names or not all(name in files for name in names):
        return False
    path = folder / names[0]
    return path.suffix != ".json" or all(shard in files for shard in parse_index(read_json(path), path).values())
