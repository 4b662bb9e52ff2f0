"""Writes a transformers checkpoint as GGUF, in llama.cpp's layouts, for tests, checks and benchmarks.

llama.cpp's converter needs torch, and refuses GPT-2 and Pythia as published. scripts/checks/check_gguf_families.py
shows that the two write the same tensors.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gguf
import numpy as np

ARCHITECTURES = {  # by model_type, where GGUF's name differs
    "gpt_bigcode": "starcoder",
    "gpt_neox": "gptneox",
    "mistral": "llama",
    "phi": "phi2",
    "gemma3_text": "gemma3",
    "qwen3_moe": "qwen3moe",
    "gpt_oss": "gpt-oss",
}
BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|inv_freq$")


@dataclass
class Deferred:
    """A tensor whose values are made only when they are written."""

    shape: tuple[int, ...]
    make: Callable[[], np.ndarray]
    dtype: str = "float16"

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.make(), dtype).reshape(self.shape)


def setting(config, *keys, default=None):
    merged = config | (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
    return next((merged[key] for key in keys if merged.get(key) is not None), default)


def architecture_of(config):
    return ARCHITECTURES.get(config["model_type"], config["model_type"])


def head_counts(config):
    heads = setting(config, "num_attention_heads", "n_head")
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        return heads, 1
    return heads, setting(config, "num_kv_heads", "num_key_value_heads", default=heads)


def gguf_names(config, names):
    """GGUF's name for each tensor that it keeps."""
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture_of(config))
    known = gguf.get_tensor_name_map(architecture, setting(config, "num_hidden_layers", "n_layer"))

    def renamed(name):
        return known.get_name(name, (".weight", ".bias")) or renamed(name.split(".", 1)[1])

    return {name: renamed(name) for name in names if not BUFFER.search(name)}


def is_transposed(config, name):
    return config["model_type"] == "gpt2" and re.search(r"\.c_\w+\.weight$", name)


def reordered(config, name, tensor):
    """A tensor's values in the order that llama.cpp wants."""
    architecture, (heads, kv_heads) = architecture_of(config), head_counts(config)
    if architecture == "gpt2":
        return tensor.T if is_transposed(config, name) else tensor
    if "query_key_value" in name or "c_attn" in name:
        groups = tensor.reshape(kv_heads, heads // kv_heads + 2, -1)
        return np.concatenate([groups[:, :-2], groups[:, -2], groups[:, -1]], axis=None).reshape(tensor.shape)
    if architecture in ("llama", "smollm3") and re.search(r"\.[qk]_proj", name):
        count = heads if "q_proj" in name else kv_heads
        return tensor.reshape(count, 2, len(tensor) // count // 2, -1).swapaxes(1, 2).reshape(tensor.shape)
    return tensor


def shift(config, name):
    return 1 if architecture_of(config) == "gemma3" and name.endswith("norm.weight") else 0


def restored(config, name, values, shape):
    """Undo `reordered` and `shift` for a tensor that had this shape."""
    places = reordered(config, name, np.arange(values.size).reshape(shape)).ravel()
    original = np.empty(values.size, values.dtype)
    original[places] = values.ravel()
    return original.reshape(shape) - shift(config, name)


def model_settings(config):
    """The header's entries for a config, without the architecture's name, and the tensors that describe RoPE."""
    architecture, (heads, kv_heads) = architecture_of(config), head_counts(config)
    width = setting(config, "hidden_size", "n_embd")
    size = setting(config, "head_dim", default=width // heads)
    share = setting(config, "rotary_pct", "partial_rotary_factor", default=1)
    epsilon = setting(config, "layer_norm_epsilon", "layer_norm_eps", "norm_epsilon")
    rms_epsilon = config.get("rms_norm_eps", 1e-5 if architecture in ("phi3", "gpt-oss") else 1e-6)
    own = {
        "block_count": setting(config, "num_hidden_layers", "n_layer"),
        "embedding_length": width,
        "feed_forward_length": setting(config, "intermediate_size", "n_inner", "ffn_hidden_size", default=4 * width),
        "context_length": setting(config, "max_position_embeddings", "n_positions"),
        "vocab_size": config["vocab_size"],
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_epsilon": epsilon,
        "attention.layer_norm_rms_epsilon": None if epsilon else rms_epsilon,
        "rope.dimension_count": setting(config, "rotary_dim", default=int(share * size)),
        "rope.freq_base": float(setting(config, "rope_theta", "rotary_emb_base", default=10000)),
        "rope.freq_base_swa": config.get("rope_local_base_freq"),
        "use_parallel_residual": config.get("use_parallel_residual"),
        "final_logit_softcapping": config.get("final_logit_softcapping"),
        "expert_count": setting(config, "num_experts", "num_local_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
    }
    if own["expert_count"]:
        own["expert_feed_forward_length"] = setting(config, "moe_intermediate_size", "intermediate_size")
    if architecture in ("phi3", "gemma3", "gpt-oss"):  # the others' windows are lost
        own |= {f"attention.{key}": config.get(key) for key in ("sliding_window", "sliding_window_pattern")}
    scaling, tensors = rope_scaling(config, own["rope.freq_base"], size)
    own |= {f"rope.scaling.{key}": value for key, value in scaling.items()}
    return {key: value for key, value in own.items() if value is not None}, tensors


def rope_scaling(config, base, size):
    kind, factor = setting(config, "rope_type", "type"), setting(config, "factor")
    original = setting(config, "original_max_position_embeddings")
    if kind in ("linear", "yarn"):
        yarn = {f"yarn_{key}": setting(config, key) for key in ("beta_fast", "beta_slow", "truncate")}
        return {"type": kind, "factor": factor, "original_context_length": original, **yarn}, {}
    if kind == "llama3":
        turns = original / (2 * np.pi * base ** (np.arange(0, size, 2) / size))
        kept = np.interp(turns, [setting(config, f"{end}_freq_factor") for end in ("low", "high")], [0, 1])
        return {}, {"rope_freqs.weight": 1 / (kept + (1 - kept) / factor)}
    if kind == "longrope":
        gain = math.sqrt(1 + math.log(config["max_position_embeddings"] / original, original))
        lists = {f"rope_factors_{each}.weight": setting(config, f"{each}_factor") for each in ("short", "long")}
        return {"original_context_length": original, "attn_factor": gain}, lists
    return {}, {}


def stacked_experts(tensors):
    """Join the matrices of a layer's experts, where each is a tensor of its own."""
    stacks, others = {}, {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            stacks.setdefault(match[1] + match[3], {})[int(match[2])] = tensor
        else:
            others[name] = tensor
    for name, stack in stacks.items():
        experts = [stack[n] for n in range(len(stack))]
        others[name] = Deferred((len(experts), *experts[0].shape), partial(np.stack, experts))
    return others


def gpt_oss_tensors(published):
    """Part each gate from its up matrix, as [experts, outputs, inputs]. MXFP4 is decoded, and survives the return."""
    tensors = {}
    for name, tensor in published.items():
        match = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(|_bias|_blocks|_scales)", name)
        if not match:
            tensors[f"{name}.weight" if name.endswith(".sinks") else name] = tensor
            continue
        module, parts, suffix = match[1], match[2].split("_"), match[3]
        if suffix == "_blocks":
            codes = np.stack([tensor % 16, tensor // 16], axis=-1).reshape(*tensor.shape[:3], 32).astype(int)
            scales = np.exp2(published[name.replace("_blocks", "_scales")] - 127.0)[..., None]
            sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * scales
            tensor = np.where(codes < 8, sizes, -sizes).reshape(*tensor.shape[:2], -1)
        for n, part in enumerate(parts if suffix != "_scales" else ()):
            rows = (tensor if suffix else tensor.swapaxes(1, 2))[:, n :: len(parts)]
            tensors[f"{module}.{part}_proj.{'bias' if suffix == '_bias' else 'weight'}"] = rows
    return tensors


def add_settings(out, settings):
    add = {bool: out.add_bool, int: out.add_uint32, float: out.add_float32, str: out.add_string}
    for key, value in settings.items():
        if value is not None:
            add.get(type(value), out.add_array)(key, value)


def write_gguf(path, config, tensors, kind="F32", settings=None, most_tensors=0):
    """Write `tensors`, with matrices as `kind`. Each is an array, or Deferred.

    `settings` adds to the header, or changes it; None removes one. A file is split in parts of `most_tensors`.
    """
    architecture, (own, rope_tensors) = architecture_of(config), model_settings(config)
    out = gguf.GGUFWriter(path, architecture, split_max_tensors=most_tensors)
    header = {f"{architecture}.{key}": value for key, value in own.items()} | {"tokenizer.ggml.model": "no_vocab"}
    add_settings(out, header | (settings or {}))

    def values(name):
        tensor = np.asarray(tensors[name])
        return reordered(config, name, np.float32(tensor) + 1 if shift(config, name) else tensor)

    experts_kind = "MXFP4" if any(name.endswith("_blocks") for name in tensors) else kind
    tensors = gpt_oss_tensors(tensors) if architecture == "gpt-oss" else stacked_experts(tensors)
    stored = {name: np.float32(each) for name, each in rope_tensors.items()}
    for name, theirs in gguf_names(config, tensors).items():
        shape = tensors[name].shape
        stored[theirs] = Deferred(shape[::-1] if is_transposed(config, name) else shape, partial(values, name))
    types = {}
    for name, tensor in stored.items():
        is_matrix = len(tensor.shape) > 1 and name.endswith(".weight") and "ffn_gate_inp" not in name
        types[name] = gguf.GGMLQuantizationType["F32" if not is_matrix else experts_kind if "_exps" in name else kind]
        block, block_bytes = gguf.GGML_QUANT_SIZES[types[name]]
        out.add_tensor_info(name, tensor.shape, np.float32, math.prod(tensor.shape) // block * block_bytes, types[name])
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    for name, tensor in stored.items():
        floats = np.ascontiguousarray(tensor, np.float16 if types[name].name == "F16" else np.float32)
        out.write_tensor_data(gguf.quants.quantize(floats, types[name]))
    out.close()
    return out.format_shard_names(path)[0]


def dequantised(path, config, shapes):
    """What the gguf package reads from a file, under transformers' names and in its layouts."""
    stored = {each.name: each for each in gguf.GGUFReader(path).tensors}
    entries = {name: stored[theirs] for name, theirs in gguf_names(config, shapes).items()}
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
