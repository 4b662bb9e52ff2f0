"""Try the settings that the tiny checkpoints leave out, and a PEFT adapter on each of the newer families.

    python -m scripts.checks.check_switches TORCH_PYTHON [NAME...]

TORCH_PYTHON has transformers and peft. It makes each model from a recipe of scripts/goldens/make_golden.py, with some
settings changed. Both backends must give its logits with a mean KL divergence under 1e-7.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import npgpt
from scripts.checks.check_gguf import divergence

LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 48}
DEFAULT_LAYERS = {"layer_types": None, "num_hidden_layers": 7}
SWITCHES = {  # by recipe. None leaves a setting out, and with `bare`, config.json has no setting but the recipe's
    "qwen3_5": [
        {"attention_bias": True, "tie_word_embeddings": False, "hidden_act": "gelu"},
        {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 2, "rope_parameters": YARN | {"rope_theta": 50.0}},
        {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
        {"linear_num_value_heads": 6, "linear_key_head_dim": 40, "linear_value_head_dim": 20},
    ],
    "qwen3_5_moe_text": [
        {"wrapper": "qwen3_5_moe"},
        {"bare": True, "rope_parameters": None, **DEFAULT_LAYERS},
        {"bare": True, "layer_types": None, "full_attention_interval": 2},
        {"layer_types": [LINEAR, LINEAR]},
    ],
    "qwen3_next": [
        {"norm_topk_prob": False, "mlp_only_layers": [0], "attention_bias": True},
        {"bare": True, "decoder_sparse_step": 2, "rope_parameters": None, "rope_theta": 70.0},
        {"bare": True, "rope_parameters": None, "partial_rotary_factor": 0.75, "linear_num_value_heads": 6},
    ],
    "lfm2": [
        {"wrapper": "lfm2_vl"},
        {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False, "norm_eps": 0.01},
        {"bare": True, "layer_types": None, "full_attn_idxs": [0, 2], "block_ff_dim": 70, "tie_embedding": False},
        {"bare": True, "layer_types": None, "block_ffn_dim_multiplier": 1.4, "rope_theta": 70.0},
        {"conv_L_cache": 1},
    ],
    "lfm3": [
        {"use_sandwich_norm": False, "use_attention_gate": False, "tie_word_embeddings": False},
        {"attention_bias": True, "conv_bias": True, "conv_L_cache": 3},
        {"bare": True, "rope_parameters": None, **DEFAULT_LAYERS},
    ],
    "gemma2": [
        {"query_pre_attn_scalar": 40, "attention_bias": True, "layer_types": [FULL, SLIDING]},
        {"bare": True, "attn_logit_softcapping": None, "final_logit_softcapping": None},
    ],
    "gemma4": [
        {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_double_wide_mlp": False},
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 3, "moe_intermediate_size": 8},
        {"attention_bias": True, "use_bidirectional_attention": "vision", "vocab_size_per_layer_input": 320},
        {"head_dim": 256, "global_head_dim": 512, "num_key_value_heads": 1, "hidden_size_per_layer_input": 256},
        {"num_kv_shared_layers": 1, "rms_norm_eps": 0.01, "tie_word_embeddings": False},
    ],
    "gemma4_text": [
        {"attention_k_eq_v": False, "layer_types": [SLIDING, SLIDING]},
        {"rope_parameters": None, **DEFAULT_LAYERS},
        {"bare": False, "num_hidden_layers": 12, "layer_types": [SLIDING, FULL] * 6, "num_kv_shared_layers": 6},
    ],
    "gemma4_unified_text": [{"bare": True, "attention_k_eq_v": True, "final_logit_softcapping": 5.0}],
    "granite": [{"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}],
    "granitemoehybrid": [{"position_embedding_type": "nope", "attention_bias": True}, {"bare": False}],
    "mistral3": [
        {"sliding_window": 30, "tie_word_embeddings": True},
        {"wrapper": None, "bare": True, "rope_parameters": None},
    ],
    "mistral": [{"wrapper": "mistral3"}],
    "olmo2": [{"attention_bias": True, "tie_word_embeddings": True, "num_key_value_heads": 4}],
    "olmo3": [{"bare": True, "rope_parameters": None, "rope_scaling": YARN, **DEFAULT_LAYERS}],
}
MAKE = """
import json, pathlib, sys
import numpy as np, peft, torch, transformers
from scripts.goldens.make_adapter_golden import train
from scripts.goldens.make_golden import RECIPES, ROWS, TINY, make
root = pathlib.Path(sys.argv[1])
torch.set_grad_enabled(False)
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
for name, variants in json.loads(sys.argv[2]).items():
    recipe = RECIPES[name]
    for number, changes in enumerate(variants):
        wrapper, bare = changes.pop("wrapper", recipe.wrapper), changes.pop("bare", bool(recipe.published))
        settings = {key: value for key, value in (recipe.settings | changes).items() if value is not None}
        published = {"model_type": recipe.family, **settings} if bare else None
        changed = recipe._replace(settings=settings, published=published, wrapper=wrapper, multi_token_head=False)
        make(f"{name}-{number}", changed, root, greedy=False)
    kind = transformers.AutoModelForImageTextToText if recipe.wrapper else transformers.AutoModelForCausalLM
    base = kind.from_pretrained(TINY / name, dtype=torch.float32, attn_implementation="eager")
    linears = [key for key, module in base.named_modules() if type(module) is torch.nn.Linear and key != "lm_head"]
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=5, target_modules=linears)).eval()
    train(model)
    model.save_pretrained(root / f"{name}-adapter")
    ids = torch.randint(3, 300, (1, ROWS[-1] + 1))
    logits = model(input_ids=ids).logits[0, ROWS].numpy()
    np.savez(root / f"{name}-adapter" / "golden.npz", prompt=ids[0].numpy(), greedy=[], rows=ROWS, logits=logits)
"""


def check(options, scratch):
    chosen, worst = {name: SWITCHES[name] for name in options.names or SWITCHES}, 0
    command = [options.torch_python, "-c", MAKE, scratch, json.dumps(chosen)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    print("| model | mean KL, native | NumPy |\n|---|--:|--:|")
    for folder in sorted(scratch.iterdir()):
        with np.load(folder / "golden.npz") as golden:
            ids, divergences = golden["prompt"].tolist() + golden["greedy"].tolist(), []
            for backend in ("native", "numpy"):
                with npgpt.load(folder, backend=backend, threads=1, activations="float32") as model:
                    divergences.append(divergence(golden["logits"], model.logits(ids)[golden["rows"]]))
        print(f"| {folder.name} | {divergences[0]:.0e} | {divergences[1]:.0e} |", flush=True)
        worst = np.max([worst, *divergences])
    return worst < 1e-7


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("torch_python")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SWITCHES))
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(not check(parser.parse_args(), Path(scratch)))
