"""The cache of machine code, through separate processes."""

import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from llvmlite import binding

from npgpt import NpgptError, Unavailable
from npgpt.kernels import library, sets

PROGRAM = """
import logging, sys
from npgpt.kernels import library, sets
logging.basicConfig()
compile = library._compile
library._compile = lambda *arguments: print("compiled") or compile(*arguments)
assert all(library.addresses(sets.chosen_set(), ["read_memory", "normalise"]).values())
assert "numba" not in sys.modules
"""


def start(cache, **environment):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", PROGRAM], env=environment, **pipes)


def finish(process):
    out, err = process.communicate()
    assert process.returncode == 0, err
    return out + err


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that eight processes filled at once."""
    cache = tmp_path_factory.mktemp("kernels")
    assert "compiled\n" in [finish(process) for process in [start(cache) for _ in range(8)]]
    assert len([path for path in cache.rglob("*") if path.is_file()]) == 2
    return cache


def test_a_copy_with_other_times_compiles_nothing_whatever_numba_is_told(filled, tmp_path):
    copy = shutil.copytree(filled, tmp_path / "copy")
    for path in copy.rglob("*"):
        os.utime(path, (1, 1))
    assert finish(start(copy, NUMBA_CPU_NAME="skylake", NUMBA_DISABLE_JIT="1")) == ""


@pytest.mark.parametrize("damage", ["truncated", "flipped", "swapped"])
def test_damaged_code_is_compiled_again(filled, tmp_path, damage):
    copy = shutil.copytree(filled, tmp_path / "copy")
    first, second = sorted(copy.rglob("*.bin"))
    good = first.read_bytes()
    flipped = good[:200] + bytes([good[200] ^ 1]) + good[201:]
    first.write_bytes({"truncated": good[:100], "flipped": flipped, "swapped": second.read_bytes()}[damage])
    assert finish(start(copy)) == "compiled\n"
    assert finish(start(copy)) == ""


def test_no_writable_cache_gives_one_warning(tmp_path):
    (tmp_path / "file").touch()
    assert finish(start(tmp_path / "file" / "cache")).count("NUMBA_CACHE_DIR") == 1


@pytest.fixture
def package_copy(tmp_path, monkeypatch):
    ignore = shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(Path(library.__file__).parents[1], tmp_path / "npgpt", ignore=ignore)
    monkeypatch.setattr(library, "__file__", str(copy / "kernels" / "library.py"))
    return copy


@pytest.mark.parametrize("source", ["kernels/simd/avx2.py", "weights/format.py"])
def test_an_edit_to_any_kernel_source_changes_the_folder(package_copy, source):
    before = library._source_key.__wrapped__()
    with open(package_copy / source, "a") as file:
        file.write("\n")
    assert library._source_key.__wrapped__() != before


def test_an_install_without_sources_is_keyed_by_its_byte_code_or_refused(package_copy):
    for source in list(package_copy.rglob("*.py")):
        source.rename(source.with_suffix(".pyc"))
    before = library._source_key.__wrapped__()
    (package_copy / "kernels" / "matmul.pyc").write_bytes(b"changed")
    assert library._source_key.__wrapped__() != before
    shutil.rmtree(package_copy / "kernels")
    with pytest.raises(NpgptError, match="frozen app"):
        library._source_key.__wrapped__()


def test_loaded_kernels_do_not_wait_for_another_threads_compilation():
    expected = library.addresses(sets.chosen_set(), ["normalise"])
    with ThreadPoolExecutor(1) as pool, library._lock:
        assert pool.submit(library.addresses, sets.chosen_set(), ["normalise"]).result(30) == expected


def test_a_host_without_a_python_to_start_is_told_the_way_out(monkeypatch):
    monkeypatch.setattr("multiprocessing.spawn.get_executable", lambda: "no-such-python")
    with pytest.raises(NpgptError, match="npgpt compile"):
        list(library._compile(sets.chosen_set(), ["read_memory"], []))


def test_a_compiler_that_dies_in_mid_line_leaves_nothing_in_the_cache(monkeypatch, tmp_path):
    (tmp_path / "dying.py").write_text("print('read_memory = 7f454c46', end='')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(library, "_COMPILER", "dying")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    with pytest.raises(Unavailable, match="could not compile"):
        library.machine_code(sets.chosen_set(), ["read_memory"])
    assert not list(tmp_path.rglob("*.bin"))


@pytest.mark.parametrize(("name", "frozen"), [("python", True), ("python-tutor.exe", False), ("uwsgi", False)])
def test_an_app_is_not_started_again_as_the_compiler(monkeypatch, tmp_path, name, frozen):
    app = str(tmp_path / name)
    monkeypatch.setattr("multiprocessing.spawn.get_executable", lambda: os.fsencode(app))
    monkeypatch.setattr(sys, "executable", app)
    monkeypatch.setattr(sys, "frozen", frozen, raising=False)
    monkeypatch.setattr(subprocess, "Popen", lambda command, **_: pytest.fail(f"started {command}"))
    with pytest.raises(Unavailable, match=r"npgpt compile.*NUMBA_CACHE_DIR"):
        list(library._compile(sets.chosen_set(), ["read_memory"], []))


def test_a_frozen_app_compiles_with_the_python_that_it_names(monkeypatch):
    python = sys.executable
    monkeypatch.setattr("multiprocessing.spawn.get_executable", lambda: python)
    monkeypatch.setattr(sys, "executable", "/opt/app")
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert dict(library._compile(sets.chosen_set(), ["read_memory"], []))["read_memory"]


def test_a_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(sets, "_host_features", set)
    monkeypatch.setenv("NPGPT_ISA", "avx2")
    with pytest.raises(NpgptError, match=r"avx2.*only: portable"):
        sets.chosen_set()


def kernel_that_calls(function):
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    body = f"%y = call i32 @{function}(i32 %x) nobuiltin\nret i32 %y"
    ir = f"declare i32 @{function}(i32)\ndefine i32 @npgpt_probe(i32 %x) {{\n{body}\n}}"
    return machine.emit_object(binding.parse_assembly(ir))


@pytest.mark.parametrize(("name", "calls"), [("probe", "no_such_function"), ("absent", "abs")])
def test_a_symbol_that_is_not_found_is_an_error_and_other_kernels_still_load(name, calls):
    with pytest.raises(Unavailable, match=f"{name} needs a symbol.*numpy backend"):
        library.load_code(name, kernel_that_calls(calls))
    address = library.load_code("probe", kernel_that_calls("abs"))
    assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(address)(-7) == 7
