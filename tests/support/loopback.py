"""A Ray cluster of two nodes, inside a network namespace that has only loopback.

python -m tests.support.loopback COMMAND...    runs a command in such a namespace (Linux only)
"""

import os
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

_UNSHARE = ["unshare", "--net", "--map-root-user"]
_MARK = "NPGPT_LOOPBACK_NAMESPACE"
_RAY_SETTINGS = {
    "RAY_worker_niceness": "0",  # else other tests starve its workers
    "RAY_health_check_initial_delay_ms": "1000",  # a lost node is noticed in 3 seconds, not in 15
    "RAY_health_check_period_ms": "500",
}
_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 1


def why_not():
    """The reason that no namespace can be made here, or None."""
    try:
        probe = subprocess.run(isolated("true"), capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return (probe.stderr.strip() or "unshare failed") if probe.returncode else None


def isolated(*command):
    return [*_UNSHARE, sys.executable, __file__, "--inside", *map(str, command)]


def is_isolated():
    if _MARK not in os.environ or os.environ[_MARK] != os.readlink("/proc/self/ns/net"):
        return False
    return [name for _, name in socket.if_nameindex() if _flags(name, _GET_FLAGS) & _UP] == ["lo"]


@contextmanager
def two_nodes():
    """Yield a started `ray.cluster_utils.Cluster` with one CPU a node. Child processes can join it too."""
    from npgpt.cluster.connection import loopback_only

    if not is_isolated():
        raise RuntimeError("start Ray only through tests/support/loopback.py")
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, stack.enter_context(loopback_only())))
        os.environ.update(_RAY_SETTINGS)
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        stack.callback(cluster.shutdown)
        cluster.add_node(num_cpus=1, resources={"TPU": 0}, include_dashboard=False)
        cluster.add_node(num_cpus=1, resources={"TPU": 0})
        yield cluster


def _flags(interface, request, flags=0):
    import fcntl

    with socket.socket() as handle:
        return struct.unpack_from(
            "16sH", fcntl.ioctl(handle, request, struct.pack("16sH22x", interface.encode(), flags))
        )[1]


if __name__ == "__main__":
    command = sys.argv[1:]
    if command[:1] == ["--inside"]:
        _flags("lo", _SET_FLAGS, _flags("lo", _GET_FLAGS) | _UP)
        os.environ[_MARK] = os.readlink("/proc/self/ns/net")
        del command[0]
    else:
        command = isolated(*command)
    os.execvp(command[0], command)
