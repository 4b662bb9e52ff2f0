"""mixlab's native checkpoints: safetensors whose names are `w{index}_{role}`, and a config of their own."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from npgpt.checkpoints.folder import FolderSource, Tensors
from npgpt.checkpoints.store import CONFIG, Store
from npgpt.checkpoints.tensor import Computed, LazyTensor
from npgpt.errors import BadCheckpoint, NpgptError
from npgpt.system.files import decode_json, decode_model_file, read_bytes
from npgpt.weights.format import FLOAT_TYPES, to_float32

_MAX_CONFIG_BYTES = 1 << 20
_FIRST = {
    "embed": "wte.weight",
    "final_norm_scale": "ln_f.weight",
    "final_norm_bias": "ln_f.bias",
    "position_embeddings": "wpe.weight",
}
_BLOCK = {  # in the file's order; tensors with one name are joined along their outputs
    "norm_scale": "ln_1.weight",
    "norm_bias": "ln_1.bias",
    **{f"w{part}{end}": f"attn.c_attn.{kind}" for part in "qkv" for end, kind in (("", "weight"), ("_bias", "bias"))},
    "wo": "attn.c_proj.weight",
    "wo_bias": "attn.c_proj.bias",
    "ffn_norm_scale": "ln_2.weight",
    "ffn_norm_bias": "ln_2.bias",
    "ff1": "mlp.c_fc.weight",
    "ff1_bias": "mlp.c_fc.bias",
    "ff2": "mlp.c_proj.weight",
    "ff2_bias": "mlp.c_proj.bias",
}

# Settings that would change the maths, with the values that leave it GPT-2's. Zero or empty also means off.
_MODEL_NEEDS = {"norm_type": "layernorm", "positional_embedding": "learned_absolute", "tie_embeddings": True}
_MODEL_ALLOWS = {
    **{"norm_placement": "pre", "layer_aggregation": "none", "mlm_head": "linear"},
    **dict.fromkeys(("logit_softcap", "parallel_residual", "block_scales", "resid_mix", "unet", "ffn_internal_norm")),
    **dict.fromkeys(("smear_embeddings", "recurrence", "recurrence_phases", "backout", "mtp")),
}
_BLOCK_NEEDS = {"type": "plain", "attn_bias": True, "ffn_bias": True, "ffn_pre_norm": True}
_BLOCK_ALLOWS = {"attention_mask": "causal", "attn_post_norm": "inherit", "relative_attention": "none"}


class MixlabSource(FolderSource):
    def __init__(self, name: str, store: Store, weights: list[str], config_file: str | None) -> None:
        path = store.folder / (config_file or _find_config(name, store, f"{Path(weights[0]).stem}.json"))
        super().__init__(name, store, weights, _translate(_read_config(path), path))
        self._described_by = [path.name]

    def _present(self, tensors: Tensors) -> Tensors:
        stored = dict(tensors)
        layers = range(self.config["n_layer"])
        roles = [*_FIRST.items(), *((role, f"h.{n}.{name}") for n in layers for role, name in _BLOCK.items())]
        parts: dict[str, list[LazyTensor]] = {}
        for index, (role, name) in enumerate(roles):
            key = f"w{index}_{role}"
            if key not in stored:
                raise BadCheckpoint(f"{self.name} lacks the tensor {key}: of mixlab's architectures, npgpt runs GPT-2")
            parts.setdefault(f"transformer.{name}", []).append(_floats(key, stored.pop(key), stored))
        if stored:
            raise BadCheckpoint(
                f"{self.name} has the tensor {min(stored)!r:.200}, which its config does not account for"
            )
        return {name: each[0] if len(each) == 1 else _joined(name, each) for name, each in parts.items()}


def _find_config(model: str, store: Store, usual: str) -> str:
    found = [name for name in store.sizes if name.endswith((".json", ".jsonc")) and holds_config(store.folder / name)]
    for likely in (usual, CONFIG, *(found if len(found) == 1 else ())):
        if likely in found:
            return likely
    raise BadCheckpoint(
        f"{model} is a native mixlab checkpoint, which does not record its heads: put the JSON config that "
        f"trained it beside it, as {usual}"
    )


def _read_config(path: Path) -> dict[str, Any]:
    """Read JSON, with the // comments that mixlab allows."""
    text = decode_model_file(read_bytes(path, _MAX_CONFIG_BYTES, BadCheckpoint), str(path))
    config = decode_json(re.sub(r'("(?:[^"\\\n]|\\.)*+"?)|//.*', r"\1", text).encode(), path)
    if not isinstance(config, dict) or not {"model_dim", "blocks"} <= config.keys():
        raise BadCheckpoint(f"{path} is no mixlab config: it needs model_dim and blocks")
    return config


def holds_config(path: Path) -> bool:
    try:
        return path.is_file() and bool(_read_config(path))
    except NpgptError:
        return False


def _translate(config: dict[str, Any], path: Path) -> dict[str, Any]:
    blocks = config["blocks"]
    if not isinstance(blocks, list) or not blocks or not all(isinstance(block, dict) for block in blocks):
        raise BadCheckpoint(f"{path}: blocks must be a list of objects")
    _check(path, "", config, _MODEL_NEEDS, _MODEL_ALLOWS)
    if isinstance(training := config.get("training"), dict):
        _check(path, "training.", training, {}, {"objective": "causal"})
    heads, activation = blocks[0].get("heads"), blocks[0].get("ffn_activation")
    shared = {"heads": heads, "ffn_activation": "gelu" if activation == "gelu" else "gelu_new"}
    for n, block in enumerate(blocks):
        others = dict.fromkeys(key for key in block if key not in ("name", *shared, *_BLOCK_NEEDS))
        _check(path, f"blocks[{n}].", block, _BLOCK_NEEDS | shared, others | _BLOCK_ALLOWS | {"kv_heads": heads})
    width, ratio = config["model_dim"], config.get("mlp_mult") or 2.67
    if not all(type(each) in (int, float) and 0 < each < 1 << 22 for each in (width, ratio)):
        raise BadCheckpoint(f"{path}: model_dim and mlp_mult must be positive numbers")
    return {
        "model_type": "gpt2",
        "n_layer": len(blocks),
        "n_embd": width,
        "n_head": heads or 0,
        "n_inner": max(width, int(width * ratio + 0.5)),
        "n_positions": config.get("max_positions") or config.get("seq_len") or 128,
        "vocab_size": config.get("vocab_size") or 0,
        "activation_function": shared["ffn_activation"],
        "layer_norm_epsilon": config.get("norm_eps") or 1e-5,
        "dtype": "float32",
    }


def _check(path: Path, where: str, settings: dict[str, Any], needs: dict[str, Any], allows: dict[str, Any]) -> None:
    for key, wanted in (allows | needs).items():
        value = settings.get(key)
        if (value.strip().lower() if isinstance(value, str) else value) != wanted and (value or key in needs):
            raise BadCheckpoint(
                f"{path} sets {where}{key!s:.80} to {value!r:.80}; npgpt runs mixlab's GPT-2, which "
                + ("does without it" if wanted is None else f"has {wanted!r:.80}")
            )


def _floats(name: str, tensor: LazyTensor, stored: Tensors) -> LazyTensor:
    if tensor.dtype in FLOAT_TYPES:
        return tensor
    scales = stored.pop(f"{name}.scale", None)
    if tensor.dtype != "int8" or len(tensor.shape) != 2 or scales is None or scales.shape != tensor.shape[:1]:
        raise BadCheckpoint(
            f"{tensor.file}: tensor {name} must be floats, or an int8 matrix with a .scale for each row"
        )

    def rows(start: int, stop: int) -> np.ndarray:  # no packed format has scales along a linear's inputs
        return tensor.rows(start, stop) * to_float32(scales.rows(start, stop))[:, None]

    return Computed(tensor.file, tensor.shape, rows)


def _joined(name: str, parts: list[LazyTensor]) -> LazyTensor:
    """Equal vectors or matrices, side by side along the last axis."""
    first = parts[0]
    if len(first.shape) not in (1, 2) or any(part.shape != first.shape for part in parts):
        raise BadCheckpoint(f"{first.file}: q, k and v of {name} have the shapes {[part.shape for part in parts]}")

    def rows(start: int, stop: int) -> np.ndarray:
        if len(first.shape) == 1:
            return np.concatenate([to_float32(part.read()) for part in parts])[start:stop]
        return np.concatenate([to_float32(part.rows(start, stop)) for part in parts], axis=1)

    return Computed(first.file, (*first.shape[:-1], len(parts) * first.shape[-1]), rows)
