"""From rows to their results, through one model's engine."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from npgpt.api.call import Call
from npgpt.binding.heads import read_score_head
from npgpt.binding.spec import ModelSpec
from npgpt.bulk.rows import INPUTS, TASKS, Row
from npgpt.engine.request import Generation, Limits, Options, Request, as_plain_data
from npgpt.errors import InvalidRequest, NpgptError, Unavailable
from npgpt.loading.options import LoadOptions
from npgpt.model import Model
from npgpt.system.checks import short_repr
from npgpt.tasks import scoring
from npgpt.tasks.endings import why_incomplete
from npgpt.tasks.pooling import Pooled, Pooler
from npgpt.tasks.prompts import DEFAULT_MAX_TOKENS, Prompter
from npgpt.text.tokenizer import load_tokenizer
from npgpt.text.tools import check_tools

Result = dict[str, Any]
Describe = Callable[[Generation], Result]

_ATTEMPTS = 3
_CUT_SHORT = "the KV cache holds only {} tokens; raise --kv-memory"
_HELLO = {"role": "user", "content": "Hello"}
_NOTHING = Request([0], 0)  # ends at once, without a step


class _Ticket(NamedTuple):
    row: Row
    attempt: int
    describe: Describe


def answer_rows(
    model: Model,
    rows: Iterable[Row],
    defaults: Mapping[str, Any],
    transient: tuple[type[NpgptError], ...] = (Unavailable,),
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


def check_flags(spec: ModelSpec, options: LoadOptions, rows: Iterable[Row], defaults: Mapping[str, Any]) -> None:
    """Refuse a job whose flags or model would fail every row. It reads no weights, and usually only one row."""
    dims = spec.architecture.dims
    files, limits = spec.metadata_files, Limits(dims, dims.context, spec.has_head)
    prompter = Prompter(files, load_tokenizer(files), limits)
    pooler = Pooler(files, prompter, limits, partial(read_score_head, spec))

    def refusal(row: Row) -> NpgptError | None:
        try:
            task, fields = _task(row, defaults)
            if task is None:
                _generation(prompter, limits, fields, row.call)
            elif task != "score":
                _pooled(pooler, limits, task, fields, row.call)
        except NpgptError as error:
            return error
        return None

    if spec.has_head:
        flags = {name: defaults[name] for name in defaults.keys() & Options.__optional_keys__}
        check_tools(flags.pop("tools", None), flags.pop("tool_choice", None))
        prompter.request([0], flags | {"template_options": None})
    first = None
    for row in rows:
        if not row.error and len(inputs := row.fields.keys() & INPUTS) == 1:
            # The plainest row of its kind. If that can run, whatever fails this one is its own fault.
            plain = {"prompt": "a" if isinstance(row.fields.get("prompt"), str) else [0], "messages": [_HELLO]}
            fields = {name: plain[name] for name in inputs} | {name: True for name in TASKS if row.fields.get(name)}
            if not refusal(row) or not (error := refusal(row._replace(fields=fields, call=None))):
                return
            first = first or error
    if first:
        raise first


def _task(row: Row, defaults: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """Return which of `TASKS` a row asks for, if any, and its other fields."""
    if row.error:
        raise InvalidRequest(row.error)
    fields = {**defaults, **row.fields}
    for name in TASKS:
        if not isinstance(fields.get(name, False), bool):
            raise InvalidRequest(f"{name} must be true or false, not {short_repr(fields[name])}")
    tasks = [name for name in TASKS if fields.pop(name, False)]
    if len(tasks) > 1:
        raise InvalidRequest(f"a row does one thing, and this one asks to {' and to '.join(tasks)}")
    if len(fields.keys() & INPUTS) != 1:
        raise InvalidRequest('a row needs either "prompt" or "messages"')
    if tasks and "messages" in fields:
        raise InvalidRequest(f'{"scoring" if tasks == ["score"] else tasks[0]} takes a "prompt", not "messages"')
    return tasks[0] if tasks else None, fields


def _prepare(model: Model, row: Row, defaults: Mapping[str, Any]) -> tuple[Request, Describe]:
    runtime, limits = model.runtime, model.runtime.engine.limits
    try:
        task, fields = _task(row, defaults)
        if task == "score":
            return _scoring(model, fields)
        if task:
            job = _pooled(runtime.pooler, limits, task, fields, row.call)
            return job.request, partial(_describe_pooled, limits, task, job)
        return _generation(runtime.prompter, limits, fields, row.call), partial(_describe_generation, model, fields)
    except NpgptError as error:
        message = str(error)
        return _NOTHING, lambda _: {"error": message}


def _generation(prompter: Prompter, limits: Limits, fields: Mapping[str, Any], call: Call | None) -> Request:
    if "context" in fields:
        raise InvalidRequest('"context" is for scoring: add "score": true or --score, or make it part of the prompt')
    keywords = {name: value for name, value in fields.items() if name not in (*INPUTS, "pooling")}
    if call:
        (request,) = call.with_defaults(keywords).requests(prompter, limits)
        return request
    if isinstance(bias := fields.get("logit_bias"), dict):  # JSON's keys are strings
        keywords["logit_bias"] = {int(key) if key.isdecimal() and len(key) < 19 else key: bias[key] for key in bias}
    if "messages" in fields:
        return prompter.chat_request(fields["messages"], keywords)
    return prompter.request(fields["prompt"], keywords)


def _describe_generation(model: Model, fields: Mapping[str, Any], out: Generation) -> Result:
    """Give a row's result, which says so if a larger KV cache would have changed it."""
    limits, prompter = model.runtime.engine.limits, model.runtime.prompter
    result = {"error": why} if (why := why_incomplete(out, fields)) else as_plain_data(out)
    if limits.longest < limits.dims.context:
        wanted = {**prompter.defaults, **fields}.get("max_tokens", None if "messages" in fields else DEFAULT_MAX_TOKENS)
        if out.truncated_tokens or (out.finish_reason == "length" and len(out.tokens) != wanted):
            result["cut_short"] = _CUT_SHORT.format(limits.longest)
    return result


def _scoring(model: Model, fields: dict[str, Any]) -> tuple[Request, Describe]:
    ids, given = model.runtime.prompter.scored_ids(fields["prompt"], fields.get("context"))
    request, scores = scoring.score_request(model.runtime.engine, ids, given)
    tokens = list(ids[given:])
    request = model.runtime.engine.limits.check(replace(request, cache_salt=fields.get("cache_salt", "")))
    return request, lambda _: {"tokens": tokens, "scores": scores.tolist(), "score": sum(scores.tolist(), 0.0)}


def _pooled(pooler: Pooler, limits: Limits, task: str, fields: Mapping[str, Any], call: Call | None) -> Pooled:
    if call and task == "embed":
        return next(call.with_defaults(fields).embeddings(pooler, limits))
    truncate, salt = fields.get("truncate", False), fields.get("cache_salt", "")
    if task == "embed":
        return pooler.embedding(fields["prompt"], fields.get("pooling"), truncate, salt)
    return pooler.classification(fields["prompt"], truncate, salt)


def _describe_pooled(limits: Limits, task: str, job: Pooled, out: Generation) -> Result:
    result = {"embedding" if task == "embed" else "logits": job.vector().tolist(), "prompt_tokens": out.prompt_tokens}
    if out.truncated_tokens:
        result["truncated_tokens"] = out.truncated_tokens
        if out.prompt_tokens == limits.longest < limits.dims.context:
            result["cut_short"] = _CUT_SHORT.format(limits.longest)
    return result
