"""What this process may use of its machine: cores and memory, within a container's limits."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def default_threads(root: Path = _ROOT) -> int:
    """One thread for each physical core that we may run on, and no more than the CPU quota pays for."""
    return max(1, min([_physical_cores(root), *_cpu_quotas(root)]))


def available_memory(root: Path = _ROOT) -> int:
    """The bytes that this process can still take without swapping or being killed."""
    return max(0, min([_free_memory(root), *_memory_allowances(root), *_address_space_left(root)]))


def peak_memory() -> int | None:
    """The most bytes that this process has had resident, where the system tells."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _physical_cores(root: Path) -> int:
    if hasattr(os, "sched_getaffinity"):
        cpus = root / "sys/devices/system/cpu"
        return len({_read(cpus / f"cpu{n}/topology/thread_siblings_list") or n for n in os.sched_getaffinity(0)})
    if sys.platform == "darwin":  # efficiency cores would hold the others back
        for name in ("hw.perflevel0.physicalcpu", "hw.physicalcpu"):
            if (count := _output_of("/usr/sbin/sysctl", "-n", name)).isdigit():
                return int(count)
    return (os.cpu_count() or 2) // 2  # assume two threads a core


def _cpu_quotas(root: Path) -> Iterator[int]:
    for group in _control_groups(root, "cpu"):
        limit = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        if match := re.fullmatch(r"(\d+) ([1-9]\d*)", limit):  # no limit is "max" or -1
            yield int(match[1]) // int(match[2])


def _memory_allowances(root: Path) -> Iterator[int]:
    for group in _control_groups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit():
            stat = _read(group / "memory.stat")
            scope = "total_" if "total_active_file" in stat else ""
            file_cache = _field(stat, f"{scope}active_file") + _field(stat, f"{scope}inactive_file")  # it gives way
            yield int(limit) - max(0, int(used or 0) - file_cache)


def _address_space_left(root: Path) -> Iterator[int]:
    """`ulimit -v` and `-d`, which batch schedulers set."""
    for name, used in ("Max address space", "VmSize:"), ("Max data size", "VmData:"):
        if limit := _field(_read(root / "proc/self/limits"), name):
            yield limit - 1024 * _field(_read(root / "proc/self/status"), used)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup's folder and its ancestors', in version 1 or 2. Inside a container only the top one may exist."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def _free_memory(root: Path) -> int:
    if kilobytes := _field(_read(root / "proc/meminfo"), "MemAvailable:"):
        return 1024 * kilobytes
    if sys.platform == "win32":
        import ctypes

        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its length, the total memory, the available memory...
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[2]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")  # macOS compresses other programs to make room


def _field(text: str, name: str) -> int:
    match = re.search(rf"^{name}\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _output_of(*command: str) -> str:
    import subprocess

    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
