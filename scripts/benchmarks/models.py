"""The benchmarks' models in each engine's files, which are made on first use and kept in ~/.cache/npgpt-peers.

    python -m scripts.benchmarks.models MODEL FORMAT...     makes the files, and prints their paths

A FORMAT is a GGUF type such as Q4_0, `int4` for a folder that npgpt has quantised, or `published` for safetensors.
The models of random_codes.py have only `int4` and Q4_0.

GGUF types need llama.cpp's `llama-quantize` on the path. Q4_K_M and IQ4_XS also need `llama-imatrix`: like published
files, they get an importance matrix, here from the text that npgpt's own quantiser calibrates on.
"""

import argparse
import shutil
import subprocess
import tempfile
from functools import partial
from importlib.resources import files
from pathlib import Path

from npgpt.binding.spec import open_spec
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.recipe import Recipe
from npgpt.system.host import default_threads
from npgpt.weights.format import to_float32
from scripts.benchmarks.environments import HOME, llama_program
from scripts.benchmarks.random_codes import GEOMETRIES, WRITERS
from scripts.benchmarks.random_models import CONFIGS, random_tensors, write_folder
from tests.support.gguf_writer import Deferred, vocabulary_settings, write_gguf

MODELS = {
    "gpt2": "openai-community/gpt2",
    "pythia-410m": "EleutherAI/pythia-410m",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
SPLITTING = {"gpt2": "gpt-2", "gpt_neox": "olmo", "llama": "smollm"}  # of the Hub models that are measured
CALIBRATED = "Q4_K_M", "IQ4_XS"
_FLOATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def model_files(model, formats, threads=None):
    """The path of each format of a model, which is a name in MODELS, CONFIGS or GEOMETRIES, or a Hub id."""
    model = MODELS.get(model, model)
    stem = model.replace("/", "--")
    paths = {each: HOME / f"{stem}.{each}{'.gguf' if each[0].isupper() else ''}" for each in formats}
    HOME.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=HOME) as scratch:
        exact, made = Path(scratch, "exact.gguf"), Path(scratch, "made")
        for format, path in paths.items():
            if path.exists():
                continue
            if model in GEOMETRIES:
                WRITERS[format](GEOMETRIES[model], made)
            elif format == "published":
                write_folder(CONFIGS[model], made)
            elif format in _FLOATS.values():
                _write_floats(model, made, format)
            else:
                if not exact.exists():
                    _write_floats(model, exact)
                if format == "int4":
                    quantise_to(open_spec(exact), Recipe("int4"), made, threads or default_threads())
                else:
                    flags = ["--imatrix", _importance_matrix(exact, stem)] if format in CALIBRATED else []
                    _run("llama-quantize", *flags, exact, made, format)
            shutil.move(made, path)
    return list(paths.values())


def _run(program, *arguments):
    done = subprocess.run([llama_program(program), *map(str, arguments)], capture_output=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{program} failed:\n{done.stderr[-2000:]}")


def _importance_matrix(exact, stem):
    path, made = HOME / f"{stem}.imatrix.gguf", exact.with_name("imatrix.gguf")
    if not path.exists():
        text = files("npgpt") / "quantisation/sample.txt"
        _run("llama-imatrix", "-m", exact, "-f", text, "-o", made, "-c", 512, "-t", default_threads(), "--no-ppl")
        shutil.move(made, path)
    return path


def _write_floats(model, path, kind=None):
    """Write a GGUF file, by default in the type that the weights are published in."""
    if model in CONFIGS:
        return write_gguf(path, CONFIGS[model], random_tensors(CONFIGS[model]), kind or "F16")
    spec = open_spec(model)
    stored, config = spec.tensors(), dict(spec.config)
    tensors = {name: Deferred(each.shape, partial(_read, each)) for name, each in stored.items()}
    largest = max(stored.values(), key=lambda each: each.shape[:1])
    settings = vocabulary_settings(spec.source.folder, SPLITTING[config["model_type"]])
    return write_gguf(path, config, tensors, kind or _FLOATS[largest.dtype], settings)


def _read(tensor):
    return to_float32(tensor.read())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"{', '.join([*MODELS, *CONFIGS, *GEOMETRIES])}, or a Hub id")
    parser.add_argument("formats", nargs="+")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    print(*model_files(options.model, options.formats, options.threads), sep="\n")
