"""The kernel sets, one an instruction set, and which of them this CPU can run."""

import ctypes
import os
import platform
import sys
from typing import NamedTuple

from npgpt.errors import NpgptError


class Tuning(NamedTuple):
    """How matmuls use the CPU. No choice changes the order of any sum."""

    prefetch: int = 768  # bytes ahead, while a few tokens wait for memory
    streams: int = 2  # tiles in a chunk: each is two streams through memory
    pass_bytes: int = 12288  # of a panel, that all of a chunk's tokens meet before the next: it should stay in L1
    block: int = 128  # tokens in a chunk
    tile_tokens: int = 8  # the most in an integer tile of registers
    chunks: int = 4  # for each thread at least, where a matrix has the tiles, so that threads end together


class KernelSet(NamedTuple):
    name: str  # also that of its file in simd/
    machine: str | None
    cpu: str  # a baseline, never this CPU: compiled code serves every CPU that has the features
    features: tuple[str, ...]
    tuning: Tuning = Tuning()


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_BEST_FIRST = (
    KernelSet("avx512", "x86", "x86-64-v4", _AVX512, Tuning(prefetch=4096, streams=1)),
    KernelSet("avxvnni", "x86", "x86-64-v3", (*_AVX2, "avxvnni")),
    KernelSet("avx2", "x86", "x86-64-v3", _AVX2),
    KernelSet("neon", "arm", "generic", ("neon", "dotprod")),
    KernelSet("portable", None, "generic", ()),
)
_MACHINES = {"x86_64": "x86", "amd64": "x86", "aarch64": "arm", "arm64": "arm"}


def machine_sets() -> dict[str, KernelSet]:
    """The sets for this processor architecture, best first."""
    machine = _MACHINES.get(platform.machine().lower())
    return {each.name: each for each in _BEST_FIRST if each.machine in (machine, None)}


def runnable_sets() -> dict[str, KernelSet]:
    features = _host_features()
    return {name: each for name, each in machine_sets().items() if features.issuperset(each.features)}


def chosen_set() -> KernelSet:
    runnable = runnable_sets()
    name = os.environ.get("NPGPT_ISA") or next(iter(runnable))
    if name not in runnable:
        raise NpgptError(f"NPGPT_ISA is {name!r}, but this CPU runs only: {', '.join(runnable)}")
    return runnable[name]


def _host_features() -> set[str]:
    if "neon" in machine_sets() and sys.platform in ("darwin", "linux"):  # LLVM does not always find Arm's features
        hardware_capabilities, dot_product = 16, 1 << 20
        present = sys.platform == "darwin" or ctypes.CDLL(None).getauxval(hardware_capabilities) & dot_product
        return {"neon", "dotprod"} if present else set()
    from llvmlite import binding

    try:
        return {name for name, present in binding.get_host_cpu_features().items() if present}
    except RuntimeError:
        return set()
