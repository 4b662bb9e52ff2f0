"""npgpt chat"""

import json
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import click

from npgpt.cli.options import (
    chat_options,
    encoding_option,
    model_options_for,
    open_model,
    prefix_options,
    sampling_from,
    sampling_options,
    speculation_options,
    text_argument,
)
from npgpt.cli.terminal import note, note_truncation, print_json, with_prompt_bar, write
from npgpt.errors import InvalidRequest, NpgptError
from npgpt.system.files import decode_lines

if TYPE_CHECKING:
    from io import TextIOWrapper

    from npgpt.engine.request import Chunk, Options
    from npgpt.model import Model
    from npgpt.text.reply_parser import ToolCall
    from npgpt.text.tools import Message

_HELP = "Ctrl-C stops an answer. /clear starts again; /bye or Ctrl-D leaves. End a line with \\ to go on to the next."
_LEAVE = ("/bye", "/exit")
_RESET = ("/clear", "/reset")
_ENDINGS = {
    None: "[stopped]",
    "length": "[cut short by --max-tokens or the model's context]",
    "timeout": "[cut short by --timeout]",
}
_PASTE_SECONDS = 0.05  # a line that follows another this soon wasn't typed


@click.command()
@model_options_for(None)
@click.option(
    "--system", type=text_argument, metavar="TEXT", help="The system message, in place of the template's own."
)
@encoding_option
@prefix_options
@speculation_options
@sampling_options
@chat_options
def command(system: str | None, encoding: str | None, **flags: Any) -> None:
    """Hold a conversation with a model that has a chat template."""
    interactive = sys.stdin.isatty()
    options = sampling_from(flags)
    with open_model(flags) as model:
        conversation = _Conversation(model, system, options)
        if interactive:
            with suppress(ImportError):  # Windows's console edits lines by itself
                import readline  # noqa: F401
            cast("TextIOWrapper", sys.stdin).reconfigure(encoding=encoding, errors="strict")
            note(_HELP)
        piped = decode_lines(sys.stdin.buffer, "the input", encoding)
        for message in _messages(_typed_lines if interactive else lambda _: next(piped, None)):
            if message in _LEAVE:
                break
            if message in _RESET:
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
        self._turns: list[Message] = []
        self._unanswered: list[ToolCall] = []  # the next messages are their results
        # A missing template or a bad flag shows now, not after the user has typed.
        self._request([*self._system, {"role": "user", "content": ""}], options)

    def reset(self) -> None:
        self._turns = []
        self._unanswered = []

    def answer(self, text: str) -> None:
        message = {"role": "user", "content": text}
        if self._unanswered:
            message |= {"role": "tool", "tool_call_id": self._unanswered[0].id}
        turns = self._fitting([*self._turns, message])
        if len(self._unanswered) > 1:
            self._turns, self._unanswered = turns, self._unanswered[1:]
        else:
            reply = self._reply(turns)
            self._turns, self._unanswered = [*turns, reply], reply.get("tool_calls", [])
        if self._unanswered:
            note(f"[the next message is the result of {self._unanswered[0].name}]")

    def _reply(self, turns: "list[Message]") -> "Message":
        """Show a reply as it comes: its reasoning on stderr, then its text, and a line of JSON for each call."""
        from npgpt.tasks.endings import why_incomplete

        chunks: list[Chunk] = []
        out = None  # unless it comes to its end
        reasoning = False  # whether a line of it is open
        try:
            with self._model.stream_chat(self._system + turns, **self._options) as stream:
                for chunk in with_prompt_bar(stream):
                    chunks.append(chunk)
                    if chunk.reasoning:
                        note(chunk.reasoning if reasoning else f"[thinking] {chunk.reasoning}", end="")
                        reasoning = True
                    if reasoning and (chunk.text or chunk.finish_reason):
                        note("\n")
                        reasoning = False
                    write(chunk.text)
                out = stream.result()
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        text = "".join(chunk.text for chunk in chunks)
        reason, calls = (chunks[-1].finish_reason, chunks[-1].tool_calls) if chunks else (None, [])
        if text or not calls:
            write("\n")
        for call in calls:
            write(json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False) + "\n")
        if out:
            if out.logprobs is not None:
                print_json({"logprobs": [entry._asdict() for entry in out.logprobs]})
            note_truncation(out.truncated_tokens)
            if why := why_incomplete(out, self._options):
                raise NpgptError(why)
        if reason in _ENDINGS:
            note(_ENDINGS[reason])
        return {"role": "assistant", "content": text, **({"tool_calls": calls} if calls else {})}

    def _fitting(self, turns: "list[Message]") -> "list[Message]":
        """Forgets the older half of the exchanges whenever they leave too little room for an answer."""
        context = self._model.info.context_length
        options = {name: self._options.get(name) for name in ("tools", "tool_choice", "template_options")}
        wanted = min(self._options.get("max_tokens") or context, context // 8)
        kept = turns
        while len(starts := [place for place, turn in enumerate(kept) if turn["role"] == "user"]) > 1:
            with suppress(NpgptError):
                if self._request(self._system + kept, options | {"max_tokens": wanted}).max_tokens == wanted:
                    break
            kept = kept[starts[max(1, (len(starts) - 1) // 2)] :]
        self._request(self._system + kept, self._options)  # a message that is refused forgets nothing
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


def _typed_lines(prompt: str) -> str | None:
    """Read a line from the terminal, with those that were pasted after it."""
    lines: list[str] = []
    try:
        lines.append(input(prompt))
        while lines[0] not in (*_LEAVE, *_RESET) and _more_is_waiting():
            lines.append(input("... "))
    except EOFError:
        write("\n")
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"the terminal sent bytes that are not {error.encoding}; name its encoding with --encoding"
        ) from error
    return "\n".join(lines) if lines else None


def _more_is_waiting() -> bool:
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.kbhit()
    return bool(select.select([sys.stdin], [], [], _PASTE_SECONDS)[0])
