"""Quantised models against their own float32, on text that they were not calibrated on."""

import shutil
from unittest.mock import patch

import numpy as np
import pytest

import npgpt
from npgpt.architectures.llama import Llama
from npgpt.backends.ops import Norm
from npgpt.binding.quantised_folder import read_manifest
from npgpt.binding.spec import open_spec
from npgpt.quantisation import mixed_precision
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.recipe import Recipe
from tests.support.hub import on_the_hub
from tests.support.tiny import TEXT_MODELS, TINY, edit_tensors, golden, read_tensors

TEXT = """The ferry leaves the pier twice a day in winter, weather allowing, and takes about forty minutes to reach
the island. Passengers who miss the afternoon boat can stay at the old customs house, which has six rooms and a small
kitchen. There is no shop, so most visitors bring bread, cheese and fruit from the mainland. The path to the lighthouse
is steep but well marked, and on a clear day one can see three counties from the top."""


def divergence(exact, rounded):
    p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (exact.astype(float), rounded.astype(float)))
    return (np.exp(p) * (p - q)).sum(1).mean()


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_every_layout_survives_int8_on_both_backends(name, backend):
    expected = golden(name)
    with npgpt.load(TINY / name, quant="int8", backend=backend) as model:
        exact, rounded = expected.logits, model.logits(expected.ids)[expected.rows]
        if model.runtime.spec.architecture.dims.experts:  # at a near tie, any rounding sends a token to another expert
            worst = np.abs(exact - rounded).max(1).argmax()
            exact, rounded = np.delete(exact, worst, 0), np.delete(rounded, worst, 0)
        assert divergence(exact, rounded) < 0.01


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_every_layout_survives_an_int8_cache(name, backend):
    expected = golden(name)
    with npgpt.load(TINY / name, kv_cache="int8", backend=backend) as model:
        most = 0.005 if model.runtime.spec.architecture.dims.experts else 0.003  # a few tokens change experts
        assert 0 < divergence(expected.logits, model.logits(expected.ids)[expected.rows]) < most


def test_distilgpt2_keeps_its_distribution():
    with npgpt.load(on_the_hub("distilbert/distilgpt2")) as model:
        ids = model.tokenizer.encode(TEXT)
        exact = model.logits(ids)
    for quant, most in ("int4", 0.06), ("int8", 0.0006):
        with npgpt.load("distilbert/distilgpt2", quant=quant) as model:
            rounded = model.logits(ids)
            assert formats(model, "wte") == (["int8", "int4"] if quant == "int4" else ["int8"])  # the commonest first
        assert divergence(exact, rounded) < most
        assert np.abs((rounded - exact).mean(1)).mean() < 0.05 * np.abs(exact).mean()  # the shared row is added back


def formats(model, key):
    return [part.format.name for part in model.runtime.engine.backend.weights.projections[key].parts]


def test_the_thorough_method_beats_the_quick_one(tmp_path):
    """Calibrated and measured on the same few words, where GPTQ has most to gain."""
    (tmp_path / "text.txt").write_text(TEXT * 40)
    divergences = []
    with npgpt.load(TINY / "gpt2") as model:
        ids = model.tokenizer.encode(TEXT)[:190]
        exact = model.logits(ids)
    for thorough in False, True:
        quantise_to(open_spec(TINY / "gpt2"), Recipe("int4", thorough, tmp_path / "text.txt"), tmp_path / "out", 2)
        with npgpt.load(tmp_path / "out") as model:
            divergences.append(divergence(exact, model.logits(ids)))
        shutil.rmtree(tmp_path / "out")
    assert divergences[1] < 0.9 * divergences[0]


@pytest.fixture
def sensitive(tiny_copy):
    """One block's attention is made so sharp, and so loud, that rounding its queries or keys changes its output."""
    folder = tiny_copy("gpt2")
    return edit_tensors(
        folder, {name: 30 * each for name, each in read_tensors(folder).items() if "h.2.attn.c_" in name}
    )


def test_a_sensitive_matrix_stays_int8(sensitive):
    with npgpt.load(sensitive, quant="int4") as model:
        assert formats(model, "h.2.attn.c_attn") == ["int8", "int4"]
        assert formats(model, "h.1.attn.c_attn") == formats(model, "h.2.mlp.c_fc") == ["int4"]


def test_skipping_probes_changes_no_weight(sensitive, tmp_path, monkeypatch):
    def quantise(name):
        with patch.object(mixed_precision, "_relative_error", wraps=mixed_precision._relative_error) as probes:
            quantise_to(open_spec(sensitive), Recipe("int4"), tmp_path / name, threads=1)
        return probes.call_count, read_manifest(tmp_path / name)["digests"]

    few, digests = quantise("some")
    monkeypatch.setattr(mixed_precision, "_ERRORS_SUM", np.inf)
    many, expected = quantise("all")
    assert few < many
    assert digests == expected


class NormedLlama(Llama):
    """A family with an embedding and a head of its own, as BLOOM has."""

    def embed(self, ops):
        return ops.norm(super().embed(ops), Norm("embed_norm", self.dims.width, 1e-6, rms=True))

    def head(self, ops, x):
        return super().head(ops, ops.norm(x, Norm("head_norm", self.dims.width, 1e-6, rms=True)))


def test_calibration_runs_the_familys_own_embedding_and_head(tiny_copy, monkeypatch):
    monkeypatch.setattr("npgpt.architectures.llama.Llama", NormedLlama)
    gains = np.random.default_rng(0).uniform(0.5, 2, (2, 64)).astype(np.float32)
    folder = edit_tensors(tiny_copy("llama"), {"embed_norm.weight": gains[0], "head_norm.weight": gains[1]})
    ids = golden("llama").ids
    with npgpt.load(folder) as exact, npgpt.load(folder, quant="int8") as rounded:
        assert divergence(exact.logits(ids), rounded.logits(ids)) < 0.01


def test_a_matrix_of_zeros_quantises(tiny_copy):
    folder = tiny_copy("gpt2")
    name, values = next(each for each in read_tensors(folder).items() if each[0].endswith("mlp.c_proj.weight"))
    edit_tensors(folder, {name: np.zeros_like(values)})
    ids = golden("gpt2").ids
    with npgpt.load(folder) as exact, npgpt.load(folder, quant="int8") as rounded:
        assert divergence(exact.logits(ids), rounded.logits(ids)) < 0.01
