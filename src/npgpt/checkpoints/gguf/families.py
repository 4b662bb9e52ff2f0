"""Undoes llama.cpp's conversion: transformers' config, tensor names and row orders for each GGUF architecture."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from npgpt.checkpoints.gguf.blocks import Reordered
from npgpt.checkpoints.gguf.header import Header
from npgpt.checkpoints.tensor import LazyTensor
from npgpt.errors import BadCheckpoint

_TRANSFORMER = {"token_embd": "transformer.wte", "output_norm": "transformer.ln_f", "output": "lm_head"}
_GPT2 = (
    _TRANSFORMER | {"position_embd": "transformer.wpe"},
    "transformer.h",
    {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
    | {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
)
_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_DENSE_MLP = {"ffn_up": "mlp.dense_h_to_4h", "ffn_down": "mlp.dense_4h_to_h"}
_NAMES = {  # outside the blocks, the blocks' prefix, and inside them
    "gpt2": _GPT2,
    "starcoder": _GPT2,
    "gptj": (
        _TRANSFORMER,
        "transformer.h",
        {"attn_norm": "ln_1", "attn_output": "attn.out_proj", "ffn_up": "mlp.fc_in", "ffn_down": "mlp.fc_out"}
        | {f"attn_{part}": f"attn.{part}_proj" for part in "qkv"},
    ),
    "gptneox": (
        {"token_embd": "gpt_neox.embed_in", "output_norm": "gpt_neox.final_layer_norm", "output": "embed_out"},
        "gpt_neox.layers",
        _NORMS | _DENSE_MLP | {"attn_qkv": "attention.query_key_value", "attn_output": "attention.dense"},
    ),
    "falcon": (
        _TRANSFORMER | {"token_embd": "transformer.word_embeddings"},
        "transformer.h",
        _DENSE_MLP
        | {"attn_norm": "input_layernorm", "attn_norm_2": "ln_attn"}
        | {"attn_qkv": "self_attention.query_key_value", "attn_output": "self_attention.dense"},
    ),
    "llama": (
        {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
        "model.layers",
        _NORMS
        | {f"attn_{part}": f"self_attn.{part[0]}_proj" for part in ("q", "k", "v", "output")}
        | {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    ),
}
_MOST = 1 << 22  # of any size


class Family:
    def __init__(self, path: Path, header: Header) -> None:
        self._path, self._settings, self._entries = path, header.settings, header.entries
        self._name = self._settings.get("general.architecture")
        if not isinstance(self._name, str) or self._name not in _NAMES:
            raise BadCheckpoint(
                f"{path} has the architecture {self._name!r:.80}; in GGUF, npgpt runs {', '.join(_NAMES)}"
            )
        if self._settings.get("split.count", 0) not in (0, 1):
            raise BadCheckpoint(f"{path} is one part of a split GGUF file: join them with `llama-gguf-split --merge`")
        self._width = self._size("embedding_length")
        self._heads = self._size("attention.head_count")
        self._kv_heads = self._size("attention.head_count_kv", self._heads)
        self._head_size = self._size("attention.key_length", self._width // self._heads)
        self._two_norms = "blk.0.attn_norm_2.weight" in self._entries

    def _setting(self, key: str, default: Any = None) -> Any:
        return self._settings.get(f"{self._name}.{key}", default)

    def _size(self, key: str, default: int | None = None) -> int:
        value = self._setting(key, default)
        if type(value) is not int or not 1 <= value <= _MOST:
            raise BadCheckpoint(f"{self._path}: {self._name}.{key} is {value!r:.80}; it must be from 1 to {_MOST}")
        return value

    def _rows(self, tensor: str) -> int:
        if f"{tensor}.weight" not in self._entries:
            raise BadCheckpoint(f"{self._path} lacks the tensor {tensor}.weight")
        return self._entries[f"{tensor}.weight"].shape[0]

    def _refuse(self, key: str, *supported: Any) -> None:
        if (value := self._setting(key)) is not None and value not in supported:
            raise BadCheckpoint(
                f"{self._path} sets {self._name}.{key} to {value!r:.80}, which npgpt does not implement"
            )

    def config(self) -> dict[str, Any]:
        """Build transformers' config. GGUF records no activation, so each family has its usual one."""
        for key in ("attention.max_alibi_bias", "attention.clamp_kqv", "attention.sliding_window", "expert_count"):
            self._refuse(key, 0)
        if self._setting("rope.scaling.type") != "none":
            self._refuse("rope.scaling.type")
            self._refuse("rope.scaling.factor", 0, 1)
            self._refuse("rope.scale_linear", 0, 1)
        learned = self._name in ("gpt2", "starcoder")
        config = {
            "num_hidden_layers": self._size("block_count"),
            "hidden_size": self._width,
            "num_attention_heads": self._heads,
            "max_position_embeddings": self._rows("position_embd") if learned else self._size("context_length", 2048),
            "vocab_size": self._rows("token_embd"),
            "tie_word_embeddings": "output.weight" not in self._entries,
            **{f"{end}_token_id": self._settings.get(f"tokenizer.ggml.{end}_token_id") for end in ("bos", "eos")},
        }
        if (turn_end := self._settings.get("tokenizer.ggml.eot_token_id")) not in (None, config["eos_token_id"]):
            config["eos_token_id"] = [each for each in (config["eos_token_id"], turn_end) if each is not None]
        return config | self._particulars() | ({} if learned else {"rope_theta": self._setting("rope.freq_base", 1e4)})

    def _particulars(self) -> dict[str, Any]:
        inner, epsilon = self._rows("blk.0.ffn_up"), self._setting("attention.layer_norm_epsilon", 1e-5)
        like_gpt2 = {"n_inner": inner, "layer_norm_epsilon": epsilon}
        biased = "blk.0.attn_output.bias" in self._entries
        match self._name:
            case "gpt2":
                return like_gpt2 | {"model_type": "gpt2"}
            case "starcoder":
                return like_gpt2 | {"model_type": "gpt_bigcode", "multi_query": self._kv_heads == 1}
            case "gptj":
                self._refuse("rope.freq_base", 10000)
                return like_gpt2 | {"model_type": "gptj", "rotary_dim": self._size("rope.dimension_count", 64)}
            case "gptneox":
                # The fraction is cut back to whole dimensions, so it must not fall a hair short.
                turned = (self._size("rope.dimension_count", self._head_size) + 1e-6) / self._head_size
                return {
                    "model_type": "gpt_neox",
                    "intermediate_size": inner,
                    "layer_norm_eps": epsilon,
                    "attention_bias": biased,
                    "rotary_pct": min(turned, 1.0),
                    "use_parallel_residual": self._setting("use_parallel_residual", True),
                }
        self._refuse("rope.dimension_count", self._head_size)
        if self._name == "falcon":
            return {
                "model_type": "falcon",
                "ffn_hidden_size": inner,
                "layer_norm_epsilon": epsilon,
                "bias": biased,
                "num_kv_heads": self._kv_heads,
                "new_decoder_architecture": self._two_norms or self._kv_heads > 1,
                "num_ln_in_parallel_attn": 2 if self._two_norms else 1,
            }
        return {
            "model_type": "llama",
            "intermediate_size": inner,
            "rms_norm_eps": self._setting("attention.layer_norm_rms_epsilon", 1e-6),
            "num_key_value_heads": self._kv_heads,
            "head_dim": self._head_size,
            "attention_bias": biased,
            "mlp_bias": "blk.0.ffn_up.bias" in self._entries,
        }

    def present(self, name: str, tensor: LazyTensor) -> tuple[str, LazyTensor]:
        outside, prefix, inside = _NAMES[str(self._name)]
        match = re.fullmatch(r"(?:blk\.([0-9]{1,9})\.)?(\w+)\.(weight|bias)", name)
        if not match or match[2] not in (inside if match[1] else outside):
            raise BadCheckpoint(f"{self._path} has the tensor {name!r:.200}, which npgpt's {self._name} does not use")
        layer, role, kind = match.groups()
        if layer is None:
            return f"{outside[role]}.{kind}", tensor
        if self._name == "gpt2":
            tensor = tensor.transposed() if len(tensor.shape) == 2 else tensor
        elif role == "attn_qkv":
            tensor = self._regrouped(name, tensor)
        elif self._name == "llama" and role in ("attn_q", "attn_k"):
            tensor = self._by_halves(name, tensor, self._heads if role == "attn_q" else self._kv_heads)
        module = "ln_mlp" if self._two_norms and role == "attn_norm" else inside[role]
        return f"{prefix}.{layer}.{module}.{kind}", tensor

    def _regrouped(self, name: str, tensor: LazyTensor) -> LazyTensor:
        """Reorder rows from all q, all k, all v to [KV head][its queries, k, v]."""
        heads, kv_heads, size = self._heads, self._kv_heads, self._head_size
        rows = self._numbered(name, tensor, (heads + 2 * kv_heads) * size, heads % kv_heads == 0)
        parts = np.split(rows, [heads * size, (heads + kv_heads) * size])
        return Reordered(tensor, np.concatenate([part.reshape(kv_heads, -1) for part in parts], axis=1).ravel())

    def _by_halves(self, name: str, tensor: LazyTensor, heads: int) -> LazyTensor:
        """Reorder rows from rotary pairs that are neighbours to pairs that are half a head apart."""
        rows = self._numbered(name, tensor, heads * self._head_size, self._head_size % 2 == 0)
        return Reordered(tensor, rows.reshape(heads, -1, 2).swapaxes(1, 2).ravel())

    def _numbered(self, name: str, tensor: LazyTensor, rows: int, divides: bool) -> np.ndarray:
        if tensor.shape[0] != rows or rows > _MOST or not divides:
            raise BadCheckpoint(
                f"{self._path}: tensor {name} has the shape {list(tensor.shape)}, which does not suit "
                f"{self._heads} heads and {self._kv_heads} KV heads of size {self._head_size}"
            )
        return np.arange(rows, dtype=np.int32)
