import shutil
from types import SimpleNamespace

import pytest

import npgpt
from npgpt.binding import memory as memory_module
from npgpt.binding.memory import published_bytes
from npgpt.binding.published import Published
from npgpt.binding.spec import open_spec
from npgpt.errors import NpgptError
from tests.support.tiny import TINY, edit_config

GB = 10**9


@pytest.fixture
def memory(monkeypatch):
    return lambda size: monkeypatch.setattr(memory_module, "available_memory", lambda: size)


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
    memory.check_fits(open_spec(large), None, range(10))
    with pytest.raises(NpgptError, match="memory"):
        memory.check_fits(open_spec(large), None, range(14))


def test_falcon_40b_fits_in_24_gib(tiny_copy, memory):
    sizes = {"num_hidden_layers": 60, "hidden_size": 8192, "ffn_hidden_size": 32768, "vocab_size": 65024}
    folder = edit_config(tiny_copy("falcon_40b"), num_attention_heads=128, num_kv_heads=8, **sizes)
    memory(24_500_000_000)  # what an idle system leaves
    memory.check_fits(open_spec(folder), "int4")


def test_a_full_disk(large, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5 * GB))
    with pytest.raises(NpgptError, match=r"GB of disk for .*only 5\.0 GB is free"):
        memory.check_disk(open_spec(large), 9 * GB, large / "new" / "folder")


@pytest.mark.parametrize("name", ["gpt2", "gpt2_scaled_by_depth", "llama"])
def test_the_estimate_is_what_loading_takes(name):
    spec = open_spec(TINY / name)
    loaded = sum(each.parts[0].data.nbytes for each in Published(spec).load().projections.values())
    assert published_bytes(spec, spec.source.listing()) == loaded
