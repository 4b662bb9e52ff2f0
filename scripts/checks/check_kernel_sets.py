"""Checks the x86 kernel sets that this CPU can't run: `python -m scripts.checks.check_kernel_sets avx512 avxvnni`.

For each, it compiles the real code and prints what the matmuls' loops are made of. Then it runs the kernel tests on
that set's own LLVM IR, compiled for this CPU, with the one instruction that it lacks written out as Intel's manual
defines it. That covers the set's tile shapes and arithmetic, but not LLVM's choice of instructions, nor speed.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from llvmlite import binding

from npgpt.kernels import compiler, library, sets
from npgpt.kernels.registry import VARIANTS

DOT = re.compile(r"declare <(\d+) x i32> @llvm\.x86\.avx512\.vpdpbusd\.(\d+)\(<\d+ x i32>, (<\d+ x i\d+>).*")


def written_out(declaration):
    """vpdpbusd: each lane gains the products of its four unsigned bytes and its four signed ones."""
    lanes, width, operand = int(declaration[1]), declaration[2], declaration[3]
    ints, wide, narrow = f"<{lanes} x i32>", f"<{4 * lanes} x i32>", f"<{4 * lanes} x i8>"
    lines = [
        f"define {ints} @dot.{width}({ints} %sum0, {operand} %a, {operand} %b) noinline {{",
        f"%u = bitcast {operand} %a to {narrow}\n%s = bitcast {operand} %b to {narrow}",
        f"%x = zext {narrow} %u to {wide}\n%y = sext {narrow} %s to {wide}\n%p = mul {wide} %x, %y",
    ]
    for k in range(4):
        picked = ", ".join(f"i32 {4 * lane + k}" for lane in range(lanes))
        lines.append(f"%p{k} = shufflevector {wide} %p, {wide} poison, {ints} <{picked}>")
        lines.append(f"%sum{k + 1} = add {ints} %sum{k}, %p{k}")
    return "\n".join([*lines, f"ret {ints} %sum4", "}"])


def build(name):
    kernel_set = sets.machine_sets()[name]
    compiler.configure(kernel_set)
    binding.initialize_native_target()
    real, host = compiler.target_machine(kernel_set), compiler.target_machine(next(iter(sets.runnable_sets().values())))
    for kernel in VARIANTS:
        ir = compiler.lower(kernel)
        if kernel in ("matmul_int4", "matmul_int8", "matmul_float16"):
            describe_loops(kernel, real.emit_assembly(compiler.optimise(ir, real)))
        ir = DOT.sub(written_out, ir).replace("@llvm.x86.avx512.vpdpbusd.", "@dot.")
        library.write_cached(kernel_set, kernel, host.emit_object(compiler.optimise(ir, host)))


def describe_loops(kernel, assembly):
    for block in re.split(r"\n(?=\.LBB)", assembly):
        counts = Counter(re.findall(r"^\t(?:\{vex\}\s+)?(\w+)", block, re.MULTILINE))
        if "vpdpbusd" in counts or ("prefetcht0" in counts and "float" in kernel):
            spills = len(re.findall(r"mm\d+, -?\d*\(%rsp\)", block))
            print(f"{kernel}: {'zmm' if 'zmm' in block else 'ymm'}, {spills} spills, {dict(counts.most_common(5))}")


def test(name):
    import pytest

    kernel_set = sets.machine_sets()[name]
    sets.runnable_sets = lambda: {name: kernel_set}
    tests = Path(__file__).parents[2] / "tests" / "kernels"
    sys.exit(pytest.main(["-q", str(tests), "--ignore", str(tests / "test_library.py")]))


if __name__ == "__main__":
    if sys.argv[1:2] in (["build"], ["test"]):
        {"build": build, "test": test}[sys.argv[1]](sys.argv[2])
    else:
        for name in sys.argv[1:] or sys.exit(__doc__):
            with tempfile.TemporaryDirectory() as cache:
                for stage in "build", "test":
                    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
                    subprocess.run([sys.executable, __file__, stage, name], check=True, env=environment)
