"""Keeps adapters beside the base's matrices: those that requests choose, and one that would turn codes into floats."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from npgpt.architectures.base import Architecture
from npgpt.backends.ops import Linear, RowRange, Stage, Vector
from npgpt.backends.stages import matrices_used, weights_used
from npgpt.binding.adapted import HEAD, Adaptation, dora_gains, read_checked
from npgpt.binding.names import our_name, placed_ranges, shapes_of
from npgpt.binding.published import PublishedWeights
from npgpt.binding.quantised_folder import map_weights
from npgpt.binding.roles import roles
from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.tensor import Computed, LazyTensor
from npgpt.errors import BadCheckpoint
from npgpt.weights.format import FLOAT32, to_float32
from npgpt.weights.matrix import Matrix
from npgpt.weights.projection import LowRank, Projection, Weights, blocks_of

_SLAB_ROWS = 256

# Some rows of a published tensor, a function that reads `start` to `stop` of other rows, and where they begin there.
_Piece = tuple[RowRange, Callable[[int, int], np.ndarray], int]
LoadBase = Callable[[ModelSpec], Weights]


class _Unmerged:
    """One adapter's tensors, for the matrices of a network."""

    def __init__(self, adapter: Adaptation | None, network: Architecture, progress: bool) -> None:
        assert adapter
        self._loras, self._output, self._own = adapter.loras, network.output, adapter.source.tensors(progress)
        self.replaced = adapter.replacements(self._own)
        self.tables = roles(network).tables & self._loras.keys()  # the embeddings with a LoRA
        changed = {name.rpartition(".")[0] for name in self.replaced} | self._loras.keys()
        if any(rows.name in changed for linear in matrices_used(network) if linear.experts for rows in linear.ranges):
            raise BadCheckpoint(
                f"the adapter {adapter.source.name} changes experts, which can only be done by merging: "
                "load it as the one `adapter` of the original model"
            )

    def modules(self, linear: Linear) -> dict[str, np.ndarray]:
        """Each module of a Linear, with [2, outputs]: where its outputs are in the Linear, and in the module."""
        places = defaultdict[str, list[np.ndarray]](list)
        for rows, offset in placed_ranges(linear):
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
    """Load a stage of the base, and adapt it. Only replaced matrices, and tables with a LoRA, become floats."""
    assert spec.adapter and spec.base
    network = spec.architecture
    adapter, base = _Unmerged(spec.adapter, network, progress), load_base(spec.base)
    tensors = spec.adapter.merge(_dequantised(spec.base)) if spec.source.quantised else None
    merged = PublishedWeights(spec, tensors=tensors)

    def adapted(linear: Linear) -> Projection:
        if linear.key in adapter.tables or any(f"{rows.name}.weight" in adapter.replaced for rows in linear.ranges):
            return merged.read([linear]).projections[linear.key]
        is_untied_head = linear is network.output and linear.key not in base.projections
        return adapter.add_to(base.projections[network.tokens.key if is_untied_head else linear.key], linear, 0)

    used = weights_used(network, stage)
    projections = {key: each for key, each in base.projections.items() if key != network.tokens.key}  # it may be untied
    projections |= {each.key: adapted(each) for each in used if isinstance(each, Linear)}
    norms = base.norms | {each.key: merged.affine(each) for each in used if isinstance(each, Vector)}
    return replace(base, projections=projections, norms=norms, cache_check=None)  # that check saw the base alone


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
    tensors: dict[str, LazyTensor] = {}
    for vector in (each for each in weights_used(network) if isinstance(each, Vector)):
        for name, shape in shapes_of(vector).items():
            values = getattr(weights.norms[vector.key], name.rpartition(".")[2])  # its weight or its bias, flat
            tensors[name] = Computed(folder, shape, partial(_slice, values.reshape(shape)))
    pieces = defaultdict[str, list[_Piece]](list)  # several Linears may add to one list

    def add(name: str, shape: tuple[int, ...], piece: _Piece, transposed: bool = False) -> None:
        pieces[name].append(piece)
        tensor = Computed(folder, shape, partial(_gather, folder, pieces[name]))
        tensors[name] = tensor.transposed() if transposed else tensor

    for linear in matrices_used(network):
        projection = weights.projections[linear.key]
        for index, (rows, offset) in enumerate(placed_ranges(linear)):
            held, offset = (projection.expert(index, linear.outputs), 0) if linear.experts else (projection, offset)
            add(f"{rows.name}.weight", (rows.total, linear.inputs), (rows, held.read, offset), linear.transposed)
            if linear.bias:
                module = HEAD if linear is network.output else rows.name
                add(f"{module}.bias", (rows.total,), (rows, partial(_published_bias, held), offset))
    return tensors


def _gather(folder: Path, pieces: list[_Piece], start: int, stop: int) -> np.ndarray:
    """Read rows of a published tensor from wherever its pieces are."""
    pieces = sorted(pieces, key=lambda piece: piece[0].start)
    if start < pieces[0][0].start:  # OPT's first positions, which only DoRA's lengths count
        raise BadCheckpoint(f"{folder} lacks rows that the adapter needs: give it the original model")
    found = [
        read(offset + max(start - rows.start, 0), offset + min(stop, rows.stop) - rows.start)
        for rows, read, offset in pieces
        if max(start, rows.start) < min(stop, rows.stop)
    ]
    return np.concatenate(found)


def _slice(values: np.ndarray, start: int, stop: int) -> np.ndarray:
    return values[start:stop]


def _slabs(start: int, stop: int) -> list[tuple[int, int]]:
    return [(first, min(first + _SLAB_ROWS, stop)) for first in range(start, stop, _SLAB_ROWS)]
