"""The amx set, with emulated tiles. On a CPU with AMX, the other kernel tests run the real one too."""

import ctypes
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from npgpt import NpgptError
from npgpt.backends.native.plan import pack
from npgpt.backends.native.team import KERNEL
from npgpt.kernels import library, sets
from npgpt.weights.format import to_bfloat16
from tests.kernels.tile_probe import Operands

pytestmark = pytest.mark.skipif("avx2" not in sets.runnable_sets(), reason="needs AVX2")
WITH_TILES = ["amx_emulated", *{"amx"} & set(sets.runnable_sets())]


@cache
def probe_code(name):
    command = [sys.executable, "-m", "tests.kernels.tile_probe", name]
    return bytes.fromhex(subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]))


def run_probe(name, sums, left, right, rows=16, depth=16):
    out = np.tile(sums, (4, 1, 1))
    arguments = np.frombuffer(pack(Operands(out, left, right, rows, depth)), np.int64)
    KERNEL(library.load_code("probe", probe_code(name)))(arguments.ctypes.data, 0, 0, 0, 0)
    return out


@pytest.mark.parametrize("name", WITH_TILES)
@pytest.mark.parametrize(("rows", "depth"), [(16, 16), (5, 4)])
def test_products_of_bytes(name, rows, depth):
    rng = np.random.default_rng(0)
    sums, (left, right) = rng.integers(-999, 999, (16, 16), np.int32), rng.integers(-128, 128, (2, 16, 16, 4), np.int8)
    out = run_probe(name, sums, left, right, rows, depth)
    for got, start, a, b in zip(out, (sums, 0 * sums, sums), "bBb", "bbB", strict=False):
        products = np.einsum("mkj,knj->mn", left.view(a)[:rows, :depth].astype(int), right.view(b)[:depth].astype(int))
        np.testing.assert_array_equal(got, np.vstack([start[:rows] + products, sums[rows:]]))


@pytest.mark.parametrize("name", WITH_TILES)
def test_products_of_bfloats_have_two_sums_and_no_denormals(name):
    sums, (left, right) = np.zeros((16, 16), np.float32), np.zeros((2, 16, 16, 2), np.float32)
    left[0, :2], right[:2, 0] = [[2**30, 1], [-(2**30), 2]], 1  # one running sum would lose the 1
    left[1, 2, 0], right[2, 1, 0] = 2.0**-130, 2.0**100  # a denormal goes in
    left[2, 3, 1], right[3, 2, 1] = 2.0**-70, 2.0**-70  # or comes out
    sums[3, 3], sums[0, 0] = 2.0**-140, 0.5
    expected = np.zeros((16, 16), np.float32)
    expected[0, 0] = 3.5
    out = run_probe(name, sums.view(np.int32), to_bfloat16(left), to_bfloat16(right))
    np.testing.assert_array_equal(out[3].view(np.float32), expected)


@pytest.fixture
def cpu_with_amx(monkeypatch):
    """Returns the system calls that were made. Linux's answer is in `answer`."""

    class System(list):
        answer = 0

        def syscall(self, *arguments):
            self.append([argument.value for argument in arguments])
            return self.answer

    system = System()
    monkeypatch.setattr(sets, "_host_features", lambda: set(sets.machine_sets()["amx"].features))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: system)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.delenv("NPGPT_ISA", raising=False)
    return system


def test_only_its_name_chooses_amx_and_asks_linux(cpu_with_amx, monkeypatch):
    assert (sets.chosen_set().name, cpu_with_amx) == ("avx512", [])
    monkeypatch.setenv("NPGPT_ISA", "amx")
    assert (sets.chosen_set().name, cpu_with_amx) == ("amx", [[158, 0x1023, 18]])
    monkeypatch.setenv("NPGPT_ISA", "amx_emulated")
    with pytest.raises(NpgptError, match="runs only: amx, avx512, avx2"):
        sets.chosen_set()


def test_a_system_that_refuses_tiles(cpu_with_amx, monkeypatch):
    monkeypatch.setattr(sets, "_ONLY_BY_NAME", set())
    assert sets.chosen_set().name == "amx"
    cpu_with_amx.answer = -1
    assert sets.chosen_set().name == next(iter(sets.runnable_sets())) == "avx512"
    monkeypatch.setenv("NPGPT_ISA", "amx")
    with pytest.raises(NpgptError, match="the system refuses AMX"):
        sets.chosen_set()
