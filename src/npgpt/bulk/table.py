"""CSV as spreadsheets save it. The header names the fields, and each cell is typed by its column."""

import csv
import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from npgpt.bulk.rows import FIELDS, INPUTS, Record
from npgpt.engine.request import Options
from npgpt.errors import InvalidRequest
from npgpt.system.files import MAX_FILE_BYTES, decode_json

MAX_TITLE_ROWS = 30  # above the header

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_TEXTS = ("id", "custom_id", "prompt", "context", "suffix", "regex", "cache_salt", "adapter", "prompt_name")
_FRACTIONS = frozenset(name for name, kind in Options.__annotations__.items() if kind in (float, float | None))
_OBJECT_START = re.compile(r"""\s*\{\s*["'}]""")
_LIST_OF_TEXTS = re.compile(r"""\s*\[\s*["'].+\]\s*""", re.DOTALL)
_THOUSANDS = re.compile(r"\d{1,3}\.\d{3}")  # in much of the world, 1.000 is a thousand

logger = logging.getLogger(__name__)


class Table(NamedTuple):
    text: str
    path: Path
    separator: str
    header: int = 0  # its row, from 1
    names: tuple[str, ...] = ()
    padded: bool = False  # a space follows each separator. Otherwise one that starts a prompt is part of it

    def records(self) -> Iterator[Record]:
        """Yield the rows below the header that aren't empty, numbered as a spreadsheet shows them."""
        width, number = len(self.names), self.header
        try:
            for number, cells in enumerate(islice(self.cells(strict=True), self.header, None), self.header + 1):
                if not any(map(str.strip, cells)):
                    continue
                fields = {name: _value(name, cell) for name, cell in zip(self.names, cells, strict=False) if name}
                error = None
                if any(map(str.strip, cells[width:])):
                    error = f"row {number} has more cells than the header: quote a text that holds {self.separator!r}"
                elif isinstance(stop := fields.get("stop"), str) and _LIST_OF_TEXTS.fullmatch(stop):
                    error = f'the stop of row {number} is a list that is not JSON: write it as ["a", "b"]'
                text = json.dumps(fields, ensure_ascii=False)
                yield Record(number, text.encode(errors="backslashreplace").decode(), error)  # lone surrogates
        except csv.Error as error:  # where the next row starts is then unknown
            raise InvalidRequest(
                f"row {number + 1} of {self.path} is not valid CSV ({error}): "
                "a cell that starts with a quote must end with one, and have each of its own doubled"
            ) from error

    def cells(self, strict: bool = False) -> Iterator[list[str]]:
        lines = (line[0] for line in re.finditer(r".*\n|.+", self.text))
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=self.padded, strict=strict)


def find_table(text: str, path: Path) -> Table | None:
    """Find a file's table, and check its header."""
    table = first_header(text, path)
    if table is None:
        return None
    if repeated := [name for name in sorted(FIELDS) if table.names.count(name) > 1]:
        raise InvalidRequest(f"{path} has two columns named {repeated[0]!r}")
    if table.header > 1:
        logger.warning("the header of %s is on row %d; ignoring the rows above it", path, table.header)
    return table


def first_header(text: str, path: Path) -> Table | None:
    """Find the header, which is the first row that names a prompt or messages, and the separator that it uses."""
    csv.field_size_limit(MAX_FILE_BYTES)
    tables = (_with_header(Table(text, path, separator)) for separator in _SEPARATORS)
    return min(filter(None, tables), key=lambda table: (table.header, -len(table.names)), default=None)


def _with_header(table: Table) -> Table | None:
    for number, cells in enumerate(islice(table.cells(), MAX_TITLE_ROWS + 1), 1):
        if cells and _OBJECT_START.match(cells[0]):  # JSON Lines, which may have "prompt" between commas
            return None
        names = [re.sub(r"[\s-]+", "_", cell.strip().strip('"').lower()) for cell in cells]
        if INPUTS.isdisjoint(names):
            continue
        if len(cells) == 1:  # a spreadsheet that separates by semicolons doesn't quote commas
            return table._replace(header=number, names=tuple(names), separator=_NO_SEPARATOR)
        while not names[-1]:
            names.pop()
        padded = all(cell.startswith(" ") for cell in cells[1 : len(names)]) and len(names) > 1
        return table._replace(header=number, names=tuple(names), padded=padded)
    return None


def _value(name: str, cell: str) -> object:
    """Type a cell. One that isn't what its column takes stays text, which the field's own check will name."""
    if name in _TEXTS or name not in FIELDS or (name == "stop" and not _LIST_OF_TEXTS.fullmatch(cell)):
        return cell or None
    word = cell.strip()
    with suppress(ValueError, InvalidRequest):
        if name in _FRACTIONS:
            return float(word.replace(",", "."))
        if word.lower() in ("true", "false"):
            return word.lower() == "true"
        if not _THOUSANDS.fullmatch(word):
            return decode_json(word.encode(), name, InvalidRequest)
    return word or None
