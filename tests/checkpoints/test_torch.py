import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

from npgpt import NpgptError
from npgpt.checkpoints.readers import torch
from npgpt.weights.format import to_float32
from tests.checkpoints.writers import save, save_sharded, tiny
from tests.support.tiny import assert_golden
from tests.support.torch_writer import Streamed, write_torch

SAMPLES = Path(__file__).parent / "samples"  # written by torch: scripts/goldens/make_torch_samples.py


@pytest.mark.parametrize("span", [4 << 20, 16])
@pytest.mark.parametrize("file", ["zip.bin", "legacy.bin", "protocol4.bin", "trainer.pth"])
def test_files_that_torch_wrote(file, span, monkeypatch):
    monkeypatch.setattr(torch, "_SPAN_BYTES", span)
    tensors = torch.read_state_dict(SAMPLES / file)
    with np.load(SAMPLES / "values.npz") as expected:
        assert set(tensors) == set(expected)
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(to_float32(tensor.read()), np.float32(expected[name]), strict=True)
            if tensor.shape:
                np.testing.assert_array_equal(to_float32(tensor.rows(1, 3)), expected[name][1:3])


def test_config_objects_are_inert():
    saved = torch.read_pickle(SAMPLES / "trainer.pth")
    assert (type(saved["config"]), vars(saved["config"]), saved["step"]) == (torch.Inert, {}, 3)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_model_in_one_file(tmp_path, legacy):
    assert_golden(save(tmp_path, *tiny("gptj"), "pytorch_model.bin", legacy), "gptj")


def test_a_model_in_shards(tmp_path):
    assert_golden(save_sharded(tmp_path, *tiny("gpt_neox"), "pytorch_model.bin"), "gpt_neox")


def test_a_streamed_tensor(tmp_path):
    values = np.arange(12, dtype=np.float16).reshape(4, 3)
    write_torch(tmp_path / "x.bin", {"x": Streamed(np.float16, (4, 3), iter(values))})
    np.testing.assert_array_equal(torch.read_pickle(tmp_path / "x.bin")["x"].read(), values, strict=True)


def with_pickle(path, change, compression=zipfile.ZIP_STORED):
    """A checkpoint of one [5, 7] tensor, whose pickle has been edited."""
    write_torch(path, {"x": np.zeros((5, 7), np.float32)})
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name.endswith(".pkl") else data)
    return path


def test_no_code_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(NpgptError, match=r"x\.bin.*\.mkdir"):
        torch.read_pickle(with_pickle(tmp_path / "x.bin", lambda _: pickle.dumps(Payload(), 2)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"QK\0", b"QK\1", "reaches outside"),  # the offset
        (b"K\7K\1\x86", b"K\x08K\1\x86", "reaches outside"),  # the strides
        (b"K\7K\1\x86", b"J\xff\xff\xff\xffK\1\x86", "not valid"),
        (b"K\7K\1\x86", b"K\1\x85", "not valid"),
        (b"K\5K\7\x86q\0K\7K\1", b"M\xff\xffM\xff\xff\x86q\0K\0K\0", "reaches outside"),  # one element, repeated
        (b"K#", b"K$", "too short"),  # the storage's length
    ],
)
def test_a_tensor_must_lie_within_its_storage(tmp_path, old, new, message):
    with pytest.raises(NpgptError, match=message):
        torch.read_pickle(with_pickle(tmp_path / "x.bin", lambda data: data.replace(old, new)))


@pytest.mark.parametrize(
    "hostile",
    [
        b"\x80\2Nr\xff\xff\xff\x7f.",  # a memo of two billion entries
        b"\x80\4\x8e\0\0\0\0\0\1\0\0",  # a terabyte of bytes
        b"\x80\2})" + b"q\0h\0\x86" * 100 + b"Ns.",  # a key whose hash takes 2^100 steps
        b"\x80\2)" + b"\x85" * 100_000 + b".",
    ],
    ids=["memo", "bytes", "hash", "nesting"],
)
def test_pickles_that_would_exhaust_the_standard_reader(tmp_path, hostile):
    with pytest.raises(NpgptError, match=r"x\.bin"):
        torch.read_state_dict(with_pickle(tmp_path / "x.bin", lambda _: hostile))


def test_the_size_of_the_directory_is_limited(monkeypatch):
    monkeypatch.setattr(torch, "MAX_PICKLE_BYTES", 100)
    with pytest.raises(NpgptError, match="directory is over the limit"):
        torch.read_pickle(SAMPLES / "zip.bin")


def test_a_compressed_archive_is_refused(tmp_path):
    with pytest.raises(NpgptError, match="compressed"):
        torch.read_pickle(with_pickle(tmp_path / "x.bin", bytes, zipfile.ZIP_DEFLATED))


@pytest.mark.parametrize("file", ["zip.bin", "legacy.bin"])
@pytest.mark.parametrize("kept", [300, -30])
def test_a_truncated_file_is_named(tmp_path, file, kept):
    (tmp_path / file).write_bytes((SAMPLES / file).read_bytes()[:kept])
    with pytest.raises(NpgptError, match=f"{file}.*truncated"):
        torch.read_pickle(tmp_path / file)
