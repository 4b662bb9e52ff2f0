"""Make the tiny adapters in models/adapters with PEFT, and record the logits of each merged into its base.

Run it in an environment with torch, transformers and peft, from the repository's root:
    python -m scripts.goldens.make_adapter_golden [NAME ...]
"""

import argparse
import json
import shutil
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peft
import torch
import transformers

ROOT = Path(__file__).parents[2]
ADAPTERS = ROOT / "models" / "adapters"
TOKENS, ROWS = 40, [0, 1, 20, 39]


class Recipe(NamedTuple):
    base: str  # in models/tiny
    settings: dict
    vocab: int | None = None  # to resize to
    safetensors: bool = True


ALL = {"target_modules": "all-linear"}
PATTERNS = {
    "rank_pattern": {"layers.1.self_attn.q_proj": 5, "q_proj": 1, "proj": 7},
    "alpha_pattern": {r"layers\.[02]\..*v_proj": 11, "^model.layers.1.mlp.down_proj": 0.5},
}
RECIPES = {
    "lora": Recipe("llama", ALL),
    "lora_conv1d": Recipe("gpt2", ALL),
    "lora_interleaved": Recipe("gpt_neox", {"target_modules": ["query_key_value", "embed_out", "lm_head"]}),
    "lora_codegen": Recipe("codegen", {"target_modules": ["qkv_proj"]}, safetensors=False),
    "lora_fused_mlp": Recipe("phi3", ALL),
    "lora_bias": Recipe("opt", {"target_modules": ["k_proj", "fc1"], "lora_bias": True}),
    "rslora": Recipe("falcon_40b", ALL | {"use_rslora": True}),
    "patterns": Recipe("llama", {"target_modules": ["q_proj", "v_proj", "down_proj"], "use_rslora": True} | PATTERNS),
    "wide": Recipe("llama", ALL | {"r": 18}),  # more than a panel
    "dora_biases": Recipe("gpt2", {"target_modules": ["c_attn", "c_fc"], "use_dora": True, "bias": "lora_only"}),
    "dora": Recipe("llama_biased", {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_dora": True}),
    "dora_conv1d": Recipe("gpt2", {"target_modules": ["c_attn", "c_fc", "wpe"], "use_dora": True}),
    "dora_interleaved": Recipe("bloom", {"target_modules": ["query_key_value", "word_embeddings"], "use_dora": True}),
    "embedding": Recipe("qwen2", {"target_modules": ["embed_tokens"]}),
    "embedding_tied": Recipe("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "head": Recipe("gptj_tied", {"target_modules": ["lm_head"]}),
    "saved_modules": Recipe(
        "qwen3", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "k_proj", "k_norm", "input_layernorm"]}
    ),
    "saved_embedding": Recipe("gemma3_text", {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens"]}),
    "saved_embedding_tied": Recipe(
        "qwen2", {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    ),
    "biases": Recipe("gpt2", {"target_modules": ["c_attn"], "bias": "all"}),
    "resized": Recipe("llama", {"target_modules": ["v_proj"]}, vocab=312),
    "resized_embedding": Recipe("qwen2", {"target_modules": ["embed_tokens"]}, vocab=312),
}


def train(model):
    """Stand in for training: move every trainable tensor, to values that bfloat16 holds."""
    for name, values in model.named_parameters():
        if values.requires_grad:
            spread = 0.1 * values.abs().mean() if "magnitude" in name else 0.1
            values.copy_((values + spread * torch.randn_like(values)).bfloat16())


def merged(model, ids):
    """The merged model's logits, which must be those of the model as it was trained."""
    expected = model(ids).logits
    head = model.get_output_embeddings()
    head = getattr(head, "base_layer", head)
    if isinstance(head, torch.nn.Linear):  # PEFT merges in place, and so into both of a tied pair
        head.weight = torch.nn.Parameter(head.weight.clone())
    logits = model.merge_and_unload()(ids).logits
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
    return logits


def add_tokens(base, folder, vocab):
    """Give the adapter its base's tokenizer, with a token for each row of the larger embedding."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(base)
    tokenizer.add_tokens([f"<new{number}>" for number in range(len(tokenizer), vocab)])
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()), separators=(",", ":")))


def make(name, recipe):
    torch.manual_seed(zlib.crc32(name.encode()))
    base, folder = Path("models", "tiny", recipe.base), ADAPTERS / name

    def load():
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        if recipe.vocab:
            table = model.resize_token_embeddings(recipe.vocab, mean_resizing=False).weight
            table.copy_((table + 0.1 * torch.randn_like(table)).bfloat16())
        return model

    settings = {"task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 5} | recipe.settings
    model = peft.get_peft_model(load(), peft.LoraConfig(**settings))
    train(model)
    shutil.rmtree(folder, ignore_errors=True)
    model.bfloat16().save_pretrained(folder, safe_serialization=recipe.safetensors)
    (folder / "README.md").unlink()
    if recipe.vocab and (base / "tokenizer.json").exists():
        add_tokens(base, folder, recipe.vocab)

    ids = torch.randint(3, 300, (1, TOKENS))
    ids[0, 1] = (recipe.vocab or 300) - 1
    logits = merged(peft.PeftModel.from_pretrained(load(), folder).eval(), ids)
    np.savez(folder / "golden.npz", ids=ids[0].numpy().astype(np.int16), rows=ROWS, logits=logits[0, ROWS].numpy())
    print(name, flush=True)


def make_classifier():
    """A score head is new, and PEFT saves it whole. Its logits take the place of the language model's."""
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        Path("models", "tiny", "llama"), dtype=torch.float32, num_labels=3
    )
    model.score.weight.zero_()
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["v_proj"])).eval()
    train(model)
    ids, folder = torch.randint(3, 300, (1, TOKENS)), ADAPTERS / "classifier"
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    np.savez(folder / "classes.npz", ids=ids[0].numpy().astype(np.int16), logits=model(ids).logits.numpy())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(RECIPES)}, classifier; all by default")
    torch.set_grad_enabled(False)
    for name in parser.parse_args().names or [*RECIPES, "classifier"]:
        make_classifier() if name == "classifier" else make(name, RECIPES[name])


if __name__ == "__main__":
    main()
