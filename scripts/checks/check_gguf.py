"""Check npgpt on GGUF files that llama.cpp has quantised, against transformers on their dequantised weights.

    python -m scripts.checks.check_gguf LLAMA_PYTHON TORCH_PYTHON MODEL TYPE... [--backend numpy] [--pre smollm]

LLAMA_PYTHON has llama-cpp-python, and TORCH_PYTHON has transformers. llama.cpp also runs the float32 file, which shows
that its layout is the real one. With --pre the file carries the tokenizer, whose ids must be the original's.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import npgpt
from npgpt.binding.spec import open_spec
from npgpt.text.tokenizer import load_tokenizer
from npgpt.weights.format import to_float32
from tests.support.gguf_writer import dequantised, vocabulary_settings, write_gguf

LLAMA = """
import ctypes, sys, numpy as np, llama_cpp as llama
folder, *kinds = sys.argv[1:]
quiet = llama.llama_log_callback(lambda *_: None)
llama.llama_log_set(quiet, None)
llama.llama_backend_init()
source, ids = f"{folder}/F32.gguf".encode(), np.load(f"{folder}/ids.npy").tolist()
for kind in set(kinds) - {"F32"}:
    options = llama.llama_model_quantize_default_params()
    options.ftype, options.nthread = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}"), 1
    assert not llama.llama_model_quantize(source, f"{folder}/{kind}.gguf".encode(), ctypes.byref(options)), kind
model = llama.llama_model_load_from_file(source, llama.llama_model_default_params())
options = llama.llama_context_default_params()
options.n_threads = options.n_threads_batch = 1
options.flash_attn_type = options.type_k = options.type_v = 0
context, batch = llama.llama_init_from_model(model, options), llama.llama_batch_init(len(ids), 0, 1)
batch.n_tokens = len(ids)
for i, token in enumerate(ids):
    batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = token, i, 1, 0, True
assert not llama.llama_decode(context, batch)
shape = len(ids), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
np.save(f"{folder}/llama.npy", np.ctypeslib.as_array(llama.llama_get_logits(context), shape))
"""
TRANSFORMERS = """
import sys, numpy as np, torch, transformers
folder, *kinds = sys.argv[1:]
transformers.logging.disable_progress_bar()
for kind in kinds:
    model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/{kind}", dtype=torch.float32)
    with torch.no_grad():
        np.save(f"{folder}/{kind}.npy", model(torch.tensor(np.load(f"{folder}/ids.npy"))[None]).logits[0].numpy())
"""
MOST_KL = {"float32": 1e-4, "auto": 2e-3}  # by activations
TEXT = (
    "In 1905, aged 26, Einstein published four papers.  They changed physics:\n\n\tdef energy(m):\n"
    "        return m * 299792458 ** 2   # 日本語 café 🙂 it's <|endoftext|> THE END"
)


def divergence(theirs, ours):
    p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (np.float64(theirs), np.float64(ours)))
    return (np.exp(p) * (p - q)).sum(axis=1).mean()


def check(options, folder):
    spec = open_spec(options.model)
    config = dict(spec.config)
    tensors = {name: to_float32(each.read()) for name, each in spec.tensors().items()}
    shapes = {name: each.shape for name, each in tensors.items()}
    write_gguf(
        folder / "F32.gguf",
        config,
        tensors,
        settings=options.pre and vocabulary_settings(spec.source.folder, options.pre),
    )
    del tensors
    tokenizer = load_tokenizer(spec.metadata_files)
    ids = (
        tokenizer.encode(TEXT) if tokenizer else np.random.default_rng(0).integers(0, config["vocab_size"], 48).tolist()
    )
    np.save(folder / "ids.npy", ids)
    subprocess.run([options.llama_python, "-c", LLAMA, folder, *options.types], check=True)
    for kind in options.types:
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(config))
        save_file(dequantised(folder / f"{kind}.gguf", config, shapes), folder / kind / "model.safetensors")
    subprocess.run([options.torch_python, "-c", TRANSFORMERS, folder, *options.types], check=True)
    passed = True
    for kind, reference in [("F32", "llama"), *zip(options.types, options.types, strict=True)]:
        for activations, most in MOST_KL.items():
            with npgpt.load(folder / f"{kind}.gguf", backend=options.backend, activations=activations) as model:
                kl = divergence(np.load(folder / f"{reference}.npy"), model.logits(ids))
                same_ids = not options.pre or model.tokenizer.encode(TEXT) == ids
            peer = "llama.cpp" if reference == "llama" else "transformers"
            result = f"mean KL from {peer} {kl:.1e}" + ("" if same_ids else "; the ids DIFFER")
            print(f"{options.model} {kind}, {activations} activations: {result}")
            passed &= same_ids and kl < most
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for argument in ("llama_python", "torch_python", "model"):
        parser.add_argument(argument)
    parser.add_argument("types", nargs="+")
    parser.add_argument("--backend", default="native")
    parser.add_argument("--pre", help="llama.cpp's name for the tokenizer: gpt-2, olmo, smollm")
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(not check(parser.parse_args(), Path(scratch)))
