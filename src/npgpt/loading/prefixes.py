"""Where a model's prefixes are kept, and the digest that parts its entries on disk from those of any other."""

import hashlib
import json
import platform
import sys
from pathlib import Path

import numpy as np

from npgpt.backends.step import Backend
from npgpt.binding.quantised_folder import read_manifest
from npgpt.binding.spec import ModelSpec
from npgpt.engine.cache.coordinator import Prefixes
from npgpt.engine.cache.disk import PrefixStore
from npgpt.errors import NpgptError
from npgpt.loading.options import LoadOptions, files_digest

_PACKAGE = Path(__file__).parent.parent


def open_prefixes(spec: ModelSpec, options: LoadOptions, backend: Backend) -> Prefixes:
    memory, disk = options.prefix_limits()
    if options.prefix_dir is None:
        return Prefixes(memory)
    return Prefixes(memory, PrefixStore(options.prefix_dir, disk, _model_digest(spec, options, backend)))


def _model_digest(spec: ModelSpec, options: LoadOptions, backend: Backend) -> bytes:
    """Hash all that can change the bits of a page, besides its tokens."""
    source = {path.relative_to(_PACKAGE).as_posix(): path.read_bytes() for path in _PACKAGE.rglob("*.py")}
    model = [weights_id(spec, options), dict(spec.config), [each.fingerprint() for each in spec.adapters.values()]]
    program = backend.arithmetic, files_digest(source), np.__version__, sys.platform, platform.machine()
    return hashlib.sha256(json.dumps([model, program], default=str).encode()).digest()


def weights_id(spec: ModelSpec, options: LoadOptions) -> str:
    """Identify the weights as these options load them: their files, their adapter, and how they are quantised."""
    if not options.quant or spec.source.quantised:
        return spec.fingerprint()
    from npgpt.quantisation.cache import entry_folder

    folder = entry_folder(spec, options.quant)
    try:  # one recipe may give other codes, when it is run again elsewhere
        return f"{folder.name} {read_manifest(folder)['digests']}"
    except NpgptError:  # the codes are only in memory, or on other nodes
        return folder.name
