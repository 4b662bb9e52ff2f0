"""Buffers are shared by liveness, whatever a block does with them."""

import numpy as np
import pytest

from npgpt.architectures.base import linear
from npgpt.backends.ops import AttentionSpec, Norm
from npgpt.weights.projection import Affine, Projection, Weights
from tests.kernels.probe import assert_backends_agree, normal, random_matrix

WIDTH = 48


def random_weights(rng, **shapes):
    projections = {key: Projection((random_matrix(rng, "float32", *shape),)) for key, shape in shapes.items()}
    return Weights("float32", projections=projections, norms={"n": Affine(normal(rng, WIDTH), None)})


@pytest.mark.parametrize("matmuls", [(1, 2), (2, 3), (3, 1), (1, 5, 2, 4)], ids=str)
def test_blocks_with_different_numbers_of_matmuls(matmuls):
    rng = np.random.default_rng(0)
    weights, square = random_weights(rng, w=(WIDTH, WIDTH)), linear("w", WIDTH, WIDTH)

    def block(ops, x, index):
        h = ops.norm(x, Norm("n", WIDTH, 1e-5, rms=True))
        for _ in range(matmuls[index] - 1):
            h = ops.linear(h, square)
        return ops.linear(h, square, add=x)

    assert_backends_agree(block, weights, normal(rng, 7, WIDTH), chunks=[3, 4], blocks=len(matmuls))


def test_layers_with_different_heads_share_a_page():
    rng = np.random.default_rng(1)
    heads = [AttentionSpec(3, 3, 16, 0.01), AttentionSpec(6, 1, 8, 0.01, window=9)]
    weights = random_weights(rng, qkv0=(144, WIDTH), qkv1=(64, WIDTH))

    def block(ops, x, index):
        return ops.attention(ops.linear(x, linear(f"qkv{index}", (144, 64)[index], WIDTH)), heads[index])

    assert_backends_agree(block, weights, normal(rng, 70, WIDTH), chunks=[33, 1, 36], blocks=2)


def test_parts_in_different_formats_may_end_within_a_tile():
    rng = np.random.default_rng(2)
    parts = tuple(random_matrix(rng, name, rows, WIDTH) for name, rows in [("q4", 20), ("float16", 7), ("q8", 21)])
    weights = Weights("int4", projections={"w": Projection(parts, normal(rng, WIDTH))})

    def block(ops, x):
        return ops.linear(x, linear("w", WIDTH, WIDTH), add=x)

    assert_backends_agree(block, weights, normal(rng, 5, WIDTH), chunks=[1, 4])
