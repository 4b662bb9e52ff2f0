import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import npgpt
from npgpt.binding import adapted, published
from npgpt.cli import main
from npgpt.inspection.report import inspect_model
from npgpt.loading.load import load_text_model, open_text_model
from npgpt.loading.options import LoadOptions
from npgpt.model import Model
from npgpt.quantisation import cache
from tests.bulk.jobs import prompts, read_results, run, write_rows
from tests.support.adapters import (
    ADAPTERS,
    NAMES,
    adapter_tensors,
    assert_agrees,
    base_of,
    copy_adapter,
    divergence,
    logits_and_golden,
)
from tests.support.tiny import TINY, assert_close, assert_golden, edit_tensors

LLAMA = TINY / "llama"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def load(model, **keywords):
    return npgpt.load(model, **{"backend": "numpy", "threads": 1} | keywords)


@pytest.mark.parametrize("name", NAMES)
def test_each_kind_agrees_with_peft(name, backend, monkeypatch):
    monkeypatch.setattr(published, "_SLAB_BYTES", 1)  # several slabs a matrix
    monkeypatch.setattr(adapted, "_SLAB_VALUES", 1000)
    with load(base_of(name), adapter=ADAPTERS / name, backend=backend) as model:
        assert_agrees(model, name)


@pytest.mark.parametrize(
    ("name", "tied"),
    [("lora", True), ("resized", True), ("saved_embedding_tied", True), ("embedding", False), ("head", False)],
)
def test_a_tied_pair_is_held_twice_only_if_it_was_trained_apart(name, tied):
    architecture = open_text_model(LoadOptions(base_of(name), adapter=ADAPTERS / name)).architecture
    assert (architecture.output is architecture.tokens) == tied


def test_a_resized_embedding_comes_with_the_adapters_tokenizer():
    with load(LLAMA, adapter=ADAPTERS / "resized") as model:
        assert model.info.vocab == 312
        assert model.tokenizer.encode("<new311>") == [311]


def test_a_classifier_brings_its_score_head(tmp_path):
    with load(LLAMA, adapter=ADAPTERS / "classifier") as model, np.load(ADAPTERS / "classifier/classes.npz") as file:
        assert_close(model.classify([file["ids"].tolist()]), file["logits"])
    lora = {"base_model.model.score.lora_A.weight": np.ones((2, 64), "f")}
    with pytest.raises(npgpt.BadCheckpoint, match="a LoRA on score"):
        load(copy_adapter("classifier", tmp_path, lora))


def test_an_adapters_chat_template_replaces_the_bases(tiny_copy, tmp_path):
    base, adapter = tiny_copy("llama"), copy_adapter("lora", tmp_path / "adapter")
    (base / "chat_template.jinja").write_text("the base's own")
    (adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": "!"}))
    with load(base, adapter=adapter) as model:
        assert model.chat([{"role": "user", "content": "Hello"}], max_tokens=1).prompt_tokens == 1


@pytest.mark.parametrize("file", ["", "adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_given_as_the_model_finds_its_base(tmp_path, file):
    folder = copy_adapter("lora", tmp_path / "adapter")
    shutil.copy(LLAMA / "config.json", folder)  # as some trainers do
    with load(folder / file) as model:
        assert_agrees(model, "lora")
        assert model.info.name == str(folder / file)


@pytest.mark.parametrize(("base", "message"), [(None, "names no base"), ("/content/gone/", "/content/gone/ does not")])
def test_a_base_that_is_not_there_is_named(tmp_path, base, message):
    with pytest.raises(npgpt.BadCheckpoint, match=f"{message}.*give the base as the model"):
        load(copy_adapter("lora", tmp_path, base_model_name_or_path=base))


def test_an_adapter_among_a_models_files_is_applied_once_or_named(tiny_copy, caplog):
    folder = copy_adapter("lora", tiny_copy("llama"))
    for adapter in (None, folder):
        with load(folder, adapter=adapter) as model:
            assert_agrees(model, "lora")
    assert caplog.text.count("applying the adapter among its files") == 1
    with load(folder, adapter=ADAPTERS / "patterns") as model:
        assert_agrees(model, "patterns")
    assert_golden(folder / "model.safetensors", "llama")
    (folder / "adapter_model.safetensors").unlink()
    assert_golden(folder, "llama")
    assert caplog.text.count("adapter_config.json describes is not applied") == 3


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": {"rope_theta": 1e5, "rope_type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_theta": 1e5, "rope_type": "dynamic", "factor": 2.0}},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": 5e5},
        {"rms_norm_eps": 0.01},
        {"hidden_act": "relu"},
    ],
)
def test_an_adapters_own_config_is_refused_if_it_changes_the_maths(tmp_path, settings, whole):
    config = json.loads((LLAMA / "config.json").read_text()) if whole else {}
    (copy_adapter("lora", tmp_path) / "config.json").write_text(json.dumps(config | {"use_cache": 0} | settings))
    with pytest.raises(npgpt.BadCheckpoint, match=f"sets {next(iter(settings))} otherwise"):
        load(tmp_path)


def test_an_adapters_own_config_may_say_the_same_in_other_words(tmp_path, caplog):
    config = json.loads((LLAMA / "config.json").read_text())
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": None, "use_cache": False}
    config |= {"vocab_size": 999, "quantization_config": {"load_in_4bit": True}, "max_position_embeddings": 99}
    config["rms_norm_eps"] = float(np.float32(config["rms_norm_eps"]))
    (copy_adapter("lora", tmp_path) / "config.json").write_text(json.dumps(config))
    with load(tmp_path) as model:
        assert_agrees(model, "lora")
    assert not caplog.text


def test_names_of_older_versions_of_peft(tmp_path):
    for name in ("dora", "saved_modules"):
        tensors = adapter_tensors(name)
        older = {key.replace("vector", "vector.default").replace("_A.", "_A.default."): key for key in tensors}
        older = {key.replace("head.", "head.modules_to_save."): tensors[old] for key, old in older.items()}
        folder = copy_adapter(name, tmp_path / name, dict.fromkeys(tensors) | older, enable_lora=None)
        with load(folder) as model:
            assert_agrees(model, name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({"task_type": "SEQ_2_SEQ_LM"}, "task_type"),
        *(({"init_lora_weights": start}, start) for start in ("pissa", "pissa_niter_4", "olora", "corda", "loftq")),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"use_qalora": True}, "use_qalora"),
        ({"use_next_years_idea": True}, "use_next_years_idea"),
        ({"use_rslora": "no"}, "use_rslora must be true or false"),
        ({"use_dora": True}, "incomplete modules"),
        ({"r": 4}, "a rank of 4, but its tensors have 2"),
        ({"lora_alpha": "16"}, "lora_alpha has '16'"),
        ({"modules_to_save": "lm_head"}, "modules_to_save must be a list"),
        ({"alpha_pattern": ["q_proj"]}, "alpha_pattern must be an object"),
        ({"alpha_pattern": {"(": 1}}, "regular expressions"),
        ({"alpha_pattern": {"(.*)*!": 1}}, "no repeated group"),
    ],
)
def test_settings_that_are_refused(tmp_path, settings, message):
    with pytest.raises(npgpt.BadCheckpoint, match=message):
        load(LLAMA, adapter=copy_adapter("lora", tmp_path, **settings))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{Q}.lora_B.weight": None}, "incomplete module: model.layers.0.self_attn.q_proj"),
        ({f"{Q}.lora_B.weight": np.ones((60, 2), "f")}, r"lora_B.weight is \[60, 2\] but should be \[64, 2\]"),
        ({f"{Q}.lora_B.weight": np.full((64, 2), np.nan, "f")}, "adapter_model.safetensors holds NaN"),
        ({f"{Q}.lora_B.weight": np.ones((64, 2), "i4")}, "lora_B.weight in .* is int32"),
        ({f"{Q}.lora_B.bias": np.ones(64, "f")}, "unexpected tensors: .*lora_B.bias"),
        ({f"{Q}.lora_E": np.ones(2, "f")}, "lora_E', of no kind"),
        ({"base_model.model.model.layers.9.mlp.up_proj.weight": np.ones((96, 64), "f")}, "unexpected tensor: .*9"),
        (dict.fromkeys(adapter_tensors("lora")), "no tensor for this model"),
    ],
)
def test_tensors_that_are_refused(tmp_path, tensors, message):
    with pytest.raises(npgpt.BadCheckpoint, match=message):
        load(LLAMA, adapter=copy_adapter("lora", tmp_path, tensors))


def test_files_and_bases_that_are_refused(tiny_copy, tmp_path):
    folder = copy_adapter("lora", tmp_path / "adapter")
    with pytest.raises(npgpt.BadCheckpoint, match=r"doesn't fit .*qwen2"):
        load(TINY / "qwen2", adapter=folder)
    with pytest.raises(npgpt.BadCheckpoint, match="no PEFT adapter"):
        load(LLAMA, adapter=LLAMA)
    with pytest.raises(npgpt.InvalidRequest, match="an adapter itself"):
        load(folder, adapter=folder)
    with pytest.raises(npgpt.InvalidRequest, match="the adapter must be"):
        load(LLAMA, adapter=[folder])
    integers = {"model.layers.0.self_attn.q_proj.weight": np.ones((64, 64), "i4")}
    with pytest.raises(npgpt.BadCheckpoint, match="unusable type"):
        load(edit_tensors(tiny_copy("llama"), integers), adapter=folder)
    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(npgpt.BadCheckpoint, match=r"adapter_model\.safetensors is truncated"):
        load(folder)
    weights.unlink()
    with pytest.raises(npgpt.BadCheckpoint, match="has no weights: expected adapter_model"):
        load(folder)


def test_the_quantised_cache_tells_adapters_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("NPGPT_CACHE", str(tmp_path / "cache"))
    adapter = tmp_path / "adapter"
    load(LLAMA, quant="int8").close()
    for name in ("lora", "patterns"):  # training goes on in one folder
        with load(LLAMA, adapter=copy_adapter(name, adapter), quant="int8") as model:
            assert divergence(*logits_and_golden(model, ADAPTERS / name)) < 0.05
    assert sorted(entry.source for entry in cache.entries()) == ["llama", "llama+adapter"]  # the outdated one is gone


def test_quantize_writes_a_folder_that_stands_alone(tmp_path):
    flags = ["--adapter", str(ADAPTERS / "resized"), "--quant", "int8", "--fast", "-o", str(tmp_path / "out")]
    assert CliRunner().invoke(main, ["quantize", str(LLAMA), *flags]).exit_code == 0
    with load(tmp_path / "out") as model:
        assert divergence(*logits_and_golden(model, ADAPTERS / "resized")) < 0.05
        assert model.tokenizer.encode("<new311>") == [311]


def test_the_flag():
    flags = ["--adapter", str(ADAPTERS / "lora"), "--temperature", "0", "--max-tokens", "9", "--json"]
    result = CliRunner().invoke(main, ["generate", "Hello", "-m", str(LLAMA), "--backend", "numpy", *flags])
    with load(LLAMA, adapter=ADAPTERS / "lora") as tuned, load(LLAMA) as base:
        expected, other = (model.generate("Hello", temperature=0, max_tokens=9).text for model in (tuned, base))
    assert json.loads(result.stdout)["text"] == expected != other


def test_inspect(tmp_path):
    report = inspect_model(str(copy_adapter("resized", tmp_path)))
    assert (report.base, report.adapter, report.vocab, report.problems) == (str(LLAMA), str(tmp_path), 312, [])
    assert inspect_model(str(tmp_path / "adapter_config.json")).problems == []
    assert "doesn't fit" in inspect_model(str(TINY / "gpt2"), adapter=str(ADAPTERS / "lora")).problems[0]


def test_pinned_options_find_the_adapter_from_any_folder(tmp_path, monkeypatch):
    """Workers and pipeline stages load from them."""
    copy_adapter("lora", tmp_path / "adapter", base_model_name_or_path="base")
    shutil.copytree(LLAMA, tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    options = LoadOptions("adapter", backend="numpy")
    pinned = options.pinned(open_text_model(options))
    assert pinned == replace(
        options, model=str(tmp_path / "base"), adapter=str(tmp_path / "adapter"), digest=pinned.digest
    )
    monkeypatch.chdir(tmp_path / "base")
    with Model(load_text_model(pinned)) as model:
        assert_agrees(model, "lora")


def test_a_bulk_job_resumes_only_with_its_own_adapter(tmp_path):
    rows, output, plain = write_rows(tmp_path / "in", prompts(2)), tmp_path / "out", tmp_path / "plain"
    run(rows, plain, model=LLAMA)
    run(rows, output, model=LLAMA, adapter=ADAPTERS / "lora")
    assert read_results(output) != read_results(plain)
    assert run(rows, output, model=LLAMA, adapter=ADAPTERS / "lora").resumed == 2
    for other in (None, ADAPTERS / "patterns"):
        with pytest.raises(npgpt.InvalidRequest, match=r"with the adapter .*lora"):
            run(rows, output, model=LLAMA, adapter=other)
    with pytest.raises(npgpt.InvalidRequest, match="with no adapter"):
        run(rows, plain, model=LLAMA, adapter=ADAPTERS / "lora")
