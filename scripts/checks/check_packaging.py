"""Install npgpt as its users do, each way in a new environment, and run it outside the checkout.

python -m scripts.checks.check_packaging [CHECK...] [--python PYTHON] [--folder DIR]

wheel       build the sdist, and from it a wheel; install that; run the README's first example, and the playground
git         the same, with the last commit from its git URL
oldest      install the lowest versions that pyproject.toml allows, compile afresh, and run the extras' tests
read-only   run the wheel with no writable home, on a copy of the cache of `npgpt compile` (POSIX only)

The first two download the README's model, and need `chromium` on the path.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import chdir, nullcontext
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.server_process import Server, running

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = ("server", "json", "gguf", "speech")
EXTRAS_TESTS = (
    "tests/text",
    "tests/server",
    "tests/speech",
    "tests/checkpoints/test_gguf.py",
    "tests/checkpoints/test_hub.py",
)
LARGEST_SDIST = 1_000_000
NOBODY = 65534
JOB = """
import json, sys
from importlib.resources import files
import npgpt
assert npgpt.__file__.startswith(sys.prefix), npgpt.__file__
for name in ("py.typed", "quantisation/sample.txt", "server/playground/index.html"):
    assert files("npgpt").joinpath(name).is_file(), name
with npgpt.load("model") as model:
    print(model.generate(json.loads(sys.argv[1]), max_tokens=24, temperature=0, ignore_eos=True).tokens)
"""


def run(*command, **keywords):
    """A Windows program writes to a pipe in its code page, so the output may not be in this host's encoding."""
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="backslashreplace", **keywords)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done


def install(place, python, *requirements):
    """Make an environment, and a copy of a tiny model beside it. Returns the folder of its programs."""
    run(python, "-m", "venv", "--without-pip", place / "env")
    programs = place / "env" / ("Scripts" if os.name == "nt" else "bin")
    run(sys.executable, "-m", "pip", "--python", place / "env", "install", "--no-compile", *requirements)
    shutil.copytree(ROOT / "models/tiny/gpt2", place / "model", dirs_exist_ok=True)
    return programs


def main_job(place, programs, environment, **user):
    """An exact run must give transformers' tokens, and an int4 run must finish. Returns what both said on stderr."""
    golden = np.load(place / "model/golden.npz")
    keywords = {"cwd": place, "env": environment, **user}
    exact = run(programs / "python", "-c", JOB, json.dumps(golden["prompt"].tolist()), **keywords)
    assert json.loads(exact.stdout) == golden["greedy"].tolist(), exact.stdout
    flags = ["-m", "model", "--quant", "int4", "--max-tokens", "8", "--ignore-eos", "--json"]
    rounded = run(programs / "npgpt", "generate", "Hello", *flags, **keywords)
    assert len(json.loads(rounded.stdout)["tokens"]) == 8, rounded.stdout
    return exact.stderr + rounded.stderr


def readme_example(npgpt, python, place, environment):
    """Run the README's first command, which quantises a model, and its first program, which finds that in the cache.

    `npgpt` and `python` are the starts of those two commands.
    """
    readme = (ROOT / "README.md").read_text("utf-8")
    arguments = shlex.split(re.search(r"^scripts/run (.*)", readme, re.MULTILINE)[1])
    program = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    with tempfile.TemporaryDirectory(dir=place) as cache:
        for command in [*npgpt, *arguments], [*python, "-c", program]:
            done = run(*command, cwd=cache, env=environment | {"NPGPT_CACHE": "."}, input="")
            print(done.stdout, done.stderr, sep="\n", flush=True)
            assert done.stdout.strip(), "it wrote no text"
            assert len(list(Path(cache).glob("quantised/*/npgpt.json"))) == 1, "the cache should hold one model"


def playground(place, programs, environment):
    """In a browser, the served page must show the text that `generate` prints."""
    flags = ["-m", "model", "--temperature", "0", "--max-tokens", "8", "--json"]
    expected = json.loads(run(programs / "npgpt", "generate", "Hello", *flags, cwd=place, env=environment).stdout)
    command = [programs / "npgpt", "serve", "-m", "model", "--port", 0]
    with chdir(place), running(command, environment) as child, chromium() as browser:
        page = browser.new_page()
        page.goto(Server(*child).url.removesuffix("v1"))
        for label, value in {"Prompt": "Hello", "Temperature": "0", "Max tokens": "8"}.items():
            page.get_by_label(label).fill(value)
        page.get_by_role("button", name="Generate").click()
        expect(page.locator("#figures")).to_be_visible(timeout=60_000)
        expect(page.get_by_role("button", name="Stop")).to_be_disabled(timeout=60_000)
        assert expected["text"] and page.locator("#output").text_content() == "Hello" + expected["text"]


def with_own_cache(place):
    """Kernels still come from NUMBA_CACHE_DIR, if that is set. No module comes from PYTHONPATH."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return inherited | {"NPGPT_CACHE": tempfile.mkdtemp(dir=place)}


def check_as_a_newcomer(place, python, origin):
    """Install a wheel or a URL, first with no extra and then with the server's packages."""
    programs, environment = install(place, python, origin), with_own_cache(place)
    main_job(place, programs, environment)
    readme_example([programs / "npgpt"], [programs / "python"], place, environment)
    playground(place, install(place, python, *PROJECT["optional-dependencies"]["server"]), environment)


def build_wheel(place):
    """Build the sdist, and from it the wheel, unless `place` has them. Returns the wheel."""
    if not (place / "dist").exists():
        run(sys.executable, "-m", "pip", "install", "--target", place / "tools", "hatchling")
        tools = os.environ | {"PYTHONPATH": str(place / "tools")}
        run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", place / "dist", cwd=ROOT, env=tools)
        (sdist,) = (place / "dist").glob("*.tar.gz")
        assert sdist.stat().st_size < LARGEST_SDIST, sdist.stat().st_size
        build = ["wheel", "--no-deps", "--no-build-isolation", "-w", place / "dist", sdist]
        run(sys.executable, "-m", "pip", *build, env=tools)
    (wheel,) = (place / "dist").glob("*.whl")
    return wheel


def check_wheel(folder, python):
    place = folder / "wheel"
    check_as_a_newcomer(place, python, build_wheel(place))


def check_git(folder, python):
    check_as_a_newcomer(folder / "git", python, f"git+{ROOT.as_uri()}")


def check_oldest(folder, python):
    place = folder / "oldest"
    declared = PROJECT["dependencies"] + [each for name in EXTRAS for each in PROJECT["optional-dependencies"][name]]
    floors = [each.replace(">=", "==") for each in declared]
    programs = install(place, python, ROOT, *floors, "pytest", "hypothesis", "openai", "jsonschema", "playwright")
    environment = with_own_cache(place) | {"NUMBA_CACHE_DIR": str(place / "kernels")}
    main_job(place, programs, environment)
    if "avx512" in run(programs / "python", "-c", "from npgpt.kernels.sets import *; print(*machine_sets())").stdout:
        run(programs / "python", "-m", "npgpt.kernels.compiler", "avx512", "matmul_int4", cwd=place)
    run(programs / "python", "-m", "pytest", "-q", "-k", "not published", *EXTRAS_TESTS, cwd=ROOT, env=environment)


def check_read_only(folder, python):
    """Root can write anywhere, so it runs the job as nobody, who must be able to run PYTHON."""
    place = folder / "wheel"
    programs = install(place, python, build_wheel(place))
    made = Path(run(programs / "npgpt", "compile").stdout.strip().partition(", in ")[2])
    image = Path(tempfile.mkdtemp(dir=place))
    shutil.copytree(made, image / "kernels/npgpt" / made.name)
    for path in image.rglob("*"):
        os.utime(path, (1, 1))
    environment = {"HOME": str(image), "NUMBA_CACHE_DIR": str(image / "kernels")}
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    folder.chmod(0o755)
    run("chmod", "-R", "a+rX,a-w", place)
    try:
        said = main_job(place, programs, environment, **user)
    finally:
        run("chmod", "-R", "u+w", place)
    assert "NUMBA_CACHE_DIR" not in said, said  # a kernel compiled here could not be kept, which gives a warning
    assert "NPGPT_CACHE" in said, said  # the quantised model stayed in memory


CHECKS = {"wheel": check_wheel, "git": check_git, "oldest": check_oldest, "read-only": check_read_only}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="by default, all")
    parser.add_argument("--python", default=sys.executable, help="the interpreter of the new environments")
    parser.add_argument("--folder", help="keep the environments here, and reuse any that it has")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(CHECKS):
        parser.error(f"no check {min(unknown)!r}; there are: {', '.join(CHECKS)}")
    with nullcontext(arguments.folder) if arguments.folder else tempfile.TemporaryDirectory() as name:
        for check in arguments.checks or CHECKS:
            CHECKS[check](Path(name).resolve(), arguments.python)
            print(f"{check}: passed", flush=True)
