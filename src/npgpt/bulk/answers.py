"""From rows to their results, through one model's engine."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from npgpt.bulk.rows import TASKS, Row
from npgpt.engine import scoring
from npgpt.engine.pooling import Pooled
from npgpt.engine.request import Generation, Request, as_plain_data
from npgpt.errors import InvalidRequest, NpgptError
from npgpt.model import Model
from npgpt.system.checks import short_repr

Result = dict[str, Any]
Describe = Callable[[Generation], Result]

_ATTEMPTS = 3
_NOTHING = Request([0], 0)  # ends at once, without a step


class _Ticket(NamedTuple):
    row: Row
    attempt: int
    describe: Describe


def answer_rows(
    model: Model, rows: Iterable[Row], defaults: Mapping[str, Any], transient: tuple[type[NpgptError], ...] = ()
) -> Generator[Result, None, None]:
    """Yield a result for each row, as it ends. `defaults` are fields that a row may override.

    A `transient` error is no fault of a row's, so it never becomes a result: the row is run again, or it is raised.
    """
    fresh, again = ((row, 1) for row in rows), deque[tuple[Row, int]]()

    def requests() -> Iterator[tuple[_Ticket, Request]]:
        while entry := again.popleft() if again else next(fresh, None):
            request, describe = _prepare(model, entry[0], defaults)
            yield _Ticket(*entry, describe), request

    while True:
        with closing(model.runtime.engine.as_completed(requests())) as outcomes:
            for (row, attempt, describe), outcome in outcomes:
                if not isinstance(outcome, transient):
                    fields = {"error": str(outcome)} if isinstance(outcome, NpgptError) else describe(outcome)
                    yield {"id": row.id, "line": row.line, **fields}
                elif attempt < _ATTEMPTS:
                    again.append((row, attempt + 1))
                else:
                    raise outcome
        if not again:
            return


def _prepare(model: Model, row: Row, defaults: Mapping[str, Any]) -> tuple[Request, Describe]:
    try:
        if row.error:
            raise InvalidRequest(row.error)
        fields = {**defaults, **row.fields}
        for name in TASKS:
            if not isinstance(fields.get(name, False), bool):
                raise InvalidRequest(f"{name} must be true or false, not {short_repr(fields[name])}")
        tasks = [name for name in TASKS if fields.pop(name, False)]
        if len(tasks) > 1:
            raise InvalidRequest(f"a row does one thing, and this one asks to {' and to '.join(tasks)}")
        if ("prompt" in fields) == ("messages" in fields):
            raise InvalidRequest('a row needs either "prompt" or "messages"')
        pooling = fields.pop("pooling", None)
        if not tasks:
            return _generation(model, fields), as_plain_data
        if "messages" in fields:
            raise InvalidRequest(f'{"scoring" if tasks == ["score"] else tasks[0]} takes a "prompt", not "messages"')
        if tasks == ["score"]:
            return _scoring(model, fields)
        pooler, text = model.runtime.pooler, fields["prompt"]
        if tasks == ["embed"]:
            return _vector("embedding", pooler.embedding(text, pooling))
        return _vector("logits", pooler.classification(text))
    except NpgptError as error:
        message = str(error)
        return _NOTHING, lambda _: {"error": message}


def _generation(model: Model, fields: dict[str, Any]) -> Request:
    if "context" in fields:
        raise InvalidRequest('"context" is for scoring: add "score": true or --score, or make it part of the prompt')
    if isinstance(bias := fields.get("logit_bias"), dict):  # JSON's keys are strings
        fields["logit_bias"] = {int(key) if key.isdecimal() and len(key) < 19 else key: bias[key] for key in bias}
    prompter = model.runtime.prompter
    if "messages" in fields:
        return prompter.chat_request(fields.pop("messages"), fields)
    return prompter.request(fields.pop("prompt"), fields)


def _scoring(model: Model, fields: dict[str, Any]) -> tuple[Request, Describe]:
    ids, given = model.runtime.prompter.scored_ids(fields["prompt"], fields.get("context"))
    request, scores = scoring.score_request(model.runtime.engine, ids, given)
    tokens = list(ids[given:])
    return request, lambda _: {"tokens": tokens, "scores": scores.tolist(), "score": sum(scores.tolist(), 0.0)}


def _vector(name: str, job: Pooled) -> tuple[Request, Describe]:
    return job.request, lambda out: {name: job.vector().tolist(), "prompt_tokens": out.prompt_tokens}
