"""Prints kernels' assembly for any set, from an x86 machine. A form feed follows each kernel.

python -m scripts.checks.print_assembly SET KERNEL...
"""

import gc
import sys

from npgpt.kernels import compiler, sets
from scripts.checks.compile_for_arm import configure_for_arm, lower_for, lower_only


def main(set_name, *names):
    gc.disable()
    if set_name == "neon":
        _, machine = configure_for_arm()
        modules = (lower_for(machine, name) for name in names)
    else:
        compiler.configure(kernel_set := sets.machine_sets()[set_name])
        modules = [lower_only(name) for name in names]
        machine = compiler.target_machine(kernel_set)
    for ir in modules:
        print(machine.emit_assembly(compiler.optimise(ir, machine)), end="\f")


if __name__ == "__main__":
    main(*sys.argv[1:])
