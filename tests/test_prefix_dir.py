"""Prefixes through `load` and the commands, on the native backend: what is found again, and what must not be."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import npgpt
from npgpt.bulk.answers import answer_rows
from npgpt.bulk.rows import parse_row
from npgpt.cli import main
from npgpt.loading import prefixes
from npgpt.quantisation.cache import cache_folder
from tests.support.adapters import copy_adapter
from tests.support.chats import chat_llama, edit_json
from tests.support.server_process import running, wait_until
from tests.support.tiny import edit_config, edit_tensors, read_tensors, stats_of

PROMPT = np.random.default_rng(0).integers(10, 290, 100).tolist()  # three full pages
OPTIONS = {"max_tokens": 4, "seed": 1, "logprobs": 2}


@pytest.fixture
def folder(tmp_path):
    return chat_llama(tmp_path / "model")


def entries(folder):
    return sorted(folder.parent.glob("kept/*/" + "?" * 40))


def generate(folder, prompt=PROMPT, cache_salt=None, **keywords):
    with npgpt.load(folder, threads=1, **{"prefix_dir": folder.parent / "kept"} | keywords) as model:
        return model.generate(prompt, cache_salt=cache_salt, **OPTIONS)


def test_a_second_process_starts_from_disk_with_the_same_bits(folder):
    command = [sys.executable, "-m", "npgpt", "generate", "-m", folder, "--ids", str(PROMPT), "--json", "--threads=1"]
    command += ["--prefix-dir", folder.parent / "kept", "--max-tokens=4", "--seed=1", "--logprobs=2"]
    first, second = (json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL)) for _ in range(2))
    assert (first["cached_tokens"], second["cached_tokens"]) == (0, 96)
    assert first["logprobs"] == second["logprobs"]


def other_weights(folder, _):
    name = "model.layers.0.self_attn.k_proj.weight"
    edit_tensors(folder, {name: 2 * read_tensors(folder)[name]})


def other_source(folder, patch):
    package = shutil.copytree(prefixes._PACKAGE, folder.parent / "npgpt", ignore=shutil.ignore_patterns("__pycache__"))
    patch.setattr(prefixes, "_PACKAGE", package)
    assert generate(folder).cached_tokens == 96
    (package / "kernels" / "attention.py").write_text("")


CHANGES = {
    "weights": other_weights,
    "config": lambda folder, _: edit_config(folder, rms_norm_eps=0.1) and None,
    "adapter": lambda folder, _: {"adapter": copy_adapter("lora", folder.parent / "lora")},
    "quant": lambda *_: {"quant": "int8"},
    "kv_cache": lambda *_: {"kv_cache": "float16"},
    "activations": lambda *_: {"activations": "float32"},
    "salt": lambda *_: {"cache_salt": "another"},
    "numpy": lambda _, patch: patch.setattr(np, "__version__", np.__version__ + ".1"),
    "source": other_source,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_misses(folder, change, monkeypatch):
    generate(folder)
    keywords = CHANGES[change](folder, monkeypatch) or {}
    first, second = generate(folder, **keywords), generate(folder, **keywords)
    assert (first.cached_tokens, second.cached_tokens) == (0, 96)
    assert first == second


def test_an_adapter_with_another_scale_misses(folder):
    generate(folder, adapter=(adapter := copy_adapter("lora", folder.parent / "lora")))
    edit_json(adapter / "adapter_config.json", lora_alpha=1000)
    assert generate(folder, adapter=adapter).cached_tokens == 0


def test_other_codes_from_the_same_recipe_miss(folder, monkeypatch):
    from npgpt.quantisation import recipe

    monkeypatch.setenv("NPGPT_CACHE", str(folder.parent / "cache"))
    before = generate(folder, quant="int8")
    shutil.rmtree(cache_folder())
    monkeypatch.setitem(recipe._EFFORTS, ("int8", False), recipe.Recipe("int8").effort._replace(smoothing=0.2))
    after = generate(folder, quant="int8")
    assert after != before
    assert after.cached_tokens == 0


def test_a_damaged_entry_is_computed_again_and_mended(folder):
    expected = generate(folder)
    second = sorted(entries(folder), key=lambda path: -path.stat().st_mtime_ns)[1]
    second.write_bytes(second.read_bytes()[:-4] + b"oops")
    outs = [generate(folder) for _ in range(2)]
    assert outs == [expected] * 2
    assert [out.cached_tokens for out in outs] == [32, 96]


def test_a_process_that_is_killed_leaves_a_folder_that_works(folder):
    program = f"""
import itertools, npgpt, sys
model = npgpt.load(sys.argv[1], prefix_dir=sys.argv[2], threads=1)
for number in itertools.count():
    model.generate({PROMPT} + [10 + number % 250, 10 + number // 250] * 200, max_tokens=1)
"""
    with running([sys.executable, "-c", program, folder, folder.parent / "kept"]):
        wait_until(lambda: len(entries(folder)) > 40, "some entries", seconds=300)
    for number, cached in (0, 480), (249, 96), (249, 480):
        prompt = PROMPT + [10 + number, 10 + number] * 200
        out = generate(folder, prompt)
        assert (out, out.cached_tokens) == (generate(folder, prompt, prefix_dir=None), cached)


def test_the_limits_apply(folder):
    for memory, cached in (None, len(PROMPT) - 1), (0, 0), ("0", 0):
        with npgpt.load(folder, threads=1, prefix_memory=memory) as model:
            assert [model.generate(PROMPT, **OPTIONS).cached_tokens for _ in range(2)] == [0, cached]
    generate(folder, PROMPT * 10, prefix_disk="100kB")
    assert 0 < sum(path.stat().st_size for path in entries(folder)) <= 100_000


@pytest.mark.parametrize(
    ("name", "value"),
    [("prefix_memory", each) for each in (-1, False, "much")]
    + [("prefix_disk", each) for each in (0, "0", None)]
    + [("prefix_dir", each) for each in ("", True)],
)
def test_a_bad_setting_is_refused_by_name(name, value):
    with pytest.raises(npgpt.InvalidRequest, match=name):
        npgpt.load("no model is looked for", **{name: value})


def test_a_limit_without_a_folder_is_refused(folder):
    result = CliRunner().invoke(main, ["generate", "Hi", "-m", str(folder), "--prefix-disk", "1GB"])
    assert "--prefix-disk would do nothing without --prefix-dir" in result.stderr


@pytest.mark.parametrize("way", ["generate_batch", "rows"])
def test_a_common_prefix_is_computed_once(folder, way):
    prompts = [[*PROMPT, 20 + number] for number in range(8)]
    with npgpt.load(folder, threads=1) as model:
        if way == "rows":
            rows = [parse_row(line, json.dumps({"prompt": prompt})) for line, prompt in enumerate(prompts)]
            list(answer_rows(model, rows, OPTIONS))
        else:
            model.generate_batch(prompts, **OPTIONS)
        assert stats_of(model).prompt_tokens - stats_of(model).cached_tokens == 100 + 8
