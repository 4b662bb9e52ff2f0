"""The flags and arguments that commands share. A flag that isn't given is left to the library's default."""

import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click
from click.core import ParameterSource

from npgpt.cli.terminal import show_progress, warn
from npgpt.errors import InvalidRequest
from npgpt.system.files import check_decoded, decode_json, decode_text, read_text
from npgpt.system.host import MAX_THREADS

if TYPE_CHECKING:
    from npgpt.engine.request import Options
    from npgpt.model import Model

Function = TypeVar("Function", bound=Callable[..., Any])
Flags = dict[str, dict[str, Any]]  # click's settings for each, by name

DEFAULT_MODEL = "openai-community/gpt2"
MAX_PROMPT_BYTES = 16_000_000

_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\\": "\\"}


def text_argument(value: str) -> str:
    """Refuse an argument whose bytes Python could not decode. A file's name may have those, but a text may not."""
    if re.search(r"[\udc80-\udcff]", value):
        kind = sys.getfilesystemencoding().upper()
        raise click.BadParameter(f"it is not {kind} text: convert it, or give the input in a file, with --encoding")
    return value


def _stop_text(value: str) -> str:
    return re.sub(r"\\[nt\\]", lambda found: _ESCAPES[found[0]], text_argument(value))


def _encoding_name(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise click.BadParameter(f"{name!r} is no text encoding, such as cp1252, shift_jis or utf-16-le") from None
    return name


_TEXT = {"type": text_argument, "metavar": "TEXT"}
_MODEL = {
    "metavar": "MODEL",
    "envvar": "NPGPT_MODEL",
    "show_envvar": True,
    "help": "A Hub id, a folder or a checkpoint file.",
}
_LOADING: Flags = {
    "quant": {"type": click.Choice(["int8", "int4"]), "help": "Quantise at load.  [default: as it is stored]"},
    "revision": {"help": "A branch, tag or commit on the Hub."},
    "threads": {"type": click.IntRange(1, MAX_THREADS), "help": "[default: one for each physical core]"},
    "backend": {"type": click.Choice(["native", "numpy"]), "default": "native", "show_default": True},
    "kv_memory": {"metavar": "SIZE", "help": "The KV cache's budget, such as 2GB.  [default: half the free memory]"},
    "kv_cache": {
        "type": click.Choice(["float32", "float16", "int8"]),
        "help": "How keys and values are kept.  [default: float32; if quantised, float16, or int8 where harmless]",
    },
    "activations": {
        "type": click.Choice(["auto", "float32"]),
        "default": "auto",
        "help": "float32 runs GGUF, GPTQ and other programs' codes exactly, and more slowly.  [default: auto]",
    },
    "nibble_order": {"type": click.Choice(["low", "high"]), "help": "The first half of a byte in per-tensor INT4."},
}
_TEXT_LOADING: Flags = {  # speech models don't take these
    "adapter": {"metavar": "DIR|ID", "help": "A PEFT LoRA adapter for the model."},
    "tokenizer": {"metavar": "DIR|ID", "help": "A tokenizer to use in place of the model's."},
    "chat_template": {"metavar": "FILE", "help": "A Jinja chat template to use in place of the model's."},
    "model_defaults": {"is_flag": True, "help": "Take sampling defaults from the model's generation_config.json."},
}
_SPECULATION: Flags = {
    "speculate": {"default": True, "help": "Check guesses at several tokens in each step. The output is the same."},
    "draft": {"metavar": "MODEL", "help": "A smaller model with the same vocabulary, to make the guesses."},
}
_PREFIXES: Flags = {
    "prefix_memory": {
        "metavar": "SIZE",
        "help": "What finished requests may keep of --kv-memory.  [default: 512MiB; in serve, all of it]",
    },
    "prefix_dir": {"metavar": "DIR", "help": "Keep the prompts that have been read in this folder, for later runs."},
    "prefix_disk": {"metavar": "SIZE", "help": "The limit of --prefix-dir.  [default: 8GiB]"},
}
_SAMPLING: Flags = {
    "max_tokens": {"type": int, "help": "[default: 256; in chat, the rest of the context]"},
    "min_tokens": {"type": int, "help": "Don't end before this many tokens."},
    "timeout": {"type": click.FloatRange(0), "metavar": "SECONDS", "help": "End after this long, with what there is."},
    "truncate": {"is_flag": True, "help": "Cut a prompt that is too long, and say by how much."},
    "temperature": {"type": float, "help": "0 is greedy.  [default: 0.8]"},
    "top_p": {"type": float, "help": "Keep the likeliest tokens that make up this share.  [default: 0.95]"},
    "top_k": {"type": int, "help": "Keep this many of the likeliest tokens."},
    "min_p": {"type": float, "help": "Drop tokens below this fraction of the likeliest one's probability."},
    "repetition_penalty": {"type": float, "help": "Above 1, discourages tokens of the prompt and the output."},
    "frequency_penalty": {"type": float, "help": "Taken from a token's logit for each time it was generated."},
    "presence_penalty": {"type": float, "help": "Taken from the logit of a token that was generated."},
    "no_repeat_ngram_size": {"type": int, "metavar": "N", "help": "Never repeat a run of N tokens."},
    "seed": {"type": int, "help": "Makes the output repeatable."},
    "stop": {
        "type": _stop_text,
        "metavar": "TEXT",
        "multiple": True,
        "help": r"End just before this text, in which \n, \t and \\ are escapes. May be repeated.",
    },
    "stop_token_ids": {"type": int, "multiple": True, "metavar": "ID", "help": "End at this token. May be repeated."},
    "logprobs": {"type": int, "metavar": "K", "help": "Give log probabilities, with the K likeliest tokens, as JSON."},
    "ignore_eos": {"is_flag": True, "help": "Go on past the end token."},
    "json_schema": {"metavar": "FILE|JSON", "help": "Hold the output to this JSON Schema."},
    "regex": {**_TEXT, "help": "Hold the output to this regular expression."},
    "cache_salt": {**_TEXT, "help": "Share cached prefixes only with requests that have the same text here."},
}
_COMPLETION: Flags = {
    "heal": {"is_flag": True, "help": "The prompt may end inside a token."},
    "suffix": {**_TEXT, "help": "Fill in the middle: the text that follows the output."},
}
_CHAT: Flags = {
    "tools": {"metavar": "FILE|JSON", "help": "Functions that the model may call, as a list in OpenAI's shape."},
    "tool_choice": {"metavar": "auto|none|required|NAME", "help": "Whether it must call one.  [default: auto]"},
    "template_options": {"metavar": "FILE|JSON", "help": 'For the chat template, such as {"enable_thinking": false}.'},
    "max_reasoning_tokens": {"type": click.IntRange(0), "metavar": "N", "help": "End the thinking after N tokens."},
}
_CLUSTER: Flags = {
    "ray": {"metavar": "ADDRESS", "help": "A Ray head's HOST:PORT, auto, or local to start one."},
    "stages": {"type": click.IntRange(1), "metavar": "N", "help": "Deal the layers to N Ray actors."},
}
_OTHERS: Flags = {
    "model": _MODEL | {"default": DEFAULT_MODEL, "show_default": True},
    "required_model": _MODEL | {"required": True},
    "json": {"is_flag": True, "help": "Print one JSON object."},
    "encoding": {
        "type": _encoding_name,
        "metavar": "NAME",
        "help": "Of a file or stdin, if it is not UTF-8, 16 or 32.",
    },
    "lora": {"multiple": True, "metavar": "NAME=PATH", "help": "An adapter that requests choose. May be repeated."},
    "pooling": {
        "type": click.Choice(["mean", "weighted_mean", "last", "cls"]),
        "help": "How a text's hidden states make its embedding.  [default: the model's own]",
    },
}
_FLAGS = _LOADING | _TEXT_LOADING | _SPECULATION | _PREFIXES | _SAMPLING | _COMPLETION | _CHAT | _CLUSTER | _OTHERS
_GROUPS: dict[str, Iterable[str]] = {
    "source": ("adapter", "revision", "nibble_order"),
    "loading": _LOADING | _TEXT_LOADING,
    "speech_loading": _LOADING,
    "prefixes": _PREFIXES,
    "speculation": _SPECULATION,
    "sampling": _SAMPLING,
    "completion": _COMPLETION,
    "chat": _CHAT,
    "cluster": _CLUSTER,
}
_SPELLINGS = {
    "model": ["-m", "--model"],
    "required_model": ["-m", "--model"],
    "json": ["--json", "as_json"],
    "speculate": ["--speculate/--no-speculate"],
}


def shared_options(*names: str, **changes: dict[str, Any]) -> Callable[[Function], Function]:
    """Add flags, and groups of them, to a command. `changes` holds this command's own settings for a flag."""

    def add(function: Function) -> Function:
        for flag in reversed([flag for name in names for flag in _GROUPS.get(name, [name])]):
            spellings = _SPELLINGS.get(flag) or [spell_flags([flag])]
            function = click.option(*spellings, **_FLAGS[flag] | changes.get(flag, {}))(function)
        return function

    return add


def wants_pipeline(flags: Mapping[str, Any]) -> bool:
    if (flags.get("ray") is None) != (flags.get("stages") is None):
        raise click.UsageError("a pipeline needs both --ray ADDRESS and --stages N")
    return flags.get("stages") is not None


def load_keywords(flags: Mapping[str, Any]) -> dict[str, Any]:
    if flags.get("draft") and not flags["speculate"]:
        refuse_unused(["draft"], "with --no-speculate")
    if flags.get("prefix_disk") and flags["prefix_dir"] is None:
        refuse_unused(["prefix_disk"], "without --prefix-dir")
    given = {name: flags[name] for name in (*_TEXT_LOADING, *_SPECULATION, *_PREFIXES) if flags.get(name) is not None}
    if flags.get("lora"):
        given["adapters"] = _named_adapters(flags["lora"])
    return speech_keywords(flags) | given


def _named_adapters(pairs: Iterable[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for name, _, path in (pair.partition("=") for pair in pairs):
        if not name or not path or name in adapters:
            raise click.UsageError(f"--lora takes NAME=PATH, with each name once, and {name!r} is not given so")
        adapters[name] = path
    return adapters


def speech_keywords(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: flags[name] for name in _LOADING if name in flags} | {"progress": show_progress()}


def spell_flags(names: Iterable[str]) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in names)


def refuse_unused(names: Iterable[str], why: str) -> None:
    """Refuse those of these flags that were given, since they would do nothing."""
    source = click.get_current_context().get_parameter_source
    if given := [name for name in names if source(name) is ParameterSource.COMMANDLINE]:
        raise click.UsageError(f"{spell_flags(given)} would do nothing {why}")


def refuse_text_flags(flags: Mapping[str, Any]) -> None:
    """For a speech model that `-m` names."""
    if given := [name for name in (*_TEXT_LOADING, "draft", "lora", *_PREFIXES, *_CLUSTER) if flags.get(name)]:
        raise InvalidRequest(
            f"{flags['model']} is a speech model, which runs by itself; leave out {spell_flags(given)}"
        )


def open_model(flags: Mapping[str, Any]) -> "Model":
    if wants_pipeline(flags):
        from npgpt import cluster

        return cluster.load(flags["model"], stages=flags["stages"], address=flags["ray"], **load_keywords(flags))
    from npgpt.model import load

    return load(flags["model"], **load_keywords(flags))


def sampling_from(flags: Mapping[str, Any]) -> "Options":
    """The keywords of `generate` that were given. Call it before loading a model: it refuses bad numbers."""
    from npgpt.engine.request import sampling_of

    values = {name: flags.get(name) for name in (*_SAMPLING, *_COMPLETION, "max_reasoning_tokens")}
    given: dict[str, Any] = {
        name: value for name, value in values.items() if value not in (None, ()) and value is not False
    }
    if "json_schema" in given:
        given["json_schema"] = _json_text(given["json_schema"], "--json-schema", "{")
    for name in ("tools", "template_options"):
        if (text := flags.get(name)) is not None:
            flag = spell_flags([name])
            given[name] = decode_json(_json_text(text, flag, "[{").encode(), flag, InvalidRequest)
    if (choice := flags.get("tool_choice")) is not None:
        named = {"type": "function", "function": {"name": choice}}
        given["tool_choice"] = choice if choice in ("auto", "none", "required") else named
    sampling_of(given)
    return cast("Options", given)


def _json_text(value: str, flag: str, openings: str) -> str:
    """Return the JSON that a flag holds, or that of the file that it names."""
    return check_decoded(value, flag) if value.lstrip().startswith(tuple(openings)) else read_text(value)


def read_input(
    text: str | None, path: str | None, encoding: str | None, noun: str, example: str, limit: int = MAX_PROMPT_BYTES
) -> str:
    """Return the text of a command's NOUN argument or of its --noun-file. Either may be "-", for stdin."""
    if text is not None and path is not None:
        raise click.UsageError(f"give {noun.upper()} or --{noun}-file, not both")
    if text is not None and text != "-":
        refuse_unused(["encoding"], f"to an argument: give the {noun} in a file or on stdin")
        _warn_of_unread_stdin(noun)
        return text
    if path is not None and path != "-":
        _warn_of_unread_stdin(noun, path)
        return read_text(path, limit, encoding)
    if not sys.stdin or (sys.stdin.isatty() and "-" not in (text, path)):
        raise click.UsageError(f"give a {noun}: {example}")
    return read_stdin(noun, encoding, limit)


def read_stdin(noun: str, encoding: str | None, limit: int = MAX_PROMPT_BYTES) -> str:
    if len(data := sys.stdin.buffer.read(limit + 1)) > limit:
        raise InvalidRequest(f"the {noun} on stdin is larger than the limit of {limit:,} bytes")
    return decode_text(data, f"the {noun} on stdin", encoding)


def _warn_of_unread_stdin(noun: str, path: str | None = None) -> None:
    """Say that a pipe or a file on stdin is not used. It stays unread, since a shell's loop may own it."""
    with suppress(AttributeError, OSError, ValueError):  # there is no stdin, or no file behind it
        status = os.fstat(sys.stdin.fileno())
        if not stat.S_ISCHR(status.st_mode) and not (path and os.path.samestat(status, os.stat(path))):
            warn(f'stdin is no part of the {noun}; to use it, give "-" in place of the {noun}')
