"""Folders of safetensors files, whole and damaged."""

import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from safetensors.numpy import save_file

from npgpt import NpgptError
from npgpt.checkpoints.locating import locate
from npgpt.checkpoints.maps import list_map
from npgpt.checkpoints.readers.safetensors import read_table
from tests.checkpoints.writers import save, save_sharded, tiny, write_safetensors
from tests.support.tiny import MODELS, assert_golden, edit_config

SECOND = "model-00002-of-00002.safetensors"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
ARRAYS = arrays(st.sampled_from(["f2", "f4", "f8", "i1", "u1", "i8", "?"]), array_shapes(min_dims=0, min_side=0))


@pytest.fixture
def sharded(tmp_path):
    return save_sharded(tmp_path, *tiny("gpt2"))


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.dictionaries(st.text("aé.", min_size=1), ARRAYS, max_size=3))
def test_what_the_library_writes_is_read_back(tmp_path_factory, tensors):
    path = tmp_path_factory.mktemp("table") / "x.safetensors"
    save_file(tensors, path, {"key": "value"})
    entries = read_table(path)
    assert set(entries) == set(tensors)
    for name, values in tensors.items():
        np.testing.assert_array_equal(entries[name].read(), values, strict=True)


@pytest.mark.skipif(os.name == "nt", reason="needs sparse files")
def test_offsets_past_4_gib(tmp_path):
    gap = 5 << 30
    header = {"x": {"dtype": "I32", "shape": [gap // 8 + 1, 2], "data_offsets": [0, gap + 8]}}
    with open(write_safetensors(tmp_path / "x.safetensors", header, b""), "r+b") as file:
        file.seek(gap, os.SEEK_END)
        file.write(np.int32([7, 9]).tobytes())
    assert read_table(tmp_path / "x.safetensors")["x"].rows(gap // 8, gap).tolist() == [[7, 9]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": [3]}, "takes 12"),
        ({"shape": [-2, -1]}, "no valid"),
        ({"shape": [0, 1 << 60], "data_offsets": [0, 0]}, "no valid"),
        ({"dtype": "F8_E4M3"}, "F8_E4M3"),
        ({"data_offsets": [4, 12]}, "overlap"),
        ({"shape": [1 << 40], "data_offsets": [8, 8 + (1 << 42)]}, "truncated"),
    ],
)
def test_a_bad_table(tmp_path, fields, message):
    first = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    path = write_safetensors(tmp_path / "x", {"a": first, "b": first | {"data_offsets": [8, 16]} | fields}, bytes(16))
    with pytest.raises(NpgptError, match=message):
        read_table(path)


@pytest.mark.parametrize("given", ["", "model.safetensors.index.json", "config.json"])
def test_shards(sharded, given):
    assert_golden(sharded / given, "gpt2")


def test_safetensors_win_over_torch_files(sharded):
    (sharded / "pytorch_model.bin").write_bytes(POINTER)
    assert_golden(sharded, "gpt2")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "is truncated"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(POINTER), "git-LFS"),
        (lambda path: path.write_bytes(b"<!DOCTYPE html>"), "not a safetensors file"),
        (lambda path: path.unlink(), "is missing"),
        (lambda path: save_file({}, path), "not there"),
    ],
)
def test_a_damaged_shard_is_named(sharded, damage, message):
    damage(sharded / SECOND)
    source = locate(sharded)
    with pytest.raises(NpgptError, match=f"{SECOND}.*{message}") as raised:
        source.tensors()
    assert source.listing().problems[0] == str(raised.value)


@pytest.mark.parametrize("shard", ["../x.safetensors", "/x", "..\\x", "C:x", "..", "", "a\0", None, ["a"]])
def test_a_shard_must_be_in_the_folder(sharded, shard):
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"wte.weight": shard}}))
    with pytest.raises(NpgptError, match=r"index\.json.*outside its folder"):
        locate(sharded)


def test_a_file_that_shrinks_after_it_was_opened(sharded):
    tensor = next(each for each in locate(sharded).tensors().values() if each.file.name == SECOND)
    (sharded / SECOND).write_bytes(b"")
    with pytest.raises(NpgptError, match="truncated"):
        tensor.read()


def test_no_weights_and_a_choice_of_weights(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(NpgptError, match="has no weights"):
        locate(tmp_path).tensors()
    for name in "ab":
        save(tmp_path, {}, {name: np.ones(1)}, f"{name}.safetensors")
    with pytest.raises(NpgptError, match=r"several weight files \(a.safetensors, b.safetensors\)"):
        locate(tmp_path).tensors()
    assert list(locate(tmp_path / "b.safetensors").tensors()) == ["b"]


@pytest.mark.parametrize("method", ["bitsandbytes", "hqq"])
def test_other_programs_quantisation_is_refused(sharded, method):
    with pytest.raises(NpgptError, match=f"quantization_config.*{method}"):
        locate(edit_config(sharded, quantization_config={"quant_method": method}))


def test_the_fingerprint_follows_the_shards(sharded):
    before = locate(sharded).fingerprint()
    assert locate(str(sharded)).fingerprint() == before
    os.utime(sharded / SECOND, (1, 1))
    assert locate(sharded).fingerprint() != before


@pytest.mark.parametrize(
    ("config", "files", "expected"),
    [
        ({"model": "xtts", "model_args": {}}, ["model.pth", "dvae.pth", "speakers_xtts.pth"], 1),
        ({"model_type": "xtts_gpt"}, ["gpt2_model.safetensors", "xtts-v2.safetensors"], 2),
    ],
)
def test_speech_folders(tmp_path, config, files, expected):
    for file in files:
        save(tmp_path, config, {file: np.ones(1)}, file)
    source = locate(tmp_path)
    assert (source.config["model_type"], list(source.tensors())) == ("xtts", files[:expected])


@pytest.mark.parametrize(("file", "count"), [("gpt2-mixlab.weight_map.json", 149), ("xtts.int4_metadata.json", 368)])
def test_bare_maps(file, count):
    assert len(list_map(MODELS / "weight-maps" / file).tensors) == count


@pytest.mark.parametrize("model", ["", None, b"x", "./absent", "a/b//d", "a\0b", "x" * 5000, "model.safetensors"])
def test_names_that_are_no_model(model):
    with pytest.raises(NpgptError, match="Hub id"):
        locate(model)


def test_a_local_path_has_no_revision(sharded):
    with pytest.raises(NpgptError, match="no revision"):
        locate(sharded, revision="step1000")
