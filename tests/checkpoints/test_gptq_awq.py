"""GPTQ, AWQ and compressed-tensors files, which other programs wrote (scripts/goldens/make_packed_golden.py)."""

import hashlib
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import npgpt
from npgpt.backends.stages import last_matrix
from npgpt.binding.spec import open_spec
from npgpt.checkpoints.folder import read_container
from npgpt.checkpoints.locating import locate
from npgpt.inspection.report import inspect_model
from npgpt.weights.format import to_float32
from tests.support.adapters import PACKED, divergence, logits_and_golden
from tests.support.tiny import assert_close, edit_config, published_weights
from tests.support.torch_writer import write_torch

NAMES = sorted(path.parent.name for path in PACKED.glob("*/digests.json"))
UP = "model.layers.0.mlp.up_proj"


def stored(name):
    tensors = read_container(PACKED / name / "model.safetensors")
    return {key: to_float32(each.read()) if each.dtype == "bfloat16" else each.read() for key, each in tensors.items()}


def settings_of(name):
    return json.loads((PACKED / name / "config.json").read_text())["quantization_config"]


def changed(name, folder, tensors=None, **settings):
    """A copy with other tensors or settings. None removes a tensor."""
    shutil.copytree(PACKED / name, folder, dirs_exist_ok=True)
    if tensors:
        kept = {key: each for key, each in (stored(name) | tensors).items() if each is not None}
        save_file(kept, folder / "model.safetensors")
    return edit_config(folder, quantization_config=settings_of(name) | settings)


def assert_runs_exactly(folder, backend="numpy"):
    with npgpt.load(folder, backend=backend, activations="float32", threads=1) as model:
        assert_close(*logits_and_golden(model, folder))


@pytest.mark.parametrize("name", NAMES)
def test_weights_are_exactly_those_that_their_writer_unpacks(name):
    tensors = locate(PACKED / name).tensors()
    for key, expected in json.loads((PACKED / name / "digests.json").read_text()).items():
        tensor = tensors[key]
        values = np.concatenate([tensor.rows(start, start + 13) for start in range(0, tensor.shape[0], 13)])
        if name == "awq_scaled" and "4h_to_h" in key:
            continue  # it also holds the activation's scales, which the logits check
        assert hashlib.sha256((values + 0).tobytes()).hexdigest()[:16] == expected, key


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_those_of_the_unpacked_weights(name, backend):
    assert_runs_exactly(PACKED / name, backend)


@pytest.mark.parametrize("name", NAMES)
def test_codes_run_on_the_integer_kernels_with_their_values(name, caplog):
    spec = open_spec(PACKED / name)
    tensors, weights = spec.tensors(), published_weights(spec)
    linear = last_matrix(spec.architecture, 0)
    (matrix,) = weights.projections[linear.key].parts
    tensor = tensors[f"{spec.architecture.prefix}{linear.key}.weight"]
    expected = tensor.read().T if linear.transposed else tensor.read()
    np.testing.assert_allclose(matrix.read(0, matrix.rows), expected, rtol=2e-7 * (name == "awq_scaled"))
    assert matrix.format.coded == (name != "awq_groups_of_16") == ("held in float32" not in caplog.text)
    assert (matrix.format.offsets is None) == (name in ("gptq", "compressed", "awq_groups_of_16"))
    with npgpt.load(PACKED / name, threads=1) as model:
        assert divergence(*logits_and_golden(model, PACKED / name)) < 0.01


def test_an_activation_scale_of_zero_is_refused(tmp_path):
    zeros = {"gpt_neox.layers.0.mlp.act.scales": np.zeros(96, np.float16)}
    with pytest.raises(npgpt.BadCheckpoint, match="activation's scales hold a zero"):
        npgpt.load(changed("awq_scaled", tmp_path, zeros), backend="numpy")


def test_a_zero_of_0_borrows_from_its_neighbour_in_the_first_format(tmp_path):
    """GPTQModel takes 0x11111111 from each word: zeros of 0, 5, 1, 1, ... are stored as 0x3F."""
    zeros, codes = np.full((1, 12), 0x3F, np.int32), np.zeros((8, 96), np.int32)
    tensors = {f"{UP}.qzeros": zeros, f"{UP}.qweight": codes, f"{UP}.scales": np.ones((1, 96), np.float16)}
    matrix = locate(changed("gptq", tmp_path, tensors)).tensors()[f"{UP}.weight"]
    assert matrix.rows(0, 3)[:, 0].tolist() == [0, -5, -1]


def test_gptq_as_older_programs_saved_it(tmp_path):
    """The settings are in a file of their own, there is no g_idx, and every matrix has a bias."""
    tensors = {key: each for key, each in stored("gptq").items() if "g_idx" not in key}
    tensors[f"{UP}.bias"] = np.zeros(96, np.float16)
    folder = edit_config(changed("gptq", tmp_path), quantization_config=None)
    (folder / "model.safetensors").unlink()
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 64, "damp_percent": 0.01}')
    with (folder / "gptq_model-4bit-64g.bin").open("wb") as file:
        write_torch(file, tensors)
    assert_runs_exactly(folder)
    assert inspect_model(str(folder)).problems == []


def test_awq_with_its_settings_in_a_file_of_their_own(tmp_path):
    folder = edit_config(changed("awq", tmp_path), quantization_config=None)
    (folder / "quant_config.json").write_text('{"zero_point": true, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}')
    assert_runs_exactly(folder)


def test_it_can_be_quantised_anew():
    with npgpt.load(PACKED / "gptq_desc_act", quant="int8", threads=1) as model:
        assert divergence(*logits_and_golden(model, PACKED / "gptq_desc_act")) < 0.05


def one_group(**changes):
    group = settings_of("compressed")["config_groups"]["group_0"]
    return {"config_groups": {"only": group | changes | {"weights": group["weights"] | changes.get("weights", {})}}}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "the method 'bitsandbytes'"),
        ("gptq", {"quant_method": ["gptq"]}, "the method"),
        ("gptq", {"bits": 5}, "bits to 5"),
        ("gptq", {"group_size": "128"}, "groups of '128'"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format to 'marlin'"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("awq", {"version": "gemv"}, "version to 'gemv'"),
        ("awq", {"zero_point": False}, "zero_point"),
        ("awq", {"quant_method": "gptq", "format": None, "checkpoint_format": None}, "is no matrix of gptq"),
        ("compressed", {"format": "float-quantized"}, "format to 'float-quantized'"),
        ("compressed", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("compressed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("compressed", {"config_groups": {}}, "no config_groups"),
        ("compressed", {"config_groups": [1]}, "where an object must be"),
        ("compressed", one_group(input_activations={"num_bits": 8}), "input_activations"),
        ("compressed", one_group(weights={"type": "float"}), "type to 'float'"),
        ("compressed", one_group(), "down_proj .* 96 inputs, which don't fill 24 words"),
    ],
)
def test_settings_that_are_refused(tmp_path, name, settings, message):
    with pytest.raises(npgpt.BadCheckpoint, match=message):
        npgpt.load(changed(name, tmp_path, **settings), backend="numpy")


@pytest.mark.parametrize(
    ("name", "part", "values", "message"),
    [
        ("gptq", "qzeros", None, "up_proj is no matrix of gptq.*it has no qzeros"),
        ("gptq", "qweight", np.zeros((8, 96), "f"), "qweight is float32"),
        ("gptq", "qweight", np.zeros((10, 96), "i4"), "give 5 bits"),
        ("gptq", "qzeros", np.zeros((1, 12), "i4"), "says that it is symmetric"),
        ("gptq", "scales", np.ones((1, 95), "f2"), r"scales is float16 \[1, 95\], and should be .*\[any, 96\]"),
        ("gptq", "scales", np.full((1, 96), np.nan, "f2"), "up_proj.* holds NaN"),
        ("gptq", "g_idx", np.arange(64, dtype="i4"), "g_idx does not put its inputs in groups of 64"),
        ("gptq", "weight", np.ones((96, 64), "f2"), "both packed and unpacked"),
        ("gptq", "bias", np.ones(96, "f2"), "unexpected tensor: .*up_proj.bias"),
        ("awq", "qzeros", np.zeros((2, 11), "i4"), r"qzeros is int32 \[2, 11\]"),
        ("awq", "qweight", np.zeros((0, 12), "i4"), r"qweight is int32 \[0, 12\]"),
        ("compressed", "weight_scale", np.ones((96, 60), "f2"), "64 inputs don't make 60 groups"),
        ("compressed", "weight_shape", np.array([96, -64]), "gives -64 inputs"),
        ("compressed_actorder", "weight_zero_point", None, "it has no weight_zero_point"),
        ("compressed_actorder", "weight_g_idx", np.full(64, -1, "i4"), "g_idx does not put"),
    ],
)
def test_tensors_that_are_refused(tmp_path, name, part, values, message):
    with pytest.raises(npgpt.BadCheckpoint, match=message):
        npgpt.load(changed(name, tmp_path, {f"{UP}.{part}": values}), backend="numpy")


def test_inspect_describes_it_and_reports_a_damaged_module_once(tmp_path):
    report = inspect_model(str(PACKED / "compressed"))
    assert report.quantised_with == "compressed-tensors, 4 bits in groups of 32 and 8 bits in groups of 32"
    assert report.problems == []
    (problem,) = inspect_model(str(changed("awq", tmp_path, {f"{UP}.scales": None}))).problems
    assert problem.endswith("up_proj is no matrix of awq, 4 bits in groups of 32: it has no scales")
