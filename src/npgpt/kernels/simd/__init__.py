"""One file an instruction set. Each gives:

FLOAT_HARDWARE    whether it has fused multiply-add and float16 conversion
FLOAT_TILES       the (tokens, panels) shapes of float matmuls, from one that fills its registers down to one token
INTEGER_TILES     the same for integer matmuls
PRODUCTS          how it multiplies int8 activations with codes: narrow ones, another program's of 8 bits, and npgpt's
ATTENTION_TILES   the same shapes for attention with an int8 cache
BYTE_DOTS         how that multiplies bytes
look_up           (table, indices) -> for each byte, an entry of the 16 that each quarter of the table holds
"""

import importlib
import os
from types import ModuleType


def isa() -> ModuleType:
    """The file of the set that this process compiles."""
    return importlib.import_module(f"{__name__}.{os.environ['NPGPT_ISA']}")


def has_amx() -> bool:
    """Whether kernels may use dsl/amx.py."""
    return os.environ["NPGPT_ISA"] == "amx"
