"""npgpt generate"""

import time
from typing import TYPE_CHECKING, Any

import click

from npgpt.cli.options import open_model, read_input, refuse_unused, sampling_from, shared_options, text_argument
from npgpt.cli.terminal import note, note_truncation, print_generation, with_prompt_bar, write
from npgpt.errors import InvalidRequest, NpgptError

if TYPE_CHECKING:
    from npgpt.engine.request import Generation, Options
    from npgpt.model import Model


@click.command("generate")
@click.argument("prompt", required=False, type=text_argument)
@click.option("--prompt-file", metavar="FILE", help="Read the prompt from a file.")
@click.option("--ids", "as_ids", is_flag=True, help="The prompt is token ids, between commas or spaces.")
@shared_options("encoding", "model", "loading", "prefixes", "speculation", "sampling", "completion", "cluster", "json")
def command(prompt: str | None, prompt_file: str | None, as_ids: bool, as_json: bool, **flags: Any) -> None:
    """Continue a text.

    The text is PROMPT; without one, or if it is "-", it comes from --prompt-file or stdin.
    """
    from npgpt.tasks.endings import why_incomplete

    if not as_json:
        refuse_unused(["logprobs"], "without --json")
    options = sampling_from(flags)
    text = read_input(prompt, prompt_file, flags["encoding"], "prompt", 'npgpt generate "Once upon a time"')
    start = _parse_ids(text) if as_ids else text
    with open_model(flags) as model, model.stream(start, **options) as stream:
        times = [time.perf_counter()]
        for chunk in with_prompt_bar(stream):
            times.append(time.perf_counter())
            if not as_json:
                write(chunk.text if model.tokenizer else "".join(f"{token} " for token in chunk.tokens))
        out = stream.result()
    if as_json:
        print_generation(out)
    elif not out.text.endswith("\n"):
        write("\n")
    note_truncation(out.truncated_tokens)
    note(f"[{_figures(out, times)}; {_ending(out, model, options)}]")
    if why := why_incomplete(out, options):
        raise NpgptError(why)
    if model.tokenizer and out.finish_reason == "stop" and not out.text.strip():
        note(_why_no_text(model, stops=bool(flags["stop"] or flags["stop_token_ids"])))


def _why_no_text(model: "Model", stops: bool) -> str:
    why = f"There is no text: the model wrote {'a stop or ' * stops}its end token at once."
    if model.runtime.prompter.chat_template.available:
        return f"{why} It is a chat model, so ask it questions with `npgpt chat`."
    return f"{why} Give it a text that is unfinished, or use --min-tokens."


def _parse_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip().strip("[]").replace(",", " ").split()]
    except ValueError:
        raise InvalidRequest("with --ids, the prompt must be whole numbers between commas or spaces") from None


def _figures(out: "Generation", times: list[float]) -> str:
    """`times` has the start, then each token's arrival."""
    cached = f" ({out.cached_tokens} cached)" if out.cached_tokens else ""
    figures = f"{out.prompt_tokens} prompt tokens{cached} in {times[1] - times[0]:.2f} s; {len(out.tokens)} new"
    if times[-1] > times[1]:
        figures += f" at {(len(out.tokens) - 1) / (times[-1] - times[1]):.1f} tokens/s"
    if out.drafted_tokens:
        figures += f", {out.accepted_tokens} of them drafted"
    return figures


def _ending(out: "Generation", model: "Model", options: "Options") -> str:
    from npgpt.tasks.prompts import DEFAULT_MAX_TOKENS

    if out.finish_reason == "stop":
        return "reached the end token or a stop"
    if out.finish_reason == "timeout":
        return "cut off by --timeout"
    if len(out.tokens) == (model.runtime.prompter.defaults | options).get("max_tokens", DEFAULT_MAX_TOKENS):
        return f"cut off by --max-tokens {len(out.tokens)}"
    if out.prompt_tokens + len(out.tokens) == model.info.context_length:
        return f"cut off by the model's context of {model.info.context_length} tokens"
    return "cut off by a full KV cache: raise --kv-memory"
