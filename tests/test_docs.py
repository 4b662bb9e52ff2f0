"""The manual's examples run, on tiny models; its commands parse; its links lead somewhere."""

import re
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

import click
import numpy as np
import pytest

import npgpt
from npgpt.cli import main
from tests.speech.checkpoint import write_coqui
from tests.support.encoders import embedder
from tests.support.server_process import serve
from tests.support.tiny import TINY

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = TINY / "llama"


def python_examples(page):
    """Each is compiled at its place in the page, so that a traceback points there. A ```py block is a fragment."""
    text = page.read_text("utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def commands(page):
    text = page.read_text("utf-8").replace("\\\n", " ")
    blocks = re.findall(r"^```(?:sh|bash)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    lines = [*"".join(blocks).splitlines(), *re.findall(r"^    (\S.*)", text, re.MULTILINE)]
    found = (re.search(r"(?:^|[|&] )(?:\w+=\S+ )*(?:npgpt|scripts/run) (.*)", line) for line in lines)
    return [re.split(r" (?:\||>|<|&)", match[1])[0] for match in found if match]


def headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


def stand_in_for_speech(monkeypatch, folder):
    load_speech, checkpoint = npgpt.load_speech, write_coqui(folder / "tiny-xtts")
    monkeypatch.setattr(npgpt, "load_speech", lambda _, **keywords: load_speech(checkpoint, **keywords))
    stream = npgpt.SpeechModel.stream  # random weights seldom stop by themselves
    monkeypatch.setattr(npgpt.SpeechModel, "stream", lambda *a, **k: stream(*a, **k | {"max_tokens": 4}))
    speak = npgpt.SpeechModel.speak
    monkeypatch.setattr(npgpt.SpeechModel, "speak", lambda *a, **k: speak(*a, **k | {"max_tokens": 4}))
    npgpt.Audio(np.random.default_rng(0).uniform(-0.3, 0.3, 24000).astype(np.float32), 24000).save(folder / "me.wav")


def stand_in_for_search(monkeypatch, folder, load):
    """The tiny BERT both embeds and reranks."""
    bert, language_model = embedder(folder / "bert"), npgpt.load
    monkeypatch.setattr(npgpt, "load", lambda name, **k: load(bert, **k) if "MiniLM" in name else language_model(name))
    (folder / "notes").mkdir()
    (folder / "notes/island.txt").write_text("The ferry leaves at six.\n\nThe shop sells bread.")


def stand_in_for_a_server(monkeypatch, stack):
    import openai

    monkeypatch.delenv("NPGPT_API_KEY", raising=False)
    server = stack.enter_context(serve(MODEL, "--backend", "numpy", "--name", "SmolLM2-135M-Instruct"))
    transport = openai.DefaultHttpxClient(trust_env=False)
    client = stack.enter_context(openai.OpenAI(base_url=server.url, api_key="none", http_client=transport))
    monkeypatch.setattr(openai, "OpenAI", lambda **_: client)


@pytest.mark.parametrize("page", [page for page in PAGES if python_examples(page)], ids=lambda page: page.name)
def test_python_examples_run(page, monkeypatch, tmp_path):
    examples, load, namespace = python_examples(page), npgpt.load, {"__name__": "__main__"}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", None)  # no example may reach a cluster
    with ExitStack() as stack:
        monkeypatch.setattr(npgpt, "load", lambda _, **keywords: stack.enter_context(load(MODEL, **keywords)))
        if "load_speech" in "".join(examples):
            stand_in_for_speech(monkeypatch, tmp_path)
        if "rerank" in "".join(examples):
            stand_in_for_search(monkeypatch, tmp_path, lambda *a, **k: stack.enter_context(load(*a, **k)))
        if "OpenAI" in "".join(examples):
            stand_in_for_a_server(monkeypatch, stack)
        for example in examples:
            exec(compile(example, page, "exec"), namespace)


@pytest.mark.parametrize("line", sorted({line for page in PAGES for line in commands(page)}))
def test_commands_have_the_flags_that_examples_give_them(line):
    name, *arguments = shlex.split(line, comments=True)
    context = click.Context(main)
    command = main.get_command(context, name)
    assert command is not None
    while isinstance(command, click.Group) and arguments:
        command = command.get_command(context, arguments.pop(0))
    flags = {flag for parameter in command.get_params(context) for flag in (*parameter.opts, *parameter.secondary_opts)}
    assert {word.partition("=")[0] for word in arguments if re.match(r"--?[a-z]", word)} <= flags


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in headings(target)
