"""The limit on a steering vector's size."""

import numpy as np
import pytest

import npgpt
from tests.support.tiny import TINY

OPTIONS = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 1}


@pytest.mark.parametrize("name", ["gpt2", "llama", "olmo2"])
def test_the_largest_steer_gives_finite_logits_and_a_larger_one_is_refused(name, backend):
    with npgpt.load(TINY / name, backend=backend, prefix_memory=0) as model:
        expected, signs = model.generate([1, 2, 3], **OPTIONS), np.resize([1, -1, 1], model.info.width)
        assert np.isfinite(model.logits(range(20), steer={0: 1e7 * signs})).all()
        with pytest.raises(npgpt.InvalidRequest, match=r"steer\[0\] .* to 1e\+07"):
            model.generate([1, 2, 3], steer={0: -1e38 * signs})
        assert model.generate([1, 2, 3], **OPTIONS) == expected
