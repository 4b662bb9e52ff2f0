"""Build a small app with PyInstaller, and run it with an empty home, no Python on the path, and no network.

python -m scripts.checks.check_pyinstaller [--onefile] [--hook-from-source]

It needs `pip install pyinstaller`, the extras, and Linux's `unshare`. The build compiles every kernel set that
the cache lacks; with NPGPT_ISA set, it ships only that one.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from shutil import which

from npgpt.pyinstaller import hook_dirs
from tests.support.tiny import TINY

BY_NAME = (
    "gguf",
    "soundfile",
    "num2words",
    "babel.units",
    "uvicorn",
    "chardet",
    "huggingface_hub",
)  # as npgpt imports some
UNUSED = "pandas", "pyarrow"  # tqdm and fsspec can use them, so they come along if installed; pandas brings Numba
GIVEN = TINY / "llama", *BY_NAME
APP = """
import sys, npgpt, pydantic

class Verdict(pydantic.BaseModel):
    ok: bool

print([__import__(name).__name__ for name in sys.argv[2:]])
for quant in None, "int4":
    with npgpt.load(sys.argv[1], quant=quant, prefix_dir="prefixes") as model:
        out = model.chat([{"role": "user", "content": "Is it?"}], json_schema=Verdict, seed=1)
        unique = model.generate("a", json_schema={"const": [1, 2], "uniqueItems": True})
        print(model.info.kernel_set, repr(out.parsed), out.tokens, unique.parsed)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--onefile", action="store_true")
    parser.add_argument("--hook-from-source", action="store_true", help="where npgpt's entry point is not installed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "app.py").write_text(APP)
        flags = ["--onefile"] * arguments.onefile + [
            "--additional-hooks-dir",
            *hook_dirs(),
        ] * arguments.hook_from_source
        flags += [f"--exclude-module={name}" for name in UNUSED]
        subprocess.run(
            [sys.executable, "-m", "PyInstaller", "--log-level=WARN", *flags, "app.py"], cwd=folder, check=True
        )
        own = os.environ | {"NPGPT_CACHE": str(folder / "cache")}
        expected = subprocess.check_output([sys.executable, "app.py", *GIVEN], cwd=folder, env=own, text=True)

        (home := folder / "home").mkdir()
        bare = {"HOME": str(home), "PATH": str(home), "NPGPT_ISA": os.environ.get("NPGPT_ISA", "")}
        app = folder / ("dist/app" if arguments.onefile else "dist/app/app")
        command = [which("unshare"), "--map-root-user", "--net", app, *GIVEN]
        done = subprocess.run(command, cwd=home, env=bare, capture_output=True, text=True)
        assert (done.returncode, done.stdout, done.stderr) == (0, expected, ""), done.stderr or done.stdout
        assert not list(home.rglob("*.bin")), "it compiled kernels"
        assert not [path for name in ("numba", "ray", *UNUSED) for path in folder.glob(f"dist/*/*/{name}")]
        size = sum(file.lstat().st_size for file in (folder / "dist").rglob("*"))
        print(f"{done.stdout}The app takes {size / 1e6:.0f} MB, and gives what its script does.")


if __name__ == "__main__":
    main()
