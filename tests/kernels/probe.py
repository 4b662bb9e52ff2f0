"""Runs a few operations on either backend, on random weights."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np

from npgpt.backends import create_backend
from npgpt.backends.ops import ModelDims
from npgpt.backends.step import PAGE, Span
from npgpt.weights.floats import to_bfloat16
from npgpt.weights.matrix import FORMATS, Codes, Matrix

PAGES = [7, 2, 9, 0, 4, 11, 1, 5]  # out of order, as in a cache that has been in use


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def random_matrix(rng, name, rows, columns):
    format = FORMATS[name]
    matrix = Matrix.empty(format, rows, columns, gain=0.5 if name == "exact4" else 1.0)
    if format.coded:
        half, groups = 1 << format.bits - 1, matrix.data.shape[1]
        codes = rng.integers(-half, half, (rows, groups * format.group if format.integer else columns), np.int8)
        matrix.write(0, Codes(codes, (normal(rng, rows, groups) / half).astype(np.float16)))
    else:
        values = normal(rng, rows, columns)
        matrix.write(0, to_bfloat16(values) if name == "bfloat16" else values.astype(name))
    return matrix


def run(kind, block, weights, inputs, *, chunks=None, threads=3, heads=None, embed=None):
    """The output of `block(ops, x)` for rows, or for ids if `embed(ops)` is given, fed in chunks of these sizes."""
    shape = (heads.count, heads.kv_count, heads.size) if heads else (1, 1, 2)
    dims = ModelDims(3, 0 if embed else inputs.shape[1], *shape, vocab=1, context=PAGE * len(PAGES))
    network = SimpleNamespace(dims=dims, embed=embed, block=lambda ops, x, _: block(ops, x))
    layers, outputs, start = range(0, 1) if embed else range(1, 2), [], 0
    with closing(create_backend(kind, network, weights, pages=12, threads=threads, layers=layers)) as backend:
        for size in chunks or [len(inputs)]:
            outputs.append(backend.step([Span(inputs[start : start + size], start, start, PAGES, size)]).hidden.copy())
            start += size
    return np.concatenate(outputs)


def assert_backends_agree(block, weights, inputs, *, chunks, tolerance=2e-5, **options):
    """Native matches NumPy, and gives the same bits however the tokens are chunked and on any number of threads."""
    expected, native = (run(kind, block, weights, inputs, **options) for kind in ("numpy", "native"))
    np.testing.assert_allclose(native, expected, rtol=0, atol=tolerance * np.abs(expected).max(), equal_nan=False)
    np.testing.assert_array_equal(run("native", block, weights, inputs, chunks=chunks, threads=1, **options), native)
