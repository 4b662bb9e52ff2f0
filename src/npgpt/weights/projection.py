"""A model's weights in memory."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from npgpt.weights.matrix import Matrix


@dataclass(frozen=True)
class Projection:
    """y = parts @ ((x - shift) * scale) + bias + common . x

    The parts are consecutive outputs, each in a format of its own; all but the last are whole tiles. Only integer
    formats have `shift`, `scale` and `common`, which is a row that was taken out of every row.
    """

    parts: tuple[Matrix, ...]
    bias: np.ndarray | None = None
    shift: np.ndarray | None = None
    scale: np.ndarray | None = None
    common: np.ndarray | None = None

    def compacted(self) -> "Projection":
        """A copy whose parts own their memory, so that they keep no larger matrix alive."""
        parts = tuple(Matrix.empty(part.format, part.rows, part.columns, part.gain) for part in self.parts)
        for copy, part in zip(parts, self.parts, strict=True):
            copy.data[:] = part.data
        return replace(self, parts=parts)

    @property
    def nbytes(self) -> int:
        vectors = self.bias, self.shift, self.scale, self.common
        return sum(part.data.nbytes for part in self.parts) + sum(v.nbytes for v in vectors if v is not None)


class Affine(NamedTuple):
    """A norm's weights, as float32."""

    weight: np.ndarray
    bias: np.ndarray | None


@dataclass
class Weights:
    precision: str  # "float32", "float16", "bfloat16", "int8" or "int4"
    quantised: bool = False  # by us: the KV cache is then float16
    projections: dict[str, Projection] = field(default_factory=dict)
    norms: dict[str, Affine] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(projection.nbytes for projection in self.projections.values())
