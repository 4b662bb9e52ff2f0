"""The input: a JSON Lines file, read a line at a time."""

import hashlib
import io
import json
import logging
import math
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from npgpt.engine.request import Options
from npgpt.errors import InvalidRequest, NpgptError
from npgpt.system.checks import short_repr
from npgpt.system.files import decode_json, reading

MAX_LINE = 4_000_000  # characters
TASKS = ("score", "embed", "classify")  # a row that asks for none of these generates
FIELDS = frozenset({"id", "prompt", "messages", *TASKS, "context", "pooling", *Options.__optional_keys__})

_MAX_WARNINGS = 10

logger = logging.getLogger("npgpt")


class Row(NamedTuple):
    line: int
    id: str | float | None
    fields: dict[str, Any]  # the known ones that aren't null, unchecked
    error: str | None = None  # why the line is not a row


class Input:
    """A job's input file. It is read through once at the start, to count its rows and to take its digest."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise InvalidRequest(f"{path} is not a regular file; a job that can resume must be able to read it again")
        self.path, self.count, self.last_line = path, 0, 0
        self._stamp = self._read_stamp()
        digest = hashlib.sha256()
        for line, text in self._lines():
            if text == "[" and not self.count:
                raise InvalidRequest(f"{path} is a JSON array; put one object on each line, as `jq -c '.[]'` does")
            digest.update(f"{line} {text}\n".encode(errors="surrogateescape"))
            self.count, self.last_line = self.count + 1, line
        self.digest = digest.hexdigest()

    def rows(self, done: Container[int] = ()) -> Iterator[Row]:
        """Yield the rows whose line numbers are not in `done`."""
        ignored = set[str]()
        for line, text in self._lines():
            if self._read_stamp() != self._stamp:
                break
            if line in done:
                continue
            row = parse_row(line, text)
            for name in row.fields.keys() - FIELDS:
                del row.fields[name]
                if name not in ignored and len(ignored) < _MAX_WARNINGS:
                    ignored.add(name)
                    logger.warning("ignoring the field %s, first seen on line %d", short_repr(name), line)
            yield row
        if self._read_stamp() != self._stamp:
            raise InvalidRequest(f"{self.path} changed while the job was reading it; put it back and run the job again")

    def _read_stamp(self) -> tuple[int, int]:
        try:
            status = self.path.stat()
        except OSError as error:
            raise InvalidRequest(f"can't read {self.path}: {error.strerror}") from error
        return status.st_size, status.st_mtime_ns

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Yield the lines that aren't blank, with their numbers. One that is too long is cut just past the limit."""
        with reading(self.path, InvalidRequest) as binary:
            encoding = json.detect_encoding(binary.read(4))
            binary.seek(0)
            errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"  # UTF-8 recovers at a line's end
            with io.TextIOWrapper(binary, encoding, errors) as file:
                try:
                    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                        if len(text) > MAX_LINE and not text.endswith("\n"):
                            while (rest := file.readline(MAX_LINE)) and not rest.endswith("\n"):
                                pass
                            yield number, text
                        elif text := text.lstrip("\ufeff").strip():  # files that were joined have a mark each
                            yield number, text
                except UnicodeError as error:
                    raise InvalidRequest(f"{self.path} is not {encoding.upper()} text: save it as UTF-8") from error


def parse_row(line: int, text: str) -> Row:
    try:
        fields = _parse_object(f"line {line}", text)
    except NpgptError as error:
        return Row(line, None, {}, str(error))
    id = fields.pop("id", None)
    if not isinstance(id, str | int | None) and not (isinstance(id, float) and math.isfinite(id)):
        return Row(line, None, {}, f"the id must be a string or a number, not {short_repr(id)}")
    return Row(line, id, {name: _int_if_whole(value) for name, value in fields.items() if value is not None})


def _int_if_whole(value: object) -> object:
    """Turn 3.0 into 3: data frames write integers so in a column that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _parse_object(name: str, text: str) -> dict[str, Any]:
    if len(text) > MAX_LINE:
        raise InvalidRequest(f"{name} is longer than the limit of {MAX_LINE:,} characters")
    fields = decode_json(text.encode(errors="surrogateescape"), name, InvalidRequest)
    if not isinstance(fields, dict):
        raise InvalidRequest(
            f'{name} must be an object such as {{"id": 1, "prompt": "Hello"}}, not {short_repr(fields)}'
        )
    return fields
