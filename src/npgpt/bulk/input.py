"""A job's input file, which can be read again and known again."""

import hashlib
import logging
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from npgpt.bulk.formats import choose_reader
from npgpt.bulk.rows import INPUTS, Row, parse_row, unused_fields
from npgpt.checkpoints.identity import identify
from npgpt.errors import InvalidRequest
from npgpt.system.checks import short_repr

_MAX_WARNINGS = 10

logger = logging.getLogger(__name__)


class Input:
    """It is read through once at the start: to check it, to count its rows and to take its digest."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        if path.exists() and not path.is_file():
            raise InvalidRequest(f"{path} is not a regular file; a job that can resume must be able to read it again")
        self.path, self.count, self.last_line = path, 0, 0
        self._stamp = self._read_stamp()
        self._records = choose_reader(path, encoding)
        self._ignored = set[str]()
        digest = hashlib.sha256()
        for line, text, _ in self._records():
            digest.update(f"{line} {text}\n".encode(errors="surrogateescape"))
            self.count, self.last_line = self.count + 1, line
        self.digest = digest.hexdigest()

    def check_shape(self) -> None:
        """Refuse a file of objects that are not rows at all, such as a data set whose texts are named "text"."""
        first = None
        for row in (parse_row(*record) for record in self._records()):
            if row.fields.keys() & INPUTS:
                return
            first = first or row
        if first:
            names = ", ".join(map(short_repr, list(first.fields)[:_MAX_WARNINGS]))
            found = first.error or f"it has {names or 'no fields'}"
            raise InvalidRequest(f'no row of {self.path} has a usable "prompt" or "messages". The first: {found}')

    def rows(self, done: Container[int] = (), defaults: Mapping[str, Any] | None = None) -> Iterator[Row]:
        """Yield the rows whose line numbers are not in `done`, with only the fields that their tasks use."""
        for record in self._records():
            if self._read_stamp() != self._stamp:
                break
            if record.line in done:
                continue
            row = parse_row(*record)
            for name in sorted(row.fields.keys() & unused_fields({**(defaults or {}), **row.fields})):
                del row.fields[name]
                if name not in self._ignored and len(self._ignored) < _MAX_WARNINGS:
                    self._ignored.add(name)
                    logger.warning("ignoring the field %s, first seen on line %d", short_repr(name), row.line)
            yield row
        if self._read_stamp() != self._stamp:
            raise InvalidRequest(f"{self.path} changed while the job was reading it; put it back and run the job again")

    def _read_stamp(self) -> tuple[int, int] | None:
        identity = identify(self.path)
        return identity and (identity.size, identity.mtime_ns)
