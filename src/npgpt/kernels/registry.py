"""The list of kernels. To add one: its arguments in calls.py, `<name>_kernel` in a module, and a line here."""

from collections.abc import Iterable
from typing import NamedTuple

from npgpt.weights.format import FLOAT16, FLOAT32, FORMATS, INT8, Format


class Kernel(NamedTuple):
    """A kernel's source. One that takes a format is compiled once for each, as a variant."""

    name: str
    module: str

    def variant(self, format: Format | None = None) -> str:
        """The name of the compiled code."""
        return f"{self.name}_{format.name}" if format else self.name


CACHE_FORMATS = {format.name: format for format in (FLOAT32, FLOAT16, INT8)}
VARIANTS: dict[str, tuple[Kernel, Format | None]] = {}  # the slowest to compile come first


def _register(name: str, module: str, formats: Iterable[Format | None] = (None,)) -> Kernel:
    kernel = Kernel(name, module)
    VARIANTS.update({kernel.variant(format): (kernel, format) for format in formats})
    return kernel


_INTEGER = [format for format in FORMATS.values() if format.integer]
_PUBLISHED = [format for format in FORMATS.values() if not format.rotated]

MATMUL = _register("matmul", "matmul", FORMATS.values())
ATTEND = _register("attend", "attention", CACHE_FORMATS.values())
STORE_KV = _register("store_kv", "attention", CACHE_FORMATS.values())
EMBED = _register("embed", "rows", FORMATS.values())
NORMALISE = _register("normalise", "rows")
QUANTISE_ACTIVATIONS = _register("quantise_activations", "quantise", _INTEGER)
QUANTISE_WEIGHTS = _register("quantise_weights", "quantise", _PUBLISHED)
DRAW = _register("draw", "sampling")
LEAD = _register("lead", "team")
FOLLOW = _register("follow", "team")
READ_MEMORY = _register("read_memory", "limits")
MULTIPLY_REGISTERS = _register("multiply_registers", "limits", [FLOAT32, *_INTEGER])
