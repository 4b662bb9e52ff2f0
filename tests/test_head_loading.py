"""A multi-token head becomes a drafter, however the model's weights were loaded."""

import numpy as np
import pytest

import npgpt
from npgpt.backends.step import Span
from npgpt.loading import draft
from npgpt.loading.options import LoadOptions
from npgpt.weights.matrix import Matrix
from npgpt.weights.projection import Projection
from tests.support.tiny import TINY


def head_logits(name, monkeypatch, **keywords):
    monkeypatch.setattr(draft, "HeadDrafter", lambda backend, _: backend)
    with npgpt.load(TINY / name, threads=1, speculate=False, **keywords) as model:
        spec, engine = model.runtime.spec, model.runtime.engine
        backend = draft.head_drafter(spec, LoadOptions(TINY / name), engine.backend)
        given = np.ones((2, spec.architecture.dims.width), np.float32)
        return backend and backend.step([Span([5, 9], 0, 0, [[0]], 1, given=given)]).logits.copy()


@pytest.mark.parametrize("quant", [None, "int4"])
def test_a_head_guesses_among_the_common_tokens(quant, monkeypatch):
    whole = head_logits("qwen3_5", monkeypatch, quant=quant)
    monkeypatch.setattr(draft, "_COMMON_TOKENS", 64)
    assert whole.shape[1] > 64
    np.testing.assert_array_equal(head_logits("qwen3_5", monkeypatch, quant=quant), whole[:, :64])


def test_a_model_without_one_has_no_such_drafter(monkeypatch):
    assert head_logits("llama", monkeypatch) is None


@pytest.mark.parametrize("count", [32, 64, 96])
def test_the_common_tokens_may_lie_in_several_parts(count):
    values = np.random.default_rng(0).standard_normal((160, 8), np.float32)
    first = Projection(tuple(map(Matrix.of_floats, np.split(values, [64])))).first_outputs(count)
    np.testing.assert_array_equal(first.read(0, 160), values[:count])
