"""The heads of a checkpoint: one that predicts tokens may be absent, and a classifier's or an embedder's may be there.

Those two act on one pooled vector a text, so they run in NumPy, unrounded.
"""

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from npgpt.architectures.base import HeadLayer
from npgpt.backends.numpy.ops import ACTIVATIONS, sigmoid
from npgpt.backends.vectors import OTHER_POOLINGS, Head, normalised
from npgpt.binding.names import our_name
from npgpt.checkpoints.store import DENSE_FOLDERS, HEADS, SCORE_HEAD
from npgpt.errors import BadCheckpoint, InvalidRequest
from npgpt.system.files import decode_json
from npgpt.text.tokenizer_files import POOLING, json_object
from npgpt.weights.format import to_float32

if TYPE_CHECKING:
    from npgpt.binding.spec import ModelSpec

_LANGUAGE_MODEL = re.compile("CausalLM|LMHead|ConditionalGeneration|DoubleHeads")  # in the name of a class
_ACTIVATIONS: dict[Any, Callable[..., Any]] = {  # by our names, and by those of torch's classes in lower case
    **ACTIVATIONS,
    "gelu": ACTIVATIONS["gelu_erf"],
    "identity": np.asarray,
    "sigmoid": sigmoid,
    "tanh": np.tanh,
}
_MODES = {  # by sentence-transformers' names, in the order in which it joins the vectors of several flags
    **dict.fromkeys(("cls", "cls_token"), "cls"),
    **dict.fromkeys(("max", "max_tokens"), "max"),
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    "mean_sqrt_len_tokens": "mean_sqrt_len",
    **dict.fromkeys(("weightedmean", "weightedmean_tokens"), "weighted_mean"),
    "lasttoken": "last",
}


def lacks_head(spec: "ModelSpec") -> bool:
    """Whether a checkpoint was saved without the head that predicts tokens, as embedders and classifiers are."""
    architecture = spec.architecture
    if architecture.modality != "text" or architecture.output is architecture.tokens:
        return not architecture.dims.causal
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


def can_rerank(spec: "ModelSpec") -> bool:
    """Whether the config is that of a cross-encoder with one label."""
    names = spec.config.get("id2label")
    return (
        is_encoder_classifier(spec) and (len(names) if isinstance(names, dict) else spec.config.get("num_labels")) == 1
    )


def read_head(spec: "ModelSpec", task: Literal["embed", "classify"]) -> Head:
    """Read what makes a vector of a text's last hidden states."""
    return _embedder_head(spec) if task == "embed" else _classifier_head(spec)


def head_files(spec: "ModelSpec") -> dict[str, bytes]:
    """Return the file in which a quantised folder keeps the heads' weights, if there are any."""
    from safetensors.numpy import save

    weights = head_weights(spec)
    return {HEADS: save(weights)} if weights else {}


def _classifier_head(spec: "ModelSpec") -> Head:
    (pooling, layers), weights = spec.architecture.classifier, head_weights(spec)
    architecture, names = spec.architecture, [f"{layer.module}.weight" for layer in layers]
    if not weights.keys() >= set(names):
        raise InvalidRequest(f"this checkpoint has no score head ({', '.join(names)}), so it is no classifier")
    if not architecture.dims.causal and not is_encoder_classifier(spec):
        raise InvalidRequest("the architectures in config.json name no ...ForSequenceClassification")
    for name in spec.adapter.source.tensors() if spec.adapter else ():
        if re.search(r"\.(pooler|head)\.", name):
            raise BadCheckpoint(f"the adapter changes the classifier by {name:.200}, which npgpt does not implement")
    types = architecture.types
    head = Head((pooling,), architecture.dims.width, typed=bool(types and types.outputs > 1))
    for layer in layers:
        head = _with_layer(head, layer, weights)
    return head


def _embedder_head(spec: "ModelSpec") -> Head:
    """Follow sentence-transformers' modules. A GGUF file lists none, and its Dense layers have no activation."""
    files, dims = spec.metadata_files, spec.architecture.dims
    modes = _pooling_modes(files)
    head = Head(modes, len(modes) * dims.width)
    modules = decode_json(files.get("modules.json", b"[]"), "modules.json")
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise BadCheckpoint("modules.json must hold a list of objects")
    kinds = [(str(module.get("type")).rpartition(".")[2], module.get("path")) for module in modules]
    weights = head_weights(spec) if "Dense" in dict(kinds) or not (kinds or dims.causal) else {}
    for kind, path in kinds or [("Dense", path) for path in DENSE_FOLDERS if f"{path}.linear.weight" in weights]:
        if kind == "Normalize":
            head = head._replace(steps=(*head.steps, normalised))
        elif kind == "Dense":
            if f"{path}.linear.weight" not in weights or (kinds and f"{path}/config.json" not in files):
                raise BadCheckpoint(
                    f"modules.json has a Dense module in {path!r:.80}, which needs its config.json and its weights, "
                    f"in one of the folders {', '.join(DENSE_FOLDERS)}"
                )
            head = _with_layer(head, _dense_layer(files, str(path)), weights)
        elif kind not in ("Transformer", "Pooling"):
            raise BadCheckpoint(f"modules.json has a {kind:.80} module, which npgpt does not implement")
    return head


def _pooling_modes(files: Mapping[str, bytes]) -> tuple[str, ...]:
    if POOLING not in files:
        raise InvalidRequest(f"this model has no pooling config, so it wasn't made for embeddings: {OTHER_POOLINGS}")
    config = json_object(files, POOLING)
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    modes = config.get("pooling_mode") or sorted(flags, key=lambda flag: [*_MODES, flag].index(flag))
    modes = modes if isinstance(modes, list) else [modes]
    if not 0 < len(modes) <= len(_MODES) or not all(str(mode) in _MODES for mode in modes):
        raise BadCheckpoint(f"the model pools by {modes!r:.80}, which npgpt does not implement: {OTHER_POOLINGS}")
    return tuple(_MODES[mode] for mode in modes)


def _dense_layer(files: Mapping[str, bytes], path: str) -> HeadLayer:
    config = json_object(files, name := f"{path}/config.json")
    activation = str(config.get("activation_function", "Tanh" if config else "Identity")).rpartition(".")[2]
    if activation.lower() not in _ACTIVATIONS:
        raise BadCheckpoint(f"{name} has the activation {activation:.80}, which npgpt does not implement")
    for key in ("use_residual", "module_input_name", "module_output_name"):
        if config.get(key) not in (None, False, "sentence_embedding"):
            raise BadCheckpoint(f"{name} sets {key}, which npgpt does not implement")
    return HeadLayer(f"{path}.linear", activation.lower())


def _with_layer(head: Head, layer: HeadLayer, weights: Mapping[str, np.ndarray]) -> Head:
    weight, activation = weights[f"{layer.module}.weight"], _ACTIVATIONS[layer.activation]
    bias = weights.get(f"{layer.module}.bias", np.zeros(weight.shape[:1], np.float32))
    inputs = weight.shape[1:] if layer.epsilon is None else weight.shape
    if inputs != (head.size,) or bias.shape != weight.shape[:1] or not weight.size:
        raise BadCheckpoint(
            f"{layer.module} has a weight of {list(weight.shape)} and a bias of {list(bias.shape)}, "
            f"which don't fit its {head.size} inputs"
        )
    if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
        raise BadCheckpoint(f"{layer.module} holds NaN or infinite values")

    def step(x: np.ndarray) -> np.ndarray:
        if layer.epsilon is not None:
            return (x - x.mean()) / np.sqrt(x.var() + layer.epsilon) * weight + bias
        return activation(np.einsum("ij,j->i", weight, x) + bias)  # BLAS's bits may depend on its threads

    return head._replace(size=len(weight), steps=(*head.steps, step))


def head_weights(spec: "ModelSpec") -> dict[str, np.ndarray]:
    """The float32 weights of the classifier and the Dense modules. An adapter's take the place of the base's."""
    layers = spec.architecture.classifier.layers
    modules = (*(f"{layer.module}." for layer in layers), *(f"{path}." for path in DENSE_FOLDERS))
    tensors = {**spec.source.module_tensors(), **spec.tensors()}
    tensors = {name.removeprefix(spec.architecture.prefix): each for name, each in tensors.items()}
    weights = {name: to_float32(each.read()) for name, each in tensors.items() if name.startswith(modules)}
    try:  # an older quantised folder has its score head as lists of numbers
        listed = json_object(spec.metadata_files, SCORE_HEAD)
        return {f"score.{part}": np.array(values, np.float32) for part, values in listed.items()} | weights
    except (TypeError, ValueError) as error:
        raise BadCheckpoint(f"{spec.source.folder / SCORE_HEAD} is damaged") from error
