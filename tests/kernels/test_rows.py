import numpy as np
import pytest

from npgpt.architectures.base import linear
from npgpt.backends.ops import Norm
from npgpt.weights.format import FORMATS
from npgpt.weights.projection import Affine, Projection, Weights
from tests.kernels.probe import TRIED_FORMATS, assert_backends_agree, normal, random_matrix

pytestmark = pytest.mark.usefixtures("kernel_set")


@pytest.mark.parametrize("width", [5, 64, 4544, 1001])
@pytest.mark.parametrize("rms", [False, True])
def test_norms(width, rms):
    rng = np.random.default_rng(0)
    weights = Weights("float32", norms={"n": Affine(normal(rng, width), None if rms else normal(rng, width))})
    x = normal(rng, 11, width) + 3
    assert_backends_agree(lambda ops, x: ops.norm(x, Norm("n", width, 0.01, rms)), weights, x, chunks=[1, 10])


@pytest.mark.parametrize("format", TRIED_FORMATS)
def test_embedding(format):
    rng = np.random.default_rng(1)
    tokens = Projection((random_matrix(rng, format, 101, 83),))
    if FORMATS[format].rotated:
        tokens = Projection((random_matrix(rng, "int8", 32, 83), *tokens.parts), None, *normal(rng, 3, 83))
    weights = Weights(format, projections={"t": tokens, "p": Projection((random_matrix(rng, "float16", 40, 83),))})
    assert_backends_agree(
        lambda ops, x: x,
        weights,
        [0, 100, 31, 32, 15, 16, *rng.integers(0, 101, 34).tolist()],
        chunks=[3, 37],
        embed=lambda ops: ops.embed(linear("t", 101, 83), linear("p", 40, 83)),
    )
