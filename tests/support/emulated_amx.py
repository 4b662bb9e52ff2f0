"""The amx set on AVX2, with emulated tiles. As a program, this is kernels/compiler.py with that set added."""

import hashlib
import sys
from pathlib import Path

from npgpt.kernels import compiler, sets

_SETS = {each.name: each for each in sets._BEST_FIRST}
_SOURCE = Path(__file__).read_bytes() + Path(__file__).with_name("amx_instructions.py").read_bytes()

# Compiled kernels are cached under their set's name, so the name changes with the emulation.
EMULATED_AMX = _SETS["amx"]._replace(
    name=f"amx_emulated_{hashlib.sha256(_SOURCE).hexdigest()[:8]}",
    cpu=_SETS["avx2"].cpu,
    features=_SETS["avx2"].features,
)


def configure(name):
    """`compiler.configure`, for the set of this name, which it returns."""
    if name in _SETS:
        compiler.configure(_SETS[name])
        return _SETS[name]
    compiler.configure(EMULATED_AMX._replace(name="amx"))
    from npgpt.kernels.dsl import amx
    from npgpt.kernels.simd import avx2, portable
    from tests.support import amx_instructions as emulated

    # The portable set has VNNI's products, and small shapes that compile quickly.
    portable.FLOAT_HARDWARE, portable.look_up = True, avx2.look_up
    sys.modules["npgpt.kernels.simd.amx"] = portable

    amx.tile_registers = amx.stack_words(emulated.ROOM)
    amx._load_configuration, amx._store_configuration = emulated.ldtilecfg, emulated.sttilecfg
    amx.zero_tile, amx.load_tile, amx.store_tile = emulated.tilezero, emulated.tileloadd, emulated.tilestored
    amx.multiply_signed, amx.multiply_bfloats = emulated.tdpbssd, emulated.tdpbf16ps
    amx.multiply_unsigned_signed, amx.multiply_signed_unsigned = emulated.tdpbusd, emulated.tdpbsud
    return EMULATED_AMX


if __name__ == "__main__":
    compiler.print_kernels(configure(sys.argv[1]), sys.argv[2:])
