"""Refuses a job whose largest stage can't fit in memory, before any weights are downloaded or read."""

from collections.abc import Mapping

from npgpt.architectures.base import Architecture
from npgpt.backends.ops import Linear, WeightLister
from npgpt.binding.memory import in_units, memory_needed, published_formats
from npgpt.binding.spec import ModelSpec
from npgpt.errors import NpgptError
from npgpt.quantisation.gptq import SPAN
from npgpt.quantisation.layerwise import Recipe
from npgpt.system.host import available_memory
from npgpt.weights.matrix import FORMATS


def check_room(spec: ModelSpec, recipe: Recipe, tokens: int, kept: int = 0) -> None:
    """`kept` bytes of finished stages stay in memory too."""
    source, architecture = spec
    available = available_memory()

    def needs(formats: Mapping[str, float]) -> int:
        return memory_needed(kept + working_bytes(architecture, formats, recipe, tokens))

    if needs({"float32": 1}) <= available:  # the usual case, and it reads no tables
        return
    if (needed := needs(published_formats(spec, source.listing()))) > available:
        raise NpgptError(
            f"quantising {source.name} needs about {in_units(needed)} of memory, but only {in_units(available)} is "
            f"available. Free some memory, {'try --fast, ' if recipe.thorough else ''}"
            "or run `npgpt quantize` on a larger machine and load the folder that it makes."
        )


def working_bytes(architecture: Architecture, formats: Mapping[str, float], recipe: Recipe, tokens: int) -> int:
    """`formats` gives the share of the published weights in each."""
    embedding, block, head = WeightLister(), WeightLister(), WeightLister()
    architecture.embed(embedding)
    architecture.block(block, None, 0)
    architecture.head(head, None)
    copies = [*formats.items(), *((tried, 1) for tried in {recipe.quant, "int8"})]

    def held(stage: WeightLister) -> float:
        matrices = [each for each in stage.used.values() if isinstance(each, Linear)]
        weights = sum(share * FORMATS[name].nbytes(m.outputs, m.inputs) for m in matrices for name, share in copies)
        inputs = 4 * tokens * sum(m.inputs for m in matrices)
        widest = max(m.inputs for m in matrices) if recipe.refines else 0
        return weights + inputs + 16 * widest * min(widest, SPAN)  # error feedback holds four such float32 arrays

    return int(max(map(held, (embedding, block, head))))
