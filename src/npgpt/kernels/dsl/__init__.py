"""The language that kernels are written in: 16-lane vectors and typed pointers for Numba, which emit LLVM IR."""
