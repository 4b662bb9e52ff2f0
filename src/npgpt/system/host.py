"""What this process may use of its machine: cores and memory, within a container's limits."""

import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from npgpt.system.sizes import size_in_bytes

MAX_THREADS = 256  # that a caller may ask for

ROOT = Path("/")  # above proc and sys
_blas_lock = threading.Lock()


def default_threads() -> int:
    """Count the physical cores that this process may run on, up to its CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        cores = physical_cores(os.sched_getaffinity(0))
    else:
        cores = _psutil().cpu_count(logical=False)
    return max(1, min([cores or 1, *_cpu_quotas()]))


def physical_cores(cpus: Iterable[int]) -> int:
    return len({read_sys(f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list") or n for n in cpus})


def available_memory(*, mapped: int = 0, under_pressure: bool = False) -> int:
    """Return the bytes that this process can still take without swapping or being killed.

    The system counts mapped files as free memory, so name the bytes of those that must stay resident.
    `under_pressure` adds what macOS would find by compressing other programs' memory and dropping their files.
    """
    if stated := _stated_memory():
        resident = stated - _private_memory()
    else:
        free = max(_free_memory(), _unwired_memory() if under_pressure else 0)
        resident = min([free, *(limit - used for limit, used in _memory_limits())])
    return max(0, min([resident - mapped, *_address_space_left()]))


def spare_memory() -> int:
    """Return the bytes that this process can take without pushing out the files that it has mapped, such as weights."""
    return available_memory(mapped=1024 * _field(read_sys("proc/self/status"), "RssFile:"), under_pressure=True)


def total_memory() -> int:
    """Return the bytes that this process could have if nothing else ran."""
    return _stated_memory() or min([_psutil().virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def peak_memory() -> int:
    """Return the most bytes that this process has had resident."""
    if sys.platform == "win32":
        return _psutil().Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def allow_open_files(wanted: int) -> int:
    """Raise this process's limit on open files towards `wanted`. Returns how many of them it may have."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with suppress(ValueError, OSError):  # macOS has a lower limit than it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep NumPy to one thread while a block runs. The limit is the process's, so one block at a time sets it."""
    from threadpoolctl import threadpool_limits

    with ExitStack() as stack:
        if _blas_lock.acquire(blocking=False):
            stack.callback(_blas_lock.release)
            stack.enter_context(threadpool_limits(1, "blas"))
        yield


def _cpu_quotas() -> Iterator[int]:
    for group in _control_groups("cpu"):
        limit = " ".join(read_sys(group / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        if match := re.fullmatch(r" *(\d+) ([1-9]\d*) *", limit):  # from cgroup 2 or 1; no limit is "max" or -1
            yield int(match[1]) // int(match[2])


def _stated_memory() -> int:
    """What the user says that this process may have in all, in place of what the system says; 0 if they don't."""
    return size_in_bytes("NPGPT_MEMORY", os.environ.get("NPGPT_MEMORY") or "0")


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Yield each cgroup's limits, with the bytes that it can't reclaim. Above memory.high, a process crawls."""
    for group in _control_groups("memory"):
        limits = (read_sys(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        if numbers := [int(limit) for limit in limits if limit.isdigit()]:
            used = read_sys(group / "memory.current") or read_sys(group / "memory.usage_in_bytes")
            stat = read_sys(group / "memory.stat")
            scope = "total_" if "total_active_file" in stat else ""
            file_cache = _field(stat, f"{scope}active_file") + _field(stat, f"{scope}inactive_file")  # reclaimable
            yield min(numbers), max(0, int(used or 0) - file_cache)


def _address_space_left() -> Iterator[int]:
    """Yield what is left under `ulimit -v` and `-d`, which batch schedulers set."""
    for name, used in ("Max address space", "VmSize:"), ("Max data size", "VmData:"):
        if limit := _field(read_sys("proc/self/limits"), name):
            yield limit - 1024 * _field(read_sys("proc/self/status"), used)


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of our cgroup (version 1 or 2) and its ancestors. A container may have only the top one."""
    for line in read_sys("proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount, group = Path("sys/fs/cgroup", controllers and controller), Path(path.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def _free_memory() -> int:
    if not (kilobytes := _field(read_sys("proc/meminfo"), "MemAvailable:")):
        return int(_psutil().virtual_memory().available)
    arc = read_sys("proc/spl/kstat/zfs/arcstats")  # ZFS's cache, which Linux counts as taken: name, type, value
    return 1024 * kilobytes + max(0, _field(arc, r"size\s+\d+") - _field(arc, r"c_min\s+\d+"))


def _unwired_memory() -> int:
    """All that macOS doesn't pin and this process doesn't hold; 0 on a system that has no wired pages."""
    if read_sys("proc/meminfo"):
        return 0
    memory = _psutil().virtual_memory()
    return memory.total - memory.wired - _private_memory() if hasattr(memory, "wired") else 0


def _private_memory() -> int:
    """This process's resident bytes, without its mapped files where the system tells them apart."""
    if kilobytes := _field(read_sys("proc/self/status"), "RssAnon:"):
        return 1024 * kilobytes
    return _psutil().Process().memory_info().rss


def _psutil() -> Any:
    """Linux needs it only for rare calls, and importing it would add a twentieth to a warm start."""
    import psutil

    return psutil


def _field(text: str, name: str) -> int:
    match = re.search(rf"^{name}\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


def read_sys(path: str | Path) -> str:
    try:
        return (ROOT / path).read_text(errors="replace").strip()
    except OSError:
        return ""
