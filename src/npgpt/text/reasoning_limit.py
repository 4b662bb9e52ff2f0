"""Ends a model's thinking after so many tokens, by having it write the marker that closes it."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from npgpt.system.checks import check_int
from npgpt.text.reply_parser import ReplyFormat, ReplyParser
from npgpt.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from npgpt.text.constraints import GrammarMatcher

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # of UTF-8


def limit_reasoning(
    grammar: "Callable[[], GrammarMatcher] | None", reply_format: ReplyFormat | None, tokenizer: Tokenizer, most: Any
) -> "Callable[[], GrammarMatcher | ReasoningLimit] | None":
    """Add `max_reasoning_tokens` to what makes a request's constraint. A reply that can't reason needs nothing more."""
    most = check_int("max_reasoning_tokens", most, 0)
    if reply_format and reply_format.reasoning:
        return partial(ReasoningLimit, grammar, reply_format, tokenizer, most)
    return grammar


class ReasoningLimit:
    """A constraint around the reply's grammar, if there is one. Its state follows from the accepted tokens alone."""

    def __init__(
        self, grammar: "Callable[[], GrammarMatcher] | None", reply_format: ReplyFormat, tokenizer: Tokenizer, most: int
    ) -> None:
        assert reply_format.reasoning
        self._reasoning, self._tokenizer, self._left = reply_format.reasoning, tokenizer, most
        self._matcher = grammar() if grammar else None
        self._parser, self._decoder = ReplyParser(reply_format), tokenizer.stream(continues=True)
        self._reopening: list[int] = []  # once the thinking has been ended, the token that would begin it again
        self._ending = self._next_ending()

    @property
    def done(self) -> bool:
        return bool(self._matcher and self._matcher.done)

    def mask(self, logits: NDArray[np.float32]) -> None:
        if self._matcher and not self._ending:
            self._matcher.mask(logits)
        forced = self._ending[:1] or (self._continuation(logits) if self._is_over else [])
        logits[self._reopening] = -np.inf
        if forced:  # whatever the sampling settings ban
            logits[:] = np.where(np.arange(len(logits)) == forced[0], 0, -np.inf)

    def accept(self, token: int) -> None:
        if self._matcher:
            self._matcher.accept(token)
        self._left -= self._parser.section == "reasoning"
        self._parser.push(self._decoder.push(token))
        self._ending = self._ending[1:] or self._next_ending()

    def forced_tokens(self) -> list[int]:
        return self._ending or (self._matcher.forced_tokens() if self._matcher else [])

    def finish(self) -> None:
        if self._matcher:
            self._matcher.finish()

    @property
    def _is_over(self) -> bool:
        return self._left <= 0 and self._parser.section == "reasoning"

    def _next_ending(self) -> list[int]:
        """Return the tokens that end the thinking, if it ends here. A grammar knows what follows them."""
        if not self._is_over or (self._decoder.in_character and self._left > -3):
            return []
        reasoning, encode = self._reasoning, self._tokenizer.encode_continuation
        closing = reasoning.closing
        if len(encode(closing)) > 1:
            closing = closing.removeprefix(self._parser.held)
        if self._matcher:
            return encode(closing)
        if not reasoning.headers:
            self._reopening = list(filter(self._tokenizer.is_special, encode(reasoning.opening)[:1]))
        return encode(closing + reasoning.resumption + "".join(reasoning.text_openings[:1]))

    def _continuation(self, logits: NDArray[np.float32]) -> list[int]:
        """Return the likeliest token that only goes on with an incomplete character."""
        for token in np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()].tolist():
            if (spelling := self._tokenizer.token_bytes(token)) and not spelling.strip(_CONTINUATION_BYTES):
                return [token]
        return []
