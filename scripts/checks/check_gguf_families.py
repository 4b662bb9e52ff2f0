"""Check each family on a GGUF file that llama.cpp's own converter wrote, against transformers and llama.cpp.

    python -m scripts.checks.check_gguf_families LLAMA_PYTHON TORCH_PYTHON LLAMA_SOURCE [NAME...]

LLAMA_PYTHON has llama-cpp-python, TORCH_PYTHON has transformers, and LLAMA_SOURCE is a checkout of llama.cpp. The
models have random weights and the configs of models/tiny, less what GGUF can't record. The tests' own GGUF writer must
give the converter's tensors. The families that it can't write are converted as they stand in models/tiny, and compared
with transformers alone. --save keeps those files in models/gguf, for the tests.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

import npgpt
from scripts.checks.check_gguf import LLAMA, divergence
from tests.support.gguf_writer import write_gguf
from tests.support.tiny import MODELS, TINY, edit_config, edit_tensors, golden, read_tensors

NO_WINDOW = {"sliding_window": None, "use_sliding_window": False, "layer_types": None}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 48}
OSS_YARN = YARN | {"rope_theta": 50.0, "truncate": True}  # llama.cpp always truncates
CHANGES = {  # to a tiny model's config
    "llama3": {},
    "llama_linear": {},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen2_yarn": NO_WINDOW,
    "qwen3": {},
    "qwen3_yarn": {"rope_scaling": YARN, "attention_bias": False},
    "smollm3": NO_WINDOW | {"no_rope_layer_interval": 4, "num_hidden_layers": 4, "rope_theta": 500.0},
    "phi": {"intermediate_size": 128},
    "phi3": {"sliding_window": None},  # llama.cpp ignores it
    "phi3_long": {"rms_norm_eps": 1e-5},
    "starcoder2": {"sliding_window": None},
    "gemma3_text": {
        "num_hidden_layers": 6,
        "sliding_window_pattern": 6,
        "query_pre_attn_scalar": 24,
        "rope_theta": 1e6,
    },
    "gemma3_capped": {"query_pre_attn_scalar": 24, "rope_theta": 1e6},
    "bloom": {},
    "qwen3_moe": {},
    "gpt_oss": {"swiglu_limit": 7.0, "rope_parameters": OSS_YARN},
    "gpt_oss_mxfp4": {"rope_scaling": OSS_YARN},
}
AS_THEY_STAND = {  # and each one's class in transformers
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "lfm2": "Lfm2ForCausalLM",
    "lfm3": "Lfm3ForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_text": "Gemma4ForCausalLM",
    "granite": "GraniteForCausalLM",
    "granitemoehybrid": "GraniteMoeHybridForCausalLM",
    "mistral3": "Mistral3ForConditionalGeneration",
    "olmo2": "Olmo2ForCausalLM",
    "olmo3": "Olmo3ForCausalLM",
}
CONVERT = """
import json, logging, os, pathlib, sys
source, *folders = sys.argv[1:]
os.environ["TQDM_DISABLE"] = "1"
sys.path[:0] = [source, f"{source}/gguf-py"]
import conversion, gguf, numpy as np, torch, transformers
from safetensors.torch import save_file
from scripts.goldens.make_golden import random_mxfp4
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)
logging.disable(logging.WARNING)
def convert(folder, kind, name, vocab):
    counted = folder / "tokenizer.json"  # Gemma's converter cuts the embedding to the tokens that it counts here
    counted.write_text(json.dumps({"model": {"vocab": [0] * vocab}, "added_tokens": []}))
    converter = conversion.get_model_class(kind)(folder, gguf.LlamaFileType(name == "F16"), folder / f"{name}.gguf")
    inner = getattr(converter, "impl", converter)
    inner.set_vocab = lambda: (inner._set_vocab_none(), inner.gguf_writer.add_vocab_size(vocab))
    converter.write()
    counted.unlink()
for folder in map(pathlib.Path, folders):
    if (folder / "golden.npz").exists():
        saved = json.loads((folder / "config.json").read_text())
        for name in "F32", "F16":
            convert(folder, saved["architectures"][0], name, saved.get("text_config", saved)["vocab_size"])
        continue
    config = transformers.AutoConfig.from_pretrained(folder)
    is_mxfp4, packed = vars(config).pop("quantization_config", None), {}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(weight * ("norm" in name or "ln_" in name) + 0.2 * torch.randn(weight.shape))
            packed |= random_mxfp4(name, weight) if is_mxfp4 and weight.ndim == 3 else {}
        np.save(folder / "transformers.npy", model(torch.tensor(np.load(folder / "ids.npy"))[None]).logits[0].numpy())
    model.save_pretrained(folder)
    if is_mxfp4:
        floats = {name: each for name, each in model.state_dict().items() if each.ndim < 3}
        save_file(floats | packed, folder / "model.safetensors")
        saved = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(saved | {"quantization_config": is_mxfp4}))
    convert(folder, type(model).__name__, "F32", config.vocab_size)
"""


def same_tensors(first, second):
    ours, theirs = (
        {each.name: gguf.quants.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}
        for path in (first, second)
    )
    return ours.keys() == theirs.keys() and all(np.allclose(ours[name], theirs[name], atol=0) for name in ours)


def prepare(name, folder):
    if name in AS_THEY_STAND:
        shutil.copytree(TINY / name, folder)
        wide = {key: np.float32(each) for key, each in read_tensors(folder).items()}
        edit_tensors(folder, wide)  # or the converter would add 1 to a norm in float16
        edit_config(folder, architectures=[AS_THEY_STAND[name]])
        np.save(folder / "ids.npy", golden(name).ids)
        np.save(folder / "transformers.npy", golden(name).logits)
        return None
    config = json.loads((TINY / name / "config.json").read_text()) | CHANGES[name]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(0, 300, 160))
    return config


def check(options, scratch):
    configs = {name: prepare(name, scratch / name) for name in options.names or [*CHANGES, *AS_THEY_STAND]}
    folders, passed = [scratch / name for name in configs], True
    subprocess.run([options.torch_python, "-c", CONVERT, options.llama_source, *folders], check=True)
    print("| model | mean KL from transformers | from llama.cpp | the tests' writer |\n|---|--:|--:|---|")
    for (name, config), folder in zip(configs.items(), folders, strict=True):
        with npgpt.load(folder / "F32.gguf", backend=options.backend, activations="float32") as model:
            logits = model.logits(np.load(folder / "ids.npy").tolist())
        exact = divergence(np.load(folder / "transformers.npy"), logits if config else logits[golden(name).rows])
        passed &= exact < 1e-7
        if not config:
            print(f"| {name} | {exact:.0e} | | |", flush=True)
            if options.save:
                shutil.copy(folder / "F16.gguf", MODELS / "gguf" / f"{name}.gguf")
            continue
        subprocess.run([options.llama_python, "-c", LLAMA, folder], check=True)
        peer = divergence(np.load(folder / "llama.npy"), logits)
        same = same_tensors(write_gguf(folder / "ours.gguf", config, read_tensors(folder)), folder / "F32.gguf")
        print(f"| {name} | {exact:.0e} | {peer:.0e} | {'agrees' if same else 'DIFFERS'} |", flush=True)
        passed &= same and peer < (1e-3 if "mxfp4" in name else 1e-6)  # llama.cpp rounds MXFP4's inputs
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for argument in ("llama_python", "torch_python", "llama_source"):
        parser.add_argument(argument)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join([*CHANGES, *AS_THEY_STAND]))
    parser.add_argument("--save", action="store_true")
    parser.add_argument("--backend", default="native")
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(not check(parser.parse_args(), Path(scratch)))
