import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models

import npgpt
from npgpt.binding import quantised_folder
from npgpt.binding.spec import open_spec
from npgpt.cli import main
from npgpt.errors import WriteError
from npgpt.quantisation.calibration import BUILT_IN, take_sample
from npgpt.quantisation.folder import _peak_bytes, partial_folder
from npgpt.quantisation.layerwise import LayerwiseQuantiser
from npgpt.quantisation.recipe import Recipe
from npgpt.system.files import exclusive, lock_file
from tests.support.tiny import TINY

LLAMA = TINY / "llama"


def quantize(*arguments):
    return CliRunner().invoke(main, ["quantize", *map(str, arguments)])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_fast_folder_is_what_load_makes_and_stands_alone(tmp_path):
    assert quantize(LLAMA, "-o", tmp_path / "out", "--fast").exit_code == 0
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert all(load_file(path) for path in (tmp_path / "out").glob("*.safetensors") if "00000" not in path.name)
    with npgpt.load(tmp_path / "out") as stored, npgpt.load(LLAMA, quant="int4") as loaded:
        assert stored.info.precision == "int4"
        np.testing.assert_array_equal(stored.logits([3, 4, 5]), loaded.logits([3, 4, 5]))
        chat = [{"role": "user", "content": "Hi"}]
        assert stored.chat(chat, seed=1, max_tokens=9) == loaded.chat(chat, seed=1, max_tokens=9)


def stop_once(monkeypatch, when):
    """Press Ctrl-C as the first such stage begins. Returns the numbers of the stages that begin."""
    quantise, begun, stops = LayerwiseQuantiser.quantise, [], [KeyboardInterrupt]

    def stopping(quantiser, stage, progress):
        begun.append(progress.stages)
        if stops and when(stage):
            raise stops.pop()
        return quantise(quantiser, stage, progress)

    monkeypatch.setattr(LayerwiseQuantiser, "quantise", stopping)
    return begun


def test_a_stopped_job_leaves_nothing_that_loads_and_resumes_to_the_same_bytes(tmp_path, monkeypatch):
    assert quantize(LLAMA, "-o", tmp_path / "whole", "--threads", 1).exit_code == 0
    done = stop_once(monkeypatch, lambda stage: 1 in stage.blocks)
    assert quantize(LLAMA, "-o", tmp_path / "out").exit_code == 130
    for leftover in tmp_path / "out", *tmp_path.glob(".out*"):
        with pytest.raises(npgpt.NpgptError):
            npgpt.load(leftover)
    assert quantize(LLAMA, "-o", tmp_path / "out").exit_code == 0
    assert done[:4] == [0, 1, 2, 2]
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("number", [1, 4])  # a block, and the last file
def test_a_failed_write_ends_the_job_which_resumes_from_there(tmp_path, monkeypatch, number):
    def refuse(path, weights):
        if path.name == quantised_folder.stage_file(number):
            raise WriteError("the disk is full")
        write(path, weights)

    write = quantised_folder.write_stage
    assert quantize(LLAMA, "-o", tmp_path / "whole", "--fast", "--threads", 1).exit_code == 0
    with monkeypatch.context() as patch:
        patch.setattr(quantised_folder, "write_stage", refuse)
        assert "the disk is full" in quantize(LLAMA, "-o", tmp_path / "out", "--fast").stderr
    assert quantize(LLAMA, "-o", tmp_path / "out", "--fast", "--threads", 3).exit_code == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("method", ["replace", "rename"])
def test_a_job_that_fails_as_it_ends_keeps_its_work(tmp_path, monkeypatch, method):
    """It is stopped between the moves of two re-fitted layers, or can't move the older folder away."""
    quantize(TINY / "gpt2", "-o", out := tmp_path / "out")
    whole, move, begun = contents(out), getattr(Path, method), stop_once(monkeypatch, lambda _: False)

    def refuse(path, target):
        if path.name in (".npgpt-00002.safetensors", "out"):
            raise KeyboardInterrupt
        return move(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, method, refuse)
        assert quantize(TINY / "gpt2", "-o", out).exit_code == 130
    assert quantize(TINY / "gpt2", "-o", out).exit_code == 0
    assert begun == [0, 1, 2, 3, 4] and contents(out) == whole


def test_a_stopped_job_needs_disk_only_for_what_is_left(tmp_path, monkeypatch):
    def disk_usage(_):
        return SimpleNamespace(free=disk - sum(file.stat().st_size for file in partial_folder(out).glob("npgpt-*")))

    spec, recipe = open_spec(LLAMA), Recipe("int4")
    out, disk = tmp_path / "out", _peak_bytes(spec, recipe, take_sample(spec, recipe, hold_out=True)) - 1
    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    assert "of disk" in quantize(LLAMA, "-o", out, "--fast").stderr
    disk += 1
    stop_once(monkeypatch, lambda stage: stage.head)
    assert quantize(LLAMA, "-o", out, "--fast").exit_code == 130
    assert quantize(LLAMA, "-o", out, "--fast").exit_code == 0


def test_it_replaces_only_its_own_folders(tiny_copy, tmp_path):
    source, out = tiny_copy("llama"), tmp_path / "out"
    before = contents(source)
    assert "holds the model" in quantize(source, "-o", source).stderr
    assert "holds the model" in quantize(source, "-o", tmp_path).stderr
    assert "did not write" in quantize(TINY / "gpt2", "-o", source).stderr
    assert "is a file" in quantize(source, "-o", source / "config.json").stderr
    assert contents(source) == before
    for quant in "int4", "int8":
        assert quantize(source, "-o", out, "--fast", "--quant", quant).exit_code == 0
    assert "already quantised" in quantize(out, "-o", tmp_path / "again").stderr
    (out / "notes.txt").write_text("mine")
    assert "notes.txt" in quantize(source, "-o", out).stderr


def test_calibration_text_in_another_encoding(tmp_path):
    text, made = "Привет, как дела? " * 200, []
    flags = LLAMA, "-o", tmp_path / "out", "--fast", "--calibration", tmp_path / "text"
    for encoding in "utf-8", "cp1251":
        (tmp_path / "text").write_text(text, encoding)
        assert quantize(*flags, "--encoding", encoding).exit_code == 0
        made.append(contents(tmp_path / "out"))
    assert made[0] == made[1]
    assert "--encoding" in quantize(*flags).stderr


def test_calibration_text_as_people_save_it(tmp_path):
    text, made = BUILT_IN.read_text(encoding="utf-8")[5000:9000], []
    for encoding, newline in ("utf-8", "\n"), ("utf-16", "\r\n"):
        (tmp_path / "text").write_text(text, encoding=encoding, newline=newline)
        assert quantize(LLAMA, "-o", tmp_path / "out", "--fast", "--calibration", tmp_path / "text").exit_code == 0
        made.append(contents(tmp_path / "out"))
    quantize(LLAMA, "-o", tmp_path / "out", "--fast")
    assert made[0] == made[1] != contents(tmp_path / "out")
    (tmp_path / "text").write_text("Too short.")
    assert "needs at least" in quantize(LLAMA, "-o", tmp_path / "out", "--calibration", tmp_path / "text").stderr


def test_a_folder_that_cant_be_renamed_is_refused_before_the_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "such as int4" in quantize(LLAMA, "-o", ".").stderr
    (tmp_path / "volume").mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: path.name == "volume")
    assert "mount point" in quantize(LLAMA, "-o", "volume").stderr
    assert [path.name for path in tmp_path.rglob("*")] == ["volume"]


def test_a_refused_job_leaves_no_file(tmp_path):
    assert "absent.txt" in quantize(LLAMA, "-o", tmp_path / "out", "--calibration", tmp_path / "absent.txt").stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("words", [models.WordLevel({"C4": 0}, unk_token="absent"), models.BPE({"\u2669": 0}, [])])
def test_a_tokenizer_that_cant_read_the_built_in_text_counts_as_none(tiny_copy, words):
    folder = tiny_copy("gpt_neox")
    Tokenizer(words).save(str(folder / "tokenizer.json"))
    with npgpt.load(folder, quant="int4") as odd, npgpt.load(TINY / "gpt_neox", quant="int4") as bare:
        np.testing.assert_array_equal(odd.logits([3, 4, 5]), bare.logits([3, 4, 5]))


def test_a_hidden_backup_beside_the_output_is_kept(tmp_path):
    backup = tmp_path / ".out.old" / "notes.txt"
    backup.parent.mkdir()
    backup.write_text("mine")
    assert quantize(LLAMA, "-o", tmp_path / "out", "--fast").exit_code == 0
    assert backup.read_text() == "mine"


def test_a_second_job_is_refused_and_leaves_the_first_its_lock(tmp_path):
    with exclusive(lock := lock_file(tmp_path / "out")):
        assert "another process" in quantize(LLAMA, "-o", tmp_path / "out", "--fast").stderr
        assert lock.exists()
