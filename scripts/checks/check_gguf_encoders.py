"""Check the encoders on GGUF files that llama.cpp's own converter wrote.

    python -m scripts.checks.check_gguf_encoders TORCH_PYTHON LLAMA_SOURCE [--write]

TORCH_PYTHON has transformers, and LLAMA_SOURCE is a checkout of llama.cpp. The tiny models of models/encoders are held
to transformers' results; --write keeps their files there, for the tests. The real all-MiniLM-L6-v2 is converted with
its vocabulary, and held to its published files.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import npgpt
from npgpt.binding.spec import open_spec
from scripts.checks.check_encoders import MODELS, TEXTS
from tests.support import encoders
from tests.support.tiny import edit_config, read_tensors

NOMIC = {  # the converter insists on these
    **dict.fromkeys(("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"), False),
    "architectures": ["NomicBertModel"],
    "n_positions": 8192,
    "activation_function": "swiglu",
    "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
}
BARE = {"nomic_bert": ("nomic_bert.", NOMIC), "gemma3_text": ("model.", {"architectures": ["Gemma3TextModel"]})}
CONVERT = """
import json, logging, pathlib, sys
source, scratch, *folders = map(pathlib.Path, sys.argv[1:])
sys.path[:0] = [str(source), str(source / "gguf-py")]
import conversion, gguf
logging.disable(logging.WARNING)
for folder in folders:
    config = json.loads((folder / "config.json").read_text())
    kind, path = conversion.get_model_class(config["architectures"][0]), scratch / f"{folder.name}.gguf"
    converter = kind(folder, gguf.LlamaFileType(0), path, sentence_transformers_dense_modules=True)
    if folder.parent == scratch:  # the converter knows no tiny model's tokenizer
        converter.set_vocab = converter._set_vocab_none
    converter.write()
"""


def prepare(folder, family):
    """An embedder. Where the converter knows no classifier, it is saved as the bare model."""
    encoders.embedder(folder, family, modules=encoders.MODULES.get(family, ()))
    if family in BARE:
        prefix, config = BARE[family]
        tensors = {
            name.removeprefix(prefix): each for name, each in read_tensors(edit_config(folder, **config)).items()
        }
        heads = "pooler", "classifier", "score"
        save_file(
            {name: each for name, each in tensors.items() if not name.startswith(heads)}, folder / "model.safetensors"
        )
    if family == "nomic_bert":  # the converter asks this file for the tokenizer's kind
        shutil.copy(encoders.ENCODERS / "modernbert/tokenizer.json", folder)
    return folder


def check(options, scratch):
    real = open_spec(MODELS[0])
    real.tensors()
    folders = [prepare(scratch / family, family) for family in encoders.GGUF_FAMILIES]
    command = [options.torch_python, "-c", CONVERT, options.llama_source, scratch, real.source.folder, *folders]
    subprocess.run(command, check=True)
    errors = {}
    for family in encoders.GGUF_FAMILIES:
        path = scratch / f"{family}.gguf"
        errors[family] = encoders.gguf_error(path, family)
        if options.write:
            shutil.copy(path, encoders.ENCODERS)
    with npgpt.load(MODELS[0]) as published, npgpt.load(scratch / f"{real.source.folder.name}.gguf") as converted:
        texts = TEXTS[:-1]  # GGUF doesn't record where sentence-transformers cuts a text
        errors[MODELS[0]] = np.abs(converted.embed(texts) - published.embed(texts)).max()
    for name, error in errors.items():
        print(f"{name}: off by {error:.1e}")
    return max(errors.values()) < 2e-5


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("torch_python")
    parser.add_argument("llama_source")
    parser.add_argument("--write", action="store_true")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not check(parser.parse_args(), Path(folder)))


if __name__ == "__main__":
    main()
