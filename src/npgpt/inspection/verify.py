"""Reads all of a model's weights, a stage at a time, to find damage."""

from pathlib import Path

from npgpt.backends.ops import smallest_stages
from npgpt.backends.stages import weights_used
from npgpt.binding import digests
from npgpt.binding.adapted import read_checked
from npgpt.binding.heads import head_weights
from npgpt.binding.published import PublishedWeights
from npgpt.binding.quantised_folder import QUANTS, map_folder, read_manifest
from npgpt.binding.roles import own_weights
from npgpt.binding.spec import ModelSpec
from npgpt.errors import BadCheckpoint
from npgpt.quantisation.cache import entry_folder
from npgpt.weights.format import all_finite


def verify_weights(spec: ModelSpec) -> str:
    """Raise at the first damage, or else say what was checked. That includes the model's entries in the cache."""
    architecture = spec.architecture
    if spec.source.quantised:
        if spec.adapter:
            for name in (tensors := spec.adapter.source.tensors()):
                read_checked(tensors, name)
        spec.source.tensors()  # downloads them
        return _verify_folder(spec.source.folder, spec)
    published = PublishedWeights(spec)
    for stage in smallest_stages(architecture.dims):
        published.read(weights_used(architecture, stage))
    if drafter := spec.multi_token_head:
        PublishedWeights(drafter).read(own_weights(drafter.architecture))
    for name, values in head_weights(spec).items():
        if not all_finite(values):
            raise BadCheckpoint(f"{spec.name}: {name} holds NaN or infinite values")
    checked = ["every value is finite"]
    for quant in QUANTS:
        if (folder := entry_folder(spec, quant)).is_dir():
            checked.append(f"in its cached {quant} copy, {_verify_folder(folder, spec)}")
    return "; ".join(checked)


def _verify_folder(folder: Path, spec: ModelSpec) -> str:
    if stated := read_manifest(folder)["digests"]:
        digests.verify(folder, stated)
        return f"{len(stated)} files match their digests"
    for key, projection in map_folder(folder, spec.architecture).projections.items():
        for part in projection.parts:
            if not all_finite(part.scales if part.format.coded else part.read(0, part.rows)):
                raise BadCheckpoint(f"{folder}: {key} holds NaN or infinite values")
    return "every value is finite; it has no digests"
