"""Chooses the next token, in a few passes over the vocabulary and with no sort, and gives log probabilities.

Working row by row keeps the bits the same in any batch. The order is that of transformers: bias, penalties,
temperature, top-k, top-p, min-p.
"""

import math
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from npgpt.engine.request import Constraint, Sampling, TokenLogprob
from npgpt.errors import BadCheckpoint, InvalidRequest
from npgpt.kernels.calls import DRAW_BLOCK, Choice
from npgpt.system.arrays import ceil_div

_BANS = ("no_repeat_ngram_size", "min_tokens", "logits_processor")
_LANES = 512
_64_BITS = 2**64 - 1
_STEP = 0x9E3779B97F4A7C15  # SplitMix64's
_TOKEN_STEP = _STEP << 32 & _64_BITS

Draw = Callable[[np.ndarray, Sequence[Choice]], list[int]]


def argmax(logits: np.ndarray) -> int:
    """The id of the largest logit, which must be finite."""
    return _checked_token(_finite_argmax(logits))


def _finite_argmax(logits: np.ndarray) -> int:
    """The id of the largest logit, or -1 if that is not finite. NumPy takes a NaN for the largest."""
    token = int(logits.argmax())
    return token if math.isfinite(logits[token]) else -1


def log_sum_exp(logits: np.ndarray, scratch: np.ndarray) -> float:
    """log(sum(exp(logits))): a logit minus this is a log probability."""
    peak = logits[argmax(logits)]
    with np.errstate(all="ignore"):
        np.exp(np.subtract(logits, peak, out=scratch), out=scratch)
    return float(peak) + math.log(scratch.sum())


def top_k_ids(logits: np.ndarray, count: int) -> np.ndarray:
    """The ids, in rising order, of the `count` largest logits and of any that tie with the last of them."""
    if count >= len(logits):
        return np.arange(len(logits))
    peaks = logits
    if 2 * count <= _LANES <= len(logits):
        # Fold the row into columns, and take each one's maximum. At least `count` logits reach the count-th largest
        # of those, so only the few that do need a closer look.
        peaks = logits[: len(logits) // _LANES * _LANES].reshape(-1, _LANES).max(axis=0)
    ids = np.flatnonzero(logits >= np.partition(peaks, -count)[-count])
    values = logits[ids]
    return ids[values >= np.partition(values, -count)[-count]]


def token_logprob(logits: np.ndarray, token: int, top: int, scratch: np.ndarray) -> TokenLogprob:
    """The log probability of `token`, and of the `top` likeliest."""
    total, likeliest = log_sum_exp(logits, scratch), []
    if top:
        ids = top_k_ids(logits, top)
        ids = ids[np.argsort(-logits[ids], kind="stable")[:top]]
        likeliest = [(each, logit - total) for each, logit in zip(ids.tolist(), logits[ids].tolist(), strict=True)]
    return TokenLogprob(token, float(logits[token]) - total, likeliest)


def draw_tokens(logits: np.ndarray, choices: Sequence[Choice]) -> list[int]:
    """Each choice's token, or -1 where the largest logit is not finite. kernels/sampling.py does the same."""
    tokens = []
    for choice in choices:
        row = logits[choice.row, : choice.size]
        token = _finite_argmax(row)
        if token >= 0 and choice.scale:
            ids = top_k_ids(row, choice.top_k or len(row))
            token = int(ids[_draw(row[ids] - row[token], choice)])
        tokens.append(token)
    return tokens


def _draw(logits: np.ndarray, choice: Choice) -> int:
    """Draw from all tokens. If top-p or min-p excludes the one drawn, drop it and all no likelier, and go again.

    Only excluded tokens are ever dropped, so the token returned has the filtered distribution exactly. A rejection
    drops half of the excluded mass on average, so there are few. The largest logit must be 0.
    """
    _, _, scale, _, top_p, min_p, key = choice
    weights = np.zeros((ceil_div(len(logits), DRAW_BLOCK), DRAW_BLOCK), np.float32)
    with np.errstate(all="ignore"):
        np.exp(logits * np.float32(scale), out=weights.reshape(-1)[: len(logits)])
    masses = _running_masses(weights)
    total, attempt = masses[-1], 0
    while True:
        attempt += 1
        bits = _mix(key + attempt * _STEP)
        block = _pick(masses, bits >> 32)
        place = _pick(weights[block].cumsum(dtype=np.float64), bits & 0xFFFFFFFF)
        weight = weights[block, place]
        passes_min_p = weight >= min_p  # the likeliest token weighs 1
        if weight == 1 or (passes_min_p and weight > (1 - top_p) * total):
            return block * DRAW_BLOCK + place  # all the others together weigh less than top-p
        weights *= weights > weight
        masses = _running_masses(weights)
        if not masses[-1] or (passes_min_p and masses[-1] < top_p * total):
            return block * DRAW_BLOCK + place


class Scratch:
    """What all samplers of an engine share, since one runs at a time: a row of memory, and a way to `draw`."""

    def __init__(self, vocab: int, draw: Draw = draw_tokens) -> None:
        self.row, self.draw = np.empty(vocab, np.float32), draw


class Sampler:
    """One request's choices. Each depends on the seed, the logits and the earlier tokens, and on nothing else."""

    def __init__(
        self,
        sampling: Sampling,
        seed: int,
        seen: Iterable[int],
        scratch: Scratch,
        vocab_size: int | None = None,
        constraint: Constraint | None = None,
        stop_ids: Collection[int] = (),
    ) -> None:
        self._sampling, self._scratch, self._constraint = sampling, scratch, constraint
        rows = len(scratch.row)  # a head may have more of them than the tokenizer has tokens
        self._vocab_size = min(vocab_size or rows, rows)
        self._key, self._accepted = _mix(seed), 0
        self._ids = array("i", seen)  # and then those accepted
        self._stop_ids = [token for token in stop_ids if token < len(scratch.row)] if sampling.min_tokens else []
        penalises = sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty
        self._penalties = _Penalties(sampling, self._ids, len(scratch.row)) if penalises else None
        bias = sampling.logit_bias
        self._bias = (np.array(list(bias)), np.array(list(bias.values()), np.float32)) if bias else None
        adjusts = penalises or bias or constraint or sampling.no_repeat_ngram_size or sampling.logits_processor
        self._plain_from = math.inf if adjusts else sampling.min_tokens
        scale = min(1 / sampling.temperature, 1e30) if sampling.temperature else 0
        top_k = min(sampling.top_k, self._vocab_size)
        self._settings = self._vocab_size, scale and max(scale, 1e-30), top_k, sampling.top_p, sampling.min_p

    @property
    def plain(self) -> bool:
        """Whether it takes the next logits as they are, so that its `choice` can be drawn with a whole batch's."""
        return self._accepted >= self._plain_from

    def choice(self, row: int, ahead: int = 0) -> Choice:
        return Choice._make((row, *self._settings, (self._key + (self._accepted + ahead) * _TOKEN_STEP) & _64_BITS))

    def choose(self, logits: np.ndarray) -> int:
        row = logits if self.plain else self._adjust(logits)
        return _checked_token(*self._scratch.draw(row[None], [self.choice(0)]))

    def guess(self, logits: np.ndarray, ahead: int) -> tuple[int, float]:
        """The token that a draft model's logits would give `ahead` tokens from now, and its probability there.

        It takes the random numbers that the real choice will, so two models that agree mostly draw the same token.
        """
        row = self._scratch.row
        size = min(len(logits), self._vocab_size)
        row[:size], row[size:] = logits[:size], -math.inf
        self._apply_settings(row)
        token = _checked_token(*self._scratch.draw(row[None], [self.choice(0, ahead)._replace(size=size)]))
        return token, math.exp(float(row[token]) - log_sum_exp(row, row))

    def accept(self, token: int) -> None:
        self._accepted += 1
        self._ids.append(token)
        if self._penalties:
            self._penalties.count(token)
        if self._constraint:
            self._constraint.accept(token)

    def _adjust(self, logits: np.ndarray) -> np.ndarray:
        argmax(logits)  # a mask must not hide NaN
        row = self._scratch.row
        row[:] = logits
        self._apply_settings(row)
        if size := self._sampling.no_repeat_ngram_size:
            row[_repeats(np.array(self._ids), size)] = -math.inf
        if self._accepted < self._sampling.min_tokens:
            row[self._stop_ids] = -math.inf
        if processor := self._sampling.logits_processor:
            row[:] = _checked_logits(processor(self._ids.tolist(), row.copy()), row.shape)
        if self._constraint:
            self._constraint.mask(row)
        if row[: self._vocab_size].max() == -math.inf:
            limits = [name for name in _BANS if getattr(self._sampling, name)]
            if self._constraint:
                limits.append("the schema, regex or healed text")
            raise InvalidRequest(f"no token of this model can go on with the text under {' and '.join(limits)}")
        return row

    def _apply_settings(self, row: np.ndarray) -> None:
        if self._bias:
            row[self._bias[0]] += self._bias[1]
        if self._penalties:
            self._penalties.apply(row)


class _Penalties:
    """The distinct ids seen so far, and how often each was generated."""

    def __init__(self, sampling: Sampling, seen: Iterable[int], vocab: int) -> None:
        self._sampling = sampling
        self._seen = set(seen)
        self._ids = array("q", self._seen)  # the same, as NumPy can read them at once
        self._counts = np.zeros(vocab, np.float32)

    def count(self, token: int) -> None:
        if token not in self._seen:
            self._seen.add(token)
            self._ids.append(token)
        self._counts[token] += 1

    def apply(self, logits: np.ndarray) -> None:
        sampling, ids = self._sampling, np.array(self._ids)
        values = logits[ids]
        if (factor := sampling.repetition_penalty) != 1:
            values = np.where(values < 0, values * factor, values / factor)
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = self._counts[ids]
            values -= sampling.frequency_penalty * counts + sampling.presence_penalty * np.sign(counts)
        logits[ids] = values


def _repeats(ids: np.ndarray, size: int) -> np.ndarray:
    """The tokens that, after `ids`, would make an n-gram that is in it already."""
    if size == 1:
        return ids
    ends = np.flatnonzero(ids[size - 2 : -1] == ids[-1]) + size - 1  # of the n-grams that match so far
    for back in range(2, size):
        if not len(ends):
            break
        ends = ends[ids[ends - back] == ids[-back]]
    return ids[ends]


def _checked_token(token: int) -> int:
    if token < 0:
        raise BadCheckpoint("the model's logits hold NaN or infinity: its weights are damaged; download them again")
    return token


def _checked_logits(result: object, shape: tuple[int, ...]) -> np.ndarray:
    if not isinstance(result, np.ndarray) or result.shape != shape or result.dtype.kind != "f":
        raise InvalidRequest(f"logits_processor must return a NumPy array of {shape[0]} floats")
    if not result.max() <= np.finfo(np.float32).max:
        raise InvalidRequest("logits_processor returned NaN or infinity; only minus infinity is allowed")
    return result


def _running_masses(blocks: np.ndarray) -> np.ndarray:
    return np.einsum("ij->i", blocks).cumsum(dtype=np.float64)  # einsum vectorises this sum, and calls no BLAS


def _pick(masses: np.ndarray, bits: int) -> int:
    """The place that 32 random bits fall in, among running sums. It never has a weight of zero."""
    return int(masses.searchsorted(masses[-1] * (bits / 2**32), "right"))


def _mix(x: int) -> int:
    """SplitMix64's output function. Random numbers are hashes of (seed, token, attempt), so there is no state."""
    x &= _64_BITS
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _64_BITS
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _64_BITS
    return x ^ x >> 31
