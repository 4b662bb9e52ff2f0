import ctypes
import mmap
import sys

import pytest

import npgpt
from npgpt.system.reserved import ReservedMemory
from tests.support.tiny import TINY

PAGE = mmap.PAGESIZE


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS keeps a released page's bytes until it needs the memory")
def test_a_release_frees_only_the_pages_that_lie_wholly_in_its_range():
    memory = ReservedMemory(4 * PAGE)
    memory.commit(0, 4 * PAGE)
    memory.bytes[:] = 1
    memory.release(PAGE - 1, 3 * PAGE + 1)
    memory.release(1, 2)
    memory.commit(PAGE - 1, 3 * PAGE + 1)
    assert memory.bytes.reshape(4, PAGE).sum(1).tolist() == [PAGE, 0, 0, PAGE]


def committed_bytes(array):
    """Walk an array's regions. A MEMORY_BASIC_INFORMATION has its size in word 3, and its state in word 4."""
    region, address, total = (ctypes.c_uint64 * 6)(), array.ctypes.data, 0
    while address < array.ctypes.data + array.nbytes:
        assert ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(address), region, ctypes.c_size_t(48))
        address += region[3]
        total += region[3] * (region[4] & 0xFFFFFFFF == 0x1000)
    return total


@pytest.mark.skipif(sys.platform != "win32", reason="other systems commit memory at the first touch")
def test_windows_commits_only_the_kv_pages_in_use():
    with npgpt.load(TINY / "gpt2") as model:
        backend = model.runtime.engine.backend
        cache = backend._caches[0].memory.bytes
        assert committed_bytes(cache) == 0
        model.generate([5, 9], max_tokens=100, ignore_eos=True)
        assert committed_bytes(cache) == 4 * backend.groups[0].page_bytes < cache.nbytes
        backend.release(0, range(4))
        assert committed_bytes(cache) == 0
