"""The state file, which says what job an output belongs to. How far the job has come is in the output itself."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from npgpt.binding.spec import ModelSpec
from npgpt.checkpoints.store import POOLING_FILES
from npgpt.errors import InvalidRequest, WriteError
from npgpt.loading.options import LoadOptions, files_digest
from npgpt.quantisation import recipe
from npgpt.system.files import atomic_write, read_json
from npgpt.text.tokenizer_files import TOOL_TEMPLATE

FORMAT, VERSION = "npgpt-batch", 2

_LOAD_OPTIONS = "quant", "backend", "kv_cache", "activations", "model_defaults"
_WAY_OUT = "write to another output, or delete this one to start again"

logger = logging.getLogger(__name__)


def state_path(output: Path) -> Path:
    return output.with_name(output.name + ".state.json")


def describe_job(
    input_digest: str, spec: ModelSpec, options: LoadOptions, defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """List all that decides the results. Threads, workers and stages don't, so a job may resume with others."""
    files = spec.metadata_files
    apart = *POOLING_FILES, TOOL_TEMPLATE
    from_header = spec.source.configs().values()  # which the weights' fingerprint covers
    version = recipe.METHODS[options.quant] if options.quant and not spec.source.quantised else None
    method = f"{version}, with a given tokenizer" if version and options.tokenizer is not None else version
    adapters = {
        f"lora {name}": each.adapter and each.adapter.source.fingerprint() for name, each in spec.adapters.items()
    }
    state = {
        "format": FORMAT,
        "version": VERSION,
        "input": input_digest,
        "model": {
            "name": spec.source.name,
            "adapter": spec.adapter and spec.adapter.source.name,
            "weights": spec.fingerprint(),
            "files": files_digest(
                {name: data for name, data in files.items() if name not in apart and data not in from_header}
            ),
            "pooling": hashlib.sha256(b"\0".join(files[name] for name in POOLING_FILES if name in files)).hexdigest(),
            "tool_template": hashlib.sha256(files.get(TOOL_TEMPLATE, b"")).hexdigest(),
        },
        "options": {**{name: getattr(options, name) for name in _LOAD_OPTIONS}, **adapters, **defaults},
        "quantiser": method,
    }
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
    if old.get("version") not in (1, VERSION):
        raise InvalidRequest(
            f"{path} has version {old.get('version')!s:.20}, and this npgpt reads {VERSION}; upgrade it"
        )
    if not all(isinstance(old.get(part), dict) for part in ("model", "options")):
        raise InvalidRequest(f"{path} is damaged; {_WAY_OUT}")
    if changes := _changes(current := _from_version_1(old, state) if old["version"] == 1 else old, state):
        raise InvalidRequest(f"{output} was begun with {', '.join(changes)}; to keep results from mixing, {_WAY_OUT}")
    if current != old:
        with suppress(WriteError):  # a finished job needs no writable folder
            write_state(output, current)


def _from_version_1(old: dict[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Bring a state up to date. Of the model, what it doesn't record is taken to be as it is now."""
    model = new["model"] | {"adapter": None, "weights": None, "files": None} | old["model"]
    if model["weights"] == re.sub("@[0-9a-f]{40}", "", new["model"]["weights"]):  # paths and times, but no content
        model["weights"] = new["model"]["weights"]
    options = {"kv_cache": None, "activations": "auto", "model_defaults": False} | old["options"]
    return {"quantiser": 1} | old | {"version": VERSION, "model": model, "options": options}


def warn_of_other_weights(output: Path, state: Mapping[str, Any]) -> None:
    """Warn if the job began with another quantiser. That is no reason to refuse it: the old one is gone."""
    if state["quantiser"] and read_json(state_path(output), InvalidRequest).get("quantiser") != state["quantiser"]:
        logger.warning(
            "%s was begun with another version of npgpt's quantiser, so its later rows come from other weights "
            "or another KV cache; to have all from the same, %s",
            output,
            _WAY_OUT,
        )


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    changes = []
    if old.get("input") != new["input"]:
        changes.append("another input")
    if any(old["model"].get(key) != new["model"][key] for key in ("weights", "files")):
        name = f"{old['model'].get('name')!s:.200}"
        if old["model"].get("adapter"):
            name += f" with the adapter {old['model']['adapter']!s:.200}"
        elif new["model"]["adapter"]:
            name += " with no adapter"
        files = ", tokenizer or chat template" if old["model"].get("weights") == new["model"]["weights"] else ""
        changes.append(f"another model ({name}, as it was then){files}")
    else:
        for key, what in {"pooling": "pooling config", "tool_template": "chat template for tools"}.items():
            if old["model"].get(key) != new["model"][key]:
                changes.append(f"another {what}")
    for name in sorted(old["options"].keys() | new["options"].keys()):
        if (then := old["options"].get(name)) != (now := new["options"].get(name)):
            changes.append(f"--{name.replace('_', '-'):.40} {_quoted(then)} (now {_quoted(now)})")
    return changes


def _quoted(value: object) -> str:
    return "unset" if value is None else f"{json.dumps(value):.60}"
