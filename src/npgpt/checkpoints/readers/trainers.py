"""Undoes what training programs do to a model's tensors: wrappers' prefixes, and nanoGPT's own layout."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from npgpt.checkpoints.tensor import Computed, LazyTensor
from npgpt.errors import NpgptError

_WRAPPER = re.compile(
    r"^(?:(?:module|_orig_mod|_forward_module|pretrained_model)\.)+"  # DataParallel, torch.compile, Fabric, TRL
    r"|(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."  # these wrap blocks too
    r"|(?<=\.language_model\.)(?:language_model\.)+"  # some versions of transformers repeat it as they save Qwen3.5
)
_LIGHTNING = re.compile(r"^model\.(?=(?:model|transformer|gpt_neox|lm_head|embed_out)\.)")
_BLOCK_MATRICES = ("c_attn.weight", "c_proj.weight", "c_fc.weight")


def undo_trainer(tensors: dict[str, LazyTensor], config: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """Give a trainer's tensors the names and shapes that transformers would save."""
    renamed = {_LIGHTNING.sub("", _WRAPPER.sub("", name)): tensor for name, tensor in tensors.items()}
    if len(renamed) < len(tensors):  # two models, such as one and its average
        return tensors
    qkv = renamed.get("transformer.h.0.attn.c_attn.weight")
    is_nanogpt = config.get("model_type") == "gpt2" and qkv and len(qkv.shape) == 2 and qkv.shape[0] == 3 * qkv.shape[1]
    return _from_nanogpt(renamed) if is_nanogpt else renamed


def nanogpt_config(path: Path) -> dict[str, Any] | None:
    """Return the config of one of nanoGPT's checkpoints, which hold their own sizes, or None for any other file."""
    from npgpt.checkpoints.readers.torch import read_pickle

    try:
        sizes = read_pickle(path)["model_args"]
        config = {name: sizes[name] for name in ("n_layer", "n_head", "n_embd", "vocab_size")}
        config["n_positions"] = sizes["block_size"]
    except (NpgptError, KeyError, TypeError):
        return None
    is_sound = all(type(size) is int for size in config.values())
    return {"model_type": "gpt2", "activation_function": "gelu", **config} if is_sound else None


def _from_nanogpt(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """nanoGPT stores block matrices as [out, in], and may have no biases at all."""
    ours = {
        name: tensor.transposed() if name.endswith(_BLOCK_MATRICES) and len(tensor.shape) == 2 else tensor
        for name, tensor in tensors.items()
    }
    if "transformer.ln_f.bias" not in tensors:
        for name, tensor in tensors.items():
            if name.startswith(("transformer.h.", "transformer.ln_f.")) and name.endswith(".weight"):
                ours.setdefault(name.removesuffix("weight") + "bias", _zero_bias(tensor))
    return ours


def _zero_bias(weight: LazyTensor) -> LazyTensor:
    return Computed(weight.file, weight.shape[:1], lambda start, stop: np.zeros(weight.shape[:1], "f4")[start:stop])
