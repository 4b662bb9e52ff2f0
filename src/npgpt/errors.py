"""The error that callers catch."""

import importlib
from types import ModuleType


class NpgptError(Exception):
    """The caller's input or files can't be used. The message names the cause and the way out."""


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
