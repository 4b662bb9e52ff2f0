"""The tiny adapters in models/adapters, and PEFT's results for them (from scripts/goldens/make_adapter_golden.py)."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from npgpt.checkpoints.folder import read_container
from npgpt.weights.format import to_float32
from tests.support.tiny import MODELS, TINY, assert_close

ADAPTERS = MODELS / "adapters"
PACKED = MODELS / "packed"
NAMES = sorted(path.parent.name for path in ADAPTERS.glob("*/golden.npz"))


def base_of(name):
    return (
        TINY / Path(json.loads((ADAPTERS / name / "adapter_config.json").read_text())["base_model_name_or_path"]).name
    )


def copy_adapter(name, folder, tensors=None, **settings):
    """Copy an adapter, naming its base by a whole path, and set tensors and settings. None removes a tensor."""
    shutil.copytree(ADAPTERS / name, folder, dirs_exist_ok=True)
    path = folder / "adapter_config.json"
    config = json.loads(path.read_text()) | {"base_model_name_or_path": str(base_of(name))} | settings
    path.write_text(json.dumps(config))
    if tensors is not None:
        changed = adapter_tensors(name) | tensors
        save_file(
            {key: each for key, each in changed.items() if each is not None}, folder / "adapter_model.safetensors"
        )
    return folder


def adapter_tensors(name):
    (file,) = (ADAPTERS / name).glob("adapter_model.*")
    return {key: to_float32(each.read()) for key, each in read_container(file).items()}


def divergence(theirs, ours):
    """The largest KL divergence of a row of logits."""
    p, q = (each - np.logaddexp.reduce(each, -1, keepdims=True) for each in np.array([theirs, ours], np.float64))
    return (np.exp(p) * (p - q)).sum(-1).max()


def logits_and_golden(model, folder):
    with np.load(folder / "golden.npz") as file:
        return model.logits(file["ids"].tolist())[file["rows"]], file["logits"]


def assert_agrees(model, name):
    ours, theirs = logits_and_golden(model, ADAPTERS / name)
    assert divergence(theirs, ours) < 1e-7
    assert_close(ours, theirs)
