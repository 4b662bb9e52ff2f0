"""A row of the input: the JSON text that a file gives for it, and the fields that are parsed from that."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from npgpt.api.call import Call
from npgpt.engine.request import Options
from npgpt.errors import InvalidRequest, NpgptError
from npgpt.system.checks import short_repr
from npgpt.system.files import check_decoded, decode_json

MAX_LINE = 4_000_000  # characters
TASKS = ("score", "embed", "classify", "rerank")  # a row that asks for none of these generates
INPUTS = frozenset({"prompt", "messages"})  # a row has one of these
_TASK_FIELDS = {
    None: Options.__optional_keys__ - {"steer"},
    "score": {"context", "adapter", "cache_salt"},
    "embed": {"pooling", "dimensions", "prompt_name", "truncate", "adapter", "cache_salt"},
    "classify": {"truncate", "cache_salt"},
    "rerank": {"documents", "cache_salt"},
}
FIELDS = frozenset({"id", *INPUTS, *TASKS}.union(*_TASK_FIELDS.values()))


class Record(NamedTuple):
    line: int  # from 1: a line of JSON Lines, an item of an array, or a row of a spreadsheet
    text: str
    error: str | None = None  # what the file's reader found wrong with it


class Row(NamedTuple):
    line: int
    id: str | float | None
    fields: dict[str, Any]  # those that aren't null, unchecked
    error: str | None = None  # why it can't be run
    call: Call | None = None  # if it is one of OpenAI's requests. `fields` then has the call's input and options
    model: str | None = None  # that such a request names, which counts if it is an adapter


def unused_fields(fields: Mapping[str, Any]) -> set[str]:
    """Return the fields that mean nothing to the task that `fields` ask for."""
    task = next((name for name in TASKS if fields.get(name)), None)
    return fields.keys() - _TASK_FIELDS[task] - {*INPUTS, *TASKS, *([] if task else ["context"])}  # that is refused


def parse_row(line: int, text: str, error: str | None = None) -> Row:
    id = None
    try:
        fields = _parse_object(f"line {line}", text)
        id = _checked_id(fields.pop("id", fields.pop("custom_id", None)))
        if isinstance(fields.get("body"), dict) and INPUTS.isdisjoint(fields):
            return _request_row(Row(line, id, fields, error))
        if {"query", "documents"} <= fields.keys() and INPUTS.isdisjoint(fields):
            fields |= {"prompt": fields.pop("query"), "rerank": True}
    except NpgptError as failure:
        return Row(line, id, {}, str(failure))
    return Row(line, id, {name: _int_if_whole(value) for name, value in fields.items() if value is not None}, error)


def _request_row(row: Row) -> Row:
    """Read a line of one of OpenAI's batch files, {"custom_id", "method", "url", "body"}, as the server would."""
    from npgpt.api.dialect import CallBody, EmbeddingBody  # only such rows wait for pydantic's import
    from npgpt.api.openai import DIALECT
    from npgpt.api.rerank import RerankBody

    kinds = {path: kind for path, kind in DIALECT.routes.items() if issubclass(kind, CallBody)}
    kinds["/v1/rerank"] = RerankBody
    body = row.fields["body"]
    url = row.fields.get("url") or ("chat/completions" if "messages" in body else "completions")  # some do without
    kind = kinds.get("/v1/" + re.split("v[12]/", str(url))[-1].strip("/"))
    if kind is None:
        raise InvalidRequest(f"the url must be one of {', '.join(kinds)}, not {short_repr(url)}")
    call = kind.parse(body).call()
    if call.query is not None:
        return row._replace(fields={**call.options, "prompt": call.query, "documents": call.prompts, "rerank": True})
    if call.n > 1 or body.get("echo"):
        raise InvalidRequest(f"{'n' if call.n > 1 else 'echo'} is not supported in a bulk job; leave it out")
    if call.choices > 1:
        raise InvalidRequest("a row has one input, not a list of them; give each a line of its own")
    given: dict[str, Any] = {"prompt": call.prompts[0]} if call.prompts else {"messages": call.messages}
    task = {"embed": True} if issubclass(kind, EmbeddingBody) else {}
    return row._replace(fields={**call.options, **given, **task}, call=call, model=body.get("model"))


def _checked_id(id: object) -> str | float | None:
    if isinstance(id, str | int | None) or (isinstance(id, float) and math.isfinite(id)):
        return id
    raise InvalidRequest(f"the id must be a string or a number, not {short_repr(id)}")


def _int_if_whole(value: object) -> object:
    """Turn 3.0 into 3: data frames write integers so in a column that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _parse_object(name: str, text: str) -> dict[str, Any]:
    if len(text) > MAX_LINE:
        raise InvalidRequest(f"{name} is longer than the limit of {MAX_LINE:,} characters")
    fields = decode_json(check_decoded(text, name).encode(), name, InvalidRequest)
    if not isinstance(fields, dict):
        raise InvalidRequest(
            f'{name} must be an object such as {{"id": 1, "prompt": "Hello"}}, not {short_repr(fields)}'
        )
    return fields
