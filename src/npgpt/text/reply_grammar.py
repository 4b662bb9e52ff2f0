"""The grammar of a reply with reasoning or tool calls, in llguidance's dialect of Lark.

It allows a marker only where `ReplyParser` would read one, so whatever the parser takes for a call fits its schema.
"""

import json
import re
from collections.abc import Collection, Mapping

from npgpt.text.reply_parser import ID_PATTERN, CallFormat, ReplyFormat
from npgpt.text.tools import Tools

_TOKEN_OR_FIELD = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\]|\$arguments|\$id|\$type)")
_FIRST_KEY = re.compile(r'^(\{)("\w+")(:)')
_HEADER_END = re.compile(r"( (<\|constrain\|>)?json)?<\|message\|>")  # in gpt-oss's format


def literal(text: str, special: Mapping[str, int], fields: Mapping[str, str] | None = None) -> list[str]:
    """Return the parts of a rule for fixed text: its special tokens, its fields and the plain text between them."""
    parts, plain, fields = [], "", fields or {}
    for piece in _TOKEN_OR_FIELD.split(text):
        token = special.get(piece)
        if piece in fields or token is not None:
            parts += [plain and json.dumps(plain), fields.get(piece, f"<[{token}]>")]
            plain = ""
        else:
            plain += piece
    return list(filter(None, [*parts, plain and json.dumps(plain)]))


class ReplyGrammar:
    """`special` has the ids of the special tokens, which llguidance matches by id and never as text."""

    def __init__(self, reply_format: ReplyFormat, special: Mapping[str, int]) -> None:
        self._format, self._special = reply_format, special
        self._rules = ["ANY: /(?s:.*)/"]
        self._content_type = ""
        if reply_format.reasoning and reply_format.reasoning.headers:
            constrain = self._literal("<|constrain|>")
            self._content_type = self._define("type", f'((" "? {constrain} " "? | " ") /json|JSON/)?')

    def write(self, tools: Tools, arguments: Mapping[str, str], pattern: str | None) -> str:
        """Return the grammar, but for the rules that `arguments` names for each tool.

        `pattern` names the grammar that the reply's text must match, if it isn't free.
        """
        reasoning, calls, markers = self._format.reasoning, self._format.calls, self._format.markers
        free = pattern is None and not tools.required
        answers = []
        if not tools.required:
            text = pattern or self._text(markers["text"], markers["start"]) + "?"
            opening = reasoning.text_openings[0] if reasoning and reasoning.text_openings else ""
            closing = reasoning.text_closing if reasoning and not reasoning.headers else ""
            ending = closing and f"({self._literal(closing)})?"
            answers.append(f"{self._literal(self._with_content_type(opening))} {text} {ending}")
        if calls and arguments:
            lead = self._until(calls.marker, markers["start"]) if free and calls.marker else self._literal(calls.marker)
            if free and reasoning and reasoning.headers:  # a remark to the user may come before the call
                opening, ending = map(self._literal, (reasoning.text_openings[1], reasoning.resumption))
                lead = f"({opening} {self._until(reasoning.closing)} {ending})? {lead}"
            beside_json = bool(pattern) and not calls.marker
            answers.append(f"{lead} {self._calls(calls, arguments, tools.parallel, beside_json)}")
        thought = ""
        if reasoning:
            gap = "" if free else r"/\n{1,2}/?"
            thought = f"{self._reasoning(reasoning.closing)} {self._literal(reasoning.resumption)} {gap}"
            if self._format.first != "reasoning":
                thought = f"({self._literal(reasoning.opening)} {thought})?"
            if reasoning.turn:
                thought = f"({self._literal(reasoning.turn)})? {thought}"
        return "\n".join([f"start: {thought} ({' | '.join(answers)})", *self._rules])

    def _reasoning(self, closing: str) -> str:
        """Match reasoning and its end. A model that plans a call may name its markers there."""
        others = ",".join(str(token) for text, token in self._special.items() if text != closing)
        if closing not in self._special or not others:
            return self._until(closing)
        text = self._text([closing], ())
        return f"({text}? <[{others}]>)* {text}? {self._literal(closing)}"

    def _calls(self, calls: CallFormat, rules: Mapping[str, str], parallel: bool, beside_json: bool) -> str:
        choices = []
        for name, arguments in rules.items():
            for spelling in map(self._with_content_type, calls.spellings):
                # The lexer takes the longest match and never goes back. So where JSON text may begin as a call does,
                # the call must begin with the lexemes that JSON has.
                pieces = _FIRST_KEY.split(spelling) if beside_json else [spelling]
                choices.append(" ".join(self._literal(piece.replace("$name", name), arguments) for piece in pieces))
        call = self._define("call", " | ".join(choices))
        more = f"({self._literal(calls.separator)} {call})*" if calls.separator and parallel else ""
        return f"{self._literal(calls.before)} {call} {more} {self._literal(calls.after)}"

    def _with_content_type(self, spelling: str) -> str:
        """Let a gpt-oss header end with any usual spelling of its content type, or none."""
        return _HEADER_END.sub("$type<|message|>", spelling) if self._content_type else spelling

    def _literal(self, text: str, arguments: str = "") -> str:
        """Match fixed text, with its special tokens and its fields."""
        fields = {"$arguments": arguments, "$id": f"/{ID_PATTERN}/", "$type": self._content_type}
        return " ".join(literal(text, self._special, fields))

    def _text(self, without: Collection[str], not_first: Collection[str]) -> str:
        """Match any text that holds none of some markers, and begins with none of some others."""
        terms = [f"~(ANY {json.dumps(marker)} ANY)" for marker in without]
        terms += [rf"~(/[\s\x1c-\x1f]*/ {json.dumps(marker)} ANY)" for marker in not_first]  # what str.strip strips
        return self._define("TEXT", " & ".join(["/(?s:.+)/", *terms]))

    def _until(self, marker: str, not_first: Collection[str] = ()) -> str:
        """Match any text up to a marker, and the marker."""
        if marker in self._special:
            return f"{self._text([marker], not_first)}? {self._literal(marker)}"
        return self._define("until", f"{self._text((), not_first)}? {json.dumps(marker)}", "[lazy]")

    def _define(self, stem: str, body: str, attribute: str = "") -> str:
        name = f"{stem}_{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name
