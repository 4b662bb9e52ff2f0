"""Quantising a mixture of experts."""

import numpy as np
import pytest

import npgpt
from npgpt.backends.stages import matrices_used
from npgpt.binding.memory import quantised_bytes
from npgpt.binding.spec import open_spec
from npgpt.quantisation.experts import calibration_tokens
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.recipe import Recipe
from tests.quantisation.test_quality import divergence
from tests.support.tiny import TINY, golden


def test_an_expert_that_no_token_reaches_takes_those_that_come_nearest():
    logits = np.zeros((1000, 3), np.float32)
    logits[:, 0], logits[:, 1], logits[:, 2] = 9, 5, np.where(np.arange(1000) % 5, 1, 7)
    popular, _, unreached = calibration_tokens(logits, chosen=1)
    assert len(popular) == 1000
    assert len(unreached) == 128 and not (unreached % 5).any()


@pytest.mark.parametrize("quant", ["int4", "int8"])
def test_mxfp4_experts_stay_as_published_and_are_counted_so(quant):
    spec = open_spec(TINY / "gpt_oss_mxfp4")
    with npgpt.load(TINY / "gpt_oss_mxfp4", quant=quant) as rounded, npgpt.load(TINY / "gpt_oss_mxfp4") as published:
        ours, theirs = (model.runtime.engine.backend.weights.projections for model in (rounded, published))
    for linear in matrices_used(spec.architecture):
        if linear.experts:
            assert ours[linear.key].parts[0].data.tobytes() == theirs[linear.key].parts[0].data.tobytes()
    size = sum(part.data.nbytes for projection in ours.values() for part in projection.parts)
    assert quantised_bytes(spec, quant) == pytest.approx(size, rel=0.1)


def test_gptq_improves_experts(tmp_path):
    """Over many tokens, since a few that go to other experts are most of the KL."""
    sequences, kl = np.random.default_rng(5).choice(golden("qwen3_moe_stacked").ids, (32, 48)).tolist(), {}
    for thorough in False, True:
        quantise_to(open_spec(TINY / "qwen3_moe_stacked"), Recipe("int4", thorough), tmp_path / str(thorough), 1)
        with npgpt.load(tmp_path / str(thorough)) as model, npgpt.load(TINY / "qwen3_moe_stacked") as exact:
            kl[thorough] = np.mean([divergence(exact.logits(ids), model.logits(ids)) for ids in sequences])
    assert kl[True] < kl[False] < 0.5
