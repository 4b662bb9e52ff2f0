import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from npgpt.errors import InvalidRequest, NpgptError
from npgpt.system.files import atomic_write, decode_json, decode_lines, decode_text, exclusive, read_text

TEXT = "Café 日本 🙂 one\nand two\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_text_as_people_save_it(mark, encoding, line_end):
    assert decode_text((mark + TEXT.replace("\n", line_end)).encode(encoding), "x") == TEXT


RUSSIAN = "Привет, как дела?"
JAPANESE = "こんにちは\n元気ですか\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (RUSSIAN, "utf-16-le"),
        (RUSSIAN, "utf-16-be"),
        (JAPANESE, "utf-16-le"),
        (JAPANESE, "utf-16-be"),
        ("一个人在家\n一起去吧\n", "utf-16-le"),
        ("\x1b[31mred\x1b(B\x1b[m\f\a\x1a", "utf-8"),
        ("¿Qué?", "utf-8"),
        ("", "utf-8"),
        ("plain words " * 50_000 + "café 日本", "utf-8"),
    ],
    ids=lambda value: value[-20:],
)
def test_text_with_no_byte_order_mark(text, encoding):
    assert decode_text(text.encode(encoding), "x") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("“Café au lait” costs 3 €", "cp1252"),
        ("plain words " * 50_000 + "café au lait", "cp1252"),
        (RUSSIAN, "cp1251"),
        (JAPANESE, "shift_jis"),
        (JAPANESE, "iso2022_jp"),
        ("안녕하세요", "iso2022_kr"),
        ("Hi", "utf-16-le"),
        ("Привет", "utf-16-be"),
        ("مرحبا", "utf-16-le"),
        ("こんにちは世界", "utf-16-le"),
    ],
    ids=lambda value: value[-20:],
)
def test_other_text_is_refused_unless_its_encoding_is_named(text, encoding):
    data = text.encode(encoding)
    for read in (decode_text, lambda data, *rest: "\n".join(decode_lines(Pipe(data), *rest))):
        with pytest.raises(InvalidRequest, match=r"x is not UTF-8 text .*--encoding"):
            read(data, "x")
        assert read(data, "x", encoding).splitlines() == text.splitlines()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_named_encoding_drops_the_mark_and_takes_any_character(encoding):
    assert decode_text("\ufeffa\0b\r\n".encode(encoding), "x", encoding) == "a\0b\n"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "ascii"])
def test_a_named_encoding_that_is_wrong_is_refused(encoding):
    with pytest.raises(InvalidRequest, match="--encoding"):
        decode_text(b"caf\x81", "x", encoding)


class Pipe:
    """Gives its pieces one at a time, as a program that waits for each answer does."""

    def __init__(self, *pieces):
        self.pieces = list(pieces)

    def read1(self, size=-1):
        return self.pieces.pop(0) if self.pieces else b""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_piped_lines_come_as_they_are_written(encoding):
    first, whole = "hello there\r\n".encode(encoding), "hello there\r\n日本\n\ncafé".encode(encoding)
    pipe = Pipe(first, *(bytes([byte]) for byte in whole[len(first) :]))
    lines = decode_lines(pipe, "x")
    assert (next(lines), len(pipe.pieces)) == ("hello there", len(whole) - len(first))
    assert list(lines) == ["日本", "", "café"]


def test_a_pipe_that_changes_its_encoding_is_refused():
    with pytest.raises(InvalidRequest, match="the input is not UTF-8"):
        list(decode_lines(Pipe("café\n".encode(), "café\n".encode("cp1252")), "the input"))


def test_a_piped_line_has_a_limit():
    with pytest.raises(InvalidRequest, match="longer than the limit of 16,000,000"):
        list(decode_lines(Pipe(b"hello", *[b"a" * 1_000_000] * 17), "the input"))


def test_errors_name_the_file(tmp_path):
    path = tmp_path / "notes.txt"
    with pytest.raises(NpgptError, match=r"can't read .*notes\.txt"):
        read_text(path)
    path.write_bytes(b"caf\x81 au lait")
    with pytest.raises(NpgptError, match=r"notes\.txt is not UTF-8 text \(at byte 3\)"):
        read_text(path)
    with pytest.raises(NpgptError, match=r"notes\.txt is larger than the limit of 11"):
        read_text(path, limit=11)


@pytest.mark.parametrize("text", ["", "{", "[" * 100 + "]" * 100, "[" * 100_000, "1" * 100_000], ids=len)
def test_bad_json(text):
    with pytest.raises(NpgptError, match=r"x\.json is (not valid JSON|nested)"):
        decode_json(text.encode(), "x.json")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out"
    with atomic_write(path) as file:
        file.write(b"old")
    with pytest.raises(NpgptError, match=r"can't write .*out: No space"), atomic_write(path) as file:
        file.write(b"new")
        raise OSError(28, "No space left on device")
    assert ([*tmp_path.iterdir()], path.read_bytes()) == ([path], b"old")


def test_a_held_lock_is_refused_to_one_who_does_not_wait(tmp_path):
    with exclusive(tmp_path / "lock"), pytest.raises(BlockingIOError), exclusive(tmp_path / "lock", wait=False):
        pass


def test_a_lock_that_is_removed_has_one_holder_at_a_time(tmp_path):
    holders = []

    def hold(number):
        with exclusive(tmp_path / "lock", remove=True):
            holders.append(number)
            time.sleep(0.002)
            seen = len(holders)
            holders.remove(number)
        return seen

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(hold, range(100))) == {1}
    assert not list(tmp_path.iterdir())
