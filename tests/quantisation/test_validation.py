"""Held-out tokens: what is measured on them, and the optional steps that they decide on."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import npgpt
from npgpt.binding.quantised_folder import read_held_out, read_manifest
from npgpt.binding.spec import open_spec
from npgpt.cli import main
from npgpt.quantisation.calibration import take_sample
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.recipe import Recipe
from npgpt.quantisation.statistics import InputStatistics
from tests.quantisation.test_quality import divergence
from tests.support.tiny import TINY, edit_tensors, read_tensors

GPT2, THOROUGH = TINY / "gpt2", Recipe("int4", thorough=True)


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.mark.parametrize("thorough", [False, True])
@pytest.mark.parametrize("numbers", [100, 100_000])
def test_held_out_tokens_come_from_other_places_and_leave_the_rest_as_it_is(tmp_path, thorough, numbers):
    (tmp_path / "text").write_text(" ".join(map(str, np.random.default_rng(0).integers(10**8, size=numbers))))
    spec, recipe = open_spec(GPT2), Recipe("int4", thorough, tmp_path / "text")
    sample, without = (take_sample(spec, recipe, hold_out) for hold_out in (True, False))
    seen, unseen = (
        {tuple(run) for row in ids for run in np.lib.stride_tricks.sliding_window_view(row, 16)} for ids in sample[:2]
    )
    assert unseen and len(seen) >= len(unseen) * 0.9 and not seen & unseen
    np.testing.assert_array_equal(without.calibration, sample.calibration)
    assert not without.held_out.size


def test_regression_finds_a_linear_map_across_spans():
    rng = np.random.default_rng(0)
    x, matrix = rng.standard_normal((8192, 100), np.float32) + 3, rng.standard_normal((5, 100), np.float32)
    found, bias = InputStatistics(x.copy(), 64).regress(x.copy(), x @ matrix.T + 7)
    assert np.square(x @ (found - matrix).T + bias - 7).mean() < 0.02 * (x @ matrix.T).var(0).mean()


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_stored_figures_are_those_of_the_finished_folder(name, tmp_path):
    spec = open_spec(TINY / name)
    quantise_to(spec, THOROUGH, tmp_path / "out", 2)
    ids = take_sample(spec, THOROUGH, hold_out=True).held_out
    with npgpt.load(TINY / name) as source, npgpt.load(tmp_path / "out") as stored:
        exact, rounded = (np.concatenate([model.logits(row.tolist()) for row in ids]) for model in (source, stored))
    expected = ids.size, divergence(exact, rounded), (exact.argmax(1) == rounded.argmax(1)).mean()
    assert read_held_out(tmp_path / "out") == pytest.approx(expected, rel=0.01)


def test_a_refit_is_kept_only_if_it_helps(tmp_path, monkeypatch):
    quantise_to(open_spec(GPT2), THOROUGH, tmp_path / "helped", 2)
    regress = InputStatistics.regress
    monkeypatch.setattr(InputStatistics, "regress", lambda *given: [-5 * each for each in regress(*given)])
    quantise_to(open_spec(GPT2), THOROUGH, tmp_path / "harmed", 2)
    helped, harmed = (read_manifest(tmp_path / name) for name in ("helped", "harmed"))
    assert "refit" in helped["optional_steps"] and "refit" not in harmed["optional_steps"]
    assert 1 < harmed["held_out"]["kl"] / helped["held_out"]["kl"] < 1.5
    assert helped["files"] == harmed["files"] and not list((tmp_path / "harmed").glob(".*"))


def test_quantize_prints_what_inspect_shows_and_suggests_int8_where_it_is_poor(tiny_copy, tmp_path):
    folder = tiny_copy("gpt2")
    name, gain = next(each for each in read_tensors(folder).items() if each[0].endswith("ln_f.weight"))
    for sharpness, is_poor in (0.1, False), (10, True):
        result = run("quantize", edit_tensors(folder, {name: gain * sharpness}), "-o", tmp_path / "out", "--fast")
        figures = json.loads(run("inspect", tmp_path / "out", "--json").stdout)["held_out"]
        line = f"KL {figures['kl']:.4f}, top-1 agreement {figures['top1_agreement']:.1%}"
        assert line in result.stdout and line in run("inspect", tmp_path / "out").stdout
        assert ("--quant int8" in result.stderr) == is_poor


def test_random_ids_decide_nothing(tmp_path):
    assert "not measured" in run("quantize", TINY / "gpt_neox", "-o", tmp_path / "out").stdout
    assert not read_manifest(tmp_path / "out").keys() & {"held_out", "optional_steps"}
