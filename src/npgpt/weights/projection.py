"""A model's weights in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from npgpt.system.arrays import round_up
from npgpt.weights.format import PANEL, TILE
from npgpt.weights.matrix import Matrix


class Block(NamedTuple):
    """A piece of a matrix that has zeros elsewhere, with its first row and column there."""

    row: int
    column: int
    matrix: Matrix


def blocks_of(values: np.ndarray, parts: Sequence[Matrix]) -> tuple[Block, ...]:
    """Pack a B for these parts' outputs. Each panel leaves out the columns of zeros at its two ends."""
    blocks, start = [], 0
    for part in parts if values.size else ():
        used = np.logical_or.reduceat(values[start : start + part.rows] != 0, range(0, part.rows, PANEL))
        ends = np.stack([used.argmax(1), used.shape[1] - used[:, ::-1].argmax(1)], 1) * used.any(1, keepdims=True)
        end = start + part.rows
        for (first, last), panels in groupby(ends.tolist()):
            stop = min(start + PANEL * len(list(panels)), end)
            if last:
                blocks.append(Block(start, first, Matrix.of_factor(values[start:stop, first:last])))
            start = stop
    return tuple(blocks)


class LowRank(NamedTuple):
    """An adapter that is not merged: y becomes (y + b @ (scales * (a @ x))) * gain + bias."""

    a: Matrix
    scales: np.ndarray
    b: tuple[Block, ...]  # each starts a panel of one of the projection's parts, and ends within that part
    affine: np.ndarray | None = None  # [gain, bias][outputs]

    @property
    def nbytes(self) -> int:
        return self.a.data.nbytes + sum(block.matrix.data.nbytes for block in self.b)


@dataclass(frozen=True)
class Projection:
    """y = parts @ ((x - shift) * scale) + bias + mean_row . x

    The parts are consecutive outputs, each in a format of its own. Only npgpt's quantised formats have `shift`,
    `scale` and `mean_row`, which was taken out of every row before rounding.

    A layer's experts make one projection with one part. Each expert's rows start a tile, and each vector holds all
    of theirs in turn.
    """

    parts: tuple[Matrix, ...]
    bias: np.ndarray | None = None
    shift: np.ndarray | None = None
    scale: np.ndarray | None = None
    mean_row: np.ndarray | None = None
    adapters: Mapping[int, LowRank] = field(default_factory=dict)  # by `Span.adapter`; 0 is the model's own, if any

    def expert(self, index: int, outputs: int) -> "Projection":
        """One expert, which has this many outputs. It shares this projection's memory."""
        (matrix,), first = self.parts, index * round_up(outputs, TILE)
        inputs = slice(index * matrix.columns, (index + 1) * matrix.columns)
        bias = None if self.bias is None else self.bias[first : first + outputs]
        shift, scale = (None if each is None else each[inputs] for each in (self.shift, self.scale))
        return Projection((matrix.tiles(first, first + outputs),), bias, shift, scale)

    def first_outputs(self, count: int) -> "Projection":
        """So many outputs, in whole tiles, sharing this projection's memory."""
        starts = accumulate((part.rows for part in self.parts), initial=0)
        parts = [p.tiles(0, min(p.rows, count - at)) for p, at in zip(self.parts, starts, strict=False) if at < count]
        return replace(self, parts=tuple(parts), bias=None if self.bias is None else self.bias[:count])

    def read(self, start: int, stop: int) -> np.ndarray:
        """Rows of the matrix that this stands for, as float32, without its adapters."""
        pieces = []
        for part in self.parts:
            if max(start, 0) < min(stop, part.rows):
                pieces.append(part.read(max(start, 0), min(stop, part.rows)))
            start, stop = start - part.rows, stop - part.rows
        rows = np.concatenate(pieces) if self.scale is None else np.concatenate(pieces) * self.scale
        return rows if self.mean_row is None else rows + self.mean_row

    @property
    def nbytes(self) -> int:
        vectors = self.bias, self.shift, self.scale, self.mean_row
        own = sum(part.data.nbytes for part in self.parts) + sum(v.nbytes for v in vectors if v is not None)
        return own + sum(adapter.nbytes for adapter in self.adapters.values())


class Affine(NamedTuple):
    """A norm's weights, as float32."""

    weight: np.ndarray
    bias: np.ndarray | None


@dataclass(frozen=True)
class CacheCheck:
    """How a quantised model's predictions with the int8 KV cache differ from those with the float16 one."""

    tokens: int
    kl: float
    harmless: bool  # and so the default

    def __str__(self) -> str:
        verdict = "the default" if self.harmless else "not the default"
        return f"The int8 KV cache is {verdict}: KL {self.kl:.4f} from float16's, on {self.tokens:,} held-out tokens."


@dataclass
class Weights:
    precision: str  # that of the format that most of them have
    quantised: bool = False  # by npgpt, and not by the checkpoint's publisher
    cache_check: CacheCheck | None = None  # if the quantiser made one with just these weights
    mapped: bool = False  # from files: the system then counts their memory as free
    float_activations: bool = False  # whether another program's codes meet floats, and not activations in int8
    projections: dict[str, Projection] = field(default_factory=dict)
    norms: dict[str, Affine] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(projection.nbytes for projection in self.projections.values())
