"""Lays a LoRA adapter over a base model's tensors, whose matrices are then merged as they are read."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from npgpt.architectures import build_architecture
from npgpt.architectures.base import Architecture
from npgpt.backends.stages import matrices_used
from npgpt.binding.adapter_config import check_own_config, with_settings
from npgpt.binding.names import Shape, expected_shapes, listed, our_name, spare_heads
from npgpt.binding.roles import roles
from npgpt.checkpoints.readers.peft import Adapter
from npgpt.checkpoints.source import Listed, Listing
from npgpt.checkpoints.tensor import LazyTensor, Transposed
from npgpt.errors import BadCheckpoint
from npgpt.system.caching import cached_property
from npgpt.weights.format import FLOAT_TYPES, FORMATS, all_finite, to_float32

T = TypeVar("T", LazyTensor, Listed)

HEAD = "lm_head"

_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.(?P<wrapped>base_layer|original_module|modules_to_save))?"
    r"\.(?P<part>weight|bias|lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?)"
)
_ROLES = {
    **dict.fromkeys(("lora_A.weight", "lora_embedding_A"), "a"),
    **dict.fromkeys(("lora_B.weight", "lora_embedding_B"), "b"),
    **dict.fromkeys(("lora_magnitude_vector", "lora_magnitude_vector.weight"), "magnitude"),
    "lora_B.bias": "bias",
}
CODED = {name for name, format in FORMATS.items() if format.unrotated_codes}
_SLAB_VALUES = 1 << 18


class Lora(NamedTuple):
    """What an adapter adds to one module, by its tensors' names: W + scale·B·A, and scale·bias."""

    scale: float
    transposed: bool  # W is stored as [inputs, outputs], as an embedding is
    a: str  # [rank, inputs]
    b: str  # [outputs, rank]
    magnitude: str | None = None  # DoRA's: the length to which each output's weights are then scaled
    bias: str | None = None


class Adaptation:
    """An adapter, fitted to a base. Making one checks each of its tensors against the base's config and `network`."""

    def __init__(self, adapter: Adapter, base_name: str, config: Mapping[str, Any], network: Architecture) -> None:
        self.source, self._base_name, self._network = adapter, base_name, network
        self._tables = f"{network.tokens.key}.weight", f"{HEAD}.weight"
        self._base_tied = network.output is network.tokens

        # By our names: of tensors in the first two, and of modules in the last.
        self._reloaded: dict[str, str] = {}  # the base's own tensors, resized or trained; a tied pair shares them
        self._saved: dict[str, str] = {}  # trained copies of modules
        self.loras: dict[str, Lora] = {}
        self.heads: dict[str, str] = {}  # a classifier's tensors and the like, by their published names
        shapes = _shapes(adapter)
        factors = self._sort_tensors(shapes)

        replaced = self._reloaded | self._saved
        tables = [shapes[replaced[name]] for name in self._tables if name in replaced]
        vocab = tables[0][0] if tables and len(tables[0]) == 2 else network.dims.vocab
        untied = build_architecture(with_settings(config, vocab_size=vocab, tie_word_embeddings=False))
        self._check(untied, shapes, factors)
        check_own_config(adapter, base_name, config)

        self.config = config if vocab == network.dims.vocab else with_settings(config, vocab_size=vocab)
        self._unties = self._base_tied and self._changes_one_table()
        if self._unties:
            self.config = with_settings(self.config, tie_word_embeddings=False)

    def _sort_tensors(self, shapes: Mapping[str, Shape]) -> dict[str, dict[str, str]]:
        """Note the tensors that replace the base's. Return the others' names, by PEFT's module and by role."""
        factors = defaultdict[str, dict[str, str]](dict)
        for name in shapes:
            if not (match := _NAME.fullmatch(name.replace(".default", ""))):
                raise BadCheckpoint(
                    f"the adapter {self.source.name} has tensor {name!r:.200}, of no kind that LoRA has"
                )
            module, wrapped, part = match.group("module", "wrapped", "part")
            ours = our_name(self._network, f"{module}.{part}")
            if module == "score" or spare_heads([f"{module}.{part}"]):
                if part in _ROLES:
                    raise BadCheckpoint(
                        f"the adapter {self.source.name} has a LoRA on {module:.200}, which it must save whole"
                    )
                if wrapped != "original_module":
                    self.heads[f"{module}.{part}"] = name
            elif ours is None:
                continue
            elif part in _ROLES:
                factors[module][_ROLES[part]] = name
            elif wrapped == "modules_to_save" or (wrapped is None and self.source.saves(module)):
                self._saved[ours] = name
            else:
                self._reloaded[ours] = name
        return factors

    def _check(self, untied: Architecture, shapes: Mapping[str, Shape], factors: dict[str, dict[str, str]]) -> None:
        """Check that each tensor has a place in the base and the right shape for it, and fill in `loras`."""
        expected = expected_shapes(untied)
        wanted = {name: expected.get(ours) for kind in (self._reloaded, self._saved) for ours, name in kind.items()}
        transposed = {rows.name for each in matrices_used(untied) if each.transposed for rows in each.ranges}
        transposed |= roles(untied).tables
        needed = ("a", "b", "magnitude") if self.source.config.get("use_dora") else ("a", "b")
        incomplete = [module for module, names in factors.items() if names.keys() - {"bias"} != set(needed)]
        for module, names in factors.items():
            ours = str(our_name(untied, f"{module}.weight")).removesuffix(".weight")
            shape = expected.get(f"{ours}.weight", ())
            if len(shape) != 2 or ("bias" in names and f"{ours}.bias" not in expected):
                wanted |= dict.fromkeys(names.values())
            elif module not in incomplete:
                outputs, inputs = shape[::-1] if ours in transposed else shape
                rank = max((1, *shapes[names["a"]][:1]))
                sizes = {"a": (rank, inputs), "b": (outputs, rank), "magnitude": (outputs,), "bias": (outputs,)}
                wanted |= {name: sizes[role] for role, name in names.items()}
                self.loras[ours] = Lora(self.source.scale(module, rank), ours in transposed, **names)
        misshapen = [
            f"{name} is {list(shapes[name])} but should be {list(shape)}"
            for name, shape in wanted.items()
            if shape not in (None, shapes[name])
        ]
        problems = [
            *listed("unexpected tensor", [name for name, shape in wanted.items() if shape is None]),
            *listed("wrong shape", misshapen),
            *listed("incomplete module", [f"{each} needs exactly {', '.join(needed)}" for each in incomplete]),
        ]
        if problems or not (wanted or self.heads):
            found = "\n  ".join(problems or ["it has no tensor for this model"])
            raise BadCheckpoint(f"the adapter {self.source.name} doesn't fit {self._base_name}:\n  {found}")

    def _changes_one_table(self) -> bool:
        """Whether the embedding and the head were trained apart."""
        apart = () if self.source.config.get("ensure_weight_tying") else self._saved
        return any(name in apart or name.removesuffix(".weight") in self.loras for name in self._tables)

    def merge(self, base: Mapping[str, LazyTensor], progress: bool = False) -> dict[str, LazyTensor]:
        """The base's tensors, with the adapter's merged into them or in their place."""
        own = self.source.tensors(progress)
        return self._combine(base, own, lambda tensor, lora: merged(tensor, lora, own))

    def replacements(self, own: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Those of the adapter's `own` tensors that are new or replace one of the base's whole, by our names."""
        return self._combine({}, own, lambda tensor, _: tensor)

    def listing(self, base: Listing, quantised: bool) -> Listing:
        own = self.source.listing()
        tensors = base.tensors

        def merge(each: Listed, _: Lora) -> Listed:
            return each if each.dtype in CODED else each._replace(dtype="float32")

        if tensors and not quantised:
            tensors = self._combine(tensors, own.tensors, merge)
        return Listing(tensors, base.problems + own.problems, base.weight_bytes + own.weight_bytes)

    def _combine(self, base: Mapping[str, T], own: Mapping[str, T], merge: Callable[[T, Lora], T]) -> dict[str, T]:
        """Lay the adapter's tensors over the base's. What the base lacks is left for binding to report."""
        published = {ours: name for name in base if (ours := our_name(self._network, name))}
        tensors = {ours: base[name] for ours, name in published.items()}
        reloaded = {ours: own[name] for ours, name in self._reloaded.items()}
        saved = {ours: own[name] for ours, name in self._saved.items()}
        if self._unties:
            tensors, reloaded = self._with_both_tables(tensors), self._with_both_tables(reloaded)
        tensors |= reloaded | saved
        if self._base_tied and not self._unties:
            tokens, head = self._tables
            if tables := [kind[name] for kind in (saved, reloaded) for name in self._tables if name in kind]:
                tensors[tokens] = tables[0]
                tensors.pop(head, None)
        for module, lora in self.loras.items():
            for name in (f"{module}.weight", f"{module}.bias")[: 2 if lora.bias else 1]:
                if name in tensors:
                    tensors[name] = merge(tensors[name], lora)
        unbound = {name: base[name] for name in base.keys() - published.values()}
        heads = {theirs: own[name] for theirs, name in self.heads.items()}
        return {published.get(ours, ours): tensor for ours, tensor in tensors.items()} | unbound | heads

    def _with_both_tables(self, tensors: dict[str, T]) -> dict[str, T]:
        """Let either of a tied pair stand for the other."""
        found = [tensors[name] for name in self._tables if name in tensors]
        return dict.fromkeys(self._tables, found[0]) | tensors if found else tensors


class Merged(LazyTensor):
    """A matrix plus a low-rank product, or a bias plus the adapter's, in float32."""

    dtype = "float32"

    def __init__(self, base: LazyTensor, lora: Lora, own: Mapping[str, LazyTensor]) -> None:
        self.file, self.shape = base.file, base.shape
        self._base, self._lora, self._own = base, lora, own

    def rows(self, start: int, stop: int) -> np.ndarray:
        if len(self.shape) == 1:
            added = np.float32(self._lora.scale) * read_checked(self._own, str(self._lora.bias))
            return to_float32(self._base.rows(start, stop)) + added[start:stop]
        values = self._sum(start, stop)
        if self._lora.magnitude and self._lora.transposed:
            values *= self._column_gains
        elif self._lora.magnitude:
            values *= dora_gains(self._magnitude[start:stop], np.square(values).sum(1))[:, None]
        return values

    def _sum(self, start: int, stop: int) -> np.ndarray:
        left, right = self._factors
        values: np.ndarray = left[start:stop] @ right
        values += to_float32(self._base.rows(start, stop))
        return values

    @cached_property
    def _factors(self) -> tuple[np.ndarray, np.ndarray]:
        a = read_checked(self._own, self._lora.a)
        b = read_checked(self._own, self._lora.b) * np.float32(self._lora.scale)
        return (a.T, b.T) if self._lora.transposed else (b, a)

    @cached_property
    def _magnitude(self) -> np.ndarray:
        return read_checked(self._own, str(self._lora.magnitude))

    @cached_property
    def _column_gains(self) -> np.ndarray:
        """An output is a column here, so its length takes a pass over all the rows."""
        step = max(1, _SLAB_VALUES // self.shape[1])
        slabs = (self._sum(start, min(start + step, self.shape[0])) for start in range(0, self.shape[0], step))
        return dora_gains(self._magnitude, np.sum([np.square(slab).sum(0, np.float64) for slab in slabs], 0))


def merged(base: LazyTensor, lora: Lora, own: Mapping[str, LazyTensor]) -> LazyTensor:
    """Merge in the order in which the values lie in their file, which needs no whole matrix in memory."""
    if not base.coded and "float" not in base.dtype:
        return base  # binding refuses it by name
    if isinstance(base, Transposed):
        return Merged(base.transposed(), lora._replace(transposed=not lora.transposed), own).transposed()
    return Merged(base, lora, own)


def dora_gains(magnitude: np.ndarray, squared_lengths: np.ndarray) -> np.ndarray:
    """What each output's weights are multiplied by to have this magnitude. Zeros stay zeros."""
    lengths = np.sqrt(squared_lengths)
    return (magnitude / np.where(lengths, lengths, 1)).astype(np.float32)


def read_checked(tensors: Mapping[str, LazyTensor], name: str) -> np.ndarray:
    """Read one of an adapter's tensors as float32."""
    tensor = tensors[name]
    if tensor.dtype not in FLOAT_TYPES:
        raise BadCheckpoint(f"tensor {name} in {tensor.file} is {tensor.dtype}; it must be {' or '.join(FLOAT_TYPES)}")
    if not all_finite(values := tensor.read()):
        raise BadCheckpoint(
            f"tensor {name} in {tensor.file} holds NaN or infinite values: it is damaged, or its training diverged"
        )
    return to_float32(values)


def _shapes(adapter: Adapter) -> dict[str, Shape]:
    """The shapes of an adapter's tensors, which are downloaded only if their header can't be read alone."""
    listing = adapter.listing()
    if listing.problems:
        raise BadCheckpoint(listing.problems[0])
    tensors: Mapping[str, Listed | LazyTensor] = listing.tensors or adapter.tensors()
    return {name: tensor.shape or () for name, tensor in tensors.items()}
