import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import npgpt
from npgpt.checkpoints import locate
from npgpt.cli import main
from npgpt.quantisation import cache, layerwise
from tests.support.tiny import TINY

IDS = [5, 9, 2, 7]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NPGPT_CACHE", str(tmp_path / "cache"))


def logits(folder, quant="int4"):
    with npgpt.load(folder, quant=quant) as model:
        return model.logits(IDS)


def test_a_hit_reads_no_source_weights_and_a_changed_file_misses(tiny_copy):
    folder = tiny_copy("gpt2")
    first, file = logits(folder), folder / "model.safetensors"
    before = file.stat()
    file.write_bytes(bytes(before.st_size))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(logits(folder), first)
    os.utime(file, ns=(0, before.st_mtime_ns + 1000))
    with pytest.raises(npgpt.NpgptError, match=r"model\.safetensors"):
        logits(folder)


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
    monkeypatch.delattr(layerwise.LayerwiseQuantiser, "block")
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
