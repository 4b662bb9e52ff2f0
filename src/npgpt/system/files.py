"""Reading text and JSON files, writing files that are whole or absent, and locking them."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from npgpt.errors import BadCheckpoint, InvalidRequest, NpgptError, WriteError

MAX_FILE_BYTES = 256 << 20  # of a file that is read whole
MAX_PIPED_LINE = 16_000_000  # characters
MAX_JSON_BYTES = 64 << 20
MAX_JSON_DEPTH = 64  # `json.loads` accepts values that are too deep to pickle or to write again

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_NOT_TEXT = re.compile(r"[\0-\x06\x0e\udc80-\udcff]|\x1b\$")  # from UTF-16, ISO 2022 or bad bytes, read as UTF-8
_SAVE = "save it as UTF-8"
_SAVE_OR_NAME = f"{_SAVE} or, if it is a command's input, name its encoding with --encoding"


@contextmanager
def reading(path: str | Path, error_type: type[NpgptError] = NpgptError) -> Iterator[BinaryIO]:
    """Open a file. What the system refuses, then or later, is raised as `error_type`."""
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise error_type(f"can't read {path}: {error.strerror or error}") from error


@contextmanager
def writing(name: str | Path) -> Iterator[None]:
    """Raise what the system refuses as a WriteError. A pipe with no reader is no failure of ours."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise WriteError(f"can't write {name}: {error.strerror or error}") from error


def refuse_lfs_pointer(start: bytes, name: str | Path) -> None:
    if start.startswith(_LFS_POINTER):
        raise BadCheckpoint(f"{name} is a git-LFS pointer, not the file itself: install git-LFS and run `git lfs pull`")


def read_bytes(path: str | Path, limit: int = MAX_FILE_BYTES, error_type: type[NpgptError] = NpgptError) -> bytes:
    """Read a whole file or pipe of at most `limit` bytes."""
    data = bytearray()
    with reading(path, error_type) as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe
        while max(size, len(data)) <= limit:
            if not (piece := file.read(1 << 20)):
                return bytes(data)
            data += piece
    raise error_type(f"{path} is larger than the limit of {limit:,} bytes")


def read_text(path: str | Path, limit: int = MAX_FILE_BYTES, encoding: str | None = None) -> str:
    return decode_text(read_bytes(path, limit, InvalidRequest), path, encoding)


def decode_text(data: bytes, name: str | Path, encoding: str | None = None) -> str:
    """Decode text that a person saved, which is Unicode unless `encoding` says otherwise. Line ends become newlines."""
    return "".join(_decode([data], name, encoding))


def decode_lines(stream: Any, name: str, encoding: str | None = None) -> Iterator[str]:
    """Yield each line of a pipe as soon as it is whole."""
    unfinished = ""
    for text in _decode(iter(lambda: stream.read1(1 << 20), b""), name, encoding):
        *lines, unfinished = (unfinished + text).split("\n")
        yield from lines
        if len(unfinished) > MAX_PIPED_LINE:
            raise InvalidRequest(f"a line of {name} is longer than the limit of {MAX_PIPED_LINE:,} characters")
    if unfinished:
        yield unfinished


def _decode(pieces: Iterable[bytes], name: str | Path, encoding: str | None) -> Iterator[str]:
    """Decode a text piece by piece. The first one shows which form of Unicode it has."""
    pieces = iter(pieces)
    first = next(pieces, b"")
    codec = codecs.getincrementaldecoder(encoding or unicode_encoding(first))
    decoder = io.IncrementalNewlineDecoder(codec(), translate=True)
    with decoding(name):
        for text in chain([decoder.decode(first).removeprefix("\ufeff")], map(decoder.decode, pieces)):
            yield text if encoding else check_decoded(text, name)
        yield decoder.decode(b"", final=True)


def unicode_encoding(start: bytes) -> str:
    """Name the form of Unicode that a text has, given its first bytes."""
    import chardet

    return chardet.detect(start, include_encodings=_UNICODE, no_match_encoding="utf-8")["encoding"] or "utf-8"


def check_decoded(text: str, name: str | Path) -> str:
    """Refuse a text that was decoded without an error, but has characters that no text holds."""
    if found := _NOT_TEXT.search(text):
        data = found[0].encode(errors="surrogateescape")
        raise InvalidRequest(f"{name} is not UTF-8 text (it holds {data!r}): {_SAVE_OR_NAME}")
    return text


def decode_model_file(data: bytes, name: str) -> str:
    """Decode a tokenizer or template file. Like JSON it is Unicode, and its first bytes say which form."""
    with decoding(name, BadCheckpoint, _SAVE):
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()


@contextmanager
def decoding(
    name: str | Path, error_type: type[NpgptError] = InvalidRequest, way_out: str = _SAVE_OR_NAME
) -> Iterator[None]:
    """Turn a failure to decode a text into an error that says what to do."""
    try:
        yield
    except UnicodeDecodeError as error:
        kind = "in that encoding" if error.encoding == "charmap" else f"{error.encoding.upper()} text"
        raise error_type(f"{name} is not {kind} (at byte {error.start:,}): {way_out}") from error
    except UnicodeError as error:
        raise error_type(f"{name} can't be decoded ({error}): {way_out}") from error


def read_json(path: str | Path, error_type: type[NpgptError] = BadCheckpoint) -> Any:
    return decode_json(read_bytes(path, MAX_JSON_BYTES, error_type), path, error_type)


def read_json_object(path: str | Path) -> dict[str, Any]:
    if not isinstance(value := read_json(path), dict):
        raise BadCheckpoint(f"{path} must hold a JSON object")
    return value


def decode_json(data: bytes, name: str | Path, error_type: type[NpgptError] = BadCheckpoint) -> Any:
    """Parse JSON in UTF-8, UTF-16 or UTF-32."""
    refuse_lfs_pointer(data, name)
    too_deep = error_type(f"{name} is nested more than {MAX_JSON_DEPTH} levels deep")
    try:
        with decoding(name, error_type, _SAVE):
            value = json.loads(data)
    except ValueError as error:
        raise error_type(f"{name} is not valid JSON: {error}") from error
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
        if not (level := [item for container in containers for item in container]):
            return value
    raise too_deep


@contextmanager
def atomic_write(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the path's place once the block has ended without an error."""
    with writing(path):
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device can't be replaced
            with open(path, "wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        temporary = target.with_name(f".{target.name[:64]}.{os.urandom(4).hex()}.tmp")
        try:
            with open(temporary, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            with suppress(OSError):
                temporary.chmod(target.stat().st_mode)
            temporary.replace(target)
        finally:
            with suppress(OSError):
                temporary.unlink()


def cache_home() -> Path:
    """Return the folder of compiled kernels and quantised models."""
    if chosen := os.environ.get("NPGPT_CACHE"):
        return Path(chosen)
    from platformdirs import unix, windows

    follows_xdg = os.name != "nt" or "XDG_CACHE_HOME" in os.environ  # as huggingface_hub does, on macOS too
    folders = (unix.Unix if follows_xdg else windows.Windows)("npgpt", appauthor=False, opinion=False)
    try:
        return folders.user_cache_path
    except RuntimeError:  # a container's user may have no home
        return Path("/.cache/npgpt")


def lock_file(path: Path) -> Path:
    """What a process locks while it writes or removes a file or a folder."""
    return path.with_name(f".{path.name}.npgpt-lock")


@contextmanager
def exclusive(path: Path, wait: bool = True, remove: bool = False) -> Iterator[None]:
    """Lock a file, making it and its folder. Without `wait`, a lock that another holds raises BlockingIOError.

    With `remove`, the file is deleted with the lock. That is safe: filelock gives up a lock on a deleted file.
    """
    import filelock

    lock = filelock.FileLock(path, blocking=wait, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BlockingIOError(f"{path} is locked") from None
    try:
        yield
    finally:
        if remove:
            with suppress(OSError):
                path.unlink()
        lock.release()
