"""A model's JSON files as editors save them: with a byte-order mark, Windows' line ends, or in UTF-16."""

import json
import shutil

import numpy as np
import pytest

import npgpt
from tests.checkpoints.writers import save_int4, save_mixlab, save_sharded, tiny
from tests.support import encoders
from tests.support.adapters import PACKED, copy_adapter
from tests.support.chats import ASK
from tests.support.tiny import MODELS, TINY


def logits(model):
    return model.logits([5, 9, 2])


def prompt(model):
    return model.tokenizer.encode(model.apply_chat_template([ASK]))


def adapter_with_a_template(folder):
    copy_adapter("patterns", folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "é {{ messages[0].content }}"}))
    base = shutil.copytree(TINY / "llama", folder / "base")
    (base / "chat_template.jinja").write_text("the base's")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))


def quantised(folder):
    shutil.copytree(MODELS / "stored/version-2", folder)
    manifest = json.loads((folder / "npgpt.json").read_text())
    manifest["digests"] |= {name: None for name in manifest["digests"] if name.endswith(".json")}
    (folder / "npgpt.json").write_text(json.dumps(manifest))


FOLDERS = {
    "chat": (lambda folder: shutil.copytree(TINY / "llama", folder), prompt),
    "shards": (lambda folder: save_sharded(folder, *tiny("gpt2")), logits),
    "mixlab": (lambda folder: save_mixlab(folder, *tiny("gpt2")), logits),
    "int4": (lambda folder: save_int4(folder, *tiny("gpt2")), logits),
    "gptq": (lambda folder: shutil.copytree(PACKED / "gptq", folder), logits),
    "adapter": (adapter_with_a_template, prompt),
    "embedder": (
        lambda folder: encoders.embedder(folder, **encoders.SETTINGS["prompts"], **encoders.SETTINGS["dense"]),
        lambda model: model.embed(["The cat"]),
    ),
    "quantised": (quantised, logits),
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_the_result_is_the_same(tmp_path, kind):
    make, use = FOLDERS[kind]
    make(folder := tmp_path / "model")
    texts = {path: path.read_text(encoding="utf-8") for path in folder.rglob("*.json")}
    with npgpt.load(folder, backend="numpy") as model:
        expected = use(model)
    for encoding in ("utf-8-sig", "utf-16", "utf-16-be"):
        for path, text in texts.items():
            path.write_text(f"{text}\n", encoding=encoding, newline="\r\n")
        with npgpt.load(folder, backend="numpy") as model:
            np.testing.assert_array_equal(use(model), expected, encoding)
