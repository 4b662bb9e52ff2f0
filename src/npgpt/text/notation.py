"""How models spell a call's arguments, and the readers that turn each spelling into JSON as it arrives."""

import json
import re
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from npgpt.system.caching import cached_property
from npgpt.text.schemas import json_type, property_types
from npgpt.text.stops import partial_start

BARE_KEY = r"""[^\x00- "'\\<>=:,(){}][^\x00-\x1f"'\\<>=:,(){}]*"""  # any other key is a JSON string
QUOTED_KEY = r"'[^\x00-\x1f'\\]*'"  # in a Python dict
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}

_MAX_DEPTH = 124  # as llguidance's, for a schema
_ESCAPED_TEXT = {quote: re.compile(rf"(?:[^{quote}\\]|\\u.{{4}}|\\[^u])*", re.DOTALL) for quote in "\"'"}
_ESCAPE_OR_TEXT = re.compile(r"\\(')|(\\.)|([^\\]+)", re.DOTALL)
_AFTER_SCALAR = re.compile(r"[^\w.+-]")

_Result = TypeVar("_Result")
_Reading = Generator[None, None, _Result]  # it yields whenever it needs more text


@dataclass(frozen=True)
class Notation:
    """A way to write values. It describes the writer, the reader and the grammar, and its defaults are JSON's."""

    opening: str = "{"  # of an object
    closing: str = "}"
    before_key: str = ""
    after_key: str = ": "
    bare_keys: bool = False
    separator: str = ", "  # of members, and of an array's items
    quote: str = '"'  # around a string
    escapes: bool = True  # strings have them, and may be JSON's too
    python_constants: bool = False  # are allowed beside JSON's
    terminator: str = ""  # follows a value. A string then has no quotes, so only the schema tells 1 from "1"
    members: "Notation | None" = None  # of an object's values, if it is not this one

    def write(self, value: Any) -> str:
        if isinstance(value, str) and not self.escapes:
            return self.quote + value + self.quote + self.terminator
        if self.terminator:
            return JSON.write(value) + self.terminator
        if isinstance(value, dict) and self.bare_keys:
            write = (self.members or self).write
            members = (self.before_key + self.keys(key)[0] + self.after_key + write(value[key]) for key in value)
            return self.opening + self.separator.join(members) + self.closing
        if isinstance(value, list) and self.bare_keys:
            return f"[{self.separator.join(map(self.write, value))}]"
        return json.dumps(value, ensure_ascii=False)

    def keys(self, key: str) -> list[str]:
        """Return the spellings of a property's name."""
        if self.bare_keys:
            return [key if re.fullmatch(BARE_KEY, key) else JSON.write(key)]
        is_single_quoted = self.quote == "'" and re.fullmatch(QUOTED_KEY, f"'{key}'")
        return [JSON.write(key), f"'{key}'"] if is_single_quoted else [JSON.write(key)]

    def reader(self, schema: Any) -> "JsonReader | ArgumentsReader":
        return JsonReader() if self == JSON else ArgumentsReader(self, schema)


JSON = Notation()
_LITERALS = Notation(quote="'", python_constants=True)
KEYWORDS = replace(_LITERALS, opening="(", closing=")", after_key="=", bare_keys=True, members=_LITERALS)  # Python's
DICTIONARY = Notation(after_key=":", bare_keys=True, separator=",", quote='<|"|>', escapes=False)  # Gemma 4's
XML = Notation(
    opening="",
    closing="\n</function>",
    before_key="\n<parameter=",
    after_key=">\n",
    bare_keys=True,
    separator="",
    members=Notation(quote="", escapes=False, python_constants=True, terminator="\n</parameter>"),
)


class JsonReader:
    """Finds the end of a JSON object that arrives in pieces."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False

    def push(self, text: str) -> tuple[str, str | None]:
        """Return the JSON that this text adds and, once the object has ended, the text after it."""
        for length, character in enumerate(text, 1):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth <= 0:
                    return text[:length], text[length:]
        return text, None


class ArgumentsReader:
    """As `JsonReader`, for an object in another notation. One that is malformed never ends."""

    def __init__(self, notation: Notation, schema: Any) -> None:
        self._schema = schema
        self._unread = ""
        self._json: list[str] = []
        self._reading = self._arguments(notation)

    def push(self, text: str) -> tuple[str, str | None]:
        self._unread += text
        known = len(self._json)
        ended = next(self._reading, True)
        return "".join(self._json[known:]), self._unread if ended else None

    @cached_property
    def _allows_member(self) -> Callable[[str, Any], bool]:
        from npgpt.text.schema_check import SchemaCheck

        return SchemaCheck("the tool's parameters", self._schema or {}).allows_member

    def _arguments(self, notation: Notation) -> _Reading[None]:
        try:
            yield from self._expect(notation.opening)
            yield from self._container(notation, notation.closing, 0)
        except (ValueError, RecursionError, TypeError, AttributeError):  # the last two, if the schema is malformed
            while True:
                yield

    def _container(self, notation: Notation, closing: str, depth: int) -> _Reading[None]:
        """Read the rest of an object, or of an array."""
        if depth > _MAX_DEPTH:
            raise ValueError("the value is nested too deeply")
        is_array, is_first = closing == "]", True
        self._json.append("[" if is_array else "{")
        while not (yield from self._take(closing)):
            if not is_first:
                yield from self._expect(notation.separator)
                self._json.append(", ")
            is_first, members = False, notation.members or notation
            key = "" if is_array else (yield from self._key(notation))
            yield from self._bare_value(members, key) if members.terminator else self._value(members, depth)
        self._json.append("]" if is_array else "}")

    def _key(self, notation: Notation) -> _Reading[str]:
        yield from self._expect(notation.before_key)
        if quote := (yield from self._take('"', "'")):
            key = yield from self._string(quote, escapes=True)
            yield from self._expect(notation.after_key)
        else:
            key = yield from self._string(notation.after_key, escapes=False)
        self._json.append(": ")
        return str(json.loads(key))

    def _value(self, notation: Notation, depth: int) -> _Reading[None]:
        start = yield from self._take("{", "[", '"', notation.quote)
        if start in ("{", "["):
            yield from self._container(notation, "}" if start == "{" else "]", depth + 1)
        elif start:
            yield from self._string(start, notation.escapes)
        else:
            while not (end := _AFTER_SCALAR.search(self._unread)):
                yield
            scalar = self._cut(end.start())
            self._json.append(PYTHON_CONSTANTS.get(scalar, scalar) or "?")

    def _bare_value(self, notation: Notation, key: str) -> _Reading[None]:
        """What may be a string or something else is held back, and is a string unless it is valid as the other."""
        types = property_types(self._schema, key)
        if types == {"string"}:
            yield from self._string(notation.terminator, escapes=False)
            return
        if "string" not in types:
            yield from self._value(JSON, 0)
        else:
            while (end := self._unread.find(notation.terminator)) < 0:
                yield
            value: Any = self._cut(end)
            with suppress(ValueError, RecursionError):
                other = json.loads(PYTHON_CONSTANTS.get(value, value))
                json.dumps(other, allow_nan=False, ensure_ascii=False).encode()  # not NaN, nor half a character
                if json_type(other) in types - {"string"} and self._allows_member(key, other):
                    value = other
            self._json.append(JSON.write(value))
        yield from self._expect(notation.terminator)

    def _string(self, end: str, escapes: bool) -> _Reading[str]:
        """Read up to `end`, and return the string's JSON."""
        first = len(self._json)
        self._json.append('"')
        while True:
            if escapes:
                body = _ESCAPED_TEXT[end].match(self._unread)
                self._json.append(_ESCAPE_OR_TEXT.sub(_json_escapes, self._cut(body.end() if body else 0)))
            else:
                length = self._unread.find(end) if end in self._unread else partial_start(self._unread, end)
                self._json.append(JSON.write(self._cut(length))[1:-1])
            if self._unread.startswith(end):
                self._cut(len(end))
                self._json.append('"')
                return "".join(self._json[first:])
            yield

    def _take(self, *texts: str) -> _Reading[str]:
        """Read whichever of some texts comes next, if any does."""
        while (found := next(filter(self._unread.startswith, texts), None)) is None:
            if not any(text.startswith(self._unread) for text in texts):
                return ""
            yield
        return self._cut(len(found))

    def _expect(self, text: str) -> _Reading[None]:
        if (yield from self._take(text)) != text:
            raise ValueError(f"expected {text!r}")

    def _cut(self, length: int) -> str:
        text, self._unread = self._unread[:length], self._unread[length:]
        return text


def _json_escapes(part: re.Match[str]) -> str:
    """JSON has Python's usual escapes, but for that of the single quote."""
    return part[1] or part[2] or JSON.write(part[3])[1:-1]
