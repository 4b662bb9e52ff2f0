import shutil
from types import SimpleNamespace

import pytest

import npgpt
from npgpt.errors import NpgptError
from npgpt.loading import preflight
from npgpt.loading.blueprint import open_blueprint
from npgpt.loading.footprint import stored_bytes
from npgpt.loading.published import Published
from tests.tiny import TINY, edit_config

GB = 10**9


@pytest.fixture
def memory(monkeypatch):
    return lambda size: monkeypatch.setattr(preflight, "available_memory", lambda: size)


@pytest.mark.parametrize(
    ("available", "quant", "message"),
    [
        (24 * GB, None, r"32\.\d GB of memory.*only 24\.0 GB.*--quant int8 \(16\.\d GB\) or --quant int4"),
        (12 * GB, None, r"fit with --quant int4"),
        (12 * GB, "int8", r"with --quant int8, but.*fit with --quant int4"),
        (4 * GB, None, r"Even --quant int4 would need"),
        (4 * GB, "int4", r"smaller model"),
    ],
)
def test_load_says_what_would_fit(large, memory, available, quant, message):
    memory(available)
    with pytest.raises(NpgptError, match=message):
        npgpt.load(large, quant=quant, backend="numpy")


def test_a_share_of_the_layers_needs_a_share_of_the_memory(large, memory):
    memory(12 * GB)
    preflight.check_fits(open_blueprint(large), None, range(10))
    with pytest.raises(NpgptError, match="memory"):
        preflight.check_fits(open_blueprint(large), None, range(14))


def test_falcon_40b_fits_in_24_gib(tiny_copy, memory):
    sizes = {"num_hidden_layers": 60, "hidden_size": 8192, "ffn_hidden_size": 32768, "vocab_size": 65024}
    folder = edit_config(tiny_copy("falcon_40b"), num_attention_heads=128, num_kv_heads=8, **sizes)
    memory(24_500_000_000)  # what an idle system leaves
    preflight.check_fits(open_blueprint(folder), "int4")


def test_a_full_disk(large, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5 * GB))
    with pytest.raises(NpgptError, match=r"GB of disk for .*only 5\.0 GB is free"):
        preflight.check_disk(open_blueprint(large), 9 * GB, large / "new" / "folder")


@pytest.mark.parametrize("name", ["gpt2", "gpt2_scaled_by_depth", "llama"])
def test_the_estimate_is_what_loading_takes(name):
    blueprint = open_blueprint(TINY / name)
    loaded = sum(each.parts[0].data.nbytes for each in Published(blueprint).load().projections.values())
    assert stored_bytes(blueprint, blueprint.source.survey()) == loaded
