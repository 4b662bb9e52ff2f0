"""The peers' own environments, made on first use."""

import io
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

HOME = Path.home() / ".cache" / "npgpt-peers"
DOCS = Path(__file__).parents[2] / "docs"
_PEERS = {  # an environment, its packages, and a script in peers/
    "llama.cpp": ("llama", ["llama-cpp-python"], "llama_cpp_peer.py"),
    "OpenVINO": ("openvino", ["torch", "optimum-intel[openvino]"], "openvino_peer.py"),
    "encoders": ("encoders", ["sentence-transformers", "onnx", "onnxruntime"], "encoder_peer.py"),
}


def command(engine):
    """What runs an engine's script. pip builds llama.cpp from source, for this CPU."""
    scripts = Path(__file__).with_name("peers")
    if engine not in _PEERS:
        return [sys.executable, scripts / "npgpt_peer.py"]
    name, packages, script = _PEERS[engine]
    python, ready = HOME / name / "bin" / "python", HOME / name / "ready"
    if not ready.exists():
        print(f"setting up {engine} in {HOME / name}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", HOME / name], check=True)
        install = [python, "-m", "pip", "install", "--quiet", "--no-binary", "llama-cpp-python", *packages]
        subprocess.run(install, check=True, env=os.environ | {"CMAKE_ARGS": "-DGGML_NATIVE=ON"})
        # The exporter needs neither: one calls home, and the other breaks beside a CPU build of torch.
        subprocess.run(
            [python, "-m", "pip", "uninstall", "--quiet", "--yes", "openvino-telemetry", "torchvision"], check=True
        )
        ready.touch()
    return [python, scripts / script]


def llama_program(name):
    """One of llama.cpp's own programs, which its Python package leaves out."""
    return shutil.which(name) or sys.exit(f"this needs llama.cpp's {name} on the path")


def older_source(commit):
    """The folder that holds the npgpt package of an earlier commit."""
    folder = HOME / f"npgpt-{commit}"
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", "--format=zip", commit, "src"], cwd=DOCS.parent)
        zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    return folder / "src"


def write_between_marks(page, name, text):
    """Replace what lies between `<!-- name -->` and `<!-- /name -->` in a page."""
    before, start, rest = page.read_text(encoding="utf-8").partition(f"<!-- {name} -->\n")
    _, end, after = rest.partition(f"<!-- /{name} -->")
    if not (start and end):
        sys.exit(f"{page} has no marks for {name}")
    page.write_text(f"{before}{start}{text}\n{end}{after}", encoding="utf-8")
