"""A job from end to end: what is left of the input goes to an answerer, and its results to the output."""

import logging
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from npgpt.bulk.answers import Result, answer_rows, check_flags
from npgpt.bulk.input import Input
from npgpt.bulk.journal import open_journal
from npgpt.bulk.rows import Row
from npgpt.bulk.state import describe_job, warn_of_other_weights
from npgpt.errors import InvalidRequest, Unavailable
from npgpt.loading.load import load_text_model, open_text_model
from npgpt.loading.options import LoadOptions
from npgpt.model import Model
from npgpt.system.progress import progress_bar

Answerer = Callable[[LoadOptions, Iterable[Row], Mapping[str, Any]], Generator[Result, None, None]]

logger = logging.getLogger(__name__)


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
    input: Path,
    output: Path,
    options: LoadOptions,
    defaults: Mapping[str, Any],
    answer: Answerer = answer_here,
    encoding: str | None = None,
) -> Summary:
    """Run a job, or resume it. A finished one loads no weights.

    `defaults` are the fields of a row that gives none of its own.
    """
    lines = Input(input, encoding)
    if output.exists() and output.samefile(input):
        raise InvalidRequest(f"{output} is the input; write to another file")
    lines.check_shape()
    spec = open_text_model(options)
    check_flags(spec, options, lines.rows((), defaults), defaults)
    state = describe_job(lines.digest, spec, options, defaults)
    with open_journal(output, state, lines.last_line) as journal:
        resumed = journal.rows
        if resumed < lines.count:
            warn_of_other_weights(output, state)
            with (
                closing(answer(options.pinned(spec), lines.rows(journal, defaults), defaults)) as results,
                progress_bar(options.progress, "rows", lines.count - resumed, "row") as advance,
            ):
                for result in results:
                    journal.append(result)
                    advance(1)
        if journal.rows < lines.count:
            raise Unavailable(f"{lines.count - journal.rows:,} rows got no result; run the job again to finish them")
        if journal.cut_short:
            logger.warning(
                'the KV cache was too small for %d rows, which have "cut_short"; to run them again, '
                "delete their lines and raise --kv-memory",
                journal.cut_short,
            )
        return Summary(journal.rows, resumed, journal.errors)
