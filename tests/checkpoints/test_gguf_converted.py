"""The files in models/gguf, which llama.cpp's converter wrote (scripts/checks/check_gguf_families.py --save)."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import npgpt
from npgpt.binding.spec import open_spec
from npgpt.errors import BadCheckpoint
from tests.support.gguf_writer import add_settings
from tests.support.tiny import GGUF, TINY, assert_close, assert_golden, golden, read_tensors

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def rewritten(path, name, change=lambda tensors: None, **settings):
    """A copy with other settings, after `change` has edited its tensors. Those of bytes are Q8_0."""
    reader = gguf.GGUFReader(GGUF / f"{name}.gguf")
    header = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    out = gguf.GGUFWriter(path, settings.pop("architecture", architecture := header.pop("general.architecture")))
    add_settings(out, header | {f"{architecture}.{key}": value for key, value in settings.items()})
    tensors = {each.name: each.data for each in reader.tensors}
    change(tensors)
    for key, tensor in tensors.items():
        out.add_tensor(key, tensor, raw_dtype=Q8_0 if tensor.dtype == np.uint8 else None)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def logits(model, name, **options):
    with npgpt.load(model, activations="float32", threads=1, **options) as loaded:
        return loaded.logits(golden(name).ids[:40])


@pytest.mark.parametrize("name", sorted(path.stem for path in GGUF.glob("*.gguf")))
def test_each_family_gives_transformers_logits(name):
    assert_golden(GGUF / f"{name}.gguf", name)


@pytest.mark.parametrize(("name", "ends"), [("qwen3_5", ("ssm_out", "attn_qkv_gate")), ("gemma4", ("token_embd",))])
def test_codes_give_what_their_values_give(tmp_path, name, ends, backend):
    """A DeltaNet's codes have their columns in GGUF's order, and Gemma 4's second table is read from the file."""

    def round_to(finish):
        def change(tensors):
            for key in [key for key in tensors if key.removesuffix(".weight").endswith(ends)]:
                tensors[key] = finish(gguf.quants.quantize(np.float32(tensors[key]), Q8_0))

        return change

    coded = rewritten(tmp_path / "coded.gguf", name, round_to(np.asarray))
    floats = rewritten(tmp_path / "floats.gguf", name, round_to(lambda codes: gguf.quants.dequantize(codes, Q8_0)))
    assert "q8_0" in {each.dtype for each in open_spec(coded).listing().tensors.values()}
    assert_close(logits(coded, name, backend=backend), logits(floats, name, backend="numpy"))


def test_an_adapter_meets_the_value_heads_in_their_published_order(tmp_path):
    random, factors = np.random.default_rng(0), {}
    for key, weight in read_tensors(TINY / "qwen3_5").items():
        if ".linear_attn." in key and "_proj" in key:
            module, (outputs, inputs) = f"base_model.model.{key.removesuffix('.weight')}", weight.shape
            factors[f"{module}.lora_A.weight"] = random.normal(0, 0.2, (2, inputs)).astype(np.float32)
            factors[f"{module}.lora_B.weight"] = random.normal(0, 0.2, (outputs, 2)).astype(np.float32)
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    expected = logits(TINY / "qwen3_5", "qwen3_5", adapter=tmp_path, backend="numpy")
    assert_close(logits(GGUF / "qwen3_5.gguf", "qwen3_5", adapter=tmp_path, backend="numpy"), expected)
    assert np.abs(expected[0] - golden("qwen3_5").logits[0]).max() > 0.1


def apart(tensors):
    """As the converter first wrote Qwen3.5."""
    for joined, parts, cut in ("qkv_gate", ("qkv", "gate"), -64), ("beta_alpha", ("beta", "alpha"), 4):
        for key in [key for key in tensors if joined in key]:
            tensors |= zip(
                (key.replace(joined, part) for part in parts), np.split(tensors.pop(key), [cut]), strict=True
            )


def as_published(tensors):
    """As it first wrote Qwen3-Next. And llama.cpp's quantiser drops an axis of size 1."""
    del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
    tensors["blk.0.ssm_in.weight"] = read_tensors(TINY / "qwen3_next")["model.layers.0.linear_attn.in_proj_qkvz.weight"]
    tensors["blk.0.ffn_gate_inp_shexp.weight"] = tensors["blk.0.ffn_gate_inp_shexp.weight"].ravel()


def with_unused_keys(tensors):
    tensors |= {f"blk.2.attn_{part}.weight": tensors[f"blk.0.attn_{part}.weight"] for part in ("k", "v", "k_norm")}


@pytest.mark.parametrize(
    ("name", "change"), [("qwen3_5", apart), ("qwen3_next", as_published), ("gemma4", with_unused_keys)]
)
def test_other_layouts(tmp_path, name, change):
    assert_golden(rewritten(tmp_path / "other.gguf", name, change), name)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("lfm2", {"attention.head_count_kv": [0, 2]}, "head_count_kv is .* for each block"),
        ("lfm2", {"attention.sliding_window": 8}, "sliding_window"),
        ("lfm2", {"architecture": "lfm2moe"}, "'lfm2moe', which needs a router"),
        ("lfm3", {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0}, "rope_freqs"),
        ("granite", {"rope.scaling.finetuned": False}, "finetuned"),
        ("qwen3_5", {"nextn_predict_layers": 2}, "nextn_predict_layers"),
        ("qwen3_5", {"ssm.state_size": 16}, "attn_qkv_gate.weight has the shape|conv1d"),
    ],
)
def test_what_is_refused(tmp_path, name, settings, message):
    with pytest.raises(BadCheckpoint, match=message):
        npgpt.load(rewritten(tmp_path / "bad.gguf", name, **settings), backend="numpy")
