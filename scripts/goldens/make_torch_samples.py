"""Write tests/checkpoints/samples with real torch, and what it holds as an .npz.

Run it in an environment with torch:  python -m scripts.goldens.make_torch_samples
"""

import argparse
import collections
import sys
import types
from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).parents[2] / "tests" / "checkpoints" / "samples"


def state_dict():
    torch.manual_seed(0)
    state = torch.nn.Linear(3, 2).state_dict()  # has the _metadata that the BUILD opcode sets
    shared = torch.randn(6, 10)
    state.update(whole=shared, turned=shared.T, window=shared[1:5:2, 3:], cube=shared.view(3, 4, 5).permute(2, 0, 1))
    state.update(half=shared.half(), brain=shared.bfloat16(), double=shared.double(), mask=shared > 0)
    state.update(scalar=torch.tensor(-1e4), empty=torch.zeros(0, 4), ids=torch.arange(5).expand(1, -1))
    state.update(parameter=torch.nn.Parameter(torch.randn(4)), codes=torch.arange(-4, 4, dtype=torch.int8))
    return state


def xtts_config():
    """An object that pickles under the name of Coqui's class."""
    name = "TTS.tts.configs.xtts_config"
    for depth in range(1, 5):
        package = ".".join(name.split(".")[:depth])
        sys.modules[package] = types.ModuleType(package)
    sys.modules[name].XttsConfig = type("XttsConfig", (), {"__module__": name})
    config = sys.modules[name].XttsConfig()
    config.languages, config.rate = ["en"], 0.5
    return config


def training_state():
    """What trainers save beside the weights."""
    return {
        "milestones": collections.Counter([10, 20]),
        "losses": collections.defaultdict(list, {0.5: [np.float32(1)]}),
        "arguments": argparse.Namespace(folder=Path("runs"), shape=torch.Size([2]), dtype=torch.bfloat16),
        "others": [torch.device("cpu"), {1, 2}, frozenset("a"), b"bytes", b"", range(3), np.arange(2)],
    }


if __name__ == "__main__":
    state = state_dict()
    torch.save(state, FOLDER / "zip.bin")
    torch.save(state, FOLDER / "legacy.bin", _use_new_zipfile_serialization=False)
    state["parameter"].note = state["double"].note = "torch rebuilds a tensor with attributes in another way"
    torch.save({"model": state, **training_state()}, FOLDER / "protocol4.bin", pickle_protocol=4)
    torch.save({"config": xtts_config(), "step": 3, "model": state, **training_state()}, FOLDER / "trainer.pth")
    np.savez(FOLDER / "values.npz", **{name: each.detach().double().numpy() for name, each in state.items()})
