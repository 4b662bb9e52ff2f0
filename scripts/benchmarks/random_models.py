"""Random weights with the names and sizes of published models, which run at those models' speed.

Greedy decoding of random weights may loop, and would then read the same few experts from the CPU's cache. So in a
mixture of experts the head predicts the next id after each id, and the embedding outweighs what the blocks add to it.
"""

import json
import math
import zlib
from functools import cache, partial

import numpy as np

from npgpt.weights.format import to_bfloat16
from tests.support.gguf_writer import Deferred
from tests.support.random_checkpoint import write_safetensors
from tests.support.torch_writer import Streamed


def sizes(layers, width, inner, heads, kv_heads, head_size, vocab, context):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "vocab_size": vocab,
        "max_position_embeddings": context,
    }


_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
CONFIGS = {
    "Qwen3-0.6B": {
        **{"model_type": "qwen3", "tie_word_embeddings": True, "rope_theta": 1e6},
        **sizes(28, 1024, 3072, 16, 8, 128, 151936, 40960),
    },
    "Llama-3.2-1B": {
        **{"model_type": "llama", "tie_word_embeddings": True, "rope_theta": 5e5, "rms_norm_eps": 1e-5},
        **sizes(16, 2048, 8192, 32, 8, 64, 128256, 131072),
        "rope_scaling": _LLAMA3 | {"factor": 32.0, "original_max_position_embeddings": 8192},
    },
    "Gemma-3-1B": {
        **{"model_type": "gemma3_text", "tie_word_embeddings": True, "rope_theta": 1e6, "sliding_window": 512},
        **sizes(26, 1152, 6912, 4, 1, 256, 262144, 32768),
    },
    "Qwen3-30B-A3B-12": {  # 12 of its 48 layers
        **{"model_type": "qwen3_moe", "tie_word_embeddings": False, "rope_theta": 1e6},
        **sizes(12, 2048, 6144, 32, 4, 128, 151936, 40960),
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    },
    "gpt-oss-20b": {
        **{"model_type": "gpt_oss", "tie_word_embeddings": False, "rope_theta": 150000, "sliding_window": 128},
        **sizes(24, 2880, 2880, 64, 8, 64, 201088, 131072),
        **{"num_local_experts": 32, "num_experts_per_tok": 4, "attention_bias": True, "rms_norm_eps": 1e-5},
        "rope_scaling": _YARN | {"factor": 32.0, "original_max_position_embeddings": 4096},
        "quantization_config": {"quant_method": "mxfp4"},
    },
}
BRANCH_GAIN = 0.25  # of the last matrix of attention and of the MLP
MXFP4_RMS = 2.9  # of codes that are drawn evenly


@cache
def _pool(deviation):
    return (np.random.default_rng(0).standard_normal(1 << 25, np.float32) * deviation).astype(np.float16)


def _normal(name, shape, deviation):
    """A slice of one pool, which is far quicker than drawing billions of numbers."""
    start = zlib.crc32(name.encode()) % (1 << 23)
    return Deferred(shape, lambda: _pool(deviation)[start : start + math.prod(shape)])


def _filled(shape, value, dtype="float16"):
    return Deferred(shape, partial(np.full, shape, value, dtype), dtype)


def _table(vocab, width, deviation, shift=0):
    """Rows that all differ, and are the same in each table but for their size and `shift`."""

    def make():
        generator, rows = np.random.default_rng(1), np.empty((vocab, width), np.float16)
        for row in range(vocab):
            rows[(row + shift) % vocab] = generator.standard_normal(width, np.float32) * deviation
        return rows

    return Deferred((vocab, width), make)


def _mxfp4(name, experts, outputs, inputs, gain):
    shape, generator = (experts, outputs, inputs // 32, 16), np.random.default_rng(zlib.crc32(name.encode()))
    exponent = 127 + round(math.log2(gain * inputs**-0.5 / MXFP4_RMS))
    return {
        f"{name}_blocks": Deferred(shape, lambda: np.frombuffer(generator.bytes(math.prod(shape)), "u1"), "uint8"),
        f"{name}_scales": _filled(shape[:-1], exponent, "uint8"),
        f"{name}_bias": _normal(name, (experts, outputs), 0.01),
    }


def _block(config, layer):
    family, width, size = config["model_type"], config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    norms = {"input_layernorm": width, "post_attention_layernorm": width}
    matrices = {f"self_attn.{part}_proj": (rows, width) for part, rows in {"q": queries, "k": keys, "v": keys}.items()}
    matrices["self_attn.o_proj"] = width, queries
    mlps, tensors = ["mlp"], {}
    if family in ("qwen3", "qwen3_moe", "gemma3_text"):
        norms |= {"self_attn.q_norm": size, "self_attn.k_norm": size}
    if family == "gemma3_text":
        norms |= {"pre_feedforward_layernorm": width, "post_feedforward_layernorm": width}
    if family == "qwen3_moe":
        matrices["mlp.gate"] = config["num_experts"], width
        mlps = [f"mlp.experts.{n}" for n in range(config["num_experts"])]
    if family == "gpt_oss":
        mlps, experts = [], config["num_local_experts"]
        matrices["mlp.router"] = experts, width
        tensors |= {f"{layer}.{name}.bias": _normal(name, shape[:1], 0.01) for name, shape in matrices.items()}
        tensors[f"{layer}.self_attn.sinks"] = _normal(layer, (config["num_attention_heads"],), 0.01)
        tensors |= _mxfp4(f"{layer}.mlp.experts.gate_up_proj", experts, 2 * inner, width, 1)
        tensors |= _mxfp4(f"{layer}.mlp.experts.down_proj", experts, width, inner, BRANCH_GAIN)
    for mlp in mlps:
        matrices |= {f"{mlp}.{part}_proj": (inner, width) for part in ("gate", "up")}
        matrices[f"{mlp}.down_proj"] = width, inner
    for name, shape in matrices.items():
        gain = BRANCH_GAIN if name.endswith(("o_proj", "down_proj")) else 1
        tensors[f"{layer}.{name}.weight"] = _normal(layer + name, shape, gain * shape[1] ** -0.5)
    return tensors | {f"{layer}.{name}.weight": _filled((count,), 1) for name, count in norms.items()}


def random_tensors(config):
    vocab, width, tied = config["vocab_size"], config["hidden_size"], config["tie_word_embeddings"]
    tensors = {"model.embed_tokens.weight": _table(vocab, width, width**-0.5 if tied else 1)}
    for n in range(config["num_hidden_layers"]):
        tensors |= _block(config, f"model.layers.{n}")
    tensors["model.norm.weight"] = _filled((width,), 1)
    return tensors | ({} if tied else {"lm_head.weight": _table(vocab, width, 0.25 * width**-0.5, shift=1)})


def write_folder(config, folder):
    """Save a model as safetensors, with its floats in bfloat16 as they are published."""

    def streamed(tensor):
        def chunks():
            for piece in np.array_split(np.asarray(tensor).ravel(), 16):
                yield piece if tensor.dtype == "uint8" else to_bfloat16(piece.astype(np.float32))

        return Streamed(tensor.dtype.replace("float16", "bfloat16"), tensor.shape, chunks())

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    with (folder / "model.safetensors").open("wb") as file:
        write_safetensors(file, {name: streamed(each) for name, each in random_tensors(config).items()})
