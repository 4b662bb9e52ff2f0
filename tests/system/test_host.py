import os
from types import SimpleNamespace

import psutil
import pytest

from npgpt.errors import InvalidRequest
from npgpt.system import host

GB = 10**9
PLENTY = {"proc/meminfo": "MemTotal: 99000000 kB\nMemAvailable:   62500000 kB\n"}  # 64 GB


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A made-up /proc and /sys, for a process that may run on eight CPUs."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(host, "ROOT", tmp_path)

    def write(files):
        for name, text in (PLENTY | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


V1 = {
    "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100",
}
ARC = "proc/spl/kstat/zfs/arcstats"
V2 = {"proc/self/cgroup": "0::/pod/app\n"}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        ({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}, 4),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "100000 100000\n"}, 1),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "20000 100000\n"}, 1),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000\n"}, 8),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000\n", "sys/fs/cgroup/pod/cpu.max": "350000 100000"}, 3),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200\n"}, 2),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n"}, 8),
    ],
)
def test_threads(machine, files, threads):
    machine(files)
    assert host.default_threads() == threads


@pytest.mark.parametrize(
    ("files", "size"),
    [
        ({}, 64 * GB),
        (V2 | {"sys/fs/cgroup/pod/app/memory.max": "max\n"}, 64 * GB),
        (
            V2
            | {"sys/fs/cgroup/pod/memory.max": f"{8 * GB}", "sys/fs/cgroup/pod/memory.current": f"{7 * GB}"}
            | {"sys/fs/cgroup/pod/memory.stat": f"anon {2 * GB}\ninactive_file {4 * GB}\nactive_file {GB}\n"},
            6 * GB,
        ),
        (
            V1
            | {"sys/fs/cgroup/memory/memory.limit_in_bytes": f"{4 * GB}"}
            | {"sys/fs/cgroup/memory/memory.usage_in_bytes": f"{3 * GB}"}
            | {"sys/fs/cgroup/memory/memory.stat": f"active_file 0\ntotal_active_file {GB}\ntotal_inactive_file {GB}"},
            3 * GB,
        ),
        (V2 | {"sys/fs/cgroup/pod/memory.max": "max", "sys/fs/cgroup/pod/memory.high": f"{2 * GB}"}, 2 * GB),
        (V2 | {"sys/fs/cgroup/pod/memory.max": f"{GB}", "sys/fs/cgroup/pod/memory.high": f"{2 * GB}"}, GB),
        ({ARC: f"name type data\nc_min   4   {GB}\ndata_size   4   7\nsize   4   {9 * GB}\n"}, 72 * GB),
        ({ARC: f"c_min   4   {GB}\nsize   4   1000\n"}, 64 * GB),
        (
            {"proc/self/limits": f"Max address space  {3 * GB}  unlimited", "proc/self/status": "VmSize:\t1953125 kB"},
            GB,
        ),
    ],
)
def test_memory(machine, files, size):
    machine(files)
    assert host.available_memory() == size


def test_a_system_without_proc_or_affinity(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 12 if logical else 6)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8 * GB, available=3 * GB))
    assert (host.default_threads(), host.available_memory()) == (6, 3 * GB)


def test_macos_can_find_all_that_is_not_wired(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * GB, available=3 * GB, wired=2 * GB)
    )
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=GB))
    assert host.available_memory() == 3 * GB
    assert host.available_memory(under_pressure=True) == 13 * GB


def test_spare_memory_leaves_mapped_files_in_place(machine):
    machine({"proc/self/status": "RssFile:\t1953125 kB"})
    assert host.spare_memory() == 62 * GB


def test_the_total_is_within_a_containers_limit(machine):
    files = V2 | {"sys/fs/cgroup/pod/memory.high": f"{GB}", "sys/fs/cgroup/pod/memory.current": "5000"}
    machine(files)
    assert host.total_memory() == GB


def test_the_user_can_say_how_much_memory_there_is(machine, monkeypatch):
    machine({"proc/self/status": "RssAnon:\t1953125 kB"})
    monkeypatch.setenv("NPGPT_MEMORY", "100GB")
    assert (host.available_memory(), host.total_memory()) == (98 * GB, 100 * GB)
    monkeypatch.setenv("NPGPT_MEMORY", "lots")
    with pytest.raises(InvalidRequest, match="NPGPT_MEMORY"):
        host.available_memory()
