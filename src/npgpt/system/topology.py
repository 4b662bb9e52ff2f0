"""The machine's shape, as Linux tells it: which cores are fast, and which NUMA nodes are ours."""

import ctypes
import mmap
import os
import platform
from functools import cache
from pathlib import Path

import numpy as np

from npgpt.system.host import ROOT, physical_cores, read_sys

_MBIND = {"x86_64": 237, "aarch64": 235}  # the system call, which the C library doesn't wrap
_INTERLEAVE = 3
_FAST_SHARE = 0.7  # of the fastest core's capacity; a phone's middle cores count as fast


@cache
def fast_cores() -> tuple[int, set[int]]:
    """How many of our cores are fast, and their CPUs. Where all are alike, there are none."""
    ours = _our_cpus()
    fast = _cpu_list("sys/devices/cpu_core/cpus") & ours  # Intel's
    if not fast and read_sys("sys/devices/system/cpu/cpu0/cpu_capacity"):
        capacities = {cpu: int(read_sys(f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity") or 0) for cpu in ours}
        fast = {cpu for cpu in ours if capacities[cpu] >= _FAST_SHARE * max(capacities.values())}
    return (physical_cores(fast), fast) if fast and fast != ours else (0, set())


@cache
def numa_nodes() -> list[int]:
    """The nodes that we run on. None if there is only one, or if the user has set a policy, as with numactl."""
    lists, ours = (ROOT / "sys/devices/system/node").glob("node*/cpulist"), _our_cpus()
    nodes = sorted(int(each.parent.name.removeprefix("node")) for each in lists if _cpu_list(each) & ours)
    return nodes if len(nodes) > 1 and " default" in read_sys("proc/self/numa_maps")[:40] else []


def interleave(memory: np.ndarray) -> np.ndarray:
    """Spread a new array's pages over our nodes, so that all their memory controllers serve it."""
    if (nodes := numa_nodes()) and (number := _MBIND.get(platform.machine())):
        mask = np.packbits(np.isin(np.arange(1024), nodes), bitorder="little")
        start, end = memory.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE, memory.ctypes.data + memory.nbytes
        arguments = number, start, end - start, _INTERLEAVE, mask.ctypes.data, 1024, 0
        ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments))  # where a container forbids it, nothing changes
    return memory


def _our_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def _cpu_list(path: str | Path) -> set[int]:
    """Read a list such as "0-7,16"."""
    ranges = [each.split("-") for each in read_sys(path).split(",") if each]
    return {cpu for each in ranges for cpu in range(int(each[0]), int(each[-1]) + 1)}
