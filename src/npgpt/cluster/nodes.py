"""What the cluster's nodes have, and how an actor takes its share of one."""

import logging
import os
import socket
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from npgpt.backends.step import Backend
from npgpt.bulk.recipe import Recipe
from npgpt.errors import NpgptError
from npgpt.system.host import available_memory, default_threads

logger = logging.getLogger("npgpt")


class Share(NamedTuple):
    cpus: float  # that Ray sets aside for the actor
    actors: int  # on its node, at most

    def fit(self, recipe: Recipe) -> Recipe:
        """On the actor's node: the recipe with its defaults cut down to this share."""
        threads = recipe.threads or max(1, min(int(self.cpus), default_threads() // self.actors))
        kv_memory = recipe.kv_memory or available_memory() // (2 * self.actors)
        return replace(recipe, threads=threads, kv_memory=kv_memory, progress=False)


class WorkerInfo(NamedTuple):
    host: str
    process: int
    kernels: str

    @classmethod
    def of(cls, backend: Backend) -> "WorkerInfo":
        kernel_set = getattr(backend, "kernel_set", None)
        return cls(socket.gethostname(), os.getpid(), kernel_set.name if kernel_set else "numpy")


def node_cpus(ray: Any) -> list[int]:
    """Of each living node that offers any."""
    counts = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    if not any(counts):
        raise NpgptError("no node of the Ray cluster has a CPU to offer")
    return [count for count in counts if count]


def on_this_node(error: NpgptError) -> NpgptError:
    return NpgptError(f"on the node {socket.gethostname()}: {error}")


def report_kernel_sets(actors: Iterable[WorkerInfo]) -> None:
    """Warn if they differ."""
    hosts: dict[str, set[str]] = {}
    for actor in actors:
        hosts.setdefault(actor.kernels, set()).add(actor.host)
    if len(hosts) > 1:
        logger.warning(
            "the nodes run different kernel sets (%s), so results may differ in their last bits from one machine's; "
            "to prevent it, start Ray on every node with the same NPGPT_ISA",
            "; ".join(f"{kernels} on {', '.join(sorted(hosts[kernels]))}" for kernels in sorted(hosts)),
        )
