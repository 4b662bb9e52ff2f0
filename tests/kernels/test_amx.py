"""The amx set, with emulated tiles. On a CPU with AMX, the other kernel tests run the real one too."""

import ctypes
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from npgpt import NpgptError
from npgpt.architectures.base import linear
from npgpt.backends.native.plan import pack
from npgpt.backends.native.team import KERNEL
from npgpt.kernels import library, sets
from npgpt.weights.format import FORMATS, to_bfloat16
from npgpt.weights.matrix import Matrix
from npgpt.weights.projection import Projection, Weights
from tests.kernels.probe import assert_backends_agree, normal, random_matrix, run
from tests.kernels.test_experts import WIDTH, mixture
from tests.kernels.tile_probe import Operands

pytestmark = [pytest.mark.other_kernels, pytest.mark.skipif("avx2" not in sets.runnable_sets(), reason="needs AVX2")]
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


def projection(matrix, *vectors):
    weights = Weights("float32", projections={"w": Projection((matrix,), *vectors)})
    return lambda ops, x: ops.linear(x, linear("w", matrix.rows, matrix.columns), activation="silu"), weights


@pytest.mark.parametrize("format", ["int4", "even_int4", "q4_k", "q4_0", "q4_g128_float16_zeros"])
@pytest.mark.parametrize(
    ("outputs", "inputs", "chunks"), [(70, 1400, [16, 1, 15, 35]), (33, 43, [141]), (200, 768, [17])]
)
def test_codes_give_the_bits_of_avx2(emulated_amx, format, outputs, inputs, chunks):
    rng = np.random.default_rng(1)
    vectors = normal(rng, 3, inputs) if FORMATS[format].rotated else ()
    block, weights = projection(random_matrix(rng, format, outputs, inputs), normal(rng, outputs), *vectors)
    x = normal(rng, sum(chunks), inputs)
    x[::23, ::300] = 900  # these groups of these tokens have a second term
    with emulated_amx():
        y = run("native", block, weights, x, chunks=chunks)
    assert y.tobytes() == run("native", block, weights, x).tobytes()


def test_experts_give_the_bits_of_avx2(emulated_amx):
    (experts, weights), x = mixture("int4"), 0.2 * normal(np.random.default_rng(2), 150, WIDTH)
    with emulated_amx():
        y = run("native", lambda ops, x: ops.experts(x, experts), weights, x)
    assert y.tobytes() == run("native", lambda ops, x: ops.experts(x, experts), weights, x).tobytes()


@pytest.mark.parametrize(("outputs", "inputs"), [(70, 900), (33, 43), (200, 384), (1, 1)])
def test_bfloat16_weights_in_any_batch(emulated_amx, outputs, inputs):
    rng, chunks = np.random.default_rng(3), [1, 5, 16, 17, 32, 33, 47, 50]
    block, weights = projection(random_matrix(rng, "bfloat16", outputs, inputs), normal(rng, outputs))
    with emulated_amx():
        assert_backends_agree(block, weights, normal(rng, sum(chunks), inputs), chunks=chunks, tolerance=1e-6)


def test_the_terms_of_an_activation_lose_no_bit_and_nan_stays_in_its_token(emulated_amx):
    rng, identity = np.random.default_rng(4), Matrix.empty(FORMATS["bfloat16"], 50, 50)
    identity.write(0, to_bfloat16(np.eye(50)))
    x = normal(rng, 20, 50) * 10 ** rng.uniform(-20, 30, (20, 50)).astype(np.float32)
    x[7, 3], x[9, 49] = np.nan, np.inf
    with emulated_amx():
        y = run("native", lambda ops, x: ops.linear(x, linear("w", 50, 50)), projection(identity)[1], x)
    np.testing.assert_array_equal(np.delete(y, [7, 9], 0), np.delete(x, [7, 9], 0))
    assert not np.isfinite(y[[7, 9]]).any()


ASSEMBLY = """
import sys
from npgpt.kernels import compiler, sets
compiler.configure(amx := sets.machine_sets()["amx"])
ir, machine = compiler.lower(sys.argv[1]), compiler.target_machine(amx)
print(machine.emit_assembly(compiler.optimise(ir, machine)))
"""


@pytest.mark.parametrize(
    ("format", "product", "tiles"),
    [("int4", "tdpbssd", {"640", "751", "642", "753"}), ("bfloat16", "tdpbf16ps", {"640", "741", "652", "753"})],
)
def test_the_real_code_configures_its_tiles_and_multiplies_them(format, product, tiles):
    assembly = subprocess.check_output([sys.executable, "-c", ASSEMBLY, f"matmul_{format}"], text=True)
    assert set(map("".join, re.findall(rf"{product}\s+%tmm(.), %tmm(.), %tmm(.)", assembly))) == tiles
    assert "ud2" not in assembly  # every tile's number is a constant
    saved, loaded = (set(re.findall(rf"{name}\s+(.*)", assembly)) for name in ("sttilecfg", "ldtilecfg"))
    assert len(loaded) == 2 and saved < loaded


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
