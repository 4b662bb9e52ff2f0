import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npgpt
from npgpt import NpgptError
from npgpt.checkpoints.locating import locate
from npgpt.checkpoints.tensor import FileTensor
from npgpt.weights.format import FORMATS
from tests.checkpoints.writers import save, save_int4, tiny
from tests.support.tiny import MODELS, assert_close, golden

CONFIG = {"model_type": "gpt2"}


def assert_read(source, values):
    tensors = source.tensors()
    for name, expected in values.items():
        np.testing.assert_array_equal(tensors[name].read(), expected, strict=True)
        np.testing.assert_array_equal(tensors[name].rows(1, 4), expected[1:4])


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.tuples(st.integers(8, 13), st.integers(8, 13)),
    st.sampled_from([0, 7, 8]),
    st.sampled_from([None, "low", "high"]),
    st.booleans(),
    st.sampled_from(["model.safetensors", "model_int4.pt"]),
)
def test_every_way_of_storing_reads_exactly(tmp_path_factory, shape, offset, order, flat, file):
    random, folder = np.random.default_rng(shape), tmp_path_factory.mktemp("int4")
    tensors = {name: random.normal(size=size) for name, size in (("a", shape), ("b", shape[::-1]), ("c", shape[1]))}
    values = save_int4(folder, CONFIG, tensors, offset, order, flat, file)
    source = locate(folder, nibble_order=order)
    assert_read(source, values)
    turned = source.tensors()["a"].transposed()
    coded = turned.codes(2, 7).values(FORMATS["q4_0"])
    assert turned.dtype == "q4_0"
    np.testing.assert_array_equal(coded * np.float32(turned.gain), values["a"].T[2:7])


@pytest.mark.parametrize("order", ["low", "high"])
@pytest.mark.parametrize(("up", "down", "turned"), [("c_fc", "c_proj", False), ("fc_in", "fc_out", True)])
def test_the_nibble_order_shows_in_an_mlp(tmp_path, order, up, down, turned, caplog):
    random = np.random.default_rng(0)
    sizes = random.uniform(0.5, 1.5, 256)
    pair = {up: random.normal(size=(64, 256)) * sizes, down: random.normal(size=(256, 64)) * sizes[:, None]}
    tensors = {f"h.0.mlp.{name}.weight": each.T if turned else each for name, each in pair.items()}
    values = save_int4(tmp_path, CONFIG, tensors, 8, order)
    assert_read(locate(tmp_path), values)
    assert not caplog.records


def test_an_order_that_does_not_show_is_low_with_a_warning(tmp_path, caplog):
    values = save_int4(tmp_path, *tiny("gpt2"))
    assert_read(locate(tmp_path), values)
    assert "--nibble-order high" in caplog.text
    assert locate(tmp_path, nibble_order="high").fingerprint() != locate(tmp_path).fingerprint()


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "falcon_7b", "llama"])
def test_any_family_gives_the_logits_of_its_values(tmp_path, name, backend):
    config, tensors = tiny(name)
    floats = save(tmp_path / "floats", config, save_int4(tmp_path / "int4", config, tensors, 8, "high"))
    with (
        npgpt.load(tmp_path / "int4", backend=backend, nibble_order="high", activations="float32") as ours,
        npgpt.load(floats, backend="numpy") as theirs,
    ):
        assert_close(ours.logits(golden(name).ids), theirs.logits(golden(name).ids))
        projections = ours.runtime.engine.backend.weights.projections
        assert {part.format.name for projection in projections.values() for part in projection.parts} == {"q4_0"}


def test_floats_are_codes_only_if_they_are_whole(tmp_path):
    values = save_int4(tmp_path, CONFIG, {"a": np.linspace(-1, 1, 64).reshape(8, 8)})
    for stored in values["a"], np.round(values["a"] * 7):
        assert_read(locate(save(tmp_path, CONFIG, {"a": stored})), values)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"b": np.zeros(1, np.int8)}, "lists tensor 'a', which model.safetensors lacks"),
        ({"a": np.zeros((4, 8), np.uint8)}, "along the last axis"),
        ({"a": np.zeros((8, 4), np.int32)}, "along the last axis"),
        ({"a": np.full((8, 8), 100, np.int8)}, "four bits"),
    ],
)
def test_a_container_that_does_not_match_the_map(tmp_path, stored, message):
    save_int4(tmp_path, CONFIG, {"a": np.ones((8, 8))})
    with pytest.raises(NpgptError, match=message):
        locate(save(tmp_path, CONFIG, stored)).tensors()


@pytest.mark.parametrize("entry", [{"scale": float("nan"), "shape": [2]}, {"scale": 1, "shape": [-2]}, {}, 3])
def test_a_bad_entry_is_named(tmp_path, entry):
    (tmp_path / "int4_metadata.json").write_text(json.dumps({"odd": entry}))
    with pytest.raises(NpgptError, match=r"int4_metadata\.json: tensor 'odd'"):
        locate(tmp_path)


def test_the_speech_map_needs_no_config():
    assert locate(MODELS / "weight-maps" / "xtts.int4_metadata.json").config == {
        "model_type": "xtts",
        "num_hidden_layers": 30,
        "hidden_size": 1024,
        "num_audio_tokens": 1026,
        "max_audio_tokens": 605,
    }


def test_a_listing_reads_no_weights(tmp_path, monkeypatch):
    save_int4(tmp_path, *tiny("gpt2"))
    monkeypatch.delattr(FileTensor, "rows")
    listing = locate(tmp_path).listing()
    assert (listing.tensors["transformer.wte.weight"], listing.problems) == (
        ("model.safetensors", (307, 64), "q4_0"),
        [],
    )


def test_a_nibble_order_for_another_format_is_not_ignored_in_silence(caplog):
    locate(MODELS / "tiny/gpt2", nibble_order="high")
    assert "nibble_order does not apply" in caplog.text
