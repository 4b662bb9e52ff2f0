"""Tells a model's family from its tensors' names, for maps of weights that come without a config."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

from npgpt.architectures import build_architecture
from npgpt.architectures.base import Architecture
from npgpt.architectures.config import MAX_LAYERS
from npgpt.binding.experts import unstack
from npgpt.binding.names import Binding, Shape, bind, expected_shapes, our_name
from npgpt.checkpoints.source import Listed
from npgpt.errors import BadCheckpoint

Shapes = Mapping[str, Shape | None]

_RW = {"parallel_attn": False, "multi_query": False}
_MIXTURES = "qwen3_moe", "gpt_oss"
_FORMS: list[tuple[str, dict[str, Any]]] = [  # each set of names that a family can have; the first wins a tie
    ("gpt2", {}),  # GPTBigCode has the same names
    ("gpt_neo", {}),
    ("gptj", {}),
    ("codegen", {}),
    *(("gpt_neox", {"attention_bias": bias}) for bias in (True, False)),
    *(("falcon", form | {"bias": bias}) for form in ({"new_decoder_architecture": True}, {}, _RW) for bias in (0, 1)),
    *(
        ("llama", dict(zip(("attention_bias", "mlp_bias", "tie_word_embeddings"), flags, strict=True)))
        for flags in product((False, True), repeat=3)
    ),
    *((family, {"tie_word_embeddings": tied}) for family in ("qwen2", "qwen3", "phi3") for tied in (False, True)),
    *(("qwen3", {"attention_bias": True, "tie_word_embeddings": tied}) for tied in (False, True)),
    *(("phi", {"qk_layernorm": normed}) for normed in (False, True)),
    *(("opt", {"do_layer_norm_before": pre, "enable_bias": bias}) for pre in (True, False) for bias in (True, False)),
    ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 4}),
    *(("bloom", {"tie_word_embeddings": tied}) for tied in (True, False)),
    *(("qwen3_moe", {"attention_bias": bias, "num_key_value_heads": 1}) for bias in (False, True)),
    ("gpt_oss", {"num_key_value_heads": 1}),
    ("gemma3_text", {}),
    ("starcoder2", {"num_key_value_heads": 1}),
    *((family, {"tie_word_embeddings": tied}) for family in ("gemma2", "olmo2") for tied in (False, True)),
    ("xtts", {}),
]
_NEED_CONFIG = {  # a part of a name -> models whose names are too varied to check without their settings
    ".linear_attn.": "Qwen3.5 or Qwen3-Next",
    ".layer_scalar": "Gemma 4",
    ".operator_norm.": "LFM",
    ".shared_mlp.": "Granite 4",
    "embeddings.word_embeddings.": "a BERT-style encoder",
    "embeddings.tok_embeddings.": "ModernBERT",
}


class Recognised(NamedTuple):
    family: str
    architecture: Architecture  # its heads are made up, and so are its other sizes unless `sized`
    sized: bool
    problems: list[str]


def recognise(tensors: Shapes) -> Recognised:
    if kind := next((kind for part, kind in _NEED_CONFIG.items() for name in tensors if part in name), None):
        raise BadCheckpoint(f"its tensors have the names of {kind}, which can be checked only beside a config.json")
    layers = _count_layers(tensors)
    shallow = {name: None for name in tensors if _layer(name) in (None, 0, 1)}  # enough to tell, at any depth
    experts = _experts(tensors, layers)
    forms = [(family, form | experts) for family, form in _FORMS if experts or family not in _MIXTURES]
    family, form = max(forms, key=lambda each: _agreement(_build(each[0], each[1], min(layers, 2), {}), shallow))
    architecture = _build(family, form, layers, {})
    if _agreement(_build(family, form, min(layers, 2), {}), shallow) <= 0:
        raise BadCheckpoint("its tensors have the names of no family that npgpt runs")
    sizes = _sizes(architecture, tensors)
    if sizes and family in ("gpt2", "xtts"):  # the others' shapes depend on their heads
        architecture = _build(family, form, layers, sizes)
        return Recognised(family, architecture, True, bind(architecture, tensors).problems)
    return Recognised(family, architecture, False, _bind_names(architecture, tensors).problems)


def _layer(name: str) -> int | None:
    match = re.search(r"(?:^|\.)(?:h|layers)\.([0-9]{1,9})\.", name)
    return int(match[1]) if match else None


def _count_layers(tensors: Shapes) -> int:
    """A lone tensor past the end is a stray, not a layer."""
    counts = Counter(map(_layer, tensors))
    layers = 1 + max((index for index, count in counts.items() if index is not None and count > 1), default=0)
    if layers > MAX_LAYERS:
        raise BadCheckpoint(f"it has {layers} layers; npgpt runs at most {MAX_LAYERS}")
    return layers


def _experts(tensors: Shapes, layers: int) -> dict[str, Any]:
    """The settings of a mixture that its names give away. Experts that are stacked count as one."""
    found = {name: match for name in tensors if (match := re.search(r"\.experts\.([0-9]{1,9}\b)?", name))}
    if not found:
        return {}
    return {
        "num_experts": 1 + max(int(match[1] or 0) for match in found.values()),
        "num_experts_per_tok": 1,
        "mlp_only_layers": sorted(set(range(layers)) - set(map(_layer, found))),
    }


def _bind_names(architecture: Architecture, tensors: Shapes) -> Binding:
    return bind(architecture, dict.fromkeys(unstack(architecture, dict.fromkeys(tensors, Listed("")))))


def _build(family: str, form: Mapping[str, Any], layers: int, sizes: Mapping[str, int]) -> Architecture:
    made_up = {"hidden_size": 256, "num_attention_heads": 1 if sizes else 4, "vocab_size": 4, "intermediate_size": 4}
    depth = {"num_hidden_layers": layers, "attention_types": [[["global"], layers]]}
    return build_architecture({"model_type": family, **made_up, **depth, **form, **sizes})


def _agreement(architecture: Architecture, tensors: Shapes) -> int:
    """Points for the architecture's tensors that are there, less those missing and those left over."""
    found, expected = _bind_names(architecture, tensors).names.keys(), expected_shapes(architecture).keys()
    return 2 * len(found & expected) - len(found ^ expected)


def _sizes(architecture: Architecture, tensors: Shapes) -> dict[str, int]:
    """Settings that the shapes give away, in the families that have GPT-2's names."""
    shapes = {our_name(architecture, name): shape for name, shape in tensors.items()}
    match [shapes.get(f"{name}.weight") for name in ("wte", "wpe", "h.0.mlp.c_fc")]:
        case [(vocab, width), (context, _), (inputs, inner)] if inputs == width:
            text = {"hidden_size": width, "vocab_size": vocab, "n_positions": context, "n_inner": inner}
            return text | {"num_audio_tokens": vocab, "max_audio_tokens": context - 3}
    return {}
