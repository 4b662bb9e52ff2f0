"""Install the wheel in a Windows Python under Wine. Run the README's first example, and the tests of files, locks
and caches.

python -m scripts.checks.check_wine FOLDER [--only example|tests] [-- PYTEST_ARGUMENT...]

It needs x86-64 Linux with `wine`, `micromamba` and binutils' `ld`. FOLDER keeps the Python, the Wine prefix, the model
and the compiled kernels for the next run; the wheel is built afresh each time.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.checks.check_packaging import PROJECT, ROOT, build_wheel, readme_example, run

PYTHON = "3.11"  # later ones ask WMI for the platform, which Wine 8 can't answer
TOOLS = "pip", "pytest", "hypothesis", "colorama"  # pip goes by this host's markers, so it would leave colorama out
TESTS = (
    "tests/system",
    "tests/bulk",
    "tests/checkpoints/test_changed_files.py",
    "tests/checkpoints/test_folder.py",
    "tests/cli/test_quantize.py",
    "tests/cli/test_generate.py",
    "tests/engine/test_windows.py",  # sliding windows give KV pages back, and take them again
    "tests/kernels/test_library.py",
    "tests/quantisation/test_cache.py",
    "tests/test_text_files.py",
)
# Wheels written in Rust import this function, which Wine 8 has only under its older name.
FORWARDER = "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def wine_environment(folder):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "NPGPT_"))}
    return inherited | {
        "WINEPREFIX": str(folder / "prefix"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml=",
        "WINEPATH": windows_path(folder / "python/Library/bin"),
        "HF_HOME": windows_path(folder / "hub"),
        "HF_HUB_DISABLE_SYMLINKS": "1",
        "NUMBA_CACHE_DIR": windows_path(folder / "kernels"),
    }


def make_windows(folder, environment):
    """Make the Wine prefix and the Python, unless an earlier run did."""
    forwarder = folder / "prefix/drive_c/windows/system32/bcryptprimitives.dll"
    if not (folder / "python/python.exe").exists():
        packages = ["--platform", "win-64", "--channel", "conda-forge", f"python={PYTHON}"]
        no_pip = os.environ | {"MAMBA_ADD_PIP_AS_PYTHON_DEPENDENCY": "false"}  # it would go where Linux has it
        run("micromamba", "create", "--yes", "--prefix", folder / "python", *packages, env=no_pip)
    if not forwarder.exists():
        run("wine", "winecfg", "-v", "win10", env=environment)
    if not forwarder.exists():
        (folder / "forwarder.def").write_text(FORWARDER)
        run("ld", "-m", "i386pep", "--shared", "--entry", "0", folder / "forwarder.def", "-o", forwarder)


def install(folder, environment):
    """Install the dependencies with this host's pip, if they have changed, and the wheel with that of Windows."""
    extras = PROJECT["optional-dependencies"]
    wanted = [*PROJECT["dependencies"], *extras["json"], *extras["gguf"], *TOOLS]
    installed = folder / "python/requirements.txt"
    if not installed.exists() or installed.read_text().splitlines() != wanted:
        platform = ["--platform", "win_amd64", "--python-version", PYTHON, "--only-binary", ":all:"]
        target = ["--target", folder / "python/Lib/site-packages", "--upgrade", "--no-compile"]
        run(sys.executable, "-m", "pip", "install", *platform, *target, *wanted)
        installed.write_text("\n".join(wanted))
    shutil.rmtree(folder / "dist", ignore_errors=True)
    pip = ["-m", "pip", "--isolated", "install", "--no-index", "--no-deps", "--force-reinstall", "--no-compile"]
    run("wine", folder / "python/python.exe", *pip, windows_path(build_wheel(folder)), env=environment, input="")


def run_tests(folder, environment, arguments):
    """The tests import npgpt from the wheel, since src/ is not on their path."""
    command = ["wine", folder / "python/python.exe", "-m", "pytest", "-q", "-rfEs", "-p", "no:cacheprovider"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}  # Wine needs pipes
    with subprocess.Popen([*command, *(arguments or TESTS)], cwd=ROOT, env=environment, **pipes) as tests:
        while output := tests.stdout.read1():
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
    if tests.returncode:
        sys.exit("the tests failed")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pytest", nargs="*", help="run these tests instead")
    parser.add_argument("--only", choices=["example", "tests"])
    arguments = parser.parse_intermixed_args()
    if missing := [name for name in ("wine", "micromamba", "ld") if not shutil.which(name)]:
        parser.error(f"install {' and '.join(missing)} first")
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    environment = wine_environment(folder)
    make_windows(folder, environment)
    install(folder, environment)
    if arguments.only != "tests":
        npgpt, python = (["wine", folder / "python" / name] for name in ("Scripts/npgpt.exe", "python.exe"))
        readme_example(npgpt, python, folder, environment)
    if arguments.only != "example":
        run_tests(folder, environment, arguments.pytest)
    print("passed")


if __name__ == "__main__":
    main()
