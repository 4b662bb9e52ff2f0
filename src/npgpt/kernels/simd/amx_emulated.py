"""For tests: the amx set on AVX2. The portable set has VNNI's products, and small shapes that compile quickly."""

from npgpt.kernels.simd import avx2
from npgpt.kernels.simd.portable import *  # noqa: F403

FLOAT_HARDWARE = True
EMULATED = True
look_up = avx2.look_up
