"""The encoders, against transformers and sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

import npgpt
from npgpt.binding.heads import can_rerank
from npgpt.binding.spec import open_spec
from npgpt.cli import main
from tests.support.encoders import (
    ENCODERS,
    FAMILIES,
    GGUF_FAMILIES,
    GOLDEN,
    LONGEST,
    PAIRS,
    QUERY,
    SETTINGS,
    TEXTS,
    WIDTH,
    as_transformers_saves_it,
    embedder,
    gguf_error,
)
from tests.support.heads import write_json
from tests.support.tiny import TINY, assert_close, edit_config, edit_tensors, read_tensors, stats_of

EXPECTED = dict(np.load(GOLDEN))


def load(folder, **keywords):
    return npgpt.load(folder, **{"backend": "numpy"} | keywords)


def copy(tmp_path, family="bert"):
    return shutil.copytree(ENCODERS / family, tmp_path / family)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(tmp_path, family, backend, caplog):
    with load(embedder(tmp_path / "model", family), backend=backend) as model:
        assert not caplog.records
        assert model.info.context_length == LONGEST
        assert_close(model.embed(TEXTS), EXPECTED[family])
        assert_close(model.hidden_states(TEXTS[3]), EXPECTED[f"{family} hidden"])
        assert_close(model.classify(TEXTS, truncate=True), EXPECTED[f"{family} classes"])
        assert_close(model.classify(PAIRS, truncate=True), EXPECTED[f"{family} pairs"])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_in_its_newest_spelling(tmp_path, family):
    with load(as_transformers_saves_it(embedder(tmp_path / "model", family))) as model:
        assert_close(model.embed(TEXTS), EXPECTED[family])


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_a_file_from_the_converter_of_llama_cpp(family):
    assert gguf_error(ENCODERS / f"{family}.gguf", family) < 1e-5


@pytest.mark.parametrize("name", SETTINGS)
def test_the_modules_and_settings_of_sentence_transformers(tmp_path, name):
    with load(embedder(tmp_path / "model", **SETTINGS[name])) as model:
        vectors = model.embed(TEXTS)
        assert vectors.dtype == np.float32
        assert_close(vectors, EXPECTED[name])
        if f"{name} query" in EXPECTED:
            assert_close(model.embed(TEXTS, prompt_name="query", dimensions=10), EXPECTED[f"{name} query"])
        assert_close(model.embed(TEXTS, "cls", truncate=True), EXPECTED["cls"])  # which goes without them all


def test_rerank(backend, caplog):
    with load(ENCODERS / "bert", backend=backend) as model:
        assert_close(model.rerank(QUERY, iter(TEXTS)), EXPECTED["rerank"])
        assert_close(model.classify([[QUERY, TEXTS[0]]])[:, 0], EXPECTED["rerank"][:1])
        assert model.rerank(QUERY, []).shape == (0,)
    assert "1 of 5 texts were cut" in caplog.text
    assert [can_rerank(open_spec(ENCODERS / family)) for family in ("bert", "xlm-roberta")] == [True, False]


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert"])
def test_the_same_bits_in_any_batch(tmp_path, family):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(list("abcdef"), size)) for size in rng.integers(1, 120, 20)]
    with npgpt.load(embedder(tmp_path / "model", family, **SETTINGS["dense"])) as model:
        for call in (model.embed, lambda documents: model.rerank("a b", documents)):
            alone, steps = np.concatenate([call([text]) for text in texts]), stats_of(model).steps
            np.testing.assert_array_equal(call(texts[::-1]), alone[::-1])
            assert stats_of(model).steps - steps < len(texts) / 2


def test_a_quantised_folder_keeps_the_dense_layers_and_the_classifier(tmp_path):
    folder, output = embedder(tmp_path / "model", **SETTINGS["dense"]), tmp_path / "int8"
    arguments = ["quantize", str(folder), "-o", str(output), "--quant", "int8", "--fast"]
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    with npgpt.load(folder, quant="int8") as model:
        scores = model.rerank(QUERY, TEXTS)
    shutil.rmtree(folder)
    with npgpt.load(output) as model:
        np.testing.assert_array_equal(model.rerank(QUERY, TEXTS), scores)
        assert (model.embed(TEXTS) * EXPECTED["dense"]).sum(1).min() > 0.99
        np.testing.assert_allclose(scores, EXPECTED["rerank"], atol=0.06)


def test_an_adapter_brings_its_classifier_and_may_not_change_the_pooler(tmp_path):
    tensors = read_tensors(ENCODERS / "bert")
    head = {f"base_model.model.classifier.{part}": 2 * tensors[f"classifier.{part}"] for part in ("weight", "bias")}
    base, adapter = edit_config(copy(tmp_path), architectures=["BertModel"]), tmp_path / "adapter"
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "modules_to_save": ["classifier"]}
    write_json(adapter / "adapter_config.json", config)
    save_file(head, adapter / "adapter_model.safetensors")
    with load(base, adapter=adapter) as model:
        assert_close(model.rerank(QUERY, TEXTS), 2 * EXPECTED["rerank"])
    pooler = {"base_model.model.bert.pooler.dense.lora_A.weight": np.ones((1, WIDTH), np.float32)}
    save_file(head | pooler, adapter / "adapter_model.safetensors")
    with load(base, adapter=adapter) as model, pytest.raises(npgpt.BadCheckpoint, match=r"pooler\.dense"):
        model.classify(["a"])


def test_other_dense_weights_make_another_model(tmp_path):
    folder = embedder(tmp_path / "model", modules=[("Identity", 4)])
    before = open_spec(folder).fingerprint()
    save_file({"linear.weight": np.eye(5, WIDTH, dtype=np.float32)}, folder / "2_Dense/model.safetensors")
    assert open_spec(folder).fingerprint() != before


def test_the_names_of_older_files_and_of_masked_language_models(tmp_path):
    folder = embedder(tmp_path / "model")
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta").removeprefix("bert."): values
        for name, values in read_tensors(folder).items()
    }
    tensors |= {"embeddings.position_ids": np.arange(LONGEST)[None], "cls.predictions.bias": np.ones(3, np.float32)}
    save_file(tensors, folder / "model.safetensors")
    with load(folder) as model:
        assert_close(model.embed(TEXTS), EXPECTED["bert"])


def test_nomics_own_names_of_settings(tmp_path):
    folder = embedder(tmp_path / "model", "nomic_bert")
    names = {"hidden_size": "n_embd", "intermediate_size": "n_inner", "num_attention_heads": "n_head"}
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", {names.get(name, name): value for name, value in config.items()})
    with load(folder) as model:
        assert_close(model.embed(TEXTS), EXPECTED["nomic_bert"])


def test_a_tokenizers_lower_case_spares_its_special_tokens(tmp_path):
    path = embedder(tmp_path / "model") / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text()) | {"do_lower_case": True})
    with load(path.parent) as model:
        assert_close(model.embed(TEXTS), EXPECTED["bert"])


def test_a_model_with_one_token_type_is_given_no_second(tmp_path):
    folder = copy(tmp_path, "roberta")  # its tokenizer is BERT's, which gives two
    with load(folder) as model:
        assert model.runtime.pooler.reranking("a", ["b"])[0].request.second is None


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("bert", {"is_decoder": True}),
        ("bert", {"position_embedding_type": "relative_key"}),
        ("roberta", {"pad_token_id": LONGEST + 1}),
        ("mpnet", {"relative_attention_num_buckets": 16}),
        ("nomic_bert", {"prenorm": True}),
        ("modernbert", {"classifier_pooling": "max"}),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, family, setting):
    with pytest.raises(npgpt.BadCheckpoint, match=next(iter(setting))):
        load(edit_config(copy(tmp_path, family), **setting))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", {"activation_function": "torch.nn.Mish"}, "activation Mish"),
        ("config.json", {"use_residual": True}, "sets use_residual"),
        ("config.json", None, "needs its config.json"),
        ("model.safetensors", None, "and its weights"),
        ("model.safetensors", np.ones((4, WIDTH + 1), np.float32), "don't fit its 32 inputs"),
        ("model.safetensors", np.full((4, WIDTH), np.nan, np.float32), "NaN"),
    ],
)
def test_a_dense_module_that_cannot_run_is_named(tmp_path, file, content, message):
    path = embedder(tmp_path / "model", modules=[("Identity", 4)]) / "2_Dense" / file
    path.unlink()
    if content is not None:
        write_json(path, content) if isinstance(content, dict) else save_file({"linear.weight": content}, path)
    with load(tmp_path / "model") as model, pytest.raises(npgpt.BadCheckpoint, match=message):
        model.embed(TEXTS)


def test_refusals(tmp_path):
    tagger = edit_config(copy(tmp_path, "modernbert"), architectures=["ModernBertForTokenClassification"])
    plain = edit_tensors(embedder(tmp_path / "plain"), {"classifier.weight": None, "classifier.bias": None})
    for folder, call, message in [
        (plain, lambda model: model.generate("a"), "embed, rerank or classify"),
        (plain, lambda model: model.score("a"), "embed, rerank or classify"),
        (plain, lambda model: model.embed(["a"], dimensions=WIDTH + 1), "dimensions must be .* to 32"),
        (plain, lambda model: model.embed(["a"], prompt_name="qeury"), "prompt_name must be .*'query'"),
        (plain, lambda model: model.embed([[5]], prompt_name="query"), "must be a string"),
        (plain, lambda model: model.embed([("a", "b")]), "one text"),
        (plain, lambda model: model.embed(TEXTS, "mean"), "context is 150"),
        (plain, lambda model: model.rerank("a", ["b"]), "classifier.weight"),
        (plain, lambda model: model.embed([["a", "b"]]), "embed takes one text"),
        (plain, lambda model: model.embed(np.array("a")), "takes a list"),
        (ENCODERS / "bert", lambda model: model.classify([("a", "b", "c")]), "or a pair of them"),
        (tagger, lambda model: model.classify(["a"]), "ForSequenceClassification"),
        (ENCODERS / "bert", lambda model: model.rerank("a", "b"), "takes a list"),
        (ENCODERS / "bert", lambda model: model.rerank("a", [1]), "must be a string"),
        (ENCODERS / "xlm-roberta", lambda model: model.rerank("a", ["b"]), "one label"),
        (TINY / "llama", lambda model: model.rerank("a", ["b"]), "cross-encoder"),
    ]:
        with load(folder) as model, pytest.raises(npgpt.InvalidRequest, match=message):
            call(model)
