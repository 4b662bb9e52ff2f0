import json

import numpy as np
import pytest

from npgpt import NpgptError
from npgpt.checkpoints.locating import locate
from tests.checkpoints.writers import mixlab_config, save, save_mixlab, tiny
from tests.support.tiny import assert_golden, read_tensors

CONFIG, TENSORS = tiny("gpt2")


@pytest.mark.parametrize("given", ["", "weights.safetensors", "small.json"])
def test_a_native_checkpoint_gives_transformers_logits(tmp_path, given):
    save_mixlab(tmp_path, CONFIG, TENSORS)
    assert_golden(tmp_path / given, "gpt2")


@pytest.mark.parametrize("step", [1, 4], ids=["int8", "int6"])
def test_quantised_checkpoints_read_exactly(tmp_path, step):
    expected = save_mixlab(tmp_path, CONFIG, TENSORS, step)
    ours = read_tensors(tmp_path)
    assert len(ours) == len(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(ours[f"transformer.{name}"], values, strict=True)


def test_the_config_is_needed(tmp_path):
    save_mixlab(tmp_path, CONFIG, TENSORS)
    (tmp_path / "small.json").unlink()
    with pytest.raises(NpgptError, match=r"mixlab.*weights\.json"):
        locate(tmp_path)


@pytest.mark.parametrize(
    ("model", "block", "message"),
    [
        ({"norm_type": "rmsnorm"}, {}, "norm_type"),
        ({"logit_softcap": 30}, {}, "logit_softcap"),
        ({"training": {"objective": "mlm"}}, {}, "training.objective"),
        ({}, {"window_size": 64}, r"blocks\[2\].window_size"),
        ({}, {"heads": 2}, r"blocks\[2\].heads"),
        ({}, {"ffn_activation": "silu"}, "ffn_activation"),
        ({"blocks": mixlab_config(CONFIG)["blocks"][:2]}, {}, "w36_norm_scale"),
        ({"blocks": mixlab_config(CONFIG)["blocks"] * 2}, {}, "lacks the tensor w52_norm_scale"),
    ],
)
def test_other_architectures_are_refused_by_name(tmp_path, model, block, message):
    save_mixlab(tmp_path, CONFIG, TENSORS)
    config = mixlab_config(CONFIG) | model
    config["blocks"][-1] = config["blocks"][-1] | block
    (tmp_path / "small.json").write_text(json.dumps(config))
    with pytest.raises(NpgptError, match=message):
        locate(tmp_path).tensors()


def test_an_export_is_held_to_its_weight_map(tmp_path):
    entries = [{"mixlab": "", "hf": name, "shape": each.shape} for name, each in TENSORS.items()]
    path = save(tmp_path, CONFIG, TENSORS) / "weight_map.json"
    path.write_text(json.dumps(entries))
    assert_golden(path, "gpt2")
    path.write_text(json.dumps([*entries, {"hf": "transformer.h.3.ln_1.bias", "shape": [64]}]))
    with pytest.raises(NpgptError, match=r"h\.3\.ln_1\.bias.*missing"):
        locate(tmp_path).tensors()
