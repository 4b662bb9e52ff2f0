"""Every request to the Hub. huggingface_hub takes a third of a second to import, so that waits for the first one."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from npgpt.errors import NpgptError

TIMEOUT_SECONDS = 10

_NO_SUCH_REVISION = "npgpt-no-such-revision"


class _NotFound(NpgptError):
    pass


@contextmanager
def _asking(repository: str, revision: str) -> Iterator[None]:
    try:
        yield
    except NpgptError:
        raise
    except Exception as error:  # which HTTP library's errors these are depends on huggingface_hub's version
        status = getattr(getattr(error, "response", None), "status_code", None)
        if type(error).__name__ == "GatedRepoError":
            raise NpgptError(f"{repository} is gated: accept its terms on the Hub, then set HF_TOKEN") from error
        if status in (401, 403, 404):
            what = "a model" if revision == "main" else f"a model with the revision {revision!r}"
            raise _NotFound(
                f"{repository} is not a local path, nor {what} on the Hub (HTTP {status}): "
                "check the spelling, and set HF_TOKEN if it is private"
            ) from error
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise NpgptError(
            f"{repository} is not a local path, is not whole in the cache, and can't be downloaded ({cause:.300})"
        ) from error


def resolve(repository: str, revision: str) -> str:
    """The commit that a revision names."""
    from huggingface_hub import HfApi

    with _asking(repository, revision):
        commit = HfApi().model_info(repository, revision=revision, timeout=TIMEOUT_SECONDS).sha
    if not isinstance(commit, str) or not re.fullmatch(r"[0-9a-f]{40}", commit):
        raise NpgptError(f"the Hub gave no commit for {repository} at {revision}")
    return commit


def describe(repository: str, revision: str) -> tuple[str, dict[str, int]]:
    """The commit, and the sizes of the files at its top level."""
    from huggingface_hub import HfApi

    commit = resolve(repository, revision)
    if revision != "main" and not commit.startswith(revision) and _answers_any_revision(repository):
        raise NpgptError(f"this Hub mirror answers for any revision of {repository}, so {revision!r} can't be trusted")
    with _asking(repository, revision):
        entries = list(HfApi().list_repo_tree(repository, revision=commit))
    return commit, {entry.path: entry.size or 0 for entry in entries if hasattr(entry, "size")}


def _answers_any_revision(repository: str) -> bool:
    try:
        resolve(repository, _NO_SUCH_REVISION)
    except _NotFound:
        return False
    return True


def download(repository: str, commit: str, name: str, cache: Path, advance: Callable[[int], object]) -> None:
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    class Relay(tqdm):  # type: ignore[misc]
        """Draws nothing itself: one bar covers all the files."""

        def __init__(self, *_: Any, initial: int = 0, total: int | None = None, **__: Any) -> None:
            super().__init__(disable=True, total=total, file=io.StringIO())
            advance(initial)

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

    with _asking(repository, commit):
        hf_hub_download(repository, name, revision=commit, cache_dir=cache, tqdm_class=Relay)


def read_range(repository: str, commit: str, name: str, offset: int, count: int) -> bytes:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hf_hub_url(repository, name, revision=commit)
    headers = build_hf_headers() | {"range": f"bytes={offset}-{offset + count - 1}"}
    with (
        _asking(repository, commit),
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
