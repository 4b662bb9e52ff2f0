"""The tiny checkpoints as embedders and classifiers. scripts/goldens/make_pooling_golden.py records their results."""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file

from tests.support.tiny import MODELS, TINY, read_tensors

TEXTS = ["The cat", "a", "the hat, THE mat; " * 6, "日本語", "so<|endoftext|>"]
FAMILIES = {"gpt2": "GPT2", "gpt_neox": "GPTNeoX", "gptj": "GPTJ", "opt": "OPT", "qwen3": "Qwen3"}
POOLINGS = {"mean": "mean_tokens", "weighted_mean": "weightedmean_tokens", "last": "lasttoken"}
GOLDEN = MODELS.parent / "tests/engine/pooling.npz"


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def without_head(folder, family, labels=0):
    """A copy with a tokenizer and no head; with `labels`, a classifier."""
    shutil.copytree(TINY / family, folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY / "gpt2" / name, folder)
    config = json.loads((folder / "config.json").read_text())
    stored = read_tensors(folder)
    tensors = {name: np.array(each) for name, each in stored.items() if not name.startswith(("lm_head", "embed_out"))}
    config |= {"architectures": [FAMILIES[family] + ("ForSequenceClassification" if labels else "Model")]}
    if labels:
        width = config.get("hidden_size") or config["n_embd"]
        tensors["score.weight"] = np.sin(np.arange(labels * width, dtype=np.float32)).reshape(labels, width)
        config |= {"pad_token_id": 0, "id2label": {n: str(n) for n in range(labels)}}
    write_json(folder / "config.json", config)
    save_file(tensors, folder / "model.safetensors")
    return folder


def sentence_transformer(folder, pooling, family="gpt_neox"):
    """A folder in sentence-transformers' layout, with a default prompt, lower case and a longest text."""
    without_head(folder, family)
    tokens = json.loads((folder / "tokenizer_config.json").read_text())
    write_json(folder / "tokenizer_config.json", tokens | {"pad_token": "<|endoftext|>"})
    modules = {"Transformer": "", "Pooling": "1_Pooling"}
    write_json(
        folder / "modules.json",
        [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(modules.items())
        ],
    )
    flags = {f"pooling_mode_{mode}": name == pooling for name, mode in POOLINGS.items()}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 64, **flags})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 50, "do_lower_case": True})
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"q": "q: "}, "default_prompt_name": "q"})
    return folder


def saved_anew(folder, as_messages):
    """As sentence-transformers 6 saves it. It wraps the texts of a model that has a chat template."""
    sentence_transformer(folder, "mean")
    tokens = json.loads((folder / "tokenizer_config.json").read_text())
    template = json.loads((TINY / "llama/tokenizer_config.json").read_text())["chat_template"]
    more = {"chat_template": template} if as_messages else {"model_max_length": 50}
    write_json(folder / "tokenizer_config.json", tokens | more)
    method = {"method": "forward", "method_output_name": "last_hidden_state"}
    modalities = {"text": method} | ({"message": method | {"format": "flat"}} if as_messages else {})
    settings = {"modality_config": modalities, "module_output_name": "token_embeddings"}
    write_json(folder / "sentence_bert_config.json", settings)
    return folder
