"""Quantising models with recurrent layers, side streams, side tables and multi-token heads."""

import shutil

import numpy as np
import pytest

import npgpt
from npgpt.backends.cache_layout import CacheLayout, cache_format
from npgpt.backends.numpy.backend import NumpyBackend
from npgpt.backends.ops import Stage
from npgpt.backends.step import Span
from npgpt.binding import memory
from npgpt.binding.published import PublishedWeights
from npgpt.binding.quantised_folder import cache_check, map_folder, read_held_out, read_manifest
from npgpt.binding.roles import own_weights
from npgpt.binding.spec import open_spec
from npgpt.inspection.report import inspect_model
from npgpt.quantisation import calibration, matrix
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.recipe import Recipe
from tests.cli.test_quantize import contents, stop_once
from tests.quantisation.test_quality import divergence
from tests.support.drafts import draft_eagerly
from tests.support.tiny import TINY, edit_tensors, golden, read_tensors, weights_of

TABLE = "embed_tokens_per_layer"


def quantised(source, folder, quant="int8"):
    quantise_to(spec := open_spec(source), Recipe(quant), folder, 1)
    return map_folder(folder, spec.architecture)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_a_stopped_job_resumes_and_its_figures_are_those_of_the_finished_folder(name, tiny_copy, tmp_path, monkeypatch):
    shutil.copy(TINY / "llama" / "tokenizer.json", source := tiny_copy(name))
    (text := tmp_path / "text").write_text(calibration.BUILT_IN.read_text(encoding="utf-8")[:4000], encoding="utf-8")
    spec, recipe = open_spec(source), Recipe("int4", True, text)
    quantise_to(spec, recipe, tmp_path / "whole", 1)
    stop_once(monkeypatch, lambda stage: 2 in stage.blocks)  # where Gemma's rows carry keys and values
    with pytest.raises(KeyboardInterrupt):
        quantise_to(spec, recipe, tmp_path / "out", 1)
    quantise_to(spec, recipe, tmp_path / "out", 1)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")

    ids = calibration.take_sample(spec, recipe, hold_out=True).held_out
    with npgpt.load(source) as published, npgpt.load(tmp_path / "out") as stored:
        exact, rounded = (np.concatenate([model.logits(row.tolist()) for row in ids]) for model in (published, stored))
    assert read_held_out(tmp_path / "out").kl == pytest.approx(divergence(exact, rounded), rel=0.01)
    assert cache_check(read_manifest(tmp_path / "out")).kl > 0


def test_narrow_gates_stay_floats(tmp_path):
    projections = quantised(TINY / "qwen3_5_moe_text", tmp_path / "out", "int4").projections
    floats = {key.split(".")[-1] for key, each in projections.items() if each.parts[0].format.name == "float16"}
    assert floats == {"in_proj_b", "gate", "shared_expert_gate"}


def test_experts_are_quantised_for_their_own_input_and_not_the_routers(tiny_copy, tmp_path):
    tensors = read_tensors(source := tiny_copy("gemma4_text"))
    edit_tensors(source, {name: 1000 * values for name, values in tensors.items() if name.endswith("router.scale")})
    projections = quantised(source, tmp_path / "out").projections
    assert 0 < max(np.abs(each.shift).max() for key, each in projections.items() if "experts" in key) < 10


def test_a_side_table_is_rounded_in_slabs_and_takes_no_memory(tmp_path, monkeypatch):
    read, longest = PublishedWeights._read, []

    def noting(self, name, tensor, start, stop, dtype):
        longest.append((stop - start) * name.startswith(TABLE))
        return read(self, name, tensor, start, stop, dtype)

    monkeypatch.setattr(matrix, "_SLAB_WEIGHTS", 2000)
    monkeypatch.setattr(PublishedWeights, "_read", noting)
    table = quantised(TINY / "gemma4", tmp_path / "out").projections[TABLE]
    exact = read_tensors(TINY / "gemma4")[f"model.language_model.{TABLE}.weight"]
    assert max(longest) == 64
    assert np.abs(table.read(0, len(exact)) - exact).max() < 0.01 * np.abs(exact).max()

    with npgpt.load(tmp_path / "out") as model:
        weights, architecture = weights_of(model), model.runtime.spec.architecture
    others = [each for key, each in weights.projections.items() if key != TABLE]
    assert weights.nbytes == sum(each.nbytes for each in others)
    assert memory.packed_bytes(architecture, "int8") == sum(part.data.nbytes for each in others for part in each.parts)
    assert f"{exact.size:,} of its parameters are only looked up" in str(inspect_model(str(tmp_path / "out")).notes)


def test_wide_rows_take_fewer_tokens(monkeypatch):
    monkeypatch.setattr(calibration, "_MOST_SIDE_BYTES", 400_000)
    spec = open_spec(TINY / "gemma4")
    tokens = calibration.take_sample(spec, Recipe("int4", thorough=True), hold_out=False).calibration.size
    side = 2 * 8 + (4 + 2 * 2) * (8 + 16)  # into block 2: two layers' inputs, and two layers' queries, keys and values
    assert 200_000 < 4 * side * tokens <= 400_000


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe_text"])
def test_a_folder_keeps_the_multi_token_head(name, tmp_path):
    weights, ids = quantised(TINY / name, tmp_path / "out"), golden(name).ids[:32]
    head, exact = open_spec(tmp_path / "out").multi_token_head.architecture, open_spec(TINY / name).multi_token_head
    given = np.random.default_rng(0).standard_normal((len(ids), head.dims.width), np.float32)

    def logits(weights):
        layout = CacheLayout.of(head, cache_format(None, False, None)).with_pages(1)
        backend = NumpyBackend(head, weights, Stage.whole(head.dims), layout)
        return backend.step([Span(ids, 0, 0, [[0]], len(ids), given=given)]).logits

    published = PublishedWeights(exact).read([*own_weights(head), head.tokens, head.output])
    assert 0 < divergence(logits(published), logits(weights)) < 0.01
    assert not any(
        "mtp" in key
        for key in map_folder(tmp_path / "out", open_spec(TINY / name).architecture, Stage(range(1))).projections
    )


def test_a_quantised_head_drafts(monkeypatch, tmp_path):
    draft_eagerly(monkeypatch)
    quantised(TINY / "qwen3_5", tmp_path / "out")
    with npgpt.load(tmp_path / "out") as model, npgpt.load(tmp_path / "out", speculate=False) as plain:
        ours, theirs = (each.generate([5, 6, 7], max_tokens=6, seed=0, ignore_eos=True) for each in (model, plain))
    assert ours.tokens == theirs.tokens and ours.drafted_tokens


def test_a_folder_without_that_head_opens(tiny_copy, tmp_path):
    edit_tensors(source := tiny_copy("qwen3_5"), {name: None for name in read_tensors(source) if "mtp." in name})
    assert not any("mtp" in key for key in quantised(source, tmp_path / "out").projections)
    assert open_spec(tmp_path / "out").multi_token_head is None


def test_a_sequence_needs_two_states_and_inspect_says_so():
    report = inspect_model(str(TINY / "qwen3_5"))
    least = report.state_bytes + 32 * report.kv_bytes_per_token
    with npgpt.load(TINY / "qwen3_5", kv_memory=least, backend="numpy") as model:
        assert model.generate(golden("qwen3_5").ids[:20], max_tokens=12, ignore_eos=True).finish_reason == "length"
    with pytest.raises(npgpt.InvalidRequest, match=f"at least {least} bytes"):
        npgpt.load(TINY / "qwen3_5", kv_memory=least - 1, backend="numpy")


def test_verify_reads_the_multi_token_head(tiny_copy):
    folder = tiny_copy("qwen3_5")
    edit_tensors(folder, {"mtp.fc.weight": read_tensors(folder)["mtp.fc.weight"] * np.nan})
    (problem,) = inspect_model(str(folder), verify=True).problems
    assert "mtp.fc" in problem and "NaN" in problem
