"""The errors that callers catch."""

import importlib
from types import ModuleType


class NpgptError(Exception):
    """The base of all errors that npgpt raises on purpose. The message names the cause and the way out."""


class InvalidRequest(NpgptError):
    """An argument, a prompt or a message can't be used. Sending it again would fail again."""


class ContextTooLong(InvalidRequest):
    """The prompt has more tokens than the model's context, or the KV cache, holds."""


class BadCheckpoint(NpgptError):
    """The model's files are missing, damaged, or of a kind that npgpt does not run."""


class Unavailable(NpgptError):
    """The request is sound, but can't be served now: the model is closed, or memory or the network is lacking."""


class WriteError(NpgptError):
    """A file could not be written."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a package that an optional extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise NpgptError(
            f'this needs the "{extra}" extra ({error}); in a clone of npgpt, run: pip install ".[{extra}]"'
        ) from error
