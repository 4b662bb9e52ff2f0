"""GGUF's tensor types. Most keep their codes and scales, in the weight format of the same name."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from npgpt.checkpoints.readers.gguf.header import TensorInfo
from npgpt.checkpoints.tensor import FileTensor, LazyTensor
from npgpt.errors import BadCheckpoint, import_extra
from npgpt.weights.format import mxfp4_exponents
from npgpt.weights.matrix import Codes

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}


def _cut(blocks: np.ndarray, *sizes: int) -> list[np.ndarray]:
    """Cut [blocks, bytes] into contiguous fields of these sizes."""
    fields = blocks.view([(str(number), f"V{size}") for number, size in enumerate(sizes)])
    return [fields[str(number)].copy().view(np.uint8) for number in range(len(sizes))]


def _unpack(field: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` bytes hold so many numbers in their lowest bits, as many more in the next bits, and so on."""
    runs = [(field >> shift & 2**bits - 1).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(runs, axis=-1).view(np.uint8).reshape(len(field), -1)


def _halves(field: np.ndarray) -> np.ndarray:
    return field.view("<f2")


def _top_bits(field: np.ndarray) -> np.ndarray:
    return np.unpackbits(field.ravel(), bitorder="little").reshape(len(field), -1) * 16


def _six_bit_pairs(field: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Q4_K's eight multipliers and eight zeros, from 12 bytes: the last four of each have their top bits apart."""
    first, second, rest = field.view(np.uint32).T
    multipliers, zeros = (
        np.stack([word & 0x3F3F3F3F, low & 0x0F0F0F0F | word >> 2 & 0x30303030], axis=1).view(np.int8)
        for word, low in ((first, rest), (second, rest >> 4))
    )
    return multipliers, zeros


def _q4_0(blocks: np.ndarray) -> Codes:
    scales, codes = _cut(blocks, 2, 16)
    return Codes(_unpack(codes, 4, 16), _halves(scales))


def _q4_1(blocks: np.ndarray) -> Codes:
    scales, mins, codes = _cut(blocks, 2, 2, 16)
    return Codes(_unpack(codes, 4, 16), _halves(scales), mins=-_halves(mins))


def _q5_0(blocks: np.ndarray) -> Codes:
    scales, high, low = _cut(blocks, 2, 4, 16)
    return Codes(_unpack(low, 4, 16) | _top_bits(high), _halves(scales))


def _q5_1(blocks: np.ndarray) -> Codes:
    scales, mins, high, low = _cut(blocks, 2, 2, 4, 16)
    return Codes(_unpack(low, 4, 16) | _top_bits(high), _halves(scales), mins=-_halves(mins))


def _q8_0(blocks: np.ndarray) -> Codes:
    scales, values = _cut(blocks, 2, 32)
    return Codes(values ^ 128, _halves(scales))


def _q2_k(blocks: np.ndarray) -> Codes:
    pairs, codes, scales, mins = _cut(blocks, 16, 64, 2, 2)
    return Codes(_unpack(codes, 2, 32), _halves(scales), pairs & 15, _halves(mins), pairs >> 4)


def _q3_k(blocks: np.ndarray) -> Codes:
    high, low, low_multipliers, high_multipliers, scales = _cut(blocks, 32, 64, 8, 4, 2)
    multipliers = (_unpack(low_multipliers, 4, 8) | _unpack(high_multipliers, 2, 4) * 16).view(np.int8) - 32
    return Codes(_unpack(low, 2, 32) | _unpack(high, 1, 32) * 4, _halves(scales), multipliers)


def _q4_k(blocks: np.ndarray) -> Codes:
    scales, mins, pairs, codes = _cut(blocks, 2, 2, 12, 128)
    multipliers, zeros = _six_bit_pairs(pairs)
    return Codes(_unpack(codes, 4, 32), _halves(scales), multipliers, _halves(mins), zeros)


def _q5_k(blocks: np.ndarray) -> Codes:
    scales, mins, pairs, high, low = _cut(blocks, 2, 2, 12, 32, 128)
    multipliers, zeros = _six_bit_pairs(pairs)
    return Codes(_unpack(low, 4, 32) | _unpack(high, 1, 32) * 16, _halves(scales), multipliers, _halves(mins), zeros)


def _q6_k(blocks: np.ndarray) -> Codes:
    low, high, multipliers, scales = _cut(blocks, 128, 64, 16, 2)
    return Codes(_unpack(low, 4, 64) | _unpack(high, 2, 32) * 16, _halves(scales), multipliers.view(np.int8))


def _iq4_xs(blocks: np.ndarray) -> Codes:
    scales, high, low, codes = _cut(blocks, 2, 2, 4, 128)
    multipliers = (_unpack(low, 4, 1) | _unpack(high, 2, 1) * 16).view(np.int8) - 32
    return Codes(_unpack(codes, 4, 16), _halves(scales), multipliers)


def _mxfp4(blocks: np.ndarray) -> Codes:
    exponents, codes = _cut(blocks, 1, 16)
    return Codes(_unpack(codes, 4, 16), mxfp4_exponents(exponents))


_CODED: dict[str, Callable[[np.ndarray], Codes]] = {  # each reads [blocks, bytes], and gives a row for each block
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _q4_0,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}


def is_widened(entry: TensorInfo) -> bool:
    return entry.kind not in _FLOATS and entry.kind not in _CODED and len(entry.shape) > 1


def open_tensor(path: Path, name: str, entry: TensorInfo) -> LazyTensor:
    if entry.kind in _FLOATS:
        return FileTensor(path, _FLOATS[entry.kind], entry.shape, entry.offset)
    try:
        return _Blocks(path, entry)
    except NotImplementedError:
        raise BadCheckpoint(f"{path}: tensor {name} is {entry.kind}, which the gguf package can't dequantise") from None


class _Blocks(LazyTensor):
    def __init__(self, path: Path, entry: TensorInfo) -> None:
        gguf = import_extra("gguf", "gguf")
        self.file, self.shape, self._kind = path, entry.shape, gguf.GGMLQuantizationType[entry.kind]
        self.dtype = "float32" if len(entry.shape) != 2 else "float16" if is_widened(entry) else entry.kind.lower()
        rows = entry.shape[0] if len(entry.shape) > 1 else 1
        self._bytes = FileTensor(path, "uint8", (rows, entry.nbytes // rows), entry.offset)
        self._block_bytes = gguf.GGML_QUANT_SIZES[self._kind][1]
        if entry.kind not in _CODED:  # to see whether the package can
            self._dequantise(np.zeros((1, self._block_bytes), np.uint8))

    def _dequantise(self, packed: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):  # whoever reads weights checks that they are finite
            values = import_extra("gguf", "gguf").quants.dequantize(packed, self._kind)
            return values.astype(np.float16) if self.dtype == "float16" else values

    def rows(self, start: int, stop: int) -> np.ndarray:
        if len(self.shape) == 1:
            return self._dequantise(self._bytes.read())[0, start:stop]
        return self._dequantise(self._bytes.rows(start, stop)).reshape(-1, *self.shape[1:])

    def codes(self, start: int, stop: int) -> Codes:
        packed = self._bytes.rows(start, stop)
        codes = _CODED[self._kind.name](packed.reshape(-1, self._block_bytes))
        return codes.map(lambda field: field.reshape(len(packed), -1))


class Reordered(LazyTensor):
    """Row i is the original's row `order[i]`."""

    def __init__(self, original: LazyTensor, order: np.ndarray) -> None:
        self.file, self.shape, self.dtype = original.file, (len(order), *original.shape[1:]), original.dtype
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
        return Codes.join([self._original.codes(*run) for run in runs]).map(lambda field: field[places])
