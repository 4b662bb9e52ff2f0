import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import npgpt
from npgpt.binding import quantised_folder
from npgpt.system import host, topology
from npgpt.system.reserved import ReservedMemory
from tests.support.tiny import TINY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")

CPU = "sys/devices/system/cpu/cpu"
TWO_NODES = {"sys/devices/system/node/node0/cpulist": "0-1,4-5", "sys/devices/system/node/node2/cpulist": "2-3,6-7"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(files, cpus=range(8)):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus))
        for name, text in {"proc/self/numa_maps": "55d0c8a00000 default file=/usr/bin/python", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    for module in host, topology:
        monkeypatch.setattr(module, "ROOT", tmp_path)
    for name in "fast_cores", "numa_nodes":  # without their caches
        monkeypatch.setattr(topology, name, getattr(topology, name).__wrapped__)
    return make


def test_intels_performance_cores(machine):
    siblings = {f"{CPU}{n}/topology/thread_siblings_list": f"{n & 2}-{n | 1}" for n in range(4)}
    machine({"sys/devices/cpu_core/cpus": "0-3", **siblings})
    assert topology.fast_cores() == (2, {0, 1, 2, 3})


@pytest.mark.parametrize(("capacities", "fast"), [([400, 400, 900, 1024], {2, 3}), ([1024] * 4, set())])
def test_arms_big_cores(machine, capacities, fast):
    machine({f"{CPU}{n}/cpu_capacity": each for n, each in enumerate(capacities)}, range(4))
    assert topology.fast_cores() == (len(fast), fast)


@pytest.mark.parametrize(
    ("more", "cpus", "nodes"),
    [({}, range(8), [0, 2]), ({}, [0, 5], []), ({"proc/self/numa_maps": "55d0c8a00000 bind:0 anon=1"}, range(8), [])],
    ids=["two sockets", "confined to one", "under numactl"],
)
def test_numa_nodes(machine, more, cpus, nodes):
    machine(TWO_NODES | more, cpus)
    assert topology.numa_nodes() == nodes


def test_the_system_takes_the_policy(monkeypatch):
    if not (maps := Path("/proc/self/numa_maps")).exists() or "Seccomp:\t2" in Path("/proc/self/status").read_text():
        pytest.skip("this system has no memory policies, or may forbid them")
    monkeypatch.setattr(topology, "numa_nodes", lambda: [0])
    memory = topology.interleave(ReservedMemory(2**20).bytes)
    assert re.search(rf"^{memory.ctypes.data:x} interleave:0", maps.read_text(), re.MULTILINE)


def test_mapped_weights_are_copied_where_there_are_several_nodes(monkeypatch):
    mapped = npgpt.load(TINY / "llama", quant="int4")
    monkeypatch.setattr(quantised_folder, "numa_nodes", lambda: [0, 1])
    copied = npgpt.load(TINY / "llama", quant="int4")
    matrices = [part for each in copied.runtime.engine.backend.weights.projections.values() for part in each.parts]
    assert all(matrix.data.flags.writeable for matrix in matrices)
    np.testing.assert_array_equal(copied.logits([1, 2, 3]), mapped.logits([1, 2, 3]))
