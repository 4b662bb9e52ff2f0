"""This year's models at their published sizes, written straight from random codes, which takes seconds.

npgpt's folder is laid out as its quantiser's, with a twentieth of the blocks' dense weights in int8, as trained models
have about. The GGUF file has the types of llama-quantize's Q4_0. As in random_models.py, an untied head predicts
another id after each id, so that greedy decoding keeps changing experts.
"""

import json
import math
from contextlib import closing
from dataclasses import replace
from functools import cache

import gguf
import numpy as np

from npgpt.architectures import build_architecture
from npgpt.backends.native.team import Team
from npgpt.backends.ops import Norm, Vector, smallest_stages
from npgpt.backends.stages import matrices_used, weights_used
from npgpt.binding.names import count_parameters
from npgpt.binding.quantised_folder import stage_file, write_manifest, write_stage
from npgpt.binding.roles import own_weights, roles
from npgpt.quantisation.matrix import Smoothing, round_matrix
from npgpt.quantisation.mixed_precision import table_layout
from npgpt.system.host import default_threads
from npgpt.weights.format import INT4, INT8
from npgpt.weights.matrix import Matrix
from npgpt.weights.projection import Affine, Projection, Weights
from scripts.benchmarks.random_models import BRANCH_GAIN, sizes
from tests.support.gguf_writer import add_settings

WIDENED = 0.05
KEY_GAIN = 0.25  # of the keys' norms, or Gemma 4's unscaled scores would be far larger than a trained model's


def _qwen(layers, width, inner, heads, value_heads):
    return sizes(layers, width, inner, heads, 2, 256, 248320, 262144) | {
        **{"linear_num_key_heads": 16, "linear_num_value_heads": value_heads, "linear_conv_kernel_dim": 4},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "full_attention_interval": 4},
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    }


GEOMETRIES = {
    "Qwen3.5-0.8B": {"model_type": "qwen3_5_text", "tie_word_embeddings": True, **_qwen(24, 1024, 3584, 8, 16)},
    "Qwen3.5-35B-A3B-12": {  # 12 of its 40 layers
        **{"model_type": "qwen3_5_moe_text", "tie_word_embeddings": False, **_qwen(12, 2048, 512, 16, 32)},
        **{"num_experts": 256, "num_experts_per_tok": 8},
        **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    },
    "Gemma-4-E2B": {
        **{"model_type": "gemma4_text", "tie_word_embeddings": True, "final_logit_softcapping": 30.0},
        **sizes(35, 1536, 6144, 8, 1, 256, 262144, 131072),
        **{"global_head_dim": 512, "sliding_window": 512, "num_kv_shared_layers": 20, "use_double_wide_mlp": True},
        **{"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144},
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    },
    "LFM2-1.2B": {
        **{"model_type": "lfm2", "tie_word_embeddings": True, "block_auto_adjust_ff_dim": False, "conv_L_cache": 3},
        **sizes(16, 2048, 8192, 32, 8, 64, 65536, 128000),
        "layer_types": ["full_attention" if n in (2, 5, 8, 10, 12, 14) else "conv" for n in range(16)],
    },
}

_random = np.random.default_rng(0)


def _normal(*shape):
    return _random.standard_normal(shape, np.float32)


def _drawn(pool, *shape):
    return pool.take(_random.integers(len(pool), size=shape), axis=0)


def _deviation(outputs, inputs, width):
    return inputs**-0.5 * (BRANCH_GAIN if outputs == width else 1)


@cache
def _groups(format):
    """Groups of a panel, rounded from weights of size 1."""
    zeros = np.zeros(2048, np.float32)
    with closing(Team(1)) as team:
        source = Matrix.of_floats(_normal(512, len(zeros)))
        matrix, _ = round_matrix(team, source, format, Smoothing(zeros, zeros + 1, zeros), None, 4)
    return matrix.data.reshape(-1, matrix.data.shape[-1])


def _projection(linear, layout, deviation, multiplied=True):
    shapes = [(format, stop - start, linear.inputs) for start, stop, format in layout]
    parts = tuple(Matrix(each, *size, _drawn(_groups(each), *each.shape(*size)[:2])) for each, *size in shapes)
    scale = np.full(linear.inputs * (linear.experts or 1), deviation, np.float32)
    zeros = (np.zeros(linear.rows, np.float32), scale * 0) if multiplied else (None, None)
    return Projection(parts, *zeros, scale)


def _vector(vector):
    values = np.ones(vector.width, np.float32)
    if isinstance(vector, Norm):
        values = values * (KEY_GAIN if "k_norm" in vector.key else 1) - np.float32(vector.offset)
    elif vector.width > 1:  # a convolution's taps, or a delta rule's rates
        values = _normal(vector.width) / 2
    return Affine(values, np.zeros(vector.biases, np.float32) if vector.biases else None)


def write_int4(config, folder):
    architecture = build_architecture(config)
    uses, tokens, output = roles(architecture), architecture.tokens, architecture.output
    head = architecture.multi_token_head()
    floats = uses.floats | (roles(head).floats if head else set())
    width, made, room = architecture.dims.width, set(), 0
    embedding = _projection(
        tokens, table_layout(tokens, INT4), width**-0.5 if output is tokens else 1, output is tokens
    )
    embedding = replace(embedding, mean_row=embedding.scale * 0)

    def projection(linear):
        nonlocal room
        if linear is tokens:
            return embedding
        if linear is output:  # the embedding, a panel later
            parts = tuple(replace(part, data=np.roll(part.data, 1, axis=0)) for part in embedding.parts)
            zeros = np.zeros(output.rows, np.float32), embedding.mean_row
            return Projection(parts, *zeros, embedding.scale * width**-0.5, embedding.mean_row)
        if linear in uses.side_tables:
            return _projection(linear, table_layout(linear, INT4), 0.05, multiplied=False)
        deviation = _deviation(linear.outputs, linear.inputs, width)
        if linear in floats:
            return Projection((Matrix.of_floats((_normal(linear.rows, linear.inputs) * deviation).astype("f2")),))
        count = 0 if linear.experts else linear.rows * linear.inputs
        room += WIDENED * count
        format = INT8 if 0 < count <= room else INT4
        room -= count * (format == INT8)
        return _projection(linear, [(0, linear.rows, format)], deviation)

    folder.mkdir()
    for number, stage in enumerate(smallest_stages(architecture.dims)):
        weights = Weights("int4")
        weights.norms = {v.key: _vector(v) for v in weights_used(architecture, stage) if isinstance(v, Vector)}
        weights.projections = {m.key: projection(m) for m in matrices_used(architecture, stage) if m not in made}
        made.update(matrices_used(architecture, stage))
        if stage.head and head:  # mapped, and unread without speculation
            weights.norms |= {v.key: _vector(v) for v in own_weights(head) if isinstance(v, Vector)}
            weights.projections |= {m.key: projection(m) for m in own_weights(head) if not isinstance(m, Vector)}
        write_stage(folder / stage_file(number), weights)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    write_manifest(folder, default_threads(), precision="int4", method="random", source="random codes")


# Each function below gives GGUF's architecture, its own settings, and its tensors. A tensor is its values, or else the
# shape of a random matrix.


def _ones(count, value=1):
    return np.full(count, value, np.float32)


def _mlp(width, inner, suffix="", *experts):
    up, down = (*experts, inner, width), (*experts, width, inner)
    return {f"ffn_gate{suffix}.weight": up, f"ffn_up{suffix}.weight": up, f"ffn_down{suffix}.weight": down}


def _attention(config, size, gated=False, shared=False):
    width, queries, keys = (
        config["hidden_size"],
        config["num_attention_heads"] * size,
        config["num_key_value_heads"] * size,
    )
    own = {"attn_k.weight": (keys, width), "attn_v.weight": (keys, width), "attn_k_norm.weight": _ones(size, KEY_GAIN)}
    tensors = {"attn_q.weight": (queries * (1 + gated), width), "attn_output.weight": (width, queries)}
    return tensors | {"attn_q_norm.weight": _ones(size)} | ({} if shared else own)


def _norms(width, *names):
    return {f"{name}.weight": _ones(width) for name in names}


def _numbered(blocks):
    return {f"blk.{n}.{name}": tensor for n, block in enumerate(blocks) for name, tensor in block.items()}


def _qwen35(config):
    width, inner, experts = config["hidden_size"], config["intermediate_size"], config.get("num_experts")
    size, key_heads, heads = (config[f"linear_{key}"] for key in ("key_head_dim", "num_key_heads", "num_value_heads"))
    values, channels = heads * size, (2 * key_heads + heads) * size
    settings = {"ssm.conv_kernel": 4, "ssm.state_size": size, "ssm.group_count": key_heads, "ssm.inner_size": values}
    settings |= {"ssm.time_step_rank": heads, "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    delta = {"ssm_conv1d.weight": _normal(channels, 4) / 2, "ssm_a": _ones(heads, -1), "ssm_dt.bias": _ones(heads, 0)}
    delta |= {"ssm_out.weight": (width, values), **_norms(size, "ssm_norm")}
    rest = _norms(width, "attn_norm", "post_attention_norm")
    if experts:
        settings |= {"expert_count": experts, "expert_used_count": config["num_experts_per_tok"]}
        settings |= {"expert_feed_forward_length": inner, "expert_shared_feed_forward_length": inner}
        delta |= {"attn_qkv.weight": (channels, width), "attn_gate.weight": (values, width)}
        delta |= {"ssm_beta.weight": (heads, width), "ssm_alpha.weight": (heads, width)}
        rest |= {"ffn_gate_inp.weight": (experts, width), "ffn_gate_inp_shexp.weight": _normal(width) * width**-0.5}
        rest |= _mlp(width, inner, "_exps", experts) | _mlp(width, inner, "_shexp")
    else:  # the converter joins these for dense models only
        delta |= {"attn_qkv_gate.weight": (channels + values, width), "ssm_beta_alpha.weight": (2 * heads, width)}
        rest |= _mlp(width, inner)
    attention = _attention(config, config["head_dim"], gated=True)
    blocks = [(attention if n % 4 == 3 else delta) | rest for n in range(config["num_hidden_layers"])]
    return "qwen35moe" if experts else "qwen35", settings, _numbered(blocks) | _norms(width, "output_norm")


def _gemma4(config):
    width, layers, side = config["hidden_size"], config["num_hidden_layers"], config["hidden_size_per_layer_input"]
    local, whole = config["head_dim"], config["global_head_dim"]
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    shares = [n >= layers - config["num_kv_shared_layers"] for n in range(layers)]
    inners = [config["intermediate_size"] * (1 + shared) for shared in shares]
    settings = {"feed_forward_length": inners, "embedding_length_per_layer_input": side, "rope.freq_base_swa": 1e4}
    settings |= {"attention.sliding_window": config["sliding_window"], "attention.sliding_window_pattern": slides}
    settings |= {"attention.shared_kv_layers": sum(shares), "final_logit_softcapping": 30.0}
    for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
        settings |= {key: whole, f"{key}_swa": local}
    rest = _norms(width, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm")
    rest |= {"inp_gate.weight": (side, width), "proj.weight": (width, side), "layer_output_scale.weight": _ones(1)}
    blocks = [
        _attention(config, local if sliding else whole, shared=shared) | _mlp(width, inner) | rest
        for sliding, shared, inner in zip(slides, shares, inners, strict=True)
    ]
    ends = {"per_layer_token_embd.weight": (config["vocab_size"], layers * side), **_norms(width, "output_norm")}
    ends |= {"per_layer_model_proj.weight": (layers * side, width), **_norms(side, "per_layer_proj_norm")}
    ends["rope_freqs.weight"] = np.concatenate([_ones(whole // 8), _ones(3 * whole // 8, 1e30)])
    return "gemma4", settings, _numbered(blocks) | ends


def _lfm2(config):
    width, taps, attends = config["hidden_size"], config["conv_L_cache"], [k != "conv" for k in config["layer_types"]]
    kv_heads = [config["num_key_value_heads"] * each for each in attends]
    conv = {"shortconv.in_proj.weight": (3 * width, width), "shortconv.out_proj.weight": (width, width)}
    conv["shortconv.conv.weight"] = _normal(width, taps) / 2
    rest = _norms(width, "attn_norm", "ffn_norm") | _mlp(width, config["intermediate_size"])
    blocks = [(_attention(config, config["head_dim"]) if each else conv) | rest for each in attends]
    settings = {"shortconv.l_cache": taps, "attention.head_count_kv": kv_heads}
    return "lfm2", settings, _numbered(blocks) | _norms(width, "token_embd_norm")


def _gguf_type(name, tensor, tied):
    """What llama-quantize chooses for Q4_0, with no importance matrix."""
    if not isinstance(tensor, tuple) or name.endswith("ffn_gate_inp.weight"):
        return "F32"
    if name == "per_layer_model_proj.weight":
        return "F16"
    return "Q6_K" if name == "output.weight" or (tied and name.endswith("token_embd.weight")) else "Q4_0"


@cache
def _runs(kind, deviation):
    """Runs of 256 weights, as bytes."""
    if kind != "Q6_K":
        return gguf.quants.quantize(_normal(4096, 256) * deviation, gguf.GGMLQuantizationType[kind])
    runs = _random.integers(256, size=(4096, 210), dtype=np.uint8)
    runs[:, -2:] = np.array([deviation / (18.5 * 74)], np.float16).view(np.uint8)  # the sizes of codes and of scales
    return runs


def write_q4_0(config, path):
    family = next(each for name, each in _FAMILIES.items() if config["model_type"].startswith(name))
    architecture, own, tensors = family(config)
    width, vocab, tied = config["hidden_size"], config["vocab_size"], config["tie_word_embeddings"]
    tensors |= dict.fromkeys(["token_embd.weight"] + ["output.weight"] * (not tied), (vocab, width))
    shapes = {name: each if isinstance(each, tuple) else each.shape for name, each in tensors.items()}
    count = sum(math.prod(shape) for name, shape in shapes.items() if name != "rope_freqs.weight")
    assert count == count_parameters(build_architecture(config)), "the two engines' models differ"
    settings = {
        **{"block_count": config["num_hidden_layers"], "context_length": config["max_position_embeddings"]},
        **{"embedding_length": width, "feed_forward_length": config["intermediate_size"], "vocab_size": vocab},
        **{"attention.head_count": config["num_attention_heads"], "attention.layer_norm_rms_epsilon": 1e-6},
        **{"attention.head_count_kv": config["num_key_value_heads"], "rope.freq_base": 1e6},
        **dict.fromkeys(("attention.key_length", "attention.value_length"), config["head_dim"]),
    }
    out = gguf.GGUFWriter(path, architecture)
    header = {f"{architecture}.{key}": value for key, value in (settings | own).items()}
    add_settings(out, header | {"tokenizer.ggml.model": "no_vocab"})
    kinds = {name: gguf.GGMLQuantizationType[_gguf_type(name, each, tied)] for name, each in tensors.items()}
    for name, shape in shapes.items():
        block, block_bytes = gguf.GGML_QUANT_SIZES[kinds[name]]
        out.add_tensor_info(name, shape, np.float32, math.prod(shape) // block * block_bytes, kinds[name])
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            deviation = 1 if name == "token_embd.weight" and not tied else _deviation(*tensor[-2:], width)
            tensor = _drawn(_runs(kinds[name].name, deviation), math.prod(tensor) // 256)
        out.write_tensor_data(tensor)
    out.close()


_FAMILIES = {"qwen3_5": _qwen35, "gemma4": _gemma4, "lfm2": _lfm2}
WRITERS = {"int4": write_int4, "Q4_0": write_q4_0}
