"""The rotation of the integer formats. It spreads an outlier over its group, so that one scale suits the group."""

import numpy as np

from npgpt.kernels.calls import GROUP

_INDEX = np.arange(GROUP)
_HADAMARD = ((-1.0) ** np.bitwise_count(_INDEX[:, None] & _INDEX) / GROUP**0.5).astype(np.float32)


def rotate(rows: np.ndarray) -> np.ndarray:
    """Pad rows to whole groups, and transform each group. Doing it again undoes it."""
    if missing := -rows.shape[1] % GROUP:
        rows = np.pad(rows, ((0, 0), (0, missing)))
    return (rows.reshape(-1, GROUP) @ _HADAMARD).reshape(rows.shape)
