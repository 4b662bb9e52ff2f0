"""From rows to their results, through one model's engine."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from npgpt.api.call import Call
from npgpt.binding.heads import read_head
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
from npgpt.text.tokenizer import check_text, load_tokenizer
from npgpt.text.tools import check_tools

Result = dict[str, Any]
Describe = Callable[..., Result]  # from the generation of each of a row's requests

_ATTEMPTS = 3
_CUT_SHORT = "the KV cache holds only {} tokens; raise --kv-memory"
_HELLO = {"role": "user", "content": "Hello"}
_NOTHING = Request([0], 0)  # ends at once, without a step


class _Ticket(NamedTuple):
    row: Row
    attempt: int
    describe: Describe
    outcomes: list[Any]  # of its requests; None for one that hasn't ended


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

    def requests() -> Iterator[tuple[tuple[_Ticket, int], Request]]:
        while entry := again.popleft() if again else next(fresh, None):
            parts, describe = _prepare(model, entry[0], defaults)
            ticket = _Ticket(*entry, describe, [None] * len(parts))
            yield from (((ticket, index), request) for index, request in enumerate(parts))

    while True:
        with closing(model.runtime.engine.as_completed(requests())) as ended:
            for ((row, attempt, describe, outcomes), index), outcome in ended:
                outcomes[index] = outcome
                if not all(outcomes):
                    continue
                error = next((each for each in outcomes if isinstance(each, NpgptError)), None)
                if not isinstance(error, transient):
                    yield {"id": row.id, "line": row.line, **({"error": str(error)} if error else describe(*outcomes))}
                elif attempt < _ATTEMPTS:
                    again.append((row, attempt + 1))
                else:
                    raise error
        if not again:
            return


def check_flags(spec: ModelSpec, options: LoadOptions, rows: Iterable[Row], defaults: Mapping[str, Any]) -> None:
    """Refuse a job whose flags or model would fail every row. It reads no weights, and usually only one row."""
    dims = spec.architecture.dims
    files, limits = spec.metadata_files, Limits(dims, dims.context, spec.has_head)
    prompter = Prompter(files, load_tokenizer(files), limits)
    pooler = Pooler(files, prompter, limits, partial(read_head, spec))

    def refusal(row: Row) -> NpgptError | None:
        try:
            task, fields = _task(row, defaults)
            if task is None:
                _generation(prompter, limits, fields, row.call)
            elif task != "score":
                _pooled(pooler, task, fields, row.call)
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
            plain: Result = {"prompt": "a" if isinstance(row.fields.get("prompt"), str) else [0], "messages": [_HELLO]}
            fields = {name: plain[name] for name in inputs} | {name: True for name in TASKS if row.fields.get(name)}
            fields["documents"] = ["a"]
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
    check_text(fields.get("cache_salt", ""), "cache_salt")
    return tasks[0] if tasks else None, fields


def _prepare(model: Model, row: Row, defaults: Mapping[str, Any]) -> tuple[list[Request], Describe]:
    runtime, limits = model.runtime, model.runtime.engine.limits
    try:
        task, fields = _task(row, defaults)
        if task == "score":
            return _scoring(model, fields)
        if task:
            jobs = _pooled(runtime.pooler, task, fields, row.call)
            return [job.request for job in jobs], partial(_describe_pooled, limits, task, jobs)
        if row.model in runtime.spec.adapters:
            fields["adapter"] = row.model
        return [_generation(runtime.prompter, limits, fields, row.call)], partial(_describe_generation, model, fields)
    except NpgptError as error:
        message = str(error)
        return [_NOTHING], lambda _: {"error": message}


def _generation(prompter: Prompter, limits: Limits, fields: Mapping[str, Any], call: Call | None) -> Request:
    if "context" in fields:
        raise InvalidRequest('"context" is for scoring: add "score": true or --score, or make it part of the prompt')
    keywords = {name: value for name, value in fields.items() if name in Options.__optional_keys__}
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


def _scoring(model: Model, fields: dict[str, Any]) -> tuple[list[Request], Describe]:
    engine, prompter = model.runtime.engine, model.runtime.prompter
    ids, given = prompter.scored_ids(fields["prompt"], fields.get("context"))
    base = prompter.reading({name: fields.get(name) for name in ("adapter", "cache_salt")})
    request, scores = scoring.score_request(engine, ids, given, base)
    tokens = list(ids[given:])
    return [request], lambda _: {"tokens": tokens, "scores": scores.tolist(), "score": sum(scores.tolist(), 0.0)}


def _pooled(pooler: Pooler, task: str, fields: Mapping[str, Any], call: Call | None) -> list[Pooled]:
    prompt, salt = fields["prompt"], fields.get("cache_salt", "")
    if task == "classify":
        return [pooler.classification(prompt, fields.get("truncate", False), salt)]
    if task == "rerank":
        if not isinstance(documents := fields.get("documents"), list) or not documents:
            raise InvalidRequest(f'reranking needs "documents", a list of texts, not {short_repr(documents)}')
        return pooler.reranking(prompt, documents, salt)
    return list((call or Call({}, [prompt])).with_defaults(fields).embeddings(pooler))


def _describe_pooled(limits: Limits, task: str, jobs: list[Pooled], *outs: Generation) -> Result:
    name = {"embed": "embedding", "classify": "logits", "rerank": "scores"}[task]
    result: Result = {name: [value for job in jobs for value in job.vector().tolist()]}
    result["prompt_tokens"] = sum(out.prompt_tokens for out in outs)
    if cut := sum(out.truncated_tokens for out in outs):
        result["truncated_tokens"] = cut
        if max(out.prompt_tokens for out in outs) == limits.longest < limits.dims.context:
            result["cut_short"] = _CUT_SHORT.format(limits.longest)
    return result
