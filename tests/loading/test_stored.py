"""Our own folder. models/stored/version-1 was written by `npgpt quantize models/tiny/gpt2`, and must always load."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import npgpt
from tests.tiny import MODELS, edit_config, golden

SAMPLE = MODELS / "stored" / "version-1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "copy")


def test_version_1_still_loads_and_stays_near_transformers(backend):
    expected = golden("gpt2")
    with npgpt.load(SAMPLE, backend=backend) as model:
        logits = model.logits(expected.ids)[expected.rows]
    assert np.corrcoef(logits.ravel(), expected.logits.ravel())[0, 1] > 0.96


def test_matrices_are_mapped_on_cache_lines():
    with npgpt.load(SAMPLE) as model:
        parts = [part for projection in model._weights.projections.values() for part in projection.parts]
        assert all(not part.data.flags.writeable and part.data.ctypes.data % 64 == 0 for part in parts)


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 2}, "version 2.*upgrade"), ({"precision": []}, "damaged")]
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
