import gzip
import json

import pytest

from npgpt import InvalidRequest
from npgpt.bulk import formats
from npgpt.bulk.input import Input
from npgpt.bulk.rows import parse_row
from tests.bulk.jobs import read_results, results_of, run, write_rows
from tests.support.tiny import TINY

ROWS = [
    {"id": "007", "prompt": 'Café, "the"\ncat', "top_p": 0.5, "ignore_eos": True},
    {"id": "b", "prompt": " 12", "max_tokens": 3, "stop": ["a", "b"]},
]
CSV = 'id,prompt,top_p,max_tokens,ignore_eos,stop\n007,"Café, ""the""\ncat",0.5,,true,\nb," 12",,3,,"[""a"",""b""]"\n'
EUROPEAN = (
    'ID;Prompt ;Top-P;Max tokens;Ignore EOS;Stop;\n007;"Café, ""the""\ncat";0,5;;TRUE;;\n;;;;;;\n'
    'b; 12;;3.0;;"[""a"",""b""]";\n\n'
)
PADDED = 'id, prompt, top_p, max_tokens, ignore_eos, stop\n007, "Café, ""the""\ncat", .5, , True\nb, " 12", , 3, , "[""a"",""b""]"'  # noqa: E501


def read(tmp_path, data, encoding=None):
    (path := tmp_path / "input").write_bytes(data if isinstance(data, bytes) else data.encode())
    (input := Input(path, encoding)).check_shape()
    return list(input.rows())


FILES = {
    "csv": CSV,
    "semicolons": EUROPEAN,
    "tabs": EUROPEAN.replace(";", "\t"),
    "padded": PADDED,
    "title": f"My prompts;;\n\n{EUROPEAN}",
    "sep line": f"sep=;\n{EUROPEAN}",
    "array": json.dumps(ROWS, ensure_ascii=False),
    "indented array": json.dumps(ROWS, indent=2),
    "array with an item a line": "[\n" + ",\n".join(map(json.dumps, ROWS)) + "\n]\n",
    "lines": "\n".join(map(json.dumps, ROWS)),
}


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_every_kind_of_file_gives_the_same_rows(tmp_path, kind, encoding):
    data = FILES[kind].replace("\n", "\n" if encoding == "utf-8" else "\r\n").encode(encoding)
    for content in (data, gzip.compress(data)):
        found = read(tmp_path, content, encoding if encoding == "cp1252" else None)
        assert [{"id": row.id, **row.fields} for row in found] == ROWS
        assert not any(row.error for row in found)


@pytest.mark.parametrize("text", ["prompt\nПривет\n", '["Привет"]', '{"prompt": "Привет"}\n'])
@pytest.mark.parametrize("encoding", ["cp1251", "iso2022_jp"])
def test_a_file_that_is_not_unicode_needs_its_encoding(tmp_path, text, encoding):
    with pytest.raises(InvalidRequest, match="--encoding"):
        read(tmp_path, text.encode(encoding))
    assert [row.fields for row in read(tmp_path, text.encode(encoding), encoding)] == [{"prompt": "Привет"}]


@pytest.mark.parametrize("start", ["prompt\n", "\ufeffprompt\n", "Title\nprompt\n", '"Title\n{}\n"\nprompt\n'])
def test_no_cell_makes_a_table_json_lines(tmp_path, start):
    found = read(tmp_path, start + '"What is\n{}\nfor?"\n{"prompt": "a"}\n')
    assert [row.fields for row in found] == [{"prompt": "What is\n{}\nfor?"}, {"prompt": '{"prompt": "a"}'}]


@pytest.mark.parametrize("start", ["", "a broken line\n"])
def test_no_value_makes_json_lines_a_table(tmp_path, start):
    assert read(tmp_path, start + '{"prompt": "a, prompt, b"}\n')[-1].fields == {"prompt": "a, prompt, b"}


def test_rows_are_numbered_as_a_spreadsheet_shows_them(tmp_path, caplog):
    assert [row.line for row in read(tmp_path, FILES["title"])] == [4, 6]
    assert "is on row 3; ignoring the rows above it" in caplog.text
    assert [row.line for row in read(tmp_path, FILES["indented array"])] == [1, 2]


@pytest.mark.parametrize("text", ['prompt\nOne, two; three\n"A ""b"""\n', '["One, two; three", "A \\"b\\""]'])
def test_a_list_of_texts(tmp_path, text):
    assert [row.fields for row in read(tmp_path, text)] == [{"prompt": "One, two; three"}, {"prompt": 'A "b"'}]


def test_a_long_cell_and_an_index_column(tmp_path):
    (row,) = read(tmp_path, ",prompt\n0," + "a" * 200_000)
    assert row.fields == {"prompt": "a" * 200_000}


def test_a_timeout_is_a_fraction_and_a_list_of_stops_is_never_one_stop(tmp_path):
    rows = read(tmp_path, """prompt;timeout;stop\na;0,5;[ "x", "y" ]\na;1.500;[INST]\na;;['x', 'y']\na;;["x",]""")
    assert [(row.fields["timeout"], row.fields["stop"]) for row in rows[:2]] == [(0.5, ["x", "y"]), (1.5, "[INST]")]
    assert ["is not JSON" in (row.error or "") for row in rows] == [False, False, True, True]


def test_a_list_of_stops_that_ends_in_a_number_is_still_a_list(tmp_path):
    rows = read(tmp_path, """prompt;stop\na;["x", 1]\na;["]""")
    assert [row.fields["stop"] for row in rows] == [["x", 1], '["]']


def test_bad_cells_spoil_only_their_rows(tmp_path):
    cells = ["1,a, b,2", "2,a,1.000", '3,a,"1,000"', "4,a,n/a", '5,a,"[""\\ud800""]"', "6,,2", "7,a,2"]
    *bad, good = results_of(write_rows(tmp_path / "in.csv", ["id,prompt,max_tokens", *cells]))
    messages = ["more cells than the header", "not '1.000'", "not '1,000'", "not 'n/a'", "whole number", "needs either"]
    for id, result, message in zip("123456", bad, messages, strict=True):
        assert result["id"] == id and message in result["error"]
    assert len(good["tokens"]) == 2


REFUSED = {
    "is a workbook": b"PK\3\4" + bytes(50),
    "is not JSON Lines": "One prompt\nAnother prompt\n",
    "it starts with 'id,text'": "id,text\n1,Hello\n",
    "it starts with '{'": '{\n"rows": [\n{"prompt": "a"}\n]}',
    "it has 'text'": '{"id": 1, "text": "Hello"}',
    "line 1 is not valid JSON": "{'prompt': 'a'}",
    "the url must be": '{"url": "/v1/moderations", "body": {"input": "a"}}',
    "not a valid JSON array: Expecting ',' or ']': line 2": '[{"prompt": "a"},\n{"prompt": "b"}',
    "Extra data": '["a"] ["b"]',
    "row 3 of .* is not valid CSV": 'id,prompt\n1,a\n2,"b\n3,c\n',
    "two columns named 'prompt'": "prompt,Prompt\na,b\n",
    "incomplete gzip": gzip.compress(FILES["lines"].encode())[:-9],
    "holds more than 1,000 bytes": gzip.compress(b"prompt\n" + b"a\n" * 500),
}


@pytest.mark.parametrize("message", REFUSED)
def test_another_kind_of_file_is_refused(tmp_path, monkeypatch, message):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 1000)
    with pytest.raises(InvalidRequest, match=message):
        read(tmp_path, REFUSED[message])


@pytest.mark.parametrize("text", ["", "[ ]", "id,prompt\n"])
def test_a_file_with_no_rows(tmp_path, text):
    assert read(tmp_path, text) == []


def test_a_csv_job_resumes(tmp_path):
    (input := tmp_path / "in.csv.gz").write_bytes(gzip.compress(CSV.encode()))
    run(input, output := tmp_path / "out.jsonl")
    output.write_bytes(output.read_bytes()[:-9])
    assert run(input, output) == (2, 1, 0)
    assert read_results(output) == results_of(write_rows(tmp_path / "in.jsonl", ["", *ROWS]))


def request(url, body):
    return {"custom_id": "a", "method": "POST", "url": f"/v1/{url}", "body": {"model": "gpt-4o", **body}}


HELLO = [{"role": "system", "content": "Be\nbrief"}, {"role": "user", "content": "Hi"}]
PARTS = [{"role": "developer", "content": [{"type": "text", "text": word} for word in ("Be", "brief")]}, HELLO[1]]
SCHEMA = {"enum": ["yes"]}
FORMAT = {"name": "a", "schema": SCHEMA}
TYPE = {"type": "json_schema"}
TOOL = {"name": "f", "parameters": {"type": "object", "properties": {}}}


def test_openai_requests_give_what_rows_give(tmp_path):
    pairs = [
        (request("completions", {"prompt": ["a"], "n": 1, "top_k": -1, "logprobs": 1}), {"prompt": "a", "logprobs": 1}),
        (
            request("chat/completions", {"messages": PARTS, "max_completion_tokens": 2, "logprobs": False}),
            {"messages": HELLO, "max_tokens": 2},
        ),
        (
            request("chat/completions", {"messages": HELLO, "logprobs": True, "top_logprobs": 2})
            | {"url": "/chat/completions"},
            {"messages": HELLO, "logprobs": 2},
        ),
        (
            request("completions", {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": FORMAT}}),
            {"prompt": "a", "json_schema": SCHEMA},
        ),
        (request("completions", {"prompt": "a", "response_format": {"type": "text"}}), {"prompt": "a"}),
        (request("embeddings", {"input": "a"}), {"prompt": "a", "embed": True}),
        (
            request("responses", {"input": "Hi", "instructions": "Be\nbrief", "text": {"format": FORMAT | TYPE}}),
            {"messages": HELLO, "json_schema": SCHEMA},
        ),
    ]
    theirs = write_rows(tmp_path / "theirs", [pair[0] for pair in pairs])
    ours = write_rows(tmp_path / "ours", [pair[1] | {"id": "a"} for pair in pairs])
    results, expected = (
        results_of(path, {"seed": 1, "max_tokens": 6, "pooling": "mean"}, TINY / "llama") for path in (theirs, ours)
    )
    assert results == expected and not any("error" in result for result in results)


def test_tools_and_reasoning_of_a_response():
    body = {"input": HELLO, "tools": [{"type": "function", **TOOL}], "reasoning": {"effort": "low"}}
    assert parse_row(1, json.dumps(request("responses", body))).fields == {
        "messages": HELLO,
        "tools": [{"type": "function", "function": TOOL}],
        "template_options": {"reasoning_effort": "low"},
    }


@pytest.mark.parametrize(
    ("url", "body", "message"),
    [
        ("chat/completions", {"messages": HELLO, "n": 2}, "n is not supported"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "parts of text"),
        ("embeddings", {"input": ["a", "b"]}, "a line of its own"),
        ("completions", {"prompt": "a", "echo": True}, "echo is not supported"),
    ],
)
def test_a_request_that_no_row_can_serve(url, body, message):
    row = parse_row(1, json.dumps(request(url, body)))
    assert row.id == "a" and message in row.error
