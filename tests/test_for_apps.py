"""The calls that an app reaches for, and their types."""

import asyncio
import inspect
import pickle
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import pydantic
import pytest

import npgpt
from tests.support.chats import ASK, chat_llama, prompt_text
from tests.support.tiny import TINY
from tests.text.tool_cases import SWITCH

CHATS = [[ASK], [{"role": "system", "content": "Be brief."}, ASK], [{"role": "user", "content": "Why?"}]]
OPTIONS = {"max_tokens": 6, "seed": 1}


class Verdict(pydantic.BaseModel):
    ok: bool


@pytest.fixture(scope="module")
def model():
    with npgpt.load(TINY / "llama", backend="numpy") as loaded:
        yield loaded


def test_each_way_to_chat_gives_the_same(model):
    async def streamed(chat):
        return "".join([chunk.text async for chunk in model.astream_chat(chat, **OPTIONS)])

    async def main():
        return await asyncio.gather(*(model.achat(chat, **OPTIONS) for chat in CHATS), *map(streamed, CHATS))

    lone = [model.chat(chat, **OPTIONS) for chat in CHATS]
    assert asyncio.run(main()) == lone + [out.text for out in lone]
    assert (model.chat_batch(iter(CHATS), **OPTIONS), model.chat_batch([])) == (lone, [])


def test_a_batch_of_chats_is_one_call_and_is_checked_first(model, monkeypatch):
    first, *others = model.runtime.prompter.chat_requests(CHATS, {"regex": "a", "timeout": 9})
    assert {(each.call, each.deadline, each.constraint) for each in others} == {
        (first.call, first.deadline, first.constraint)
    }
    monkeypatch.setattr(model.runtime.engine.backend, "step", None)
    for wrong in [*CHATS, [{"role": "user"}]], [ASK], "Hello":
        with pytest.raises(npgpt.InvalidRequest, match=r"messages|conversations"):
            model.chat_batch(wrong)


def test_apply_chat_template_gives_the_prompt_of_chat(model, tmp_path):
    assert model.apply_chat_template([ASK]) == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    with npgpt.load(chat_llama(tmp_path / "long", "{{ mood }}{{ messages[0].content }}"), backend="numpy") as long:
        options = {"tools": [SWITCH], "template_options": {"mood": "Calm. "}}
        text = long.apply_chat_template([ASK], **options)
        assert text == prompt_text(long, [ASK], **options) and re.match(r"(?s)Calm\. .*switch", text)


def test_parsed(model):
    out = model.chat([ASK], json_schema=Verdict, seed=0)
    assert out.parsed == Verdict(ok="true" in out.text) == pickle.loads(pickle.dumps(out)).parsed
    assert model.generate("a", json_schema={"const": [1, "é"]}).parsed == [1, "é"]
    for options in {"json_schema": Verdict, "max_tokens": 2}, {"json_schema": Verdict, "stop": ":"}, {"regex": "1"}:
        assert model.generate("a", **options).parsed is None


@pytest.mark.parametrize("name", ["generate", "stream", "agenerate", "chat", "chat_batch", "astream_chat"])
def test_help_shows_each_keyword(model, name):
    method = getattr(model, name)
    assert list(inspect.signature(method).parameters)[1:] == list(npgpt.Options.__annotations__)
    shown = pydoc.render_doc(method)
    assert "temperature=0.8" in shown and f"max_tokens={None if 'chat' in name else 256}" in shown


def test_a_program_that_uses_each_public_name_passes_mypy_strict():
    pytest.importorskip("mypy")
    program = Path(__file__).with_name("typed_app.py")
    text = program.read_text()
    names = [f"npgpt.{name}" for name in npgpt.__all__] + [
        f"model.{name}" for name in dir(npgpt.Model) if name[0] != "_"
    ]
    assert [name for name in names if not re.search(rf"{name}\b", text)] == [] and "from npgpt" not in text
    cache = f"--cache-dir={Path(__file__).parents[1] / '.mypy_cache' / 'app'}"
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "--follow-imports=silent", cache, program]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
