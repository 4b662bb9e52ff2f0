"""The tiny checkpoints in models/tiny, and transformers' results for them (from scripts/goldens/make_golden.py)."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

import npgpt
from npgpt.backends.stages import weights_used
from npgpt.binding.published import PublishedWeights
from npgpt.checkpoints.locating import locate
from npgpt.weights.format import to_float32

MODELS = Path(__file__).parents[2] / "models"
TINY = MODELS / "tiny"
GGUF = MODELS / "gguf"  # some of those, as llama.cpp's converter wrote them
QUANTISED_FOLDER = MODELS / "stored" / "version-1"
TEXT_MODELS = sorted(path.parent.name for path in TINY.glob("*/golden.npz") if not path.parent.name.startswith("xtts"))


class Golden(NamedTuple):
    prompt: list[int]
    greedy: list[int]  # the continuation of the prompt; it holds no special token
    rows: list[int]  # the places in `ids` whose outputs are recorded
    logits: np.ndarray  # [rows, vocab]
    hidden_states: np.ndarray  # [layers + 1, rows, width]

    @property
    def ids(self):
        return self.prompt + self.greedy


def golden(name):
    with np.load(TINY / name / "golden.npz") as file:
        return Golden(*(file[key].tolist() for key in Golden._fields[:3]), file["logits"], file["hidden_states"])


def read_tensors(folder):
    """A checkpoint's tensors; bfloat16 ones as float32."""
    stored = locate(folder).tensors()
    return {name: to_float32(each.read()) if each.dtype == "bfloat16" else each.read() for name, each in stored.items()}


def published_weights(spec, stage=None, threads=1):
    return PublishedWeights(spec, threads).read(weights_used(spec.architecture, stage))


def edit_tensors(folder, changes):
    """Set tensors of a copied checkpoint; None removes one."""
    tensors = {name: np.array(each) for name, each in (read_tensors(folder) | changes).items() if each is not None}
    save_file(tensors, folder / "model.safetensors")
    return folder


def copy_with_tools(folder):
    """The tiny Llama, with a context that holds tools, and a template that takes them, and can reason."""
    shutil.copytree(TINY / "llama", folder)
    turns = '{{ tools }}<tool_call>\n{"name": ...}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}'
    (folder / "chat_template.jinja").write_text(turns + "{{ '<think>' if reasoning_effort == 'high' else '</think>' }}")
    return edit_config(folder, max_position_embeddings=16384)


def backend_of(model):
    return model.runtime.engine.backend


def weights_of(model):
    return backend_of(model).weights


def stats_of(model):
    return model.runtime.engine.stats()


def scheduler_of(model):
    return model.runtime.engine._driver.scheduler


def page_bytes(model):
    """Of a page of each cache group."""
    return sum(group.page_bytes for group in backend_of(model).groups)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def assert_close(ours, theirs):
    """Equal to float32's rounding error."""
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=3e-5 * np.abs(theirs).max())


def assert_golden(folder, name, backend="numpy"):
    expected = golden(name)
    with npgpt.load(folder, backend=backend, activations="float32") as model:
        assert_close(model.logits(expected.ids)[expected.rows], expected.logits)
