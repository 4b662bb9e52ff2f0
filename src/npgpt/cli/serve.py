"""npgpt serve"""

import ipaddress
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click

from npgpt.cli.options import (
    Function,
    cluster_options,
    model_options,
    open_model,
    pooling_option,
    prefix_options,
    refuse_text_flags,
    speculation_options,
    speech_keywords,
)
from npgpt.cli.terminal import note
from npgpt.errors import InvalidRequest, import_extra
from npgpt.server import Settings

if TYPE_CHECKING:
    from npgpt.model import Model
    from npgpt.server.app import Served
    from npgpt.speech.model import SpeechModel

_LIMITS = ("max_body", "max_choices", "max_queue", "max_idle_connections", "shutdown_seconds")


class _Keys(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        """One key a line. A value that is all blank is kept, to be refused: it must not leave the server open."""
        return [line for line in rv.splitlines() if line.strip()] or [rv]


def _limit(flag: str, default: int, meaning: str) -> Callable[[Function], Function]:
    return click.option(flag, type=click.IntRange(1), default=default, show_default=True, metavar="N", help=meaning)


@click.command()
@model_options
@prefix_options
@speculation_options
@cluster_options
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes any free port.")
@click.option("--name", "names", multiple=True, help="A name that clients ask for the model by. May be repeated.")
@click.option("--speech-model", metavar="MODEL", help="A speech model to serve beside the text model.")
@click.option("--base", metavar="MODEL", help="The full XTTS model, if the speech model holds only its GPT.")
@click.option(
    "--api-key",
    "api_keys",
    type=_Keys(),
    multiple=True,
    envvar="NPGPT_API_KEY",
    show_envvar=True,
    help="Refuse requests without this key. May be repeated, with a key for each client.",
)
@click.option(
    "--allow-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="A host name to answer to, beside localhost and IP addresses; * for any. May be repeated.",
)
@pooling_option
@_limit("--max-body", Settings.max_body, "Bytes in a request's body.")
@_limit("--max-choices", Settings.max_choices, "Prompts times n, in one request.")
@_limit("--max-queue", Settings.max_queue, "Choices running or waiting, over all requests.")
@_limit("--max-idle-connections", Settings.max_idle_connections, "Connections that wait for their clients.")
@_limit("--shutdown-seconds", Settings.shutdown_seconds, "How long SIGTERM waits for running requests.")
def command(host: str, port: int, api_keys: tuple[str, ...], allowed_hosts: tuple[str, ...], **flags: Any) -> None:
    """Serve a model through OpenAI's HTTP API."""
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        import_extra(module, "server")
    from npgpt.server import process
    from npgpt.server.app import create_app

    if not all(key and key == key.strip() and key.isprintable() for key in api_keys):
        raise InvalidRequest(
            "an API key is empty, or has white space around it or a control character, so no client could send it"
        )
    with ExitStack() as stack:
        listener = stack.enter_context(process.bind(host, port))
        is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        if not api_keys and not is_local:
            note("Warning: anyone who can reach this port can use the server; set NPGPT_API_KEY to restrict it")
        hosts = _host_names(host, allowed_hosts) if allowed_hosts or (is_local and not api_keys) else None
        settings = Settings(api_keys, hosts, flags.pop("pooling"), **{name: flags.pop(name) for name in _LIMITS})
        text, speech = _load(stack, **flags)
        names = " and ".join(served.names[0] for served in (text, speech) if served)

        def announce(address: str) -> None:
            note(f"Serving {names} at {address}/v1" + (f"\nThe playground is at {address}/" if text else ""))

        process.run(create_app(text, speech, settings), listener, settings, announce)


def _host_names(listening_on: str, allowed: tuple[str, ...]) -> frozenset[str] | None:
    """The names that a request's Host header may have, or None for any."""
    for name in allowed:
        if not re.fullmatch(r"\*|[\w.-]+", name, re.ASCII):
            raise InvalidRequest(f"--allow-host takes a name with no scheme or port, such as llm.lan, not {name!r}")
    return None if "*" in allowed else frozenset(name.lower().removesuffix(".") for name in (listening_on, *allowed))


def _load(
    stack: ExitStack, names: tuple[str, ...], speech_model: str | None, base: str | None, **flags: Any
) -> "tuple[Served[Model] | None, Served[SpeechModel] | None]":
    from npgpt.binding.spec import open_spec
    from npgpt.server.app import Served

    names = (*names, flags["model"])
    if open_spec(flags["model"], flags["revision"], flags["nibble_order"]).architecture.modality == "speech":
        if speech_model is not None:
            raise InvalidRequest(f"{flags['model']} is a speech model already; leave out --speech-model")
        refuse_text_flags(flags)
        return None, Served(_open_speech(stack, flags, base), names)

    if flags["prefix_memory"] is None:
        flags["prefix_memory"] = sys.maxsize  # the KV budget is then the only limit
    model = stack.enter_context(open_model(flags))
    if model.runtime.spec.has_head:
        model.generate([0], max_tokens=1)  # so that the first client doesn't wait for kernels to compile
    if speech_model is None:
        return Served(model, names), None
    speaker = _open_speech(stack, flags | {"model": speech_model, "revision": None}, base)
    return Served(model, names), Served(speaker, (speech_model,))


def _open_speech(stack: ExitStack, flags: dict[str, Any], base: str | None) -> "SpeechModel":
    from npgpt.speech.loading import load_speech

    model = stack.enter_context(load_speech(flags["model"], base=base, **speech_keywords(flags)))
    model.speak("Hi.", max_tokens=2)  # compiles its kernels, and shows now if it has no vocoder or no voices
    return model
