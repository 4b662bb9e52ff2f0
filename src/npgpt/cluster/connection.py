"""Joins a Ray cluster, or starts a private one. A process has one connection, which its users share."""

import logging
import os
import secrets
import site
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from npgpt.errors import InvalidRequest, Unavailable, import_extra
from npgpt.system.checks import short_repr
from npgpt.system.files import cache_home

_NO_SURPRISES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_AUTO_CONNECT": "0"}  # else a late call starts a new Ray
_STORE_BYTES = 512 << 20
_LONGEST_TEMP = 20  # Ray's sockets go under it, and a socket's path has about 100 bytes


class _Shared:
    lock = threading.RLock()
    users = 0
    address: str | None = None
    ending = ExitStack()  # undoes a connection that we made


@contextmanager
def connect(address: str | None) -> Iterator[Any]:
    """Yield the `ray` module, connected. None takes the connection that the process has, or else "auto"."""
    if address is not None and (not isinstance(address, str) or not address):
        raise InvalidRequest(f'the Ray address must be HOST:PORT, "auto" or "local", not {short_repr(address)}')
    with _Shared.lock:
        with _environment(_NO_SURPRISES | ({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if address == "local" else {})):
            ray = import_extra("ray", "cluster")
        if not ray.is_initialized():
            _Shared.ending.enter_context(_connection(ray, address or "auto"))
            _Shared.address = address
        elif address not in (None, "auto", _Shared.address, current := ray.get_runtime_context().gcs_address):
            raise InvalidRequest(
                f"this process is connected to the Ray cluster at {current}, so it can't use {address}"
            )
        _Shared.users += 1
    try:
        yield ray
    finally:
        with _Shared.lock:
            _Shared.users -= 1
            if not _Shared.users:
                _Shared.address = None
                _Shared.ending.close()


@contextmanager
def loopback_only() -> Iterator[dict[str, str]]:
    """Set the environment for starting Ray's processes so that they speak to this machine alone.

    Yields more variables, which they need too, but which would mislead the rest of this process if they stayed.
    """
    parent = "/tmp" if len(tempfile.gettempdir()) > _LONGEST_TEMP and os.access("/tmp", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="npgpt-", dir=parent, ignore_cleanup_errors=True) as home:
        # Without this file in its home, the head asks the clouds' metadata addresses where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        real_home = {  # what workers would look for under it
            "NPGPT_CACHE": str(cache_home().absolute()),
            "HF_HOME": os.path.expanduser(os.environ.get("HF_HOME") or os.path.join(caches, "huggingface")),
            "PYTHONUSERBASE": site.getuserbase(),
        }
        private = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: else Ray swaps 127.0.0.1 for the outward address
            "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": home,
        }
        with _environment(_NO_SURPRISES | private):
            yield {"HOME": home, "USERPROFILE": home, **real_home}


@contextmanager
def _connection(ray: Any, address: str) -> Iterator[None]:
    with ExitStack() as stack:
        home: dict[str, str] = {}
        settings: dict[str, object] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if address == "local":
            if ray._private.ray_constants.ENABLE_RAY_CLUSTER:  # noqa: SLF001 (Ray has no public way to ask)
                raise Unavailable(
                    "Ray was imported before npgpt could confine it to loopback: set "
                    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before importing it, or start it yourself and give no address"
                )
            home = stack.enter_context(loopback_only())
            settings |= {"include_dashboard": False, "object_store_memory": _STORE_BYTES, "num_gpus": 0}
            settings["resources"] = {"TPU": 0}  # looking for a TPU's type is another query of a metadata address
        elif address != "auto":
            _check_listening(address)
        stack.callback(ray.shutdown)
        try:
            with _environment(home):
                ray.init(address, **settings)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            action = "start Ray" if address == "local" else f"join the Ray cluster at {address}"
            raise Unavailable(f"can't {action}: {error}") from error
        yield


def _check_listening(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if "/" in host or not host or not (port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536):
        raise InvalidRequest(
            f'the Ray address must be its head\'s HOST:PORT, "auto" or "local", not {short_repr(address)}'
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise Unavailable(
            f"no Ray cluster answers at {address} ({error}); start one, or use the address local"
        ) from None


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
