"""What the quantiser reads, copies and counts."""

import json
import shutil

import numpy as np
import pytest

import npgpt
from npgpt.binding.quantised_folder import folder_bytes, partial_folder
from npgpt.binding.spec import open_spec
from npgpt.checkpoints.locating import locate
from npgpt.quantisation import cache, calibration
from npgpt.quantisation import folder as folders
from npgpt.quantisation.recipe import Recipe
from npgpt.text.tokenizer_files import TOOL_TEMPLATE
from tests.bulk.jobs import prompts, run, write_rows
from tests.checkpoints.writers import tiny
from tests.support.gguf_writer import vocabulary_settings, write_gguf
from tests.support.tiny import TINY

LLAMA = TINY / "llama"
IDS = [5, 9, 2, 7]


def quantise(model, output, recipe=None, **keywords):
    folders.quantise_to(open_spec(model), recipe or Recipe("int8"), output, 1, **keywords)
    return output


def edit(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | values), "utf-8")


def test_a_nested_file_is_kept_and_checked(tiny_copy, tmp_path):
    template = tiny_copy("llama") / TOOL_TEMPLATE
    template.parent.mkdir()
    template.write_bytes(b"{{ tools }}")
    for _ in range(2):  # the second replaces the first
        output = quantise(tmp_path / "llama", tmp_path / "out")
    assert locate(output).metadata_files[TOOL_TEMPLATE] == b"{{ tools }}"
    (output / TOOL_TEMPLATE).write_bytes(b"{{ fools }}")
    with pytest.raises(npgpt.BadCheckpoint, match="has changed"):
        npgpt.load(output, backend="numpy")
    (output / TOOL_TEMPLATE).with_name("mine.txt").touch()
    with pytest.raises(npgpt.InvalidRequest, match=r"mine\.txt"):
        quantise(tmp_path / "llama", output)


@pytest.mark.parametrize("name", ["merges.txt", "vocab.json"])
def test_a_file_that_is_not_used_is_not_copied(tiny_copy, tmp_path, name):
    (tmp_path / "private").write_text("a secret")
    (tiny_copy("llama") / name).symlink_to(tmp_path / "private")
    assert not (quantise(tmp_path / "llama", tmp_path / "out") / name).exists()


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json", "1_Pooling"])
def test_a_link_to_some_other_file_is_refused(tiny_copy, tmp_path, name):
    (private := tmp_path / "private").mkdir()
    (private / "config.json").write_text('{"auth": "a secret"}')
    (link := tiny_copy("llama") / name).unlink(missing_ok=True)
    link.symlink_to(private if name == "1_Pooling" else private / "config.json")
    with pytest.raises(npgpt.InvalidRequest, match=f"{name}.* is a link"):
        quantise(tmp_path / "llama", tmp_path / "out")


@pytest.mark.parametrize("in_blobs", [False, True])
def test_links_to_a_models_own_files_are_followed(tmp_path, in_blobs):
    (model := tmp_path / "snapshots" / "0123").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(LLAMA.iterdir()):
        (model / file.name).symlink_to(shutil.copy(file, tmp_path / "blobs" / str(number)) if in_blobs else file)
    assert (quantise(model, tmp_path / "out") / "tokenizer.json").read_bytes() == (
        LLAMA / "tokenizer.json"
    ).read_bytes()


@pytest.mark.parametrize("recipe", [Recipe("int8"), Recipe("int4", thorough=True)])
@pytest.mark.parametrize("name", ["gpt2", "qwen3_moe"])
def test_the_disk_check_counts_all_that_is_written(tmp_path, monkeypatch, name, recipe):
    def measured(*arguments, **keywords):
        savez(*arguments, **keywords)
        arguments[0].flush()
        sizes.append(folder_bytes(partial_folder(tmp_path / "out")))

    savez, sizes, needs = np.savez, [], []
    monkeypatch.setattr(np, "savez", measured)
    monkeypatch.setattr(folders.memory, "check_disk", lambda _, needed, __: needs.append(needed))
    sizes.append(folder_bytes(quantise(TINY / name, tmp_path / "out", recipe)))
    assert max(sizes) <= needs[0] < 1.3 * max(sizes)


@pytest.mark.parametrize("reads_text", [True, False])
def test_every_window_begins_with_the_start_token(tiny_copy, tmp_path, monkeypatch, reads_text):
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    special = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    pair = [text, {"Sequence": {"id": "B", "type_id": 1}}]
    adds = {"type": "TemplateProcessing", "single": [start, text], "pair": pair, "special_tokens": special}
    edit(tiny_copy("llama") / "tokenizer.json", post_processor=adds)
    if not reads_text:
        monkeypatch.setattr(calibration, "BUILT_IN", tmp_path / "none")
    sample = calibration.take_sample(open_spec(tmp_path / "llama"), Recipe("int4", thorough=True), hold_out=True)
    assert bool(sample.held_out.size) == reads_text
    assert set(np.concatenate(sample)[:, 0]) == {1}


def test_the_calibration_text_has_the_given_encoding(tmp_path):
    samples = []
    for encoding in "cp1251", "utf-8":
        (file := tmp_path / encoding).write_text("Привет, мир. " * 200, encoding)
        output = quantise(LLAMA, tmp_path / f"{encoding}-out", Recipe("int8", text_file=file), encoding=encoding)
        samples.append((output / "npgpt-00001.safetensors").read_bytes())
    assert samples[0] == samples[1]


def logits(model, **options):
    with npgpt.load(model, threads=1, **options) as loaded:
        return loaded.logits(IDS)


def test_a_borrowed_tokenizer_calibrates_and_has_an_entry_of_its_own(tiny_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("NPGPT_CACHE", str(tmp_path / "cache"))
    (tiny_copy("llama") / "tokenizer.json").unlink()
    on_random_ids = logits(tmp_path / "llama", quant="int4")
    borrowed = logits(tmp_path / "llama", quant="int4", tokenizer=LLAMA)
    assert len(cache.entries()) == 2 and not np.array_equal(borrowed, on_random_ids)
    np.testing.assert_array_equal(borrowed, logits(LLAMA, quant="int4"))


def test_a_borrowed_tokenizer_reaches_a_job_a_draft_and_the_quantiser(tmp_path):
    model = write_gguf(tmp_path / "model.gguf", *tiny("llama"), settings=vocabulary_settings(LLAMA, "unheard-of"))
    ours = logits(model, quant="int8", draft=model, tokenizer=LLAMA)
    np.testing.assert_allclose(ours, logits(LLAMA, quant="int8"), atol=0.02)
    logits(model, draft=LLAMA, tokenizer=LLAMA)
    rows = write_rows(tmp_path / "in.jsonl", prompts(2))
    assert run(rows, tmp_path / "out.jsonl", model=model, tokenizer=LLAMA, backend="numpy") == (2, 0, 0)
