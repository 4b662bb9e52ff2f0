"""How the codes beside an int4_metadata.json are stored. The map doesn't say, so the codes themselves are asked."""

import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from npgpt.checkpoints.tensor import LazyTensor
from npgpt.errors import NpgptError
from npgpt.system.arrays import ceil_div
from npgpt.weights.floats import to_float32

log = logging.getLogger(__name__)

_NIBBLES = np.arange(16, dtype=np.int8)
ENCODINGS = {  # the code that each nibble stands for
    "two's complement": (_NIBBLES ^ 8) - 8,
    "offset by 8": _NIBBLES - 8,
    "offset by 7": _NIBBLES - 7,
}
_SAMPLE = 1 << 20  # codes of one tensor
_SAMPLED_LAYERS = 12
_UP = re.compile(r"(.*mlp\.)(c_fc|fc_in|dense_h_to_4h|up_proj)\.weight")
_DOWN = {"c_fc": "c_proj", "fc_in": "fc_out", "dense_h_to_4h": "dense_4h_to_h", "up_proj": "down_proj"}


class Nibbles:
    """A tensor's stored codes: one to an element, or two to a byte along the last axis."""

    def __init__(self, name: str, stored: LazyTensor, shape: tuple[int, ...]) -> None:
        self.name, self.stored, self.shape = name, stored, shape or (1,)
        count, elements = math.prod(shape), math.prod(stored.shape)
        by_rows = (*self.shape[:-1], ceil_div(self.shape[-1], 2))
        flat = stored.shape in ((elements,), (elements, 1), (1, elements))
        self.packed = elements != count
        self._row = math.prod(self.shape[1:])  # nibbles from one row to the next
        if not self.packed:
            valid = flat or stored.shape == shape
        elif stored.shape == by_rows and len(shape) == 2:
            valid, self._row = True, 2 * by_rows[1]  # an odd row is padded
        else:
            valid = elements == ceil_div(count, 2) and (flat or stored.shape == by_rows)
        if not valid or (self.packed and stored.dtype not in ("int8", "uint8")):
            raise NpgptError(
                f"{stored.file}: tensor {name!r:.200} is {stored.dtype} {list(stored.shape)}, which is neither its "
                f"{list(shape)} codes nor those packed two to a byte along the last axis"
            )

    def rows(self, start: int, stop: int, high_first: bool = False) -> np.ndarray:
        """uint8 from 0 to 15, [rows, codes of a row]."""
        wanted = range(self.shape[0])[start:stop]
        first, count = wanted.start * self._row, len(wanted) * self._row
        if self.packed:
            pairs = self._elements(first // 2, ceil_div(first + count, 2)).view(np.uint8)
            halves = [pairs >> 4, pairs & 15] if high_first else [pairs & 15, pairs >> 4]
            nibbles = np.stack(halves, axis=1).reshape(-1)[first % 2 :][:count]
        else:
            values = self._elements(first, first + count)
            values = to_float32(values) if self.stored.dtype == "bfloat16" else values
            if not are_codes(values):
                raise NpgptError(f"{self.stored.file}: tensor {self.name!r:.200} has values that four bits can't hold")
            nibbles = values.astype(np.int8).view(np.uint8) & 15
        return nibbles.reshape(len(wanted), self._row)[:, : math.prod(self.shape[1:])]

    def sample(self) -> np.ndarray:
        return self.rows(0, max(1, _SAMPLE // self._row))

    def _elements(self, start: int, stop: int) -> np.ndarray:
        row = math.prod(self.stored.shape[1:])
        return self.stored.rows(start // row, ceil_div(stop, row)).reshape(-1)[start % row :][: stop - start]


def are_codes(values: np.ndarray) -> bool:
    in_range = values.min(initial=0) >= -8 and values.max(initial=0) <= 15
    return bool(in_range and (values.dtype.kind != "f" or (values == values.round()).all()))


@dataclass(frozen=True)
class Scheme:
    codes: np.ndarray  # one of ENCODINGS
    high_first: bool


def detect(tensors: Mapping[str, Nibbles], nibble_order: str | None) -> Scheme:
    encoding = _encoding(tensors)
    if nibble_order is None and any(each.packed for each in tensors.values()):
        nibble_order = _order(tensors, ENCODINGS[encoding])
        if nibble_order is None:
            log.warning(
                "these INT4 weights don't show which half of a byte comes first; taking the low half. "
                "If the output is nonsense, pass --nibble-order high"
            )
    log.info("INT4 codes: %s, nibble order %s", encoding, nibble_order or "low")
    return Scheme(ENCODINGS[encoding], nibble_order == "high")


def _encoding(tensors: Mapping[str, Nibbles]) -> str:
    """Codes run from -7 to 7, so each encoding leaves one nibble unused; and weights crowd around zero."""
    largest = sorted(tensors.values(), key=lambda each: -math.prod(each.shape))[:16]
    counts = np.zeros(16, np.int64)
    for each in largest:
        sample = each.sample()
        sample = sample[:-1, :-1] if each.packed and each.shape[-1] % 2 else sample  # the rest may be padding
        counts += np.bincount(sample.ravel(), minlength=16)

    def misfit(name: str) -> tuple[bool, int]:
        sizes = np.abs(ENCODINGS[name])
        return bool(counts[sizes == 8].any()), int(counts @ sizes)

    return min(ENCODINGS, key=misfit)


def _order(tensors: Mapping[str, Nibbles], codes: np.ndarray) -> str | None:
    """An MLP's unit is a column of one matrix and a row of the other, and in a trained model their sizes go together.

    The wrong order swaps neighbouring columns but no rows, which ends that. Without any link, units x r^2 is a
    chi-squared variable with one degree of freedom.
    """
    squares = np.square(codes, dtype=np.uint8, casting="unsafe")
    evidence, layers = np.zeros(2), 0
    for name, up in tensors.items():
        down = tensors.get(f"{match[1]}{_DOWN[match[2]]}.weight") if (match := _UP.fullmatch(name)) else None
        if down is None or len(up.shape) != 2 or up.shape != down.shape[::-1] or layers == _SAMPLED_LAYERS:
            continue
        wide, tall = (up, down) if up.shape[1] > up.shape[0] else (down, up)
        units = min(wide.shape[1], 4096) // 2 * 2
        if not wide.packed or wide.shape[1] % 2 or units < 16:
            continue
        columns = np.sqrt(squares[wide.rows(0, 1024)[:, :units]].mean(axis=0))
        rows = np.sqrt(squares[tall.rows(0, units)].mean(axis=1))
        if columns.std() > 0 and rows.std() > 0:
            swapped = columns.reshape(-1, 2)[:, ::-1].ravel()
            evidence += [units * np.corrcoef(each, rows)[0, 1] ** 2 for each in (columns, swapped)]
            layers += 1
    if evidence.max() < max(3 * evidence.min(), 25 + 4 * layers):
        return None
    return "high" if evidence.argmax() else "low"
