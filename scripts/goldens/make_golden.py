"""Make the tiny checkpoints in models/tiny, and record what transformers computes from them in float32.

Run it in an environment with torch and transformers 5:  python -m scripts.goldens.make_golden [NAME ...]
"""

import argparse
import copy
import json
import re
import shutil
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.modeling_layers import MtpLayer

TINY = Path(__file__).parents[2] / "models" / "tiny"
VOCAB, CONTEXT = 307, 192  # the tokenizer has 300 tokens: real heads have spare rows too
PROMPT, NEW = 137, 24  # the prompt fills four cache pages, and the new tokens cross into a sixth
ROWS = [0, 1, 2, 15, 31, 32, 33, 63, 64, 100, 127, 128, 136, 137, 138, 150, 159, 160]  # whose outputs are kept


class Recipe(NamedTuple):
    family: str
    settings: dict
    dtype: torch.dtype = torch.float16
    published: dict | None = None  # config.json as older programs wrote it
    tokenizer: bool = False
    wrapper: str | None = None  # the model_type of a model with vision, of which this is the text model
    multi_token_head: bool = False


def sizes(width, heads, layers=2, **more):
    return {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers, **more}


def legacy_falcon(model_type, **more):
    return {"model_type": model_type, "hidden_size": 32, "n_head": 4, "n_layer": 2, "parallel_attn": True, **more}


def gated(**more):
    return sizes(32, 4, intermediate_size=40, num_key_value_heads=2) | more


def old_style(family, rope=None, **settings):
    """A recipe whose config.json has only these settings, with RoPE's as transformers 4 spelt them."""
    settings |= {"rope_scaling": rope} if rope else {}
    return Recipe(family, settings, torch.bfloat16, {"model_type": family, **settings})


ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, ORIGINAL: 48}
LONG_ROPE = {"short_factor": [1.0, 1.2, 1.5], "long_factor": [1.1, 3.0, 9.0]}
GEMMA = gated(head_dim=24, query_pre_attn_scalar=40, sliding_window=37, num_hidden_layers=3)
MOE = gated(head_dim=16, moe_intermediate_size=20, num_experts=6, num_experts_per_tok=2)
OSS = gated(head_dim=16, num_local_experts=5, num_experts_per_tok=3, sliding_window=21, intermediate_size=32)
NEW_FALCON = {"new_decoder_architecture": True, "num_kv_heads": 2}
DELTA = gated(head_dim=16, linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=12)
DELTA |= {"linear_value_head_dim": 16, "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5}}
DELTA_MOE = DELTA | MOE | {"shared_expert_intermediate_size": 24, "linear_value_head_dim": 8}
LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
BY_KIND = {
    SLIDING: {"rope_type": "default", "rope_theta": 100.0},
    FULL: {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.5},
}
GEMMA4 = gated(head_dim=8, global_head_dim=16, sliding_window=37, rope_parameters=BY_KIND, intermediate_size=24)
GRANITE = gated(embedding_multiplier=3.0, attention_multiplier=0.2, residual_multiplier=0.6, logits_scaling=1.5)
MINISTRAL = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
TOWER = sizes(8, 1, 1, intermediate_size=8, patch_size=2)
VISION = {
    "gemma3": {"vision_config": TOWER | {"image_size": 4}, "mm_tokens_per_image": 1},
    "gemma4": {"vision_config": TOWER | {"head_dim": 8, "num_key_value_heads": 1, "position_embedding_size": 4}},
    "qwen3_5": {
        "vision_config": {"depth": 1, "hidden_size": 8, "num_heads": 1, "intermediate_size": 8, "patch_size": 2}
        | {"out_hidden_size": 32, "num_position_embeddings": 4, "spatial_merge_size": 1}
    },
    "mistral3": {"vision_config": TOWER | {"image_size": 4}, "spatial_merge_size": 1},
    "lfm2_vl": {"vision_config": TOWER | {"num_patches": 4}, "projector_hidden_size": 8},
}
VISION["qwen3_5_moe"] = VISION["qwen3_5"]
EXPERTS_OUTPUT = r"Qwen3NextExperts:.*down_proj|Gemma4RMSNorm:.*post_feedforward_layernorm_2\.weight"


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


RECIPES = {
    "gpt2": Recipe("gpt2", sizes(64, 4, 3, n_inner=128), tokenizer=True),
    "gpt2_scaled_by_depth": Recipe(
        "gpt2",
        sizes(24, 2, scale_attn_weights=False, scale_attn_by_inverse_layer_idx=True, tie_word_embeddings=False)
        | {"activation_function": "relu", "layer_norm_epsilon": 1e-2},
        torch.float32,
    ),
    "gpt_neo": Recipe("gpt_neo", sizes(32, 4, attention_types=[[["global", "local"], 1]], window_size=40)),
    "gpt_bigcode": Recipe("gpt_bigcode", sizes(32, 4, n_inner=64)),
    "gpt_bigcode_multi_head": Recipe("gpt_bigcode", sizes(32, 4, n_inner=64, multi_query=False)),
    "gptj": Recipe("gptj", sizes(48, 2, n_inner=64, rotary_dim=8)),
    "gptj_tied": Recipe("gptj", sizes(32, 2, n_inner=48, rotary_dim=16, tie_word_embeddings=True)),
    "codegen": Recipe("codegen", sizes(48, 8, n_inner=48, rotary_dim=4)),
    "codegen2": Recipe("codegen", sizes(48, 8, n_inner=48, rotary_dim=4, head_dim=128)),
    "gpt_neox": Recipe("gpt_neox", sizes(64, 2, 3, intermediate_size=96)),
    "gpt_neox_serial": Recipe(
        "gpt_neox",
        sizes(32, 2, intermediate_size=48, use_parallel_residual=False, attention_bias=False)
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}},
        torch.bfloat16,
        {"model_type": "gpt_neox", "rotary_pct": 0.5, "rotary_emb_base": 500, "torch_dtype": "bfloat16"}
        | sizes(32, 2, intermediate_size=48, use_parallel_residual=False, attention_bias=False),
    ),
    "falcon_40b": Recipe("falcon", sizes(48, 6, ffn_hidden_size=64, **NEW_FALCON), torch.bfloat16),
    "falcon_one_norm": Recipe("falcon", sizes(32, 4, ffn_hidden_size=48, num_ln_in_parallel_attn=1, **NEW_FALCON)),
    "falcon_7b": Recipe("falcon", sizes(40, 5, ffn_hidden_size=64, num_kv_heads=5), torch.bfloat16),
    "falcon_rw": Recipe(
        "falcon", sizes(48, 6, ffn_hidden_size=64, alibi=True, bias=True, multi_query=False, parallel_attn=False)
    ),
    "refinedweb": Recipe("falcon", sizes(32, 4, **NEW_FALCON), published=legacy_falcon("RefinedWeb", n_head_kv=2)),
    "refinedweb_model": Recipe("falcon", sizes(32, 4), published=legacy_falcon("RefinedWebModel", multi_query=True)),
    "llama": Recipe(
        "llama",
        sizes(64, 4, 3, intermediate_size=96, num_key_value_heads=2, tie_word_embeddings=True)
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 100000.0}},
        torch.bfloat16,
        tokenizer=True,
    ),
    "llama_biased": Recipe(
        "llama",
        sizes(32, 2, intermediate_size=40, head_dim=20, attention_bias=True, mlp_bias=True, rms_norm_eps=1e-2)
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
        published={"model_type": "llama", "rope_theta": 300, "rope_scaling": None}
        | sizes(32, 2, intermediate_size=40, head_dim=20, attention_bias=True, mlp_bias=True, rms_norm_eps=1e-2),
    ),
    "llama3": old_style("llama", LLAMA3, **gated(head_dim=16, rope_theta=500.0)),
    "llama_linear": old_style("llama", {"type": "linear", "factor": 3.0}, **gated()),
    "mistral": Recipe("mistral", gated(sliding_window=45, head_dim=12)),
    "qwen2": old_style("qwen2", **gated(sliding_window=9, max_window_layers=0, tie_word_embeddings=True)),
    "qwen2_yarn": Recipe(
        "qwen2", gated(use_sliding_window=True, sliding_window=40, max_window_layers=1, rope_parameters=YARN)
    ),
    "qwen3": Recipe("qwen3", gated(head_dim=24, tie_word_embeddings=True), torch.bfloat16),
    "qwen3_yarn": old_style(
        "qwen3",
        YARN | {"truncate": False, "beta_fast": 4.0, "beta_slow": 0.5, "mscale": 2.0, "mscale_all_dim": 0.5},
        **gated(head_dim=16, attention_bias=True, rope_theta=50.0),
    ),
    "qwen3_moe": old_style("qwen3_moe", **MOE, norm_topk_prob=True),
    "qwen3_moe_stacked": Recipe(
        "qwen3_moe",
        MOE
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "num_experts": 18}
        | {"use_sliding_window": True, "sliding_window": 33, "attention_bias": True},
    ),
    "gpt_oss": Recipe("gpt_oss", OSS | {"intermediate_size": 20, "swiglu_limit": 1.5}, torch.bfloat16),
    "gpt_oss_mxfp4": old_style("gpt_oss", YARN | {"truncate": False}, **OSS, rope_theta=50.0),
    "smollm3": old_style(
        "smollm3", **gated(no_rope_layer_interval=2, use_sliding_window=True, sliding_window=50, pad_token_id=None)
    ),
    "phi": Recipe("phi", sizes(32, 2, intermediate_size=40)),
    "phi_normed": old_style("phi", **gated(qk_layernorm=True, partial_rotary_factor=0.75)),
    "phi3": Recipe("phi3", gated(sliding_window=60, pad_token_id=None)),
    "phi3_long": old_style(  # its new tokens cross the original context
        "phi3",
        {"type": "longrope", **LONG_ROPE},
        **gated(partial_rotary_factor=0.75, pad_token_id=None),
        **{ORIGINAL: 150},
    ),
    "gemma3_text": old_style(
        "gemma3_text",
        {"rope_type": "linear", "factor": 8.0},
        **GEMMA | {"sliding_window_pattern": 2, "rope_local_base_freq": 100.0},
    ),
    "gemma3": Recipe("gemma3_text", GEMMA | layers(SLIDING, SLIDING, FULL), torch.bfloat16, wrapper="gemma3"),
    "gemma3_capped": old_style("gemma3_text", **GEMMA | {"num_hidden_layers": 1, "final_logit_softcapping": 4.0}),
    "gemma2": Recipe(
        "gemma2",
        gated(head_dim=12, query_pre_attn_scalar=12, sliding_window=37)
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0},
    ),
    "gemma4": Recipe(
        "gemma4_text",
        GEMMA4
        | layers(SLIDING, FULL, SLIDING, FULL)
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 9.0}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB},
        wrapper="gemma4",
    ),
    "gemma4_text": old_style(
        "gemma4_text",
        **GEMMA4 | layers(SLIDING, FULL) | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0},
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "tie_word_embeddings": False},
        **{"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 12},
    )._replace(dtype=torch.float16),
    "gemma4_unified_text": Recipe(
        "gemma4_unified_text", GEMMA4 | layers(SLIDING, FULL) | {"tie_word_embeddings": False}
    ),
    "qwen3_5": Recipe(
        "qwen3_5_text",
        DELTA | layers(LINEAR, LINEAR, FULL) | {"tie_word_embeddings": True},
        tokenizer=True,
        wrapper="qwen3_5",
        multi_token_head=True,
    ),
    "qwen3_5_moe_text": Recipe("qwen3_5_moe_text", DELTA_MOE | layers(FULL, LINEAR), multi_token_head=True),
    "qwen3_next": Recipe("qwen3_next", DELTA_MOE | layers(LINEAR, FULL), multi_token_head=True),
    "lfm2": Recipe("lfm2", gated(block_multiple_of=16) | layers("conv", FULL, "conv"), tokenizer=True),
    "lfm3": Recipe(
        "lfm3",
        gated(head_dim=12, sliding_window=37, rope_parameters=BY_KIND, pad_token_id=0) | layers("conv", SLIDING, FULL),
    ),
    "granite": Recipe("granite", GRANITE),
    "granitemoehybrid": old_style(
        "granitemoehybrid",
        **GRANITE | layers("attention", "attention") | {"shared_intermediate_size": 24, "mamba_n_heads": 4},
        **{"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
        **{"mamba_n_groups": 1, "mamba_expand": 2, "mamba_d_conv": 4, "mamba_d_state": 8, "mamba_d_head": 16},
    ),
    "mistral3": Recipe("ministral3", gated(head_dim=12, rope_parameters=MINISTRAL), wrapper="mistral3"),
    "olmo2": Recipe("olmo2", gated()),
    "olmo3": Recipe(
        "olmo3",
        gated(sliding_window=37, rope_parameters={FULL: YARN, SLIDING: {"rope_theta": 50.0}}) | layers(SLIDING, FULL),
    ),
    "starcoder2": Recipe("starcoder2", gated(sliding_window=70)),
    "opt": Recipe("opt", sizes(32, 4, ffn_dim=48)),
    "opt_post_norm": Recipe("opt", sizes(32, 4, ffn_dim=48, do_layer_norm_before=False, enable_bias=False)),
    "opt_projected": Recipe("opt", sizes(32, 4, ffn_dim=48, do_layer_norm_before=False, word_embed_proj_dim=24)),
    "bloom": Recipe("bloom", sizes(36, 6, tie_word_embeddings=False)),
    "bloom_normed_residual": Recipe(
        "bloom", sizes(32, 4, apply_residual_connection_post_layernorm=True, tie_word_embeddings=False)
    ),
}

TEXT = """The meaning of life is a thing that the model does not know. Hello there, and welcome to the garden.
Once upon a time there was a small engine that ran on one core, and then on two. It read the weights, and it wrote
one token after another until the story came to an end. What is the answer? The answer is in the next line."""
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chats(recipe):
    return recipe.tokenizer and recipe.family != "gpt2"


def write_json(path, values):
    path.write_text(json.dumps(values, indent=1, sort_keys=True) + "\n")


def write_tokenizer(folder, chat):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"bos_token": SPECIAL[0], "eos_token": SPECIAL[2 if chat else 0]}
    write_json(folder / "tokenizer_config.json", settings | ({"chat_template": CHAT} if chat else {}))


def random_mxfp4(name, values):
    """Draw MXFP4 tensors for a stack of experts, and give it their values as transformers decodes them."""
    experts, inputs, outputs = values.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
    values.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}


def randomise(model, dtype):
    """Biases that aren't zero, norms that aren't one, and scores large enough to make attention sharp."""
    for path, module in model.named_modules():
        for name, values in module.named_parameters(recurse=False):
            if name == "A_log":  # some heads remember for long
                fresh = 1.5 * torch.randn_like(values) - 2.5
            elif values.ndim == 1:
                adds_one = re.fullmatch("Qwen3(_5|Next).*RMSNorm", type(module).__name__)
                fresh = 0.2 * torch.randn_like(values) + (name.endswith(("weight", "scale")) and not adds_one)
                if path.endswith(".norm") and type(module).__name__ in ("Gemma2RMSNorm", "Gemma3RMSNorm"):
                    fresh = (1 + fresh) / 3 - 1  # it adds 1, which would make the logits twice the other families'
                if path.endswith("q_norm") and type(module).__name__.startswith("Gemma4"):
                    fresh *= len(fresh) ** -0.5  # the scale that other families give their scores
            elif isinstance(module, torch.nn.Embedding):
                fresh = 0.3 * torch.randn_like(values)
            elif name.endswith("_bias"):
                fresh = 0.2 * torch.randn_like(values)
            elif hasattr(module, "mxfp4"):
                module.mxfp4 |= random_mxfp4(f"{path}.{name}", values)
                continue
            elif values.ndim == 3:  # experts, which are [in, out] in gpt-oss
                fresh = (
                    1.4 * values.shape[1 if "GptOss" in type(module).__name__ else 2] ** -0.5 * torch.randn_like(values)
                )
            else:
                inputs = values.shape[1 if isinstance(module, torch.nn.Linear) else 0]
                fresh = 1.4 * inputs**-0.5 * torch.randn_like(values)
            if re.fullmatch(EXPERTS_OUTPUT, f"{type(module).__name__}:{path}.{name}"):
                fresh /= 2  # or the few tokens that rounding sends to another expert outweigh all the rest
            values.copy_(fresh.to(dtype))
        if hasattr(module, "layer_scalar"):
            module.layer_scalar.copy_((0.5 + 0.4 * torch.rand(1)).to(dtype))


def record(model, dtype, greedy):
    """Draw weights and a prompt until the greedy tokens are varied and no near tie decides one.

    Without `greedy`, the new tokens are drawn too, and the first draw will do.
    """
    unprojected = {}  # OPT-350M's last hidden state, from before it is narrowed
    for path, module in model.named_modules():
        if path.endswith("project_out"):
            module.register_forward_pre_hook(lambda _, inputs: unprojected.update(last=inputs[0]))
    while True:
        randomise(model, dtype)
        ids = torch.randint(3, 300, (1, PROMPT if greedy else PROMPT + NEW))
        while ids.shape[1] < PROMPT + NEW:
            ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
        output = model(ids, output_hidden_states=True, use_cache=False)
        best = output.logits[0, PROMPT - 1 : -1].topk(2).values
        new = ids[0, PROMPT:]
        states = [*output.hidden_states[:-1], unprojected.get("last", output.hidden_states[-1])]
        varied = new.min() >= 3 and new.max() < 300 and len(new.unique()) > 9
        if not greedy or (varied and (best[:, 0] - best[:, 1]).min() > 0.01):
            return {
                "prompt": ids[0, :PROMPT].numpy().astype(np.int16),
                "greedy": new.numpy().astype(np.int16),
                "rows": np.array(ROWS, np.int16),
                "logits": output.logits[0, ROWS].numpy(),
                "hidden_states": torch.cat(states)[:, ROWS].numpy(),
            }


def record_head(model, golden, dtype):
    """Draw a multi-token head, and record its logits. Return its tensors, as Qwen publishes them."""
    text = model.get_decoder()
    config = copy.deepcopy(text.config)
    config.layer_types = [FULL]
    head = MtpLayer(config, type(text.layers[0]), type(text.norm), 0).eval()
    randomise(head, dtype)
    ids = torch.tensor(np.concatenate([golden["prompt"], golden["greedy"]])).long()[None]
    hidden, embedded = text(ids[:, :-1], use_cache=False).last_hidden_state, text.embed_tokens(ids[:, 1:])
    positions = torch.arange(hidden.shape[1])[None]
    rope = text.rotary_emb(hidden, positions if config.model_type == "qwen3_next" else positions.expand(3, 1, -1))
    mask = torch.full((1, 1, *[hidden.shape[1]] * 2), -torch.inf).triu(1)
    golden["head_logits"] = model.lm_head(head(embedded, hidden, rope, mask, positions, None))[0, ROWS[:-1]].numpy()
    names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}
    parts = ((*key.split(".", 1), values) for key, values in head.named_parameters())
    return {f"mtp.{names.get(module, 'layers.0')}.{rest}": values.to(dtype) for module, rest, values in parts}


def make(name, recipe, root=TINY, greedy=True):
    torch.manual_seed(zlib.crc32(name.encode()))
    common = {"vocab_size": VOCAB, "max_position_embeddings": CONTEXT, "bos_token_id": 0}
    common["eos_token_id"] = 2 if chats(recipe) else 0
    settings = copy.deepcopy(recipe.settings) | common  # transformers rewrites RoPE's
    family, kind = recipe.family, transformers.AutoModelForCausalLM
    if recipe.wrapper:
        tied = settings.get("tie_word_embeddings", family.startswith(("gemma", "lfm")))
        settings = {"text_config": settings | {"model_type": family}, **copy.deepcopy(VISION[recipe.wrapper])}
        settings |= {"tie_word_embeddings": tied} | ({"eos_token_id": 0} if recipe.wrapper == "gemma3" else {})
        family, kind = recipe.wrapper, transformers.AutoModelForImageTextToText
    spellings = transformers.CONFIG_MAPPING[family].attribute_map
    config = transformers.AutoConfig.for_model(family, **{spellings.get(k, k): v for k, v in settings.items()})
    attention = "sdpa" if recipe.settings.get("alibi") else "eager"  # Falcon's eager path has added ALiBi twice
    model = kind.from_config(config, attn_implementation=attention).eval()
    if name == "codegen2":  # transformers starts every CodeGen with four groups
        for block in model.transformer.h:
            assert block.attn.mp_num == 4
            block.attn.mp_num = 8
    packed = {}
    for block in model.model.layers if name.endswith("mxfp4") else ():
        block.mlp.experts.mxfp4 = packed
    golden = record(model, recipe.dtype, greedy)

    folder = root / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    tensors = {key: values.to(recipe.dtype) for key, values in model.named_parameters()}
    tensors = {key: values for key, values in tensors.items() if f"{key}_blocks" not in packed} | packed
    if name == "qwen3_moe":  # as Qwen published them: a tensor for each expert, which transformers stacks at load
        model.to(recipe.dtype).save_pretrained(folder / "saved")
        tensors = load_file(folder / "saved" / "model.safetensors")
        shutil.rmtree(folder / "saved")
    if recipe.family == "gpt_neox" and "lm_head.weight" in tensors:
        tensors["embed_out.weight"] = tensors.pop("lm_head.weight")
    tensors |= {key: values.to(recipe.dtype) for key, values in model.named_buffers() if key.endswith("layer_scalar")}
    tensors |= record_head(model, golden, recipe.dtype) if recipe.multi_token_head else {}
    if recipe.family == "lfm3":  # transformers renames it at load
        tensors = {key.replace(".g_proj.", ".gate_proj."): values for key, values in tensors.items()}
    if recipe.wrapper in ("gemma3", "mistral3"):  # as they were published
        tensors = {
            key.replace("model.language_model.", "language_model.model.")
            .replace("lm_head", "language_model.lm_head")
            .removeprefix("model."): values
            for key, values in tensors.items()
        }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config.dtype = recipe.dtype
    written = recipe.published | common if recipe.published else json.loads(config.to_json_string())
    write_json(folder / "config.json", written | ({"quantization_config": {"quant_method": "mxfp4"}} if packed else {}))
    np.savez(folder / "golden.npz", **golden)
    if recipe.tokenizer:
        write_tokenizer(folder, chat=chats(recipe))
    print(name, "distinct greedy tokens:", len(set(golden["greedy"].tolist())), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(RECIPES)}; all by default")
    torch.set_grad_enabled(False)
    for name in parser.parse_args().names or RECIPES:
        make(name, RECIPES[name])


if __name__ == "__main__":
    main()
