"""npgpt generate"""

import time
from typing import TYPE_CHECKING, Any

import click

from npgpt.cli.options import (
    cluster_options,
    completion_options,
    json_option,
    model_options,
    open_model,
    read_input,
    sampling_from,
    sampling_options,
    speculation_options,
)
from npgpt.cli.terminal import note, print_json, write
from npgpt.errors import InvalidRequest

if TYPE_CHECKING:
    from npgpt.engine.request import Generation
    from npgpt.model import Model

MAX_PROMPT_BYTES = 16_000_000


@click.command("generate")
@click.argument("prompt", required=False)
@click.option("--prompt-file", metavar="FILE", help="Read the prompt from a file.")
@click.option("--ids", "as_ids", is_flag=True, help="The prompt is token ids, between commas or spaces.")
@model_options
@speculation_options
@sampling_options
@completion_options
@cluster_options
@json_option
def command(prompt: str | None, prompt_file: str | None, as_ids: bool, as_json: bool, **flags: Any) -> None:
    """Continue a text.

    The text is PROMPT; without one, or if it is "-", it comes from --prompt-file or stdin.
    """
    from npgpt.engine.request import as_plain_data

    options = sampling_from(flags)
    text = read_input(prompt, prompt_file, "prompt", MAX_PROMPT_BYTES, 'npgpt generate "Once upon a time"')
    start = _parse_ids(text) if as_ids else text
    with open_model(flags) as model, model.stream(start, **options) as stream:
        times = [time.perf_counter()]
        for chunk in stream:
            times.append(time.perf_counter())
            if not as_json:
                write(chunk.text if model.tokenizer else "".join(f"{token} " for token in chunk.tokens))
        out = stream.result()
    if as_json:
        print_json(as_plain_data(out) | {"drafted_tokens": out.drafted_tokens, "accepted_tokens": out.accepted_tokens})
    elif not out.text.endswith("\n"):
        write("\n")
    note(f"[{_figures(out, times)}; {_ending(out, model, flags['max_tokens'])}]")


def _parse_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip().strip("[]").replace(",", " ").split()]
    except ValueError:
        raise InvalidRequest("with --ids, the prompt must be whole numbers between commas or spaces") from None


def _figures(out: "Generation", times: list[float]) -> str:
    """`times` has the start, then each token's arrival."""
    figures = f"{out.prompt_tokens} prompt tokens in {times[1] - times[0]:.2f} s; {len(out.tokens)} new"
    if times[-1] > times[1]:
        figures += f" at {(len(out.tokens) - 1) / (times[-1] - times[1]):.1f} tokens/s"
    if out.drafted_tokens:
        figures += f", {out.accepted_tokens} of them drafted"
    return figures


def _ending(out: "Generation", model: "Model", max_tokens: int | None) -> str:
    from npgpt.engine.prompts import DEFAULT_MAX_TOKENS

    if out.finish_reason == "stop":
        return "reached the end token or a stop"
    if len(out.tokens) == (DEFAULT_MAX_TOKENS if max_tokens is None else max_tokens):
        return f"cut off by --max-tokens {len(out.tokens)}"
    if out.prompt_tokens + len(out.tokens) == model.info.context_length:
        return f"cut off by the model's context of {model.info.context_length} tokens"
    return "cut off by a full KV cache: raise --kv-memory"
