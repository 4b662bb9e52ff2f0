"""Each parser as a function of bytes, for the property tests and scripts/checks/fuzz.py.

A target is a small model that works, and the part of one of its files that describes the rest. With any other bytes in
that place, the model must still work or raise an NpgptError.
"""

import copy
import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import npgpt
from npgpt.binding.quantised_folder import stage_file
from npgpt.binding.spec import open_source, open_spec
from npgpt.bulk.answers import answer_rows
from npgpt.bulk.rows import Input
from npgpt.checkpoints.gguf.header import read_header
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.recipe import Recipe
from tests.checkpoints.writers import save, save_gguf, save_int4, save_mixlab, save_sharded, tiny
from tests.support.adapters import PACKED, copy_adapter
from tests.support.gguf_writer import vocabulary_settings
from tests.support.tiny import TINY

ODD_VALUES = (
    *(None, True, False, 0, 1, -1, 2, 3, 7, 64, 1025, 1 << 22, 1 << 31, 1 << 63, 10**400, 0.5, 1e-320, 1e39, 1e308),
    *(float("nan"), float("inf"), "", "F16", "I8", "..", "gpt2", "xtts", "falcon", "\0", "\ud800", "9" * 5000),
    *([], [0], [1, 1], [[]], [1 << 40, 1 << 40], {}, {"a": {}}),
)


class Target(NamedTuple):
    seed: bytes
    write: Callable[[bytes], object]
    use: Callable[[], object]

    def works(self, data):
        self.write(data)
        try:
            self.use()
        except npgpt.NpgptError:
            return False
        return True


def runner(model, backend):
    def run():
        open_source(model).listing()
        with npgpt.load(model, backend=backend, threads=1) as loaded:
            loaded.generate([1, 2], max_tokens=2, temperature=0)

    return run


def start_of(path, length, use):
    data = path.read_bytes()
    return Target(data[:length], lambda start: path.write_bytes(start + data[length:]), use)


def whole(path, use):
    return Target(path.read_bytes(), path.write_bytes, use)


def table_of(path, use):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return Target(data[8:end], lambda text: path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:]), use)


def one_layer():
    config, tensors = tiny("gpt2")
    kept = {name: each for name, each in tensors.items() if ".h." not in name or ".h.0." in name}
    return config | {"n_layer": 1}, kept


def torch_pickle(folder, use):
    path = save(folder, *one_layer(), "pytorch_model.bin") / "pytorch_model.bin"
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def write(data):
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in (members | {"archive/data.pkl": data}).items():
                archive.writestr(name, content)

    return Target(members["archive/data.pkl"], write, use)


def torch_directory(folder, use):
    path = save(folder, *one_layer(), "pytorch_model.bin") / "pytorch_model.bin"
    body, mark, rest = path.read_bytes().partition(b"PK\1\2")
    return Target(mark + rest, lambda directory: path.write_bytes(body + directory), use)


def torch_legacy(folder, use):
    config, tensors = one_layer()
    path = save(folder, config, tensors, "pytorch_model.bin", legacy=True) / "pytorch_model.bin"
    return start_of(path, -sum(8 + each.nbytes for each in tensors.values()), use)


def mixlab(folder, file, part, use):
    save_mixlab(folder, *one_layer(), step=1)
    return part(folder / file, use)


def mixlab_map(folder, use):
    config, tensors = one_layer()
    path = save(folder, config, tensors) / "weight_map.json"
    path.write_text(json.dumps([{"hf": name, "shape": each.shape} for name, each in tensors.items()]))
    return whole(path, use)


def int4(folder, file, part, use):
    save_int4(folder, *one_layer(), offset=8)
    return part(folder / file, use)


def gguf(folder, use):
    path = save_gguf(folder, "llama", "Q4_0", vocabulary_settings(TINY / "llama", "smollm"))
    data = path.read_bytes()
    entries = read_header(path, len(data), lambda offset, count: data[offset:][:count]).entries
    return start_of(path, min(each.offset for each in entries.values()), use)


def quantised(folder, file, part, use):
    with tempfile.TemporaryDirectory() as original:
        quantise_to(open_spec(save(Path(original), *one_layer())), Recipe("int4", False, None), folder, 1, False)
    return part(folder / file, use)


def bulk(folder, _):
    rows = [
        {"id": 1, "prompt": "The cat", "max_tokens": 2, "temperature": 0.5, "top_k": 3, "seed": 1, "stop": ["a"]},
        {"id": "b", "prompt": [1, 2], "top_p": 0.5, "logprobs": 2, "logit_bias": {"3": 1.5}},
        {"id": 3, "messages": [{"role": "user", "content": "Hi"}], "repetition_penalty": 1.2},
        {"id": 4, "prompt": " sat", "context": "The cat", "score": True},
    ]
    path, model = folder / "rows.jsonl", npgpt.load(TINY / "llama", backend="numpy")
    path.write_text("\n".join(map(json.dumps, rows)))

    def run():
        results = list(answer_rows(model, Input(path).rows(), {"max_tokens": 1}))
        json.dumps(results, allow_nan=False)
        if errors := [result["error"] for result in results if "error" in result]:
            raise npgpt.NpgptError(errors[0])

    return whole(path, run)


def voice(folder, _):
    path = folder / "voice.safetensors"
    npgpt.Voice(np.ones((32, 2), np.float32), np.ones(512, np.float32)).save(path)
    return table_of(path, lambda: npgpt.Voice.load(path))


def config_of(name):
    return lambda folder, use: whole(shutil.copytree(TINY / name, folder, dirs_exist_ok=True) / "config.json", use)


def adapter(folder, file, part, use):
    return part(copy_adapter("patterns", folder) / file, use)


def packed(name, file, part):
    return lambda folder, use: part(shutil.copytree(PACKED / name, folder, dirs_exist_ok=True) / file, use)


TARGETS = {
    "torch-pickle": torch_pickle,
    "torch-directory": torch_directory,
    "torch-legacy": torch_legacy,
    "safetensors": lambda folder, use: table_of(save(folder, *one_layer()) / "model.safetensors", use),
    "index": lambda folder, use: whole(save_sharded(folder, *one_layer()) / "model.safetensors.index.json", use),
    "mixlab-config": lambda folder, use: mixlab(folder, "small.json", whole, use),
    "mixlab-table": lambda folder, use: mixlab(folder, "weights.safetensors", table_of, use),
    "mixlab-map": mixlab_map,
    "int4-map": lambda folder, use: int4(folder, "int4_metadata.json", whole, use),
    "int4-table": lambda folder, use: int4(folder, "model.safetensors", table_of, use),
    "gguf": gguf,
    "quantised-manifest": lambda folder, use: quantised(folder, "npgpt.json", whole, use),
    "quantised-table": lambda folder, use: quantised(folder, stage_file(1), table_of, use),
    "quantised-config": lambda folder, use: quantised(folder, "config.json", whole, use),
    "adapter-config": lambda folder, use: adapter(folder, "adapter_config.json", whole, use),
    "adapter-table": lambda folder, use: adapter(folder, "adapter_model.safetensors", table_of, use),
    **{f"{name}-config": packed(name, "config.json", whole) for name in ("gptq_v2", "compressed")},
    **{f"{name}-table": packed(name, "model.safetensors", table_of) for name in ("gptq_v2", "awq", "compressed")},
    "bulk": bulk,
    "voice": voice,
    **{f"config-{name}": config_of(name) for name in ("gpt2", "gpt_neo", "gpt_neox", "codegen", "falcon_40b", "llama")},
}


def make_target(name, folder: Path, backend="numpy"):
    return TARGETS[name](folder, runner(folder, backend))


def mutated(data, random):
    """Changed bytes are seldom JSON any more, so a JSON file mostly gets a changed value."""
    if b"}\n{" in data:  # JSON Lines
        lines = data.split(b"\n")
        at = random.randrange(len(lines))
        return b"\n".join([*lines[:at], mutated(lines[at], random), *lines[at + 1 :]])
    try:
        root = [json.loads(data[data.find(b"\n") + 1 :] if data.startswith(b"//") else data)]
    except (ValueError, RecursionError):
        root = None
    if root is None or random.random() < 0.1:
        at = random.randrange(len(data) + 1)
        new = random.choice([random.randbytes(1), bytes([random.randrange(9)]), b"\xff" * 4, b""])
        return data[:at] + new + data[at + (len(new) or random.randrange(9)) :]
    places, containers = [], [root]
    for container in containers:
        keys = list(container) if isinstance(container, dict) else range(len(container))
        places += [(container, key) for key in keys]
        containers += [container[key] for key in keys if isinstance(container[key], dict | list)]
    (container, key), (other, other_key) = random.choices(places, k=2)
    if container is not root and random.random() < 0.15:
        del container[key]
    else:
        container[key] = copy.deepcopy(other[other_key] if random.random() < 0.25 else random.choice(ODD_VALUES))
    return json.dumps(root[0]).encode()
