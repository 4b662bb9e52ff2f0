"""Where npgpt keeps what it can make again."""

import os
from pathlib import Path


def cache_home() -> Path:
    if chosen := os.environ.get("NPGPT_CACHE"):
        return Path(chosen)
    caches = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or _home() / ".cache"
    return Path(caches) / "npgpt"


def _home() -> Path:
    """A user with no home gets the root, as in a container: never a folder named `~` in the working directory."""
    try:
        return Path.home()
    except RuntimeError:
        return Path(os.sep)
