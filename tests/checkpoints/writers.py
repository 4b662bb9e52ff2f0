"""The tiny checkpoints, written again in other containers."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support.gguf_writer import write_gguf
from tests.support.tiny import TINY, read_tensors
from tests.support.torch_writer import write_torch


def tiny(name):
    """A tiny model's config, and its tensors as float32."""
    tensors = {key: np.float32(each) for key, each in read_tensors(TINY / name).items()}
    return json.loads((TINY / name / "config.json").read_text()), tensors


def save(folder, config, tensors, file="model.safetensors", legacy=False):
    folder.mkdir(exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    if file.endswith(".safetensors"):
        save_file({name: np.ascontiguousarray(each) for name, each in tensors.items()}, folder / file)
    else:
        write_torch(folder / file, tensors, legacy)
    return folder


def save_sharded(folder, config, tensors, whole="model.safetensors"):
    stem, suffix = whole.split(".")
    shards = {name: f"{stem}-0000{n % 2 + 1}-of-00002.{suffix}" for n, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save(folder, config, {name: each for name, each in tensors.items() if shards[name] == shard}, shard)
    (folder / f"{whole}.index.json").write_text(json.dumps({"metadata": {"total_size": 1.5}, "weight_map": shards}))
    return folder


def save_gguf(folder, name, kind="F32", settings=None):
    return write_gguf(folder / f"{name}.{kind}.gguf", *tiny(name), kind, settings)


def save_int4(folder, config, tensors, offset=0, order="low", flat=False, file="model.safetensors"):
    """Round each tensor by its largest value; an order of None packs nothing. Returns the rounded values."""
    entries, stored, values = {}, {}, {}
    for name, tensor in tensors.items():
        scale = float(np.abs(tensor).max()) / 7
        codes = np.round(tensor / scale).astype(np.int8)
        entries[name], values[name] = {"scale": scale, "shape": list(tensor.shape)}, codes * np.float32(scale)
        codes = (codes.ravel() if flat else codes) + offset
        if order:
            nibbles = np.pad(codes.astype(np.uint8) % 16, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
            first, second = nibbles[..., 0::2], nibbles[..., 1::2]
            codes = first + 16 * second if order == "low" else 16 * first + second
        stored[name] = codes
    save(folder, config, stored, file)
    (folder / "int4_metadata.json").write_text(json.dumps(entries))
    return values


def mixlab_config(config):
    block = {"type": "plain", "heads": config["n_head"], "attention_mask": "causal", "ffn_activation": "gelu_new"}
    return {
        **{"model_dim": config["n_embd"], "vocab_size": config["vocab_size"], "seq_len": config["n_positions"]},
        **{"mlp_mult": config["n_inner"] / config["n_embd"], "tie_embeddings": True, "norm_type": "layernorm"},
        **{"norm_affine": True, "positional_embedding": "learned_absolute", "name": "a//b"},
        "blocks": [block | {"attn_bias": True, "ffn_pre_norm": True, "ffn_bias": True}] * config["n_layer"],
    }


def save_mixlab(folder, config, tensors, step=None):
    """GPT-2 as mixlab saves it; int8 has a `step` of 1, and int6 of 4. Returns the values that the file holds."""
    values = {name.removeprefix("transformer."): np.array(each) for name, each in tensors.items()}
    roles = [("embed", values["wte.weight"]), ("final_norm_scale", values["ln_f.weight"])]
    roles += [("final_norm_bias", values["ln_f.bias"]), ("position_embeddings", values["wpe.weight"])]
    for n in range(config["n_layer"]):
        weights, biases = (np.split(values[f"h.{n}.attn.c_attn.{kind}"], 3, -1) for kind in ("weight", "bias"))
        pairs = {"norm": "ln_1", "wo": "attn.c_proj", "ffn_norm": "ln_2", "ff1": "mlp.c_fc", "ff2": "mlp.c_proj"}
        pairs = {role: (values[f"h.{n}.{name}.weight"], values[f"h.{n}.{name}.bias"]) for role, name in pairs.items()}
        pairs |= {role: (weights[at], biases[at]) for at, role in enumerate(("wq", "wk", "wv"))}
        for role in ("norm", "wq", "wk", "wv", "wo", "ffn_norm", "ff1", "ff2"):
            roles += [(role + "_scale" * ("norm" in role), pairs[role][0]), (f"{role}_bias", pairs[role][1])]
    header, data = {"__metadata__": {"format": "mixlab_v1"}}, b""
    for index, (role, view) in enumerate(roles):
        payloads = {"": view}
        if step and view.ndim == 2:
            scales = np.abs(view).max(axis=1) / 124
            payloads = {"": (np.round(view / scales[:, None] / step) * step).astype(np.int8), ".scale": scales}
            view[:] = payloads[""] * scales[:, None]
        for end, each in payloads.items():
            dtype, span = "I8" if each.dtype == np.int8 else "F32", [len(data), len(data) + each.nbytes]
            header[f"w{index}_{role}{end}"] = {"dtype": dtype, "shape": each.shape, "data_offsets": span}
            data += each.tobytes() + bytes(-each.nbytes % 8)
    folder.mkdir(exist_ok=True)
    write_safetensors(folder / "weights.safetensors", header, data)
    (folder / "small.json").write_text("// a comment\n" + json.dumps(mixlab_config(config)))
    return values


def write_safetensors(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path
