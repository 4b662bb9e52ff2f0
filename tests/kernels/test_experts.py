from dataclasses import replace

import numpy as np
import pytest

from npgpt.architectures.base import linear
from npgpt.backends.ops import AttentionSpec, Experts, Linear, Norm, RowRange
from npgpt.kernels.sets import Tuning
from npgpt.weights.format import FORMATS
from npgpt.weights.projection import Affine, Projection, Weights
from tests.kernels.probe import assert_backends_agree, attend, normal, random_matrix, run

pytestmark = pytest.mark.usefixtures("kernel_set")
WIDTH, INNER, COUNT = 100, 70, 19


def mixture(format):
    rng = np.random.default_rng(0)
    projections = {"router": Projection((random_matrix(rng, "float32", COUNT, WIDTH),), normal(rng, COUNT))}
    stacks = []
    for name, outputs, inputs in ("gate", INNER, WIDTH), ("up", INNER, WIDTH), ("down", WIDTH, INNER):
        stacks.append(stack := Linear((RowRange(name, 0, outputs, outputs),) * COUNT, inputs, experts=COUNT))
        matrix, bias = random_matrix(rng, format, stack.rows, inputs), normal(rng, stack.rows)
        vectors = normal(rng, 2, COUNT * inputs) if FORMATS[format].rotated else ()
        projections[name] = Projection((matrix,), bias, *vectors)
        for index in range(COUNT):  # the rows that pad an expert are zero
            padding = slice((index + 1) * stack.rows // COUNT - (-outputs % 32), (index + 1) * stack.rows // COUNT)
            bias[padding] = 0
            clear_rows(matrix, range(padding.start, padding.stop))
    return Experts(linear("router", COUNT, WIDTH), *stacks, chosen=3), Weights("float32", projections=projections)


def clear_rows(matrix, rows):
    field = matrix.format.fields.get("scales")
    entries = matrix.data[..., field.start : field.stop].view(field.dtype) if field else matrix.data.view(np.float32)
    for row in rows:
        entries[row // 16, :, row % 16 :: 16] = -127 if entries.dtype == np.int8 else 0


@pytest.mark.parametrize("format", ["float32", "int4", "mxfp4"])
@pytest.mark.parametrize("changes", [{"renormalise": False}, {"limit": 2.0}], ids=str)
def test_experts_in_any_batch(format, changes):
    experts, weights = mixture(format)
    x = 0.2 * normal(np.random.default_rng(1), 150, WIDTH)
    assert_backends_agree(
        lambda ops, x: ops.experts(x, replace(experts, **changes), add=x),
        weights,
        x,
        chunks=[1, 2, 147],
        tolerance=2e-5 if format == "float32" else 1e-2,
        tuning=Tuning(block=16),  # so that an expert's rows make several segments
    )


def test_a_tie_goes_to_the_lower_number_and_nan_stays_in_its_token():
    experts, weights = mixture("float32")
    weights.projections["router"].parts[0].data[:] = 0
    weights.projections["router"].bias[:] = np.arange(COUNT) % 2
    x = normal(np.random.default_rng(2), 5, WIDTH)
    expected = run("numpy", lambda ops, x: ops.experts(x, experts), weights, x)
    x[3, 7] = np.nan
    y = run("native", lambda ops, x: ops.experts(x, experts), weights, x)
    np.testing.assert_allclose(np.delete(y, 3, 0), np.delete(expected, 3, 0), atol=2e-5 * np.abs(expected).max())
    assert np.isnan(y[3]).all()


@pytest.mark.parametrize("cache", ["float32", "int8"])
def test_attention_sinks(cache):
    heads = AttentionSpec(8, 1, 16, 0.5, window=40, sinks=Norm("sinks", 8, 0, rms=True))
    weights = Weights("float32", norms={"sinks": Affine(np.float32([-200, -3, -1, 0, 1, 3, 9, 200]), None)})
    qkv, tolerance = normal(np.random.default_rng(3), 300, 160), 2e-2 if cache == "int8" else 2e-5
    assert_backends_agree(
        lambda ops, x: attend(ops, x, heads), weights, qkv, chunks=[1, 250, 49], cache=cache, tolerance=tolerance
    )
