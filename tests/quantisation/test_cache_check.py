"""The int8 KV cache is the default where the quantiser found it harmless."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import npgpt
from npgpt.binding.quantised_folder import read_manifest
from npgpt.binding.spec import open_spec
from npgpt.cli import main
from npgpt.inspection.report import inspect_model
from npgpt.loading.draft import open_draft
from npgpt.loading.load import load_weights
from npgpt.loading.options import LoadOptions
from npgpt.quantisation import cache, folder, recipe
from npgpt.quantisation.calibration import take_sample
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.recipe import Recipe
from tests.quantisation.test_quality import divergence
from tests.support.adapters import ADAPTERS
from tests.support.tiny import MODELS, TINY, backend_of, edit_tensors, page_bytes, read_tensors, weights_of

LLAMA = TINY / "llama"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NPGPT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def model_for(tiny_copy):
    """A model that should get this cache. Sharper predictions magnify any error."""

    def make(kv_cache):
        copy = tiny_copy("llama")
        gain = read_tensors(copy)["model.norm.weight"].astype(np.float32)
        return edit_tensors(copy, {"model.norm.weight": gain * {"int8": 0.1, "float16": 10}[kv_cache]})

    return make


def cache_of(name, **keywords):
    with npgpt.load(name, **keywords) as model:
        return backend_of(model).arithmetic.split()[1]


@pytest.mark.parametrize("expected", ["int8", "float16"])
def test_a_load_and_its_draft_follow_the_verdict_with_or_without_a_disk(model_for, expected, tmp_path, monkeypatch):
    source = model_for(expected)
    assert cache_of(source, quant="int4") == cache_of(source, quant="int4", backend="numpy") == expected
    assert open_draft(open_spec(source), LoadOptions(source, draft=source), load_weights).layout.format.name == expected
    assert [cache_of(source, quant="int4", kv_cache=each) for each in ("int8", "float16")] == ["int8", "float16"]
    assert (cache_of(source), cache_of(source, quant="int8")) == ("float32", "float16")
    (tmp_path / "file").touch()
    monkeypatch.setenv("NPGPT_CACHE", str(tmp_path / "file"))
    assert cache_of(source, quant="int4") == expected


@pytest.mark.parametrize("expected", ["int8", "float16"])
def test_quantize_stores_the_verdict_and_inspect_shows_it(model_for, expected, tmp_path):
    said = CliRunner().invoke(main, ["quantize", str(model_for(expected)), "-o", str(tmp_path / "out")]).stdout
    stored, report = read_manifest(tmp_path / "out")["int8_cache"], inspect_model(str(tmp_path / "out"))
    assert stored["harmless"] == (expected == "int8") == ("is the default" in said)
    assert f"KL {stored['kl']:.4f}" in said and report.notes[0] in said
    assert cache_of(tmp_path / "out") == report.kv_cache == expected
    with npgpt.load(tmp_path / "out") as model:
        assert report.kv_bytes_per_token * 32 == page_bytes(model)


def test_the_figure_is_that_of_the_finished_model():
    ids, logits = take_sample(open_spec(LLAMA), Recipe("int4"), hold_out=False).for_cache, []
    for kv_cache in "float16", "int8":
        with npgpt.load(LLAMA, quant="int4", kv_cache=kv_cache) as model:
            logits.append(np.concatenate([model.logits(row.tolist()) for row in ids]))
            check = weights_of(model).cache_check
    assert (check.tokens, check.kl) == (384, pytest.approx(divergence(*logits), rel=0.25))


def test_an_adapter_that_the_check_did_not_see_keeps_float16(model_for, tmp_path):
    source, lora = model_for("int8"), ADAPTERS / "lora"
    quantise_to(open_spec(source), Recipe("int4"), out := tmp_path / "out", 1)
    assert cache_of(out) == cache_of(source, adapter=lora, quant="int4") == "int8"
    assert cache_of(out, adapter=lora) == inspect_model(str(out), adapter=str(lora)).kv_cache == "float16"


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("stored", [None, True, {"harmless": True}, {"tokens": 9, "kl": 0.0, "harmless": "no"}])
def test_a_folder_with_no_readable_verdict_keeps_float16(version, stored, tmp_path):
    out = shutil.copytree(MODELS / "stored" / f"version-{version}", tmp_path / "out")
    if stored:
        (out / "npgpt.json").write_text(
            json.dumps(json.loads((out / "npgpt.json").read_text()) | {"int8_cache": stored})
        )
    assert cache_of(out, backend="numpy") == inspect_model(str(out)).kv_cache == "float16"


def test_too_few_held_out_tokens_decide_nothing(model_for, tmp_path):
    (tmp_path / "text").write_text("A short text to calibrate on. " * 20)
    quantise_to(open_spec(model_for("int8")), Recipe("int4", text_file=tmp_path / "text"), tmp_path / "out", 1)
    assert "int8_cache" not in read_manifest(tmp_path / "out") and cache_of(tmp_path / "out") == "float16"


def test_an_entry_from_before_the_check_is_made_again(monkeypatch):
    now = cache.entry_folder(open_spec(LLAMA), "int4")
    monkeypatch.setitem(recipe.METHODS, "int4", 2)
    assert cache.entry_folder(open_spec(LLAMA), "int4") != now


def test_a_job_that_stopped_after_its_last_layer_keeps_its_verdict(model_for, tmp_path, monkeypatch):
    spec = open_spec(model_for("int8"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(folder, "Validator", lambda *_: 1 / 0)
        quantise_to(spec, Recipe("int4"), tmp_path / "out", 1)
    monkeypatch.delattr("npgpt.quantisation.layerwise.LayerwiseQuantiser.quantise")
    quantise_to(spec, Recipe("int4"), tmp_path / "out", 1)
    assert cache_of(tmp_path / "out") == "int8"


@pytest.mark.parametrize("thorough", [False, True])
def test_the_threads_change_no_byte(thorough, tmp_path):
    for threads in 1, 5:
        quantise_to(open_spec(LLAMA), Recipe("int4", thorough), tmp_path / str(threads), threads)
    assert read_manifest(tmp_path / "1") == read_manifest(tmp_path / "5")
