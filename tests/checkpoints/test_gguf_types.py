"""GGUF's tensor types, against the gguf package's reading of the same bytes."""

import gguf
import numpy as np
import pytest

from npgpt.checkpoints.readers.gguf import blocks
from npgpt.checkpoints.readers.gguf.header import TensorInfo
from npgpt.weights.format import FORMATS
from npgpt.weights.matrix import Matrix

KINDS = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()  # noqa: SIM905
ROWS, COLUMNS = 64, 768


def random_tensor(folder, kind):
    """Random bytes make valid blocks, but for those whose scales are not finite."""
    number = gguf.GGMLQuantizationType[kind]
    block, size = gguf.GGML_QUANT_SIZES[number]
    stored = np.random.default_rng(0).integers(0, 256, (4 * ROWS * COLUMNS // block, size), np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.quants.dequantize(stored, number)).max(1)
    stored = stored[(sizes > 1e-30) & (sizes < 1e30)][: ROWS * COLUMNS // block].reshape(ROWS, -1)
    stored.tofile(folder / "tensor")
    tensor = blocks.open_tensor(folder / "tensor", "w", TensorInfo(kind, (ROWS, COLUMNS), 0, stored.nbytes))
    return tensor, gguf.quants.dequantize(stored, number), stored.nbytes


@pytest.mark.parametrize("kind", KINDS)
def test_values_are_unchanged_at_about_their_own_size(tmp_path, kind):
    tensor, expected, size = random_tensor(tmp_path, kind)
    matrix = Matrix.empty(FORMATS[tensor.dtype], ROWS, COLUMNS)
    matrix.write(0, tensor.codes(0, 16))
    matrix.write(16, tensor.codes(16, ROWS))
    np.testing.assert_array_equal(matrix.read(0, ROWS), expected)
    assert matrix.data.nbytes <= (1.2 if kind == "Q2_K" else 1.04) * size


def test_a_rare_type_is_widened(tmp_path):
    tensor, expected, _ = random_tensor(tmp_path, "TQ2_0")
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(tensor.read(), expected.astype(np.float16), strict=True)
