"""`embed` and `classify`, against transformers and sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import npgpt
from npgpt.cli import main
from tests.bulk.jobs import read_results, results_of, write_rows
from tests.support.heads import (
    FAMILIES,
    GOLDEN,
    POOLINGS,
    TEXTS,
    saved_anew,
    sentence_transformer,
    without_head,
    write_json,
)
from tests.support.tiny import QUANTISED_FOLDER, TINY, edit_config, edit_tensors

EXPECTED = dict(np.load(GOLDEN))


def assert_close(ours, name):
    np.testing.assert_allclose(ours, EXPECTED[name], rtol=0, atol=1e-4, strict=True)


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_checkpoints_with_no_head(tmp_path, family, backend):
    with npgpt.load(without_head(tmp_path / "plain", family), backend=backend) as model:
        assert_close(model.embed(TEXTS, "mean"), f"{family} mean")
    with npgpt.load(without_head(tmp_path / "classifier", family, labels=3), backend=backend) as model:
        assert_close(model.classify(TEXTS), f"{family} classes")


@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_sentence_transformers_folder(tmp_path, pooling):
    folder = sentence_transformer(tmp_path / "model", pooling)
    with npgpt.load(folder) as model:
        assert_close(model.embed(TEXTS), pooling)
    write_json(folder / "1_Pooling/config.json", {"pooling_mode": POOLINGS[pooling].removesuffix("_tokens")})
    with npgpt.load(folder) as model:
        assert_close(model.embed(iter(TEXTS)), pooling)


@pytest.mark.parametrize("name", ["texts", "messages"])
def test_a_newer_sentence_transformers_folder(tmp_path, name):
    with npgpt.load(saved_anew(tmp_path / "model", name == "messages"), backend="numpy") as model:
        same = np.isclose(model.embed(TEXTS), EXPECTED[name], rtol=0, atol=1e-4).all(1)
    assert same.tolist() == [name == "texts" or "<|" not in text for text in TEXTS]  # a message spells no token


def test_the_same_bits_in_any_batch(tmp_path):
    rng = np.random.default_rng(0)
    texts = [rng.integers(1, 300, size) for size in rng.integers(1, 150, 12)]
    with npgpt.load(without_head(tmp_path / "model", "gpt2", labels=3)) as model:
        for call in (model.classify, *(lambda texts, how=how: model.embed(texts, how) for how in POOLINGS)):
            alone = np.concatenate([call([text]) for text in texts])
            with model.stream("a", ignore_eos=True) as other:
                next(other)
                np.testing.assert_array_equal(call(texts), alone)
            np.testing.assert_array_equal(call(texts[::-1]), alone[::-1])
        assert (model.embed([], "last").shape, model.classify([]).shape) == ((0, model.info.width), (0, 3))


def test_a_quantised_folder_keeps_the_pooling_and_the_score_head(tmp_path):
    folder = sentence_transformer(tmp_path / "model", "mean")
    edit_tensors(folder, {"score.weight": np.eye(2, EXPECTED["mean"].shape[1], dtype=np.float32)})
    assert run("quantize", folder, "-o", tmp_path / "int8", "--quant", "int8", "--fast").exit_code == 0
    with npgpt.load(tmp_path / "int8") as model:
        assert (model.embed(TEXTS) * EXPECTED["mean"]).sum(1).min() > 0.99
        np.testing.assert_allclose(model.classify(["a"])[0], model.hidden_states("a")[-1, -1, :2])


def test_an_older_quantised_folder_has_its_score_head_in_json(tmp_path):
    folder = shutil.copytree(QUANTISED_FOLDER, tmp_path / "int8")
    with npgpt.load(folder, backend="numpy") as model:
        last = model.hidden_states([5, 9])[-1, -1]
    write_json(folder / "npgpt_score.json", {"weight": np.eye(2, len(last)).tolist(), "bias": [1, 2]})
    with npgpt.load(folder, backend="numpy") as model:
        np.testing.assert_allclose(model.classify([[5, 9]])[0], last[:2] + np.array([1, 2]), atol=1e-5)


def test_without_a_head_nothing_is_predicted(tmp_path):
    folder = without_head(tmp_path / "model", "gpt_neox")
    with npgpt.load(folder, backend="numpy") as model:
        for call in (model.generate, model.logits, model.score, model.perplexity):
            with pytest.raises(npgpt.InvalidRequest, match="has no head"):
                call("the cat")
    assert json.loads(run("inspect", folder, "--json").stdout)["problems"] == []
    with pytest.raises(npgpt.BadCheckpoint, match="missing tensor: lm_head"):
        npgpt.load(edit_config(folder, architectures=["GPTNeoXForCausalLM"]), backend="numpy")


@pytest.mark.parametrize("keywords", [{"prompt_name": "zz"}, {"truncate": "yes"}], ids=str)
def test_keywords_are_checked_with_no_texts_too(keywords):
    with npgpt.load(TINY / "llama", backend="numpy") as model, pytest.raises(npgpt.InvalidRequest, match=min(keywords)):
        model.embed([], "mean", **keywords)


def test_refusals():
    with npgpt.load(TINY / "llama", backend="numpy") as model:
        for call, message in [
            (lambda: model.embed(["a"]), "no pooling config"),
            (lambda: model.embed(["a"], "first"), "pooling must be"),
            (lambda: model.embed("a", "mean"), "embed takes a list"),
            (lambda: model.embed([[10**6]], "mean"), "token id"),
            (lambda: model.embed(["a " * 500], "mean"), "context"),
            (lambda: model.classify(["a"]), "no score head"),
        ]:
            with pytest.raises(npgpt.InvalidRequest, match=message):
                call()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode_median": True}, "pools by .*median"),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "min"]}, "pools by"),
        ("modules.json", [{"type": "sentence_transformers.models.LSTM"}], "a LSTM module"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense"}], "a Dense module"),
        ("config_sentence_transformers.json", {"truncate_dim": "8"}, "truncate_dim"),
        ("config_sentence_transformers.json", {"default_prompt_name": "q"}, "no such prompt"),
        ("modules.json", {}, "list of objects"),
        ("sentence_bert_config.json", {"max_seq_length": "9"}, "max_seq_length"),
    ],
)
def test_what_is_not_implemented_is_named(tmp_path, file, content, message):
    folder = sentence_transformer(tmp_path / "model", "mean")
    write_json(folder / file, content)
    with npgpt.load(folder, backend="numpy") as model, pytest.raises(npgpt.BadCheckpoint, match=message):
        model.embed(TEXTS)


def test_a_bulk_job_embeds_and_classifies(tmp_path):
    folder, output = without_head(tmp_path / "model", "gpt2", labels=3), tmp_path / "out.jsonl"
    rows = [{"prompt": TEXTS[0]}, {"prompt": TEXTS[1], "embed": False, "classify": True}, {"prompt": "", "score": True}]
    run("batch", write_rows(tmp_path / "in.jsonl", rows), "-o", output, "-m", folder, "--embed", "--pooling", "mean")
    embedded, classified, both = read_results(output)
    np.testing.assert_allclose(embedded["embedding"], EXPECTED["gpt2 mean"][0], atol=1e-4)
    np.testing.assert_allclose(classified["logits"], EXPECTED["gpt2 classes"][1], atol=1e-4)
    assert "to score and to embed" in both["error"]


def test_a_bulk_job_is_not_resumed_with_another_pooling_config(tmp_path):
    folder, rows = sentence_transformer(tmp_path / "model", "mean"), write_rows(tmp_path / "in", [{"prompt": "a"}])
    results_of(rows, {"embed": True}, folder)
    write_json(folder / "1_Pooling/config.json", {"pooling_mode": "lasttoken"})
    with pytest.raises(npgpt.InvalidRequest, match="another pooling config"):
        results_of(rows, {"embed": True}, folder)


def test_a_model_with_vision_keeps_its_padding_token_in_its_text_config(tiny_copy):
    folder = tiny_copy("gemma3")
    text_config = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text_config | {"pad_token_id": 7})
    edit_tensors(folder, {"score.weight": np.eye(2, text_config["hidden_size"], dtype=np.float32)})
    with npgpt.load(folder, backend="numpy") as model:
        np.testing.assert_array_equal(*model.classify([[5, 9, 7, 7], [5, 9]]))
