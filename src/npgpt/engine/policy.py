"""Who goes first: whom to admit, whom to preempt, and how prompts share a step's rows.

Each choice gives equal shares to clients, and within a client to its calls. A call is what a caller asked for at once:
the choices of one request, or the prompts of one batch. No choice here changes what any request gives.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import zip_longest

from npgpt.backends.step import MAX_ROWS, MAX_SEQUENCES
from npgpt.engine.sequence import RunningSequence
from npgpt.engine.state import RequestState

PREFILL_BESIDE_DECODING = 64  # rows a step, so that a long prompt slows other streams and doesn't stall them
DEEP = 1024  # slots. Beyond them rows are slower, so a step takes half as many, and a new request waits no longer
OLDEST_SHARE = 4  # a client's oldest prompt gets at least one in this many of that client's rows


class Shares:
    """How many sequences each client, and each call, has running."""

    def __init__(self, running: Collection[RequestState]) -> None:
        self._running = running
        self._clients = Counter(state.request.client for state in running)
        self._calls = Counter(state.call for state in running)

    def of(self, state: RequestState) -> tuple[int, int]:
        """A waiting request with less is admitted sooner, and a running one with more is preempted sooner."""
        return self._clients[state.request.client], self._calls[state.call]

    def victim(self) -> RequestState:
        """The youngest sequence of those who have most."""
        return max(reversed(list(self._running)), key=self.of)

    def victim_for(self, waiting: RequestState) -> RequestState | None:
        """A sequence that should give way to a waiting request: one whose share would still be no smaller."""
        clients, calls = self.of(waiting)
        if max(self._clients.values(), default=0) > clients + 1:
            return self.victim()
        own = [state for state in self._running if state.request.client == waiting.request.client]
        largest = max(reversed(own), key=self.of, default=None)
        return largest if largest and self.of(largest)[1] > calls + 1 else None


def share_rows(prompts: Sequence[RunningSequence], beside_decoding: bool) -> dict[RunningSequence, int]:
    """Divide a step's rows between prompts, which come oldest first. A short one overtakes a long one."""
    deep = any(sequence.filled >= DEEP for sequence in prompts)
    rows = PREFILL_BESIDE_DECODING if beside_decoding else MAX_ROWS // 2 if deep else MAX_ROWS
    of_calls, by_client = Counter[object](), defaultdict[str, list[RunningSequence]](list)
    for sequence in prompts:
        of_calls[sequence.state.call] += sequence.unfilled
        by_client[sequence.state.request.client].append(sequence)
    if short := sum(count for count in of_calls.values() if 2 * count <= rows):  # end the step soon after them
        rows = min(rows, max(PREFILL_BESIDE_DECODING, 2 * short))

    shares = Counter[RunningSequence]()
    clients = sorted(by_client.values(), key=_unfilled)  # what a small one doesn't need goes to the others
    for index, own in enumerate(clients):
        left = granted = min(_unfilled(own), rows // (len(clients) - index))
        shares[own[0]] = min(own[0].unfilled, granted // OLDEST_SHARE)
        left -= shares[own[0]]
        for sequence in sorted(own, key=lambda each: of_calls[each.state.call]):
            more = min(left, sequence.unfilled - shares[sequence])
            shares[sequence] += more
            left -= more
        rows -= granted
    return +shares


def share_whole(sizes: Mapping[RequestState, int], rows: int, turn: int) -> list[RequestState]:
    """Fill a step with requests whose rows can't be divided. Each `turn` another goes first, whatever its size."""
    by_client = defaultdict[str, dict[object, list[RequestState]]](dict)
    for state in sizes:
        by_client[state.request.client].setdefault(state.call, []).append(state)
    clients = [_interleaved(list(calls.values()), turn // len(by_client)) for calls in by_client.values()]
    chosen: list[RequestState] = []
    for state in _interleaved(clients, turn):
        if not chosen or sizes[state] <= rows:
            chosen.append(state)
            rows -= sizes[state]
    return chosen[:MAX_SEQUENCES]


def _interleaved(queues: list[list[RequestState]], turn: int) -> list[RequestState]:
    first = turn % max(1, len(queues))
    return [state for states in zip_longest(*queues[first:], *queues[:first]) for state in states if state]


def _unfilled(sequences: Iterable[RunningSequence]) -> int:
    return sum(sequence.unfilled for sequence in sequences)
