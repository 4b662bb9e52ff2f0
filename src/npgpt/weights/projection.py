"""A model's weights in memory."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from npgpt.weights.matrix import Matrix


@dataclass(frozen=True)
class Projection:
    """y = parts @ ((x - shift) * scale) + bias + mean_row . x

    The parts are consecutive outputs, each in a format of its own. Only npgpt's quantised formats have `shift`,
    `scale` and `mean_row`, which was taken out of every row before rounding.
    """

    parts: tuple[Matrix, ...]
    bias: np.ndarray | None = None
    shift: np.ndarray | None = None
    scale: np.ndarray | None = None
    mean_row: np.ndarray | None = None

    def compacted(self) -> "Projection":
        """A copy whose parts own their memory, so that they keep no larger matrix alive."""
        parts = tuple(Matrix.empty(part.format, part.rows, part.columns, part.gain) for part in self.parts)
        for copy, part in zip(parts, self.parts, strict=True):
            copy.data[:] = part.data
        return replace(self, parts=parts)

    @property
    def nbytes(self) -> int:
        vectors = self.bias, self.shift, self.scale, self.mean_row
        return sum(part.data.nbytes for part in self.parts) + sum(v.nbytes for v in vectors if v is not None)


class Affine(NamedTuple):
    """A norm's weights, as float32."""

    weight: np.ndarray
    bias: np.ndarray | None


@dataclass
class Weights:
    precision: str  # "float32", "float16", "bfloat16", "int8" or "int4"
    quantised: bool = False  # by npgpt, and not by the checkpoint's publisher
    mapped: bool = False  # from files: the system then counts their memory as free
    projections: dict[str, Projection] = field(default_factory=dict)
    norms: dict[str, Affine] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(projection.nbytes for projection in self.projections.values())
