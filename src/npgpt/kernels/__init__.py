"""Numba kernels, and the cache of their machine code.

`registry`, `calls`, `sets` and `library` are all that a running model imports. The other modules import Numba, and run
only in the process that `library` starts to compile what its cache lacks.
"""
