"""Output: results on stdout, all else on stderr, and nothing that can drive a terminal."""

import errno
import json
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

from npgpt.errors import WriteError
from npgpt.system.progress import progress_bar

if TYPE_CHECKING:
    from npgpt.engine.request import Chunk, Generation
    from npgpt.engine.streams import Stream

QUIET = threading.Event()  # set by --quiet

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)]  # the last reorder text
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _CONTROLS if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """Control characters, but for newline and tab, spelt out as Python would."""
    return text.translate(_ESCAPES)


def write(text: str) -> None:
    """To stdout, at once. A file or a pipe gets the text as it is."""
    if not (out := sys.stdout):
        raise WriteError("can't write the output: stdout is closed")
    text, encoding = printable(text) if out.isatty() else text, out.encoding or "utf-8"
    try:
        out.write(text.encode(encoding, "backslashreplace").decode(encoding))
        out.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        if sys.platform == "win32" and error.errno == errno.EINVAL:  # its word for a pipe with no reader
            raise BrokenPipeError from error
        raise WriteError(f"can't write the output: {error.strerror or error}") from error


def print_json(value: object) -> None:
    write(json.dumps(value) + "\n")


def note(text: str, end: str = "\n") -> None:
    """A line on stderr that --quiet leaves out."""
    if not QUIET.is_set():
        alert(text, end)


def warn(text: str) -> None:
    alert(f"npgpt: warning: {text}")


def alert(text: str, end: str = "\n") -> None:
    """A line on stderr, if there is one."""
    if sys.stderr:
        with suppress(OSError):
            print(printable(text), end=end, file=sys.stderr, flush=True)


def print_generation(out: "Generation") -> None:
    from npgpt.engine.request import as_plain_data

    counts = {name: getattr(out, name) for name in ("cached_tokens", "drafted_tokens", "accepted_tokens")}
    print_json(as_plain_data(out) | counts)


def note_truncation(tokens: int) -> None:
    if tokens:
        warn(f"--truncate cut {tokens:,} tokens from the prompt")


def show_progress() -> bool:
    return bool(sys.stderr and sys.stderr.isatty() and not QUIET.is_set())


def with_prompt_bar(stream: "Stream") -> "Iterator[Chunk]":
    """Yield a stream's chunks. Until the first, a terminal shows how much of the prompt has been read."""
    if show_progress():
        with progress_bar(True, "Reading the prompt", stream.progress[1], "token") as advance:
            ended = threading.Event()

            def watch() -> None:
                shown = 0
                while not ended.wait(0.1):
                    read, _ = stream.progress
                    advance(read - shown)
                    shown = read

            watcher = threading.Thread(target=watch, name="npgpt-progress", daemon=True)
            watcher.start()
            try:
                first = list(islice(stream, 1))
            finally:
                ended.set()
                watcher.join()
        yield from first
    yield from stream
