import math
from unittest import mock

import numpy as np
import pytest

from npgpt.backends.native import plan, positions, team
from npgpt.kernels import library
from npgpt.kernels.sets import runnable_sets
from tests.support.emulated_amx import EMULATED_AMX

GUARD = 256
WITHOUT_TILES = {"lead", "follow", "route", "combine", "gather", "normalise", "matmul_float32"}


@pytest.fixture(params=runnable_sets())
def kernel_set(request, monkeypatch):
    monkeypatch.setenv("NPGPT_ISA", request.param)
    return request.param


@pytest.fixture
def emulated_amx(monkeypatch):
    """Within `with emulated_amx():`, new teams run the amx set with emulated tiles. Outside it, they run avx2."""
    if "avx2" not in runnable_sets():
        pytest.skip("needs AVX2")
    monkeypatch.setenv("NPGPT_ISA", "avx2")
    find, avx2 = library.addresses, runnable_sets()["avx2"]

    def addresses(kernel_set, names, progress=False):
        """Borrows avx2's kernels where it can, to compile less."""
        return find(avx2, WITHOUT_TILES & set(names)) | find(kernel_set, set(names) - WITHOUT_TILES)

    monkeypatch.setattr(library, "addresses", addresses)
    monkeypatch.setattr(library, "_COMPILER", "tests.support.emulated_amx")
    return lambda: mock.patch.object(team, "chosen_set", lambda: EMULATED_AMX)


@pytest.fixture(autouse=True)
def guards(monkeypatch):
    """Surrounds each buffer with NaNs: reading them spoils the result, and writing them fails the test."""
    made = []

    def guarded(shape, dtype=np.float32):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = np.zeros(size + 2 * GUARD, np.uint8)
        memory[:GUARD] = memory[-GUARD:] = 255
        made.append(memory)
        return memory[GUARD:-GUARD].view(dtype).reshape(shape)

    for module in plan, positions, team:
        monkeypatch.setattr(module, "aligned_zeros", guarded)
    yield
    assert all((memory[:GUARD] == 255).all() and (memory[-GUARD:] == 255).all() for memory in made)
