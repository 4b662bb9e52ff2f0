"""The kinds of file that a job reads: JSON Lines, a JSON array and CSV, each plain or in gzip.

A file's content says which it is, and not its name. Every kind becomes numbered JSON texts.
"""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from npgpt.bulk.rows import MAX_LINE, Record
from npgpt.bulk.table import find_table, first_header
from npgpt.errors import InvalidRequest
from npgpt.system.files import MAX_FILE_BYTES, decode_text, decoding, reading, unicode_encoding

Reader = Callable[[], Iterator[Record]]  # each call starts at the first record

_START = 1 << 18  # how much of a file is read to find its encoding and its header
_GZIP = b"\x1f\x8b"
_UNREAD = {  # by their first bytes
    b"PK\3\4": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel 97 workbook",
    b"PAR1": "a Parquet file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
}
_ARRAY_START = re.compile(r'\[\s*(["{\]]|$)')
_PUNCTUATION = re.compile(r"\s*([\[,\]]?)\s*")


def choose_reader(path: Path, encoding: str | None = None) -> Reader:
    """Find what kind of file this is. JSON Lines are streamed, and the other kinds are held in memory as text."""
    with _open(path) as file:
        start = file.read(8)
    for mark, kind in _UNREAD.items():
        if start.startswith(mark):
            raise InvalidRequest(f"{path} is {kind}; save it as CSV or JSON Lines")
    json_lines = partial(_json_lines, path, encoding)
    with closing(json_lines()) as lines:
        first = [record.text for record in islice(lines, 2)]
    if first and _ARRAY_START.match(first[0]) and not (first[1:] and _json_value(first[0]) is not None):
        return partial(_json_array, _whole_text(path, encoding), path)
    with _open_text(path, encoding) as file:
        is_table = first_header(file.read(_START).removeprefix("\ufeff"), path) is not None
    objects = (text for _, text, _ in json_lines() if text[0] == "{" and _json_value(text) is not None)
    is_indented = first[:1] == ["{"]
    if not first or (not is_table and not is_indented and (first[0].startswith("{") or any(objects))):
        return json_lines
    if table := find_table(_whole_text(path, encoding), path):
        return table.records
    raise InvalidRequest(
        f'{path} is not JSON Lines (a whole object on each line), a JSON array, or CSV with a column named "prompt"; '
        f"it starts with {first[0][:60]!r}"
    )


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    with reading(path, InvalidRequest) as file:
        is_gzip = file.read(len(_GZIP)) == _GZIP
        file.seek(0)
        try:
            yield gzip.GzipFile(fileobj=file) if is_gzip else file
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise InvalidRequest(f"{path} is a damaged or incomplete gzip file: {error}") from error


@contextmanager
def _open_text(path: Path, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    with _open(path) as binary:
        encoding = codecs.lookup(encoding or unicode_encoding(binary.read(_START))).name
        binary.seek(0)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"  # UTF-8 recovers at a line's end
        with decoding(path), io.TextIOWrapper(binary, encoding, errors) as file:
            yield file


def _whole_text(path: Path, encoding: str | None) -> str:
    with _open(path) as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InvalidRequest(f"{path} holds more than {MAX_FILE_BYTES:,} bytes, as only JSON Lines may")
    return decode_text(data, path, encoding)


def _json_value(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _json_lines(path: Path, encoding: str | None) -> Generator[Record, None, None]:
    """Yield the lines that aren't blank. One that is too long is cut just past the limit."""
    with _open_text(path, encoding) as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(text) > MAX_LINE and not text.endswith("\n"):
                while (rest := file.readline(MAX_LINE)) and not rest.endswith("\n"):
                    pass
                yield Record(number, text)
            elif text := text.lstrip("\ufeff").strip():  # files that were joined have a mark each
                yield Record(number, text)


def _json_array(text: str, path: Path) -> Iterator[Record]:
    """Yield the items, parsed one at a time: all at once, they would take many times the memory of their text."""

    def punctuation(at: int, *allowed: str) -> tuple[str, int]:
        found = _PUNCTUATION.match(text, at)
        if not found or found[1] not in allowed:
            raise json.JSONDecodeError(f"Expecting {' or '.join(map(repr, allowed))}", text, at)
        return found[1], found.end()

    decoder, number = json.JSONDecoder(), 0
    try:
        mark, at = punctuation(0, "[")
        if text.startswith("]", at):
            mark, at = punctuation(at, "]")
        while mark != "]":
            item, end = decoder.raw_decode(text, at)
            number += 1
            yield Record(number, f'{{"prompt": {text[at:end]}}}' if isinstance(item, str) else text[at:end])
            mark, at = punctuation(end, ",", "]")
        if at < len(text):
            raise json.JSONDecodeError("Extra data", text, at)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{path} is not a valid JSON array: {error}") from error
