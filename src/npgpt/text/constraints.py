"""Holds generated text to a JSON Schema, a regular expression or a tool's parameters, through llguidance."""

import functools
import json
import re
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npgpt.errors import BadCheckpoint, InvalidRequest, import_extra
from npgpt.system.caching import cached_property
from npgpt.system.checks import short_repr
from npgpt.text.replies import ReplyFormat
from npgpt.text.reply_grammar import ReplyGrammar
from npgpt.text.tokenizer import Tokenizer, check_text
from npgpt.text.tools import Tools

Schema = Mapping[str, Any] | str | type  # the last is a pydantic class

MAX_PATTERN_CHARACTERS = 200_000

# llguidance's limits, by its names, at its defaults: the value, how its error reads, and what that means to a user.
_LIMITS = {
    "max_items_in_row": (2_000, "items; max is", "alternatives at one place (an optional property makes four)"),
    "step_max_items": (50_000, "Too many items", "parser steps for one token"),
    "step_lexer_fuel": (200_000, "too many expressions", "lexer steps for one token"),
    "max_lexer_states": (250_000, "too many states", "lexer states"),
    "initial_lexer_fuel": (1_000_000, "initial lexer configuration|fuel exhausted", "lexer steps to compile it"),
    "max_grammar_size": (500_000, "grammar size", "symbols in its grammar"),
}
# And those that can't be set.
_FIXED_LIMITS = (
    (50_000, "schema too large", "subschemas, once allOf and anyOf are multiplied out"),
    (124, "recursion limit exceeded", "levels of nesting"),
)

# Left free, a model may write whitespace without end.
_JSON_LAYOUT = {"whitespace_flexible": False}

# What APIs put around a schema. JSON Schema would ignore an object under these keys, and so allow any JSON.
_WRAPPER_KEYS = ("response_format", "format", "json_schema", "schema", "function", "parameters", "input_schema")
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function")
_SCHEMA_KEYS = frozenset({"properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"})  # in no wrapper


class _Grammar:
    """A compiled pattern. All copies of `start` share one lexer, which makes its states as texts reach them."""

    def __init__(self, compile: Callable[[], Any]) -> None:
        self.compile = compile
        self.start = compile()


class GrammarMatcher:
    """The state of one generation: `mask` its logits, choose a token, `accept` it, until `done`."""

    def __init__(self, grammar: _Grammar, size: int, tokens: Sequence[int] = ()) -> None:
        self._grammar = grammar
        self._size = size
        self._tokens = array("i", tokens)
        self._compiled_at: int | None = None  # how many tokens it had when it last compiled the grammar itself
        self._start: Any = None  # what `_matcher` is a copy of

    def copy(self) -> "GrammarMatcher":
        """Return a matcher in the same state, without compiling the pattern again."""
        return GrammarMatcher(self._grammar, self._size, self._tokens)

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Set the logit of each token that can't come next to minus infinity."""
        bits = self._matcher.compute_bitmask()
        while self._matcher.is_error():
            self._recover()
            bits = self._matcher.compute_bitmask()
        logits[np.unpackbits(np.frombuffer(bits, np.uint8), count=self._size, bitorder="little") == 0] = -np.inf

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._tokens.append(token)
        while self._matcher.is_error():
            self._recover()

    def forced_tokens(self) -> list[int]:
        """Return the usual tokens of the text that must come next, if any must."""
        return [token for token in self._matcher.compute_ff_tokens() if token < self._size]

    def finish(self) -> None:
        """The masks leave nothing to check."""

    @property
    def done(self) -> bool:
        """Whether the text is complete, and nothing could follow it."""
        return self._matcher.is_stopped()

    @cached_property
    def _matcher(self) -> Any:
        """llguidance's, made on first use: a matcher that is only ever copied then keeps no old lexer alive."""
        self._start = self._grammar.start
        matcher = self._start.deep_copy()
        if self._tokens:
            matcher.consume_tokens(self._tokens.tolist())
        return matcher

    def _recover(self) -> None:
        """Move to a new lexer if the shared one is full, so that no text fails because of others. Or else raise."""
        error = self._matcher.get_error()
        if _LIMITS["max_lexer_states"][1] not in _summary(error) or self._compiled_at == len(self._tokens):
            raise InvalidRequest(f"the output can't be held to its pattern: {_explained(error)}")
        if self._start is self._grammar.start:
            self._grammar.start = self._grammar.compile()
            self._compiled_at = len(self._tokens)
        del self._matcher


class Constraints:
    """Makes the constraints of one model. Its vocabulary is indexed when the first is asked for."""

    def __init__(
        self, tokenizer: Tokenizer | None, logits_size: int, end_ids: Sequence[int], markers: Collection[int] = ()
    ) -> None:
        self._markers = markers
        self._tokenizer = tokenizer
        self._size = logits_size
        self._end_ids = list(end_ids)

    def start(self, json_schema: Schema | None = None, regex: str | None = None) -> GrammarMatcher:
        """Compile a schema or a regex into a matcher."""
        return self._matcher(*_pattern(json_schema, regex))

    def start_reply(
        self, reply_format: ReplyFormat, tools: Tools, json_schema: Schema | None = None, regex: str | None = None
    ) -> GrammarMatcher:
        """Compile a matcher for a reply's reasoning and calls. A schema or a regex holds its text."""
        patterns = []
        if json_schema is not None or regex is not None:
            patterns = [json.loads(_pattern(json_schema, regex)[1])["grammars"][0] | {"name": "pattern"}]
        _check_size("the tools' parameters", json.dumps(tools.schemas))
        lark = ReplyGrammar(reply_format, self._special).write(tools, "@pattern" if patterns else None)
        try:
            return self._matcher("the tools", json.dumps({"grammars": [{"lark_grammar": lark}, *patterns]}))
        except InvalidRequest:  # find the part that is at fault, to name it
            for name, schema in tools.schemas.items():
                self._matcher(f"the parameters of {name!r}", _pattern(schema, None)[1])
            if patterns:
                self.start(json_schema, regex)
            raise

    def _matcher(self, what: str, grammar: str) -> GrammarMatcher:
        return GrammarMatcher(_Grammar(functools.partial(self._compile, what, grammar)), self._size)

    def _compile(self, what: str, grammar: str) -> Any:
        llguidance = import_extra("llguidance", "json")
        limits = llguidance.LLParserLimits(**{name: limit for name, (limit, _, _) in _LIMITS.items()})
        try:
            matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        except ValueError as error:
            raise InvalidRequest(f"{what} can't be used: {_explained(str(error))}") from error
        if matcher.is_error():  # llguidance raises nothing for most bad patterns
            raise InvalidRequest(f"{what} can't be used: {_explained(matcher.get_error())}")
        return matcher

    @cached_property
    def _special(self) -> dict[str, int]:
        """The tokens that llguidance takes for special, by their text, but for those that end a reply."""
        is_special, tokenizer = self._vocabulary.is_special_token, self._tokenizer
        assert tokenizer
        ids = set(filter(is_special, range(tokenizer.vocab_size))).difference(self._end_ids)
        return {tokenizer.decode([token]): token for token in sorted(ids)}

    @cached_property
    def _vocabulary(self) -> Any:
        if self._tokenizer is None:
            raise InvalidRequest("json_schema, regex and tools need a tokenizer, and this model's folder has none")
        size = max(self._size, self._tokenizer.vocab_size)
        end_ids = [token for token in self._end_ids if token < size]
        try:
            return import_extra("llguidance", "json").LLTokenizer(
                self._tokenizer.definition, n_vocab=size, eos_token=end_ids or None
            )
        except ValueError as error:
            raise BadCheckpoint(f"llguidance can't use this model's tokenizer: {_summary(str(error))}") from error


def _pattern(json_schema: Schema | None, regex: str | None) -> tuple[str, str]:
    """Return what a message calls the pattern, and its grammar."""
    if (json_schema is None) == (regex is None):
        raise InvalidRequest("give either json_schema or regex, not both")
    what, pattern = ("the regex", regex) if regex is not None else ("the JSON Schema", _schema_text(json_schema))
    _check_size(what, pattern)
    matchers = import_extra("llguidance", "json").LLMatcher
    try:
        if regex is not None:
            return what, matchers.grammar_from_regex(pattern)
        return what, matchers.grammar_from_json_schema(_unwrapped(pattern), overrides=_JSON_LAYOUT)
    except ValueError as error:
        raise InvalidRequest(f"{what} can't be used: {_explained(str(error))}") from error


def _check_size(what: str, pattern: str) -> None:
    check_text(pattern, what)
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise InvalidRequest(f"{what}: {len(pattern):,} characters, and the limit is {MAX_PATTERN_CHARACTERS:,}")


def _schema_text(schema: Any) -> str:
    if isinstance(schema, str):
        return schema
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise InvalidRequest(
            f"json_schema must be a mapping, JSON text or a pydantic class, not {type(schema).__name__}"
        )
    try:
        return json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"the JSON Schema is not JSON: {error!s:.200}") from error


def _unwrapped(text: str) -> str:
    """Take a schema out of a `response_format`, a `{name, schema}` or a function. Other text stays as it is."""
    with suppress(ValueError, RecursionError):  # llguidance will say what is wrong
        given = schema = json.loads(text)
        while isinstance(schema, dict) and schema.get("type") in _WRAPPER_TYPES and _SCHEMA_KEYS.isdisjoint(schema):
            if inner := [schema[key] for key in _WRAPPER_KEYS if isinstance(schema.get(key), dict)]:
                schema = inner[0]
            elif schema.get("type") == "json_object":
                schema = {"type": "object"}
            elif wrong := [key for key in ("json_schema", "schema") if key in schema]:
                raise InvalidRequest(f'"{wrong[0]}" must hold a JSON Schema, not {short_repr(schema[wrong[0]])}')
            else:
                break
        if schema is not given:
            return json.dumps(schema)
    return text


def _explained(error: str) -> str:
    """Name the limit that llguidance's message is about, if it is about one."""
    summary = _summary(error)
    for limit, words, meaning in (*_LIMITS.values(), *_FIXED_LIMITS):
        if re.search(words, summary):
            return f"it is over the limit of {limit:,} {meaning}; simplify it"
    return summary


def _summary(error: str) -> str:
    """Cut the dump of its state from llguidance's message, and the copies of a regex, which may hide the cause."""
    cause = re.search(r"^error: (.*)", error, re.MULTILINE)
    return " ".join((cause[1] if cause else error.split("<state>")[0]).split())[:300]
