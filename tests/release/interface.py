"""Lists what the manual promises a program, one fact a line. After a change that is meant, update the snapshot with

python -m tests.release.interface
"""

import dataclasses
import inspect
import json
import re
import tempfile
import typing
from contextlib import closing
from pathlib import Path

import click

import npgpt
from npgpt import cluster
from npgpt.cli import main
from tests.speech.checkpoint import write_coqui
from tests.support.server_process import serve
from tests.support.tiny import TINY

SNAPSHOT = Path(__file__).with_name("interface.txt")
DOCS = Path(__file__).parents[2] / "docs"
KEY = "key"
PAGES = {page.stem for page in DOCS.glob("*.md")} - {"architecture", "extending", "validation"}  # those are internals
NAME = r"\b[a-z][a-z0-9_]*\b"
PROTOCOLS = {"__enter__", "__exit__", "__next__", "__aenter__", "__aexit__", "__anext__"}
BODIES = {  # the least that each route takes
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    "/v1/responses": {"input": "a"},
    "/v1/embeddings": {"input": "a"},
    "/v1/audio/speech": {"input": "a"},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
}


def in_manual(pattern, pages=PAGES):
    """The matches in the code that these pages show."""
    texts = ((DOCS / f"{page}.md").read_text("utf-8") for page in pages)
    code = (span for text in texts for span in re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    return {found for span in code for found in re.findall(pattern, span)}


NAMES = in_manual(NAME)


def python():
    for module in npgpt, cluster:
        for name in module.__all__:
            yield from _describe(f"{module.__name__}.{name}", getattr(module, name))
    with npgpt.load(TINY / "gpt2", backend="numpy") as model, model.stream("a", max_tokens=1) as stream:
        yield from (f"npgpt.Model.{name}" for name in ("info", "tokenizer") if hasattr(model, name))
        yield from _members("npgpt.Model.tokenizer", type(model.tokenizer), {"encode", "decode"})
        for call, value in ("stream", stream), ("astream", model.astream("a", max_tokens=0)):
            yield from _members(
                f"npgpt.Model.{call}()", type(value), {"close", "aclose", "result", "progress", *PROTOCOLS}
            )


def _describe(name, value):
    yield name
    if typing.get_origin(value):  # an alias of a type
        return
    if not inspect.isclass(value):
        yield from _parameters(name, value)
    elif issubclass(value, Exception):
        bases = {base.__name__ for base in value.__mro__[1:]}
        yield from (f"{name} derives from {base}" for base in bases.intersection(npgpt.__all__))
    else:
        fields = {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        yield from (f"{name}.{field}" for field in fields & NAMES)
        yield from _members(name, value, NAMES.difference(dir(tuple), dir(dict)) | PROTOCOLS)


def _members(name, owner, promised):
    for member in promised.intersection(dir(owner)):
        yield f"{name}.{member}"
        if inspect.isroutine(value := getattr(owner, member)) and member not in PROTOCOLS:
            yield from _parameters(f"{name}.{member}", value)


def _parameters(name, function):
    """A parameter's place counts only if it can be passed by place."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters):
        default = "" if each.default is each.empty else f"={each.default!r}"
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{name}({place}: {each.name}{default})"
        elif each.name in NAMES:
            yield f"{name}({each.name}{default})"


def commands():
    context, promised = click.Context(main), in_manual(r"(?<![\w-])--?[a-z][a-z-]*")
    for name in main.list_commands(context):
        yield f"npgpt {name}"
        parameters = main.get_command(context, name).params
        arguments = [each for each in parameters if isinstance(each, click.Argument)]
        for each in parameters:
            if each in arguments:
                spellings = [f"argument {arguments.index(each)}"]
            else:
                spellings = sorted(flags) if (flags := {*each.opts, *each.secondary_opts}) & promised else []
            value = "|".join(getattr(each.type, "choices", ["VALUE"]))
            takes = "" if getattr(each, "is_flag", True) else f" {value}{'...' * each.multiple}"
            yield from (f"npgpt {name} {spelling}{takes}{' is required' * each.required}" for spelling in spellings)


def routes():
    """Ask a real server which of the manual's paths it has, and which of the manual's names each takes in a body."""
    fields = in_manual(NAME, ["server", "embeddings", "code"])
    with tempfile.TemporaryDirectory() as folder:
        speech = "--speech-model", write_coqui(Path(folder))
        flags = "--backend", "numpy", "--threads", 1, "--name", "NAME", "--pooling", "mean", "--api-key", KEY, *speech
        with serve(TINY / "llama", *flags) as server, closing(server.connect()) as connection:

            def ask(method, path, body=None):
                connection.request(method, path, body and json.dumps(body), {"Authorization": f"Bearer {KEY}"})
                response = connection.getresponse()
                return response.status, response.read().decode()

            for path in {"/", *in_manual(r"(?:`|GET |POST )(/[\w/]+)")}:
                for method, body in ("GET", None), ("POST", {"misspelt": 1}):
                    if ask(method, path, body)[0] not in (404, 405):
                        yield f"{method} {path}"
            for path, body in BODIES.items():
                status, unknown = ask("POST", path, body | {"misspelt": [[None]]})
                assert status == 400, unknown
                for name in fields:
                    if ask("POST", path, body | {name: [[None]]})[1] != unknown.replace("misspelt", name):
                        yield f"POST {path}: {name}"


def interface():
    return sorted({*python(), *commands(), *routes()})


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(interface()) + "\n")
