"""Quantised models against their own float32, on text that they were not calibrated on."""

import numpy as np
import pytest

import npgpt
from npgpt.quantisation.gptq import GPTQ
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
        assert divergence(expected.logits, model.logits(expected.ids)[expected.rows]) < 0.01


def test_distilgpt2_keeps_its_distribution():
    with npgpt.load(on_the_hub("distilbert/distilgpt2")) as model:
        ids = model.tokenizer.encode(TEXT)
        exact = model.logits(ids)
    for quant, most in ("int4", 0.1), ("int8", 0.005):
        with npgpt.load("distilbert/distilgpt2", quant=quant) as model:
            rounded = model.logits(ids)
        assert divergence(exact, rounded) < most
        assert np.abs((rounded - exact).mean(1)).mean() < 0.05 * np.abs(exact).mean()  # the shared row is added back


def test_a_matrix_of_zeros_quantises(tiny_copy):
    folder = tiny_copy("gpt2")
    name, values = next(each for each in read_tensors(folder).items() if each[0].endswith("mlp.c_proj.weight"))
    edit_tensors(folder, {name: np.zeros_like(values)})
    ids = golden("gpt2").ids
    with npgpt.load(folder) as exact, npgpt.load(folder, quant="int8") as rounded:
        assert divergence(exact.logits(ids), rounded.logits(ids)) < 0.01


def test_feedback_beats_nearest_rounding_on_correlated_inputs():
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((128, 128)) * np.geomspace(1, 0.05, 128)[:, None]
    seen, unseen = (rng.standard_normal((2, 4096, 128)) @ mixing).astype(np.float32)
    rows, scales = rng.standard_normal((40, 128), np.float32), np.full((40, 2), 0.375, np.float16)
    ours, nearest = GPTQ(seen).codes(rows, scales, 4), np.rint(rows / 0.375).clip(-8, 7)
    errors = [np.square(unseen @ (rows - 0.375 * codes).T).mean() for codes in (ours, nearest)]
    assert errors[0] < 0.7 * errors[1]
