"""Damage in a quantised folder or a cache entry is found."""

import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import npgpt
from npgpt.binding.spec import open_spec
from npgpt.checkpoints import identity
from npgpt.checkpoints.store import QUANTISED
from npgpt.cli import main
from npgpt.quantisation import cache
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.recipe import Recipe
from tests.support.tiny import MODELS, TINY, edit_tensors, read_tensors

IDS = [5, 9, 2, 7]
BLOCK = "npgpt-00001.safetensors"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NPGPT_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(MODELS / "stored" / "version-2", tmp_path / "copy")


def logits(model, **options):
    with npgpt.load(model, **options) as loaded:
        return loaded.logits(IDS)


def flip(file, bit=8 * 5000):
    """Its size and its time of change stay as they were."""
    before, content = file.stat(), bytearray(file.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    file.with_suffix(".new").write_bytes(content)
    os.utime(file.with_suffix(".new"), ns=(before.st_atime_ns, before.st_mtime_ns))
    file.with_suffix(".new").replace(file)


def inspect(model, *flags):
    result = CliRunner().invoke(main, ["inspect", str(model), "--json", *flags])
    report = json.loads(result.stdout)
    assert result.exit_code == bool(report["problems"])
    return report


def test_no_flipped_bit_changes_the_logits_without_an_error(folder):
    rng, expected, files, unnoticed = np.random.default_rng(0), logits(folder), sorted(folder.iterdir()), set()
    for n in range(200):
        file = files[n % len(files)]
        flip(file, bit := rng.integers(8 * file.stat().st_size))
        try:
            np.testing.assert_array_equal(logits(folder), expected)
            unnoticed.add(file.name)
        except npgpt.NpgptError:
            pass
        flip(file, bit)
    assert unnoticed <= {"npgpt.json"}
    np.testing.assert_array_equal(logits(folder), expected)


def test_a_warm_start_reads_no_file_again(folder, monkeypatch):
    logits(folder)
    monkeypatch.setattr(identity, "digest", lambda path: pytest.fail(f"{path} was read"))
    logits(folder)
    with open(folder / BLOCK, "ab") as file:
        file.write(b" ")
    with pytest.raises(pytest.fail.Exception):
        logits(folder)


def test_damage_is_found_where_the_check_cant_be_recorded(folder, monkeypatch):
    monkeypatch.setenv("NPGPT_CACHE", str(folder / "config.json" / "cache"))
    assert inspect(folder, "--verify")["verified"] == "8 files match their digests"
    logits(folder)
    flip(folder / BLOCK)
    with pytest.raises(npgpt.BadCheckpoint, match=BLOCK):
        logits(folder)
    assert BLOCK in inspect(folder, "--verify")["problems"][0]


def as_image(folder, monkeypatch):
    """Give the files new inodes and times in whole seconds, as a layer does, and have every mount look read-only."""
    shutil.copytree(folder.rename(folder.with_name("build")), folder)
    for file in folder.iterdir():
        os.utime(file, (0, file.stat().st_mtime_ns // 10**9))
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_RDONLY))


@pytest.mark.skipif(not hasattr(os, "statvfs"), reason="Windows has no read-only mounts")
@pytest.mark.parametrize("record", ["in the folder", "in the cache"])
def test_on_a_read_only_mount_the_builds_record_is_trusted_where_size_and_time_match(folder, monkeypatch, record):
    if record == "in the folder":
        quantise_to(open_spec(TINY / "gpt2"), Recipe("int8"), folder, 1)
        monkeypatch.setenv("NPGPT_CACHE", str(folder / "config.json" / "cache"))
    expected = logits(folder)
    as_image(folder, monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(identity, "digest", lambda path: pytest.fail(f"{path} was read"))
        np.testing.assert_array_equal(logits(folder), expected)
    flip(folder / BLOCK)
    os.utime(folder / BLOCK)
    with pytest.raises(npgpt.BadCheckpoint, match=BLOCK):
        logits(folder)


def test_on_a_writable_mount_size_and_time_are_not_enough(folder):
    quantise_to(open_spec(TINY / "gpt2"), Recipe("int8"), folder, 1)
    flip(folder / BLOCK)
    with pytest.raises(npgpt.BadCheckpoint, match=BLOCK):
        logits(folder)


def test_line_ends_may_change_and_an_edit_can_be_owned_up_to(folder):
    expected = logits(folder)
    for file in folder.glob("*.json"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    np.testing.assert_array_equal(logits(folder), expected)
    (folder / "tokenizer_config.json").write_text("{}")
    with pytest.raises(npgpt.BadCheckpoint, match=r"tokenizer_config\.json' has changed.*null"):
        logits(folder)
    manifest = json.loads((folder / "npgpt.json").read_text())
    manifest["digests"]["tokenizer_config.json"] = None
    (folder / "npgpt.json").write_text(json.dumps(manifest))
    np.testing.assert_array_equal(logits(folder), expected)


@pytest.mark.parametrize("version", [1, 2])
def test_inspect_names_a_listed_file_that_is_gone(version, tmp_path):
    folder = shutil.copytree(MODELS / "stored" / f"version-{version}", tmp_path / "copy")
    (folder / "tokenizer_config.json").unlink()
    assert "tokenizer_config.json" in inspect(folder)["problems"][0]


@pytest.mark.parametrize("looks_unchanged", [False, True])
def test_a_damaged_cache_entry_is_made_again(folder, monkeypatch, looks_unchanged):
    if looks_unchanged:  # as when the disk itself fails
        monkeypatch.setattr(identity.Identity, "of", lambda file: identity.Identity(os.stat(file).st_size, 0, 0, 0))
    expected = logits(TINY / "gpt2", quant="int4")
    (entry,) = cache.entries()
    whole = (entry.folder / BLOCK).read_bytes()
    flip(entry.folder / BLOCK)
    if looks_unchanged:
        assert BLOCK in inspect(TINY / "gpt2", "--verify")["problems"][0]
    np.testing.assert_array_equal(logits(TINY / "gpt2", quant="int4"), expected)
    assert (entry.folder / BLOCK).read_bytes() == whole
    assert "cached int4 copy" in inspect(TINY / "gpt2", "--verify")["verified"]


def test_without_digests_verify_checks_the_values(tiny_copy, tmp_path):
    source, stored = tiny_copy("gpt2"), shutil.copytree(MODELS / "stored" / "version-1", tmp_path / "old")
    assert all("finite" in inspect(model, "--verify")["verified"] for model in (source, stored))
    name, values = next(each for each in read_tensors(source).items() if each[0].endswith("c_fc.weight"))
    edit_tensors(source, {name: values * np.nan})
    content = bytearray((stored / BLOCK).read_bytes())
    first_scale = 8 + int.from_bytes(content[:8], "little") + 512
    content[first_scale : first_scale + 2] = np.float16(np.inf).tobytes()
    (stored / BLOCK).write_bytes(content)
    for model in source, stored:
        assert not inspect(model)["problems"]
        assert "NaN or infinite" in inspect(model, "--verify")["problems"][0]


def test_a_name_that_no_file_can_have_is_missing(folder):
    manifest = json.loads((path := folder / QUANTISED).read_text())
    path.write_text(json.dumps(manifest | {"digests": {"a\0": "0"}, "sizes": {"a\0": 1}}))
    with pytest.raises(npgpt.BadCheckpoint, match="is missing"):
        logits(folder)
