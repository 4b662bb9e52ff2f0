"""The heads of a checkpoint: one that predicts tokens may be absent, and a classifier's may be there."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from npgpt.binding.names import our_name
from npgpt.checkpoints.store import SCORE_HEAD
from npgpt.checkpoints.tensor import LazyTensor
from npgpt.errors import BadCheckpoint
from npgpt.text.tokenizer_files import json_object
from npgpt.weights.format import to_float32

if TYPE_CHECKING:
    from npgpt.binding.spec import ModelSpec

_LANGUAGE_MODEL = re.compile("CausalLM|LMHead|ConditionalGeneration|DoubleHeads")  # in the name of a class


def lacks_head(spec: "ModelSpec") -> bool:
    """Whether a checkpoint was saved without the head that predicts tokens, as embedders and classifiers are."""
    architecture = spec.architecture
    if not architecture.dims.causal:
        return True
    if architecture.modality != "text" or architecture.output is architecture.tokens:
        return False
    classes = spec.config.get("architectures")
    if not classes or (_LANGUAGE_MODEL.search(str(classes)) and "modules.json" not in spec.metadata_files):
        return False
    listing = spec.listing()
    names = (our_name(architecture, name) or "" for name in listing.tensors)
    is_stored = any(name.startswith(architecture.output.key) for name in names)
    return not is_stored and not listing.problems  # where only a download would tell, the class is believed


def is_encoder_classifier(spec: "ModelSpec") -> bool:
    """Whether an encoder's config, or its adapter, says that it classifies whole texts."""
    adapted = bool(spec.adapter and spec.adapter.heads)
    return not spec.architecture.dims.causal and (adapted or "SequenceClass" in str(spec.config.get("architectures")))


def read_score_head(spec: "ModelSpec") -> np.ndarray | None:
    """Return a classifier's head as float32 [labels, width + 1], whose last column is the bias."""
    width = spec.architecture.dims.width
    parts: dict[str, np.ndarray]
    if spec.source.quantised:
        saved = json_object(spec.metadata_files, SCORE_HEAD)
        parts = {name: _array(saved[name], spec) for name in ("weight", "bias") if name in saved}
    else:
        parts = _stored_parts(spec.tensors())
    if "weight" not in parts:
        return None
    weight = parts["weight"]
    bias = parts.get("bias", np.zeros(weight.shape[:1], np.float32))
    if weight.shape[1:] != (width,) or bias.shape != weight.shape[:1]:
        raise BadCheckpoint(f"{spec.name}: score.weight is {list(weight.shape)} but should be [labels, {width}]")
    if not np.isfinite(head := np.column_stack([weight, bias])).all():
        raise BadCheckpoint(f"{spec.name}: the score head holds NaN or infinite values")
    return head


def score_head_files(tensors: Mapping[str, LazyTensor]) -> dict[str, bytes]:
    """Return the file in which a quantised folder keeps the score head, unrounded, if there is one."""
    parts = {name: values.tolist() for name, values in _stored_parts(tensors).items()}
    return {SCORE_HEAD: json.dumps(parts).encode()} if parts else {}


def _stored_parts(tensors: Mapping[str, LazyTensor]) -> dict[str, np.ndarray]:
    names = {part: f"score.{part}" for part in ("weight", "bias")}
    return {part: to_float32(tensors[name].read()) for part, name in names.items() if name in tensors}


def _array(values: object, spec: "ModelSpec") -> np.ndarray:
    try:
        return np.array(values, np.float32)
    except (TypeError, ValueError) as error:
        raise BadCheckpoint(f"{spec.source.folder / SCORE_HEAD} is damaged") from error
