import pytest

from npgpt import NpgptError
from npgpt.system.files import atomic_write, decode_json, decode_text, read_text

TEXT = "Café 日本 🙂 one\nand two\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_text_as_people_save_it(mark, encoding, line_end):
    assert decode_text((mark + TEXT.replace("\n", line_end)).encode(encoding), "x") == TEXT


def test_a_stray_zero_is_still_utf8():
    assert decode_text(b"a\0bcdefg", "x") == "a\0bcdefg"


def test_errors_name_the_file(tmp_path):
    path = tmp_path / "notes.txt"
    with pytest.raises(NpgptError, match=r"can't read .*notes\.txt"):
        read_text(path)
    path.write_bytes("café au lait".encode("latin-1"))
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
