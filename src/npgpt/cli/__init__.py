"""The command line. A command is `command` in cli/NAME.py, or one of those in models.py, and is imported on use."""

import atexit
import gc
import importlib
import logging
import os
import re
import sys
from functools import cache
from typing import Any

import click
from click.shell_completion import CompletionItem

from npgpt import __version__
from npgpt.cli.terminal import QUIET, alert
from npgpt.errors import NpgptError

_COMMANDS = ("generate", "chat", "serve", "speak", "batch", "inspect", "quantize", "perplexity", "bench", "compile")
_OF_MODELS = ("pull", "list", "remove", "cache")
_OBJECTS_OF_A_START = 50_000
_INTERRUPTED = 130


def _be_quiet(context: click.Context, _: click.Parameter, quiet: bool) -> None:
    if quiet:
        QUIET.set()
        context.find_root().call_on_close(QUIET.clear)


_quiet_option = click.option(
    "-q", "--quiet", is_flag=True, expose_value=False, callback=_be_quiet, help="Only warnings and errors on stderr."
)


class _FileName(click.types.StringParamType):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type="file")]


class _ModelName(_FileName):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        from npgpt.binding.downloaded import downloaded_models

        files = super().shell_complete(ctx, param, incomplete)  # first, since bash drops what comes before them
        return files + [CompletionItem(model.name) for model in downloaded_models(incomplete)]


@cache
def _command(name: str) -> click.Command:
    """Import a command, and add what all have: --quiet, and completion of each value that names a model or a file."""
    module = importlib.import_module(f"npgpt.cli.{'models' if name in _OF_MODELS else name}")
    command = module.group.commands[name] if name in _OF_MODELS else module.command
    for each in command.params:
        if each.type is click.STRING and (
            kind := re.search("MODEL|FILE|DIR|PATH", each.human_readable_name + (each.metavar or ""))
        ):
            each.type = _ModelName() if kind[0] == "MODEL" else _FileName()
    return _quiet_option(command)


class _Commands(click.Group):
    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """Run as the process's entry point. After Ctrl-C it ends by SIGINT, or a shell's loop would go on."""
        _spare_collections()
        try:  # on Windows, click would expand `*`, `~` and `%NAME%` in every argument, a prompt too
            return self.main(*args, windows_expand_args=False, **keywords)
        except SystemExit as end:
            if end.code != _INTERRUPTED:
                raise
        sys.excepthook = lambda *_: None
        raise KeyboardInterrupt  # Python cleans up, then sends itself the signal

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS, *_OF_MODELS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _command(cmd_name) if cmd_name in self.list_commands(ctx) else None

    def invoke(self, ctx: click.Context) -> Any:
        """Run a command with the library's warnings on stderr, and end any failure that isn't ours in one line."""
        logger, handler = logging.getLogger("npgpt"), _Warnings(logging.WARNING)
        logger.addHandler(handler)
        try:
            result = super().invoke(ctx)
            if sys.stdout:
                sys.stdout.flush()
            return result
        except BrokenPipeError:
            status = 141  # the reader has what it wanted; this is how a shell reports SIGPIPE
        except KeyboardInterrupt:
            alert("\nnpgpt: interrupted")
            status = _INTERRUPTED
        except (NpgptError, OSError) as error:
            alert(f"npgpt: error: {error}")
            status = 1
        except MemoryError:
            alert("npgpt: error: out of memory; try --quant int4, or a smaller --kv-memory")
            status = 1
        finally:
            logger.removeHandler(handler)
        _drop_unwritable_output()
        raise click.exceptions.Exit(status)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        alert(f"npgpt: {record.levelname.lower()}: {self.format(record)}")


def _spare_collections() -> None:
    """Look for no garbage among what imports make, nor at exit. That would take a tenth of a warm start."""

    def resume(*_: object) -> None:
        gc.set_threshold(*usual)
        gc.callbacks.remove(resume)

    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_OF_A_START)
    gc.callbacks.append(resume)
    atexit.register(gc.freeze)


def _drop_unwritable_output() -> None:
    """Else Python tries it again at exit, and prints that failure too."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="npgpt")
@_quiet_option
def main() -> None:
    """Run GPT-family models on a CPU, from their published files."""
