"""What the quantiser needs to know of the inputs that a matrix meets: their moments, for GPTQ and for regression."""

from typing import NamedTuple

import numpy as np

from npgpt.system.arrays import ceil_div, round_up
from npgpt.weights.format import GROUP
from npgpt.weights.matrix import hadamard


class Compensation(NamedTuple):
    """How GPTQ passes rounding errors on. `calls.QuantiseWeights` explains the fields."""

    order: np.ndarray
    span: int
    feedback: np.ndarray | None
    importance: np.ndarray

    @classmethod
    def none(cls, inputs: int) -> "Compensation":
        groups = ceil_div(inputs, GROUP)
        return cls(np.arange(groups, dtype=np.int64), GROUP, None, np.ones(groups * GROUP, np.float32))


class InputStatistics:
    def __init__(self, x: np.ndarray, span: int) -> None:
        """Of rows [tokens, inputs], which are overwritten. Covariances are taken within each `span` inputs, if any."""
        self._tokens, inputs = x.shape
        self.mean = x.mean(0, dtype=np.float64).astype(np.float32)
        x -= self.mean
        self.variance = np.einsum("tk,tk->k", x, x, dtype=np.float64) / self._tokens
        self._span = min(span, round_up(inputs, GROUP))
        self._spans = [slice(start, start + self._span) for start in range(0, inputs, self._span)] if span else []
        self._covariances = [x[:, each].T @ x[:, each] for each in self._spans]
        for covariance in self._covariances:
            covariance /= self._tokens

    def compensation(self, scale: np.ndarray) -> Compensation:
        """For these inputs once they are scaled and rotated."""
        order, _, _, importance = Compensation.none(len(scale))
        feedback = np.zeros((len(importance), self._span), np.float32)
        for span, unscaled in zip(self._spans, self._covariances, strict=True):
            covariance = hadamard(hadamard(unscaled * scale[span] * scale[span, None]).T)
            size, variances = len(covariance), covariance.diagonal().copy()
            # The fewer tokens there are for each input, the less the sample says about other text.
            damping = (0.02 + 3 * size / self._tokens) * np.median(variances)
            covariance[np.diag_indices(size)] += damping + 1e-4 * variances + 1e-20
            # The groups with most variance go first, while most others can still compensate.
            groups = np.argsort(-variances.reshape(-1, GROUP).sum(1), kind="stable")
            backwards = (groups[:, None] * GROUP + np.arange(GROUP)).ravel()[::-1]
            factor = np.linalg.cholesky(covariance[np.ix_(backwards, backwards)])[::-1, ::-1]
            order[span.start // GROUP :][: len(groups)] = span.start // GROUP + groups
            importance[span] = np.square(factor.diagonal() / factor.diagonal().max())
            feedback[span, :size] = np.tril((factor / factor.diagonal()).T, -1)
        return Compensation(order, self._span, feedback, importance)

    def regress(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and the bias that give y from x, by ridge regression, span after span. Both are overwritten.

        x must be near the rows that these statistics are of.
        """
        x_mean, y_mean = x.mean(0), y.mean(0)
        x -= x_mean
        y -= y_mean
        matrix = np.empty((y.shape[1], x.shape[1]), np.float32)
        for span, covariance in zip(self._spans, self._covariances, strict=True):
            ridge = (0.02 + 4 * len(covariance) / self._tokens) * floored(covariance.diagonal())
            matrix[:, span] = np.linalg.solve(covariance + np.diag(ridge), x[:, span].T @ y / len(x)).T
            if span.stop < x.shape[1]:
                y -= x[:, span] @ matrix[:, span].T
        return matrix, y_mean - matrix @ x_mean


def floored(squares: np.ndarray) -> np.ndarray:
    """Raise small mean squares towards the median: an input that was quiet in the sample may be large on other text."""
    return squares + 0.3 * np.median(squares) + 1e-6 * squares.mean() + 1e-20
