"""Runs a model layer by layer to quantise it well."""

from npgpt.binding import packed_folder
from npgpt.binding.memory import check_fits
from npgpt.binding.published import Published
from npgpt.binding.spec import ModelSpec
from npgpt.errors import NpgptError
from npgpt.system.host import default_threads
from npgpt.weights.projection import Weights


def load_weights(
    spec: ModelSpec,
    quant: str | None,
    *,
    layers: range | None = None,
    threads: int | None = None,
    progress: bool = False,
) -> Weights:
    """As published, from a quantised folder, or quantised now by the quick method and kept for the next time."""
    check_fits(spec, quant, layers)
    if packed_folder.is_stored(spec.source):
        precision = packed_folder.read_manifest(spec.source.folder)["precision"]
        if quant not in (None, precision):
            raise NpgptError(f"{spec.source.name} is already {precision}; for {quant}, start from the original model")
        return packed_folder.map_weights(spec, layers, progress)
    if quant is None:
        return Published(spec, progress).load(layers)
    from npgpt.quantisation.cache import quantised

    return quantised(spec, quant, layers, threads or default_threads(), progress)
