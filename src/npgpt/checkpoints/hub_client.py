"""The requests that npgpt makes of the Hugging Face Hub, through huggingface_hub, which each imports when it runs."""

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from npgpt.errors import BadCheckpoint, NpgptError, Unavailable

TIMEOUT_SECONDS = 10
COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

_forbidden = ContextVar("forbidden", default="")


@contextmanager
def cache_only(reason: str) -> Iterator[None]:
    """While the block runs, this thread's requests fail with the reason, as they would with no network."""
    token = _forbidden.set(reason)
    try:
        yield
    finally:
        _forbidden.reset(token)


def parse_address(address: str) -> tuple[str, str, str] | None:
    """Read an hf:// URI or a web address as a repository, a path and a revision. None if it is no model's."""
    from huggingface_hub import constants, parse_hf_uri

    try:
        uri = parse_hf_uri(address, constants.ENDPOINT)
    except ValueError:
        return None
    return (uri.id, uri.path_in_repo, uri.revision or "") if uri.type == "model" else None


def resolve(repository: str, revision: str) -> str:
    """Ask which commit a revision names. With no network this fails at once, where the other requests retry."""
    from huggingface_hub import HfApi

    with _asking(repository, revision):
        commit = HfApi().model_info(repository, revision=revision, timeout=TIMEOUT_SECONDS).sha
    if (
        not isinstance(commit, str)
        or not COMMIT.fullmatch(commit)
        or (COMMIT.fullmatch(revision) and commit != revision)
    ):
        raise Unavailable(f"the Hub gave no commit, or another, for {repository} at {revision}")
    return commit


def list_repository(repository: str, revision: str) -> tuple[str, dict[str, int]]:
    """Ask for a revision's commit, and the sizes of its files by their paths."""
    from huggingface_hub import HfApi

    commit = resolve(repository, revision)
    with _asking(repository, revision):
        entries = HfApi().list_repo_tree(repository, revision=commit, recursive=True)
        return commit, {entry.path: entry.size or 0 for entry in entries if hasattr(entry, "size")}


def download(
    repository: str, revision: str, paths: Sequence[str], cache: Path, advance: Callable[[int], object]
) -> None:
    """Download files into the cache, and count their bytes."""
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    class Counter(tqdm):  # type: ignore[misc]
        """Counts the bytes written. The client also makes bars of the files, and of the same bytes as they arrive."""

        def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})
            self._counts = options.get("unit") == "B" and options.get("desc") != "Downloading bytes"

        def update(self, n: float = 1) -> None:
            try:
                if self._counts:
                    advance(int(n))
            except Exception as error:
                raised.append(error)
                raise

    patterns = [glob.escape(path) for path in paths]
    raised: list[Exception] = []  # by the caller's function, which may cancel in that way: no failure of the Hub's
    try:
        with _asking(repository, revision):
            snapshot_download(
                repository, revision=revision, cache_dir=cache, allow_patterns=patterns, tqdm_class=Counter
            )
    finally:
        if raised:
            raise raised[0]


def read_range(repository: str, commit: str, path: str, size: int, offset: int, count: int) -> bytes:
    """Read part of a file of this size, without downloading the rest."""
    from huggingface_hub import HfFileSystem

    name = f"{repository}@{commit}/{path}"
    with _asking(repository, commit), HfFileSystem().open(name, size=size, cache_type="none") as file:
        file.seek(offset)
        return bytes(file.read(count))


@contextmanager
def _asking(repository: str, revision: str) -> Iterator[None]:
    """Raise the Hub's refusal as a BadCheckpoint, and any other failure as Unavailable."""
    if reason := _forbidden.get():
        raise Unavailable(f"{repository} is not a local path, and is not whole in the cache: {reason}")
    try:
        yield
    except Exception as error:  # the client passes on its HTTP library's errors too
        raise _failure(repository, revision, error) from error


def _failure(repository: str, revision: str, error: Exception) -> NpgptError:
    reply: Any = getattr(error, "response", getattr(error.__cause__, "response", None))
    status, code = (None, None) if reply is None else (reply.status_code, reply.headers.get("x-error-code"))
    if code == "GatedRepo":
        return BadCheckpoint(f"{repository} is gated: accept its terms on the Hub, then set HF_TOKEN")
    if code == "RevisionNotFound":
        return BadCheckpoint(f"{repository} is on the Hub, but has no revision {revision!r}: check the spelling")
    if status in (401, 403, 404):
        what = "a model" if revision == "main" else f"a model with the revision {revision!r}"
        return BadCheckpoint(
            f"{repository} is not a local path, nor {what} on the Hub (HTTP {status}): "
            "check the spelling, and set HF_TOKEN if it is private"
        )
    cause = " ".join(str(error).split()) or type(error).__name__  # at a rate limit, it says how long to wait
    why = "the Hub can't be reached" if reply is None else f"the Hub answers with HTTP {status}"
    if isinstance(error, OSError) and error.filename:
        why = "the cache can't be written"
    return Unavailable(
        f"{repository} is not a local path, is not whole in the cache, and can't be downloaded: {why} ({cause:.300})"
    )
