"""npgpt batch"""

import time
from functools import partial
from pathlib import Path
from typing import Any

import click

from npgpt.cli.options import load_keywords, sampling_from, shared_options, spell_flags, wants_pipeline
from npgpt.cli.terminal import note, print_json, warn


@click.command("batch")
@click.argument("input", metavar="INPUT", type=click.Path(path_type=Path))
@click.option("-o", "--output", metavar="FILE", type=click.Path(path_type=Path), required=True, help="The results.")
@click.option("--score", is_flag=True, help="Score each prompt, and generate nothing.")
@click.option("--embed", is_flag=True, help="Give each prompt's embedding, and generate nothing.")
@click.option("--classify", is_flag=True, help="Give a classifier's logits for each prompt, and generate nothing.")
@click.option("--rerank", is_flag=True, help="Score each row's documents against its prompt, and generate nothing.")
@click.option("--dimensions", type=click.IntRange(1), metavar="N", help="Cut each embedding to this length.")
@click.option("--prompt-name", metavar="NAME", help="One of the embedder's own prompts, such as query.")
@click.option("--workers", type=click.IntRange(1), metavar="N", help="Engines on Ray.  [default: as many as fit]")
@shared_options("pooling", "encoding", "model", "loading", "lora", "prefixes", "speculation")
@shared_options("sampling", "completion", "chat", "cluster", "json")
def command(input: Path, output: Path, as_json: bool, **flags: Any) -> None:
    """Generate, score, embed, classify or rerank each row of a file.

    INPUT is JSON Lines, a JSON array, CSV or one of OpenAI's batch files, and may be in gzip. A row has a "prompt",
    and may have an "id" and sampling keywords of its own. Results are appended as JSON Lines, as they finish.
    If the job is stopped, the same command resumes it.
    """
    from npgpt.bulk.job import Answerer, answer_here, run_job
    from npgpt.bulk.rows import TASKS, unused_fields
    from npgpt.cluster.loader import answer_on_stages
    from npgpt.cluster.workers import Workers
    from npgpt.loading.options import LoadOptions

    tasks = {name: True for name in TASKS if flags[name]}
    for_embeddings = {name: flags[name] for name in ("pooling", "dimensions", "prompt_name") if flags[name]}
    if len(tasks) > 1 or (for_embeddings and tasks.keys() - {"embed"}):
        raise click.UsageError(f"give at most one of {spell_flags(TASKS)}; --pooling and its like are for embeddings")
    defaults = {**sampling_from(flags), **tasks, **for_embeddings}
    if tasks and (unused := sorted(unused_fields(defaults))):  # no error: a row may ask for another task
        warn(f"ignoring {spell_flags(unused)} in the rows that {spell_flags(tasks)} applies to")
    if flags["workers"] and (flags["ray"] is None or flags["stages"]):
        raise click.UsageError("--workers goes with --ray, and not with --stages")
    answer: Answerer = answer_here
    if flags["ray"] is not None and not flags["stages"]:
        answer = Workers(flags["ray"], flags["workers"])
    elif wants_pipeline(flags):
        answer = partial(answer_on_stages, flags["ray"], flags["stages"])
    began, options = time.monotonic(), LoadOptions(flags["model"], **load_keywords(flags))
    summary = run_job(input, output, options, defaults, answer, flags["encoding"])
    if as_json:
        print_json(summary._asdict())
    rows, resumed, errors = summary
    seconds = time.monotonic() - began
    note(f"[{rows - resumed:,} rows in {seconds:.1f} s; {output} has {rows:,}, {errors:,} with errors]")
