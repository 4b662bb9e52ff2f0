"""Adapters that requests choose by name, over one base."""

import json
import shutil

import numpy as np
import pytest

import npgpt
from npgpt.backends.ops import Stage
from npgpt.backends.step import Span
from npgpt.binding.spec import open_spec
from npgpt.loading.load import build_backend, open_text_model
from npgpt.loading.options import LoadOptions
from scripts.benchmarks.adapters import write_adapter
from tests.checkpoints.writers import save_int4, tiny
from tests.support.adapters import ADAPTERS, PACKED, adapter_tensors, base_of, copy_adapter, divergence
from tests.support.tiny import MODELS, TINY, assert_close, edit_tensors, read_tensors, weights_of

LLAMA = TINY / "llama"
TWO = {name: ADAPTERS / name for name in ("lora", "patterns")}
IDS = list(range(5, 290, 4))
APPLIED = [
    *("lora", "lora_conv1d", "lora_codegen", "lora_fused_mlp", "lora_bias", "rslora", "patterns"),
    *("dora", "wide", "dora_biases"),
]


def load(model=LLAMA, **keywords):
    return npgpt.load(model, **{"backend": "numpy", "threads": 1, "adapters": TWO} | keywords)


def finish(stream):
    list(stream)
    return stream.result()


def golden(name):
    with np.load(ADAPTERS / name / "golden.npz") as file:
        return file["ids"].tolist(), file["rows"], file["logits"]


@pytest.mark.parametrize("name", APPLIED)
def test_each_kind_agrees_with_peft_and_leaves_the_base_alone(name, backend):
    ids, rows, expected = golden(name)
    with load(base_of(name), adapters={"it": ADAPTERS / name}, backend=backend) as model:
        ours, plain = model.logits(ids, adapter="it")[rows], model.logits(ids)
    assert divergence(expected, ours) < 1e-7
    assert_close(ours, expected)
    with load(base_of(name), adapters=None, backend=backend) as model:
        np.testing.assert_array_equal(plain, model.logits(ids))


@pytest.mark.parametrize(("name", "table"), [("head", "wte.weight"), ("lora_interleaved", "embed_out.weight")])
def test_a_lora_on_the_head_may_come_with_a_copy_of_it(name, table, backend, tiny_copy):
    """These were saved in bfloat16, so they differ from their bases' heads until those are rounded too."""
    base, (ids, rows, expected) = tiny_copy(base_of(name).name), golden(name)
    with pytest.raises(npgpt.BadCheckpoint, match=r"changes .*lm_head\.weight"):
        load(base, adapters={"it": ADAPTERS / name})
    (key,) = [key for key in read_tensors(base) if key.endswith((table, "lm_head.weight"))]
    edit_tensors(base, {key: adapter_tensors(name)["base_model.model.lm_head.base_layer.weight"]})
    with load(base, adapters={"it": ADAPTERS / name}, backend=backend) as model:
        assert_close(model.logits(ids, adapter="it")[rows], expected)


def test_on_codes_a_named_adapter_has_the_bits_of_the_one_adapter():
    base = PACKED / "gptq_desc_act"
    with load(base, backend="native") as model:
        found = {name: model.logits(IDS, adapter=name) for name in TWO}
    for name, path in TWO.items():
        with load(base, adapter=path, adapters=None, backend="native") as model:
            np.testing.assert_array_equal(found[name], model.logits(IDS))


@pytest.mark.parametrize("quant", [None, "int4"])
def test_the_same_bits_in_any_batch_and_beside_any_other_adapters(quant):
    """The prompts share prefixes, repeat themselves so that guesses are made, and fill more than a chunk of rows."""
    names = [None, "lora", "wide", "patterns", "wide", "lora", None, "wide", "wide", "wide", "lora"]
    prompts = [(IDS[:9] * 9)[: 70 - 6 * index] for index in range(len(names))]
    options = {"max_tokens": 6, "temperature": 0, "logprobs": 2}
    keywords = {"backend": "native", "quant": quant, "kv_cache": "float16"}
    with load(adapters=TWO | {"wide": ADAPTERS / "wide"}, threads=2, **keywords) as model:
        streams = [model.stream(each, adapter=name, **options) for each, name in zip(prompts, names, strict=True)]
        together = list(map(finish, streams))
    for name in set(names):
        with load(adapters=name and {name: ADAPTERS / name}, speculate=False, prefix_memory=0, **keywords) as model:
            for prompt, own, found in zip(prompts, names, together, strict=True):
                if own == name:
                    alone = model.generate(prompt, adapter=name, **options)
                    assert (found.tokens, found.logprobs) == (alone.tokens, alone.logprobs)


def test_a_mixed_batch_on_numpy():
    with load() as model:
        options = [{"adapter": name, "max_tokens": 3, "temperature": 0} for name in ("patterns", None, "lora")]
        streams = [model.stream(IDS[:9], **each) for each in options]
        together = [tuple(finish(stream).tokens) for stream in streams]
        assert together == [tuple(model.generate(IDS[:9], **each).tokens) for each in options]
        assert len(set(together)) == 3


def test_the_stages_of_a_pipeline_each_apply_their_share():
    ids, rows, expected = golden("patterns")
    options = LoadOptions(LLAMA, adapters=TWO, threads=1)
    options = options.pinned(open_text_model(options))
    spec, x = open_text_model(options), ids
    dims = spec.architecture.dims
    for blocks in (range(1), range(1, dims.layers)):
        backend = build_backend(spec, options, stage=Stage.of_blocks(blocks, dims))
        output = backend.step([Span(x, 0, 0, [[0, 1]], len(ids), adapter=2)])
        x = output.hidden.copy()
        backend.close()
    assert_close(output.logits[rows], expected)


def test_adapters_cost_the_base_no_fusion_and_keep_their_size():
    labels = []
    for adapters in (None, {"wide": ADAPTERS / "wide"}):
        with load(adapters=adapters, backend="native", quant="int4", kv_cache="float16") as model:
            labels.append([call.label for call in model.runtime.engine.backend.plan.calls if call.label != "adapter"])
            held = [each.adapters[1] for each in weights_of(model).projections.values() if each.adapters]
    assert labels[0] == labels[1]
    factors = [matrix for each in held for matrix in (each.a, *(block.matrix for block in each.b))]
    assert {matrix.format.name for matrix in factors} == {"bfloat16"}
    published = sum(each.size for each in adapter_tensors("wide").values())
    assert published <= sum(matrix.rows * matrix.columns for matrix in factors) < 1.05 * published


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_factors_of_other_types(dtype, tmp_path):
    tensors = {key: (each * np.float32(1.001)).astype(dtype) for key, each in adapter_tensors("wide").items()}
    folder = copy_adapter("wide", tmp_path, tensors)
    with load(adapters={"it": folder}, backend="native") as model, load(folder, adapters=None) as merged:
        assert_close(model.logits(IDS, adapter="it"), merged.logits(IDS))
        held = [each.adapters[1] for each in weights_of(model).projections.values() if each.adapters]
    assert {each.a.format.name for each in held} == {dtype.__name__}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("embedding", "changes embed_tokens"),
        ("dora_conv1d", "changes wpe"),
        ("saved_modules", "changes .*k_norm.weight.*lm_head.weight|changes .*lm_head.weight.*k_norm.weight"),
        ("biases", r"changes .*ln_1\.bias"),
        ("classifier", "changes score.weight"),
        ("resized", "has its own tokenizer"),
    ],
)
def test_what_the_base_must_share_is_refused_by_name(name, message):
    with pytest.raises(npgpt.NpgptError, match=f"the adapter mine ({message}).*load it alone"):
        load(base_of(name), adapters={"mine": ADAPTERS / name})


def test_text_files_may_be_saved_again_but_not_changed(tmp_path):
    folder, template = copy_adapter("lora", tmp_path / "adapter"), tmp_path / "chat_template.jinja"
    (folder / "tokenizer.json").write_text(json.dumps(json.loads((LLAMA / "tokenizer.json").read_text()), indent=3))
    shutil.copy(LLAMA / "tokenizer_config.json", folder)
    load(adapters={"it": folder}).close()
    template.write_text("{{ messages[0].content }}!")
    shutil.copy(template, folder)
    with pytest.raises(npgpt.InvalidRequest, match="its own chat template"):
        load(adapters={"it": folder})
    load(adapters={"it": folder}, chat_template=template).close()
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2, 0, 77], "top_k": 3}))
    with pytest.raises(npgpt.InvalidRequest, match="its own end tokens, sampling defaults"):
        load(adapters={"it": folder}, chat_template=template, model_defaults=True)


@pytest.mark.parametrize("adapters", ["lora", ["lora"], {"": "lora"}, {1: "lora"}, {"it": None}])
def test_adapters_must_map_names_to_paths(adapters):
    with pytest.raises(npgpt.InvalidRequest, match=r"must map names|must be a Hub id or a path"):
        load(adapters=adapters)


def test_the_one_adapter_rules_out_named_ones():
    with pytest.raises(npgpt.InvalidRequest, match="rules out `adapters`"):
        load(adapter=ADAPTERS / "lora")


def test_prefixes_on_disk_follow_an_adapters_contents(tmp_path):
    def cached():
        with load(adapters={"it": tmp_path / "it"}, backend="native", prefix_dir=tmp_path / "prefixes") as model:
            return model.generate(IDS, adapter="it", max_tokens=1).cached_tokens

    copy_adapter("lora", tmp_path / "it")
    assert [cached(), cached()] == [0, 64]
    copy_adapter("patterns", tmp_path / "it")
    assert cached() == 0


def test_the_int8_cache_is_not_the_default_with_adapters_that_its_check_did_not_see(tmp_path):
    folder = shutil.copytree(MODELS / "stored" / "version-2", tmp_path / "base")
    manifest = json.loads((folder / "npgpt.json").read_text()) | {
        "int8_cache": {"tokens": 9, "kl": 0.0, "harmless": True}
    }
    (folder / "npgpt.json").write_text(json.dumps(manifest))
    adapter = write_adapter(open_spec(folder).architecture, tmp_path / "adapter", 2, "float32")
    for adapters, expected in ((None, "int8"), ({"it": adapter}, "float16")):
        with load(folder, adapters=adapters) as model:
            assert model.runtime.engine.backend.arithmetic.split()[1] == expected


def test_a_matrix_whose_one_scale_is_zero(tmp_path):
    save_int4(tmp_path, *tiny("gpt2"))
    scales = json.loads((tmp_path / "int4_metadata.json").read_text())
    next(entry for name, entry in scales.items() if name.endswith("0.mlp.c_fc.weight"))["scale"] = 0
    (tmp_path / "int4_metadata.json").write_text(json.dumps(scales))
    keywords = {"adapters": {"it": ADAPTERS / "lora_conv1d"}, "activations": "float32"}
    with load(tmp_path, backend="native", **keywords) as native, load(tmp_path, **keywords) as oracle:
        assert_close(native.logits(IDS[:9], adapter="it"), oracle.logits(IDS[:9], adapter="it"))
