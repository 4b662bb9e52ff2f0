from contextlib import closing

import numpy as np
import pytest

from npgpt.backends.native.team import Team
from npgpt.quantisation.matrix import round_to_nearest
from npgpt.weights.format import FORMATS
from npgpt.weights.matrix import hadamard
from tests.kernels.probe import normal, random_matrix

pytestmark = pytest.mark.usefixtures("kernel_set")


@pytest.mark.parametrize("source_format", ["float32", "float16", "bfloat16", "q4_0", "q5_k", "mxfp4"])
@pytest.mark.parametrize(("format", "share"), [("int4", 0.8), ("int8", 1.02)])
def test_rounding_loses_less_than_scaling_by_the_largest_weight(source_format, format, share):
    rng = np.random.default_rng(0)
    source, (mean_row, shift), scale = (
        random_matrix(rng, source_format, 45, 200),
        normal(rng, 2, 200),
        1 + rng.random(200),
    )
    with closing(Team(2, 1024)) as team:
        rounded, moved = round_to_nearest(team, source, FORMATS[format], mean_row, scale, shift)
    centred = source.read(0, 45) - mean_row
    groups = hadamard(centred / scale).reshape(-1, 64)
    steps = np.abs(groups).max(1, keepdims=True) / ((1 << FORMATS[format].bits - 1) - 1)
    plain = hadamard((np.rint(groups / steps) * steps).reshape(45, -1))[:, :200]
    ours, theirs = (np.square(each - centred / scale).mean() for each in (rounded.read(0, 45), plain))
    assert ours < share * theirs
    np.testing.assert_allclose(moved, centred @ shift, atol=1e-3)
    assert not rounded.read(45, 64).any()
