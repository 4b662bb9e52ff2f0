"""Write a transformers checkpoint as GGUF, in llama.cpp's layouts. For tests and check_gguf.py; users need none."""

import json
import re

import gguf
import numpy as np

ARCHITECTURES = {
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "gpt_bigcode": gguf.MODEL_ARCH.STARCODER,
    "gptj": gguf.MODEL_ARCH.GPTJ,
    "gpt_neox": gguf.MODEL_ARCH.GPTNEOX,
    "falcon": gguf.MODEL_ARCH.FALCON,
    "llama": gguf.MODEL_ARCH.LLAMA,
}
BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|inv_freq$")


def setting(config, *keys, default=None):
    merged = config | config.get("rope_parameters", {})
    return next((merged[key] for key in keys if merged.get(key) is not None), default)


def head_counts(config):
    heads = setting(config, "num_attention_heads", "n_head")
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        return heads, 1
    return heads, setting(config, "num_kv_heads", "num_key_value_heads", default=heads)


def gguf_name(config, name):
    architecture = ARCHITECTURES[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, setting(config, "num_hidden_layers", "n_layer"))
    return names.get_name(name, (".weight", ".bias"))


def converted(config, name, tensor):
    """A tensor's values in the order that llama.cpp wants."""
    family, (heads, kv_heads) = config["model_type"], head_counts(config)
    if family == "gpt2":
        return tensor.T if re.search(r"\.c_\w+\.weight$", name) else tensor
    if "query_key_value" in name or "c_attn" in name:
        groups = tensor.reshape(kv_heads, heads // kv_heads + 2, -1)
        return np.concatenate([groups[:, :-2], groups[:, -2], groups[:, -1]], axis=None).reshape(tensor.shape)
    if family == "llama" and re.search(r"\.[qk]_proj", name):
        count = heads if "q_proj" in name else kv_heads
        return tensor.reshape(count, 2, len(tensor) // count // 2, -1).swapaxes(1, 2).reshape(tensor.shape)
    return tensor


def restored(config, name, values, shape):
    """Undo `converted` for a tensor that had this shape."""
    places = converted(config, name, np.arange(values.size).reshape(shape)).ravel()
    original = np.empty(values.size, values.dtype)
    original[places] = values.ravel()
    return original.reshape(shape)


def write_gguf(path, config, tensors, kind="F32", settings=None):
    """`tensors` are float32, and matrices become `kind`. `settings` adds to the header, or changes it."""
    architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config["model_type"]]]
    out = gguf.GGUFWriter(path, architecture)
    width, (heads, kv_heads) = setting(config, "hidden_size", "n_embd"), head_counts(config)
    turned = setting(config, "rotary_pct", "partial_rotary_factor", default=1)
    norm = "layer_norm_rms_epsilon" if architecture == "llama" else "layer_norm_epsilon"
    own = {
        "block_count": setting(config, "num_hidden_layers", "n_layer"),
        "embedding_length": width,
        "feed_forward_length": setting(config, "intermediate_size", "n_inner", "ffn_hidden_size", default=4 * width),
        "context_length": setting(config, "max_position_embeddings", "n_positions"),
        "vocab_size": config["vocab_size"],
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": setting(config, "head_dim", default=width // heads),
        "attention.value_length": setting(config, "head_dim", default=width // heads),
        f"attention.{norm}": setting(config, "layer_norm_epsilon", "layer_norm_eps", "rms_norm_eps"),
        "rope.dimension_count": setting(config, "rotary_dim", "head_dim", default=int(turned * width / heads)),
        "rope.freq_base": float(setting(config, "rope_theta", "rotary_emb_base", default=10000)),
        "use_parallel_residual": config.get("use_parallel_residual", True),
    }
    header = {f"{architecture}.{key}": value for key, value in own.items()} | {"tokenizer.ggml.model": "no_vocab"}
    for key, value in (header | (settings or {})).items():
        add = {bool: out.add_bool, int: out.add_uint32, float: out.add_float32, str: out.add_string}
        add.get(type(value), out.add_array)(key, value)
    for name, tensor in tensors.items():
        if not BUFFER.search(name):
            values = np.ascontiguousarray(converted(config, name, tensor), np.float32)
            stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
            out.add_tensor(gguf_name(config, name), gguf.quants.quantize(values, stored), raw_dtype=stored)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def dequantised(path, config, shapes):
    """What the gguf package reads from a file, under transformers' names and in its layouts."""
    stored = {each.name: each for each in gguf.GGUFReader(path).tensors}
    entries = {name: stored[gguf_name(config, name)] for name in shapes if not BUFFER.search(name)}
    return {
        name: restored(config, name, gguf.quants.dequantize(each.data, each.tensor_type), shapes[name])
        for name, each in entries.items()
    }


def vocabulary_settings(folder, pre):
    """The header's entries for the byte-level tokenizer of a checkpoint."""
    tokenizer, config, extras = (
        json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))
        for name in ("tokenizer", "config", "tokenizer_config")
    )
    entries = {number: (token, 1) for token, number in tokenizer["model"]["vocab"].items()}
    entries |= {each["id"]: (each["content"], 3 if each["special"] else 4) for each in tokenizer["added_tokens"]}
    tokens, types = zip(*(entries.get(n, (f"[PAD{n}]", 5)) for n in range(config["vocab_size"])), strict=True)
    merges = [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    own = {"model": "gpt2", "pre": pre, "tokens": list(tokens), "token_type": list(types), "merges": merges}
    own |= {key: config[key] for key in ("bos_token_id", "eos_token_id")}
    template = {"tokenizer.chat_template": extras["chat_template"]} if "chat_template" in extras else {}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | template
