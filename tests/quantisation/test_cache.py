import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from threadpoolctl import threadpool_info, threadpool_limits

import npgpt
from npgpt.checkpoints import identity
from npgpt.checkpoints.locating import locate
from npgpt.cli import main
from npgpt.quantisation import cache, layerwise
from npgpt.system.files import exclusive, lock_file
from tests.support.changes import retrain
from tests.support.tiny import MODELS, TINY

IDS = [5, 9, 2, 7]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NPGPT_CACHE", str(tmp_path / "cache"))


def logits(folder, quant="int4"):
    with npgpt.load(folder, quant=quant) as model:
        return model.logits(IDS)


def test_a_hit_reads_no_source_weights_and_new_ones_miss_whatever_their_time(tiny_copy, monkeypatch):
    folder = tiny_copy("gpt2")
    first, file = logits(folder), folder / "model.safetensors"
    with monkeypatch.context() as patch:
        patch.delattr(layerwise.LayerwiseQuantiser, "quantise")
        file.chmod(0o640)  # which has it hashed once more
        logits(folder)
        patch.setattr(identity, "digest", lambda path: pytest.fail(f"{path} was read"))
        np.testing.assert_array_equal(logits(folder), first)
    retrain(file)
    assert not np.array_equal(logits(folder), first)
    assert len(cache.entries()) == 1


def test_the_least_recently_used_entry_goes_when_the_cache_is_full(tmp_path, monkeypatch):
    a, b, c = (shutil.copytree(TINY / "gpt2", tmp_path / name) for name in "abc")
    logits(a), logits(b)
    for age, entry in enumerate(sorted(cache.entries(), key=lambda each: each.source)):
        os.utime(entry.folder, (age, age))
    logits(a)
    monkeypatch.setenv("NPGPT_CACHE_LIMIT", str(entry.bytes * 5 // 2))
    logits(c)
    assert sorted(entry.source for entry in cache.entries()) == ["a", "c"]
    monkeypatch.setenv("NPGPT_CACHE_LIMIT", "1")
    logits(b)
    assert [entry.source for entry in cache.entries()] == ["b"]
    monkeypatch.setenv("NPGPT_CACHE_LIMIT", "plenty")
    with pytest.raises(npgpt.InvalidRequest, match="NPGPT_CACHE_LIMIT"):
        logits(b)


def test_deleted_checkpoints_leave_no_entries_locks_or_records(tmp_path):
    for name in "abc":
        logits(folder := shutil.copytree(TINY / "gpt2", tmp_path / name))
        shutil.rmtree(folder)
    (entry,) = cache.entries()
    assert list(cache.cache_folder().iterdir()) == [entry.folder]
    assert len(list((tmp_path / "cache" / "verified").iterdir())) == 2  # the last checkpoint's, and its entry's
    CliRunner().invoke(main, ["cache", "clear"])
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
@pytest.mark.parametrize("private", [None, "gpt2/model.safetensors", "gpt2/tokenizer.json", "gpt2", "."])
def test_an_entry_is_no_more_readable_than_its_source(tmp_path, private):
    folder = shutil.copytree(TINY / "gpt2", tmp_path / "models" / "gpt2")
    for path in folder.parent, *folder.parent.rglob("*"):
        path.chmod(0o755)
    (made_here := tmp_path / "usual").touch()
    if private:
        (folder.parent / private).chmod(0o700)
    logits(folder)
    (entry,) = cache.entries()
    modes = {path.stat().st_mode & 0o044 for path in (entry.folder, *entry.folder.iterdir())}
    assert modes == {0 if private else made_here.stat().st_mode & 0o044}


def test_clearing_a_name_that_is_not_there_fails():
    logits(TINY / "gpt2")
    result = CliRunner().invoke(main, ["cache", "clear", "gtp2"])
    assert result.exit_code and "'gtp2'" in result.stderr and len(cache.entries()) == 1


def test_the_quick_method_keeps_blas_to_one_thread_only_while_it_runs(monkeypatch):
    def blas_threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    def watched(*arguments):
        during.update(blas_threads())
        return quantise(*arguments)

    during, quantise = set(), layerwise.LayerwiseQuantiser.quantise
    monkeypatch.setattr(layerwise.LayerwiseQuantiser, "quantise", watched)
    with threadpool_limits(2, "blas"):
        logits(TINY / "llama")
        assert (during, blas_threads()) == ({1}, {2})


def test_a_new_save_of_a_checkpoint_replaces_its_entry_and_no_other(tiny_copy):
    folder = tiny_copy("gpt2")
    logits(TINY / "gpt2"), logits(folder, "int8")
    for save in range(3):
        os.utime(folder / "model.safetensors", (save, save))
        logits(folder)
    assert sorted(entry.precision for entry in cache.entries()) == ["int4", "int4", "int8"]


def test_an_entry_of_the_first_release_is_replaced():
    old = shutil.copytree(MODELS / "stored" / "version-1", cache.cache_folder() / "0123")
    logits(TINY / "llama")
    assert old.exists()
    logits(TINY / "gpt2")
    assert not old.exists()


def test_a_plain_load_does_not_pass_through_quantisation():
    program = f"import npgpt, sys; npgpt.load({str(TINY / 'llama')!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "npgpt.binding" in modules and "npgpt.quantisation" not in modules


def test_a_damaged_entry_is_made_again():
    first = logits(TINY / "gpt2")
    (entry,) = cache.entries()
    (entry.folder / "npgpt-00001.safetensors").write_bytes(b"torn")
    np.testing.assert_array_equal(logits(TINY / "gpt2"), first)


def test_without_a_writable_cache_the_result_is_the_same(tmp_path, monkeypatch, caplog):
    cached = logits(TINY / "gpt_neox")
    monkeypatch.setenv("NPGPT_CACHE", str(TINY / "gpt2" / "config.json" / "cache"))
    np.testing.assert_array_equal(logits(TINY / "gpt_neox"), cached)
    assert caplog.text.count("NPGPT_CACHE") == 1


def test_a_disk_that_fills_up_midway_falls_back_to_memory(monkeypatch, caplog):
    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        in_memory = logits(TINY / "gpt2")
    assert "No space left" in caplog.text and not cache.entries()
    np.testing.assert_array_equal(logits(TINY / "gpt2"), in_memory)


def test_a_download_that_would_leave_no_room_for_the_cache_is_foreseen(tiny_copy, monkeypatch, caplog):
    folder = tiny_copy("gpt2")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    monkeypatch.setattr(type(locate(folder)), "download_bytes", lambda _: 10**9)
    logits(folder)
    assert "1.0 GB of disk" in caplog.text and not cache.entries()


def test_processes_that_miss_at_once_share_one_entry(monkeypatch):
    program = f"import npgpt; print(npgpt.load({str(TINY / 'llama')!r}, quant='int4').logits({IDS}).tolist())"
    processes = [subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) for _ in range(4)]
    outputs = [json.loads(process.communicate()[0]) for process in processes]
    monkeypatch.delattr(layerwise.LayerwiseQuantiser, "quantise")
    assert outputs == [logits(TINY / "llama").tolist()] * 4
    assert len(cache.entries()) == 1


def test_list_and_clear():
    def listed(*arguments):
        entries = json.loads(CliRunner().invoke(main, ["cache", *arguments, "--json"]).stdout)["entries"]
        return sorted((entry["source"], entry["precision"]) for entry in entries)

    logits(TINY / "gpt2"), logits(TINY / "gpt2", "int8"), logits(TINY / "llama")
    assert listed() == [("gpt2", "int4"), ("gpt2", "int8"), ("llama", "int4")]
    assert listed("clear", "llama") == [("llama", "int4")]
    assert len(listed("clear")) == 2
    assert listed("list") == []


def test_clearing_leaves_a_running_model_working_and_no_half_entry():
    logits(TINY / "llama")
    with npgpt.load(TINY / "gpt2", quant="int4") as model:
        first, before = model.logits(IDS), [entry for entry in cache.entries() if entry.source == "gpt2"]
        result = CliRunner().invoke(main, ["cache", "clear"])
        assert result.exit_code == 0
        assert cache.entries() == (before if sys.platform == "win32" else [])
        assert ("kept" in result.stderr) == (sys.platform == "win32")
        np.testing.assert_array_equal(model.logits(IDS), first)
    assert all(map(cache.remove, cache.entries())) and not cache.entries()


def test_clearing_names_an_entry_that_is_being_written():
    logits(TINY / "gpt2")
    (entry,) = cache.entries()
    with exclusive(lock_file(entry.folder)):
        result = CliRunner().invoke(main, ["cache", "clear", "--json"])
    assert json.loads(result.stdout) == {"entries": []} and f"kept {entry.folder.name}" in result.stderr
    assert cache.entries() == [entry]
