"""Where npgpt keeps what it can make again."""

import os
from pathlib import Path


def cache_home() -> Path:
    if chosen := os.environ.get("NPGPT_CACHE"):
        return Path(chosen)
    caches = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return Path(caches) / "npgpt"
