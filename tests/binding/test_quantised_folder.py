"""Our own folder. Each in models/stored was written by `npgpt quantize models/tiny/gpt2`, and must always load."""

import json
import shutil
from functools import reduce

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import npgpt
from tests.support.tiny import MODELS, edit_config, edit_tensors, golden

SAMPLES = {version: MODELS / "stored" / f"version-{version}" for version in (1, 2)}
SAMPLE = SAMPLES[1]  # which has no digests, so that an edit meets the checks behind them
LEVELS = {1: np.arange(-8, 8), 2: np.array([-20, -16, -13, -10, -8, -6, -4, -2, 0, 2, 4, 6, 8, 10, 13, 17])}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "copy")


@pytest.mark.parametrize("version", SAMPLES)
def test_each_version_loads_and_stays_near_transformers(version, backend):
    expected = golden("gpt2")
    with npgpt.load(SAMPLES[version], backend=backend) as model:
        logits = model.logits(expected.ids)[expected.rows]
    assert np.corrcoef(logits.ravel(), expected.logits.ravel())[0, 1] > 0.96


def by_the_manual(tensors, key, levels):
    """An int4 matrix as plain weights [outputs, inputs] and a bias, decoded as docs/quantisation.md says."""
    groups = tensors[f"{key}.part0.int4"]
    words = groups[..., :512].reshape(*groups.shape[:2], 8, 16, 4)
    codes = levels[np.concatenate([words & 15, words >> 4], axis=-1)]
    values = (codes * groups[..., 512:].view(np.float16)[:, :, None, :, None]).transpose(0, 3, 1, 2, 4)
    hadamard = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6) / 8
    bias, shift, scale = (tensors[f"{key}.{name}"] for name in ("bias", "shift", "scale"))
    weights = (values.reshape(-1, 64) @ hadamard).reshape(-1, len(scale))[: len(bias)] * scale
    return weights + tensors.get(f"{key}.common", 0), bias - weights @ shift


@pytest.mark.parametrize("version", SAMPLES)
def test_each_version_means_what_the_manual_says(version, tiny_copy, backend):
    sample, levels = SAMPLES[version], LEVELS[version]
    tensors = {name: values for file in sample.glob("*.safetensors") for name, values in load_file(file).items()}
    plain = {name: values for name, values in tensors.items() if "ln_" in name}
    plain["wpe.weight"] = tensors["wpe.part0.float16"].view(np.float16).transpose(0, 2, 1).reshape(-1, 64)
    plain["wte.weight"], head_bias = by_the_manual(tensors, "wte", levels)
    for key in (name.removesuffix(".shift") for name in tensors if name.startswith("h.") and name.endswith(".shift")):
        weights, plain[f"{key}.bias"] = by_the_manual(tensors, key, levels)
        plain[f"{key}.weight"] = weights.T
    floats = {f"transformer.{name}": np.ascontiguousarray(values, np.float32) for name, values in plain.items()}
    ids = golden("gpt2").ids
    with npgpt.load(edit_tensors(tiny_copy("gpt2"), floats)) as exact, npgpt.load(sample, backend=backend) as stored:
        expected = exact.logits(ids) + head_bias
        error = stored.logits(ids) - expected
    assert error.std() < 0.03 * expected.std()  # the activations' rounding to int8


def test_matrices_are_mapped_on_cache_lines():
    with npgpt.load(SAMPLE) as model:
        parts = [
            part
            for projection in model.runtime.engine.backend.weights.projections.values()
            for part in projection.parts
        ]
        assert all(not part.data.flags.writeable and part.data.ctypes.data % 64 == 0 for part in parts)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 4}, "version 4.*upgrade"), ({"digests": []}, "damaged"), ({"precision": []}, "damaged")],
)
def test_a_newer_or_damaged_manifest_is_refused(folder, change, message):
    manifest = folder / "npgpt.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(npgpt.NpgptError, match=message):
        npgpt.load(folder)


@pytest.mark.parametrize("change", [{"vocab_size": 4000}, {"n_positions": 4000}, {"n_inner": 4000}, {"n_layer": 1}])
def test_a_config_that_the_tensors_dont_fit_is_refused(folder, change):
    with pytest.raises(npgpt.NpgptError, match=r"rows of|tensor"):
        npgpt.load(edit_config(folder, **change))


@pytest.mark.parametrize(
    "name", ["h.0.attn.c_attn.scale", "h.0.attn.c_attn.shift", "h.0.attn.c_attn.bias", "h.0.ln_1.bias"]
)
def test_a_missing_vector_is_named(folder, name):
    file = folder / "npgpt-00001.safetensors"
    save_file({key: np.array(values) for key, values in load_file(file).items() if key != name}, file)
    with pytest.raises(npgpt.NpgptError, match=name):
        npgpt.load(folder)


def test_another_precision_is_refused():
    with pytest.raises(npgpt.NpgptError, match="already int4"):
        npgpt.load(SAMPLE, quant="int8")
