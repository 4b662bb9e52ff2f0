"""Finds the machine code of kernels: in this process, in the cache on disk, or by compiling it.

The cache holds object files that need nothing of Numba, so a warm start imports only its code loader, llvmlite.
"""

import ctypes
import hashlib
import logging
import os
import platform
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from npgpt.errors import Unavailable, WriteError
from npgpt.kernels.registry import VARIANTS
from npgpt.kernels.sets import KernelSet
from npgpt.system.arrays import ceil_div
from npgpt.system.files import atomic_write, cache_home
from npgpt.system.host import default_threads
from npgpt.system.progress import progress_bar

logger = logging.getLogger(__name__)

MOST_COMPILERS = 4  # processes at once
SHIPPED = Path(__file__).with_name("compiled")  # where PyInstaller's hook puts an app's kernels

_COMPILER = "npgpt.kernels.compiler"
_INTERPRETER = re.compile(r"(platform-)?(python|pypy)[\d._dmtw]*(\.exe)?", re.IGNORECASE)
_DIGEST = hashlib.sha256().digest_size
_loaded: dict[tuple[str, str], int] = {}  # code is never unloaded: a thread may still be in it at exit
_unwritable: dict[Path, str] = {}  # the first kernel that each folder refused, which alone is warned of
_lock = threading.Lock()


def _forget_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_lock)


def addresses(kernel_set: KernelSet, names: Iterable[str], progress: bool = False) -> dict[str, int]:
    """Where each kernel's code is. Kernels that are already loaded never wait for another thread's compilation."""
    names = sorted(set(names))
    if any((kernel_set.name, name) not in _loaded for name in names):
        with _lock:
            missing = [name for name in names if (kernel_set.name, name) not in _loaded]
            for name, code in machine_code(kernel_set, missing, progress).items():
                _loaded[kernel_set.name, name] = load_code(name, code)
    return {name: _loaded[kernel_set.name, name] for name in names}


def cache_folder() -> Path:
    if (shipped := SHIPPED / _source_key()).is_dir():
        return shipped
    numba_cache = os.environ.get("NUMBA_CACHE_DIR")
    return (Path(numba_cache) / "npgpt" if numba_cache else cache_home() / "kernels") / _source_key()


@cache
def _source_key() -> str:
    """A hash of all that kernels are compiled from. An install without sources has byte code in their place."""
    kernels = Path(__file__).parent
    for suffix in ".py", ".pyc":
        if sources := sorted(kernels.rglob(f"*{suffix}")):
            break
    else:
        raise Unavailable(
            f"{kernels} holds no source files, by which compiled kernels are found: a frozen app must ship npgpt's "
            "as data (with PyInstaller, --collect-all npgpt), or use the numpy backend"
        )
    digest = hashlib.sha256(f"{sys.platform} {platform.machine()}".encode())
    for source in (*sources, kernels.parent / "weights" / f"format{suffix}"):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def machine_code(kernel_set: KernelSet, names: Sequence[str], progress: bool = False) -> dict[str, bytes]:
    """Each kernel's object file: from the cache, or compiled now and put there."""
    found = {name: code for name in names if (code := read_cached(kernel_set, name))}
    missing = [name for name in names if name not in found]
    if not missing:
        return found
    from concurrent.futures import ThreadPoolExecutor

    kills = list[Callable[[], None]]()

    def compile_share(share: Sequence[str]) -> None:
        for name, code in _compile(kernel_set, share, kills):
            found[name] = code
            write_cached(kernel_set, name, code)
            advance(1)

    jobs = min(default_threads(), MOST_COMPILERS, ceil_div(len(missing), MOST_COMPILERS))
    missing.sort(key=list(VARIANTS).index)  # deal the slow ones out evenly
    with (
        progress_bar(progress, f"Compiling {kernel_set.name} kernels", len(missing), "kernel") as advance,
        ThreadPoolExecutor(jobs) as pool,
    ):
        try:
            list(pool.map(compile_share, (missing[job::jobs] for job in range(jobs))))
        finally:  # after Ctrl-C, the pool would wait for them
            for kill in kills:
                kill()
    return found


def _cache_file(kernel_set: KernelSet, name: str) -> Path:
    return cache_folder() / f"{kernel_set.name}-{name}.bin"


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + code).digest()


def read_cached(kernel_set: KernelSet, name: str) -> bytes | None:
    path = _cache_file(kernel_set, name)
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, code = content[:_DIGEST], content[_DIGEST:]
    return code if checksum == _checksum(path, code) else None


def write_cached(kernel_set: KernelSet, name: str, code: bytes) -> None:
    path = _cache_file(kernel_set, name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(_checksum(path, code) + code)
    except (OSError, WriteError):
        if _unwritable.setdefault(folder := path.parent, name) == name:
            logger.warning("can't write to %s, so each start compiles; point NUMBA_CACHE_DIR elsewhere", folder)


def _python() -> str:
    """Find a Python to compile with. Where sys.executable is an app, running it would start the app again."""
    from multiprocessing.spawn import get_executable

    program = os.fsdecode(get_executable() or "python3")
    if program == sys.executable and (getattr(sys, "frozen", False) or not _INTERPRETER.fullmatch(Path(program).name)):
        raise Unavailable(
            f"kernels are missing from {cache_folder()}, and {program} is no Python that could compile them. Ship them "
            "with the app: run `npgpt compile` with NUMBA_CACHE_DIR set to a folder, and have the app set it to its "
            "copy of that folder. Or name a Python with multiprocessing.set_executable, or use the numpy backend"
        )
    return program


def _compile(
    kernel_set: KernelSet, names: Sequence[str], kills: list[Callable[[], None]]
) -> Iterator[tuple[str, bytes]]:
    """Numba's target and LLVM's options are global settings, so they get a process of their own."""
    import subprocess

    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [*sys.path, str(Path(__file__).parents[2])]))
    command = [_python(), "-P", "-m", _COMPILER, kernel_set.name]
    waiting, complaint = set(names), ""
    try:
        with subprocess.Popen(
            [*command, *names],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as child:
            kills.append(child.kill)
            for line in child.stdout or ():
                name, _, code = line.partition(" = ")
                if name not in waiting or not code.endswith("\n"):  # one that is killed may stop in mid-line
                    complaint += line
                    continue
                waiting.remove(name)
                yield name, bytes.fromhex(code)
    except OSError as error:
        complaint = str(error)
    if waiting:
        raise Unavailable(
            f"{command[0]} could not compile the {kernel_set.name} kernels; run `npgpt compile` first, or use the "
            f"numpy backend. It said:\n{complaint[-2000:]}"
        )


def load_code(name: str, code: bytes) -> int:
    """Link an object file into this process, for good, and return the address of its kernel."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    # If one outside symbol is missing, LLVM fills in none, and says nothing. This pointer then stays null.
    canary = binding.parse_assembly("@outside = external global i8\n@canary = global ptr @outside")
    linker = binding.create_mcjit_compiler(canary, machine)
    linker.add_global_mapping(canary.get_global_variable("outside"), 1)
    linker.add_object_file(binding.ObjectFileRef.from_data(code))
    linker.finalize_object()
    address = linker.get_function_address(f"npgpt_{name}")
    if not address or not ctypes.c_void_p.from_address(linker.get_global_value_address("canary")).value:
        raise Unavailable(f"the kernel {name} needs a symbol that this process lacks; use the numpy backend")
    linker.detach()
    return address
