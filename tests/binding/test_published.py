import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import npgpt
from npgpt.backends.ops import Stage
from npgpt.binding import published
from npgpt.binding.published import PublishedWeights
from npgpt.binding.spec import open_spec
from npgpt.checkpoints.tensor import LazyTensor
from npgpt.errors import NpgptError
from npgpt.weights.matrix import Codes
from tests.support.tiny import TINY, assert_golden, edit_config, edit_tensors, published_weights, read_tensors

GPT2 = read_tensors(TINY / "gpt2")
EMBEDDING = GPT2["transformer.wte.weight"]
MASK = np.tri(8, dtype=bool)[None, None]


def spoiled(name, value):
    values = GPT2[name].copy()
    values.flat[-1] = value
    return {name: values}


def with_tensors(name, change):
    """A tiny model's spec, with each stored tensor passed through `change`."""
    spec = open_spec(TINY / name)
    tensors = {key: change(key, each) for key, each in spec.tensors().items()}
    return replace(spec, rename=lambda _: tensors)


@pytest.mark.parametrize(
    "changes",
    [
        {"lm_head.weight": EMBEDDING},
        {"lm_head.weight": EMBEDDING.astype(np.float32)},
        {"lm_head.weight": EMBEDDING, "transformer.wte.weight": None},
        dict.fromkeys(GPT2) | {name.removeprefix("transformer."): each for name, each in GPT2.items()},
        {"transformer.h.0.attn.bias": MASK, "transformer.h.2.attn.masked_bias": np.float32(-1e4)},
        {name: each.astype(np.float64) for name, each in GPT2.items()},
    ],
    ids=["head copy", "wider head copy", "head only", "no prefix", "buffers", "float64"],
)
def test_ways_to_publish_one_model(tiny_copy, changes):
    assert_golden(edit_tensors(tiny_copy("gpt2"), changes), "gpt2")


def test_one_matrix_from_tensors_of_different_types(tiny_copy):
    name = "transformer.h.1.attn.k_proj.weight"
    folder = edit_tensors(tiny_copy("gptj"), {name: read_tensors(TINY / "gptj")[name].astype(np.float32)})
    assert_golden(folder, "gptj")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transformer.h.1.attn.c_attn.bias": None}, "missing tensor: h.1.attn.c_attn.bias"),
        ({"transformer.h.0.lora.weight": MASK}, "unexpected tensor: transformer.h.0.lora.weight"),
        (
            {"transformer.wte.weight": EMBEDDING[:-1]},
            r"transformer.wte.weight is \[306, 64\] but should be \[307, 64\]",
        ),
        ({"transformer.wte.weight": EMBEDDING.astype(np.int8)}, "transformer.wte.weight is int8"),
        ({"wte.weight": EMBEDDING}, "is a second"),
        ({"lm_head.weight": -EMBEDDING}, "lm_head.weight is not a copy.*tie_word_embeddings"),
        ({"lm_head.weight": -EMBEDDING.astype(np.float32)}, "lm_head.weight is not a copy"),
        ({"lm_head.weight": np.vstack([EMBEDDING[:32], EMBEDDING[:31:-1]])}, "lm_head.weight is not a copy"),
        ({"lm_head.weight": np.vstack([EMBEDDING[:-1], EMBEDDING[:1]])}, "lm_head.weight is not a copy"),
        (spoiled("transformer.wte.weight", np.nan), "transformer.wte.weight in model.safetensors holds NaN"),
        (spoiled("transformer.h.2.mlp.c_fc.weight", np.inf), "h.2.mlp.c_fc.weight in model.safetensors holds NaN"),
        (spoiled("transformer.ln_f.bias", -np.inf), "ln_f.bias in model.safetensors holds NaN"),
    ],
)
def test_a_bad_tensor_is_named(tiny_copy, changes, message):
    with pytest.raises(NpgptError, match=message):
        published_weights(open_spec(edit_tensors(tiny_copy("gpt2"), changes)))


def test_layers_that_the_config_lacks_are_refused(tiny_copy):
    with pytest.raises(NpgptError, match=r"unexpected tensors: transformer\.h\.2\."):
        PublishedWeights(open_spec(edit_config(tiny_copy("gpt2"), n_layer=2)))


@pytest.mark.parametrize("name", ["gpt2", "gpt2_scaled_by_depth", "codegen", "falcon_40b", "llama_biased"])
def test_slabs_that_cut_across_runs(monkeypatch, name):
    monkeypatch.setattr(published, "_SLAB_BYTES", 1)
    assert_golden(TINY / name, name)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("npgpt-load")]


@pytest.mark.parametrize(("name", "precision"), [("gpt2", "float16"), ("llama", "bfloat16")])
def test_16_bit_weights_stay_16_bit(name, precision):
    weights = published_weights(open_spec(TINY / name))
    assert {each.parts[0].format.name for each in weights.projections.values()} == {weights.precision} == {precision}


def test_only_the_layers_asked_for_are_loaded():
    weights = published_weights(open_spec(TINY / "gpt2"), Stage(range(1, 2)))
    assert {key[:4] for key in (*weights.projections, *weights.norms)} == {"h.1."}


class Counted(LazyTensor):
    def __init__(self, original):
        self.file, self.shape, self.dtype, self.original = original.file, original.shape, original.dtype, original
        self.reads = []

    def rows(self, start, stop):
        self.reads.append((start, stop))
        return self.original.rows(start, stop)


def test_a_transposed_matrix_is_read_once_and_in_slabs(monkeypatch):
    monkeypatch.setattr(published, "_SLAB_BYTES", 1)
    spec, name = with_tensors("gpt2", lambda _, each: Counted(each)), "transformer.h.0.attn.c_attn.weight"
    (matrix,) = PublishedWeights(spec).projection(spec.architecture.layers[0].attention.qkv).parts
    np.testing.assert_array_equal(matrix.read(0, 192), GPT2[name].T)
    assert spec.tensors(False)[name].reads == [(0, 32), (32, 64)]


class Coded(LazyTensor):
    def __init__(self, shape, gain):
        self.file, self.shape, self.dtype, self.gain = Path("coded"), shape, "q4_0", gain
        random = np.random.default_rng(shape)
        self.all = Codes(random.integers(0, 16, shape, np.uint8), random.random((shape[0], 2)).astype(np.float16))

    def codes(self, start, stop):
        return self.all.map(lambda field: field[start:stop])

    def rows(self, start, stop):
        codes, scales, *_ = self.codes(start, stop)
        return (codes - np.float32(8)) * np.repeat(scales, 32, 1).astype(np.float32) * np.float32(self.gain)


@pytest.mark.parametrize(("key_gain", "parts"), [(0.5, 1), (0.25, 3)])
def test_codes_are_kept_whether_or_not_their_gains_agree(key_gain, parts):
    def code(name, each):
        return Coded(each.shape, key_gain if "k_proj" in name else 0.5) if "self_attn" in name else each

    spec = with_tensors("llama", code)
    matrices = PublishedWeights(spec).projection(spec.architecture.mixers[0].branch.qkv).parts
    stored = [spec.tensors(False)[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkv"]
    assert [matrix.format.name for matrix in matrices] == ["q4_0"] * parts
    ours = np.concatenate([matrix.read(0, matrix.rows) for matrix in matrices])
    np.testing.assert_array_equal(ours, np.concatenate([each.read() for each in stored]))


def test_one_thread_loads_on_one_thread(monkeypatch):
    sizes = []
    monkeypatch.setattr(published, "ThreadPoolExecutor", lambda size, _: sizes.append(size) or ThreadPoolExecutor(size))
    for threads in 1, 3:
        npgpt.load(TINY / "gpt2", threads=threads, backend="numpy").close()
    assert sizes == [1, 3]
