import dataclasses
import inspect
import pydoc

import pytest

import npgpt
from npgpt.loading import prefixes
from npgpt.loading.load import open_text_model
from npgpt.loading.options import LoadOptions
from tests.support.adapters import copy_adapter
from tests.support.tiny import TINY


def test_loads_keywords_are_visible():
    parameters = inspect.signature(npgpt.load).parameters
    assert parameters["backend"].default == "native" and parameters["quant"].kind == inspect.Parameter.KEYWORD_ONLY
    assert "kv_memory" in pydoc.render_doc(npgpt.load) and "digest" not in parameters
    with pytest.raises(TypeError, match="digest"):
        npgpt.load(TINY / "gpt2", digest="")


def test_a_spec_is_frozen_and_leaves_its_source_as_it_was_read():
    spec = open_text_model(LoadOptions(TINY / "gpt2", tokenizer=TINY / "llama"))
    assert spec.metadata_files["tokenizer.json"] == (TINY / "llama/tokenizer.json").read_bytes()
    assert spec.source.metadata_files["tokenizer.json"] == (TINY / "gpt2/tokenizer.json").read_bytes()
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.has_head = False


def test_the_weights_id_changes_with_the_weights_and_nothing_else(tmp_path):
    def weights_id(**keywords):
        options = LoadOptions(TINY / "llama", **keywords)
        return prefixes.weights_id(open_text_model(options), options)

    adapter, tokenizer = copy_adapter("resized", tmp_path / "adapter"), TINY / "gpt2"
    kinds = [{}, {"adapter": adapter}, {"quant": "int8"}, {"quant": "int4"}, {"quant": "int4", "tokenizer": tokenizer}]
    assert len({weights_id(**each) for each in kinds}) == len(kinds)
    assert weights_id(threads=1, tokenizer=tokenizer) == weights_id()
