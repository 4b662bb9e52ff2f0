"""`tokenizer=`, `chat_template=` and `model_defaults=`."""

import json

import pytest
from click.testing import CliRunner

import npgpt
from npgpt.cli import main
from tests.support.tiny import TINY
from tests.text.cases import SENTENCEPIECE

HELLO = [{"role": "user", "content": "the"}]
TEMPLATE = "é\n{{ messages[0].content }}!\n"


def load(model=TINY / "llama", **keywords):
    return npgpt.load(model, backend="numpy", **keywords)


def prompt_of(model):
    return model.runtime.prompter.chat_template.prompt(HELLO).text


def test_a_model_without_a_tokenizer_borrows_one():
    with load(TINY / "gpt_neox", tokenizer=TINY / "llama") as model, load() as owner:
        ids = owner.tokenizer.encode("the cat")
        assert model.generate("the cat", max_tokens=4, seed=1) == model.generate(ids, max_tokens=4, seed=1)
        assert prompt_of(model) == prompt_of(owner)


def test_the_models_template_stays_if_the_tokenizer_brings_none(caplog):
    with load(tokenizer=SENTENCEPIECE / "bpe.model") as model, load() as owner:
        assert (model.tokenizer.vocab_size, prompt_of(model)) == (400, prompt_of(owner))
    assert "has 400 tokens" in caplog.text


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_template_as_people_save_it(tmp_path, encoding, newline):
    (tmp_path / "chat.jinja").write_text(TEMPLATE, encoding, newline=newline)
    (tmp_path / "config.json").write_text(json.dumps({"chat_template": TEMPLATE}), encoding)
    for name in ("chat.jinja", "config.json"):
        with load(chat_template=tmp_path / name) as model:
            assert prompt_of(model) == "é\nthe!"


@pytest.mark.parametrize("name", ["chat.jinja", "chat.json"])
def test_a_broken_template_is_refused_at_load(tmp_path, name):
    (tmp_path / name).write_text("{% for %}")
    with pytest.raises(npgpt.InvalidRequest, match=rf"{name}.* not valid"):
        load(chat_template=tmp_path / name)


def test_model_defaults_give_way_to_keywords(tiny_copy, caplog):
    folder = tiny_copy("llama")
    own = {"temperature": 5, "top_k": 3, "repetition_penalty": 1.5}
    (folder / "generation_config.json").write_text(json.dumps(own | {"max_new_tokens": 9, "num_beams": 4}))
    with load(folder) as plain, load(folder, model_defaults=True) as model:
        assert model.generate("a", seed=1) == plain.generate("a", seed=1, max_tokens=9, **own)
        assert model.chat(HELLO, seed=1, top_k=0) == plain.chat(HELLO, seed=1, max_tokens=9, **own | {"top_k": 0})
        assert model.generate("a", seed=1) != plain.generate("a", seed=1, max_tokens=9)
    assert "num_beams" in caplog.text
    (folder / "generation_config.json").write_text('{"do_sample": false, "temperature": 5}')
    with load(folder, model_defaults=True) as model:
        assert model.generate("a", max_tokens=9) == model.generate("a", max_tokens=9, temperature=0)
    (folder / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(npgpt.BadCheckpoint, match=r"generation_config\.json: top_p"):
        load(folder, model_defaults=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tokenizer": TINY / "gpt_neox"}, "has no tokenizer"),
        ({"tokenizer": TINY / "nowhere"}, "does not exist"),
        ({"tokenizer": 3}, "the tokenizer must be"),
        ({"chat_template": TEMPLATE}, "the name of a file"),
        ({"chat_template": TINY / "llama/config.json"}, "holds no chat template"),
        ({"model_defaults": "yes"}, "True or False"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(npgpt.NpgptError, match=message):
        load(**keywords)


@pytest.mark.parametrize("flag", ["--tokenizer", "--chat-template", "--model-defaults"])
def test_a_bulk_job_notices_each(tmp_path, flag):
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "a", "max_tokens": 1}))
    (tmp_path / "chat.jinja").write_text(TEMPLATE, encoding="utf-8")
    values = {"--tokenizer": [TINY / "gpt2"], "--chat-template": [tmp_path / "chat.jinja"]}
    plain = ["batch", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "-m", TINY / "llama", "--backend", "numpy"]
    changed = [*plain, flag, *values.get(flag, [])]
    results = [CliRunner().invoke(main, list(map(str, arguments))) for arguments in (changed, changed, plain)]
    assert [result.exit_code for result in results[:2]] == [0, 0]
    assert ("tokenizer or chat template" if flag in values else flag) in results[2].stderr
