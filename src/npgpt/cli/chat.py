"""npgpt chat"""

import json
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from itertools import takewhile
from typing import TYPE_CHECKING, Any, cast

import click

from npgpt.cli.options import open_model, read_stdin, sampling_from, shared_options, text_argument
from npgpt.cli.terminal import alert, note, note_truncation, print_generation, print_json, warn, with_prompt_bar, write
from npgpt.errors import InvalidRequest, NpgptError
from npgpt.system.files import decode_lines

if TYPE_CHECKING:
    from io import TextIOWrapper

    from npgpt.cli.session import Session
    from npgpt.engine.request import Generation, Options
    from npgpt.engine.streams import Stream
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


@click.command("chat")
@click.argument("question", required=False, type=text_argument)
@click.option("--system", type=text_argument, metavar="TEXT", help="The system message, in place of the template's.")
@click.option("--session", metavar="FILE", help="Resume the conversation in this file, and save each turn to it.")
@shared_options("encoding", "required_model", "loading", "prefixes", "speculation", "sampling", "chat", "json")
def command(question: str | None, session: str | None, encoding: str | None, **flags: Any) -> None:
    """Hold a conversation with a model that has a chat template, or answer one QUESTION.

    Piped text follows QUESTION; if that is "-", it is the whole question.
    """
    from npgpt.cli.session import open_session

    options = sampling_from(flags)
    if question is not None:
        question = _with_piped_text(question, encoding)
    elif not sys.stdin:
        raise click.UsageError('give a question: npgpt chat "Why is the sky blue?"')
    interactive = question is None and sys.stdin.isatty()
    with nullcontext() if session is None else open_session(session) as file, open_model(flags) as model:
        conversation = _Conversation(model, options, flags["system"], file, interactive, flags["as_json"])
        if question is None:
            _converse(conversation, interactive, encoding)
        else:
            conversation.answer(question)


def _with_piped_text(question: str, encoding: str | None) -> str:
    is_piped = sys.stdin and (question == "-" or not sys.stdin.isatty())
    parts = "" if question == "-" else question, read_stdin("text", encoding) if is_piped else ""
    if not (whole := "\n\n".join(part for part in parts if part.strip())):
        raise click.UsageError("the question is empty")
    return whole


def _converse(conversation: "_Conversation", interactive: bool, encoding: str | None) -> None:
    if interactive:
        with suppress(ImportError):  # Windows's console edits lines by itself
            import readline  # noqa: F401
        cast("TextIOWrapper", sys.stdin).reconfigure(encoding=encoding, errors="strict")
        note(_HELP)
    piped = decode_lines(sys.stdin.buffer, "the input", encoding)
    for message in _messages(_typed_lines if interactive else lambda _: next(piped, None)):
        try:
            if message in _LEAVE:
                break
            if message in _RESET:
                conversation.reset()
            elif message == "/help":
                alert(_HELP)
            elif message:
                conversation.answer(message)
        except NpgptError as error:
            if not interactive:
                raise
            alert(f"Error: {error}")


class _Conversation:
    """Each turn sends all of the history that fits. The engine finds all but the newest turn in its cache."""

    def __init__(
        self,
        model: "Model",
        options: "Options",
        system: str | None = None,
        session: "Session | None" = None,
        interactive: bool = False,
        as_json: bool = False,
    ) -> None:
        self._model, self._options, self._session = model, options, session
        self._interactive, self._as_json = interactive, as_json
        self._request = model.runtime.prompter.chat_request
        saved = session.messages if session else []
        opening = list(takewhile(lambda message: message["role"] == "system", saved))
        self._system = opening if system is None else [{"role": "system", "content": system}]
        self._turns = saved[len(opening) :]
        self._forgotten = 0  # the oldest turns, which the model is no longer shown. A session keeps them
        # A missing template or a bad flag shows now, not after the user has typed.
        self._request([*self._system, {"role": "user", "content": "Hello"}], options)

    def reset(self) -> None:
        self._keep([])
        self._forgotten = 0

    def answer(self, text: str) -> None:
        message, unanswered = {"role": "user", "content": text}, self._unanswered()
        if unanswered:
            message |= {"role": "tool", "tool_call_id": unanswered[0].id}
        turns = [*self._turns, message]
        self._forgotten = len(turns) - len(self._fitting(turns[self._forgotten :]))
        if len(unanswered) > 1:
            self._keep(turns)
        else:
            self._reply(turns)
        if unanswered := self._unanswered():
            note(f"[the next message is the result of {unanswered[0].name}]")

    def _unanswered(self) -> "list[ToolCall]":
        """The last reply's calls that have no results yet. The next messages are those."""
        for results, turn in enumerate(reversed(self._turns)):
            if turn["role"] != "tool":
                return turn.get("tool_calls", [])[results:]
        return []

    def _keep(self, turns: "list[Message]") -> None:
        if self._session:
            self._session.save(self._system + turns)
        self._turns = turns

    def _reply(self, turns: "list[Message]") -> None:
        """Get a reply, and keep the turn before the reply's last line ends. Each call is shown as a line of JSON."""
        from npgpt.tasks.endings import why_incomplete

        with self._model.stream_chat(self._system + turns[self._forgotten :], **self._options) as stream:
            try:
                self._show(stream)
            except KeyboardInterrupt:
                if not self._interactive:
                    raise
        out = stream.result()
        try:
            if why := why_incomplete(out, self._options):
                raise NpgptError(why)
            calls = {"tool_calls": out.tool_calls} if out.tool_calls else {}
            self._keep([*turns, {"role": "assistant", "content": out.text, **calls}])
        finally:
            (print_generation if self._as_json else _end_reply)(out)
            note_truncation(out.truncated_tokens)
        if out.finish_reason in _ENDINGS:
            note(_ENDINGS[out.finish_reason])

    def _show(self, stream: "Stream") -> None:
        """Show a reply as it comes: its reasoning on stderr, then its text."""
        reasoning = False  # whether a line of it is open
        for chunk in with_prompt_bar(stream):
            if self._as_json:
                continue
            if chunk.reasoning:
                note(chunk.reasoning if reasoning else f"[thinking] {chunk.reasoning}", end="")
                reasoning = True
            if reasoning and (chunk.text or chunk.finish_reason):
                note("\n")
                reasoning = False
            write(chunk.text)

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
            warn(f"the context is full: the oldest {len(turns) - len(kept)} messages are forgotten")
        return kept


def _end_reply(out: "Generation") -> None:
    if out.text or not out.tool_calls:
        write("\n")
    for call in out.tool_calls:
        write(json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False) + "\n")
    if out.logprobs is not None:
        print_json({"logprobs": [entry._asdict() for entry in out.logprobs]})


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
