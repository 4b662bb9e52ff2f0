"""Narrow checkpoints with exactly the tensor names, shards, container and depth of each full-size text model.

A tiny checkpoint's blocks are spread over the depth, and the blocks between add nothing to the residual, so
transformers' logits for the tiny one are still the right answer.
"""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

import npgpt
from tests.support.tiny import MODELS, TINY, assert_close, edit_config, golden, read_tensors
from tests.support.torch_writer import write_torch

BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|inv_freq$")
WRITES_RESIDUAL = re.compile(r"\.(c_proj|out_proj|fc_out|dense|dense_4h_to_h)\.")


def deepened(tiny, names, places):
    """Tensors for `names`, in which the blocks at `places` are those of the tiny checkpoint."""
    original = read_tensors(TINY / tiny)
    embedding = next(each for name, each in original.items() if re.search("wte|embed_in|word_embeddings", name))

    def tensor(name):
        if BUFFER.search(name):
            return np.tri(4, dtype=bool)[None, None] if name.endswith(".bias") else np.ones((), np.float32)
        if not (number := re.search(r"\.(\d+)\.", name)):
            return original.get(name, embedding)
        layer = int(number[1])
        values = original[name.replace(number[0], f".{places.index(layer) if layer in places else 0}.")]
        return values * (layer in places or not WRITES_RESIDUAL.search(name))

    return {name: tensor(name) for name in names}


def assert_runs(folder, tiny, layers, backend):
    expected = golden(tiny)
    with npgpt.load(folder, backend=backend) as model:
        assert model.info.layers == layers
        assert_close(model.logits(expected.prompt[:34])[expected.rows[:7]], expected.logits[:7])
        assert model.generate(expected.prompt, max_tokens=3, temperature=0).tokens == expected.greedy[:3]


@pytest.mark.parametrize(
    ("map_name", "tiny", "depth", "places", "shard_count"),
    [
        ("gptj-codegen-16b", "gptj", "n_layer", [9, 33], 4),
        ("neox-80-layers", "gpt_neox", "num_hidden_layers", [5, 42, 79], 14),
        ("falcon-40b", "falcon_40b", "num_hidden_layers", [6, 59], 9),
    ],
)
def test_sharded(tiny_copy, backend, map_name, tiny, depth, places, shard_count):
    index = (MODELS / "weight-maps" / f"{map_name}.index.json").read_text()
    shards = json.loads(index)["weight_map"]
    tensors, folder = deepened(tiny, shards, places), edit_config(tiny_copy(tiny), **{depth: places[-1] + 1})
    (folder / "model.safetensors").unlink()
    for shard in set(shards.values()):
        held = {name: each for name, each in tensors.items() if shards[name] == shard}
        write_torch(folder / shard, held) if shard.endswith(".bin") else save_file(held, folder / shard)
    (folder / (re.sub(r"-\d+-of-\d+", "", shard) + ".index.json")).write_text(index)
    assert len(list(folder.glob("*-of-*"))) == shard_count
    assert_runs(folder, tiny, places[-1] + 1, backend)


def test_mixlab_export(tiny_copy, backend):
    entries = json.loads((MODELS / "weight-maps" / "gpt2-mixlab.weight_map.json").read_text())
    tensors = deepened("gpt2", [entry["hf"] for entry in entries], [0, 7, 11])
    folder = edit_config(tiny_copy("gpt2"), n_layer=12)
    save_file({name: each.astype(np.float32) for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "weight_map.json").write_text(
        json.dumps([each | {"shape": tensors[each["hf"]].shape} for each in entries])
    )
    assert len(tensors) == 149
    assert_runs(folder, "gpt2", 12, backend)
