"""Each set's tiles of sums fit its registers. If LLVM spills a sum, prefill may take twice as long."""

import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from npgpt.kernels import library, sets
from npgpt.system.host import default_threads

pytestmark = pytest.mark.skipif("avx2" not in sets.machine_sets(), reason="needs x86")

KERNELS = {name: ["matmul_float32", "attend_float16", "attend_int8"] for name in ("avx512", "neon")}
KERNELS |= {"avx2": ["matmul_float32", "matmul_float16", "matmul_bfloat16", "attend_int8"], "amx": ["attend_int8"]}
CASES = [(name, kernel) for name, kernels in KERNELS.items() for kernel in kernels]
PEAKS = [f"multiply_registers_{format}" for format in ("float32", "int4", "int8")]
PEAK_SETS = "avx2", "avxvnni", "avx512", "neon"
KERNELS |= {name: KERNELS.get(name, []) + PEAKS for name in PEAK_SETS}

INSTRUCTION = re.compile(r"^\t(?:\{vex\}\s+)?([a-z]\w*)", re.MULTILINE)
INNER_LOOP = re.compile(r"^(\.LBB\w+):\n(?:(?!\.LBB).*\n)*?\t(?:j|b\.|[ct]bn?z)\w*\t.*\1$", re.MULTILINE)
SPILL = re.compile(r"[yz]mm\d+, -?\d*\(%rsp\)|\tstu?[rp]\tq\d+, .*\[sp")


def compile_set(name):
    """A set's assembly, by kernel. It is cached beside the kernels, until their source changes."""
    kernel_set, entry = sets.machine_sets()["avx2"]._replace(name=name), "+".join(KERNELS[name]) + ".s"
    if not (output := library.read_cached(kernel_set, entry)):
        command = [sys.executable, "-m", "scripts.checks.print_assembly", name, *KERNELS[name]]
        output = subprocess.check_output(command, cwd=Path(__file__).parents[2])
        library.write_cached(kernel_set, entry, output)
    return dict(zip(KERNELS[name], output.decode().split("\f")[:-1], strict=True))


@pytest.fixture(scope="module")
def assembly():
    with ThreadPoolExecutor(default_threads()) as pool:
        return dict(zip(KERNELS, pool.map(compile_set, KERNELS), strict=True))


def count(code, *prefixes):
    return sum(each.startswith(prefixes) for each in INSTRUCTION.findall(code))


def is_tile(loop, kernel):
    """Loops of exponentials and of rotations multiply floats too, but they also add them."""
    if kernel == "attend_int8":
        return count(loop, "vpmaddubsw", "vpdpbusd", "sdot") > 0
    return count(loop, "vfmadd", "fmla") >= 8 and not count(loop, "vaddps", "fadd")


@pytest.mark.parametrize(("name", "kernel"), CASES)
def test_tiles_keep_their_sums_in_registers(assembly, name, kernel):
    tiles = [loop[0] for loop in INNER_LOOP.finditer(assembly[name][kernel]) if is_tile(loop[0], kernel)]
    assert len(tiles) >= 4
    assert not [Counter(INSTRUCTION.findall(tile)) for tile in tiles if SPILL.search(tile)]


@pytest.mark.parametrize("kernel", PEAKS)
@pytest.mark.parametrize("name", PEAK_SETS)
def test_the_loop_that_finds_the_peak_spills_nothing(assembly, name, kernel):
    """Or a matmul outruns it, and `bench --profile` gives a share of the peak that is over 1."""
    (loop,) = (each[0] for each in INNER_LOOP.finditer(assembly[name][kernel]))
    assert count(loop, "vfmadd", "vpmaddubsw", "vpdpbusd", "fmla", "sdot") >= 16 and not SPILL.search(loop)


def test_amx_attends_on_its_tiles(assembly):
    code = assembly["amx"]["attend_int8"]
    assert (count(code, "tdpbsud"), count(code, "tdpbusd"), count(code, "ud2")) == (4, 4, 0)
