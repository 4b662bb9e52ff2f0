"""The list of kernels. To add one: its arguments in calls.py, `<name>_kernel` in a module, and a line here."""

from collections.abc import Iterable
from typing import NamedTuple

from npgpt.weights.format import BFLOAT16, FLOAT16, FLOAT32, FORMATS, INT4, INT8, MXFP4, Format


class Kernel(NamedTuple):
    """A kernel's source. One that has formats is made by a function of the format, and each makes a variant."""

    name: str
    module: str
    any_codes: bool = False  # whether one variant serves every coded format

    def variant(self, format: Format | None = None) -> str:
        """The name of the compiled code."""
        if format is None:
            return self.name
        return f"{self.name}_{'codes' if self.any_codes and format.coded else format.coding}"


CACHE_FORMATS = {format.name: format for format in (FLOAT32, FLOAT16, INT8)}
VARIANTS: dict[str, tuple[Kernel, Format | None]] = {}  # the slowest to compile come first


def _register(name: str, module: str, formats: Iterable[Format | None] = (None,), any_codes: bool = False) -> Kernel:
    kernel = Kernel(name, module, any_codes)
    VARIANTS.update({kernel.variant(format): (kernel, format) for format in formats})
    return kernel


_ROTATED = [format for format in FORMATS.values() if format.rotated]
_UNROTATED = [format for format in FORMATS.values() if format.unrotated_codes]

MATMUL = _register("matmul", "matmul", FORMATS.values())
UNPACKING_MATMUL = _register("unpacking_matmul", "matmul", [MXFP4], any_codes=True)
ATTEND = _register("attend", "attention", CACHE_FORMATS.values())
STORE_KV = _register("store_kv", "attention", CACHE_FORMATS.values())
EMBED = _register("embed", "rows", FORMATS.values(), any_codes=True)
NORMALISE = _register("normalise", "rows")
GATHER = _register("gather", "rows")
SCALE = _register("scale", "rows")
CONVOLVE = _register("convolve", "recurrent")
DELTA = _register("delta", "recurrent")
REDUCE = _register("reduce", "adapters")
ROUTE = _register("route", "experts")
COMBINE = _register("combine", "experts")
QUANTISE_ACTIVATIONS = _register("quantise_activations", "quantise", _ROTATED)
ROUND_ACTIVATIONS = _register("round_activations", "quantise", [*_UNROTATED, BFLOAT16])
QUANTISE_WEIGHTS = _register("quantise_weights", "gptq", FORMATS.values(), any_codes=True)
DRAW = _register("draw", "sampling")
LEAD = _register("lead", "team")
FOLLOW = _register("follow", "team")
READ_MEMORY = _register("read_memory", "limits")
MULTIPLY_REGISTERS = _register("multiply_registers", "limits", [FLOAT32, INT4, INT8])
