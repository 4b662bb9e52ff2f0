"""Fills the kernel cache with the NEON set from an x86 machine, for tests under qemu, where compiling takes an hour.

    NUMBA_CACHE_DIR=DIR python -m scripts.checks.compile_for_arm [KERNEL...]

It also prints how many vectors each matmul's inner loops spill. Give the emulated Python the same NUMBA_CACHE_DIR.
"""

import platform
import re
import sys

from llvmlite import binding

from npgpt.kernels import compiler, library, sets
from npgpt.kernels.registry import VARIANTS

TRIPLE = "aarch64-unknown-linux-gnu"


def configure_for_arm():
    """The NEON set and its target machine."""
    host = next(iter(sets.runnable_sets().values()))
    platform.machine = lambda: "aarch64"
    neon = sets.machine_sets()["neon"]
    compiler.configure(host._replace(name=neon.name))  # Numba lowers NEON's IR, but believes that it is for this CPU
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in neon.features)
    machine = binding.Target.from_triple(TRIPLE).create_target_machine(
        cpu=neon.cpu, features=features, opt=3, codemodel="jitdefault", jit=True
    )
    return neon, machine


def lower_for(machine, name):
    ir = re.sub(r"target triple = .*", f'target triple = "{TRIPLE}"', lower_only(name))
    return re.sub(r"target datalayout = .*", f'target datalayout = "{machine.target_data}"', ir)


def main(names):
    neon, machine = configure_for_arm()
    for name in names:
        ir = lower_for(machine, name)
        library.write_cached(neon, name, machine.emit_object(compiler.optimise(ir, machine)))
        if name in ("matmul_int4", "matmul_float16"):
            for block in re.split(r"\n(?=\.LBB)", machine.emit_assembly(compiler.optimise(ir, machine))):
                if (products := len(re.findall(r"\t(sdot|fmla)\t", block))) >= 16:
                    print(f"{name}: {products} products,", len(re.findall(r"q\d+, .sp", block)), "spills")


def lower_only(name):
    """Numba would also generate code, which fails for another architecture's instructions."""
    from numba.core.codegen import JITCodeLibrary, JITCPUCodegen

    JITCodeLibrary._finalize_specific = JITCPUCodegen._add_module = JITCPUCodegen.set_env = lambda *_: None  # noqa: SLF001
    JITCodeLibrary.get_pointer_to_function = lambda code, _: code._ensure_finalized() or 0  # noqa: SLF001
    return compiler.lower(name)


if __name__ == "__main__":
    main(sys.argv[1:] or VARIANTS)
