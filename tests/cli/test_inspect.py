import json

import numpy as np
import pytest
from click.testing import CliRunner

from npgpt import NpgptError
from npgpt.checkpoints.tensor import FileTensor
from npgpt.cli import quantize
from npgpt.cli.inspect import command
from npgpt.inspection.recognise import recognise
from tests.support.tiny import MODELS, TEXT_MODELS, TINY, edit_config, edit_tensors, read_tensors

MAPS = MODELS / "weight-maps"


def inspect(model):
    result = CliRunner().invoke(command, [str(model), "--json"], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert result.exit_code == bool(report["problems"])
    return report


def test_the_model_may_follow_m_as_in_other_commands():
    model = str(TINY / "gpt2")
    assert json.loads(CliRunner().invoke(command, ["-m", model, "--json"]).stdout)["model"] == model
    assert [CliRunner().invoke(command, flags).exit_code for flags in ([], ["-m", model, "other"])] == [2, 2]


@pytest.mark.parametrize(
    ("file", "architecture", "layers", "millions"),
    [
        ("gpt2-mixlab.weight_map.json", "gpt2", 12, 98.4),
        ("gptj-codegen-16b.index.json", "gptj", 34, None),
        ("neox-80-layers.index.json", "gpt_neox", 80, None),
        ("falcon-40b.index.json", "falcon", 60, None),
        ("xtts.int4_metadata.json", "xtts", 30, 380.6),
    ],
)
def test_bare_maps(file, architecture, layers, millions):
    report = inspect(MAPS / file)
    assert (report["architecture"], report["layers"], report["problems"]) == (architecture, layers, [])
    assert (report["parameters"] and round(report["parameters"] / 1e6, 1)) == millions
    assert report["heads"] is None
    assert report["memory"]["int4"] < report["memory"]["int8"] < report["memory"]["float16"]


def test_a_damaged_map(tmp_path):
    index = json.loads((MAPS / "falcon-40b.index.json").read_text())
    shards = index["weight_map"]
    shards["transformer.h.77.extra.weight"] = shards.pop("transformer.h.31.ln_mlp.bias")
    (tmp_path / "index.json").write_text(json.dumps(index))
    report = inspect(tmp_path / "index.json")
    assert (report["architecture"], report["layers"]) == ("falcon", 60)
    assert report["problems"] == [
        "missing tensor: h.31.ln_mlp.bias",
        "unexpected tensor: transformer.h.77.extra.weight",
    ]


@pytest.mark.parametrize("text", ['{"weight_map": {"encoder.conv.weight": "a.bin"}}', "[]", "{", '{"a": 1}'])
def test_json_that_maps_no_model(tmp_path, text):
    (tmp_path / "map.json").write_text(text)
    report = inspect(tmp_path / "map.json")
    assert report["architecture"] is None
    assert report["problems"]


@pytest.mark.parametrize("name", sorted(set(TEXT_MODELS) - {"gptj_tied"}))  # that one looks like a lost head
def test_names_alone_tell_the_family(name):
    family = inspect(TINY / name)["architecture"]
    assert not inspect(TINY / name)["problems"]
    if family.startswith(("qwen3_5", "qwen3_next", "gemma4", "lfm", "granitemoehybrid")):
        with pytest.raises(NpgptError, match=f"(?i)names of {family[:3]}.*config.json"):
            recognise(dict.fromkeys(read_tensors(TINY / name)))
        return
    found = recognise(dict.fromkeys(read_tensors(TINY / name)))
    same_names = {"gpt_bigcode": "gpt2", "RefinedWeb": "falcon", "RefinedWebModel": "falcon"}
    same_names |= {"mistral": "llama", "smollm3": "llama", "gemma3": "gemma3_text"}
    same_names |= {"granite": "llama", "mistral3": "llama", "olmo3": "olmo2"}
    assert (found.family, found.problems) == (same_names.get(family, family), [])


def test_a_model_is_inspected_without_reading_weights(monkeypatch):
    parameters = sum(each.size for each in read_tensors(TINY / "llama").values())
    monkeypatch.delattr(FileTensor, "rows")
    report = inspect(TINY / "llama")
    expected = {"architecture": "llama", "layers": 3, "parameters": parameters, "kv_heads": 2, "precision": "bfloat16"}
    assert report == report | expected | {"problems": [], "tokenizer": True, "chat_template": True}
    assert 1 <= report["kv_bytes_per_token"] / (3 * 2 * 2 * 16 * 4) <= 2  # small heads are padded


def test_all_of_a_models_problems_are_listed(tiny_copy):
    zeros = np.zeros(3, np.float32)
    folder = edit_tensors(
        tiny_copy("llama"), {"model.norm.weight": zeros, "model.embed_tokens.weight": None, "x": zeros}
    )
    assert inspect(folder)["problems"] == [
        "missing tensor: embed_tokens.weight",
        "unexpected tensor: x",
        "wrong shape: model.norm.weight is [3] but should be [64]",
    ]


def test_a_truncated_file(tiny_copy):
    file = tiny_copy("gpt2") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    (problem,) = inspect(file.parent)["problems"]
    assert "model.safetensors" in problem


def test_a_damaged_tokenizer(tiny_copy):
    folder = tiny_copy("gpt2")
    (folder / "tokenizer.json").write_text("{")
    (problem,) = inspect(folder)["problems"]
    assert "tokenizer" in problem


def test_a_map_that_lacks_its_head(tmp_path):
    index = json.loads((MAPS / "neox-80-layers.index.json").read_text())
    del index["weight_map"]["embed_out.weight"]
    (tmp_path / "index.json").write_text(json.dumps(index))
    assert inspect(tmp_path / "index.json")["problems"] == ["missing tensor: lm_head.weight"]


def test_a_quantised_folder(tmp_path):
    arguments = [str(TINY / "llama"), "-o", str(tmp_path / "small"), "--quant", "int4"]
    assert CliRunner().invoke(quantize.command, arguments, catch_exceptions=False).exit_code == 0
    report = inspect(tmp_path / "small")
    assert (report["architecture"], report["precision"], report["problems"]) == ("llama", "int4", [])
    (tmp_path / "small" / "npgpt-00002.safetensors").unlink()
    assert "npgpt-00002.safetensors" in inspect(tmp_path / "small")["problems"][0]


def test_an_unknown_architecture(tiny_copy):
    report = inspect(edit_config(tiny_copy("gpt2"), model_type="mamba"))
    assert (report["architecture"], report["parameters"]) == ("mamba", None)
    assert "unknown architecture" in report["problems"][0]


def test_the_report_for_people():
    lines = [line.split() for line in CliRunner().invoke(command, [str(TINY / "gpt2")]).stdout.splitlines()]
    assert ["architecture", "gpt2"] in lines
    assert ["int4", "fits"] in [[line[0], line[-1]] for line in lines]
    assert lines[-1] == ["problems", "none"]


def test_mxfp4_and_a_window_are_named(tiny_copy):
    report = inspect(edit_config(tiny_copy("gpt_oss_mxfp4"), max_position_embeddings=4096))
    assert report["quantised_with"] == "MXFP4"
    assert report["notes"] == ["Past its window of 21 tokens, a token adds only 0.4 kB to the KV cache."]
