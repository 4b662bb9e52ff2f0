"""The manual's examples run, in their page's order, offline and on tiny models. Its links lead somewhere.

To try an earlier manual on today's code, set NPGPT_MANUAL to a folder with its README.md and docs/.
"""

import json
import os
import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import npgpt
from npgpt.checkpoints.hub_client import cache_only
from npgpt.cli import main
from tests.support.server_process import serve
from tests.support.stand_ins import fill_hub_cache, fill_working_folder

ROOT = Path(__file__).parent.parent
MANUAL = Path(os.environ.get("NPGPT_MANUAL", ROOT)).absolute()
PAGES = [MANUAL / "README.md", *sorted((MANUAL / "docs").glob("*.md"))]

ONLY_PARSED = (  # an example that holds one of these can't be run here
    "--ray auto",  # these two need a Ray cluster
    "cluster.load(",
    "FROM python:",  # needs Docker
    "def block(self",  # a method without its class
    "python -m scripts.",  # these need real models or a peer
)
OTHER_PROGRAMS = ("pip ", "python -m venv ", "coqui/bin/pip ", "git clone ", "cd ", "scripts/test", "lm_eval ")
DATA = ("json", "csv", "text", "")  # kinds of block that show a file or an output
TYPED = {"chat": "Hello\n", "remove": "y\n"}


def examples(page):
    """Yield the line, the kind and the text of each block, and of each command in a shell block."""
    text = page.read_text("utf-8")
    for block in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        line, (kind, code) = text.count("\n", 0, block.start(2)) + 1, block.groups()
        if kind == "sh":
            yield from ((line, kind, command) for command in code.replace("\\\n", " ").splitlines())
        elif kind not in DATA:
            yield line, kind, code


def parse(arguments):
    main.get_command(click.Context(main), arguments[0]).make_context(arguments[0], arguments[1:]).close()


class Reader:
    """Follows one page. What an example leaves, be it a file, a variable or a server, is there for the next."""

    def __init__(self, page, stack):
        self._page, self._stack, self._server = page, stack, None
        self._namespace = {"__name__": "__main__", "npgpt": npgpt, "get_temperature": lambda city: "4 °C"}

    def follow(self, line, kind, code):
        runs = not any(mark in code for mark in ONLY_PARSED)
        if kind in ("python", "py"):
            code = re.sub(r"(127\.0\.0\.1|localhost):\d+", lambda _: f"127.0.0.1:{self._server.port}", code)
            compiled = compile("\n" * (line - 1) + code, self._page, "exec")  # a traceback then points at the page
            if runs:
                exec(compiled, self._namespace)
        elif kind == "dockerfile":
            for command in re.findall(r"\bnpgpt ([^&\n]*)", code):
                parse(shlex.split(command))
            parse(json.loads(re.search("^CMD (.*)", code, re.MULTILINE)[1])[1:])
        elif kind == "toml":
            Path("serve.toml").write_text(code, "utf-8")
            self._serve(["--config", "serve.toml"])
        else:
            assert kind == "sh"
            self._command(code, runs)

    def _command(self, code, runs):
        if script := re.search(r"python -m (scripts[\w.]*)", code):
            source = (ROOT / script[1].replace(".", "/")).with_suffix(".py").read_text("utf-8")
            assert all(f'"{flag}"' in source for flag in re.findall(r" (--[\w-]+)", code))
        elif code.strip() and not code.startswith(("#", *OTHER_PROGRAMS)):
            before, _, command = code.removesuffix(" &").rpartition(" | ")
            program, *arguments = shlex.split(command.replace(" /", " ./"), comments=True)  # it stays in its folder
            assert program in ("npgpt", "scripts/run")
            if not runs:
                parse(arguments)
            elif arguments[0] == "serve":
                self._serve(arguments[1:])
            else:
                typed = shlex.split(before)[-1] if before else TYPED.get(arguments[0])
                result = CliRunner().invoke(main, arguments, input=typed, catch_exceptions=False)
                assert result.exit_code == 0, result.output

    def _serve(self, flags):
        self._server = self._stack.enter_context(serve(None, *flags, "--port", 0))


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    fill_working_folder(folder)
    fill_hub_cache(folder / "hub", "".join(page.read_text("utf-8") for page in PAGES))
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_examples(page, stand_ins, subtests, monkeypatch, tmp_path):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work", copy_function=os.link))
    for name, value in {"HF_HUB_CACHE": os.path.abspath("hub"), "HF_HUB_OFFLINE": "1", "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)
    for name in "NPGPT_API_KEY", "NPGPT_MODEL":
        monkeypatch.delenv(name, raising=False)
    stream, chat = npgpt.SpeechModel.stream, npgpt.Model.chat  # random weights seldom stop by themselves
    monkeypatch.setattr(npgpt.Model, "chat", lambda *a, **k: chat(*a, **{"max_tokens": 8} | k))
    monkeypatch.setattr(npgpt.SpeechModel, "stream", lambda *a, **k: stream(*a, **k | {"max_tokens": 4}))
    with ExitStack() as stack, cache_only("tests/support/stand_ins.py has no stand-in for it"):
        load = npgpt.load
        monkeypatch.setattr(npgpt, "load", lambda *a, **k: stack.enter_context(load(*a, **k)))
        reader = Reader(page, stack)
        for line, kind, code in examples(page):
            with subtests.test(f"line {line}: {code[:60]!r}"):
                reader.follow(line, kind, code)


def headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in headings(target)
