"""Keeps a slow schema, regex or tool from slowing other requests, by having its own sit out steps."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from npgpt.engine.state import RequestState

SHARE = 0.5  # of the model's time in a step: what all constraints together may take, on average
GRACE_SECONDS = 0.005  # that a constraint may be behind, and still run


@dataclass
class _Account:
    """Of one compiled pattern, which all the choices and prompts of a request share. All are in seconds."""

    debt: float = 0
    token_cost: float = 0  # of late
    booked: float = 0  # for the coming step


class ConstraintBudget:
    """Charges each constraint its processor time, and pays that off with a share of each step.

    It decides only when a request runs, never what it gives. Constraints that have nobody to slow down never wait.
    """

    def __init__(self, clock: Callable[[], float] = time.thread_time) -> None:
        self._clock = clock
        self._accounts: dict[object, _Account] = {}
        self._unpaid = _Account()  # what ended requests left to the next, or a client could start afresh for ever
        self._allowance = GRACE_SECONDS

    def begin_step(self, running: Collection[RequestState]) -> None:
        constraints = {state.request.constraint for state in running}
        for ended in self._accounts.keys() - constraints:
            self._unpaid.debt += self._accounts.pop(ended).debt
        if not running:
            self._unpaid.debt = 0
        accounts = [self._account(each) for each in constraints if each]
        forgiven = 0 if None in constraints else min((account.debt for account in accounts), default=0)
        for account in accounts:
            account.debt -= forgiven
            account.booked = 0

    def book(self, state: RequestState) -> bool:
        """Set time aside for one more token of a request in the coming step, if its constraint has any left."""
        if not state.request.constraint:
            return True
        account = self._account(state.request.constraint)
        if account.debt + account.booked > self._allowance:
            return False
        account.booked += account.token_cost
        return True

    def is_spent(self, state: RequestState) -> bool:
        """Whether a request's constraint has taken so much longer than it booked that it must stop for this step."""
        return self._account(state.request.constraint).debt > 2 * self._allowance

    @contextmanager
    def charging(self, state: RequestState) -> Iterator[None]:
        """Charge a block's time to a request's constraint, if it has one."""
        if not state.request.constraint:
            yield
            return
        account, generated, start = self._account(state.request.constraint), state.generated, self._clock()
        try:
            yield
        finally:
            seconds = self._clock() - start
            account.debt += seconds
            if state.generated > generated:
                account.token_cost = seconds / (state.generated - generated)

    def pay(self, model_seconds: float) -> None:
        """Divide a step's share equally between the debts. What a small one doesn't need goes to the others."""
        left = SHARE * model_seconds
        self._allowance = GRACE_SECONDS + left
        accounts = sorted([self._unpaid, *self._accounts.values()], key=lambda account: account.debt)
        for index, account in enumerate(accounts):
            paid = min(account.debt, left / (len(accounts) - index))
            account.debt -= paid
            left -= paid

    def _account(self, constraint: object) -> _Account:
        if constraint not in self._accounts:
            self._accounts[constraint], self._unpaid = self._unpaid, _Account()
        return self._accounts[constraint]
