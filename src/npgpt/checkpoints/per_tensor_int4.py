"""Checkpoints with an int4_metadata.json: one scale a tensor, and weight = code x scale."""

import re
from functools import cached_property
from typing import Any

import numpy as np

from npgpt.checkpoints import layout
from npgpt.checkpoints.folder import FolderSource, Tensors
from npgpt.checkpoints.int4_scheme import Nibbles, Scheme, are_codes, detect
from npgpt.checkpoints.maps import Int4Entry, parse_int4_map
from npgpt.checkpoints.source import Listed, Listing
from npgpt.checkpoints.store import Store
from npgpt.checkpoints.tensor import LazyTensor
from npgpt.errors import NpgptError
from npgpt.system.arrays import ceil_div
from npgpt.system.files import read_json
from npgpt.weights.floats import to_float32
from npgpt.weights.matrix import FORMATS, Codes


class Int4Source(FolderSource):
    def __init__(self, name: str, store: Store, weights: list[str], map_name: str, nibble_order: str | None) -> None:
        self._map = store.folder / map_name
        self._entries = parse_int4_map(read_json(self._map), self._map)
        self._nibble_order = nibble_order
        self._scheme: Scheme | None = None
        super().__init__(name, store, weights)
        self._described_by.append(map_name)

    def _read_config(self) -> dict[str, Any]:
        if layout.CONFIG in self._store.sizes or "mel_head.weight" not in self._entries:
            return super()._read_config()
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
        raise NpgptError(f"{self._map} lacks the matrix gpt.wte.weight or gpt.wpe.emb.weight")

    def fingerprint(self) -> str:
        return f"{super().fingerprint()}-{self._nibble_order or 'detected'}"

    def listing(self) -> Listing:
        listing = super().listing()
        for name, entry in self._entries.items():
            listing.tensors[name] = Listed(listing.tensors.get(name, Listed("")).file, entry.shape, entry.dtype)
        return listing

    def _check(self, tensors: Tensors) -> Tensors:
        self._coded(tensors)
        return tensors

    def _present(self, tensors: Tensors) -> Tensors:
        coded = self._coded(tensors)
        floats = [tensors[name] for name in self._entries if name not in coded]
        if not coded and all(are_codes(to_float32(each.rows(0, 16))) for each in floats):  # rounded, but never cast
            coded = {name: Nibbles(name, tensors[name], entry.shape) for name, entry in self._entries.items()}
        self._scheme = scheme = self._scheme or detect(coded, self._nibble_order)
        return tensors | {name: _Int4(each, scheme, self._entries[name]) for name, each in coded.items()}

    def _coded(self, tensors: Tensors) -> dict[str, Nibbles]:
        """The map's tensors that are stored as integers."""
        if missing := [name for name in self._entries if name not in tensors]:
            raise NpgptError(f"{self._map} lists tensor {missing[0]!r:.200}, which {self._weights[0]} lacks")
        return {
            name: Nibbles(name, tensors[name], entry.shape)
            for name, entry in self._entries.items()
            if "float" not in tensors[name].dtype or tensors[name].shape != entry.shape
        }


class _Int4(LazyTensor):
    def __init__(self, nibbles: Nibbles, scheme: Scheme, entry: Int4Entry) -> None:
        self.file, self.shape, self.dtype, self.gain = nibbles.stored.file, entry.shape, entry.dtype, entry.scale
        self._nibbles, self._scheme = nibbles, scheme

    def integers(self, start: int, stop: int) -> np.ndarray:
        codes = self._scheme.codes[self._nibbles.rows(start, stop, self._scheme.high_first)]
        if codes.max(initial=0) > 7:
            raise NpgptError(f"{self.file}: tensor {self._nibbles.name!r:.200} is not encoded as the others are")
        return codes.reshape(len(codes), *self.shape[1:])

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self.integers(start, stop) * np.float32(self.gain)

    def codes(self, start: int, stop: int) -> Codes:
        codes = self.integers(start, stop)
        return Codes(codes, np.ones((len(codes), ceil_div(self.shape[1], FORMATS["exact4"].group)), np.float16))

    def transposed(self) -> LazyTensor:
        return _TransposedInt4(self)


class _TransposedInt4(_Int4):
    """One scale serves both axes, so the codes are kept."""

    def __init__(self, original: _Int4) -> None:
        self.file, self.shape, self.dtype, self.gain = original.file, original.shape[::-1], "exact4", original.gain
        self._original = original

    @cached_property
    def _all(self) -> np.ndarray:
        return self._original.integers(0, self.shape[1]).T

    def integers(self, start: int, stop: int) -> np.ndarray:
        return np.ascontiguousarray(self._all[start:stop])

    def transposed(self) -> LazyTensor:
        return self._original
