"""npgpt chat"""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from npgpt.cli.options import model_options_for, open_model, sampling_from, sampling_options, speculation_options
from npgpt.cli.terminal import note, write
from npgpt.errors import InvalidRequest, NpgptError
from npgpt.system.files import decode_lines

if TYPE_CHECKING:
    from npgpt.engine.request import Options
    from npgpt.model import Model

_HELP = "Ctrl-C stops an answer. /reset starts again; /exit or Ctrl-D leaves. End a line with \\ to go on to the next."


@click.command()
@model_options_for(None)
@click.option("--system", metavar="TEXT", help="The system message, in place of the template's own.")
@speculation_options
@sampling_options
def command(system: str | None, **flags: Any) -> None:
    """Hold a conversation with a model that has a chat template."""
    interactive = sys.stdin.isatty()
    options = sampling_from(flags)
    with open_model(flags) as model:
        conversation = _Conversation(model, system, options)
        if interactive:
            with suppress(ImportError):  # Windows's console edits lines by itself
                import readline  # noqa: F401
            note(_HELP)
        piped = decode_lines(sys.stdin.buffer, "the input")
        for message in _messages(_typed_line if interactive else lambda _: next(piped, None)):
            if message == "/exit":
                break
            if message == "/reset":
                conversation.reset()
            elif message == "/help":
                note(_HELP)
            elif message:
                try:
                    conversation.answer(message)
                except NpgptError as error:
                    if not interactive:
                        raise
                    note(f"Error: {error}")


class _Conversation:
    """Each turn sends the whole history. The engine finds all but the newest turn in its cache."""

    def __init__(self, model: "Model", system: str | None, options: "Options") -> None:
        self._model, self._options = model, options
        self._request = model.runtime.prompter.chat_request
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []
        # A missing template or a bad flag shows now, not after the user has typed.
        self._request([*self._system, {"role": "user", "content": ""}], options)

    def reset(self) -> None:
        self._turns = []

    def answer(self, message: str) -> None:
        pieces, reason = [], None
        turns = self._fitting([*self._turns, {"role": "user", "content": message}])
        try:
            with self._model.stream_chat(self._system + turns, **self._options) as stream:
                for chunk in stream:
                    pieces.append(chunk.text)
                    write(chunk.text)
                    reason = chunk.finish_reason
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        write("\n")
        if reason != "stop":
            note("[stopped]" if reason is None else "[cut short by --max-tokens or the model's context]")
        self._turns = [*turns, {"role": "assistant", "content": "".join(pieces)}]

    def _fitting(self, turns: list[dict[str, str]]) -> list[dict[str, str]]:
        """Forgets the older half of the exchanges whenever they leave too little room for an answer."""
        context = self._model.info.context_length
        wanted = min(self._options.get("max_tokens") or context, context // 8)
        kept = turns
        while len(kept) > 1:
            with suppress(NpgptError):
                if self._request(self._system + kept, {"max_tokens": wanted}).max_tokens == wanted:
                    break
            kept = kept[2 * max(1, len(kept) // 4) :]
        self._request(self._system + kept, {})  # a message that is too long by itself forgets nothing
        if len(kept) < len(turns):
            note(f"[the context is full: the oldest {len(turns) - len(kept)} messages are forgotten]")
        return kept


def _messages(read_line: Callable[[str], str | None]) -> Iterator[str]:
    """Until `read_line`, which takes a prompt, gives None. A line that ends with a backslash goes on to the next."""
    lines: list[str] = []
    while True:
        try:
            line = read_line("... " if lines else "\n>>> ")
        except KeyboardInterrupt:  # drops what has been typed
            if not sys.stdin.isatty():
                raise
            write("\n")
            lines = []
            continue
        if line is None:
            yield "\n".join(lines)
            return
        lines.append(line.rstrip().removesuffix("\\"))
        if not line.rstrip().endswith("\\"):
            yield "\n".join(lines)
            lines = []


def _typed_line(prompt: str) -> str | None:
    try:
        return input(prompt)
    except EOFError:
        write("\n")
        return None
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"the terminal sent bytes that are not {error.encoding}; check its settings") from error
