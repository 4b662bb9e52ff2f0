"""Keeps adapters beside the base's matrices: those that requests choose, and one that would turn codes into floats."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from npgpt.architectures.base import Architecture
from npgpt.backends.ops import Linear, RowRange, Stage, Vector
from npgpt.backends.stages import matrices_used, weights_used
from npgpt.binding.adapted import HEAD, Adaptation, dora_gains, read_checked
from npgpt.binding.names import our_name
from npgpt.binding.published import PublishedWeights
from npgpt.binding.quantised_folder import map_weights
from npgpt.binding.roles import roles
from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.tensor import LazyTensor
from npgpt.errors import BadCheckpoint
from npgpt.weights.format import FLOAT32, to_float32
from npgpt.weights.matrix import Matrix
from npgpt.weights.projection import LowRank, Projection, Weights, blocks_of

_SLAB_ROWS = 256

Read = Callable[[int, int], np.ndarray]  # rows `start` to `stop`
LoadBase = Callable[[ModelSpec], Weights]


class _Unmerged:
    """One adapter's tensors, for the matrices of a network."""

    def __init__(self, adapter: Adaptation | None, network: Architecture, progress: bool) -> None:
        assert adapter
        self._loras, self._output, self._own = adapter.loras, network.output, adapter.source.tensors(progress)
        self.replaced = adapter.replacements(self._own)
        tables = network.tokens, network.positions, network.types, *roles(network).side_tables
        self.tables = {table.key for table in tables if table} & self._loras.keys()  # the embeddings with a LoRA
        changed = {name.rpartition(".")[0] for name in self.replaced} | self._loras.keys()
        if any(rows.name in changed for linear in matrices_used(network) if linear.experts for rows in linear.ranges):
            raise BadCheckpoint(
                f"the adapter {adapter.source.name} changes experts, which can only be done by merging: "
                "load it as the one `adapter` of the original model"
            )

    def modules(self, linear: Linear) -> dict[str, np.ndarray]:
        """Each module of a Linear, with [2, outputs]: where its outputs are in the Linear, and in the module."""
        places = defaultdict[str, list[np.ndarray]](list)
        for rows, offset in _offsets(linear):
            name = HEAD if linear is self._output else rows.name
            places[name].append(np.add.outer((offset, rows.start), np.arange(rows.stop - rows.start)))
        return {name: np.hstack(each) for name, each in places.items()}

    def add_to(self, projection: Projection, linear: Linear, number: int) -> Projection:
        """Join the LoRAs of a Linear's modules: their As are stacked, and each B fills its own rows and columns."""
        read, modules = partial(read_checked, self._own), {} if linear.experts else self.modules(linear)
        loras = {name: self._loras[name] for name in modules if name in self._loras}
        biases = [name for name in modules if linear.bias and f"{name}.bias" in self.replaced]
        if not loras and not biases:
            return projection
        stacked = {name: read(lora.a) for name, lora in loras.items()}
        a = np.concatenate([np.zeros((0, linear.inputs), np.float32), *stacked.values()])
        b, scales = np.zeros((linear.outputs, len(a)), np.float32), np.zeros(len(a), np.float32)
        magnitude = np.full(linear.outputs, np.nan, np.float32)  # NaN where there is no DoRA
        added_bias, first = np.zeros(linear.outputs, np.float32), 0
        for name, lora in loras.items():
            (ours, theirs), ranks = modules[name], slice(first, first + len(stacked[name]))
            b[ours, ranks], scales[ranks], first = read(lora.b)[theirs], lora.scale, ranks.stop
            if lora.magnitude:
                magnitude[ours] = read(lora.magnitude)[theirs]
            if lora.bias:
                added_bias[ours] = read(lora.bias)[theirs] * np.float32(lora.scale)

        gain = np.ones(linear.outputs, np.float32)
        if has_gain := not np.isnan(magnitude).all():
            slabs = (projection.read(*rows) + b[slice(*rows)] * scales @ a for rows in _slabs(0, linear.outputs))
            gain = np.nan_to_num(dora_gains(magnitude, np.concatenate([np.square(s).sum(1) for s in slabs])), nan=1)
        if linear.bias and (has_gain or biases):  # the base's bias comes before the gain, and the adapter's after it
            published = _published_bias(projection, 0, linear.outputs)
            bias = published.copy()
            for name in biases:
                bias[modules[name][0]] = read_checked(self.replaced, f"{name}.bias")[modules[name][1]]
            added_bias += bias - published * gain
        affine = np.stack([gain, added_bias]) if has_gain or added_bias.any() else None
        low_rank = LowRank(Matrix.of_factor(a), scales, blocks_of(b, projection.parts), affine)
        # Kernels divide B's sums by a part's gain, so zeros can't be held as codes with a gain of 0.
        parts = tuple(p if p.gain else Matrix.empty(FLOAT32, p.rows, p.columns) for p in projection.parts)
        return replace(projection, parts=parts, adapters={**projection.adapters, number: low_rank})


def load_unmerged(spec: ModelSpec, stage: Stage, load_base: LoadBase, progress: bool) -> Weights:
    """Load a stage of the base, and adapt it. Only the matrices that are replaced, or looked up, become floats."""
    assert spec.adapter and spec.base
    network = spec.architecture
    adapter, base = _Unmerged(spec.adapter, network, progress), load_base(spec.base)
    tensors = spec.adapter.merge(_dequantised(spec.base)) if spec.source.quantised else None
    merged = PublishedWeights(spec, tensors=tensors)

    def adapted(linear: Linear) -> Projection:
        if linear.key in adapter.tables or any(f"{rows.name}.weight" in adapter.replaced for rows in linear.ranges):
            return merged.projection(linear)
        is_untied_head = linear is network.output and linear.key not in base.projections
        return adapter.add_to(base.projections[network.tokens.key if is_untied_head else linear.key], linear, 0)

    used = weights_used(network, stage)
    return replace(
        base,
        cache_check=None,  # the quantiser measured the base alone
        projections={each.key: adapted(each) for each in used if isinstance(each, Linear)},
        norms={each.key: merged.affine(each) for each in used if isinstance(each, Vector)},
    )


def load_named(spec: ModelSpec, stage: Stage, load_base: LoadBase, progress: bool) -> Weights:
    """Load a stage of the base, with its named adapters beside it. They can change nothing but its matmuls."""
    network = spec.architecture
    adapters = {name: _Unmerged(each.adapter, network, progress) for name, each in spec.adapters.items()}
    for name, adapter in adapters.items():
        biases = {f"{module}.bias" for each in matrices_used(network) if each.bias for module in adapter.modules(each)}
        whole = [key for key, each in adapter.replaced.items() if key not in biases and not _is_copy(spec, key, each)]
        if changed := [*sorted(adapter.tables), *whole]:
            raise BadCheckpoint(
                f"the adapter {name} changes {', '.join(changed):.300}, which all of `adapters` share with the base: "
                "load it alone, as `adapter`"
            )
    base = load_base(spec)
    projections = dict(base.projections)
    for number, adapter in enumerate(adapters.values(), 1):
        for linear in matrices_used(network, stage):
            projections[linear.key] = adapter.add_to(projections[linear.key], linear, number)
    return replace(base, cache_check=None, projections=projections)


def _is_copy(spec: ModelSpec, name: str, tensor: LazyTensor) -> bool:
    """Whether the base has just this tensor. PEFT saves the head's weights with a LoRA on it, trained or not."""
    network = spec.architecture
    name = f"{network.output.key}.weight" if name == f"{HEAD}.weight" else name
    published = {} if spec.source.quantised else spec.tensors()
    return any(
        all(np.array_equal(to_float32(own.rows(*at)), to_float32(tensor.rows(*at))) for at in _slabs(0, own.shape[0]))
        for key, own in published.items()
        if our_name(network, key) == name and own.shape == tensor.shape
    )


def _published_bias(projection: Projection, start: int, stop: int) -> np.ndarray:
    """Part of a bias, less what the quantiser added to make up for shifting the inputs."""
    assert projection.bias is not None
    if projection.shift is None:
        return projection.bias[start:stop]
    matrix = replace(projection, mean_row=None)
    added = [matrix.read(*slab) @ projection.shift for slab in _slabs(start, stop)]
    return projection.bias[start:stop] - np.concatenate(added)


def _dequantised(spec: ModelSpec) -> dict[str, LazyTensor]:
    """A folder that npgpt quantised, as the float tensors that it stands for."""
    weights, network, folder = map_weights(spec), spec.architecture, spec.source.folder
    pieces = defaultdict[str, list[tuple[RowRange, Read, int]]](list)
    shapes: dict[str, tuple[int, ...]] = {}
    for key, affine in weights.norms.items():
        for part, values in affine._asdict().items():
            if values is not None:
                shapes[f"{key}.{part}"] = values.shape
                pieces[f"{key}.{part}"].append((RowRange(key, 0, len(values), len(values)), partial(_slice, values), 0))
    for linear in matrices_used(network):
        projection = weights.projections[linear.key]
        for index, (rows, offset) in enumerate(_offsets(linear)):
            held, offset = (projection.expert(index, linear.outputs), 0) if linear.experts else (projection, offset)
            shapes[f"{rows.name}.weight"] = rows.total, linear.inputs
            pieces[f"{rows.name}.weight"].append((rows, held.read, offset))
            if linear.bias:
                name = f"{HEAD if linear is network.output else rows.name}.bias"
                shapes[name] = (rows.total,)
                pieces[name].append((rows, partial(_published_bias, held), offset))
    tensors: dict[str, LazyTensor] = {name: _Gathered(folder, shapes[name], pieces[name]) for name in shapes}
    transposed = {f"{rows.name}.weight" for each in matrices_used(network) if each.transposed for rows in each.ranges}
    return tensors | {name: tensors[name].transposed() for name in transposed}


class _Gathered(LazyTensor):
    """A published tensor whose ranges of rows are each read from somewhere else, at some offset."""

    dtype = "float32"

    def __init__(self, file: Path, shape: tuple[int, ...], pieces: list[tuple[RowRange, Read, int]]) -> None:
        self.file, self.shape = file, shape
        self._pieces = sorted(pieces, key=lambda piece: piece[0].start)

    def rows(self, start: int, stop: int) -> np.ndarray:
        if start < self._pieces[0][0].start:  # OPT's first positions, which only DoRA's lengths count
            raise BadCheckpoint(f"{self.file} lacks rows that the adapter needs: give it the original model")
        return np.concatenate(
            [
                read(offset + max(start - rows.start, 0), offset + min(stop, rows.stop) - rows.start)
                for rows, read, offset in self._pieces
                if max(start, rows.start) < min(stop, rows.stop)
            ]
        )


def _slice(values: np.ndarray, start: int, stop: int) -> np.ndarray:
    return values[start:stop]


def _offsets(linear: Linear) -> Iterator[tuple[RowRange, int]]:
    """Each of a Linear's ranges, with the output at which it starts."""
    offset = 0
    for rows in linear.ranges:
        yield rows, offset
        offset += rows.stop - rows.start


def _slabs(start: int, stop: int) -> list[tuple[int, int]]:
    return [(first, min(first + _SLAB_ROWS, stop)) for first in range(start, stop, _SLAB_ROWS)]
