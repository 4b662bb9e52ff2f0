"""Models on the Hugging Face Hub.

Only huggingface_hub writes to its cache. It takes a third of a second to import, so a model that is whole in the
cache is found here without it:

<cache>/models--owner--name/refs/<revision>        a commit
                            snapshots/<commit>/    the files that have been downloaded
                            trees/<commit>.json    the size of every file of the commit
"""

import glob
import logging
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from npgpt.checkpoints.maps import is_file_name, parse_index
from npgpt.checkpoints.store import CONFIG, USUAL_WEIGHTS, Store, choose_weights, descriptive_files, list_files
from npgpt.checkpoints.tensor import is_count
from npgpt.errors import BadCheckpoint, InvalidRequest, NpgptError, Unavailable
from npgpt.system.files import read_bytes, read_json
from npgpt.text.tokenizer_files import tokenizer_origin

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10

_PART = r"[A-Za-z0-9_][\w.-]{0,95}"
_MODEL = re.compile(rf"({_PART}(?:/{_PART})?)(?:/([^/\\:]+\.\w+))?", re.ASCII)
_REVISION = re.compile(r"\w[\w.+@=-]*(/\w[\w.+@=-]*)*")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def parse_id(model: str) -> tuple[str, str | None] | None:
    """Split "owner/name" or "owner/name/file" into the repository and the file. None if it is no Hub id."""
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
            raise InvalidRequest(f"revision {revision!r:.200} is no branch, tag or commit")
        self._repository, self._file = repository, file
        self._home = cache_root() / "--".join(("models", *repository.split("/")))
        self._cached: dict[str, int] = {}  # the sizes of the files that have been downloaded
        ref = self._home / "refs" / revision
        self._revision = read_bytes(ref, 1024).decode(errors="replace").strip() if os.path.isfile(ref) else revision
        if not _COMMIT.fullmatch(self._revision):
            self._revision = revision
        elif self._open_cached(self._revision):
            return
        try:
            self._open(*_list_repository(repository, self._revision))
            # Naming the cached files too has the client record the revision and its listing, even if none is absent.
            self._download([*self._small_files(), *self._cached])
        except NpgptError as error:
            if not (CONFIG in self._cached or self._has_weights()):
                raise
            log.warning("going on with the files in the cache, which may not be all: %s", error)
            for name in self.absent(self._small_files()):
                self.sizes.pop(name, None)

    def weights(self) -> list[str]:
        """Choose the weight files. The same weights in a worse container win if they are in the cache."""
        if self._file:
            return [self._file]
        best, cached = choose_weights(self.sizes), choose_weights(self._cached)
        return cached if {*best, *cached} <= {*USUAL_WEIGHTS} and self._has_weights() else best

    def absent(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self._cached]

    def fetch(self, names: Iterable[str], progress: bool = False) -> None:
        if absent := self.absent(names):
            self._check_disk(sum(self.sizes[name] for name in absent))
            _resolve(self._repository, self.commit)  # fails at once when offline; a download retries for long
            self._download(absent, progress)

    def read(self, name: str, offset: int, count: int) -> bytes:
        if name in self._cached:
            return super().read(name, offset, count)
        return _read_range(self._repository, self.commit, name, offset, count)

    def fingerprint(self, names: Collection[str]) -> str:
        return self.commit if self._file is None else f"{self.commit}-{self._file.encode().hex()}"

    def _open(self, commit: str, listing: dict[str, int]) -> None:
        self.commit, self.folder = commit, self._home / "snapshots" / commit
        self._cached = list_files(self.folder) if os.path.isdir(self.folder) else {}
        self.sizes = {name: size for name, size in listing.items() if is_file_name(name)} | self._cached

    def _open_cached(self, commit: str) -> bool:
        """Open a commit as the cache has it, and say whether that is enough to go on without the Hub."""
        for folder in ("trees", "npgpt"):  # npgpt 0.1 kept a listing of its own
            with suppress(NpgptError, KeyError, TypeError, AttributeError):
                files = read_json(self._home / folder / f"{commit}.json")["files"]
                self._open(commit, {name: each["size"] for name, each in files.items() if is_count(each["size"])})
                return not self.absent(self._small_files())
        self._open(commit, {})  # older clients keep no listing
        described = CONFIG in self._cached and ("vocab.json" in self._cached or bool(tokenizer_origin(self._cached)))
        return self._has_weights() and (described or str(self._file).endswith(".gguf"))

    def _small_files(self) -> list[str]:
        spare = ("vocab.json", "merges.txt") if "tokenizer.json" in self.sizes else ()
        return [name for name in descriptive_files(self.sizes, self.weights()) if name not in spare]

    def _has_weights(self) -> bool:
        names = [self._file] if self._file else choose_weights(self._cached)
        if not names or self.absent(names):
            return False
        path = self.folder / names[0]
        return path.suffix != ".json" or not self.absent(set(parse_index(read_json(path), path).values()))

    def _check_disk(self, needed: int) -> None:
        free = shutil.disk_usage(next(each for each in self.folder.parents if os.path.exists(each))).free
        if needed > free:
            raise Unavailable(
                f"{self._repository} needs a download of {needed / 1e9:.2f} GB, but {cache_root()} has "
                f"{free / 1e9:.2f} GB free: make room, or set HF_HUB_CACHE to another disk"
            )

    def _download(self, names: list[str], progress: bool = False) -> None:
        from huggingface_hub import snapshot_download
        from tqdm import tqdm

        class Bar(tqdm):  # type: ignore[misc]
            def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": not progress, "leave": False, "delay": 0.5})

        if not names:
            return
        with _hub_errors(self._repository, self._revision):
            snapshot_download(
                self._repository,
                revision=self._revision,
                cache_dir=cache_root(),
                allow_patterns=[glob.escape(name) for name in names],
                tqdm_class=Bar,
            )
        self._revision = self.commit  # a branch may move on
        self._open(self.commit, self.sizes)
        if absent := self.absent(names):
            raise Unavailable(f"the Hub did not send {absent[0]} of {self._repository} at commit {self.commit}")


@contextmanager
def _hub_errors(repository: str, revision: str) -> Iterator[None]:
    """Turn the client's errors into BadCheckpoint if the Hub refuses, and into Unavailable if it can't be reached."""
    try:
        yield
    except Exception as error:  # which HTTP library's errors these are depends on huggingface_hub's version
        status = getattr(getattr(error, "response", None), "status_code", None)
        if type(error).__name__ == "GatedRepoError":
            raise BadCheckpoint(f"{repository} is gated: accept its terms on the Hub, then set HF_TOKEN") from error
        if status in (401, 403, 404):
            what = "a model" if revision == "main" else f"a model with the revision {revision!r}"
            raise BadCheckpoint(
                f"{repository} is not a local path, nor {what} on the Hub (HTTP {status}): "
                "check the spelling, and set HF_TOKEN if it is private"
            ) from error
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise Unavailable(
            f"{repository} is not a local path, is not whole in the cache, and can't be downloaded ({cause:.300})"
        ) from error


def _resolve(repository: str, revision: str) -> str:
    """Ask the Hub which commit a revision names."""
    from huggingface_hub import HfApi

    with _hub_errors(repository, revision):
        commit = HfApi().model_info(repository, revision=revision, timeout=TIMEOUT_SECONDS).sha
    if not isinstance(commit, str) or not _COMMIT.fullmatch(commit):
        raise Unavailable(f"the Hub gave no commit for {repository} at {revision}")
    return commit


def _list_repository(repository: str, revision: str) -> tuple[str, dict[str, int]]:
    """Ask the Hub for a revision's commit, and the sizes of the files at its top level."""
    from huggingface_hub import HfApi

    commit = _resolve(repository, revision)
    if revision != "main" and not commit.startswith(revision):
        with suppress(BadCheckpoint):  # some mirrors answer with main, whatever they are asked for
            _resolve(repository, "npgpt-no-such-revision")
            raise Unavailable(f"this Hub mirror answers for any revision, so {revision!r} can't be trusted")
    with _hub_errors(repository, revision):
        entries = list(HfApi().list_repo_tree(repository, revision=commit))
    return commit, {entry.path: entry.size or 0 for entry in entries if hasattr(entry, "size")}


def _read_range(repository: str, commit: str, name: str, offset: int, count: int) -> bytes:
    """Read part of a file from the Hub, without downloading the rest."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hf_hub_url(repository, name, revision=commit)
    headers = build_hf_headers() | {"range": f"bytes={offset}-{offset + count - 1}"}
    with (
        _hub_errors(repository, commit),
        get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS) as response,
    ):
        response.raise_for_status()
        skipped = 0 if response.status_code == 206 else offset  # a server may ignore the range
        data = bytearray()
        for piece in response.iter_bytes():
            data += piece
            if len(data) >= skipped + count:
                break
    return bytes(data[skipped : skipped + count])
