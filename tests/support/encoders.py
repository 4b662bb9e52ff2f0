"""The tiny encoders in models/encoders. scripts/goldens/make_encoder_golden.py makes them, and their results."""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file

import npgpt
from tests.support.heads import write_json
from tests.support.tiny import MODELS

ENCODERS = MODELS / "encoders"
GOLDEN = ENCODERS / "golden.npz"
FAMILIES = ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "modernbert", "nomic_bert", "gemma3_text"]
GGUF_FAMILIES = ["bert", "roberta", "distilbert", "modernbert", "nomic_bert", "gemma3_text"]
MODULES = {"gemma3_text": [("Identity", 48), ("Identity", 32), "Normalize"]}  # as the published model has
WIDTH, LONGEST = 32, 150  # a token is a letter, and MPNet's buckets end at a distance of 128
TEXTS = ["The cat", "", "Café à l'été", "日本語 a [PAD] b", "the quick brown fox jumps over the lazy dog. " * 6]
QUERY = "where is the cat?"
PAIRS = [(QUERY, text) for text in TEXTS if text]  # transformers takes an empty second text for none

_PROMPTS = {"prompts": {"query": "find: ", "passage": "text: "}, "default_prompt_name": "passage"}
SETTINGS = {  # keywords of `embedder`
    "cls": {"pooling": {"pooling_mode_cls_token": True}},
    "max": {"pooling": {"pooling_mode": "max"}},
    "flags": {"pooling": {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}},
    "joined": {"pooling": {"pooling_mode": ["weightedmean", "lasttoken", "mean_sqrt_len_tokens", "cls"]}},
    "prompts": {"settings": _PROMPTS},
    "unpooled": {"settings": _PROMPTS, "pooling": {"pooling_mode": ["weightedmean", "mean"], "include_prompt": False}},
    "short": {"settings": {"truncate_dim": 12}},
    "dense": {"modules": [("Tanh", 48), "Normalize", ("GELU", 20)]},
}


def embedder(folder, family="bert", pooling=None, settings=None, modules=()):
    """A copy in sentence-transformers' layout. A module is "Normalize", or a Dense one's activation and outputs."""
    shutil.copytree(ENCODERS / family, folder)
    paths, inputs, rng = ["", "1_Pooling"], WIDTH, np.random.default_rng(0)
    for number, module in enumerate(modules, 2):
        paths.append(f"{number}_{'Normalize' if module == 'Normalize' else 'Dense'}")
        if module != "Normalize":
            activation, outputs = module
            config = {"in_features": inputs, "out_features": outputs, "bias": activation != "Identity"}
            write_json(folder / paths[-1] / "config.json", config | {"activation_function": f"torch.nn.{activation}"})
            shapes = {"linear.weight": (outputs, inputs)} | ({"linear.bias": outputs} if config["bias"] else {})
            weights = {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
            save_file(weights, folder / paths[-1] / "model.safetensors")
            inputs = outputs
    listed = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{path[2:] or 'Transformer'}"}
        for n, path in enumerate(paths)
    ]
    write_json(folder / "modules.json", listed)
    pooling = pooling or {"pooling_mode": "mean"}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": WIDTH, **pooling})
    write_json(folder / "config_sentence_transformers.json", settings or {})
    return folder


def as_transformers_saves_it(folder):
    """Put the newest spelling of a copy's config in place of the published one."""
    write_json(folder / "config.json", json.loads((folder / "saved_config.json").read_text()))
    return folder


def gguf_error(path, family):
    """How far a converted model is from the goldens. The converter leaves only three of the classifiers whole."""
    texts = TEXTS[:3]  # the next spells the padding token, which a converted RoBERTa treats as any other
    with npgpt.load(path, tokenizer=ENCODERS / family, backend="numpy") as model, np.load(GOLDEN) as golden:
        errors = [model.embed(texts) - golden[f"{family} modules" if family in MODULES else family][:3]]
        if family in ("roberta", "distilbert", "modernbert"):
            errors.append(model.rerank(QUERY, texts[::2]) - golden[f"{family} pairs"][:2, 0])
    return max(np.abs(each).max() for each in errors)
