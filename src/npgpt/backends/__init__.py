"""The two ways to run a network: in plain NumPy, and on the native kernels."""

from npgpt.backends.ops import Network
from npgpt.backends.step import Backend
from npgpt.errors import NpgptError
from npgpt.weights.projection import Weights

BACKENDS = ("native", "numpy")


def create_backend(
    kind: str,
    network: Network,
    weights: Weights,
    *,
    pages: int,
    threads: int,
    layers: range | None = None,
    progress: bool = False,
) -> Backend:
    """A backend for `layers` (all, by default), whose cache has pages 0 to `pages` - 1, committed on use."""
    if layers is None:
        layers = range(network.dims.layers)
    if kind == "numpy":
        from npgpt.backends.numpy.backend import NumpyBackend

        return NumpyBackend(network, weights, layers)
    if kind == "native":
        from npgpt.backends.native.backend import NativeBackend

        return NativeBackend(network, weights, layers, pages, threads, progress)
    raise NpgptError(f"unknown backend {kind!r}: choose {' or '.join(BACKENDS)}")
