"""Reads weights from the files that their authors published, and packs them as they are."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from npgpt.backends.ops import Linear, RowRange, Vector
from npgpt.backends.stages import matrices_used
from npgpt.binding.heads import is_encoder_classifier
from npgpt.binding.names import bind_tensors, placed_ranges, spare_heads
from npgpt.binding.roles import roles
from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.tensor import LazyTensor, Transposed
from npgpt.errors import BadCheckpoint
from npgpt.system.arrays import round_up
from npgpt.system.caching import cached_property
from npgpt.system.progress import progress_bar
from npgpt.weights.format import FLOAT32, FLOAT_TYPES, FORMATS, TILE, Format, all_finite, to_float32, widen_scales
from npgpt.weights.matrix import Codes, InputMap, Matrix
from npgpt.weights.projection import Affine, Projection, Weights

logger = logging.getLogger(__name__)

_SLAB_BYTES = 1 << 20  # read, checked and packed while it is in the processor's cache

Map = Callable[[Callable[[int], None], range], Iterable[None]]


class _Storage(NamedTuple):
    """How a matrix is held."""

    format: Format = FLOAT32
    gain: float = 1.0
    input_map: InputMap | None = None


@dataclass(frozen=True, kw_only=True)
class _TableInFile(Projection):
    """A table that is only looked up. It has no parts: each row is read from its file when a token needs it."""

    rows: Callable[[int, int], np.ndarray]

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.rows(start, stop)


class PublishedWeights:
    """Reads a checkpoint's weights. Making one downloads them, and checks every tensor's name, shape and type."""

    def __init__(
        self, spec: ModelSpec, threads: int = 1, progress: bool = False, tensors: Mapping[str, LazyTensor] | None = None
    ) -> None:
        """Any `tensors` take the place of the spec's own."""
        self._architecture, self._threads = spec.architecture, threads
        tensors = tensors or spec.tensors(progress)
        binding = bind_tensors(self._architecture, tensors)
        if binding.problems:
            problems = "\n  ".join(binding.problems[:10])
            raise BadCheckpoint(f"the weights of {spec.name} don't match its config.json:\n  {problems}")
        if (spare := spare_heads(tensors)) and not is_encoder_classifier(spec):
            logger.warning("%s has a head that npgpt leaves unused: %.300s", spec.name, ", ".join(spare))
        self._names = binding.names
        self._tensors = {ours: tensors[theirs] for ours, theirs in binding.names.items()}
        if binding.head_copy:
            self._check_copy(binding.head_copy, tensors[binding.head_copy])

    @cached_property
    def format(self) -> Format:
        """The format that most of the weights are in."""
        counts = Counter[str]()
        for matrix in matrices_used(self._architecture):
            if matrix in roles(self._architecture).side_tables:
                continue
            counts[self._tensors[f"{matrix.ranges[0].name}.weight"].dtype] += matrix.rows * matrix.inputs
        return FORMATS.get(counts.most_common(1)[0][0], FLOAT32)

    def read(self, used: Sequence[Linear | Vector], *, joined: bool = False, progress: bool = False) -> Weights:
        """Read and pack these weights. With `joined` each matrix has one part, in float32 if its tensors differ."""
        weights = Weights(self.format.precision)
        with (
            ThreadPoolExecutor(self._threads, "npgpt-load") as pool,
            progress_bar(progress, "loading", len(used), "tensor") as advance,
        ):
            for weight in used:
                if isinstance(weight, Vector):
                    weights.norms[weight.key] = self.affine(weight)
                elif weight in roles(self._architecture).side_tables:
                    name = f"{weight.key}.weight"
                    rows = partial(self._read, name, self._tensors[name], dtype="float32")
                    weights.projections[weight.key] = _TableInFile((), rows=rows)
                else:
                    weights.projections[weight.key] = self.projection(weight, joined, pool.map)
                advance(1)
        return weights

    def affine(self, vector: Vector) -> Affine:
        bias = self._vector(f"{vector.key}.bias") if vector.biases else None
        return Affine(self._vector(f"{vector.key}.weight").ravel(), bias)

    def bias(self, linear: Linear) -> np.ndarray | None:
        if not linear.bias:
            return None
        vectors = {name: self._vector(f"{name}.bias") for name in {rows.name for rows in linear.ranges}}
        pieces = [vectors[rows.name][rows.start : rows.stop] for rows in linear.ranges]
        if linear.experts:
            return np.pad(pieces, ((0, 0), (0, -linear.outputs % TILE))).ravel()
        return np.concatenate(pieces)

    def projection(self, linear: Linear, joined: bool = False, each: Map = map) -> Projection:
        """Pack a Linear, with a part for each stretch of its rows that is published in one format."""

        def storage(*ranges: RowRange) -> _Storage:
            kinds = {_storage(self._tensors[f"{rows.name}.weight"], linear.transposed) for rows in ranges}
            if linear.experts and any(kind.input_map for kind in kinds):
                raise BadCheckpoint(
                    f"the experts of {linear.key} have reordered inputs (desc_act), which npgpt can't run"
                )
            is_plain = joined or linear in (self._architecture.tokens, self._architecture.positions)
            kind = kinds.pop()
            return _Storage() if kinds or (is_plain and kind.input_map) else kind

        whole = joined or linear.experts
        stretches = [(storage(*linear.ranges), iter(linear.ranges))] if whole else groupby(linear.ranges, storage)
        parts = []
        for (format, gain, input_map), ranges in stretches:
            stretch = replace(linear, ranges=tuple(ranges))
            parts.append(replace(Matrix.empty(format, stretch.rows, linear.inputs, gain), input_map=input_map))
            (self._pack_experts if linear.experts else self._pack)(stretch, parts[-1], each)
        return Projection(tuple(parts), self.bias(linear))

    def _pack_experts(self, linear: Linear, packed: Matrix, each: Map) -> None:
        def pack(index: int) -> None:
            (matrix,) = Projection((packed,)).expert(index, linear.outputs).parts
            self._pack(linear.expert(index), matrix, map, at_once=True)  # a stacked one can only be read whole

        list(each(pack, range(linear.experts)))

    def _pack(self, linear: Linear, packed: Matrix, each: Map, at_once: bool = False) -> None:
        """Read a matrix slab by slab. `each` may pack slabs in parallel."""
        matrices = {name: self._tensor(linear, name) for name in {f"{rows.name}.weight" for rows in linear.ranges}}
        format = packed.format
        name = f"{linear.ranges[0].name}.weight"
        whole = len(linear.ranges) == 1 and linear.outputs == linear.ranges[0].total
        by_inputs = whole and isinstance(matrices[name], Transposed)
        length, breadth = (linear.inputs, linear.outputs) if by_inputs else (linear.outputs, linear.inputs)
        step = round_up(length if at_once else max(1, _SLAB_BYTES * 8 // (breadth * max(8, format.bits))), TILE)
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
                pieces = _pieces(linear, start, stop)
                slab = [self._read(key, matrices[key], *rows, format.name) for key, rows in pieces]
                packed.write(start, slab[0] if len(slab) == 1 else np.concatenate(slab))

        list((each if length > step else map)(pack, range(0, length, step)))

    def _tensor(self, linear: Linear, name: str) -> LazyTensor:
        """One of a Linear's tensors, as [outputs, inputs]."""
        tensor = self._tensors[name].transposed() if linear.transposed else self._tensors[name]
        # Wrap it afresh, so that its cached values are freed once this matrix is packed.
        return Transposed(tensor.transposed()) if isinstance(tensor, Transposed) else tensor

    def _codes(self, linear: Linear, matrices: Mapping[str, LazyTensor], start: int, stop: int) -> Codes:
        pieces = []
        for name, rows in _pieces(linear, start, stop):
            pieces.append(piece := matrices[name].codes(*rows))
            self._finite(name, widen_scales(piece.scales) if piece.scales.dtype == np.int8 else piece.scales)
            if piece.mins is not None:
                self._finite(name, piece.mins)
        return Codes.join(pieces)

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
            raise BadCheckpoint(
                f"tensor {self._names[name]} in {self._tensors[name].file.name} holds NaN or infinite values: "
                "the file is damaged, or its training diverged"
            )
        return values

    def _check_copy(self, name: str, head: LazyTensor) -> None:
        """Refuse a stored head that is not the tied embedding, in every row."""
        tokens = self._tensors[f"{self._architecture.tokens.key}.weight"]
        step = round_up(max(1, _SLAB_BYTES // (4 * tokens.shape[1])), TILE)
        tolerance = _rounding_error(tokens, head)

        def differs(start: int) -> bool:
            ours, theirs = (each.rows(start, min(start + step, head.shape[0])) for each in (tokens, head))
            if ours.dtype == theirs.dtype and ours.tobytes() == theirs.tobytes():
                return False
            ours, theirs = to_float32(ours), to_float32(theirs)
            return not (np.abs(ours - theirs) <= tolerance * np.abs(ours).max(1, keepdims=True)).all()

        if head.shape != tokens.shape or any(map(differs, range(0, head.shape[0], step))):
            raise BadCheckpoint(
                f"config.json ties the head to the embedding, but tensor {name} is not a copy of it; "
                'to use that tensor, set "tie_word_embeddings": false'
            )


def _storage(tensor: LazyTensor, transposed: bool) -> _Storage:
    """What holds a tensor exactly."""
    tensor = tensor.transposed() if transposed else tensor
    if tensor.coded:
        return _Storage(FORMATS[tensor.dtype], tensor.gain, tensor.input_map)
    return _Storage(FORMATS[tensor.dtype if tensor.dtype in FLOAT_TYPES else "float32"])


def _rounding_error(first: LazyTensor, second: LazyTensor) -> float:
    """How far two copies of a matrix may differ for their types' sake, as a share of a row's largest weight."""
    if first.dtype == second.dtype:
        return 0
    return 0.25 if any(FORMATS.get(each.dtype, FLOAT32).coded for each in (first, second)) else 0.01


def _pieces(linear: Linear, start: int, stop: int) -> Iterator[tuple[str, tuple[int, int]]]:
    """The published tensors, and rows of them, that hold outputs `start` to `stop`."""
    for rows, offset in placed_ranges(linear):
        first, last = max(start - offset, 0), min(stop - offset, rows.stop - rows.start)
        if first < last:
            yield f"{rows.name}.weight", (rows.start + first, rows.start + last)
