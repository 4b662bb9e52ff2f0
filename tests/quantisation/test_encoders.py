"""Quantised encoders, whose quality is told by cosines."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import npgpt
from npgpt.binding.quantised_folder import read_held_out, read_manifest
from npgpt.binding.spec import open_spec
from npgpt.checkpoints import store
from npgpt.inspection.report import inspect_model
from npgpt.quantisation.calibration import take_sample
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.privacy import is_public
from npgpt.quantisation.recipe import Recipe
from tests.quantisation.test_validation import run
from tests.support.encoders import ENCODERS, FAMILIES, LONGEST, TEXTS, WIDTH, embedder
from tests.support.hub import on_the_hub
from tests.support.tiny import TINY


def cosines(source, texts, rounded, **options):
    with npgpt.load(source) as exact, npgpt.load(rounded, **options) as quantised:
        return np.vecdot(exact.embed(texts, truncate=True), quantised.embed(texts, truncate=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_encoder_survives_int8(family, tmp_path):
    folder = embedder(tmp_path / "model", family)
    assert 0.999 < cosines(folder, TEXTS, folder, quant="int8").min() < 1 - 1e-6


def test_real_vectors_keep_their_directions_in_int8():
    name = on_the_hub("sentence-transformers/all-MiniLM-L6-v2")
    assert cosines(name, [*TEXTS, "?", "....", "a long text " * 200], name, quant="int8").min() > 0.999


def test_each_text_to_calibrate_on_is_whole():
    sample = take_sample(spec := open_spec(ENCODERS / "bert"), Recipe("int4"), hold_out=True)
    vocabulary = (spec.source.folder / "vocab.txt").read_text(encoding="utf-8").splitlines()
    for texts in sample.calibration, sample.held_out:
        assert {(vocabulary[text[0]], vocabulary[text[-1]]) for text in texts} == {("[CLS]", "[SEP]")}
    assert not sample.for_cache.size


@pytest.mark.parametrize(("family", "pooling"), [("mpnet", "mean"), ("modernbert", "cls")])
def test_the_stored_cosines_are_those_of_the_finished_folder(family, pooling, tmp_path):
    source, recipe = embedder(tmp_path / "model", family, {"pooling_mode": pooling}), Recipe("int4", thorough=True)
    quantise_to(spec := open_spec(source), recipe, tmp_path / "out", 1)
    found = cosines(source, take_sample(spec, recipe, hold_out=True).held_out.tolist(), tmp_path / "out")
    texts, mean, least = read_held_out(tmp_path / "out")
    assert (texts, 1 - mean, 1 - least) == pytest.approx((len(found), 1 - found.mean(), 1 - found.min()), rel=0.01)


def test_quantize_and_inspect_tell_of_cosines_and_of_no_cache(tmp_path):
    printed = run("quantize", ENCODERS / "roberta", "-o", tmp_path / "out", "--fast").stdout
    report = json.loads(run("inspect", tmp_path / "out", "--json").stdout)
    assert f"cosine {report['held_out']['mean_cosine']:.5f}" in printed
    assert (report["kv_bytes_per_token"], report["context_length"], report["problems"]) == (None, LONGEST, [])


@pytest.mark.parametrize("family", FAMILIES)
def test_inspect_finds_each_encoder_whole(family):
    report = inspect_model(str(ENCODERS / family), verify=True)
    assert not report.problems and report.memory["int8"] and "keeps no KV cache" in str(report.notes)


def test_inspect_says_once_what_an_encoder_can_do():
    (note,) = inspect_model(str(ENCODERS / "bert")).notes
    assert note.startswith("An encoder")


def test_only_a_folder_with_heads_claims_version_3(tmp_path):
    """A reader of version 2 would find no heads, and take a Dense module's config for a file that is lost."""
    for source, version in (embedder(tmp_path / "dense", modules=[("Tanh", 4)]), 3), (TINY / "gpt2", 2):
        quantise_to(open_spec(source), Recipe("int8"), tmp_path / "out", 1)
        assert read_manifest(tmp_path / "out")["version"] == version


def test_heads_may_be_larger_than_a_metadata_file(tmp_path, monkeypatch):
    source = embedder(tmp_path / "model", modules=[("Identity", 4096)])
    monkeypatch.setattr(store, "MAX_JSON_BYTES", 200_000)
    quantise_to(open_spec(source), Recipe("int8"), tmp_path / "out", 1)
    assert (tmp_path / "out" / store.HEADS).stat().st_size > store.MAX_JSON_BYTES
    assert cosines(source, TEXTS, tmp_path / "out").min() > 0.999


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions")
def test_private_dense_weights_make_a_model_private(tmp_path):
    source = embedder(tmp_path / "model", modules=[("Identity", 4)])
    for path in source, *source.rglob("*"):
        path.chmod(0o755)
    assert is_public(open_spec(source), tmp_path, progress=False)
    (source / "2_Dense/model.safetensors").chmod(0o600)
    assert not is_public(open_spec(source), tmp_path, progress=False)


def test_verify_reads_the_dense_layers(tmp_path):
    source = embedder(tmp_path / "model", modules=[("Identity", 4)])
    save_file({"linear.weight": np.full((4, WIDTH), np.nan, np.float32)}, source / "2_Dense/model.safetensors")
    (problem,) = inspect_model(str(source), verify=True).problems
    assert "2_Dense.linear.weight holds NaN" in problem
