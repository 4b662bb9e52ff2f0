"""The tiny XTTS model that the golden files describe, written from the recipe in each of its layouts."""

import json
import shutil
from functools import cache

from safetensors.numpy import save_file

from tests.speech import recipe
from tests.speech.stages import GOLDEN
from tests.support.torch_writer import write_torch

WIDTH = 128


@cache
def tensors():
    shapes = json.loads((GOLDEN / "shapes.json").read_text())
    return {name: recipe.weight(name, shape) for name, shape in shapes.items()}


def write_coqui(folder, state=None):
    folder.mkdir(exist_ok=True)
    for name in "config.json", "vocab.json":
        shutil.copy(GOLDEN / name, folder)
    write_torch(folder / "model.pth", {"model": state or tensors()})
    write_torch(folder / "speakers_xtts.pth", {name: recipe.preset(name, WIDTH) for name in recipe.PRESETS})
    return folder


def write_auralis(folder):
    """Its two folders: the GPT's, and the rest's."""
    gpt, rest = folder / "gpt", folder / "core_xttsv2"
    config = {"model_type": "xtts_gpt", "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    for each, values in (gpt, config), (rest, {"model_type": "xtts", "gpt_config": config}):
        each.mkdir()
        (each / "config.json").write_text(json.dumps(values))
    shutil.copy(GOLDEN / "vocab.json", gpt / "tokenizer.json")
    named = [(recipe.int4_name(name), name.removeprefix("gpt."), values) for name, values in tensors().items()]
    save_file({inner: values for inner, _, values in named if inner}, gpt / "gpt2_model.safetensors")
    others = {outer: values for inner, outer, values in named if not inner or "final_norm" in outer}
    save_file(others, rest / "xtts-v2.safetensors")
    return gpt, rest
