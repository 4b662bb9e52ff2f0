"""The text that a command works on: its argument, a file, or stdin."""

import sys

import click

from npgpt.errors import InvalidRequest
from npgpt.system.files import decode_text, read_text


def read_input(text: str | None, path: str | None, noun: str, limit: int, example: str) -> str:
    """Return the text of a command's NOUN argument or of its --noun-file. Either may be "-", for stdin."""
    if text is not None and path is not None:
        raise click.UsageError(f"give {noun.upper()} or --{noun}-file, not both")
    if text is not None and text != "-":
        return text
    if path is not None and path != "-":
        return read_text(path, limit)
    if not sys.stdin or (sys.stdin.isatty() and "-" not in (text, path)):
        raise click.UsageError(f"give a {noun}: {example}")
    if len(data := sys.stdin.buffer.read(limit + 1)) > limit:
        raise InvalidRequest(f"the {noun} on stdin is larger than the limit of {limit:,} bytes")
    return decode_text(data, f"the {noun} on stdin")
