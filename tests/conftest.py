import os
import shutil

import pytest

from npgpt.system.files import cache_home
from tests.support.tiny import TINY, edit_config

os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_home()))  # compiled kernels are kept from run to run


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Quantised models go to a folder of this run's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPGPT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["numpy", "native"])
def backend(request):
    return request.param


@pytest.fixture
def tiny_copy(tmp_path):
    """Copies a tiny checkpoint, for a test that changes its files."""
    return lambda name: shutil.copytree(TINY / name, tmp_path / name)


@pytest.fixture
def large(tiny_copy):
    """The config of CodeGen-16B, and no weights: whatever is refused is refused before they are looked for."""
    folder = edit_config(tiny_copy("gptj"), n_layer=34, n_embd=6144, n_head=24, n_inner=None, vocab_size=51200)
    (folder / "model.safetensors").unlink()
    return folder
