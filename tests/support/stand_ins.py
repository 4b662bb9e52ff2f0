"""Tiny models and made-up files, under the names that the manual's examples use."""

import hashlib
import json
import re
import shutil

import numpy as np

import npgpt
from tests.speech.checkpoint import write_coqui
from tests.support.adapters import copy_adapter
from tests.support.chats import CHATML, chat_llama
from tests.support.encoders import embedder
from tests.support.heads import without_head
from tests.support.tiny import TINY, edit_config, read_tensors
from tests.support.torch_writer import write_torch

_OWNERS = "openai-community|distilbert|EleutherAI|HuggingFaceTB|Qwen|bigcode|sentence-transformers|cross-encoder"
_TEMPLATE = "{% if enable_thinking or reasoning_effort %}Think.{% endif %}" + CHATML
_TEXTS = {
    "book.txt": "The cat sat on the mat. " * 30,
    "story.txt": "Once upon a time.",
    "notes/island.txt": "The ferry leaves at six.\n\nThe shop sells bread.",
    "prompts.jsonl": '{"id": "a", "prompt": "Once upon a time"}\n',
    "texts.jsonl": '{"id": "a", "prompt": "A cat sat."}\n',
    "texts.csv": "id,prompt\na,A cat sat.\n",
    "chatml.jinja": CHATML,
}


def fill_hub_cache(cache, manual):
    """Put a tiny model under each Hub id in a text. The BERT both embeds and reranks."""
    for name in set(re.findall(rf"\b(?:{_OWNERS})/[\w.-]*\w", manual)):
        home, commit = cache / f"models--{name.replace('/', '--')}", hashlib.sha1(name.encode()).hexdigest()
        snapshot = home / "snapshots" / commit
        if "MiniLM" in name:
            embedder(snapshot)
        elif "gpt2" in name:
            shutil.copytree(TINY / "gpt2", snapshot)
        else:
            _language_model(snapshot)
        paths = (path for path in snapshot.rglob("*") if path.is_file())
        files = {path.relative_to(snapshot).as_posix(): {"size": path.stat().st_size} for path in paths}
        _write(home / "trees" / f"{commit}.json", json.dumps({"files": files}))
        _write(home / "refs/main", commit)


def fill_working_folder(folder):
    for name, text in _TEXTS.items():
        _write(folder / name, text)
    for name in "runs/support-bot", "runs/sql", "runs/faq", "adapters/sql":
        copy_adapter("lora", folder / name)
    _language_model(folder / "my-fine-tune")
    embedder(folder / "my-embedder")
    without_head(folder / "my-classifier", "gpt2", labels=2)
    _write_nanogpt(folder / "out/ckpt.pt")
    write_coqui(folder / "XTTS-v2")
    npgpt.Audio(np.random.default_rng(0).uniform(-0.3, 0.3, 12000).astype(np.float32), 24000).save(folder / "me.wav")
    shutil.copytree(TINY.parent / "weight-maps", folder / "models/weight-maps")


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def _language_model(folder):
    chat_llama(folder, _TEMPLATE, added=("<fim_prefix>", "<fim_suffix>", "<fim_middle>"))
    return edit_config(folder, max_position_embeddings=1024)


def _write_nanogpt(path):
    """The tiny GPT-2's tables and norms, with blocks that add nothing."""
    config = json.loads((TINY / "gpt2/config.json").read_text())
    width = config["n_embd"]
    shapes = {"c_attn": (3 * width, width), "c_fc": (4 * width, width), "mlp.c_proj": (width, 4 * width)}
    state = {name: each for name, each in read_tensors(TINY / "gpt2").items() if not name.endswith(".bias")}
    state |= {name: np.zeros(shape, np.float32) for name in state for part, shape in shapes.items() if part in name}
    sizes = {name: config[name] for name in ("n_layer", "n_head", "n_embd", "vocab_size")}
    path.parent.mkdir()
    write_torch(path, {"model": state, "model_args": sizes | {"block_size": config["n_positions"]}})
