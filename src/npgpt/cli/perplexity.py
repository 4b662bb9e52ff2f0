"""npgpt perplexity"""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from npgpt.cli.options import open_model, read_input, shared_options
from npgpt.cli.terminal import print_json, show_progress, write
from npgpt.errors import InvalidRequest
from npgpt.system.files import MAX_FILE_BYTES
from npgpt.system.progress import progress_bar

if TYPE_CHECKING:
    from npgpt.model import Model

_LINES = {
    "perplexity": "perplexity            {:.4f}",
    "tokens": "tokens scored         {}",
    "context": "context               {}",
    "reference_perplexity": "reference perplexity  {:.4f}",
    "perplexity_ratio": "perplexity ratio      {:.4f}",
    "kl": "mean KL               {:.4g}",
    "top1_agreement": "top-1 agreement       {:.2%}",
}


@click.command("perplexity")
@click.argument("file")
@click.option("--context", type=click.IntRange(2), help="Tokens in a window.  [default: the model's context]")
@click.option("--stride", type=click.IntRange(1), help="Tokens between windows' starts.  [default: --context]")
@click.option("--max-tokens", type=click.IntRange(2), help="Use only this many of the file's first tokens.")
@click.option("--against", metavar="MODEL", help="A reference, at its own precision: adds KL and top-1 agreement.")
@shared_options("encoding", "model", "loading", "json")
def command(file: str, context: int | None, max_tokens: int | None, against: str | None, **flags: Any) -> None:
    """Measure how well a model predicts a text file, or stdin if FILE is "-"."""
    from npgpt.tasks.perplexity import Windows, compare, measure

    text = read_input(None, file, flags["encoding"], "text", "npgpt perplexity book.txt", MAX_FILE_BYTES)
    with open_model(flags) as model, nullcontext() if against is None else _open_reference(against, flags) as reference:
        ids, window = _encode(model, text, max_tokens), _window(model, context)
        if reference:
            window = min(window, _window(reference, context))
            their_ids = _encode(reference, text, max_tokens) if reference.tokenizer else ids
            if reference.info.vocab != model.info.vocab or their_ids != ids:
                raise InvalidRequest(f"{against} has another vocabulary than {model.info.name}")
        windows = Windows.checked(window, None, flags["stride"], model.tokenizer.prepended if model.tokenizer else ())
        with progress_bar(show_progress(), "perplexity", len(ids), "token") as advance:
            if reference:
                figures = compare(model.runtime.engine, reference.runtime.engine, ids, windows, advance)
            else:
                figures = asdict(measure(model.runtime.engine, ids, windows, advance))
    figures["context"] = window
    if flags["as_json"]:
        print_json(figures)
    else:
        write("".join(line.format(figures[name]) + "\n" for name, line in _LINES.items() if name in figures))


def _open_reference(name: str, flags: Mapping[str, Any]) -> "Model":
    """It runs as the model does, but is not quantised. Flags that describe files apply only to the same files."""
    shared = ["threads", "backend", "kv_memory"] + (["revision", "nibble_order"] if name == flags["model"] else [])
    return open_model({"model": name} | {flag: flags[flag] for flag in shared})


def _encode(model: "Model", text: str, max_tokens: int | None) -> list[int]:
    if model.tokenizer is None:
        raise InvalidRequest(f"{model.info.name} has no tokenizer files, so it can't read a text")
    if max_tokens is not None:
        text = text[: model.tokenizer.characters_for(max_tokens)]
    return list(model.runtime.prompter.encode(text, any_length=True)[:max_tokens])


def _window(model: "Model", context: int | None) -> int:
    limit = model.info.context_length
    if context is not None and context > limit:
        raise InvalidRequest(f"--context is {context}, and the context of {model.info.name} is {limit}")
    return context or limit
