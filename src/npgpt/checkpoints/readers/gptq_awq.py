"""GPTQ, AWQ and compressed-tensors checkpoints, which pack a matrix's integer codes into 32-bit words.

In each, weight = scale x (code - zero), with a scale and a zero for each output and group of inputs. They differ in
their tensors' names, and in which way they pack. N is outputs, K inputs and G groups; a word's lowest bits come first.

                    codes                   scales    zeros                   each input's group
GPTQ                qweight [K packed, N]   [G, N]    qzeros [G, N packed]    g_idx
AWQ                 qweight [K, N packed]   [G, N]    qzeros [G, N packed]
compressed-tensors  [N, K packed]           [N, G]    [N packed, G]           weight_g_idx
"""

import logging
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from npgpt.checkpoints.identity import check_unchanged
from npgpt.checkpoints.tensor import FileTensor, LazyTensor, numpy_type
from npgpt.errors import BadCheckpoint
from npgpt.system.arrays import ceil_div
from npgpt.system.caching import cached_property
from npgpt.system.files import reading
from npgpt.weights.format import FLOAT_TYPES, FORMATS, all_finite, grouped_format, to_float32
from npgpt.weights.matrix import Codes, InputMap

logger = logging.getLogger(__name__)

SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # as older programs kept them

_GPTQ_BITS = (2, 3, 4, 8)
_KERNEL_GROUPS = (128, 64, 32)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight consecutive outputs in their word
_AWQ_ACTIVATIONS = ("act", "gelu_impl")
_AFTER_ACTIVATION = ("c_proj", "dense_4h_to_h", "fc_out")
_PLAIN_WORDS = {"pack_dtype": ("int32",), "rotation": (), "adapter": ()}
_SUPPORTED: dict[str, dict[str, tuple[Any, ...]]] = {  # besides null, or leaving the setting out
    "gptq": {
        "bits": _GPTQ_BITS,
        "checkpoint_format": ("gptq", "gptq_v2"),
        "format": ("gptq", "gptq_v2"),
        "is_marlin_format": (False,),
        **_PLAIN_WORDS,
    },
    "awq": {
        "bits": (4,),
        "w_bit": (4,),
        **dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm", "GEMM")),
        "zero_point": (True,),
        **_PLAIN_WORDS,
    },
    "compressed-tensors": {
        "format": ("pack-quantized", "mixed-precision"),
        "quantization_status": ("compressed", "frozen"),
        "transform_config": ({},),
        "kv_cache_scheme": (),
    },
}
_SUPPORTED_GROUP = {"format": ("pack-quantized",), "input_activations": (), "output_activations": ()}
_SUPPORTED_WEIGHTS = {"type": ("int",), "num_bits": (4, 8), "strategy": ("group", "channel"), "dynamic": (False,)}


class Scheme(NamedTuple):
    bits: int
    group: int  # inputs that share a scale; 0 for a whole row
    symmetric: bool = False  # whether every zero is the middle code


class Packing(NamedTuple):
    """A checkpoint's quantization_config, checked."""

    method: str
    schemes: tuple[Scheme, ...]  # GPTQ's `dynamic` may add others, which the tensors' shapes tell
    zeros_less_one: bool = False  # GPTQ's first format

    def __str__(self) -> str:
        schemes = (
            f"{bits} bits in {f'groups of {group}' if group else 'whole rows'}" for bits, group, _ in self.schemes
        )
        return f"{self.method}, {' and '.join(dict.fromkeys(schemes))}"

    def present(self, stored: Mapping[str, LazyTensor], conv1d: bool) -> dict[str, LazyTensor]:
        """Replace each packed module's tensors by its weight. With `conv1d`, those of blocks are [inputs, outputs]."""
        kind, tensors = _KINDS[self.method], dict(stored)
        modules = [name.rpartition(".")[0] for name in stored if name.endswith(f".{kind.parts[0]}")]
        for module in modules:
            if f"{module}.weight" in stored:
                raise BadCheckpoint(f"{stored[f'{module}.weight'].file} holds {module:.200} both packed and unpacked")
            parts = {part: tensors.pop(name) for part in kind.parts if (name := f"{module}.{part}") in tensors}
            parent, _, last = module.rpartition(".")
            for name in (f"{parent}.{activation}.scales" for activation in _AWQ_ACTIVATIONS):
                if kind is AWQMatrix and last in _AFTER_ACTIVATION and name in tensors:
                    parts["activation's scales"] = tensors.pop(name)
            matrix = kind(module, parts, self)
            tensors[f"{module}.weight"] = matrix.transposed() if conv1d and parent else matrix
        return tensors


def parse_packing(settings: Any, model: str) -> Packing:
    """Check a quantization_config, and refuse by name whatever would be read wrongly."""

    def refusal(cause: str) -> BadCheckpoint:
        return BadCheckpoint(
            f"{model}: its quantization_config {cause}. npgpt reads GPTQ at 2, 3, 4 and 8 bits, AWQ's gemm layout and "
            "compressed-tensors' pack-quantized; else use the unquantised model with --quant, or a GGUF file"
        )

    def checked(values: Any, supported: Mapping[str, tuple[Any, ...]]) -> Mapping[str, Any]:
        if not isinstance(values, Mapping):
            raise refusal(f"has {values!r:.80} where an object must be")
        for key, choices in supported.items():
            if values.get(key) not in (None, *choices):
                raise refusal(f"sets {key} to {values[key]!r:.80}")
        return values

    def scheme(bits: Any, group: Any, symmetric: Any = False) -> Scheme:
        if type(bits) is not int or type(group) is not int or group < -1:
            raise refusal(f"has {bits!r:.20} bits in groups of {group!r:.20}")
        if group > 0 and group % _KERNEL_GROUPS[-1]:
            logger.warning("%s: no integer kernel takes groups of %d, so its weights are held in float32", model, group)
        return Scheme(bits, max(group, 0), symmetric is True)

    method = checked(settings, {}).get("quant_method")
    if not isinstance(method, str) or method not in _SUPPORTED:
        raise refusal(f"has the method {method!r:.40}")
    checked(settings, _SUPPORTED[method])
    if method != "compressed-tensors":
        symmetric = method == "gptq" and not settings.get("dynamic") and settings.get("sym")
        only = scheme(settings.get("bits", 4), settings.get("group_size", settings.get("q_group_size", -1)), symmetric)
        is_v2 = "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format"))
        return Packing(method, (only,), zeros_less_one=method == "gptq" and not is_v2)
    checked(settings.get("sparsity_config") or {}, {"format": ("dense",)})
    groups = [checked(group, _SUPPORTED_GROUP) for group in checked(settings.get("config_groups"), {}).values()]
    weights = [checked(group.get("weights"), _SUPPORTED_WEIGHTS) for group in groups]
    if not weights:
        raise refusal("has no config_groups")
    schemes = (
        scheme(each.get("num_bits"), each.get("group_size") or 0, each.get("symmetric", True)) for each in weights
    )
    return Packing(method, tuple(schemes))


class PackedMatrix(LazyTensor):
    """One module's matrix, as [outputs, inputs]. Making one checks its tensors' types and shapes."""

    parts: ClassVar[tuple[str, ...]]  # the ends of its tensors' names; the codes and the scales come first

    def __init__(self, module: str, tensors: Mapping[str, LazyTensor], packing: Packing) -> None:
        self._module, self._tensors, self._packing = module, tensors, packing
        self.file = tensors[self.parts[0]].file
        self._group_index: LazyTensor | None = None
        self._divisors: LazyTensor | None = None  # of the inputs
        self.bits = self.group = 0
        self.symmetric = packing.schemes[0].symmetric
        self._open()
        self.dtype = self._smallest_format()

    @abstractmethod
    def _open(self) -> None:
        """Set `shape`, `bits` and `group`, and `symmetric` if the tensors tell."""

    @abstractmethod
    def _unpack(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Read some outputs' codes [rows, inputs], and their scales and zeros [rows, groups]."""

    def rows(self, start: int, stop: int) -> np.ndarray:
        codes, scales, zeros = self._unpack(start, min(stop, self.shape[0]))
        values: np.ndarray = codes.astype(np.float32)
        values -= zeros.take(self._groups, axis=1)
        values *= to_float32(scales).take(self._groups, axis=1)
        return values if self._divisors is None else values / self._read_divisors(self._divisors)

    def codes(self, start: int, stop: int) -> Codes:
        codes, scales, zeros = self._unpack(start, min(stop, self.shape[0]))
        if self._order is not None:
            codes = codes.take(self._order, axis=1)
        groups = np.arange(0, self.shape[1], FORMATS[self.dtype].group) // self.group  # ours may be smaller
        offsets = (zeros - np.uint8(1 << self.bits - 1)).view(np.int8)
        if self.symmetric and offsets.any():
            raise self._damaged("its config says that it is symmetric, but its zeros are not all the middle code")
        return Codes(codes, scales.take(groups, axis=1), zeros=None if self.symmetric else offsets.take(groups, axis=1))

    @cached_property
    def input_map(self) -> InputMap | None:  # type: ignore[override]
        if self._order is None and self._divisors is None:
            return None
        inputs = self.shape[1]
        order = range(inputs) if self._order is None else self._order.tolist()
        scale = [1.0] * inputs if self._divisors is None else (1 / self._read_divisors(self._divisors)).tolist()
        return InputMap(tuple(order), tuple(scale))

    def _smallest_format(self) -> str:
        """A format's groups must each lie within one of this matrix's."""
        scale_type, whole_row = self._tensors[self.parts[1]].dtype, self.group == self.shape[1]
        sizes = [size for size in _KERNEL_GROUPS if whole_row or self.group % size == 0]
        formats = [grouped_format(self.bits, size, scale_type, zeros=not self.symmetric) for size in sizes]
        return min(formats, key=lambda format: format.nbytes(*self.shape)).name if formats else "float32"

    def _read_divisors(self, tensor: LazyTensor) -> np.ndarray:
        divisors = to_float32(tensor.read())
        if not all_finite(divisors) or np.abs(divisors).min() < 1e-30:
            raise self._damaged("its activation's scales hold a zero, NaN or infinity")
        return divisors

    @cached_property
    def _order(self) -> np.ndarray | None:
        """The inputs by group, if that is not how they come."""
        return np.argsort(self._groups, kind="stable") if (np.diff(self._groups) < 0).any() else None

    @cached_property
    def _groups(self) -> np.ndarray:
        """Each input's group. With `desc_act`, a group's inputs are scattered."""
        in_order = np.arange(self.shape[1]) // self.group
        if self._group_index is None:
            return in_order
        groups = self._group_index.read()
        if not np.array_equal(np.sort(groups), in_order):
            raise self._damaged(f"its g_idx does not put its inputs in groups of {self.group}")
        return groups

    def _part(self, part: str, dtypes: Any, *shape: int | None) -> LazyTensor:
        """One of the module's tensors, checked. None in `shape` stands for any size but 0."""
        tensor = self._tensors.get(part)
        if tensor is None:
            raise self._damaged(f"it has no {part}")
        sizes = zip(tensor.shape, shape, strict=False)
        fits = len(tensor.shape) == len(shape) and all(found and needed in (None, found) for found, needed in sizes)
        if tensor.dtype not in dtypes or not fits:
            needed = f"{' or '.join(dtypes)} [{', '.join(str(size or 'any') for size in shape)}]"
            raise self._damaged(f"its {part} is {tensor.dtype} {list(tensor.shape)}, and should be {needed}")
        return tensor

    def _words(self, count: int) -> int:
        return ceil_div(count * self.bits, 32)

    def _find_group(self, groups: int) -> int:
        """The size of group that gives this many, which is the config's unless a module has its own."""
        inputs = self.shape[1]
        for size in (*(scheme.group for scheme in self._packing.schemes), inputs // groups):
            if size and ceil_div(inputs, size) == groups:
                return min(size, inputs)
        raise self._damaged(f"its {inputs} inputs don't make {groups} groups")

    def _damaged(self, cause: str) -> BadCheckpoint:
        return BadCheckpoint(f"{self.file}: {self._module:.200} is no matrix of {self._packing}: {cause}")


class GPTQMatrix(PackedMatrix):
    parts = ("qweight", "scales", "qzeros", "g_idx")

    def _open(self) -> None:
        words, outputs = self._part("qweight", _WORDS, None, None).shape
        groups = self._part("scales", FLOAT_TYPES, None, outputs).shape[0]
        self.bits = self._packing.schemes[0].bits
        inputs = words * 32 // self.bits
        if "g_idx" in self._tensors:
            self._group_index = self._part("g_idx", _INDICES, None)
            inputs = self._group_index.shape[0]
            if self._words(inputs) != words:  # this module has a width of its own
                self.bits = words * 32 // inputs
            if self.bits not in _GPTQ_BITS or self._words(inputs) != words:
                raise self._damaged(f"its qweight and g_idx give {words * 32 / inputs:.3g} bits, and not 2, 3, 4 or 8")
        self._part("qzeros", _WORDS, groups, self._words(outputs))
        self.shape = outputs, inputs
        self.group = self._find_group(groups)

    def _unpack(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        codes = _split(_columns(self._tensors["qweight"], start, stop).T, self.bits)[:, : self.shape[1]]
        first, last, wanted = _word_range(self.bits, start, stop)
        words = _columns(self._tensors["qzeros"], first, last)
        if not self._packing.zeros_less_one:
            zeros = _split(words, self.bits)
        elif self.bits == 3:
            zeros = (_split(words, 3) + 1) & 7
        else:  # the ones were taken from a whole word, so a zero of 0 borrowed from its neighbour
            zeros = _split(words + np.int32(0xFFFFFFFF // (2**self.bits - 1)), self.bits)
        return codes, _columns(self._tensors["scales"], start, stop).T, zeros[:, wanted].T


class AWQMatrix(PackedMatrix):
    parts = ("qweight", "scales", "qzeros")

    def _open(self) -> None:
        inputs, words = self._part("qweight", _WORDS, None, None).shape
        groups = self._part("scales", FLOAT_TYPES, None, 8 * words).shape[0]
        self._part("qzeros", _WORDS, groups, words)
        if "activation's scales" in self._tensors:
            self._divisors = self._part("activation's scales", FLOAT_TYPES, inputs)
        self.shape, self.bits = (8 * words, inputs), 4
        self.group = self._find_group(groups)

    def _unpack(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        first, last, wanted = _word_range(4, start, stop)
        shifts = 4 * np.array(_AWQ_PLACES, np.int32)[:, None]

        def unpack(part: str) -> np.ndarray:
            words = _columns(self._tensors[part], first, last)
            codes = np.ascontiguousarray(words.T)[:, None] >> shifts & 15
            return codes.astype(np.uint8).reshape(-1, len(words))[wanted]

        return unpack("qweight"), _columns(self._tensors["scales"], start, stop).T, unpack("qzeros")


class CompressedMatrix(PackedMatrix):
    parts = ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape")

    def _open(self) -> None:
        outputs, words = self._part("weight_packed", _WORDS, None, None).shape
        groups = self._part("weight_scale", FLOAT_TYPES, outputs, None).shape[1]
        shape, schemes = self._part("weight_shape", _INDICES, 2), self._packing.schemes
        inputs = int(shape.read()[1]) if shape.file.exists() else words * 32 // schemes[0].bits  # not downloaded yet
        fitting = [scheme for scheme in schemes if ceil_div(inputs * scheme.bits, 32) == words]
        if not fitting:
            raise self._damaged(f"its weight_shape gives {inputs} inputs, which don't fill {words} words")
        self.shape, self.bits = (outputs, inputs), fitting[0].bits
        self.group = self._find_group(groups)
        self.symmetric = "weight_zero_point" not in self._tensors and any(scheme.symmetric for scheme in fitting)
        if not self.symmetric:
            self._part("weight_zero_point", _WORDS, self._words(outputs), groups)
        if "weight_g_idx" in self._tensors:
            self._group_index = self._part("weight_g_idx", _INDICES, inputs)

    def _unpack(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        codes = _split(self._tensors["weight_packed"].rows(start, stop), self.bits)[:, : self.shape[1]]
        scales = self._tensors["weight_scale"].rows(start, stop)
        if self.symmetric:
            return codes, scales, np.full(scales.shape, 1 << self.bits - 1, np.uint8)
        first, last, wanted = _word_range(self.bits, start, stop)
        words = self._tensors["weight_zero_point"].rows(first, last)
        return codes, scales, _split(words.T, self.bits)[:, wanted].T


_KINDS: dict[str, type[PackedMatrix]] = {"gptq": GPTQMatrix, "awq": AWQMatrix, "compressed-tensors": CompressedMatrix}
_WORDS = ("int32",)
_INDICES = ("int32", "int64")


def _split(words: np.ndarray, bits: int) -> np.ndarray:
    """The codes in each row of words, as bytes. A code of 3 bits may lie in two words."""
    values = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return values
    if bits == 4:
        pairs = values.astype("<u2")
        return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    stream = np.unpackbits(values, axis=1, count=8 * values.shape[1] // bits * bits, bitorder="little")
    return np.bitwise_or.reduce([stream[:, place::bits] << place for place in range(bits)])


def _word_range(bits: int, start: int, stop: int) -> tuple[int, int, slice]:
    """The words that hold codes `start` to `stop`, and where those are among all of theirs."""
    runs, skipped = divmod(start, 32)  # 32 codes fill whole words
    return runs * bits, ceil_div(stop * bits, 32), slice(skipped, skipped + stop - start)


def _columns(tensor: LazyTensor, start: int, stop: int) -> np.ndarray:
    """Read some columns of a matrix. Mapping the file for a moment spares reading all the others."""
    if not isinstance(tensor, FileTensor):
        return tensor.read()[:, start:stop]
    with reading(tensor.file, BadCheckpoint) as file:
        try:
            values = np.memmap(file, numpy_type(tensor.dtype), "r", tensor.offset, tensor.shape)
        except ValueError:
            raise BadCheckpoint(f"{tensor.file} was cut short while it was being read") from None
    columns = np.array(values[:, start:stop])
    check_unchanged(tensor.file, tensor.identity)
    return columns
