"""Checkpoints with an int4_metadata.json: one scale a tensor, and weight = code x scale.

The map does not say how the codes are stored, so that is detected from their values.
"""

import logging
import math
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from npgpt.checkpoints.folder import FolderSource, Tensors
from npgpt.checkpoints.maps import Int4Entry, parse_int4_map
from npgpt.checkpoints.source import Listed, Listing, Rename
from npgpt.checkpoints.store import CONFIG, Store
from npgpt.checkpoints.tensor import LazyTensor
from npgpt.errors import BadCheckpoint
from npgpt.system.arrays import ceil_div
from npgpt.system.files import read_json
from npgpt.weights.format import FORMATS, to_float32
from npgpt.weights.matrix import Codes

logger = logging.getLogger(__name__)

_NIBBLES = np.arange(16, dtype=np.int8)
_ENCODINGS = {  # the code that each nibble stands for
    "two's complement": (_NIBBLES ^ 8) - 8,
    "offset by 8": _NIBBLES - 8,
    "offset by 7": _NIBBLES - 7,
}
_SAMPLE = 1 << 20  # codes of one tensor
_SAMPLED_LAYERS = 12
_UP = re.compile(r"(.*mlp\.)(c_fc|fc_in|dense_h_to_4h|up_proj)\.weight")
_DOWN = {"c_fc": "c_proj", "fc_in": "fc_out", "dense_h_to_4h": "dense_4h_to_h", "up_proj": "down_proj"}


class _StoredCodes:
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
            raise BadCheckpoint(
                f"{stored.file}: tensor {name!r:.200} is {stored.dtype} {list(stored.shape)}, which is neither its "
                f"{list(shape)} codes nor those packed two to a byte along the last axis"
            )

    def rows(self, start: int, stop: int, high_first: bool = False) -> np.ndarray:
        """Read nibbles as uint8 from 0 to 15, [rows, codes of a row]."""
        wanted = range(self.shape[0])[start:stop]
        first, count = wanted.start * self._row, len(wanted) * self._row
        if self.packed:
            pairs = self._elements(first // 2, ceil_div(first + count, 2)).view(np.uint8)
            halves = [pairs >> 4, pairs & 15] if high_first else [pairs & 15, pairs >> 4]
            nibbles = np.stack(halves, axis=1).reshape(-1)[first % 2 :][:count]
        else:
            values = self._elements(first, first + count)
            values = to_float32(values) if self.stored.dtype == "bfloat16" else values
            if not _are_codes(values):
                raise BadCheckpoint(
                    f"{self.stored.file}: tensor {self.name!r:.200} has values that four bits can't hold"
                )
            nibbles = values.astype(np.int8).view(np.uint8) & 15
        return nibbles.reshape(len(wanted), self._row)[:, : math.prod(self.shape[1:])]

    def integers(self, encoding: np.ndarray, high_first: bool, start: int, stop: int) -> np.ndarray:
        codes = encoding[self.rows(start, stop, high_first)]
        if codes.max(initial=0) > 7:
            raise BadCheckpoint(f"{self.stored.file}: tensor {self.name!r:.200} is not encoded as the others are")
        return codes.reshape(len(codes), *self.shape[1:])

    def sample(self) -> np.ndarray:
        return self.rows(0, max(1, _SAMPLE // self._row))

    def _elements(self, start: int, stop: int) -> np.ndarray:
        row = math.prod(self.stored.shape[1:])
        return self.stored.rows(start // row, ceil_div(stop, row)).reshape(-1)[start % row :][: stop - start]


def _are_codes(values: np.ndarray) -> bool:
    in_range = values.min(initial=0) >= -8 and values.max(initial=0) <= 15
    return bool(in_range and (values.dtype.kind != "f" or (values == values.round()).all()))


def _detect_scheme(tensors: Mapping[str, _StoredCodes], nibble_order: str | None) -> tuple[np.ndarray, bool]:
    """Return the code that each nibble stands for, and whether a byte's high half comes first."""
    encoding = _detect_encoding(tensors)
    if nibble_order is None and any(each.packed for each in tensors.values()):
        nibble_order = _detect_nibble_order(tensors, _ENCODINGS[encoding])
        if nibble_order is None:
            logger.warning(
                "these INT4 weights don't show which half of a byte comes first; taking the low half. "
                "If the output is nonsense, pass --nibble-order high"
            )
    logger.info("INT4 codes: %s, nibble order %s", encoding, nibble_order or "low")
    return _ENCODINGS[encoding], nibble_order == "high"


def _detect_encoding(tensors: Mapping[str, _StoredCodes]) -> str:
    """Choose the encoding that fits best: codes run from -7 to 7, so one nibble is unused, and crowd around zero."""
    largest = sorted(tensors.values(), key=lambda each: -math.prod(each.shape))[:16]
    counts = np.zeros(16, np.int64)
    for each in largest:
        sample = each.sample()
        sample = sample[:-1, :-1] if each.packed and each.shape[-1] % 2 else sample  # the rest may be padding
        counts += np.bincount(sample.ravel(), minlength=16)

    def misfit(name: str) -> tuple[bool, int]:
        sizes = np.abs(_ENCODINGS[name])
        return bool(counts[sizes == 8].any()), int(counts @ sizes)

    return min(_ENCODINGS, key=misfit)


def _detect_nibble_order(tensors: Mapping[str, _StoredCodes], codes: np.ndarray) -> str | None:
    """Find which half of a byte comes first, or return None if the weights don't show it.

    An MLP's unit is a column of one matrix and a row of the other, and in a trained model their sizes go together.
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


class Int4Source(FolderSource):
    def __init__(self, name: str, store: Store, weights: list[str], map_name: str, nibble_order: str | None) -> None:
        self._map = store.folder / map_name
        self._entries = parse_int4_map(read_json(self._map), self._map)
        self._nibble_order = nibble_order
        self._scheme: tuple[np.ndarray, bool] | None = None
        is_bare_xtts = CONFIG not in store.sizes and "mel_head.weight" in self._entries
        super().__init__(name, store, weights, self._xtts_config() if is_bare_xtts else None)
        self._described_by.append(map_name)

    def _xtts_config(self) -> dict[str, Any]:
        match [self._entries.get(f"gpt.{name}.weight") for name in ("wte", "wpe.emb")]:
            case [Int4Entry(_, (codes, width)), Int4Entry(_, (positions, _))]:
                layers = {match[1] for name in self._entries if (match := re.match(r"gpt\.h\.(\d+)\.", name))}
                return {
                    "model_type": "xtts",
                    "num_hidden_layers": len(layers),
                    "hidden_size": width,
                    "num_audio_tokens": codes,
                    "max_audio_tokens": positions - 3,
                }
        raise BadCheckpoint(f"{self._map} lacks the matrix gpt.wte.weight or gpt.wpe.emb.weight")

    def fingerprint(self) -> str:
        return f"{super().fingerprint()}-{self._nibble_order or 'detected'}"

    def listing(self, rename: Rename = dict) -> Listing:
        listing = super().listing(rename)
        for name, entry in self._entries.items():
            listing.tensors[name] = Listed(listing.tensors.get(name, Listed("")).file, entry.shape, entry.dtype)
        return listing

    def tensors(self, progress: bool = False, rename: Rename = dict) -> Tensors:
        tensors = super().tensors(progress)
        coded = self._coded(tensors)
        floats = (tensors[name] for name in self._entries)
        if not coded and all(_are_codes(to_float32(each.rows(0, 16))) for each in floats):  # rounded, but never cast
            coded = {name: _StoredCodes(name, tensors[name], entry.shape) for name, entry in self._entries.items()}
        self._scheme = self._scheme or _detect_scheme(coded, self._nibble_order)
        for name, each in coded.items():
            tensors[name] = _Int4Tensor(each.stored.file, self._entries[name], partial(each.integers, *self._scheme))
        return rename(tensors)

    def _present(self, tensors: Tensors) -> Tensors:
        """Only check them against the map: decoding needs their values, which a listing must not read."""
        self._coded(tensors)
        return tensors

    def _coded(self, tensors: Tensors) -> dict[str, _StoredCodes]:
        """Return the map's tensors that are stored as integers."""
        if missing := [name for name in self._entries if name not in tensors]:
            raise BadCheckpoint(f"{self._map} lists tensor {missing[0]!r:.200}, which {self._weights[0]} lacks")
        return {
            name: _StoredCodes(name, tensors[name], entry.shape)
            for name, entry in self._entries.items()
            if "float" not in tensors[name].dtype or tensors[name].shape != entry.shape
        }


class _Int4Tensor(LazyTensor):
    """`integers(start, stop)` reads a slice of its codes, from -8 to 7."""

    def __init__(self, file: Path, entry: Int4Entry, integers: Callable[[int, int], np.ndarray]) -> None:
        self.file, self.shape, self.dtype, self.gain = file, entry.shape, entry.dtype, entry.scale
        self._integers = integers

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self._integers(start, stop) * np.float32(self.gain)

    def codes(self, start: int, stop: int) -> Codes:
        codes, format = self._integers(start, stop), FORMATS[self.dtype]
        scales = np.ones((len(codes), ceil_div(self.shape[1], format.group)), np.float16)
        return Codes((codes + format.zero_point).view(np.uint8), scales)

    def transposed(self) -> LazyTensor:
        """It keeps its codes, since one scale serves both axes. The first read takes them all."""
        whole = cache(lambda: self._integers(0, self.shape[0]).T)
        entry = Int4Entry(self.gain, self.shape[::-1])
        return _Int4Tensor(self.file, entry, lambda start, stop: np.ascontiguousarray(whole()[start:stop]))
