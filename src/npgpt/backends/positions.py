"""Tables that tell attention where a token is. Both backends use them."""

import numpy as np

from npgpt.backends.ops import AttentionSpec, Rotary
from npgpt.weights.floats import to_bfloat16, to_float32


def rope_table(rotary: Rotary, slots: np.ndarray) -> np.ndarray:
    """[slots, 2, pairs]: cosines and sines of angles that are rounded to float32, as they were in training."""
    exponents = np.arange(0, rotary.dims, 2, dtype=np.float32) / np.float32(rotary.dims)
    frequencies = 1 / (rotary.base ** exponents.astype(np.float64)).astype(np.float32)
    angles = np.outer(slots.astype(np.float32), frequencies).astype(np.float64)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


def alibi_bias(heads: AttentionSpec, slots: np.ndarray) -> np.ndarray:
    """[heads, slots]: what is added to the scaled score of the key in each slot."""

    def rounded(values: np.ndarray) -> np.ndarray:
        return to_float32(to_bfloat16(values))

    power = 1 << heads.count.bit_length() - 1
    exponents = np.concatenate([8 * np.arange(1, power + 1), 4 * np.arange(1, 2 * (heads.count - power), 2)])
    slopes = rounded(2.0 ** (-exponents / power))
    return rounded(np.outer(slopes, rounded(slots))) * np.float32(heads.scale)
