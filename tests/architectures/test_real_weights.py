"""One real download. scripts/checks/compare_transformers.py made the sample, and compares larger models in full."""

import json

import numpy as np

import npgpt
from tests.support.hub import on_the_hub
from tests.support.tiny import MODELS

SAMPLE = json.loads((MODELS / "distilgpt2.sample.json").read_text())


def test_distilgpt2(backend):
    with npgpt.load(on_the_hub(SAMPLE["model"]), backend=backend) as model:
        assert model.tokenizer.encode(SAMPLE["text"]) == SAMPLE["prompt"]
        logits = model.logits(SAMPLE["prompt"])[np.ix_(SAMPLE["rows"], SAMPLE["columns"])]
        np.testing.assert_allclose(logits, SAMPLE["logits"], rtol=0, atol=1e-3)
        assert model.generate(SAMPLE["text"], max_tokens=6, temperature=0).tokens == SAMPLE["greedy"][:6]
