import math
from dataclasses import replace

import numpy as np
import pytest

from npgpt.architectures.base import linear
from npgpt.backends.ops import SoftCap
from npgpt.weights.format import FORMATS, HALF_GROUP_BUDGET
from npgpt.weights.matrix import Codes, InputMap, Matrix, hadamard
from npgpt.weights.projection import LowRank, Projection, Weights, blocks_of
from tests.kernels.probe import TRIED_FORMATS, assert_backends_agree, normal, random_codes, random_matrix, run

pytestmark = pytest.mark.usefixtures("kernel_set")
FLIPS = 3e-3  # an activation halfway between two int8 codes may round either way


def weights_of(float_activations=False, **projections):
    return Weights("float32", float_activations=float_activations, projections=projections)


@pytest.mark.parametrize("format", TRIED_FORMATS)
@pytest.mark.parametrize(("outputs", "inputs", "tokens"), [(5025, 64, 3), (70, 4544, 23), (33, 43, 141), (1, 1, 2)])
def test_awkward_sizes(format, outputs, inputs, tokens):
    rng = np.random.default_rng(0)
    weights = weights_of(w=Projection((random_matrix(rng, format, outputs, inputs),), normal(rng, outputs)))
    assert_backends_agree(
        lambda ops, x: ops.linear(x, linear("w", outputs, inputs)),
        weights,
        normal(rng, tokens, inputs),
        chunks=[1, tokens - 1],
        tolerance=FLIPS if FORMATS[format].coded else 2e-5,
    )


@pytest.mark.parametrize("format", ["even_int4", "unpaired_int8", "int8"])
def test_integer_sums_are_exact_at_the_extremes(format):
    """Codes at both ends of their range, times activations of 127: nothing may saturate."""
    rng, half = np.random.default_rng(1), 1 << FORMATS[format].bits - 1
    signs = np.vstack([np.ones(128), -np.ones(128), np.tile([1, 1, -1, -1], 32), rng.choice([-1, 1], (29, 128))])
    codes, x = np.where(signs > 0, half - 1, -half), 127 * signs.astype(np.float32)
    if FORMATS[format].paired:  # neighbours of one sign share the 127
        pairs = x.reshape(32, 64, 2)
        pairs[pairs[..., 0] == pairs[..., 1]] *= np.float32([64, 63]) / 127
    matrix = Matrix.empty(FORMATS[format], 32, 128)
    matrix.write(0, Codes((codes + half).astype(np.uint8), np.ones((32, 2), np.float16)))
    weights = weights_of(w=Projection((matrix,)))
    for chunks in [32], [1, 2, 3, 26]:
        y = run("native", lambda ops, x: ops.linear(x, linear("w", 32, 128)), weights, hadamard(x), chunks=chunks)
        np.testing.assert_allclose(y, x.astype(np.float64) @ codes.T, rtol=3e-7, atol=0.2)


def test_uneven_sums_are_exact_when_each_half_of_a_group_spends_its_whole_budget():
    rng, int4 = np.random.default_rng(1), FORMATS["int4"]
    half = np.array([-20] * 10 + [17, 17, -16, 8] + [0] * 18)
    assert np.abs(half).sum() == HALF_GROUP_BUDGET
    values = rng.permuted(np.tile(half, (32, 2, 2, 1)), axis=3).reshape(32, 2, 2, 16, 2).swapaxes(2, 3).reshape(32, 128)
    x = np.where(values < 0, -127, 127).astype(np.float32) * rng.choice([-1, 1], (32, 1)).astype(np.float32)
    matrix = Matrix.empty(int4, 32, 128)
    matrix.write(0, Codes(np.searchsorted(int4.table, values).astype(np.uint8), np.ones((32, 2), np.float16)))
    weights = weights_of(w=Projection((matrix,)))
    for chunks in [32], [1, 2, 3, 26]:
        y = run("native", lambda ops, x: ops.linear(x, linear("w", 32, 128)), weights, hadamard(x), chunks=chunks)
        np.testing.assert_allclose(y, x.astype(np.float64) @ values.T, rtol=3e-7, atol=0.2)


@pytest.mark.parametrize("name", ["q5_0", "q5_1", "q6_k", "q8_0", "iq4_nl", "mxfp4"])
def test_foreign_sums_are_exact_at_the_extremes(name):
    rng, format = np.random.default_rng(4), FORMATS[name]
    signs = np.vstack([np.ones(256), -np.ones(256), np.tile([1, 1, -1, -1], 64), rng.choice([-1, 1], (29, 256))])
    values = format.table or range(2**format.bits)
    extremes = np.where(signs > 0, np.argmax(values), np.argmin(values)).astype(np.uint8)
    codes = random_codes(rng, format, 32, 256).map(np.ones_like)._replace(codes=extremes)
    matrix, x = Matrix.empty(format, 32, 256), 127 * signs.astype(np.float32)
    matrix.write(0, codes)
    y = run("native", multiplying(32, 256), weights_of(w=Projection((matrix,))), x, chunks=[1, 2, 3, 26])
    np.testing.assert_allclose(y, x.astype(np.float64) @ codes.values(format).T, rtol=1e-6, atol=0.5)


def multiplying(outputs, inputs):
    return lambda ops, x: ops.linear(x, linear("w", outputs, inputs))


@pytest.mark.parametrize("format", [name for name in TRIED_FORMATS if FORMATS[name].unrotated_codes])
def test_float_activations_are_exact(format):
    rng = np.random.default_rng(5)
    matrix, x = random_matrix(rng, format, 70, 1100), normal(rng, 21, 1100)
    y = run("native", multiplying(70, 1100), weights_of(True, w=Projection((matrix,))), x, chunks=[1, 20])
    np.testing.assert_allclose(y, x @ matrix.read(0, 70).T, rtol=0, atol=2e-5 * np.abs(y).max())


@pytest.mark.parametrize("format", ["q4_k", "q6_k", "q8_0"])
def test_an_outlier_does_not_drown_its_neighbours(format, backend):
    """Only some tokens have one, in an input whose weights are zero. One term would round all near it to nothing."""
    rng = np.random.default_rng(6)
    matrix, x = random_matrix(rng, format, 40, 256), normal(rng, 11, 256)
    x[::3, 70] = 900
    weights = weights_of(w=Projection((matrix,)))
    y = run(backend, multiplying(40, 256), weights, x)
    signal = np.abs(np.delete(x, 70, 1) @ np.delete(matrix.read(0, 40), 70, 1).T).max()
    np.testing.assert_allclose(y, x @ matrix.read(0, 40).T, rtol=0, atol=0.02 * signal)
    if backend == "native":
        np.testing.assert_array_equal(run(backend, multiplying(40, 256), weights, x, chunks=[1] * 11), y)


@pytest.mark.parametrize("format", ["bfloat16", "int4"])
def test_an_adapter_over_a_gain_and_across_chunks_of_tokens(format):
    rng = np.random.default_rng(8)
    parts, x = (replace(random_matrix(rng, format, 70, 128), gain=0.3),), normal(rng, 141, 128)
    a, b = normal(rng, 5, 128).astype(np.float16), normal(rng, 70, 5)
    adapter = LowRank(Matrix.of_factor(a.astype(np.float32)), np.ones(5, "f"), blocks_of(b, parts))
    plain, adapted = (weights_of(w=Projection(parts, adapters=each)) for each in ({}, {0: adapter}))
    y = run("native", multiplying(70, 128), adapted, x)
    np.testing.assert_allclose(y - run("native", multiplying(70, 128), plain, x), x @ a.T @ b.T, atol=1e-3)
    np.testing.assert_array_equal(run("native", multiplying(70, 128), adapted, x, chunks=[1, 2, 138]), y)


@pytest.mark.parametrize("float_activations", [False, True])
def test_shuffled_inputs_and_an_adapter(float_activations):
    rng = np.random.default_rng(7)
    shuffled = InputMap(tuple(rng.permutation(128).tolist()), tuple(1 + rng.random(128)))
    parts = replace(random_matrix(rng, "q4_0", 40, 128), input_map=shuffled), random_matrix(rng, "q8_0", 9, 128)
    a, b, (gain, bias) = normal(rng, 19, 128), normal(rng, 49, 19), normal(rng, 2, 49)
    b[:20, 3:] = b[20:, :3] = 0
    adapter = LowRank(Matrix.of_factor(a), np.full(19, 0.5, "f"), blocks_of(b, parts), np.stack([gain, bias]))
    projection = Projection(parts, adapters={0: adapter})
    weights, x = weights_of(float_activations, w=projection), normal(rng, 9, 128)

    def block(ops, x):
        return ops.linear(x, linear("w", 49, 128), activation="relu")

    assert_backends_agree(block, weights, x, chunks=[1, 8], tolerance=FLIPS)
    merged = gain[:, None] * (projection.read(0, 49) + 0.5 * b @ a)
    np.testing.assert_allclose(
        run("native", block, weights, x), np.maximum(x @ merged.T + bias, 0), atol=1 if not float_activations else 1e-3
    )


def test_mixed_parts_with_shifted_and_scaled_inputs():
    rng = np.random.default_rng(2)
    parts = tuple(random_matrix(rng, *part, 100) for part in [("int4", 64), ("int8", 32), ("int4", 5)])
    weights = weights_of(w=Projection(parts, normal(rng, 101), *normal(rng, 3, 100)))

    def block(ops, x):
        return ops.linear(x, linear("w", 101, 100))

    assert_backends_agree(block, weights, normal(rng, 9, 100), chunks=[4, 5], tolerance=FLIPS)


@pytest.mark.parametrize("format", ["int4", "int8", "q4_0", "q6_k"])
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
        (SoftCap(7.0), lambda x: 7 * math.tanh(x / 7)),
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
