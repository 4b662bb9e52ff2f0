"""The state file, which says what job an output belongs to. How far the job has come is in the output itself."""

import hashlib
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from npgpt.binding.adapted import AdaptedSource
from npgpt.checkpoints.source import Source
from npgpt.checkpoints.store import POOLING_FILES, without_content
from npgpt.errors import InvalidRequest, WriteError
from npgpt.loading.options import LoadOptions, metadata_files_digest
from npgpt.quantisation import recipe
from npgpt.system.files import atomic_write, read_json
from npgpt.text.tokenizer_files import TOOL_TEMPLATE

FORMAT, VERSION = "npgpt-batch", 1

_WAY_OUT = "write to another output, or delete this one to start again"

logger = logging.getLogger(__name__)


def state_path(output: Path) -> Path:
    return output.with_name(output.name + ".state.json")


def describe_job(
    input_digest: str, source: Source, options: LoadOptions, defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """List all that decides the results. Threads, workers and stages don't, so a job may resume with others."""
    state: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "input": input_digest,
        "model": {"name": source.name, "weights": source.fingerprint(), "files": metadata_files_digest(source)},
        "options": {"quant": options.quant, "backend": options.backend, "kv_cache": options.kv_cache, **defaults},
    }
    if options.quant and not source.quantised:
        state["quantiser"] = recipe.METHOD if options.tokenizer is None else f"{recipe.METHOD}, with a given tokenizer"
    if options.activations != "auto":
        state["options"]["activations"] = options.activations
    if options.model_defaults:
        state["options"]["model_defaults"] = True
    if pooling := [source.metadata_files[name] for name in POOLING_FILES if name in source.metadata_files]:
        state["model"]["pooling"] = hashlib.sha256(b"\0".join(pooling)).hexdigest()
    if TOOL_TEMPLATE in source.metadata_files:
        state["model"]["tool_template"] = hashlib.sha256(source.metadata_files[TOOL_TEMPLATE]).hexdigest()
    if isinstance(source, AdaptedSource):  # without one, the state is as npgpt 0.1 wrote it
        state["model"] |= {"name": source.base.name, "adapter": source.adapter.name}
    return json.loads(json.dumps(state))  # as it will be read back


def write_state(output: Path, state: Mapping[str, Any]) -> None:
    with atomic_write(state_path(output)) as file:
        file.write(json.dumps(state, indent=2).encode() + b"\n")


def check_state(output: Path, state: Mapping[str, Any]) -> None:
    """Refuse to add to an output that another job began."""
    path = state_path(output)
    if not path.exists():
        raise InvalidRequest(f"{output} is not empty, and there is no {path.name} to say what job wrote it; {_WAY_OUT}")
    old = read_json(path, InvalidRequest)
    if not isinstance(old, dict) or old.get("format") != FORMAT:
        raise InvalidRequest(f"{path} is not the state of a batch job; {_WAY_OUT}")
    if old.get("version") != VERSION:
        raise InvalidRequest(
            f"{path} has version {old.get('version')!s:.20}, and this npgpt reads {VERSION}; upgrade it"
        )
    if not all(isinstance(old.get(part), dict) for part in ("model", "options")):
        raise InvalidRequest(f"{path} is damaged; {_WAY_OUT}")
    weights = state["model"]["weights"]
    lacks_content = weights != old["model"].get("weights") == without_content(weights)  # an earlier release began it
    if lacks_content:
        old["model"]["weights"] = weights
    if changes := _changes(old, state):
        raise InvalidRequest(f"{output} was begun with {', '.join(changes)}; to keep results from mixing, {_WAY_OUT}")
    if lacks_content:
        with suppress(WriteError):  # a finished job needs no writable folder
            write_state(output, old)


def warn_of_other_weights(output: Path, state: Mapping[str, Any]) -> None:
    """Warn if the job began with another quantiser. That is no reason to refuse it: the old one is gone."""
    if "quantiser" in state and read_json(state_path(output), InvalidRequest).get("quantiser", 1) != state["quantiser"]:
        logger.warning(
            "%s was begun with another version of npgpt's quantiser, so its later rows come from other weights; "
            "to have all from the same, %s",
            output,
            _WAY_OUT,
        )


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    changes = []
    if old.get("input") != new["input"]:
        changes.append("another input")
    if any(old["model"].get(key) != new["model"][key] for key in ("weights", "files")):
        name = f"{old['model'].get('name')!s:.200}"
        if "adapter" in old["model"]:
            name += f" with the adapter {old['model']['adapter']!s:.200}"
        elif "adapter" in new["model"]:
            name += " with no adapter"
        files = ", tokenizer or chat template" if old["model"].get("weights") == new["model"]["weights"] else ""
        changes.append(f"another model ({name}, as it was then){files}")
    else:
        for key, what in {"pooling": "pooling config", "tool_template": "chat template for tools"}.items():
            if key in old["model"] and old["model"][key] != new["model"].get(key):
                changes.append(f"another {what}")
    for name in sorted(old["options"].keys() | new["options"].keys()):
        if (then := old["options"].get(name)) != (now := new["options"].get(name)):
            changes.append(f"--{name.replace('_', '-'):.40} {_quoted(then)} (now {_quoted(now)})")
    return changes


def _quoted(value: object) -> str:
    return "unset" if value is None else f"{json.dumps(value):.60}"
