"""How models write reasoning and tool calls, and the parser that splits a reply into those and its text."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

from npgpt.system.caching import cached_property
from npgpt.text.notation import DICTIONARY, JSON, KEYWORDS, XML, ArgumentsReader, JsonReader, Notation
from npgpt.text.stops import partial_start

ID_LENGTH = 9  # Mistral's templates take no other
ID_PATTERN = f"[a-zA-Z0-9]{{{ID_LENGTH}}}"
NAME_PATTERN = "[a-zA-Z0-9_.:-]{1,128}"
_SLICE = 1024  # characters of calls that are read at once, since each step copies what is left of them

# A gpt-oss message's header has a channel, and may have a recipient and a content type, in any order.
_HEADER_STARTS = ("<|channel|>", "to=", "<|constrain|>", "<|message|>")
_HEADER_END = "<|message|>"
_HEADER_LENGTH = 256  # at most
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")
_RECIPIENT = re.compile(rf"to=functions\.({NAME_PATTERN})")


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]

    def for_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


class CallDelta(NamedTuple):
    """A piece of a call. The first has its id and name, and all together have its arguments."""

    number: int  # of the call in its reply, from 0
    arguments: str  # JSON text
    id: str = ""
    name: str = ""


def join_deltas(deltas: Iterable[CallDelta]) -> list[CallDelta]:
    """Make one piece of each call."""
    calls = (list(pieces) for _, pieces in groupby(deltas, lambda delta: delta.number))
    return [pieces[0]._replace(arguments="".join(piece.arguments for piece in pieces)) for pieces in calls]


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
    notation: Notation = JSON  # of the arguments
    hints: tuple[str, ...] = ()  # how a template that can't write calls shows that its model does so in this format

    def write(self, calls: Sequence[ToolCall], spelling: int = 0) -> str:
        written = (
            self.spellings[spelling]
            .replace("$id", call.id)
            .replace("$name", call.name)
            .replace("$arguments", self.notation.write(call.arguments))
            for call in calls
        )
        return self.marker + self.before + (self.separator or "").join(written) + self.after

    @cached_property
    def heads(self) -> re.Pattern[str]:
        """Matches a call up to its arguments. The last group that took part is its name."""
        heads = "|".join(re.escape(spelling.partition("$arguments")[0]) for spelling in self.spellings)
        if heads.endswith("$name"):  # only the arguments show where it ends
            heads += f"(?={re.escape(self.notation.opening)})"
        return re.compile(heads.replace(r"\$name", f"({NAME_PATTERN})").replace(r"\$id", ID_PATTERN))


_JSON_CALL = '{"name": "$name", "arguments": $arguments}'
_LLAMA_CALL = '"name": "$name", "parameters": $arguments}'
_MISTRAL_CALLS = (_JSON_CALL, _JSON_CALL[:-1] + ', "id": "$id"}')

HERMES = CallFormat(  # also Qwen's until 3, and Granite 4's
    (f"\n{_JSON_CALL}\n</tool_call>",), "<tool_call>", separator="\n<tool_call>", hints=('<tool_call>\n{"name": ',)
)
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
GRANITE = CallFormat((_JSON_CALL,), "<|tool_call|>", before="[", separator=", ", after="]", hints=("<|tool_call|>",))
QWEN_XML = replace(HERMES, spellings=("\n<function=$name>$arguments\n</tool_call>",), notation=XML, hints=())
LFM3 = replace(QWEN_XML, separator="\n\n<tool_call>")
GEMMA = CallFormat(("call:$name$arguments<tool_call|>",), "<|tool_call>", separator="<|tool_call>", notation=DICTIONARY)
OLMO = CallFormat(
    ("$name$arguments",), "<function_calls>", separator="\n", after="</function_calls>", notation=KEYWORDS
)
LFM2 = CallFormat(
    ("$name$arguments",),
    marker="<|tool_call_start|>",
    before="[",
    separator=", ",
    after="]<|tool_call_end|>",
    notation=KEYWORDS,
    hints=("List of tools: [", "List of tools: <|tool_list_start|>"),
)
CALL_FORMATS = (HERMES, LLAMA, HARMONY, *MISTRAL, GRANITE, QWEN_XML, LFM3, GEMMA, OLMO, LFM2)


class ReasoningFormat(NamedTuple):
    """Reasoning comes first in a reply, between `opening` and `closing`."""

    opening: str
    closing: str
    resumption: str = ""  # follows `closing`
    text_openings: tuple[str, ...] = ()  # if there are any, text lies between one of them and `text_closing`
    text_closing: str = ""
    headers: bool = False  # the openings are only the usual spellings of gpt-oss's headers
    turn: str = ""  # begins the reply, where the template has left that to the model
    instruction: str = ""  # is in the prompt, if the model writes in this format only when it is told to


CHANNELS = ReasoningFormat(
    opening="<|channel|>analysis<|message|>",
    closing="<|end|>",
    resumption="<|start|>assistant",
    text_openings=("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
    text_closing="<|end|>",
    headers=True,
)
THINK = ReasoningFormat("<think>", "</think>")
RESPONSE = THINK._replace(  # Granite 3's
    text_openings=("<response>",), text_closing="</response>", instruction="between <response></response>"
)
BRACKETS = ReasoningFormat("[THINK]", "[/THINK]")
THOUGHT = ReasoningFormat("<|channel>thought", "<channel|>", turn="<|turn>model\n")  # Gemma 4's
REASONING_FORMATS = (CHANNELS, RESPONSE, THINK, BRACKETS, THOUGHT)

# At "start", a marker counts only if nothing but white space is before it; anything else there begins the text.
Section = Literal["start", "reasoning", "text", "calls"]


@dataclass(frozen=True)
class ReplyFormat:
    """What one reply may hold besides text."""

    reasoning: ReasoningFormat | None = None
    calls: CallFormat | None = None
    first: Section = "start"  # where the prompt leaves off
    schemas: Mapping[str, Any] = field(default_factory=dict, compare=False)  # of the tools' arguments

    @cached_property
    def markers(self) -> dict[Section, dict[str, Section]]:
        """For each section, the markers that end it, and the section that each begins."""
        start: dict[str, Section] = {}
        text: dict[str, Section] = {}
        if reasoning := self.reasoning:
            start[reasoning.opening] = "reasoning"
            start |= dict.fromkeys(reasoning.text_openings, "text")
            start |= dict.fromkeys(filter(None, (reasoning.resumption, reasoning.turn)), "start")
            if reasoning.text_closing:
                text[reasoning.text_closing] = "start"
        if self.calls and self.calls.marker:
            text[self.calls.marker] = "calls"
        elif self.calls:
            start |= {spelling.partition("$name")[0].lstrip(): "calls" for spelling in self.calls.spellings}
        return {"start": start, "reasoning": {reasoning.closing: "start"} if reasoning else {}, "text": text}


@dataclass(slots=True)
class Parsed:
    text: str = ""
    reasoning: str = ""
    spans: tuple[range, ...] = ()  # where the characters of `text` are in the reply
    call_deltas: tuple[CallDelta, ...] = ()
    tool_calls: list[ToolCall] = field(default_factory=list)  # at the end: the complete ones
    cut_call: str = ""  # at the end: what was written of one that is incomplete


class ReplyParser:
    """Splits a reply that arrives in pieces. The result doesn't depend on where it was cut.

    Markers are dropped, with the white space around them. Calls come last in a reply.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._has_headers = bool(reply_format.reasoning and reply_format.reasoning.headers)
        self.section = reply_format.first
        self._after_marker = self.section == "reasoning"
        self._length = 0  # of the reply so far
        self._space: list[str] = []  # white space that a marker may yet follow
        self.held = ""  # then, what may be the start of that marker
        self._calls = _CallReader(reply_format.calls, reply_format.schemas) if reply_format.calls else None

    def push(self, piece: str, context: object = None) -> Parsed:
        """Return all that is now safe to show. `context` tells this reply from others, and goes into calls' ids."""
        parsed, rest = Parsed(), self.held + piece
        self._length += len(piece)
        while self.section != "calls":
            place, marker, section = self._find_first(rest) if self.section == "start" else self._find(rest)
            if section and not marker:
                self.section = section
                continue
            self._release(rest[:place], self._length - len(rest) + place, parsed)
            if not section:
                self.held = rest[place:]
                return parsed
            self.section, self._after_marker = section, True
            if section == "calls":
                rest = self._usual_spelling(marker) + rest[place + len(marker) :]
            else:
                self._space, rest = [], rest[place + len(marker) :]
        assert self._calls is not None
        self.held = ""
        slices = (rest[start : start + _SLICE] for start in range(0, len(rest), _SLICE))
        parsed.call_deltas = tuple(join_deltas(delta for each in slices for delta in self._calls.push(each, context)))
        return parsed

    def finish(self, piece: str, context: object = None) -> Parsed:
        """End the reply with a last piece."""
        parsed = self.push(piece, context)
        rest = "".join(self._space) + self.held
        if self._calls and self.section == "calls":
            parsed.tool_calls, cut = self._calls.finish()
            parsed.cut_call = cut and rest + cut
        elif rest and not self._is_header(self.held):
            self._add(rest, self._length, parsed)
        return parsed

    def _find(self, text: str) -> tuple[int, str, Section | None]:
        """Return the next marker's place, its text and the section that it begins, or where one may be starting."""
        markers = self._format.markers[self.section]
        if found := [(text.find(marker), marker, section) for marker, section in markers.items() if marker in text]:
            return min(found)
        return min((partial_start(text, marker) for marker in markers), default=len(text)), "", None

    def _find_first(self, text: str) -> tuple[int, str, Section | None]:
        """As `_find`, for a marker that only white space may precede. Without one, the text begins."""
        bare, markers = text.lstrip(), self._format.markers["start"]
        place = len(text) - len(bare)
        if self._is_header(bare):
            fields, end, _ = bare[:_HEADER_LENGTH].partition(_HEADER_END)
            if end:
                return place, fields + end, self._section_after(fields)
            return place, "", None if len(bare) < _HEADER_LENGTH else "text"
        if marker := next(filter(bare.startswith, markers), None):
            return place, marker, markers[marker]
        starts = [*markers, *(_HEADER_STARTS if self._has_headers else ())]
        return place, "", None if any(start.startswith(bare) for start in starts) else "text"

    def _is_header(self, text: str) -> bool:
        return self.section == "start" and self._has_headers and text.startswith(_HEADER_STARTS)

    def _section_after(self, header: str) -> Section:
        if self._format.calls == HARMONY and _RECIPIENT.search(header):
            return "calls"
        return "reasoning" if _ANALYSIS.search(header) else "text"

    def _usual_spelling(self, marker: str) -> str:
        """Spell the start of the calls as their format does."""
        if self._has_headers and (recipient := _RECIPIENT.search(marker)):
            return HARMONY.spellings[0].removesuffix("$arguments").replace("$name", recipient[1])
        return marker

    def _release(self, text: str, end: int, parsed: Parsed) -> None:
        """Pass on text that ends at `end` in the reply, but for white space that a marker may follow."""
        if self._after_marker:
            text = text.lstrip()
        body = text.rstrip() if self.section == "start" or self._format.markers[self.section] else text
        if body:
            self._add("".join(self._space) + body, end - len(text) + len(body), parsed)
            self._space, self._after_marker = [], False
        self._space.append(text[len(body) :])

    def _add(self, text: str, end: int, parsed: Parsed) -> None:
        if self.section == "reasoning":
            parsed.reasoning += text
        else:
            parsed.text += text
            parsed.spans += (range(end - len(text), end),)


class _CallReader:
    """Finds each call's name, and follows its arguments to their end."""

    def __init__(self, call_format: CallFormat, schemas: Mapping[str, Any]) -> None:
        self._format, self._schemas = call_format, schemas
        self._written: list[str] = []
        self._between = "" if call_format.marker else " "  # since the last arguments. A spelling may start with a space
        self._texts: list[list[str]] = []  # each call as it was written, in pieces
        self._deltas: list[CallDelta] = []
        self._reader: JsonReader | ArgumentsReader | None = None  # while in the arguments

    def push(self, text: str, context: object) -> list[CallDelta]:
        self._written.append(text)
        known = len(self._deltas)
        while text:
            if self._reader:
                arguments, rest = self._reader.push(text)
                if arguments:
                    self._deltas.append(CallDelta(len(self._texts) - 1, arguments))
                if rest is not None:
                    self._reader = None
                self._texts[-1].append(text.removesuffix(rest or ""))
                text = rest or ""
            elif head := self._format.heads.search(self._between + text):
                number, name = len(self._texts), head[head.lastindex or 0]
                self._deltas.append(CallDelta(number, "", call_id((context, number)), name))
                self._texts.append([head[0]])
                self._between, self._reader = "", self._format.notation.reader(self._schemas.get(name))
                text = head.string[head.end() :]
            else:
                self._between += text
                break
        return self._deltas[known:]

    def finish(self) -> tuple[list[ToolCall], str]:
        """Return the complete calls, and the text of one that was cut short."""
        calls, cut = list[ToolCall](), ""
        for pieces, call in zip(self._texts, join_deltas(self._deltas), strict=True):
            try:
                arguments = json.loads(call.arguments)
                json.dumps(arguments, allow_nan=False)  # 1e999 is JSON, but reads as infinity
            except (ValueError, RecursionError):
                cut = "".join(pieces)
                break
            calls.append(ToolCall(call.id, call.name, arguments))
        return calls, cut if calls else "".join(self._written)


class TextTokens:
    """Tells which of a reply's tokens spell its text, and not its reasoning, calls, markers or stop string."""

    def __init__(self) -> None:
        self._tokens = self._written = self._parsed = self._shown = 0  # counts: of tokens, then of characters
        self._unparsed = deque[tuple[int, int, int]]()  # a token's index, and its start and end in the reply
        self._unshown = deque[tuple[int, int]]()  # a token's index, and its start in the text

    def push(self, piece: str, spans: Iterable[range], shown: str) -> list[int]:
        """Take a token's piece of the reply, and the text that was then parsed and shown. Returns tokens' indices."""
        # A token with no piece has the first bytes of the next character.
        self._unparsed.append((self._tokens, self._written, self._written + max(1, len(piece))))
        self._tokens += 1
        self._written += len(piece)
        for span in spans:
            while self._unparsed and self._unparsed[0][1] < span.stop:
                index, start, end = self._unparsed.popleft()
                if end > span.start:
                    self._unshown.append((index, self._parsed + max(0, start - span.start)))
            self._parsed += len(span)
        self._shown += len(shown)
        indices = []
        while self._unshown and self._unshown[0][1] < self._shown:
            indices.append(self._unshown.popleft()[0])
        return indices
