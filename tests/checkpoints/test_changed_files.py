"""Files that change under a load, a running model or a stopped job never give a mixed result."""

import json
import os
import shutil
import struct
import sys

import numpy as np
import pytest

import npgpt
from npgpt.backends import mapped
from npgpt.binding import quantised_folder
from npgpt.binding.spec import open_spec
from npgpt.bulk.state import describe_job, state_path
from npgpt.loading.options import LoadOptions
from npgpt.quantisation import cache
from tests.bulk.jobs import prompts, run, write_rows
from tests.checkpoints.writers import tiny
from tests.support.adapters import copy_adapter
from tests.support.changes import retrain
from tests.support.gguf_writer import vocabulary_settings, write_gguf
from tests.support.tiny import MODELS, TINY, edit_config, edit_tensors

IDS = [5, 9, 2, 7]
BLOCK = "npgpt-00001.safetensors"

renames_mapped_files = pytest.mark.skipif(sys.platform == "win32", reason="Windows can't rename a mapped file")


def copy_of(kind, folder):
    """A model of some format, and its weight file."""
    if kind.startswith("lora"):
        return copy_adapter(kind, folder), next(folder.glob("adapter_model.*"))
    if kind == "gguf":
        folder.mkdir()
        file = write_gguf(folder / "model.gguf", *tiny("gpt2"), "Q8_0")
        return file, file
    return shutil.copytree(MODELS / kind, folder), folder / "model.safetensors"


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("kind", ["tiny/gpt2", "packed/gptq", "packed/awq", "gguf", "lora", "lora_codegen"])
def test_a_file_that_changes_after_its_config_or_table_was_read_is_refused(tmp_path, kind, in_place):
    model, file = copy_of(kind, tmp_path / "model")
    source = open_spec(model)
    tensors = source.tensors()
    retrain(file, in_place)
    with pytest.raises(npgpt.BadCheckpoint, match=f"{file.name} was changed"):
        [tensor.read() for tensor in tensors.values()]
    with pytest.raises(npgpt.BadCheckpoint, match=f"{file.name} was changed"):
        source.tensors()


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(MODELS / "stored" / "version-2", tmp_path / "copy")


def test_a_quantised_folder_that_is_swapped_during_a_load_is_refused(folder, monkeypatch):
    def swapping(*arguments, **keywords):
        shutil.copytree(folder.rename(folder.with_name("old")), folder)
        return map_folder(*arguments, **keywords)

    map_folder = quantised_folder.map_folder
    monkeypatch.setattr(quantised_folder, "map_folder", swapping)
    with pytest.raises(npgpt.BadCheckpoint, match="was changed or replaced"):
        npgpt.load(folder, backend="numpy")


@pytest.mark.parametrize("cached", [False, True])
def test_overwriting_a_mapped_file_fails_every_later_request(folder, backend, cached, monkeypatch):
    monkeypatch.setenv("NPGPT_CACHE", str(folder.with_name("cache")))
    model, quant = (TINY / "gpt2", "int8") if cached else (folder, None)
    with npgpt.load(model, quant=quant, backend=backend, threads=1) as loaded:
        loaded.logits(IDS)
        for _ in range(2):  # the second time puts the bytes back
            retrain((cache.entries()[0].folder if cached else folder) / BLOCK)
            with pytest.raises(npgpt.NpgptError, match=f"{BLOCK} was overwritten"):
                loaded.generate(IDS, max_tokens=2)


@renames_mapped_files
def test_a_file_that_is_cut_short_in_mid_reply_fails_it(folder, monkeypatch):
    def cutting(ids, logits):
        if len(ids) == len(IDS) + 2:
            os.truncate(folder / BLOCK, 0)
        return logits

    monkeypatch.setattr(mapped, "CHECK_SECONDS", -1)
    with npgpt.load(folder, backend="numpy") as model, pytest.raises(npgpt.NpgptError, match=BLOCK):
        model.generate(IDS, min_tokens=9, max_tokens=9, logits_processor=cutting)


@renames_mapped_files
def test_a_mapped_file_may_be_touched_replaced_or_deleted(folder):
    file = folder / BLOCK
    with npgpt.load(folder, backend="numpy") as model:
        expected = model.logits(IDS)
        for change in (
            file.touch,
            lambda: file.chmod(0o600),
            lambda: retrain(file, False),
            lambda: shutil.rmtree(folder),
        ):
            change()
            np.testing.assert_array_equal(model.logits(IDS), expected)


@pytest.mark.parametrize("earlier_release", [False, True])
def test_a_job_resumes_on_the_same_weights_and_on_no_others(tiny_copy, tmp_path, earlier_release):
    model, rows, output = tiny_copy("gpt2"), write_rows(tmp_path / "in.jsonl", prompts(2)), tmp_path / "out.jsonl"
    run(rows, output, model=model, backend="numpy")
    if earlier_release:
        state = json.loads(state_path(output).read_text())
        state["model"]["weights"] = state["model"]["weights"].partition("@")[0]
        state["version"] = 1
        state_path(output).write_text(json.dumps(state))
    shutil.copytree(model.rename(tmp_path / "old"), model)  # new inodes
    assert run(rows, output, model=model, backend="numpy").resumed == 2
    retrain(model / "model.safetensors")
    with pytest.raises(npgpt.InvalidRequest, match="another model"):
        run(rows, output, model=model, backend="numpy")


def test_a_headers_end_tokens_leave_a_stored_jobs_digest_alone(tmp_path):
    settings = vocabulary_settings(TINY / "llama", "smollm")
    source = open_spec(write_gguf(tmp_path / "model.gguf", *tiny("llama"), settings=settings))
    state = describe_job("", source, LoadOptions(source.name), {})
    del source.metadata_files["generation_config.json"]
    assert describe_job("", source, LoadOptions(source.name), {}) == state


@pytest.mark.parametrize("row", [0, 4100, 7920, 7999])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_tied_head_that_differs_in_any_one_row_is_refused(tiny_copy, row, dtype):
    folder = edit_config(tiny_copy("gpt2"), vocab_size=8000, tie_word_embeddings=True)
    embedding = np.random.default_rng(0).normal(0, 0.2, (8000, 64)).astype(np.float16)
    head = embedding.astype(dtype)
    edit_tensors(folder, {"transformer.wte.weight": embedding, "lm_head.weight": head})
    npgpt.load(folder, backend="numpy").close()
    head[row] *= -1
    with pytest.raises(npgpt.BadCheckpoint, match="is not a copy"):
        npgpt.load(edit_tensors(folder, {"lm_head.weight": head}), backend="numpy")


@pytest.mark.parametrize("name", ["model-q4_0.bin", "model.gguf", "model.ggml"])
@pytest.mark.parametrize(("magic", "kind"), [(0x67676D6C, "ggml"), (0x67676D66, "ggmf"), (0x67676A74, "ggjt")])
def test_the_formats_before_gguf_are_refused_by_name(tmp_path, name, magic, kind):
    (tmp_path / name).write_bytes(struct.pack("<2I", magic, 3) + bytes(4096))
    with pytest.raises(npgpt.BadCheckpoint, match=f"is in {kind}, an old GGML format.*GGUF"):
        npgpt.load(tmp_path / name)
