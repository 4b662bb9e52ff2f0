import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from npgpt import NpgptError
from npgpt.bulk import formats, rows
from npgpt.bulk.input import Input
from npgpt.bulk.rows import Row

LINES = ['{"id": 1, "prompt": "café \u2028 日本"}', '{"id": "b", "prompt": [1, 2], "seed": null}']
ROWS = [(1, {"prompt": "café \u2028 日本"}, None, None), ("b", {"prompt": [1, 2]}, None, None)]


def read(tmp_path, data):
    (path := tmp_path / "in.jsonl").write_bytes(data)
    return list(Input(path).rows())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    found = read(tmp_path, newline.join(["", LINES[0], " \t", LINES[1]]).encode(encoding))
    assert found == [Row(2, *ROWS[0]), Row(4, *ROWS[1])]


def test_joined_files_have_a_mark_each(tmp_path):
    assert [row[1:5] for row in read(tmp_path, b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES))] == ROWS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"id": 1, "prompt": ', "line 1 is not valid JSON"),
        (b'"Hello"', "must be an object"),
        (b'{"id": [1]}', "the id must be"),
        (b'{"id": NaN}', "the id must be"),
        (b'{"prompt": "caf\xe9"}', "--encoding"),
        (b"[" * 9000, "nested"),
        (b" " * 25_000 + b"{}", "longer than the limit of 10,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_spoils_only_itself(tmp_path, monkeypatch, line, message):
    for module in (rows, formats):
        monkeypatch.setattr(module, "MAX_LINE", 10_000)
    bad, good = read(tmp_path, line + b"\n" + LINES[0].encode())
    assert bad.line == 1 and message in bad.error
    assert good == Row(2, *ROWS[0])


def test_an_unknown_field_is_ignored_with_one_warning(tmp_path, caplog):
    assert [row.fields for row in read(tmp_path, b'{"prompt": "a", "temprature": 0}\n' * 3)] == [{"prompt": "a"}] * 3
    assert caplog.messages == ["ignoring the field 'temprature', first seen on line 1"]


def test_a_field_that_a_task_does_not_use_is_ignored_with_a_warning(tmp_path, caplog):
    (path := tmp_path / "in.jsonl").write_text('{"prompt": "a", "seed": 1}\n{"prompt": "a", "seed": 1, "score": false}')
    assert ["seed" in row.fields for row in Input(path).rows((), {"score": True})] == [False, True]
    assert caplog.messages == ["ignoring the field 'seed', first seen on line 1"]


def test_an_input_that_changes_stops_the_job(tmp_path):
    (path := tmp_path / "in.jsonl").write_text("{}\n{}\n")
    next(found := Input(path).rows())
    path.write_text("{}\n{}\n{}\n")
    with pytest.raises(NpgptError, match="changed while"):
        next(found)


def test_whole_numbers_with_a_point(tmp_path):
    (row,) = read(tmp_path, b'{"max_tokens": 3.0, "top_p": 0.5}')
    assert repr(row.fields) == "{'max_tokens': 3, 'top_p': 0.5}"


def test_missing_and_special_files(tmp_path):
    with pytest.raises(NpgptError, match="can't read"):
        Input(tmp_path / "none")
    with pytest.raises(NpgptError, match="not a regular file"):
        Input(tmp_path)


PIECES = st.sampled_from([b"\n", b"\r", b"\0", b"\xff\xfe", b"\xef\xbb\xbf", b"{", b"}", b'"id":', LINES[0].encode()])


@settings(derandomize=True, max_examples=200, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(PIECES | st.binary(max_size=6), max_size=12).map(b"".join))
def test_any_bytes_give_rows_or_a_refusal(tmp_path, data):
    (path := tmp_path / "in.jsonl").write_bytes(data)
    try:
        lines = Input(path)
    except NpgptError as error:
        assert str(error).startswith(f"{path} is ")
        return
    found = list(lines.rows())
    assert len({row.line for row in found}) == lines.count
    json.dumps([row.id for row in found], allow_nan=False)
