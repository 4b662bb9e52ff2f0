"""Runs a model layer by layer to quantise it well."""

from npgpt.errors import NpgptError
from npgpt.formats.weights import Weights
from npgpt.host import default_threads
from npgpt.loading import stored
from npgpt.loading.blueprint import Blueprint
from npgpt.loading.preflight import check_fits
from npgpt.loading.published import Published


def load_weights(
    blueprint: Blueprint,
    quant: str | None,
    *,
    layers: range | None = None,
    threads: int | None = None,
    progress: bool = False,
) -> Weights:
    """As published, from a quantised folder, or quantised now by the quick method and kept for the next time."""
    check_fits(blueprint, quant, layers)
    if stored.is_stored(blueprint.source):
        precision = stored.read_manifest(blueprint.source.folder)["precision"]
        if quant not in (None, precision):
            raise NpgptError(
                f"{blueprint.source.name} is already {precision}; for {quant}, start from the original model"
            )
        return stored.map_weights(blueprint, layers, progress)
    if quant is None:
        return Published(blueprint, progress).load(layers)
    from npgpt.calibration.cache import quantised

    return quantised(blueprint, quant, layers, threads or default_threads(), progress)
