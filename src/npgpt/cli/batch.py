"""npgpt batch"""

import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from npgpt.cli.options import (
    chat_options,
    cluster_options,
    completion_options,
    encoding_option,
    json_option,
    load_keywords,
    lora_option,
    model_options,
    pooling_option,
    prefix_options,
    sampling_from,
    sampling_options,
    speculation_options,
    spell_flags,
    wants_pipeline,
)
from npgpt.cli.terminal import note, print_json, warn

if TYPE_CHECKING:
    from npgpt.bulk.job import Answerer


@click.command("batch")
@click.argument("input", metavar="INPUT", type=click.Path(path_type=Path))
@click.option(
    "-o", "--output", metavar="OUT.jsonl", type=click.Path(path_type=Path), required=True, help="The results."
)
@encoding_option
@click.option("--score", is_flag=True, help="Score each prompt, and generate nothing.")
@click.option("--embed", is_flag=True, help="Give each prompt's embedding, and generate nothing.")
@click.option("--classify", is_flag=True, help="Give a classifier's logits for each prompt, and generate nothing.")
@click.option("--rerank", is_flag=True, help="Score each row's documents against its prompt, and generate nothing.")
@pooling_option
@click.option("--dimensions", type=click.IntRange(1), metavar="N", help="Cut each embedding to this length.")
@click.option("--prompt-name", metavar="NAME", help="One of the embedder's own prompts, such as query.")
@model_options
@lora_option
@prefix_options
@speculation_options
@sampling_options
@completion_options
@chat_options
@cluster_options
@click.option("--workers", type=click.IntRange(1), metavar="N", help="Engines on Ray.  [default: as many as fit]")
@json_option
def command(input: Path, output: Path, as_json: bool, **flags: Any) -> None:
    """Generate, score, embed, classify or rerank each row of a file.

    INPUT is JSON Lines, a JSON array, CSV or one of OpenAI's batch files, and may be in gzip. A row has a "prompt",
    and may have an "id" and sampling keywords of its own. Results are appended as JSON Lines, as they finish.
    If the job is stopped, the same command resumes it.
    """
    from npgpt.bulk.job import run_job
    from npgpt.bulk.rows import TASKS, unused_fields
    from npgpt.loading.options import LoadOptions

    tasks = {name: True for name in TASKS if flags[name]}
    for_embeddings = {name: flags[name] for name in ("pooling", "dimensions", "prompt_name") if flags[name]}
    if len(tasks) > 1 or (for_embeddings and tasks.keys() - {"embed"}):
        raise click.UsageError(f"give at most one of {spell_flags(TASKS)}; --pooling and its like are for embeddings")
    defaults = {**sampling_from(flags), **tasks, **for_embeddings}
    if tasks and (unused := sorted(unused_fields(defaults))):  # no error: a row may ask for another task
        warn(f"ignoring {spell_flags(unused)} in the rows that {spell_flags(tasks)} applies to")
    began, options = time.monotonic(), LoadOptions(flags["model"], **load_keywords(flags))
    summary = run_job(input, output, options, defaults, _answerer(flags), flags["encoding"])
    if as_json:
        print_json(summary._asdict())
    rows, resumed, errors = summary
    note(
        f"[{rows - resumed:,} rows in {time.monotonic() - began:.1f} s; {output} has {rows:,}, {errors:,} with errors]"
    )


def _answerer(flags: dict[str, Any]) -> "Answerer":
    if flags["workers"] and (flags["ray"] is None or flags["stages"]):
        raise click.UsageError("--workers goes with --ray, and not with --stages")
    if flags["ray"] is not None and not flags["stages"]:
        from npgpt.cluster.workers import Workers

        return Workers(flags["ray"], flags["workers"])
    if wants_pipeline(flags):
        from npgpt.cluster.loader import answer_on_stages

        return partial(answer_on_stages, flags["ray"], flags["stages"])
    from npgpt.bulk.job import answer_here

    return answer_here
