import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import npgpt
from npgpt.backends.ops import Stage
from npgpt.binding import memory
from npgpt.binding.memory import packed_bytes, published_bytes
from npgpt.binding.spec import open_spec
from npgpt.errors import NpgptError
from npgpt.kernels.calls import PageLayout
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.recipe import Recipe
from npgpt.system import host
from npgpt.weights.format import FLOAT16, INT8
from tests.support.random_checkpoint import RandomCheckpoint
from tests.support.tiny import TINY, edit_config, published_weights

GB = 10**9


@pytest.fixture
def set_memory(monkeypatch):
    return lambda size: monkeypatch.setattr(memory, "available_memory", lambda **_: size)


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
def test_load_says_what_would_fit(large, set_memory, available, quant, message):
    set_memory(available)
    with pytest.raises(NpgptError, match=message):
        npgpt.load(large, quant=quant, backend="numpy")


def test_a_share_of_the_layers_needs_a_share_of_the_memory(large, set_memory):
    set_memory(12 * GB)
    memory.check_weights_fit(open_spec(large), None, Stage(range(10), embed=True))
    with pytest.raises(NpgptError, match="memory"):
        memory.check_weights_fit(open_spec(large), None, Stage(range(14), embed=True))


def test_falcon_40b_fits_in_24_gib(tiny_copy, set_memory):
    sizes = {"num_hidden_layers": 60, "hidden_size": 8192, "ffn_hidden_size": 32768, "vocab_size": 65024}
    folder = edit_config(tiny_copy("falcon_40b"), num_attention_heads=128, num_kv_heads=8, **sizes)
    set_memory(24_500_000_000)  # what an idle system leaves
    memory.check_weights_fit(open_spec(folder), "int4")


def test_a_full_disk(large, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5 * GB))
    with pytest.raises(NpgptError, match=r"GB of disk for .*only 5\.0 GB is free"):
        memory.check_disk(open_spec(large), 9 * GB, large / "new" / "folder")


@pytest.mark.parametrize("name", ["gpt2", "gpt2_scaled_by_depth", "llama"])
def test_the_estimate_is_what_loading_takes(name):
    spec = open_spec(TINY / name)
    loaded = sum(each.parts[0].data.nbytes for each in published_weights(spec).projections.values())
    assert published_bytes(spec, spec.listing()) == loaded


def test_weights_that_would_fit_are_refused_if_one_layer_cant_be_quantised(large, set_memory, tmp_path):
    folder = edit_config(large, n_layer=1)
    set_memory(GB)
    assert packed_bytes(open_spec(folder).architecture, "int4") < 0.7 * GB
    with pytest.raises(NpgptError, match=r"quantising .* GB of memory, but only 1\.0 GB"):
        npgpt.load(folder, quant="int4")
    with pytest.raises(NpgptError, match=r"quantising .* GB of memory, but only 1\.0 GB"):
        quantise_to(open_spec(folder), Recipe("int4"), tmp_path / "out", 1)


def test_without_a_cache_the_weights_and_the_quantiser_need_room_together(large, set_memory, monkeypatch):
    monkeypatch.setenv("NPGPT_CACHE", str(large / "config.json" / "cache"))
    set_memory(10 * GB)
    with pytest.raises(NpgptError, match=r"quantising .* 11\.5 GB of memory"):
        npgpt.load(large, quant="int4")


QUANTISE = """
import re, sys
from pathlib import Path
from npgpt.binding.spec import open_spec
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.recipe import Recipe

def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

spec, before = open_spec(sys.argv[1]), resident("VmRSS")
quantise_to(spec, Recipe("int4", thorough=sys.argv[3] == "True"), Path(sys.argv[2]), 2)
print(resident("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is read from /proc")
@pytest.mark.parametrize(("thorough", "layers", "narrow"), [(False, 2, 4), (False, 1, 16), (True, 1, 16)])
def test_quantising_takes_no_more_than_the_check_allows(tmp_path, set_memory, thorough, layers, narrow):
    RandomCheckpoint("neox-80", layers=layers, narrow=narrow).write(tmp_path / "model")
    spec, effort = open_spec(tmp_path / "model"), Recipe("int4", thorough).effort
    command = [sys.executable, "-c", QUANTISE, tmp_path / "model", tmp_path / "out", str(thorough)]
    peak = int(subprocess.check_output(command))

    def check(available):
        set_memory(available)
        memory.check_quantiser_fits(spec, "int4", effort.tokens, effort.gptq_span, effort.optional_steps)

    with pytest.raises(NpgptError, match="quantising"):
        check(peak)
    check(1.5 * peak + 200e6)  # nor does it refuse what would fit with ease
    written = sum(file.stat().st_size for file in (tmp_path / "out").iterdir())
    assert 0.9 < written / packed_bytes(spec.architecture, "int4") < 1.05
    shutil.rmtree(tmp_path / "model")


def test_a_model_that_fits_only_under_pressure_gets_a_warning(large, monkeypatch, caplog):
    monkeypatch.setattr(memory, "available_memory", lambda under_pressure=False: (20 if under_pressure else 4) * GB)
    memory.check_weights_fit(open_spec(large), "int8")
    assert "only 4.0 GB is free" in caplog.text
    with pytest.raises(NpgptError, match=r"only 20\.0 GB is available.*NPGPT_MEMORY"):
        memory.check_weights_fit(open_spec(large), None)


def test_a_kv_budget_beyond_the_machine_is_refused(monkeypatch):
    monkeypatch.setenv("NPGPT_MEMORY", "24GB")
    npgpt.load(TINY / "gpt2", backend="numpy", kv_memory="24GB").close()
    with pytest.raises(NpgptError, match=r"kv_memory is 500\.0 GB, but .* 24\.0 GB"):
        npgpt.load(TINY / "gpt2", backend="numpy", kv_memory="500GB")


def test_the_thorough_method_needs_more_and_points_to_the_quick_one(large, set_memory):
    set_memory(4 * GB)
    memory.check_quantiser_fits(open_spec(large), "int4", 1024, 128)
    with pytest.raises(NpgptError, match="--fast"):
        memory.check_quantiser_fits(open_spec(large), "int4", 16384, 4096, refit=True)


@pytest.mark.parametrize(("quant", "mapped"), [(None, False), ("int4", True)])
def test_the_default_kv_budget_leaves_room_for_mapped_weights(monkeypatch, quant, mapped):
    """The system counts mapped files as free, and it has already counted weights that were read."""
    with npgpt.load(TINY / "gpt2", quant=quant) as model:
        weights = model.runtime.engine.backend.weights
    monkeypatch.setattr(host, "_free_memory", lambda *_: 10 * weights.nbytes)
    assert memory.default_kv_memory(weights) == (9 if mapped else 10) * weights.nbytes // 2


@pytest.mark.parametrize("size", [64, 128, 256])
def test_an_int8_cache_takes_little_more_than_half_of_float16s_memory(size):
    int8, float16 = (PageLayout.of(each, size).head_entries * each.element_bytes for each in (INT8, FLOAT16))
    assert 0.5 < int8 / float16 <= 0.55


@pytest.mark.parametrize(("size", "budget"), [(2500, 2500), (3e3, 3000), ("4kB", 4000), ("0.1 MiB", 104857)])
def test_sizes(size, budget):
    assert memory.kv_budget(1000, size, 0) == budget


@pytest.mark.parametrize("size", [0, -1, 999, "lots", "", "1e9", float("nan"), True])
def test_bad_sizes(size):
    with pytest.raises(NpgptError, match="kv_memory"):
        memory.kv_budget(1000, size, 0)
