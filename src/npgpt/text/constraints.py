"""Holds generated text to a JSON Schema or a regular expression, through llguidance."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npgpt.errors import BadCheckpoint, InvalidRequest, import_extra
from npgpt.text.tokenizer import Tokenizer, check_text

MAX_PATTERN_CHARACTERS = 200_000

# Left free, a model may write whitespace without end.
_JSON_LAYOUT = {"whitespace_flexible": False}


class GrammarMatcher:
    """The state of one generation: `mask` its logits, choose a token, `accept` it, until `done`."""

    def __init__(self, matcher: Any, size: int) -> None:
        self._matcher = matcher
        self._size = size

    def copy(self) -> "GrammarMatcher":
        """Return a matcher in the same state, without compiling the pattern again."""
        return GrammarMatcher(self._matcher.deep_copy(), self._size)

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Set the logit of each token that can't come next to minus infinity."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        logits[np.unpackbits(bits, count=self._size, bitorder="little") == 0] = -np.inf

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced_tokens(self) -> list[int]:
        """Return the usual tokens of the text that must come next, if any must."""
        return [token for token in self._matcher.compute_ff_tokens() if token < self._size]

    @property
    def done(self) -> bool:
        """Whether the text is complete, and nothing could follow it."""
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InvalidRequest(f"the output can't be held to its pattern: {_summary(self._matcher.get_error())}")


class Constraints:
    """Makes the constraints of one model. Its vocabulary is indexed when the first is asked for."""

    def __init__(self, tokenizer: Tokenizer | None, logits_size: int, end_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._size = logits_size
        self._end_ids = list(end_ids)

    def start(self, json_schema: Mapping[str, Any] | str | None = None, regex: str | None = None) -> GrammarMatcher:
        """Compile a schema or a regex into a matcher. A schema is a mapping, or its JSON text."""
        if (json_schema is None) == (regex is None):
            raise InvalidRequest("give either json_schema or regex, not both")
        what, pattern = ("the regex", regex) if regex is not None else ("the JSON Schema", _schema_text(json_schema))
        check_text(pattern, what)
        if len(pattern) > MAX_PATTERN_CHARACTERS:
            raise InvalidRequest(f"{what} has {len(pattern):,} characters, and the limit is {MAX_PATTERN_CHARACTERS:,}")
        matchers = import_extra("llguidance", "json").LLMatcher
        try:
            if regex is not None:
                grammar = matchers.grammar_from_regex(pattern)
            else:
                grammar = matchers.grammar_from_json_schema(pattern, overrides=_JSON_LAYOUT)
            matcher = matchers(self._vocabulary, grammar, log_level=0)
        except ValueError as error:
            raise InvalidRequest(f"{what} can't be used: {_summary(str(error))}") from error
        if matcher.is_error():  # llguidance raises nothing for most bad patterns
            raise InvalidRequest(f"{what} can't be used: {_summary(matcher.get_error())}")
        return GrammarMatcher(matcher, self._size)

    @functools.cached_property
    def _vocabulary(self) -> Any:
        if self._tokenizer is None:
            raise InvalidRequest("json_schema and regex need a tokenizer, and this model's folder has none")
        size = max(self._size, self._tokenizer.vocab_size)
        end_ids = [token for token in self._end_ids if token < size]
        try:
            return import_extra("llguidance", "json").LLTokenizer(
                self._tokenizer.definition, n_vocab=size, eos_token=end_ids or None
            )
        except ValueError as error:
            raise BadCheckpoint(f"llguidance can't use this model's tokenizer: {_summary(str(error))}") from error


def _schema_text(schema: object) -> str:
    if isinstance(schema, str):
        return schema
    if not isinstance(schema, Mapping):
        raise InvalidRequest(f"json_schema must be a mapping or JSON text, not {type(schema).__name__}")
    try:
        return json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"the JSON Schema is not JSON: {error!s:.200}") from error


def _summary(error: str) -> str:
    """Cut the dump of its state from llguidance's message."""
    return " ".join(error.split("<state>")[0].split())[:300]
