"""AMX: AVX-512's vector code, and the tiles of dsl/amx.py."""

from npgpt.kernels.simd.avx512 import *  # noqa: F403
