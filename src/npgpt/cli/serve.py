"""npgpt serve"""

import ipaddress
import logging
import math
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from npgpt.cli.options import (
    DEFAULT_MODEL,
    Function,
    load_keywords,
    refuse_text_flags,
    shared_options,
    speech_keywords,
    wants_pipeline,
)
from npgpt.cli.terminal import QUIET
from npgpt.errors import InvalidRequest, import_extra
from npgpt.server import Settings

if TYPE_CHECKING:
    from npgpt.server.served import Served
    from npgpt.speech.model import SpeechModel

logger = logging.getLogger(__name__)

_SETTINGS = Settings.__dataclass_fields__.keys()
# Flags that a model's table in --config can't have.
_OF_SERVER = {*_SETTINGS, "host", "port", "log_level", "log_format", "cached", "speech_model"}
# Flags that, outside a table, are for the first model alone.
_OF_FIRST = {
    *("names", "revision", "nibble_order", "tokenizer", "chat_template"),
    *("adapter", "lora", "draft", "ray", "stages"),
}
_TABLES = "npgpt.model_tables"  # where click's context keeps those of --config


class _Lines(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        """One value a line. One that is all blank is kept, to be refused: a blank key must not open the server."""
        return [line for line in rv.splitlines() if line.strip()] or [rv]


def _repeated(flag: str, name: str, meaning: str, **settings: Any) -> Callable[[Function], Function]:
    return click.option(flag, name, multiple=True, show_envvar=True, help=f"{meaning} May be repeated.", **settings)


def _limit(flag: str, default: int, meaning: str) -> Callable[[Function], Function]:
    return click.option(flag, type=click.IntRange(1), default=default, show_default=True, metavar="N", help=meaning)


def _apply_config(context: click.Context, _: click.Parameter, path: str | None) -> None:
    if path is not None and not context.resilient_parsing:
        from npgpt.cli.serve_config import read_config

        context.default_map, context.meta[_TABLES] = read_config(path, context, _OF_SERVER)


@click.command()
@click.option(
    "-m",
    "--model",
    type=_Lines(),
    multiple=True,
    metavar="MODEL",
    envvar="NPGPT_MODEL",
    help=f"A Hub id, a folder or a checkpoint file. May be repeated.  [default: $NPGPT_MODEL, or {DEFAULT_MODEL}]",
)
@click.option("--cached", is_flag=True, help="Also serve each model that `npgpt list` shows.")
@click.option(
    "--config",
    metavar="FILE",
    is_eager=True,
    expose_value=False,
    callback=_apply_config,
    help="A TOML file with any of these flags, and a table of them for each model.",
)
@click.option(
    "--keep-alive", type=click.FloatRange(0), metavar="SECONDS", help="Unload a model that has been idle this long."
)
@shared_options("loading", "lora", "prefixes", "speculation", "cluster", "pooling")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes any free port.")
@_repeated("--name", "names", "A name that clients ask for the first model by.")
@click.option("--speech-model", metavar="MODEL", help="A speech model to serve beside the text model.")
@click.option("--base", metavar="MODEL", help="The full XTTS model, if the speech model holds only its GPT.")
@_repeated("--api-key", "api_keys", "A client's key. Others are refused.", type=_Lines(), envvar="NPGPT_API_KEY")
@_repeated("--allow-host", "hosts", "A host to answer to, beside localhost and IP addresses, or *.", metavar="NAME")
@_repeated("--allow-origin", "origins", "A web page that may use it, such as http://localhost:*.", metavar="ORIGIN")
@click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), help="[default: info]")
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True)
@_limit("--max-body", Settings.max_body, "Bytes in a request's body.")
@_limit("--max-choices", Settings.max_choices, "Prompts times n, in one request.")
@_limit("--max-queue", Settings.max_queue, "Choices running or waiting, over all requests.")
@_limit("--max-idle-connections", Settings.max_idle_connections, "Connections that wait for their clients.")
@_limit("--shutdown-seconds", Settings.shutdown_seconds, "How long SIGTERM waits for running requests.")
def command(host: str, port: int, api_keys: tuple[str, ...], hosts: tuple[str, ...], **flags: Any) -> None:
    """Serve models through OpenAI's, Anthropic's and Ollama's HTTP APIs."""
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        import_extra(module, "server")
    from npgpt.server import process
    from npgpt.server.app import create_app
    from npgpt.server.logs import logging_to_stderr, status
    from npgpt.server.table import ModelTable

    if not all(key and key == key.strip() and key.isprintable() for key in api_keys):
        raise InvalidRequest(
            "an API key is empty, or has white space around it or a control character, so no client could send it"
        )
    for origin in flags["origins"]:
        if not re.fullmatch(r"\*|null|[\w+.*-]+://[\w.*:\[\]-]*", origin, re.ASCII):
            raise InvalidRequest(f"--allow-origin takes a scheme and a host, such as https://chat.lan, not {origin!r}")
    table = ModelTable(_models(flags))
    status.setLevel(logging.WARNING if QUIET.is_set() else logging.INFO)

    async def start(address: str) -> None:
        status.info(f"Listening at {address}")
        await table.start()
        status.info(f"Serving {' and '.join(card.name for card in table.cards())} at {address}/v1")
        if any("completion" in card.capabilities for card in table.cards()):
            status.info(f"The playground is at {address}/")

    level = flags["log_level"] or ("warning" if QUIET.is_set() else "info")
    with logging_to_stderr(level, flags["log_format"] == "json"), closing(table), process.bind(host, port) as listener:
        is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        if not api_keys and not is_local:
            logger.warning("anyone who can reach this port can use the server; set NPGPT_API_KEY to restrict it")
        names = _host_names(host, hosts) if hosts or (is_local and not api_keys) else None
        settings = Settings(api_keys, names, **{name: flags[name] for name in _SETTINGS & flags.keys()})
        process.run(create_app(table, settings), listener, settings, start)


def _host_names(listening_on: str, allowed: tuple[str, ...]) -> frozenset[str] | None:
    """The names that a request's Host header may have, or None for any."""
    for name in allowed:
        if not re.fullmatch(r"\*|[\w.-]+", name, re.ASCII):
            raise InvalidRequest(f"--allow-host takes a name with no scheme or port, such as llm.lan, not {name!r}")
    return None if "*" in allowed else frozenset(name.lower().removesuffix(".") for name in (listening_on, *allowed))


def _models(flags: Mapping[str, Any]) -> "list[Served]":
    """List the models of -m, --config, --speech-model and --cached, in that order."""
    context = click.get_current_context()
    tables = context.meta.get(_TABLES, {})
    only_default = context.get_parameter_source("model") is ParameterSource.ENVIRONMENT and tables
    entries: list[dict[str, Any]] = [{"model": model} for model in (() if only_default else flags["model"])]
    for name, table in tables.items():
        model, *more = table.get("model") or [name]
        if more:
            raise InvalidRequest(f"models.{name}.model must be one model, and not a list")
        entries.append(table | {"model": model, "key": name})
    if not (entries or flags["cached"]):
        entries.append({"model": DEFAULT_MODEL})
    if flags["speech_model"]:
        entries.append({"model": flags["speech_model"], "pooling": None})
    if flags["cached"]:
        from npgpt.binding.downloaded import downloaded_models

        taken = {each.get("key", each["model"]) for each in entries}
        entries += [{"model": m.name, "revision": m.revision} for m in downloaded_models() if m.name not in taken]
        if not entries:
            raise InvalidRequest("--cached found no model; download one with `npgpt pull MODEL`, or give -m")
    later = {**flags, **dict.fromkeys(_OF_FIRST)}
    return [_served({**(later if index else flags), **each}, len(entries) == 1) for index, each in enumerate(entries)]


def _served(flags: Mapping[str, Any], is_alone: bool) -> "Served":
    from npgpt.loading.options import LoadOptions
    from npgpt.server.served import Served

    model, key, aliases = flags["model"], flags.get("key"), flags["names"] or ()
    try:
        if math.isnan(flags["keep_alive"] or 0):
            raise InvalidRequest("--keep-alive must be a number of seconds")
        keywords = load_keywords(flags)
        keywords.setdefault("prefix_memory", sys.maxsize)  # the KV budget is then the only limit
        options, pipeline = LoadOptions(model, **keywords), None
        if wants_pipeline(flags):
            from npgpt import cluster

            pipeline = partial(cluster.load, model, stages=flags["stages"], address=flags["ray"], **keywords)
    except (InvalidRequest, click.UsageError) as error:
        raise type(error)(f"models.{key}: {error}") if key else error from None
    return Served(
        names=(key, *aliases) if key else (*aliases, model),
        options=options,
        keep_alive=math.inf if flags["keep_alive"] is None else flags["keep_alive"],
        pooling=flags["pooling"],
        load_speech=partial(_load_speech, flags, is_alone),
        speech_base=flags["base"],
        load_pipeline=pipeline,
    )


def _load_speech(flags: Mapping[str, Any], is_alone: bool) -> "SpeechModel":
    from npgpt.speech.loading import load_speech

    if is_alone:
        refuse_text_flags(flags)
    model = load_speech(flags["model"], base=flags["base"], **speech_keywords(flags))
    model.speak("Hi.", max_tokens=2)  # compiles its kernels, and shows now if it has no vocoder or no voices
    return model
