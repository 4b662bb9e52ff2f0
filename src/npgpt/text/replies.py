"""How models write reasoning and tool calls, and the parser that splits a reply into those and its text."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from npgpt.system.caching import cached_property
from npgpt.text.stops import partial_start

ID_LENGTH = 9  # Mistral's templates take no other
ID_PATTERN = f"[a-zA-Z0-9]{{{ID_LENGTH}}}"
NAME_PATTERN = "[a-zA-Z0-9_.:-]{1,128}"


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]

    def for_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


def call_id(source: object) -> str:
    """Make an id that every template takes. It is a hash, so a repeated request gives the same calls."""
    return hashlib.sha256(ascii(source).encode()).hexdigest()[:ID_LENGTH]


@dataclass(frozen=True)
class CallFormat:
    """A reply's calls are written as `marker`, `before`, the calls with `separator` between them, and `after`."""

    spellings: tuple[str, ...]  # of one call, with $name, $arguments and perhaps $id
    marker: str = ""  # ends the reply's text. With none, a reply is either text or a call
    before: str = ""
    separator: str | None = None  # None: a reply has one call at most
    after: str = ""

    def write(self, calls: Sequence[ToolCall], spelling: int = 0) -> str:
        written = (
            self.spellings[spelling]
            .replace("$id", call.id)
            .replace("$name", call.name)
            .replace("$arguments", json.dumps(call.arguments, ensure_ascii=False))
            for call in calls
        )
        return self.marker + self.before + (self.separator or "").join(written) + self.after

    @cached_property
    def heads(self) -> re.Pattern[str]:
        """Matches a call up to its arguments. The last group that took part is its name."""
        heads = "|".join(re.escape(spelling.partition("$arguments")[0]) for spelling in self.spellings)
        return re.compile(heads.replace(r"\$name", f"({NAME_PATTERN})").replace(r"\$id", ID_PATTERN))


_JSON_CALL = '{"name": "$name", "arguments": $arguments}'
_LLAMA_CALL = '"name": "$name", "parameters": $arguments}'
_MISTRAL_CALLS = (_JSON_CALL, _JSON_CALL[:-1] + ', "id": "$id"}')

HERMES = CallFormat((f"\n{_JSON_CALL}\n</tool_call>",), marker="<tool_call>", separator="\n<tool_call>")  # Qwen's too
PLAIN = replace(HERMES, separator=None)  # a model that wasn't trained on tools would go on with call after call
LLAMA = CallFormat(("{" + _LLAMA_CALL, '{"type": "function", ' + _LLAMA_CALL, "<|python_tag|>{" + _LLAMA_CALL))
HARMONY = CallFormat(  # gpt-oss
    (
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
        " to=functions.$name<|channel|>commentary json<|message|>$arguments",
    )
)
MISTRAL = (  # from the oldest to the newest
    CallFormat(_MISTRAL_CALLS, marker="[TOOL_CALLS]", before=" [", separator=", ", after="]"),
    CallFormat(_MISTRAL_CALLS, marker="[TOOL_CALLS]", before="[", separator=", ", after="]"),
    CallFormat(("$name[CALL_ID]$id[ARGS]$arguments",), marker="[TOOL_CALLS]", separator="[TOOL_CALLS]"),
    CallFormat(("$name[ARGS]$arguments",), marker="[TOOL_CALLS]", separator="[TOOL_CALLS]"),
)
CALL_FORMATS = (HERMES, LLAMA, HARMONY, *MISTRAL)


class ReasoningFormat(NamedTuple):
    """Reasoning comes first in a reply, between `opening` and `closing`."""

    opening: str
    closing: str
    resumption: str = ""  # follows `closing`
    text_openings: tuple[str, ...] = ()  # if there are any, text also lies between one of them and `closing`


REASONING_FORMATS = (
    ReasoningFormat(
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        resumption="<|start|>assistant",
        text_openings=("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
    ),
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
)

# At "start", a marker counts only if nothing but white space is before it; anything else there begins the text.
Section = Literal["start", "reasoning", "text", "calls"]


@dataclass(frozen=True)
class ReplyFormat:
    """What one reply may hold besides text."""

    reasoning: ReasoningFormat | None = None
    calls: CallFormat | None = None
    first: Section = "start"  # where the prompt leaves off

    @cached_property
    def markers(self) -> dict[Section, dict[str, Section]]:
        """For each section, the markers that end it, and the section that each begins."""
        start: dict[str, Section] = {}
        text: dict[str, Section] = {}
        if reasoning := self.reasoning:
            start[reasoning.opening] = "reasoning"
            start |= dict.fromkeys(reasoning.text_openings, "text")
            if reasoning.resumption:
                start[reasoning.resumption] = text[reasoning.closing] = "start"
        if self.calls and self.calls.marker:
            text[self.calls.marker] = "calls"
        elif self.calls:
            start |= {spelling.partition("$name")[0].lstrip(): "calls" for spelling in self.calls.spellings}
        return {"start": start, "reasoning": {reasoning.closing: "start"} if reasoning else {}, "text": text}


@dataclass(slots=True)
class Parsed:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Splits a reply that arrives in pieces. The result doesn't depend on where it was cut.

    Markers are dropped, with the white space around them. Calls come last in a reply, and are given at its end.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._section = reply_format.first
        self._after_marker = self._section == "reasoning"
        self._space: list[str] = []  # white space that a marker may yet follow
        self._held = ""  # then, what may be the start of that marker
        self._calls: list[str] = []

    def push(self, piece: str) -> Parsed:
        """Return the text and the reasoning that are now safe to show."""
        parsed, rest = Parsed(), self._held + piece
        while self._section != "calls":
            markers = self._format.markers[self._section]
            if self._section == "start":
                bare = rest.lstrip()
                marker = next(filter(bare.startswith, markers), None)
                place = len(rest) - len(bare)
                if marker is None and not any(each.startswith(bare) for each in markers):
                    self._section = "text"
                    continue
            else:
                found = [(rest.find(each), each) for each in markers if each in rest]
                partial = min((partial_start(rest, each) for each in markers), default=len(rest))
                place, marker = min(found) if found else (partial, None)
            self._release(rest[:place], parsed)
            if marker is None:
                self._held = rest[place:]
                return parsed
            self._section, self._after_marker = markers[marker], True
            if self._section == "calls":
                rest = rest[place:]
            else:
                self._space, rest = [], rest[place + len(marker) :]
        self._held = ""
        self._calls.append(rest)
        return parsed

    def finish(self, piece: str, context: object) -> Parsed:
        """End the reply with a last piece. `context` tells this reply from others, and goes into the calls' ids."""
        parsed = self.push(piece)
        rest = self._held
        if self._section == "calls":
            parsed.tool_calls, rest = self._read_calls(call_id(context))
            if not rest:
                return parsed
        self._add("".join(self._space) + rest, parsed)
        return parsed

    def _release(self, text: str, parsed: Parsed) -> None:
        """Pass text on, but for the white space at its end."""
        if self._after_marker:
            text = text.lstrip()
        if body := text.rstrip():
            self._add("".join(self._space) + body, parsed)
            self._space, self._after_marker = [], False
        self._space.append(text[len(body) :])

    def _add(self, text: str, parsed: Parsed) -> None:
        if self._section == "reasoning":
            parsed.reasoning += text
        else:
            parsed.text += text

    def _read_calls(self, reply_id: str) -> tuple[list[ToolCall], str]:
        """Return the complete calls, and the text of one that was cut short."""
        assert self._format.calls is not None
        written, calls, end = "".join(self._calls), list[ToolCall](), 0
        source = written if self._format.calls.marker else " " + written  # a spelling may start with a space
        while head := self._format.calls.heads.search(source, end):
            try:
                arguments, end = json.JSONDecoder().raw_decode(source, head.end())
                json.dumps(arguments, allow_nan=False)  # 1e999 is JSON, but reads as infinity
            except (ValueError, RecursionError):
                return calls, source[head.start() :] if calls else written
            calls.append(ToolCall(call_id((reply_id, len(calls))), head[head.lastindex or 0], arguments))
        return calls, "" if calls else written
