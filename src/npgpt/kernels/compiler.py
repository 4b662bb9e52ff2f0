"""Compiles kernels to object files: `python -m npgpt.kernels.compiler SET KERNEL...` prints `KERNEL = hex` lines.

Numba types and lowers a kernel; LLVM then optimises it once, whole, and fully unrolls each loop whose count is a
constant. That is how a kernel written with loops over its tile keeps the tile in registers.
"""

import gc
import importlib
import os
import re
import sys

from llvmlite import binding

from npgpt.kernels.registry import VARIANTS
from npgpt.kernels.sets import KernelSet, machine_sets

_LLVM_OPTIONS = ("-unroll-threshold=100000", "-unroll-runtime=false", "-unroll-allow-partial=false")


def _features(kernel_set: KernelSet) -> str:
    return ",".join(f"+{feature}" for feature in kernel_set.features)


def configure(kernel_set: KernelSet) -> None:
    """Call this once, before Numba is imported."""
    os.environ.update(
        NPGPT_ISA=kernel_set.name,
        NUMBA_CPU_NAME=kernel_set.cpu,
        NUMBA_CPU_FEATURES=_features(kernel_set),
        NUMBA_OPT="0",
        NUMBA_DISABLE_INTEL_SVML="1",
    )
    for option in (*_LLVM_OPTIONS, *kernel_set.llvm_options):
        binding.set_option("npgpt", option)


def lower(name: str) -> str:
    """A kernel's LLVM IR, in which its entry is `npgpt_<name>`."""
    kernel, format = VARIANTS[name]
    source = getattr(importlib.import_module(f"npgpt.kernels.{kernel.module}"), f"{kernel.name}_kernel")
    entry = source(format)() if format else source()
    ir = entry.inspect_llvm().replace(entry.native_name, f"npgpt_{name}")
    # Or spilled vectors lie wherever the thread's stack does, and one across two pages slows a matmul by a quarter.
    return re.sub(rf"(define .*@npgpt_{name}\(.*\)(?: local_unnamed_addr)?)", r"\1 alignstack(64)", ir)


def target_machine(kernel_set: KernelSet) -> binding.TargetMachine:
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=kernel_set.cpu, features=_features(kernel_set), opt=3, codemodel="jitdefault", jit=True
    )


def optimise(ir: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    module = binding.parse_assembly(ir)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and not value.name.startswith("npgpt_"):
            value.linkage = "internal"
            if value.is_function and "noinline" not in str(list(value.attributes)):
                value.add_function_attribute("alwaysinline")  # once, here: Numba would do it again at every level
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    for _ in range(2):  # a loop's count may become a constant only once the loop around it is unrolled
        passes = binding.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
    outside = [each.name for each in module.functions if each.is_declaration and not each.name.startswith("llvm.")]
    if outside:
        raise RuntimeError(f"a kernel must stand alone, but this one calls {outside}")
    return module


def print_kernels(kernel_set: KernelSet, names: list[str]) -> None:
    gc.disable()  # this process is short, and makes many objects
    for name in names:
        ir, machine = lower(name), target_machine(kernel_set)
        print(name, "=", machine.emit_object(optimise(ir, machine)).hex(), flush=True)


if __name__ == "__main__":
    configure(chosen := machine_sets()[sys.argv[1]])
    print_kernels(chosen, sys.argv[2:])
