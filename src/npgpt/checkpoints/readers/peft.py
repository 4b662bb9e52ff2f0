"""A PEFT LoRA adapter's files: adapter_config.json, and tensors named after the modules that they change."""

import math
import re
from collections.abc import Mapping
from typing import Any

from npgpt.checkpoints.folder import FolderSource
from npgpt.checkpoints.store import ADAPTER_CONFIG, Store
from npgpt.errors import BadCheckpoint
from npgpt.system.files import read_json_object

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_APPLIED = (
    *("base_model_name_or_path", "revision", "r", "lora_alpha", "rank_pattern", "alpha_pattern"),
    *("use_rslora", "use_dora", "modules_to_save", "ensure_weight_tying"),
)
_WITHOUT_EFFECT = (  # they steer training, or say what the tensors' names and the base model say too
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "lora_bias"),
    *("modules_to_tie", "target_modules_to_tie", "fan_in_fan_out", "lora_dropout", "inference_mode", "merge_weights"),
    *("auto_mapping", "peft_version", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
)
_CHOICES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_CLS"),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica"),  # the others alter the base's weights
}
_MAX_PATTERNS = 4096
_MAX_PATTERN_LENGTH = 300


class Adapter(FolderSource):
    """An adapter's folder. Its `config` is adapter_config.json, checked, and its tensors have PEFT's names."""

    def __init__(self, name: str, store: Store, file: str | None = None) -> None:
        if ADAPTER_CONFIG not in store.sizes:
            raise BadCheckpoint(f"{name} is no PEFT adapter: it has no {ADAPTER_CONFIG}")
        weights = [each for each in (file, *ADAPTER_WEIGHTS) if each in ADAPTER_WEIGHTS and each in store.sizes]
        if not weights:
            raise BadCheckpoint(f"the adapter {name} has no weights: expected {' or '.join(ADAPTER_WEIGHTS)}")
        self._path = store.folder / ADAPTER_CONFIG
        super().__init__(name, store, weights[:1], self._checked(read_json_object(self._path)))
        self._described_by = [ADAPTER_CONFIG]
        self._ranks = self._patterns("rank_pattern", "r")
        self._alphas = self._patterns("alpha_pattern", "lora_alpha")

    def _checked(self, config: dict[str, Any]) -> dict[str, Any]:
        for key in (*_CHOICES, *config):  # another method is named before its settings
            value = config.get(key)
            if value and key not in (*_APPLIED, *_WITHOUT_EFFECT) and value not in _CHOICES.get(key, ()):
                raise BadCheckpoint(
                    f"{self._path} sets {key:.80} to {value!r:.80}, which npgpt does not implement: "
                    "merge the adapter with PEFT's merge_and_unload, and load the model that it saves"
                )
        for key in ("use_rslora", "use_dora", "ensure_weight_tying"):
            if config.get(key) not in (None, True, False):
                raise self._invalid(key, "true or false")
        saved = config.get("modules_to_save") or []
        if not isinstance(saved, list) or not all(isinstance(each, str) for each in saved):
            raise self._invalid("modules_to_save", "a list of names")
        return config

    def scale(self, module: str, rank: int) -> float:
        """The factor of B·A in a module whose tensors have this rank."""
        stated, alpha = (
            next(value for pattern, value in each if pattern.fullmatch(module)) for each in (self._ranks, self._alphas)
        )
        if stated != rank:
            raise BadCheckpoint(f"{self._path} gives {module:.200} a rank of {stated}, but its tensors have {rank}")
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def saves(self, module: str) -> bool:
        """Whether the adapter trained a copy of this module, which is then tied to no other."""
        return module.endswith(tuple(self.config.get("modules_to_save") or ()))

    def _patterns(self, key: str, default_key: str) -> list[tuple[re.Pattern[str], float]]:
        """Compile patterns for the ends of modules' names, each with its value. The last matches every name."""
        patterns = self.config.get(key) or {}
        if not isinstance(patterns, Mapping) or len(patterns) > _MAX_PATTERNS:
            raise self._invalid(key, f"an object of at most {_MAX_PATTERNS:,} patterns")
        compiled = [(self._compile(key, pattern), self._number(key, value)) for pattern, value in patterns.items()]
        return [*compiled, (re.compile("(?s).*"), self._number(default_key, self.config.get(default_key, 8)))]

    def _compile(self, key: str, pattern: str) -> re.Pattern[str]:
        """Refuse patterns that could backtrack for hours: a file must not be able to hang the loader."""
        repeats, branches = len(re.findall(r"[*+{]", pattern)), len(re.findall(r"[?|]", pattern))
        if len(pattern) > _MAX_PATTERN_LENGTH or repeats > 3 or branches > 8 or re.search(r"\)[*+{]", pattern):
            raise self._invalid(key, f"made of simple patterns, with no repeated group, and not {pattern!r:.80}")
        try:
            return re.compile(rf"(.*\.)?({pattern})")
        except (re.error, OverflowError) as error:
            raise self._invalid(key, f"made of regular expressions, and not {pattern!r:.80}") from error

    def _number(self, key: str, value: Any) -> float:
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise BadCheckpoint(f"{self._path}: {key} has {value!r:.80}, where a number must be")
        return value

    def _invalid(self, key: str, expected: str) -> BadCheckpoint:
        return BadCheckpoint(f"{self._path}: {key} must be {expected}")
