"""Applies an adapter beside the codes of a quantised base, which merging would turn into floats."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from npgpt.backends.ops import Linear, RowRange, Stage, Vector
from npgpt.backends.stages import matrices_used, weights_used
from npgpt.binding.adapted import HEAD, Lora, dora_gains, read_checked
from npgpt.binding.published import PublishedWeights
from npgpt.binding.quantised_folder import map_weights
from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.tensor import LazyTensor
from npgpt.errors import BadCheckpoint
from npgpt.weights.matrix import Matrix
from npgpt.weights.projection import LowRank, Projection, Weights

_SLAB_ROWS = 256

Read = Callable[[int, int], np.ndarray]  # rows `start` to `stop`


def load_unmerged(spec: ModelSpec, stage: Stage, load_base: Callable[[ModelSpec], Weights], progress: bool) -> Weights:
    """Load a stage of the base, and adapt it. Only the matrices that are replaced, or looked up, become floats."""
    adapter, network = spec.adapter, spec.architecture
    assert adapter and spec.base
    own = adapter.source.tensors(progress)
    replaced = adapter.replaced_names(own)
    changed = {name.rpartition(".")[0] for name in replaced} | adapter.loras.keys()
    for linear in matrices_used(network):
        if linear.experts and any(rows.name in changed for rows in linear.ranges):
            raise BadCheckpoint(
                f"the adapter {adapter.source.name} changes experts, which can't be done to a quantised base: "
                "give it the original model"
            )

    base = load_base(spec.base)
    merged = PublishedWeights(spec, tensors=adapter.merge(_dequantised(spec.base)) if spec.source.quantised else None)

    def adapted(linear: Linear) -> Projection:
        modules = {rows.name for rows in linear.ranges}
        loras = {name: adapter.loras[name] for name in sorted(modules) if name in adapter.loras}
        is_table = linear in (network.tokens, network.positions)
        if (is_table and loras) or any(f"{name}.weight" in replaced for name in modules):
            return merged.projection(linear)
        is_untied_head = linear is network.output and linear.key not in base.projections
        projection = base.projections[network.tokens.key if is_untied_head else linear.key]
        low_rank = _low_rank(linear, projection, loras, own) if loras else None
        gain = None if low_rank is None else low_rank.gain
        biases = [f"{name}.bias" for name in ([HEAD] if linear is network.output else modules)]
        has_new_bias = any(name in replaced for name in biases) or any(lora.bias for lora in loras.values())
        if not linear.bias or not (has_new_bias or gain is not None):
            return replace(projection, adapter=low_rank)
        missing = merged.bias(linear) - _published_bias(projection, 0, linear.outputs) * (1 if gain is None else gain)
        if low_rank is None:
            return replace(projection, bias=projection.bias + missing)
        return replace(projection, adapter=low_rank._replace(b=replace(low_rank.b, bias=missing)))

    used = weights_used(network, stage)
    return replace(
        base,
        cache_check=None,  # the quantiser measured the base alone
        projections={each.key: adapted(each) for each in used if isinstance(each, Linear)},
        norms={each.key: merged.affine(each) for each in used if isinstance(each, Vector)},
    )


def _low_rank(
    linear: Linear, projection: Projection, loras: Mapping[str, Lora], own: Mapping[str, LazyTensor]
) -> LowRank:
    """Join the LoRAs of a Linear's modules: their As are stacked, and each B fills its own rows and columns."""
    stacked = {name: read_checked(own, lora.a) for name, lora in loras.items()}
    a = np.concatenate(list(stacked.values()))
    b = np.zeros((linear.outputs, len(a)), np.float32)
    magnitude = np.full(linear.outputs, np.nan, np.float32)  # NaN where there is no DoRA
    first = 0
    for name, lora in loras.items():
        placed = [(rows, offset) for rows, offset in _offsets(linear) if rows.name == name]
        ours = np.concatenate([offset + np.arange(rows.stop - rows.start) for rows, offset in placed])
        theirs = np.concatenate([np.arange(rows.start, rows.stop) for rows, _ in placed])
        b[ours, first : first + len(stacked[name])] = read_checked(own, lora.b)[theirs] * np.float32(lora.scale)
        if lora.magnitude:
            magnitude[ours] = read_checked(own, lora.magnitude)[theirs]
        first += len(stacked[name])
    if np.isnan(magnitude).all():
        return LowRank(_packed(a), _packed(b))
    slabs = (projection.read(start, stop) + b[start:stop] @ a for start, stop in _slabs(0, linear.outputs))
    gain = np.nan_to_num(dora_gains(magnitude, np.concatenate([np.square(slab).sum(1) for slab in slabs])), nan=1)
    return LowRank(_packed(a), _packed(b * gain[:, None]), gain)


def _packed(values: np.ndarray) -> Projection:
    return Projection((Matrix.of_floats(values),))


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
