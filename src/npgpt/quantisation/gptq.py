"""GPTQ: a matrix's columns are rounded one by one, and the later ones are adjusted to cancel the error so far."""

import numpy as np

from npgpt.weights.format import GROUP

_BATCH = 64  # inputs whose errors are passed on in one matmul


class GPTQ:
    """Rounds the columns that meet one span of rotated inputs, given as [tokens, inputs]."""

    def __init__(self, x: np.ndarray) -> None:
        tokens, inputs = x.shape
        covariance = (x.T @ x).astype(np.float64) / tokens
        variances = covariance.diagonal().copy()
        # The fewer tokens there are for each input, the less the sample says about other text.
        damping = (0.02 + inputs / tokens) * np.median(variances)
        covariance[np.diag_indices(inputs)] += damping + 1e-4 * variances + 1e-20
        rising = np.argsort(variances, kind="stable")
        factor = np.linalg.cholesky(covariance[np.ix_(rising, rising)])[::-1, ::-1]
        self._order = rising[::-1]  # the inputs with most variance first, while most others can still compensate
        self._compensation = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)  # [to, from]

    def codes(self, rows: np.ndarray, scales: np.ndarray, bits: int) -> np.ndarray:
        """Codes for rotated rows [rows, inputs], given their groups' scales."""
        half, steps = 2 ** (bits - 1), np.ascontiguousarray(scales.T, np.float32)
        per_step = np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)
        errors = rows.T[self._order]  # a row holds its input's weights until they are rounded
        codes = np.empty(errors.shape, np.int8)
        for start in range(0, len(errors), _BATCH):
            targets = (
                errors[start : start + _BATCH] + self._compensation[start : start + _BATCH, :start] @ errors[:start]
            )
            for k, target in enumerate(targets, start):
                column = self._order[k]
                target += self._compensation[k, start:k] @ errors[start:k]
                codes[column] = rounded = np.rint(target * per_step[column // GROUP]).clip(-half, half - 1)
                errors[k] -= rounded * steps[column // GROUP]
        return codes.T
