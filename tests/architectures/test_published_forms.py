"""Configs and tensor names as publishers and trainers leave them, and as transformers no longer writes them."""

import json
import shutil
from itertools import product

import numpy as np
import pytest

from npgpt.architectures import build_architecture
from npgpt.binding.names import count_parameters
from npgpt.binding.spec import open_spec
from npgpt.checkpoints.maps import parse_index
from npgpt.errors import BadCheckpoint
from tests.support.tiny import TINY, assert_golden, edit_config, edit_tensors, read_tensors


def copied(name, tmp_path):
    return shutil.copytree(TINY / name, tmp_path / name)


def config_of(name):
    return json.loads((TINY / name / "config.json").read_text())


def rename_tensors(folder, old, new):
    moved = {name: each for name, each in read_tensors(folder).items() if name.startswith(old)}
    assert moved
    edit_tensors(folder, dict.fromkeys(moved) | {new + name.removeprefix(old): each for name, each in moved.items()})


def test_olmo3_with_one_flat_rope_parameters_scales_only_its_global_layers(tmp_path):
    flat = config_of("olmo3")["rope_parameters"]["full_attention"]
    assert_golden(edit_config(copied("olmo3", tmp_path), rope_parameters=flat), "olmo3")


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "gemma4_text", "olmo2"])
def test_rope_parameters_under_their_older_name(name, tmp_path):
    rope = config_of(name)["rope_parameters"]
    folder = edit_config(copied(name, tmp_path), rope_parameters=None, partial_rotary_factor=None, rope_scaling=rope)
    assert_golden(folder, name)


def test_a_fine_tune_of_qwen35_whose_prefix_was_saved_three_times(tmp_path):
    folder = copied("qwen3_5", tmp_path)
    rename_tensors(folder, "model.language_model.", "model." + "language_model." * 3)
    edit_tensors(folder, {"model.language_model.visual.pos_embed.weight": np.ones((2, 2), np.float32)})
    assert_golden(folder, "qwen3_5")
    assert open_spec(folder).multi_token_head


@pytest.mark.parametrize(
    ("wrapper", "name", "others"),
    [
        ("lfm3_vl", "lfm3", ["vision_tower.layers.0.self_attn.q_layernorm", "multi_modal_projector.linear_1"]),
        ("gemma4_unified", "gemma4_unified_text", ["vision_embedder.patch_ln1", "embed_audio.embedding_projection"]),
    ],
)
def test_the_text_model_inside_a_wrapper(wrapper, name, others, tmp_path):
    folder, text = copied(name, tmp_path), config_of(name)
    outer = {"model_type": wrapper, "text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
    (folder / "config.json").write_text(json.dumps(outer))
    rename_tensors(folder, "model.", "model.language_model.")
    edit_tensors(folder, {f"model.{other}.weight": np.ones(4, np.float32) for other in others})
    assert_golden(folder, name)


@pytest.mark.parametrize("setting", ["block_use_swiglu", "use_pos_enc"])
def test_lfm2_refuses_what_only_its_authors_code_would_obey(setting):
    with pytest.raises(BadCheckpoint, match=setting):
        build_architecture(config_of("lfm2") | {setting: False})


def test_lfm2_350m_in_its_first_spelling_has_its_published_size():
    config = {
        "model_type": "lfm2",
        "hidden_size": 1024,
        "block_ff_dim": 6656,
        "block_use_swiglu": True,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "num_heads": 16,
        "num_hidden_layers": 16,
        "vocab_size": 65536,
    }
    assert count_parameters(build_architecture(config)) == 354_483_968


def test_an_index_may_list_the_gptq_experts_of_qwen35_35b(tmp_path):
    names = product(range(40), range(256), ("gate", "up", "down"), ("qweight", "qzeros", "scales", "g_idx"))
    shards = {"layers.{}.mlp.experts.{}.{}_proj.{}".format(*name): "model-1.safetensors" for name in names}
    assert len(parse_index({"weight_map": shards}, tmp_path / "index.json")) == 122_880
