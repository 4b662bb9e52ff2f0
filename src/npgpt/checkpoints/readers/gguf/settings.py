"""Checked access to a GGUF file's settings, and those parts of a transformers config that all families share."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from npgpt.checkpoints.readers.gguf.header import Header, TensorInfo
from npgpt.errors import BadCheckpoint

logger = logging.getLogger(__name__)

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")  # these are settings

_MOST = 1 << 22  # of any size
_NEUTRAL: dict[str, tuple[Any, ...]] = {  # settings that change the maths, and the values at which they don't
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (),
    "attention.scale": (0,),
    "attention.sliding_window": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_group_count": (0, 1),
    "final_logit_softcapping": (0,),
    "rope.freq_base": (10000,),
    "rope.scale_linear": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.factor": (0, 1),
    "rope.scaling.type": ("none",),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
}
_YARN = {  # transformers' names, and GGUF's
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}  # where transformers' names differ
_POOLINGS = {"1": "mean", "2": "cls", "3": "lasttoken", "4": "rank"}  # sentence-transformers' names


class GGUFSettings:
    """Keys leave out the architecture's name. `read(tensor)` gives a tensor's bytes, without downloading the file."""

    def __init__(self, path: Path, header: Header, read: Callable[[str], bytes]) -> None:
        self.path = path
        self.architecture = header.settings.get("general.architecture")
        self._values = header.settings
        self._tensors: dict[str, TensorInfo] = header.entries
        self._read = read
        self._used: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._used.add(key)
        return self._values.get(f"{self.architecture}.{key}", default)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 1 <= value <= _MOST:
            raise self._invalid(key, value, f"from 1 to {_MOST}")
        return value

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """A setting that is one whole number for all blocks, or a list with one for each."""
        value, blocks = self.get(key, default), self.size("block_count")
        values = value if isinstance(value, list) else [value] * blocks
        if len(values) != blocks or not all(isinstance(each, int) and 0 <= each <= _MOST for each in values):
            raise self._invalid(key, value, "a whole number for each block")
        return values

    def require(self, key: str, *supported: Any) -> None:
        if self.get(key) not in (None, *supported):
            raise self._unsupported(key)

    def in_any_block(self, tensor: str) -> bool:
        return any(name.endswith(f".{tensor}") for name in self._tensors)

    def has(self, tensor: str) -> bool:
        return tensor in self._tensors

    def rows(self, module: str) -> int:
        if not self.has(f"{module}.weight"):
            raise BadCheckpoint(f"{self.path} lacks the tensor {module}.weight")
        return self._tensors[f"{module}.weight"].shape[0]

    @property
    def kv_heads(self) -> int:
        return max(self.by_layer("attention.head_count_kv", self.size("attention.head_count"))) or 1

    @property
    def head_size(self) -> int:
        return self.size("attention.key_length", self.size("embedding_length") // self.size("attention.head_count"))

    @property
    def layer_types(self) -> list[str]:
        sliding = self.by_layer("attention.sliding_window_pattern")
        return ["sliding_attention" if each else "full_attention" for each in sliding]

    @property
    def layer_norm_epsilon(self) -> Any:
        return self.get("attention.layer_norm_epsilon", 1e-5)

    @property
    def rotary_share(self) -> float:
        """The share of each head that RoPE turns. It is cut back to whole dimensions, so it must not fall short."""
        return min((self.size("rope.dimension_count", self.head_size) + 1e-6) / self.head_size, 1.0)

    @property
    def end_tokens(self) -> list[int]:
        """The ids that are recorded for the end of a text, of a turn, and of a tool call."""
        ends = (self._values.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom"))
        return list(dict.fromkeys(end for end in ends if type(end) is int))

    def common(self) -> dict[str, Any]:
        """The settings that every family has."""
        learned = self.has("position_embd.weight")
        end = self._values.get("tokenizer.ggml.eos_token_id")
        return {
            "num_hidden_layers": self.size("block_count"),
            "hidden_size": self.size("embedding_length"),
            "num_attention_heads": self.size("attention.head_count"),
            "max_position_embeddings": self.rows("position_embd") if learned else self.size("context_length", 2048),
            "vocab_size": self.rows("token_embd"),
            "tie_word_embeddings": not self.has("output.weight"),
            "bos_token_id": self._values.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": end if self.end_tokens in ([], [end]) else self.end_tokens,
        }

    def sampling(self) -> dict[str, Any]:
        """The model's own sampling settings, as a generation config. A float32 becomes the decimal that it rounds."""
        config = {}
        for key, value in self._values.items():
            if (name := key.removeprefix("general.sampling.")) != key and type(value) in (int, float, str):
                config[_SAMPLING.get(name, name)] = float(f"{value:.7g}") if type(value) is float else value
        return config

    def pooling(self) -> dict[str, Any]:
        """An embedding model's pooling config."""
        kind = str(self.get("pooling_type", 0))
        return {} if kind == "0" else {"pooling_mode": _POOLINGS.get(kind, f"pooling_type {kind}")}

    def rope(self) -> dict[str, Any]:
        """RoPE's base and its scaling."""
        scaling = self._rope_scaling()
        return {"rope_theta": self.get("rope.freq_base", 1e4)} | ({"rope_scaling": scaling} if scaling else {})

    def rope_by_kind(self) -> dict[str, Any]:
        """Laid over `rope`, where sliding layers have their own base, and the others turn only their first pairs."""
        divisors = (self._rope_scaling() or {}).get("short_factor", [])
        turning = divisors.count(1)
        if not turning or self._gain != 1 or not all(each > 1e29 for each in divisors[turning:]):
            raise BadCheckpoint(f"{self.path}: {ROPE_TENSORS[0]} must be 1 for the pairs that turn, and then 1e30")
        full = {"rope_type": "proportional", "partial_rotary_factor": (turning + 1e-6) / len(divisors)}
        sliding = {"rope_theta": self.get("rope.freq_base_swa", 1e4)}
        return {"rope_scaling": None, "rope_parameters": {"full_attention": full, "sliding_attention": sliding}}

    def linear_rope(self, factor: Any = 1) -> dict[str, Any] | None:
        """Scaling that slows all pairs alike. If the file has a gain too, only LongRoPE's settings can say so."""
        if self._gain == 1:
            return None if factor == 1 else {"rope_type": "linear", "factor": factor}
        divisors = [factor] * (self.size("rope.dimension_count", self.head_size) // 2)
        context = self.size("context_length", 2048)
        return self._long_rope(divisors, divisors) | {"original_max_position_embeddings": context}

    def refuse_unused(self) -> None:
        """Refuse a setting that changes the maths, if the family has not asked for it."""
        whole_heads = dict.fromkeys(("rope.dimension_count", "attention.value_length"), (self.head_size,))
        for key, neutral in (_NEUTRAL | whole_heads).items():
            if key not in self._used:
                self.require(key, *neutral)
        for name in ROPE_TENSORS:
            if self.has(name) and name not in self._used:
                raise BadCheckpoint(f"{self.path} has the tensor {name}, which does not suit its other settings")

    def _rope_scaling(self) -> dict[str, Any] | None:
        """Llama 3's scaling is stored as a divisor for each pair. That is LongRoPE, with one list for all lengths."""
        kind = self.get("rope.scaling.type", "linear")
        factor = self.get("rope.scaling.factor", self.get("rope.scale_linear"))
        if kind not in ("none", "linear", "yarn", "longrope"):
            raise self._unsupported("rope.scaling.type")
        if kind in ("linear", "yarn") and factor not in (None, 0, 1):
            return self._yarn(factor) if kind == "yarn" else self.linear_rope(factor)
        if kind != "longrope" and not any(map(self.has, ROPE_TENSORS)):
            return self.linear_rope()
        short, long = ROPE_TENSORS[:1] * 2 if self.has(ROPE_TENSORS[0]) else ROPE_TENSORS[1:]
        return self._long_rope(self._divisors(short), self._divisors(long))

    @property
    def _gain(self) -> float:
        """What multiplies RoPE's cosines and sines, under any scaling."""
        return self._positive("rope.scaling.attn_factor", 1.0)

    def _yarn(self, factor: Any) -> dict[str, Any]:
        """The converter writes either of two settings as yarn_attn_factor, and llama.cpp uses neither.

        transformers' `attention_factor` is YaRN's whole gain, which is over 1. vLLM's `attn_factor`, which transformers
        ignores, is there to lessen that gain.
        """
        factor = self._positive("rope.scaling.factor", factor)
        yarn = {name: self.get(f"rope.scaling.{key}") for name, key in _YARN.items()}
        usual = 1 + 0.1 * math.log(max(factor, 1))
        gain = self._positive("rope.scaling.yarn_attn_factor", usual)
        if gain <= 1 and gain != usual:
            logger.warning(
                "%s: leaving rope.scaling.yarn_attn_factor (%.4g) unused, as llama.cpp does", self.path, gain
            )
            gain = usual
        if gain * self._gain != usual:
            yarn["attention_factor"] = gain * self._gain
        return {"rope_type": "yarn", "factor": factor} | {name: v for name, v in yarn.items() if v is not None}

    def _long_rope(self, short: list[float], long: list[float]) -> dict[str, Any]:
        return {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": long,
            "attention_factor": self._gain,
            "original_max_position_embeddings": self.get("rope.scaling.original_context_length"),
        }

    def _positive(self, key: str, default: Any) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self._invalid(key, value, "a positive number")
        return value

    def _divisors(self, name: str) -> list[float]:
        self._used.add(name)
        tensor = self._tensors.get(name)
        if tensor is None or tensor.kind != "F32" or tensor.nbytes > 2 * self.head_size:
            raise BadCheckpoint(f"{self.path} needs a tensor {name} with a float32 for each pair that RoPE turns")
        return np.frombuffer(self._read(name), "<f4").tolist()

    def _invalid(self, key: str, value: Any, expected: str) -> BadCheckpoint:
        return BadCheckpoint(f"{self.path}: {self.architecture}.{key} is {value!r:.80}; it must be {expected}")

    def _unsupported(self, key: str) -> BadCheckpoint:
        return BadCheckpoint(
            f"{self.path} sets {self.architecture}.{key} to {self.get(key)!r:.80}, which npgpt does not implement"
        )
