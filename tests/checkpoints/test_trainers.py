"""Checkpoints as training programs leave them."""

import json

import numpy as np
import pytest

import npgpt
from npgpt.checkpoints.locating import locate
from tests.checkpoints.writers import mixlab_config, save, save_mixlab, tiny
from tests.support.tiny import assert_golden
from tests.support.torch_writer import write_torch

MATRICES = ("c_attn.weight", "c_proj.weight", "c_fc.weight")


def turned(tensors):
    return {name: np.ascontiguousarray(each.T) if name.endswith(MATRICES) else each for name, each in tensors.items()}


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module.", "pretrained_model.", "model."])
def test_a_wrappers_prefix(tmp_path, family, prefix):
    config, tensors = tiny(family)
    wrapped = {prefix + name.replace(".0.", ".0._checkpoint_wrapped_module."): each for name, each in tensors.items()}
    assert_golden(save(tmp_path, config, wrapped), family)


def test_two_models_in_one_file_are_not_mixed(tmp_path):
    config, tensors = tiny("gpt2")
    both = tensors | {f"module.{name}": each for name, each in tensors.items()}
    with pytest.raises(npgpt.BadCheckpoint, match=r"unexpected tensors: module\."):
        npgpt.load(save(tmp_path, config, both), backend="numpy")


def test_a_spare_head_is_named(tmp_path, caplog):
    config, tensors = tiny("llama")
    head = {"v_head.summary.weight": np.ones((1, 64), np.float32), "v_head.summary.bias": np.ones(1, np.float32)}
    assert_golden(save(tmp_path, config, tensors | head), "llama")
    assert "v_head.summary.weight" in caplog.text


def test_nanogpt_beside_a_config(tmp_path, backend):
    config, tensors = tiny("gpt2")
    (tmp_path / "config.json").write_text(json.dumps(config))
    write_torch(tmp_path / "ckpt.pt", {"model": turned(tensors)})
    assert_golden(tmp_path, "gpt2", backend)


def test_nanogpt_alone_compiled_and_without_biases(tmp_path):
    config, tensors = tiny("gpt2")
    inner = config["n_embd"] * 4  # nanoGPT has no other

    def widened(name, values):
        padding = [(0, inner - size if size == config["n_inner"] and "mlp" in name else 0) for size in values.shape]
        return np.pad(values, padding) * (not name.endswith(".bias"))

    tensors = {name: widened(name, each) for name, each in tensors.items()}
    twin = save(tmp_path / "twin", config | {"n_inner": inner, "activation_function": "gelu"}, tensors)
    state = {f"_orig_mod.{name}": each for name, each in turned(tensors).items() if not name.endswith(".bias")}
    sizes = {name: config[name] for name in ("n_layer", "n_head", "n_embd", "vocab_size")}
    write_torch(tmp_path / "ckpt.pt", {"model": state, "model_args": sizes | {"block_size": config["n_positions"]}})
    with npgpt.load(tmp_path, backend="numpy") as model, npgpt.load(twin, backend="numpy") as expected:
        np.testing.assert_array_equal(model.logits([5, 17, 42]), expected.logits([5, 17, 42]))


def test_santacoders_first_layout(tmp_path, backend):
    config, tensors = tiny("gpt_bigcode")
    del config["multi_query"]
    tensors = turned(tensors)
    for name in [name for name in tensors if "c_attn" in name]:
        parts = np.split(tensors.pop(name), [config["n_embd"]], axis=-1)
        tensors |= {name.replace("c_attn", part): each for part, each in zip(("q_attn", "kv_attn"), parts, strict=True)}
    config |= {"model_type": "gpt2", "attention_head_type": "multiquery"}
    assert_golden(save(tmp_path, config, tensors), "gpt_bigcode", backend)


def test_mixlabs_default_length(tmp_path):
    save_mixlab(tmp_path, *tiny("gpt2"))
    config = mixlab_config(tiny("gpt2")[0])
    del config["seq_len"]
    (tmp_path / "small.json").write_text(json.dumps(config))
    assert locate(tmp_path).config["n_positions"] == 128
