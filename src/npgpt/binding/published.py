"""Reads weights from the files that their authors published, and packs them as they are."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

import numpy as np

from npgpt.backends.ops import Linear, Norm, weights_used
from npgpt.binding.names import bind_tensors
from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.tensor import LazyTensor, Transposed
from npgpt.errors import NpgptError
from npgpt.system.arrays import round_up
from npgpt.system.host import default_threads
from npgpt.system.progress import progress_bar
from npgpt.weights.floats import FLOAT_TYPES, all_finite, to_float32
from npgpt.weights.matrix import FORMATS, TILE, Codes, Format, Matrix
from npgpt.weights.projection import Affine, Projection, Weights

_SLAB_BYTES = 1 << 20  # read, checked and packed while it is in the processor's cache
_MOST_THREADS = 4  # more only wait for memory

Map = Callable[[Callable[[int], None], range], Iterable[None]]


class Published:
    """Making one downloads the weights if need be, and checks every tensor's name, shape and type."""

    def __init__(self, spec: ModelSpec, progress: bool = False) -> None:
        self._architecture, self._progress = spec.architecture, progress
        tensors = spec.source.tensors(progress)
        binding = bind_tensors(self._architecture, tensors)
        if binding.problems:
            problems = "\n  ".join(binding.problems[:10])
            raise NpgptError(f"the weights of {spec.source.name} don't match its config.json:\n  {problems}")
        self._names = binding.names
        self._tensors = {ours: tensors[theirs] for ours, theirs in binding.names.items()}
        if binding.head_copy:
            self._check_copy(binding.head_copy, tensors[binding.head_copy])

    @cached_property
    def precision(self) -> str:
        """The format that most of the weights are in."""
        counts = Counter[str]()
        for weight in weights_used(self._architecture):
            if isinstance(weight, Linear):
                counts[self._tensors[f"{weight.key}.weight"].dtype] += weight.outputs * weight.inputs
        dtype = counts.most_common(1)[0][0]
        return dtype.replace("exact", "int") if dtype in FORMATS else "float32"

    def load(self, layers: range | None = None) -> Weights:
        return self.read(weights_used(self._architecture, layers), self._progress)

    def read(self, used: Sequence[Linear | Norm], progress: bool = False) -> Weights:
        weights = Weights(self.precision)
        with (
            ThreadPoolExecutor(min(default_threads(), _MOST_THREADS), "npgpt-load") as pool,
            progress_bar(progress, "loading", len(used), "tensor") as advance,
        ):
            for weight in used:
                if isinstance(weight, Norm):
                    weights.norms[weight.key] = self.affine(weight)
                else:
                    weights.projections[weight.key] = self.projection(weight, pool.map)
                advance(1)
        return weights

    def affine(self, norm: Norm) -> Affine:
        return Affine(self._vector(f"{norm.key}.weight"), None if norm.rms else self._vector(f"{norm.key}.bias"))

    def bias(self, linear: Linear) -> np.ndarray | None:
        if not linear.bias:
            return None
        vectors = {name: self._vector(f"{name}.bias") for name in {run.name for run in linear.runs}}
        return np.concatenate([vectors[run.name][run.start : run.stop] for run in linear.runs])

    def projection(self, linear: Linear, each: Map = map) -> Projection:
        """The Linear in the format that it is stored in. `each` may pack slabs in parallel."""
        matrices = self._matrices(linear)
        format, gain = _common_format(matrices.values())
        packed = Matrix.empty(format, linear.outputs, linear.inputs, gain)
        name = f"{linear.key}.weight"
        by_inputs = len(linear.runs) == 1 and isinstance(matrices[name], Transposed)
        length, breadth = (linear.inputs, linear.outputs) if by_inputs else (linear.outputs, linear.inputs)
        step = round_up(max(1, _SLAB_BYTES * 8 // (breadth * max(8, format.bits))), TILE)
        if not by_inputs:
            for tensor in matrices.values():
                if isinstance(tensor, Transposed):
                    tensor.rows(0, 1)  # it is read whole: once now, not once in each thread

        def pack(start: int) -> None:
            stop = min(start + step, length)
            if by_inputs:  # the file holds [inputs, outputs]: a slab is a piece of every panel
                values = self._read(name, matrices[name].transposed(), start, stop, format.name)
                replace(packed, columns=stop - start, data=packed.data[:, start:stop]).write(0, values.T)
            elif format.coded:
                packed.write(start, self._codes(linear, matrices, start, stop))
            else:
                packed.write(start, self._floats(linear, matrices, start, stop, format.name))

        list((each if length > step else map)(pack, range(0, length, step)))
        return Projection((packed,), self.bias(linear))

    def _matrices(self, linear: Linear) -> dict[str, LazyTensor]:
        """A Linear's tensors as [outputs, inputs]."""
        matrices = {}
        for name in {f"{run.name}.weight" for run in linear.runs}:
            tensor = self._tensors[name].transposed() if linear.transposed else self._tensors[name]
            if isinstance(tensor, Transposed):
                tensor = Transposed(tensor.transposed())  # our own, so that its values go when it does
            matrices[name] = tensor
        return matrices

    def _floats(
        self, linear: Linear, matrices: Mapping[str, LazyTensor], start: int, stop: int, dtype: str
    ) -> np.ndarray:
        return _joined([self._read(name, matrices[name], *rows, dtype) for name, rows in _pieces(linear, start, stop)])

    def _codes(self, linear: Linear, matrices: Mapping[str, LazyTensor], start: int, stop: int) -> Codes:
        codes, scales = [], []
        for name, rows in _pieces(linear, start, stop):
            piece = matrices[name].codes(*rows)
            codes.append(piece.codes)
            scales.append(self._finite(name, piece.scales))
        return Codes(_joined(codes), _joined(scales))

    def _vector(self, name: str) -> np.ndarray:
        tensor = self._tensors[name]
        return np.array(self._read(name, tensor, 0, tensor.shape[0], "float32"))

    def _read(self, name: str, tensor: LazyTensor, start: int, stop: int, dtype: str) -> np.ndarray:
        """Checked rows, in their stored type or widened to float32."""
        values = tensor.rows(start, stop)
        if values.dtype == np.float64:
            with np.errstate(over="ignore"):  # reported as infinite
                values = values.astype(np.float32)
        values = self._finite(name, values)
        return values if values.dtype == FLOAT_TYPES[dtype] else to_float32(values)

    def _finite(self, name: str, values: np.ndarray) -> np.ndarray:
        if not all_finite(values):
            raise NpgptError(
                f"tensor {self._names[name]} in {self._tensors[name].file.name} holds NaN or infinite values: "
                "the file is damaged, or its training diverged"
            )
        return values

    def _check_copy(self, name: str, head: LazyTensor) -> None:
        """A head that was trained apart differs in every row, so a few rows tell."""
        tokens = self._tensors[f"{self._architecture.tokens.key}.weight"]
        rows = min(TILE, tokens.shape[0])
        if head.shape == tokens.shape:
            ours, theirs = (to_float32(tensor.rows(0, rows)) for tensor in (tokens, head))
            if head.dtype != tokens.dtype or np.array_equal(ours, theirs, equal_nan=True):
                return
        raise NpgptError(
            f"config.json ties the head to the embedding, but tensor {name} is not a copy of it; "
            'to use that tensor, set "tie_word_embeddings": false'
        )


def _common_format(tensors: Iterable[LazyTensor]) -> tuple[Format, float]:
    """The format and gain that hold all of these exactly."""
    (dtype, gain), *others = {(each.dtype, each.gain if each.dtype.startswith("exact") else 1.0) for each in tensors}
    return (FORMATS["float32"], 1.0) if others or dtype not in FORMATS else (FORMATS[dtype], gain)


def _pieces(linear: Linear, start: int, stop: int) -> Iterator[tuple[str, tuple[int, int]]]:
    """The published tensors, and rows of them, that hold outputs `start` to `stop`."""
    offset = 0
    for run in linear.runs:
        first, last = max(start - offset, 0), min(stop - offset, run.stop - run.start)
        if first < last:
            yield f"{run.name}.weight", (run.start + first, run.start + last)
        offset += run.stop - run.start


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
