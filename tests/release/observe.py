"""What a program sees of npgpt. The same functions record a release, and check today's code against the record."""

import dataclasses
import inspect
import json
from pathlib import Path

import click
from click.testing import CliRunner

import npgpt
from npgpt import cluster
from npgpt.cli import main
from tests.support.tiny import MODELS, TINY, golden

HERE = Path(__file__).parent
INTERFACE = HERE / "interface.txt"
TOKENS = HERE / "seeded_tokens.json"
LOGITS = HERE / "quantised_folder_1.npy"
BULK_JOB = HERE / "bulk_job_1"
QUANTISED_FOLDER = MODELS / "stored" / "version-1"

SAMPLINGS = [
    {},
    {"temperature": 1.5, "top_p": 1},
    {"temperature": 2, "top_p": 0.5},
    {"temperature": 1, "top_k": 5},
    {"temperature": 1.5, "min_p": 0.1},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 0.1, "logit_bias": {7: 2.0}},
]


def seeded_tokens(name, backend="native"):
    with npgpt.load(TINY / name, backend=backend) as model:
        return [
            model.generate(golden(name).prompt, seed=seed, max_tokens=12, ignore_eos=True, **sampling).tokens
            for seed, sampling in enumerate(SAMPLINGS)
        ]


def run_bulk_job(model, output):
    words = ["batch", BULK_JOB / "in.jsonl", "-o", output, "-m", model, "--seed", "7", "--max-tokens", "6", "--json"]
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def interface():
    """One line for each fact that a program may rely on."""
    for module in npgpt, cluster:
        for name in module.__all__:
            yield from _describe(f"{module.__name__}.{name}", getattr(module, name))
    with npgpt.load(TINY / "gpt2", backend="numpy") as model, model.stream("a", max_tokens=1) as stream:
        yield from (f"npgpt.Model.{name}" for name in ("info", "tokenizer") if hasattr(model, name))
        for name in "encode", "decode":
            yield from _parameters(f"Model.tokenizer.{name}", getattr(type(model.tokenizer), name))
        yield from _members("Model.stream()", type(stream), ("close", "result", "__next__", "__enter__"))
        asynchronous = type(model.astream("a", max_tokens=0))
        yield from _members("Model.astream()", asynchronous, ("close", "aclose", "result", "__anext__", "__aenter__"))
    yield from _commands()
    yield from _routes()


def _describe(name, value):
    yield name
    if not inspect.isclass(value):
        yield from _parameters(name, value)
        return
    if issubclass(value, Exception):
        yield f"{name} is an NpgptError: {issubclass(value, npgpt.NpgptError)}"
        return
    fields = [each.name for each in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    yield from (f"{name} field {place}: {field}" for place, field in enumerate(getattr(value, "_fields", fields)))
    public = [each for each in vars(value) if not each.startswith("_") or each in ("__enter__", "__exit__")]
    yield from _members(name, value, public)


def _members(name, owner, members):
    for member in members:
        value = getattr(owner, member)
        yield f"{name}.{member}"
        if inspect.isfunction(value) or inspect.ismethod(value):
            yield from _parameters(f"{name}.{member}", value)


def _parameters(name, function):
    """The list of required parameters is one line, so that adding to it is a change too."""
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    yield f"{name} requires {[each.name for each in named if each.default is each.empty]}"
    for place, each in enumerate(named):
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"{name}({'*' if each.kind is each.KEYWORD_ONLY else place}: {each.name}{default})"
    for each in parameters:
        if each.kind is each.VAR_KEYWORD:  # Unpack[a TypedDict]
            yield from (f"{name}(*: {keyword})" for keyword in each.annotation.__args__[0].__annotations__)


def _commands():
    context = click.Context(main)
    for name in main.list_commands(context):
        parameters = main.get_command(context, name).params
        yield f"npgpt {name} requires {[each.name for each in parameters if each.required]}"
        for each in parameters:
            kind = "flag" if getattr(each, "is_flag", False) else "values" if each.multiple else "value"
            for flag in (*each.opts, *each.secondary_opts):
                yield f"npgpt {name} {flag} ({kind})"
                yield from (f"npgpt {name} {flag} {choice}" for choice in getattr(each.type, "choices", ()))


def _routes():
    from npgpt.server import app, bodies

    with npgpt.load(TINY / "gpt2", backend="numpy") as model:
        routes = app.create_app(app.Served(model, ("tiny",)), None, app.Settings()).routes
    yield from (f"{method} {route.path}" for route in routes for method in route.methods)
    for path, body in (
        ("completions", "CompletionBody"),
        ("chat/completions", "ChatBody"),
        ("audio/speech", "SpeechBody"),
    ):
        yield from (f"POST /v1/{path}: {field}" for field in getattr(bodies, body).model_fields)
