"""Quantised encoders, whose quality is told by cosines."""

import json

import numpy as np
import pytest

import npgpt
from npgpt.binding.quantised_folder import read_held_out
from npgpt.binding.spec import open_spec
from npgpt.inspection.report import inspect_model
from npgpt.quantisation.calibration import take_sample
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.recipe import Recipe
from tests.quantisation.test_validation import run
from tests.support.encoders import ENCODERS, FAMILIES, LONGEST, TEXTS, embedder
from tests.support.hub import on_the_hub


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
