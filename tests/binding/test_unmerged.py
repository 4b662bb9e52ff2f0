"""Adapters on quantised bases: against PEFT on the dequantised base, or against merging, which is held to PEFT."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import npgpt
from npgpt.backends.numpy import ops
from npgpt.backends.ops import Stage
from npgpt.backends.stages import matrices_used, weights_used
from npgpt.binding import unmerged
from npgpt.binding.names import expected_shapes
from npgpt.binding.published import PublishedWeights
from npgpt.binding.spec import open_spec
from npgpt.inspection.report import inspect_model
from npgpt.loading.load import load_weights, open_text_model
from npgpt.loading.options import LoadOptions
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.recipe import Recipe
from npgpt.weights.matrix import hadamard
from tests.checkpoints.writers import save_gguf
from tests.support.adapters import (
    ADAPTERS,
    NAMES,
    PACKED,
    adapter_tensors,
    base_of,
    copy_adapter,
    divergence,
    logits_and_golden,
)
from tests.support.tiny import MODELS, TINY, assert_close, published_weights

EXPERT = "layers.1.mlp.experts.0.down_proj"
IDS = list(range(5, 290, 13))


def logits(model, **keywords):
    with npgpt.load(model, **{"backend": "numpy", "threads": 1, "kv_cache": "float32"} | keywords) as loaded:
        return loaded.logits(IDS)


def as_floats(tensors, config_folder, folder):
    folder.mkdir()
    shutil.copy(config_folder / "config.json", folder)
    save_file({name: np.ascontiguousarray(each.read()) for name, each in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("base", "name"),
    [
        *(("gptq_desc_act", name) for name in ("lora", "patterns")),
        *(("gptq_conv1d", name) for name in ("lora_conv1d", "dora_conv1d", "biases")),
    ],
)
def test_on_gptq_it_agrees_with_peft_and_the_codes_stay(base, name, backend):
    options = {"adapter": ADAPTERS / name, "backend": backend, "threads": 1}
    with np.load(PACKED / base / "golden.npz") as file:
        ids, rows, expected = file["ids"].tolist(), file["rows"], file[name]
    with npgpt.load(PACKED / base, activations="float32", **options) as model:
        assert_close(model.logits(ids)[rows], expected)
        weights, qkv = (
            model.runtime.engine.backend.weights,
            matrices_used(model.runtime.spec.architecture, Stage(range(1)))[0],
        )
    assert weights.projections[qkv.key].adapters
    assert all(part.format.coded for part in weights.projections[qkv.key].parts)
    with npgpt.load(PACKED / base, **options) as model:
        assert divergence(expected, model.logits(ids)[rows]) < 0.02


@pytest.mark.parametrize("name", ["lora", "resized"])
def test_on_gguf_whose_queries_and_keys_are_permuted(tmp_path, name, backend):
    path = save_gguf(tmp_path, "llama", "Q4_0")
    floats = as_floats(open_spec(path).tensors(), TINY / "llama", tmp_path / "floats")
    expected = logits(floats, adapter=ADAPTERS / name)
    assert_close(logits(path, adapter=ADAPTERS / name, backend=backend, activations="float32"), expected)


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantised")

    def folder_of(base):
        if not (root / base.name).exists():
            quantise_to(open_spec(base), Recipe("int8"), root / base.name, 1)
        return root / base.name

    return folder_of


@pytest.mark.parametrize("name", ["biases", "dora", "dora_interleaved", "head", "lora_fused_mlp", "saved_modules"])
def test_on_a_folder_that_npgpt_quantised(name, quantised):
    """Rounding to int8 moves the logits a little, and the adapter far more."""
    folder = quantised(base_of(name))
    with npgpt.load(folder, adapter=ADAPTERS / name, threads=1) as model:
        ours, theirs = logits_and_golden(model, ADAPTERS / name)
        assert model.info.precision == "int8"
    assert divergence(theirs, ours) < 0.03


@pytest.mark.parametrize("name", NAMES)
def test_unmerged_is_merged_but_for_the_rounding_of_activations(name, quantised, monkeypatch):
    monkeypatch.setattr(ops, "quantise_activations", lambda x, _: hadamard(x))
    monkeypatch.setattr(unmerged, "_SLAB_ROWS", 40)
    options = LoadOptions(quantised(base_of(name)), adapter=ADAPTERS / name)
    spec = open_text_model(options)
    network = spec.architecture
    ours = load_weights(spec, options, Stage.whole(network.dims))
    merged = PublishedWeights(spec, tensors=spec.adapter.merge(unmerged._dequantised(spec.base))).read(
        weights_used(network)
    )
    for linear in matrices_used(network):
        x = np.eye(1 + linear.inputs, linear.inputs, -1, np.float32)  # zeros, and then each input alone
        found, expected = (ops.project(x, each.projections[linear.key]) for each in (ours, merged))
        for adapter in ours.projections[linear.key].adapters.values():
            found = ops.adapt(x, found, adapter)
        assert_close(found - found[0], expected - expected[0])
        if linear.bias:  # without one, the quantiser's correction remains
            assert_close(found, expected)


def test_each_stage_of_a_pipeline_gets_its_half_of_an_untied_pair(quantised):
    options = LoadOptions(quantised(TINY / "qwen2"), adapter=ADAPTERS / "embedding")
    spec = open_text_model(options)
    for stage, keys in ((Stage(embed=True), {"embed_tokens"}), (Stage(head=True), {"lm_head"})):
        assert load_weights(spec, options, stage).projections.keys() == keys
    assert inspect_model(str(options.model), adapter=str(options.adapter)).problems == []


def test_a_classifiers_head(quantised):
    with (
        npgpt.load(quantised(TINY / "llama"), adapter=ADAPTERS / "classifier", threads=1) as model,
        np.load(ADAPTERS / "classifier" / "classes.npz") as file,
    ):
        np.testing.assert_allclose(model.classify([file["ids"].tolist()]), file["logits"], atol=0.1)


@pytest.mark.parametrize("base", ["qwen3_moe", "qwen3_moe_stacked"])
def test_experts_are_merged_into_floats_and_refused_on_codes(base, quantised, tmp_path):
    shape = expected_shapes(open_spec(TINY / base).architecture)[f"{EXPERT}.weight"]
    a, b = np.ones((2, shape[1]), "f"), np.ones((shape[0], 2), "f")
    tensors = {
        f"base_model.model.model.{EXPERT}.lora_{part}.weight": each for part, each in zip("AB", (a, b), strict=True)
    }
    adapter = copy_adapter("lora", tmp_path, dict.fromkeys(adapter_tensors("lora")) | tensors)
    before, after = (
        published_weights(open_spec(TINY / base, adapter=each)).projections[EXPERT].read(0, shape[0])
        for each in (None, adapter)
    )
    assert_close(after, before + 5)
    with pytest.raises(npgpt.BadCheckpoint, match="changes experts"):
        npgpt.load(quantised(TINY / base), adapter=adapter)


def lone_lora(folder, base, module, *, table=False):
    """An adapter of one module, and what it adds to that module's weight. "lora" has a rank of 2 and a scale of 2.5."""
    rows, columns = expected_shapes(open_spec(base).architecture)[f"{module}.weight"]
    left, right = (np.random.default_rng(0).normal(0, 0.2, shape).astype("f") for shape in ((rows, 2), (2, columns)))
    factors = {"lora_A.weight": right, "lora_B.weight": left}
    if table:
        factors = {"lora_embedding_A": left.T.copy(), "lora_embedding_B": right.T.copy()}
    tensors = {f"base_model.model.{module}.{part}": each for part, each in factors.items()}
    return copy_adapter("lora", folder, dict.fromkeys(adapter_tensors("lora")) | tensors), 2.5 * left @ right


@pytest.mark.parametrize(
    ("base", "module"), [("lfm2", "layers.0.conv.in_proj"), ("qwen3_5", "layers.0.linear_attn.in_proj_qkv")]
)
def test_on_a_quantised_folder_with_convolutions(base, module, quantised, tmp_path):
    adapter, _ = lone_lora(tmp_path, TINY / base, module)
    expected = logits(TINY / base, adapter=adapter)
    error = divergence(expected, logits(quantised(TINY / base), adapter=adapter))
    assert error < divergence(expected, logits(TINY / base)) / 5


def test_a_quantised_folder_keeps_its_multi_token_head(quantised, tmp_path):
    adapter, _ = lone_lora(tmp_path, TINY / "qwen3_5", "layers.0.mlp.up_proj")
    options = LoadOptions(quantised(TINY / "qwen3_5"), adapter=adapter)
    spec = open_text_model(options)
    weights = load_weights(spec, options, Stage.whole(spec.architecture.dims))
    needed = {each.key for each in weights_used(spec.architecture.multi_token_head())}
    assert needed <= weights.projections.keys() | weights.norms.keys()


@pytest.mark.parametrize(
    ("base", "table"),
    [(MODELS / "encoders/bert", "embeddings.token_type_embeddings"), (TINY / "gemma4", "embed_tokens_per_layer")],
)
@pytest.mark.parametrize("on_codes", [False, True])
def test_a_lora_on_any_table(base, table, on_codes, quantised, tmp_path):
    adapter, added = lone_lora(tmp_path, base, table, table=True)

    def rows(adapter):
        options = LoadOptions(quantised(base) if on_codes else base, adapter=adapter)
        return load_weights(open_text_model(options), options, Stage(embed=True)).projections[table].read(0, len(added))

    assert_close(rows(adapter), rows(None) + added)


def test_the_same_bits_alone_and_in_a_batch():
    prompts, options = [IDS[:count] for count in (1, 7, 20)], {"max_tokens": 4, "seed": 1, "logprobs": 0}
    results = []
    for threads in (1, 2):
        with npgpt.load(PACKED / "gptq_conv1d", adapter=ADAPTERS / "dora_conv1d", threads=threads) as model:
            alone = threads == 1
            results.append(
                [model.generate(each, **options) for each in prompts]
                if alone
                else model.generate_batch(prompts, **options)
            )
    assert results[0] == results[1]
