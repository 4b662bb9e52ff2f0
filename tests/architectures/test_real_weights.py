"""One real download. scripts/compare_transformers.py made the sample, and compares larger models in full."""

import json

import numpy as np
import pytest

import npgpt
from tests.tiny import MODELS

SAMPLE = json.loads((MODELS / "distilgpt2.sample.json").read_text())


@pytest.fixture(scope="module")
def downloaded():
    from huggingface_hub import snapshot_download

    try:  # by the Hub's own client, so that a fault of ours is never mistaken for a missing network
        snapshot_download(SAMPLE["model"], allow_patterns=["config.json"])
    except OSError as error:
        pytest.skip(f"the Hub can't be reached: {error}")
    return SAMPLE["model"]


def test_distilgpt2(downloaded, backend):
    with npgpt.load(downloaded, backend=backend) as model:
        assert model.tokenizer.encode(SAMPLE["text"]) == SAMPLE["prompt"]
        logits = model.logits(SAMPLE["prompt"])[np.ix_(SAMPLE["rows"], SAMPLE["columns"])]
        np.testing.assert_allclose(logits, SAMPLE["logits"], rtol=0, atol=1e-3)
        assert model.generate(SAMPLE["text"], max_tokens=6, temperature=0).tokens == SAMPLE["greedy"][:6]
