import math

import numpy as np
import pytest

from npgpt.architectures.base import linear
from npgpt.weights.format import FORMATS
from npgpt.weights.matrix import Codes, Matrix, hadamard
from npgpt.weights.projection import Projection, Weights
from tests.kernels.probe import assert_backends_agree, normal, random_matrix, run

pytestmark = pytest.mark.usefixtures("kernel_set")
FLIPS = 3e-3  # an activation halfway between two int8 codes may round either way


def weights_of(**projections):
    return Weights("float32", projections=projections)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("outputs", "inputs", "tokens"), [(50257, 64, 3), (70, 4544, 23), (33, 43, 141), (1, 1, 2)])
def test_awkward_sizes(format, outputs, inputs, tokens):
    rng = np.random.default_rng(0)
    weights = weights_of(w=Projection((random_matrix(rng, format, outputs, inputs),), normal(rng, outputs)))
    assert_backends_agree(
        lambda ops, x: ops.linear(x, linear("w", outputs, inputs)),
        weights,
        normal(rng, tokens, inputs),
        chunks=[1, tokens - 1],
        tolerance=FLIPS if FORMATS[format].integer else 2e-5,
    )


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_integer_sums_are_exact_at_the_extremes(format):
    """Codes at both ends of their range, times activations of 127: nothing may saturate."""
    rng, half = np.random.default_rng(1), 1 << FORMATS[format].bits - 1
    signs = np.vstack([np.ones(128), -np.ones(128), np.tile([1, 1, -1, -1], 32), rng.choice([-1, 1], (29, 128))])
    codes, x = np.where(signs > 0, half - 1, -half).astype(np.int8), 127 * signs.astype(np.float32)
    matrix = Matrix.empty(FORMATS[format], 32, 128)
    matrix.write(0, Codes(codes, np.ones((32, 2), np.float16)))
    weights = weights_of(w=Projection((matrix,)))
    for chunks in [32], [1, 2, 3, 26]:
        y = run("native", lambda ops, x: ops.linear(x, linear("w", 32, 128)), weights, hadamard(x), chunks=chunks)
        np.testing.assert_allclose(y, x.astype(np.float64) @ codes.T, rtol=3e-7, atol=0.2)


def test_mixed_parts_with_shifted_and_scaled_inputs():
    rng = np.random.default_rng(2)
    parts = tuple(random_matrix(rng, *part, 100) for part in [("int4", 64), ("int8", 32), ("int4", 5)])
    weights = weights_of(w=Projection(parts, normal(rng, 101), *normal(rng, 3, 100)))

    def block(ops, x):
        return ops.linear(x, linear("w", 101, 100))

    assert_backends_agree(block, weights, normal(rng, 9, 100), chunks=[4, 5], tolerance=FLIPS)


@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_rounding_hides_no_overflow(format, bad):
    rng = np.random.default_rng(3)
    weights, x = weights_of(w=Projection((random_matrix(rng, format, 8, 64),))), normal(rng, 2, 64)
    x[1, 5] = bad
    y = run("native", lambda ops, x: ops.linear(x, linear("w", 8, 64)), weights, x)
    assert np.isfinite(y[0]).all() and not np.isfinite(y[1]).any()


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        ("gelu_erf", lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2),
        ("gelu_tanh", lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2),
        ("silu", lambda x: x * (1 + math.tanh(x / 2)) / 2),
        ("relu", lambda x: max(x, 0)),
    ],
)
def test_activation_gate_and_residual(backend, activation, formula):
    identity = Matrix.empty(FORMATS["float32"], 50, 50)
    identity.write(0, np.eye(50, dtype=np.float32))
    x = np.append(np.linspace(-12, 12, 996), [-1e5, -300, 300, 1e5]).astype(np.float32).reshape(20, 50)

    def block(ops, x):
        return ops.linear(x, linear("w", 50, 50), activation=activation, times=x, add=x)

    expected = [[formula(value) * value + value for value in row] for row in x.tolist()]
    np.testing.assert_allclose(run(backend, block, weights_of(w=Projection((identity,))), x), expected, 2e-6, 2e-6)
