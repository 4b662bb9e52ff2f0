"""npgpt inspect"""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from npgpt.cli.options import shared_options
from npgpt.cli.terminal import print_json, write

if TYPE_CHECKING:
    from npgpt.inspection.report import Report


def _stand_in_for_argument(context: click.Context, _: click.Parameter, model: str | None) -> str | None:
    if model is not None:
        context.default_map = {"model": model}
    return model


@click.command()
@click.argument("model")
@click.option(
    "-m",
    "--model",
    "flag",
    metavar="MODEL",
    envvar="NPGPT_MODEL",
    is_eager=True,
    callback=_stand_in_for_argument,
    help="The same as MODEL.",
)
@click.option("--verify", is_flag=True, help="Also read the weights, and check their digests or values.")
@shared_options("source", "json")
def command(model: str, flag: str | None, verify: bool, as_json: bool, **flags: Any) -> None:
    """Say what MODEL is, whether it is whole, and the memory it needs.

    MODEL may also be a bare index, weight map or int4_metadata.json. Without --verify, no weights are read or
    downloaded. The exit status is 1 if there are problems.
    """
    from npgpt.inspection.report import inspect_model

    if flag != model and click.get_current_context().get_parameter_source("flag") is ParameterSource.COMMANDLINE:
        raise click.UsageError("give MODEL or -m, not both")
    report = inspect_model(model, flags["revision"], flags["nibble_order"], flags["adapter"], verify)
    if as_json:
        print_json(asdict(report) | {"held_out": report.held_out and report.held_out._asdict()})
    else:
        write("".join(f"{label:<14}{value}\n" for label, value in _lines(report) if value))
    if report.problems:
        raise click.exceptions.Exit(1)


def _lines(report: "Report") -> Iterator[tuple[str, object]]:
    from npgpt.binding.memory import compilers_memory, in_units

    yield "model", report.model
    yield "base", report.base
    yield "adapter", report.adapter
    yield "commit", report.commit
    yield "architecture", report.architecture
    yield "layers", report.layers
    yield "width", report.width
    yield "heads", report.heads and f"{report.heads} x {report.head_size}, {report.kv_heads} for keys and values"
    yield "vocabulary", report.vocab and f"{report.vocab:,}"
    yield "context", report.context_length and f"{report.context_length:,}"
    yield "parameters", report.parameters and f"{report.parameters:,}"
    yield "precision", report.precision
    yield "quantised", report.quantised_with
    yield "quality", report.held_out
    yield "tokenizer", {True: "yes", False: "none: it works on token ids only", None: None}[report.tokenizer]
    yield "chat template", report.chat_template and "yes"
    yield "tensors", report.tensors and f"{report.tensors:,}"
    yield "shards", report.shards
    yield "on disk", report.weight_bytes and in_units(report.weight_bytes)
    yield "to download", report.download_bytes and in_units(report.download_bytes)
    yield "KV cache", report.kv_bytes_per_token and f"{in_units(report.kv_bytes_per_token)} a token"
    yield "memory", report.memory and f"{in_units(report.available_memory)} available"
    for precision, size in report.memory.items():
        yield f"  {precision}", f"{in_units(size):>9}  {'fits' if size <= report.available_memory else 'too large'}"
    compiling = f"each includes {in_units(compilers_memory())} for a first start's compilers; the KV cache comes on top"
    yield "", report.memory and compiling
    yield "verified", report.verified
    yield from (("note", note) for note in report.notes)
    yield from (("problem", problem) for problem in report.problems)
    yield "problems", not report.problems and "none"
