"""Matches the tensors that a checkpoint has with those that its architecture needs."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from npgpt.architectures.base import Architecture
from npgpt.backends.ops import Linear, RowRange, Vector
from npgpt.backends.stages import weights_used
from npgpt.checkpoints.source import Listed
from npgpt.checkpoints.tensor import LazyTensor
from npgpt.weights.format import FORMATS

Shape = tuple[int, ...]

_BUFFERS = (  # whole name parts: c_attn.bias is a weight
    ".attn.bias",
    ".attn.masked_bias",
    ".attn.causal_mask",
    ".attn.embed_positions",
    ".attention.bias",
    ".attention.masked_bias",
    ".rotary_emb.inv_freq",
)
_OTHER_HEADS = (
    "score.",
    "v_head.",
    "value_head.",
    "reward_head.",
    "classifier.",
    "pre_classifier.",
    "multiple_choice_head.",
    "qa_outputs.",
)
_READABLE = ("float64", *(name for name, format in FORMATS.items() if not format.rotated))
_NAMES_SHOWN = 20


@dataclass
class Binding:
    names: dict[str, str] = field(default_factory=dict)  # ours -> published
    head_copy: str | None = None  # the published name of a tied head that is stored as well
    problems: list[str] = field(default_factory=list)


def shapes_of(weight: Linear | Vector) -> dict[str, Shape]:
    """The published tensors that make up a weight, by our names."""
    if isinstance(weight, Vector):
        bias = {f"{weight.key}.bias": (weight.biases,)} if weight.biases else {}
        return {f"{weight.key}.weight": (weight.width,) if weight.shape is None else weight.shape} | bias
    shapes: dict[str, Shape] = {}
    for name, total in {rows.name: rows.total for rows in weight.ranges}.items():
        shapes[f"{name}.weight"] = (weight.inputs, total) if weight.transposed else (total, weight.inputs)
        if weight.bias:
            shapes[f"{name}.bias"] = (total,)
    return shapes


def placed_ranges(linear: Linear) -> Iterator[tuple[RowRange, int]]:
    """Each of a Linear's ranges, with the output at which it starts."""
    offsets = accumulate((rows.stop - rows.start for rows in linear.ranges), initial=0)
    return zip(linear.ranges, offsets, strict=False)


def expected_shapes(architecture: Architecture) -> dict[str, Shape]:
    return {name: shape for weight in weights_used(architecture) for name, shape in shapes_of(weight).items()}


def count_parameters(architecture: Architecture) -> int:
    return sum(map(math.prod, expected_shapes(architecture).values()))


def our_name(architecture: Architecture, published: str) -> str | None:
    """The architecture's name for a published tensor, or None for one that the network has no use for."""
    name = architecture.rename(published)
    return None if name is None or f".{name}".endswith(_BUFFERS) or name.startswith(_OTHER_HEADS) else name


def spare_heads(published: Iterable[str]) -> list[str]:
    """The tensors of heads that training added, and that nothing here uses. `classify` uses a score head."""
    return [name for name in published if name.startswith(_OTHER_HEADS) and not name.startswith("score.")]


def bind(architecture: Architecture, published: Mapping[str, Shape | None]) -> Binding:
    """Match published names with the architecture's, and list what is wrong. A shape is None where it isn't known."""
    expected, binding = expected_shapes(architecture), Binding()
    names, unexpected = binding.names, []
    for theirs in published:
        if ours := our_name(architecture, theirs):
            if ours in names:
                binding.problems.append(f"tensor {theirs:.200} is a second {names[ours]:.200}")
            names.setdefault(ours, theirs)
    if architecture.output is architecture.tokens:  # either name may stand for both
        for part in ("weight", "bias"):
            tied, head = f"{architecture.tokens.key}.{part}", f"lm_head.{part}"
            if head in names and tied in expected:
                theirs = names.pop(head)
                if names.setdefault(tied, theirs) != theirs:
                    binding.head_copy = theirs

    misshapen = []
    for ours, theirs in names.items():
        shape = published[theirs]
        if ours not in expected:
            unexpected.append(theirs)
        elif shape is not None and tuple(shape) != expected[ours]:
            misshapen.append(f"{theirs} is {list(shape)} but should be {list(expected[ours])}")
    binding.problems += listed("missing tensor", [name for name in expected if name not in names])
    binding.problems += listed("unexpected tensor", unexpected)
    binding.problems += listed("wrong shape", misshapen)
    return binding


def bind_tensors(architecture: Architecture, tensors: Mapping[str, LazyTensor | Listed]) -> Binding:
    expected = expected_shapes(architecture)
    needed = [name for name in tensors if our_name(architecture, name) in expected or not _is_idle_bias(name, tensors)]
    binding = bind(architecture, {name: tensors[name].shape for name in needed})
    types = {name: tensors[name].dtype for name in binding.names.values()}
    odd = [f"{name} is {dtype}" for name, dtype in types.items() if dtype and dtype not in _READABLE]
    binding.problems += listed("unusable type", odd)
    return binding


def _is_idle_bias(name: str, tensors: Mapping[str, LazyTensor | Listed]) -> bool:
    """AutoGPTQ gave every matrix a bias, of zeros if it had none. One that is only listed is taken to be so."""
    bias, weight = tensors[name], tensors.get(name.removesuffix(".bias") + ".weight")
    if weight is None or not name.endswith(".bias") or name.startswith("lm_head"):
        return False
    if isinstance(bias, Listed):
        return weight.dtype in FORMATS and FORMATS[weight.dtype].coded
    return len(bias.shape) == 1 and not bias.read().any()


def listed(kind: str, items: Sequence[str]) -> Iterable[str]:
    """One line for all problems of a kind."""
    if items:
        more = f" and {len(items) - _NAMES_SHOWN} more" if len(items) > _NAMES_SHOWN else ""
        yield f"{kind}{'s' * (len(items) > 1)}: {', '.join(item[:300] for item in items[:_NAMES_SHOWN])}{more}"
