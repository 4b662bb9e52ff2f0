"""Checks the config.json that some trainers save with an adapter, as when they stretched the context."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from itertools import zip_longest
from typing import Any

from npgpt.architectures import build_architecture
from npgpt.checkpoints.readers.peft import Adapter
from npgpt.checkpoints.store import CONFIG
from npgpt.errors import BadCheckpoint
from npgpt.system.files import read_json_object


def with_settings(config: Mapping[str, Any], /, **settings: Any) -> dict[str, Any]:
    """A config with other settings, also in the part that a multimodal model has for its text."""
    text = config.get("text_config")
    return {**config, **settings, **({"text_config": {**text, **settings}} if isinstance(text, Mapping) else {})}


def check_own_config(adapter: Adapter, base_name: str, config: Mapping[str, Any]) -> None:
    """Refuse an adapter whose config.json, which may be partial, would have the base compute something else."""
    path = adapter.folder / CONFIG
    if not path.is_file():
        return
    changed = {key: value for key, value in read_json_object(path).items() if value != config.get(key)}
    if changed and not _has_no_effect(changed, config):
        culprits = [key for key, value in changed.items() if not _has_no_effect({key: value}, config)]
        raise BadCheckpoint(
            f"{path} sets {', '.join(culprits or changed):.300} otherwise than the base {base_name}, which changes "
            "what the model computes. If the adapter was trained so, give it a base with those settings in its "
            "config.json, if npgpt runs them; if not, delete that file"
        )


def _has_no_effect(settings: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    inner = {key: value for key, value in settings.items() if key != "text_config"}
    changed = with_settings({**_overridden(config, settings), **settings}, **inner)
    if "rope_parameters" in settings:  # the base's older spelling would win
        changed["rope_scaling"] = settings.get("rope_scaling")
    try:
        pairs = zip_longest(_forward_pass(config), _forward_pass(changed))
    except BadCheckpoint:
        return False
    # A GGUF file has its numbers in float32.
    return all(
        a == b or (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-5)) for a, b in pairs
    )


def _overridden(section: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A config with these values for the keys that it has at any depth, where newer configs keep RoPE's."""
    return {
        key: _overridden(value, settings) if isinstance(value, Mapping) else settings.get(key, value)
        for key, value in section.items()
    }


def _forward_pass(config: Mapping[str, Any]) -> Iterator[object]:
    """List every operation and its arguments. The adapter's tensors decide the vocabulary's size and its tying."""
    network = build_architecture(with_settings(config, vocab_size=1, tie_word_embeddings=False))
    trace: Any = _Trace()
    network.embed(trace)
    for index in range(network.dims.layers):
        network.block(trace, None, index)
    network.head(trace, None)
    return _leaves(trace)


class _Trace(list[object]):
    """Operations that only note their calls."""

    def __getattr__(self, name: str) -> Callable[..., int]:
        def note(*arguments: object, **keywords: object) -> int:
            self.append((name, arguments, keywords))
            return len(self)  # stands for the result

        return note


def _leaves(value: Any) -> Iterator[object]:
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        for each in value.items() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value
