"""A job from end to end: what is left of the input goes to an answerer, and its results to the output."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from npgpt.bulk.answers import Result, answer_rows
from npgpt.bulk.journal import open_journal
from npgpt.bulk.rows import Input, Row
from npgpt.bulk.state import describe_job
from npgpt.errors import InvalidRequest, Unavailable
from npgpt.loading.load import load_text_model, open_text_model
from npgpt.loading.options import LoadOptions
from npgpt.model import Model
from npgpt.system.progress import progress_bar

Answerer = Callable[[LoadOptions, Iterable[Row], Mapping[str, Any]], Generator[Result, None, None]]


class Summary(NamedTuple):
    rows: int
    resumed: int  # of those, done by earlier runs
    errors: int


def answer_here(
    options: LoadOptions, rows: Iterable[Row], defaults: Mapping[str, Any]
) -> Generator[Result, None, None]:
    with Model(load_text_model(options)) as model:
        yield from answer_rows(model, rows, defaults)


def run_job(
    input: Path, output: Path, options: LoadOptions, defaults: Mapping[str, Any], answer: Answerer = answer_here
) -> Summary:
    """Run a job, or resume it. A finished one loads no weights.

    `defaults` are the fields of a row that gives none of its own.
    """
    lines = Input(input)
    if output.exists() and output.samefile(input):
        raise InvalidRequest(f"{output} is the input; write to another file")
    source = open_text_model(options).source
    state = describe_job(lines.digest, source, options, defaults)
    with open_journal(output, state, lines.last_line) as journal:
        resumed = journal.rows
        if resumed < lines.count:
            with (
                closing(answer(options.pinned(source), lines.rows(journal), defaults)) as results,
                progress_bar(options.progress, "rows", lines.count - resumed, "row") as advance,
            ):
                for result in results:
                    journal.append(result)
                    advance(1)
        if journal.rows < lines.count:
            raise Unavailable(f"{lines.count - journal.rows:,} rows got no result; run the job again to finish them")
        return Summary(journal.rows, resumed, journal.errors)
