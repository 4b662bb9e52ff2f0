"""llama.cpp on a GPT-2, GPT-NeoX or Llama checkpoint.

Usage: llama_cpp_peer.py speed MODEL TYPE THREADS      a worker for the benchmark
       llama_cpp_peer.py quality MODEL IDS.npy TYPE... KL from its own F32 on windows of ids, and file sizes
       llama_cpp_peer.py file MODEL TYPE               makes the GGUF file, and prints its path

The GGUF file is written here because llama.cpp's converter refuses the first two as published, and needs torch.
"""

import ctypes
import json
import re
import sys
from pathlib import Path

import gguf
import llama_cpp as llama
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import deserialize
from worker import BATCH, Steps, answer

CACHE = Path.home() / ".cache" / "npgpt-peers"
QUIET = llama.llama_log_callback(lambda *_: None)


ARCHITECTURES = {"gpt2": gguf.MODEL_ARCH.GPT2, "gpt_neox": gguf.MODEL_ARCH.GPTNEOX, "llama": gguf.MODEL_ARCH.LLAMA}


def float_tensors(model):
    for name, stored in deserialize(Path(hf_hub_download(model, "model.safetensors")).read_bytes()):
        if stored["dtype"] == "BF16":
            values = (np.frombuffer(stored["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
        elif stored["dtype"] in ("F16", "F32"):
            values = np.frombuffer(stored["data"], {"F16": np.float16, "F32": np.float32}[stored["dtype"]])
        else:
            continue  # a causal mask
        yield name, values.reshape(stored["shape"])


def add_tokenizer(out, model, config):
    """SmolLM2's byte-level BPE."""
    definition = json.loads(Path(hf_hub_download(model, "tokenizer.json")).read_text(encoding="utf-8"))
    vocab, special = definition["model"]["vocab"], {token["id"] for token in definition["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(vocab, key=vocab.get))
    out.add_token_types([gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in range(len(vocab))])
    out.add_token_merges(
        [merge if isinstance(merge, str) else " ".join(merge) for merge in definition["model"]["merges"]]
    )
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)


def write_f32(model, path):
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    family = config["model_type"]
    keys = (
        ("n_layer", "n_embd", "n_head")
        if family == "gpt2"
        else ("num_hidden_layers", "hidden_size", "num_attention_heads")
    )
    layers, width, heads = (config[key] for key in keys)
    size = width // heads
    out = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[family]])
    out.add_block_count(layers)
    out.add_embedding_length(width)
    out.add_feed_forward_length(config.get("intermediate_size", 4 * width))
    out.add_head_count(heads)
    out.add_context_length(config.get("max_position_embeddings", 1024))
    out.add_vocab_size(config["vocab_size"])
    if family == "llama":
        add_tokenizer(out, model, config)
        out.add_head_count_kv(config["num_key_value_heads"])
        out.add_layer_norm_rms_eps(config["rms_norm_eps"])
        out.add_rope_dimension_count(size)
        out.add_rope_freq_base(config["rope_theta"])
    else:
        out.add_tokenizer_model("no_vocab")
        out.add_layer_norm_eps(1e-5)
    if family == "gpt_neox":
        out.add_rope_dimension_count(int(config["rotary_pct"] * size))
        out.add_parallel_residual(config["use_parallel_residual"])
    names = gguf.get_tensor_name_map(ARCHITECTURES[family], layers)
    for name, tensor in float_tensors(model):
        if re.search(r"\.(attn|attention)\.(masked_)?bias$|inv_freq$", name):
            continue
        if "query_key_value" in name:
            tensor = tensor.reshape(heads, 3, size, -1).swapaxes(0, 1).reshape(tensor.shape)
        elif re.search(r"[qk]_proj", name):  # llama.cpp's RoPE pairs neighbours
            tensor = tensor.reshape(-1, 2, size // 2, width).swapaxes(1, 2).reshape(tensor.shape)
        elif re.search(r"\.c_\w+\.weight$", name):
            tensor = tensor.T
        out.add_tensor(names.get_name(name, (".weight", ".bias")), np.ascontiguousarray(tensor, np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def gguf_file(model, kind):
    path = CACHE / f"{model.replace('/', '--')}.{kind}.gguf"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if kind == "F32":
            write_f32(model, partial)
        else:
            options = llama.llama_model_quantize_default_params()
            options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
            if llama.llama_model_quantize(bytes(gguf_file(model, "F32")), bytes(partial), ctypes.byref(options)):
                sys.exit(f"llama.cpp could not quantise {model} to {kind}")
        partial.rename(path)
    return path


def load(model, kind):
    return llama.llama_model_load_from_file(bytes(gguf_file(model, kind)), llama.llama_model_default_params())


class Engine:
    def __init__(self, model, threads, context, sequences=1, flash_attention=True, unified=True, int8_cache=False):
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.kv_unified = context, sequences, unified
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        if int8_cache:
            options.type_k = options.type_v = llama.GGML_TYPE_Q8_0
        self.context = llama.llama_init_from_model(model, options)
        self.batch = llama.llama_batch_init(2048, 0, 1)
        self.vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def step(self, ids, position, all_logits=False):
        if position == 0:
            llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        batch, tokens = self.batch, ids.shape[1]
        batch.n_tokens = ids.size
        for i, token in enumerate(ids.ravel().tolist()):
            batch.token[i], batch.pos[i], batch.n_seq_id[i] = token, position + i % tokens, 1
            batch.seq_id[i][0], batch.logits[i] = i // tokens, all_logits or i % tokens == tokens - 1
        if llama.llama_decode(self.context, batch):
            sys.exit("llama_decode failed")
        rows = ids.size if all_logits else len(ids)
        return np.ctypeslib.as_array(llama.llama_get_logits(self.context), (rows, self.vocab))

    def log_probabilities(self, ids):
        logits = self.step(ids[None], 0, all_logits=True).astype(np.float64)
        logits -= logits.max(-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def speed(model, kind, threads):
    """Settings: either attention path; for a batch, one cache for all sequences or one each; and a Q8_0 cache."""
    loaded, engines = load(model, kind), {}
    context = min(llama.llama_model_n_ctx_train(loaded), 4608)

    def rate(workload, setting):
        flash, unified, int8_cache = "flash" in setting, "split" not in setting, "q8" in setting
        if (workload != "batch" and not unified) or (workload != "long-int8" and int8_cache):
            return 0  # not a setting of this workload
        workload = workload.removesuffix("-int8")
        if (workload, setting) not in engines:
            size = (1024 if unified else 256 * BATCH, BATCH) if workload == "batch" else (context, 1)
            engines[workload, setting] = Steps(
                Engine(loaded, int(threads), *size, flash, unified, int8_cache).step, context
            )
        return engines[workload, setting].rate(workload)

    answer(["flash", "plain", "flash,split", "plain,split", "flash,q8"], f"llama-cpp-python {llama.__version__}", rate)


def quality(model, ids_file, *kinds):
    exact, rounded = Engine(load(model, "F32"), 2, 512), {kind: Engine(load(model, kind), 2, 512) for kind in kinds}
    divergences = {kind: [] for kind in kinds}
    for window in np.load(ids_file):
        p = exact.log_probabilities(window)
        for kind, engine in rounded.items():
            divergences[kind].append((np.exp(p) * (p - engine.log_probabilities(window))).sum(-1).mean())
    sizes = {kind: gguf_file(model, kind).stat().st_size for kind in kinds}
    print(json.dumps({kind: {"kl": np.mean(divergences[kind]), "bytes": sizes[kind]} for kind in kinds}))


if __name__ == "__main__":
    llama.llama_log_set(QUIET, None)
    llama.llama_backend_init()
    {"speed": speed, "quality": quality, "file": lambda *model: print(gguf_file(*model))}[sys.argv[1]](*sys.argv[2:])
