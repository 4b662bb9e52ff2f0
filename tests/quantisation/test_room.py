import shutil
import tracemalloc

import pytest

import npgpt
from npgpt.binding import memory as preflight
from npgpt.binding.memory import packed_bytes
from npgpt.binding.spec import open_spec
from npgpt.errors import NpgptError
from npgpt.quantisation import room
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.layerwise import Recipe
from tests.support.tiny import edit_config

GB = 10**9


@pytest.fixture
def memory(monkeypatch):
    def limit(size):
        for module in room, preflight:
            monkeypatch.setattr(module, "available_memory", lambda: size)

    return limit


def test_weights_that_would_fit_are_refused_if_one_layer_cant_be_quantised(large, memory, tmp_path):
    folder = edit_config(large, n_layer=1)
    memory(GB)
    assert packed_bytes(open_spec(folder).architecture, "int4") < 0.7 * GB
    with pytest.raises(NpgptError, match=r"quantising .* GB of memory, but only 1\.0 GB"):
        npgpt.load(folder, quant="int4")
    with pytest.raises(NpgptError, match=r"quantising .* GB of memory, but only 1\.0 GB"):
        quantise_to(open_spec(folder), Recipe("int4"), tmp_path / "out", 1)


def test_without_a_cache_the_weights_and_the_quantiser_need_room_together(large, memory, monkeypatch):
    monkeypatch.setenv("NPGPT_CACHE", str(large / "config.json" / "cache"))
    memory(10 * GB)
    with pytest.raises(NpgptError, match=r"quantising .* 11\.\d GB of memory"):
        npgpt.load(large, quant="int4")


def test_the_estimates_are_what_quantising_takes(tmp_path, monkeypatch):
    from tests.support.random_checkpoint import RandomCheckpoint

    RandomCheckpoint("neox-80", layers=2, narrow=4).write(tmp_path / "model")
    spec = open_spec(tmp_path / "model")
    tracemalloc.start()
    try:
        quantise_to(spec, Recipe("int4"), tmp_path / "out", 2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 < peak / room.working_bytes(spec.architecture, {"float16": 1}, Recipe("int4"), 1024) < 1.3
    written = sum(file.stat().st_size for file in (tmp_path / "out").iterdir())
    assert 0.9 < written / packed_bytes(spec.architecture, "int4") < 1.01
    shutil.rmtree(tmp_path / "model")


def test_the_thorough_method_needs_more_and_points_to_the_quick_one(large, memory):
    memory(4 * GB)
    room.check_room(open_spec(large), Recipe("int4"), 1024)
    with pytest.raises(NpgptError, match="--fast"):
        room.check_room(open_spec(large), Recipe("int4", thorough=True), 8192)
