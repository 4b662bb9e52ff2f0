"""GGUF's tensor types. Those that are a float16 scale and 32 small integers keep their values."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from npgpt.checkpoints.gguf.header import TensorInfo
from npgpt.checkpoints.tensor import FileTensor, LazyTensor
from npgpt.errors import BadCheckpoint, import_extra
from npgpt.weights.matrix import Codes

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}


def _nibbles(packed: np.ndarray) -> np.ndarray:
    """Unpack 4-bit codes: byte j of 16 holds codes j and j + 16."""
    return np.concatenate([packed & 15, packed >> 4], axis=-1).view(np.int8)


def _five_bits(packed: np.ndarray) -> np.ndarray:
    """Unpack 5-bit codes: the 32 top bits come first, then the nibbles."""
    top = np.unpackbits(packed[..., :4], axis=-1, bitorder="little").view(np.int8)
    return (_nibbles(packed[..., 4:]) | top << 4) - 16


def _from_table(packed: np.ndarray) -> np.ndarray:
    return np.array(import_extra("gguf", "gguf").quants.IQ4_NL.kvalues, np.int8)[_nibbles(packed)]


_EXACT: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {  # our format, and a block's codes from its bytes
    "Q4_0": ("q4", lambda packed: _nibbles(packed) - 8),
    "Q5_0": ("q8", _five_bits),
    "Q8_0": ("q8", lambda packed: packed.view(np.int8)),
    "IQ4_NL": ("q8", _from_table),
}


def is_widened(entry: TensorInfo) -> bool:
    return entry.kind not in _FLOATS and entry.kind not in _EXACT and len(entry.shape) == 2


def open_tensor(path: Path, name: str, entry: TensorInfo) -> LazyTensor:
    if entry.kind in _FLOATS:
        return FileTensor(path, _FLOATS[entry.kind], entry.shape, entry.offset)
    tensor = _Blocks(path, entry)
    try:
        tensor.dequantise(np.zeros((1, import_extra("gguf", "gguf").GGML_QUANT_SIZES[tensor.kind][1]), np.uint8))
    except NotImplementedError:
        raise BadCheckpoint(f"{path}: tensor {name} is {entry.kind}, which the gguf package can't dequantise") from None
    return tensor


class _Blocks(LazyTensor):
    def __init__(self, path: Path, entry: TensorInfo) -> None:
        self.file, self.shape = path, entry.shape
        self.kind = import_extra("gguf", "gguf").GGMLQuantizationType[entry.kind]
        rows = entry.shape[0] if len(entry.shape) > 1 else 1
        self._bytes = FileTensor(path, "uint8", (rows, entry.nbytes // rows), entry.offset)
        self.dtype = "float32" if len(entry.shape) != 2 else "float16" if is_widened(entry) else _EXACT[entry.kind][0]

    def dequantise(self, packed: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):  # whoever reads weights checks that they are finite
            values = import_extra("gguf", "gguf").quants.dequantize(packed, self.kind)
            return values.astype(np.float16) if self.dtype == "float16" else values

    def rows(self, start: int, stop: int) -> np.ndarray:
        if len(self.shape) == 1:
            return self.dequantise(self._bytes.read())[0, start:stop]
        packed = self._bytes.rows(start, stop)
        return self.dequantise(packed).reshape(-1, *self.shape[1:])

    def codes(self, start: int, stop: int) -> Codes:
        packed = self._bytes.rows(start, stop)
        blocks = packed.reshape(len(packed), self.shape[1] // 32, -1)
        codes = _EXACT[self.kind.name][1](blocks[..., 2:]).reshape(len(packed), -1)
        return Codes(codes, blocks[..., :2].copy().view("<f2")[..., 0])


class Reordered(LazyTensor):
    """Row i is the original's row `order[i]`."""

    def __init__(self, original: LazyTensor, order: np.ndarray) -> None:
        self.file, self.shape, self.dtype = original.file, original.shape, original.dtype
        self._original, self._order = original, order

    def _plan(self, start: int, stop: int) -> tuple[list[tuple[int, int]], np.ndarray]:
        """Return the ranges of rows to read, and where each wanted row is among them."""
        rows, places = np.unique(self._order[start:stop], return_inverse=True)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
        return [(int(run[0]), int(run[-1]) + 1) for run in runs], places

    def rows(self, start: int, stop: int) -> np.ndarray:
        runs, places = self._plan(start, stop)
        return np.concatenate([self._original.rows(*run) for run in runs])[places]

    def codes(self, start: int, stop: int) -> Codes:
        runs, places = self._plan(start, stop)
        pieces = zip(*(self._original.codes(*run) for run in runs), strict=True)
        return Codes(*(np.concatenate(each)[places] for each in pieces))
