"""What checking a guess costs on this machine, learnt from the steps' times."""

_ROW_PRIOR_WEIGHT = 12
_CHEAPEST_ROW = 0.02  # of a step, whatever noise may say


class Estimate:
    """A running mean that starts at a prior, and drifts back to it, so that what was given up is tried again."""

    def __init__(self, prior: float, weight: float, memory: int) -> None:
        self.prior, self._prior_weight, self._kept = prior, weight, 1 - 1 / memory
        self._sum = self.weight = 0.0
        self.value = prior

    def add(self, value: float, weight: float = 1) -> None:
        self._sum = self._sum * self._kept + value * weight
        self.weight = self.weight * self._kept + weight
        self.value = (self._sum + self.prior * self._prior_weight) / (self.weight + self._prior_weight)

    def fade(self) -> None:
        self.add(0, weight=0)


class Costs:
    """What drafting costs and gains at one size of batch. Costs are shares of a step that checks no draft."""

    def __init__(self, sequences: int) -> None:
        self.speedup = Estimate(1, weight=4, memory=30)  # a row must do better than this to be worth its time
        self._row_prior = 1 / (sequences + 11)
        self._row_seconds = Estimate(0, weight=1e-9, memory=200)
        self._step_seconds, self._step_rows = (Estimate(0, weight=1e-9, memory=10) for _ in range(2))
        self._last = 0, 0.0  # drafted rows, and seconds

    @property
    def row_cost(self) -> float:
        evidence, plain = self._row_seconds.weight, self.plain_seconds
        measured = self._row_seconds.value / plain if plain else 0
        cost = (measured * evidence + self._row_prior * _ROW_PRIOR_WEIGHT) / (evidence + _ROW_PRIOR_WEIGHT)
        return max(cost, _CHEAPEST_ROW)

    @property
    def plain_seconds(self) -> float:
        """Of a step that checks no draft, or 0 until one has been timed."""
        seconds, rows = self._step_seconds.value, self._step_rows.value
        return max(seconds - rows * self._row_seconds.value, seconds / (1 + rows))

    def record_step(self, rows: int, seconds: float) -> None:
        """Learn a row's cost from the change since the step before, which the machine's slow drift does not affect."""
        (last_rows, last_seconds), self._last = self._last, (rows, seconds)
        if (more := rows - last_rows) and last_seconds:
            bound = min(seconds, last_seconds)  # more than this is a stall
            self._row_seconds.add(min(max((seconds - last_seconds) / more, -bound), bound), weight=min(more**2, 16))
        else:
            self._row_seconds.fade()
        self._step_seconds.add(seconds)
        self._step_rows.add(rows)
