"""The kernel sets, one an instruction set, and which of them this CPU can run."""

import ctypes
import os
import platform
import sys
from typing import NamedTuple

from npgpt.errors import NpgptError


class Tuning(NamedTuple):
    """How matmuls use the CPU. No choice changes the order of any sum."""

    prefetch: int = 1280  # bytes ahead, while a few tokens wait for memory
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
    splits: bool = False  # whether its bfloat16 matmul takes activations that are split into terms
    llvm_options: tuple[str, ...] = ()


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_AMX = (*_AVX512, "amx-tile", "amx-int8", "amx-bf16")
# To 64 bytes. On Zen 3 the same loop is up to 4% slower where it happens to straddle one more cache line.
_ALIGN_LOOPS = "-x86-experimental-pref-innermost-loop-alignment=6"
_BEST_FIRST = (
    KernelSet("amx", "x86", "x86-64-v4", _AMX, Tuning(prefetch=4096, streams=1), splits=True),
    KernelSet("avx512", "x86", "x86-64-v4", _AVX512, Tuning(prefetch=4096, streams=1)),
    KernelSet("avxvnni", "x86", "x86-64-v3", (*_AVX2, "avxvnni")),
    KernelSet("avx2", "x86", "x86-64-v3", _AVX2, llvm_options=(_ALIGN_LOOPS,)),
    KernelSet("neon", "arm", "generic", ("neon", "dotprod")),
    KernelSet("portable", None, "generic", ()),
)
_ONLY_BY_NAME = {"amx"}  # until it has passed its tests on the hardware
_MACHINES = {"x86_64": "x86", "amd64": "x86", "aarch64": "arm", "arm64": "arm"}


def machine_sets() -> dict[str, KernelSet]:
    """The sets for this processor architecture, best first."""
    machine = _MACHINES.get(platform.machine().lower())
    return {each.name: each for each in _BEST_FIRST if each.machine in (machine, None)}


def runnable_sets() -> dict[str, KernelSet]:
    return {each.name: each for each in _cpu_sets() if _permitted(each)}


def chosen_set() -> KernelSet:
    name = os.environ.get("NPGPT_ISA")
    for each in _cpu_sets():
        if each.name != name if name else each.name in _ONLY_BY_NAME:
            continue
        if _permitted(each):
            return each
        if name:
            raise NpgptError(f"NPGPT_ISA is {name!r}, but the system refuses AMX: it needs Linux 5.16 or later")
    raise NpgptError(f"NPGPT_ISA is {name!r}, but this CPU runs only: {', '.join(each.name for each in _cpu_sets())}")


def _cpu_sets() -> list[KernelSet]:
    features = _host_features()
    return [each for each in machine_sets().values() if features.issuperset(each.features)]


def _permitted(kernel_set: KernelSet) -> bool:
    """Ask Linux for the tiles, if the set uses them. Its answer holds for all threads, and for forked children."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return "amx-tile" not in kernel_set.features or (
        sys.platform == "linux" and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0
    )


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
