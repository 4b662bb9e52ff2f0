import shutil

import pytest

from tests.tiny import TINY


@pytest.fixture(params=["numpy", "native"])
def backend(request):
    return request.param


@pytest.fixture
def tiny_copy(tmp_path):
    """Copies a tiny checkpoint, for a test that changes its files."""
    return lambda name: shutil.copytree(TINY / name, tmp_path / name)
