"""Each load option, with each command that takes it, does what the keyword of `npgpt.load` does."""

import asyncio
import inspect
import json
import shutil
import sys
import typing
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import npgpt
from npgpt.cli import main
from tests.checkpoints.writers import save_int4, tiny
from tests.speech.checkpoint import write_coqui
from tests.support.tiny import MODELS, TINY, backend_of, scheduler_of

COMMANDS = {
    "generate": "generate Hello --max-tokens 2 -m",
    "chat": "chat --max-tokens 2 -m",
    "batch": "batch ../in.jsonl -o out.jsonl --max-tokens 2 -m",
    "perplexity": "perplexity ../in.jsonl -m",
    "bench": "bench --prompt-tokens 4 --max-tokens 2 --repeats 1 -m",
    "serve": "serve --port 0 -m",
    "speak": "speak Hi. -o out.wav --max-tokens 2 --seed 1 -m",
    "quantize": "quantize --fast -o out",
    "inspect": "inspect --json",
}
VALUES = {  # each changes what `describe` gives
    "quant": "int8",
    "threads": 3,
    "backend": "numpy",
    "kv_memory": "3MB",
    "kv_cache": "int8",
    "prefix_memory": 0,
    "prefix_dir": "prefixes",
    "prefix_disk": "1MB",
    "activations": "float32",
    "nibble_order": "high",
    "adapter": MODELS / "adapters" / "lora",
    "tokenizer": "../tokenizer",
    "chat_template": "../template.jinja",
    "model_defaults": True,
    "speculate": False,
    "draft": TINY / "gpt2",
    "revision": "v2",  # which a folder can't have
}
USUAL = {"threads": 1, "kv_memory": "2MB"}  # the defaults depend on the machine


def options_of(command):
    return [each.name for each in main.get_command(click.Context(main), command).params if each.name in VALUES]


CASES = [(command, option) for command in COMMANDS for option in options_of(command)]


def cases(*commands):
    return pytest.mark.parametrize(
        ("command", "option"), [case for case in CASES if case[0] in commands and case[1] != "revision"]
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    shutil.copytree(TINY / "llama", folder / "llama")
    (folder / "llama" / "generation_config.json").write_text('{"do_sample": true, "temperature": 5}')
    save_int4(folder / "int4", *tiny("llama"))
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(TINY / "llama" / name, folder / "int4")
    shutil.copytree(TINY / "llama", folder / "tokenizer", ignore=shutil.ignore_patterns("model.*"))
    (folder / "tokenizer" / "added_tokens.json").write_text('{"Hello": 300}')
    (folder / "template.jinja").write_text("> {{ messages[-1].content }}")
    (folder / "in.jsonl").write_text('{"prompt": "Hello"}\n')
    write_coqui(folder / "xtts")
    return folder


@pytest.fixture(autouse=True)
def _beside_the_files(files, monkeypatch):
    (files / "work").mkdir()
    monkeypatch.chdir(files / "work")
    yield
    monkeypatch.undo()
    shutil.rmtree(files / "work")


def model_for(option):
    return "../int4" if option in ("activations", "nibble_order") else "../llama"


def run(command, model, keywords, status=0):
    words = [*COMMANDS[command].split(), model]
    for name, value in keywords.items():
        flag = name.replace("_", "-")
        words += [f"--{flag}"] if value is True else [f"--no-{flag}"] if value is False else [f"--{flag}={value}"]
    result = CliRunner().invoke(main, words, input="Hello\n", catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def describe(model):
    backend, scheduler = backend_of(model), scheduler_of(model)
    return {
        "logits": model.logits("Hello there").tobytes(),
        "chat": model.chat([{"role": "user", "content": "Hello"}], max_tokens=8, seed=1),
        "threads": backend.team.threads if hasattr(backend, "team") else None,
        "budget": backend.budget,
        "prefixes": (scheduler._prefixes.memory, (store := scheduler._prefixes.store) and store._limit),
        "drafts": (scheduler._speculator is not None, len(scheduler._backends)),
    }


def described(model, **keywords):
    with npgpt.load(model, **keywords) as loaded:
        return describe(loaded)


def test_every_keyword_of_load_and_every_command_that_loads_is_tried():
    keywords = set()
    for each in list(inspect.signature(npgpt.load).parameters.values())[1:]:
        is_typed_dict = each.kind is each.VAR_KEYWORD
        keywords.update(typing.get_args(each.annotation)[0].__annotations__ if is_typed_dict else [each.name])
    assert keywords == {*VALUES, "progress", "adapters"}
    loading = {name for name in main.list_commands(click.Context(main)) if options_of(name)}
    assert loading == {*COMMANDS, "pull"}  # tests/cli/test_models.py tries that one, on a stand-in for the Hub


@cases("generate", "chat", "batch", "perplexity", "bench", "serve")
def test_a_command_runs_the_model_that_load_gives(command, option, monkeypatch):
    model, keywords = model_for(option), USUAL | {option: VALUES[option]}
    own = {"bench": {"speculate": False}, "serve": {"prefix_memory": sys.maxsize}}.get(command, {})
    if option == "prefix_disk":
        keywords["prefix_dir"] = own["prefix_dir"] = "prefixes"
    expected, opened, start = described(model, **own | keywords), [], npgpt.Model.__init__
    assert expected != described(model, **USUAL, **own)

    def watched(self, *arguments):
        start(self, *arguments)
        opened.append(describe(self))

    monkeypatch.setattr(npgpt.Model, "__init__", watched)
    monkeypatch.setattr("npgpt.server.process.run", lambda app, listener, settings, start: asyncio.run(start("")))
    run(command, model, keywords)
    assert opened == [expected]


def test_lora_gives_load_its_adapters(monkeypatch):
    named, start = [], npgpt.Model.__init__

    def watched(self, runtime):
        start(self, runtime)
        named.append({name: each.sources[-1].name for name, each in runtime.spec.adapters.items()})

    monkeypatch.setattr(npgpt.Model, "__init__", watched)
    run("batch", model_for("adapter"), USUAL | {"lora": f"it={VALUES['adapter']}"})
    assert named == [{"it": str(VALUES["adapter"])}]


@cases("speak")
def test_speak_gives_the_audio_of_load_speech(command, option):
    run(command, "../xtts", keywords := USUAL | {option: VALUES[option]})
    with npgpt.load_speech("../xtts", **keywords) as model:
        assert Path("out.wav").read_bytes() == model.speak("Hi.", max_tokens=2, seed=1).wav()


@cases("quantize")
def test_quantize_writes_the_weights_that_load_makes(command, option):
    run(command, model := model_for(option), keywords := {"quant": "int4", option: VALUES[option]})
    assert described("out")["logits"] == described(model, **keywords)["logits"]


@cases("inspect")
def test_inspect_reports_on_what_it_was_given(command, option):
    reports = [json.loads(run(command, model_for(option), each).stdout) for each in ({}, {option: VALUES[option]})]
    reports = [report | {"available_memory": None} for report in reports]  # it changes by itself
    assert (reports[0] == reports[1]) == (option == "nibble_order")  # which changes no shape and no size


@pytest.mark.parametrize("command", COMMANDS)
def test_a_revision_of_a_folder_is_refused(command):
    model = "../xtts" if command == "speak" else "../llama"
    assert "revision" in run(command, model, {"revision": "v2"}, status=1).output
