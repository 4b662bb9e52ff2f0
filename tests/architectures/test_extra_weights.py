"""Weights beside a model's own: a multi-token head, a table that is only looked up, and those that go unused."""

import numpy as np
import pytest

import npgpt
from npgpt.backends.ops import Stage
from npgpt.backends.step import Span
from npgpt.binding.spec import open_spec
from npgpt.errors import BadCheckpoint
from npgpt.loading.load import build_backend
from npgpt.loading.options import LoadOptions
from tests.support.tiny import (
    GGUF,
    TINY,
    assert_close,
    assert_golden,
    edit_tensors,
    golden,
    published_weights,
    read_tensors,
)

TABLE = "model.language_model.embed_tokens_per_layer.weight"


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe_text", "qwen3_next"])
@pytest.mark.parametrize("is_gguf", [False, True])
def test_the_multi_token_head_gives_transformers_logits(name, is_gguf, backend):
    path, expected = GGUF / f"{name}.gguf" if is_gguf else TINY / name, golden(name)
    with npgpt.load(path, backend="numpy") as model:
        hidden = model.hidden_states(expected.ids[:-1])[-1]
    runner = build_backend(open_spec(path).multi_token_head, LoadOptions(path, backend=backend, threads=1))
    logits = runner.step([Span(expected.ids[1:], 0, 0, [range(8)], wanted=len(hidden), given=hidden)]).logits
    assert_close(logits[expected.rows[:-1]], np.load(TINY / name / "golden.npz")["head_logits"])
    runner.close()


def test_files_may_lack_the_multi_token_head(tiny_copy):
    folder = tiny_copy("qwen3_5")
    edit_tensors(folder, {name: None for name in read_tensors(folder) if name.startswith("mtp.")})
    assert open_spec(folder).multi_token_head is open_spec(TINY / "qwen3").multi_token_head is None
    assert_golden(folder, "qwen3_5")


@pytest.mark.parametrize("path", [TINY / "gemma4", GGUF / "gemma4.gguf"])
def test_a_table_that_is_only_looked_up_takes_no_memory(path):
    table = published_weights(open_spec(path), Stage(embed=True)).projections["embed_tokens_per_layer"]
    assert table.nbytes == 0
    np.testing.assert_array_equal(table.read(5, 7), read_tensors(TINY / "gemma4")[TABLE][5:7])


def test_a_damaged_row_of_that_table_is_reported_when_it_is_read(tiny_copy, backend):
    table = read_tensors(TINY / "gemma4")[TABLE]
    table[9, 3] = np.nan
    with npgpt.load(edit_tensors(tiny_copy("gemma4"), {TABLE: table}), backend=backend) as model:
        with pytest.raises(BadCheckpoint, match=r"embed_tokens_per_layer.* NaN"):
            model.logits([8, 9])
        assert np.isfinite(model.logits([8, 10])).all()


def test_a_layer_that_shares_its_keys_may_have_weights_for_its_own(tiny_copy):
    tensors = read_tensors(TINY / "gemma4")
    names = [f"model.language_model.layers.0.self_attn.{part}.weight" for part in ("k_proj", "v_proj", "k_norm")]
    unused = {name.replace(".0.", ".2."): tensors[name] for name in names}
    assert_golden(edit_tensors(tiny_copy("gemma4"), unused), "gemma4")
