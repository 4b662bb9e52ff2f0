"""The models in the Hub's cache that npgpt can run. Nothing here asks the Hub, or imports its client."""

from contextlib import suppress
from typing import NamedTuple

from npgpt.binding.spec import describe
from npgpt.checkpoints.hub import cached_candidates
from npgpt.checkpoints.locating import locate
from npgpt.errors import NpgptError


class Downloaded(NamedTuple):
    name: str  # as `load` takes it
    revision: str | None  # that `load` needs too, if the cache lacks the main branch
    family: str
    modality: str  # "text" or "speech"
    bytes: int  # of the weights
    modified: float  # seconds since the epoch


def downloaded_models(prefix: str = "") -> list[Downloaded]:
    """List those whose names begin with `prefix`, whose family npgpt knows, and whose weights are all there."""
    found = []
    for name, revision, path in (each for each in cached_candidates() if each[0].startswith(prefix)):
        with suppress(NpgptError, OSError):
            spec = describe(name, locate(path))
            if not (listing := spec.listing()).problems:
                family, modality = spec.config["model_type"], spec.architecture.modality
                found.append(Downloaded(name, revision, family, modality, listing.weight_bytes, path.stat().st_mtime))
    return found
