"""Holds generated text to a JSON Schema, a regular expression or a tool's parameters, through llguidance."""

import functools
import json
import re
from array import array
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npgpt.errors import BadCheckpoint, InvalidRequest, import_extra
from npgpt.system.caching import cached_property
from npgpt.text.arguments_grammar import ArgumentsGrammar
from npgpt.text.notation import JSON
from npgpt.text.number_limit import TAIL_BYTES, NumberLimit
from npgpt.text.reply_grammar import ReplyGrammar
from npgpt.text.reply_parser import ReplyFormat, ReplyParser
from npgpt.text.schema_check import SchemaCheck
from npgpt.text.schemas import Schema, schema_text, simplified, unwrapped
from npgpt.text.tokenizer import Tokenizer, check_text
from npgpt.text.tools import Tools

MAX_PATTERN_CHARACTERS = 200_000

# llguidance's limits, by its names, at its defaults: the value, how its error reads, and what that means to a user.
_LIMITS = {
    "max_items_in_row": (2_000, "items; max is", "alternatives at one place (an optional property makes up to four)"),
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
_FORCED_AHEAD = 64  # tokens


class _Pattern(NamedTuple):
    """A schema or a regex, for a reply's text."""

    what: str  # a message calls it
    grammar: dict[str, Any]
    check: SchemaCheck | None = None  # of what the masks can't enforce


class _Grammar:
    """A compiled pattern. All copies of `start` share one lexer, which makes its states as texts reach them."""

    def __init__(self, what: str, source: str, vocabulary: Any, size: int) -> None:
        self._what, self._source, self.vocabulary, self.size = what, source, vocabulary, size
        self.limit_number: Callable[[NDArray[np.bool_], bytes], None] | None = None
        self.reply_format = ReplyFormat()
        self.text_check: SchemaCheck | None = None
        self.call_checks: dict[str, SchemaCheck] = {}  # by the tool's name
        self.compile()
        self.start.compute_bitmask()  # often the slowest, and here it is outside the shared step
        self.forced = _forced(self.start, vocabulary)
        _refuse_if_failed(what, self.start)

    def compile(self) -> None:
        with _refusing(self._what):
            self.start = _refuse_if_failed(self._what, _new_matcher(self._source, self.vocabulary))


class GrammarMatcher:
    """The state of one generation: `mask` its logits, choose a token, `accept` it, until `done`."""

    def __init__(self, grammar: _Grammar) -> None:
        self._grammar = grammar
        self._tokens = array("i")
        self._forced = grammar.forced  # kept, since llguidance would encode all the rest of them again for each
        self._compiled_at: int | None = None  # how many tokens it had when it last compiled the grammar itself
        self._start: Any = None  # what `_matcher` is a copy of

    def copy(self) -> "GrammarMatcher":
        """Return a matcher in the same state, without compiling the pattern again."""
        copy = GrammarMatcher(self._grammar)
        for token in self._tokens:
            copy.accept(token)
        return copy

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Set the logit of each token that can't come next to minus infinity."""
        grammar = self._grammar
        if self._forced:
            allowed = np.arange(grammar.size) == self._forced[0]
        else:
            bits = np.frombuffer(self._ask(lambda matcher: matcher.compute_bitmask()), np.uint8)
            allowed = np.unpackbits(bits, count=grammar.size, bitorder="little").view(bool)
            if grammar.limit_number:
                tail = grammar.vocabulary.decode_bytes(self._tokens[-TAIL_BYTES:].tolist())
                grammar.limit_number(allowed, tail[-TAIL_BYTES:])
        logits[~allowed] = -np.inf

    def accept(self, token: int) -> None:
        self._ask(lambda matcher: matcher.consume_token(token))
        self._tokens.append(token)
        self._forced = self._forced[1:] or self._ask(lambda matcher: _forced(matcher, self._grammar.vocabulary))

    def forced_tokens(self) -> list[int]:
        """Return the first of the usual tokens of the text that must come next, if any must."""
        return [token for token in self._forced[:_FORCED_AHEAD] if token < self._grammar.size]

    def finish(self) -> None:
        """Raise if a complete value breaks a part of its schema that no mask enforces."""
        grammar = self._grammar
        has_calls = bool(self._matcher.get_captures())
        if not (grammar.call_checks if has_calls else grammar.text_check or grammar.reply_format.calls):
            return
        reply = ReplyParser(grammar.reply_format).finish(grammar.vocabulary.decode_str(self._tokens.tolist()))
        if has_calls:
            for call in reply.call_deltas[: len(reply.tool_calls)]:
                if check := grammar.call_checks.get(call.name):
                    check(call.arguments)
            return
        if reply.tool_calls:
            raise InvalidRequest("the output matches its pattern, but reads as a tool call; bar that in the pattern")
        if grammar.text_check and self._matcher.is_accepting():
            grammar.text_check(reply.text)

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

    def _ask(self, question: Callable[[Any], Any]) -> Any:
        """Use `_matcher`. If the shared lexer is full, move to a new one, so that no text fails because of others."""
        while True:
            answer = question(self._matcher)
            if not self._matcher.is_error():
                return answer
            error = self._matcher.get_error()
            if _LIMITS["max_lexer_states"][1] not in _summary(error) or self._compiled_at == len(self._tokens):
                raise InvalidRequest(f"the output can't be held to its pattern: {_explained(error)}")
            if self._start is self._grammar.start:
                self._grammar.compile()
                self._compiled_at = len(self._tokens)
            del self._matcher


class Constraints:
    """Makes the constraints of one model. Its vocabulary is indexed when the first is asked for.

    `markers` are the added tokens that give a chat its structure. Any other that is not special is text.
    """

    def __init__(
        self, tokenizer: Tokenizer | None, logits_size: int, end_ids: Sequence[int], markers: Collection[int] = ()
    ) -> None:
        self._markers = markers
        self._tokenizer = tokenizer
        self._size = logits_size
        self._end_ids = list(end_ids)

    def start(self, json_schema: Schema | None = None, regex: str | None = None) -> GrammarMatcher:
        """Compile a schema or a regex into a matcher."""
        pattern = _pattern(json_schema, regex)
        grammar = self._compile(pattern.what, [pattern.grammar], json_schema is not None)
        grammar.text_check = pattern.check
        return GrammarMatcher(grammar)

    def start_reply(
        self, reply_format: ReplyFormat, tools: Tools, json_schema: Schema | None = None, regex: str | None = None
    ) -> GrammarMatcher:
        """Compile a matcher for a reply's reasoning and calls. A schema or a regex holds its text."""
        pattern = None if json_schema is None and regex is None else _pattern(json_schema, regex)
        _check_size("the tools' parameters", json.dumps(tools.schemas))
        names = {name: f"tool_{index}" for index, name in enumerate(tools.schemas)}
        notation = reply_format.calls.notation if reply_format.calls else JSON
        vocabulary = None if notation == JSON else self._vocabulary  # for the rules that name special tokens
        writer = ArgumentsGrammar(lambda lark: not _new_matcher(lark, vocabulary).is_error(), notation, self._special)
        rules, checks = _argument_rules(tools, names, writer)
        lark = ReplyGrammar(reply_format, self._special).write(tools, names, "@pattern" if pattern else None)
        grammars = [{"lark_grammar": "\n".join([lark, *rules])}]
        if pattern:
            grammars.append(pattern.grammar | {"name": "pattern"})
        what = " with ".join(["the tools"] * bool(names) + ([pattern.what] if pattern else []))
        grammar = self._compile(what, grammars, json_schema is not None, bool(names))
        grammar.reply_format = reply_format
        grammar.text_check = pattern.check if pattern else None
        grammar.call_checks = checks
        return GrammarMatcher(grammar)

    def _compile(self, what: str, parts: list[dict[str, Any]], has_schema: bool, has_calls: bool = False) -> _Grammar:
        grammar = _Grammar(what, json.dumps({"grammars": parts}), self._vocabulary, self._size)
        if has_schema or has_calls:
            grammar.limit_number = functools.partial(self._number_limit.narrow, may_be_last=has_schema)
        return grammar

    @cached_property
    def _number_limit(self) -> NumberLimit:
        return NumberLimit([self._vocabulary.decode_bytes([token]) for token in range(self._size)], self._end_ids)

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
        end_ids = [token for token in self._end_ids if token < size] or None
        index = functools.partial(import_extra("llguidance", "json").LLTokenizer, n_vocab=size, eos_token=end_ids)
        try:
            vocabulary = index(self._tokenizer.definition)
        except ValueError as error:
            raise BadCheckpoint(f"llguidance can't use this model's tokenizer: {_summary(str(error))}") from error
        # llguidance takes any added token like <b> for special.
        tags = set(filter(vocabulary.is_special_token, self._tokenizer.bracketed_tokens.values()))
        plain = tags.difference(self._tokenizer.special_tokens.values(), self._markers, vocabulary.eos_tokens)
        return index(_with_text_tokens(vocabulary, plain)) if plain else vocabulary


def _with_text_tokens(vocabulary: Any, plain: Collection[int]) -> Any:
    """Describe a vocabulary as llguidance's `TokenizerWrapper` does, but with some special tokens as text.

    That class is not used, since it would call Python from Rust, where Ctrl-C becomes a panic.
    """
    ids = range(vocabulary.vocab_size)
    wrapper = functools.partial(vocabulary.tokenize_str)
    vars(wrapper).update(
        is_tokenizer_wrapper=True,
        tokens=[vocabulary.decode_bytes([token]) for token in ids],
        special_token_ids=[token for token in filter(vocabulary.is_special_token, ids) if token not in plain],
        eos_token_id=vocabulary.eos_token,
        bos_token_id=None,
    )
    return wrapper


def _forced(matcher: Any, vocabulary: Any) -> memoryview:
    """Return the tokens that must come next. Text that spells a special token gets ordinary ones."""
    tokens = [] if matcher.is_stopped() else matcher.compute_ff_tokens()
    if any(map(vocabulary.is_special_token, tokens)):
        valid = matcher.validate_tokens(tokens)
        tokens = tokens[:valid] or vocabulary.greedy_tokenize(vocabulary.decode_str(tokens[:1]))
    return memoryview(array("i", tokens))


def _pattern(json_schema: Schema | None, regex: str | None) -> _Pattern:
    if (json_schema is None) == (regex is None):
        raise InvalidRequest("give either json_schema or regex, not both")
    what, text = ("the regex", regex) if regex is not None else ("the JSON Schema", schema_text(json_schema))
    _check_size(what, text)
    with _refusing(what):
        if regex is not None:
            grammar = import_extra("llguidance", "json").LLMatcher.grammar_from_regex(text)
            return _Pattern(what, json.loads(grammar)["grammars"][0])
        given, strict = unwrapped(json.loads(text))
        schema = simplified(given)
        exact = _is_enforceable(what, schema, strict)
        grammar = json.loads(_schema_grammar(schema, lenient=True))["grammars"][0]
        return _Pattern(what, grammar, None if exact else _schema_check(what, schema))


def _argument_rules(
    tools: Tools, names: Mapping[str, str], writer: ArgumentsGrammar
) -> tuple[list[str], dict[str, SchemaCheck]]:
    """Return the rules for the tools' arguments, under these names, and checks of what they can't enforce."""
    rules, checks = [], {}
    for tool, name in names.items():
        what, schema = f"the parameters of {tool!r}", simplified(tools.schemas[tool])
        with _refusing(what):
            enforceable = _is_enforceable(what, schema, tool in tools.strict)
        written, exact = writer.write(schema, name)
        rules += written
        if not (enforceable and exact):
            checks[tool] = _schema_check(what, schema)
    return rules, checks


def _is_enforceable(what: str, schema: Any, strict: bool) -> bool:
    """Whether masks can enforce all of a schema. Raises if they can't and it is `strict`, or if it is invalid."""
    matcher = _new_matcher(_schema_grammar(schema, lenient=False))
    if not matcher.is_error():
        return True
    _refuse_if_failed(what, matcher if strict else _new_matcher(_schema_grammar(schema, lenient=True)))
    return False


def _schema_grammar(schema: Any, lenient: bool) -> str:
    """A `lenient` grammar ignores the keywords and formats that llguidance lacks, and takes oneOf for anyOf."""
    options = _JSON_LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
    return import_extra("llguidance", "json").LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=options)


def _schema_check(what: str, schema: Any) -> SchemaCheck:
    """Make a check whose regexes llguidance matches: as in the masks, and within the same limits."""

    @functools.cache
    def matcher_of(keyword: str, rule: str) -> Any:
        grammar = _schema_grammar({"type": "string", keyword: rule}, lenient=keyword == "format")
        return _refuse_if_failed(f"the {keyword} {rule!r:.60}", _new_matcher(grammar))

    def matches(keyword: str, rule: str, text: str) -> bool:
        spelling = list(json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f").encode())
        matcher = matcher_of(keyword, rule).deep_copy()
        matched = matcher.validate_tokens(spelling)
        _refuse_if_failed(f"the {keyword} {rule!r:.60}", matcher)
        return matched == len(spelling)

    return SchemaCheck(what, schema, matches)


def _new_matcher(grammar: str, vocabulary: Any = None) -> Any:
    """Return llguidance's matcher, for bytes if there is no vocabulary. A bad grammar leaves it with an error."""
    llguidance = import_extra("llguidance", "json")
    limits = llguidance.LLParserLimits(**{name: limit for name, (limit, _, _) in _LIMITS.items()})
    return llguidance.LLMatcher(vocabulary or _byte_vocabulary(), grammar, log_level=0, limits=limits)


@functools.cache
def _byte_vocabulary() -> Any:
    return import_extra("llguidance", "json").LLTokenizer("byte", slices=[])


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    """Turn the errors of malformed JSON into a refusal."""
    try:
        yield
    except InvalidRequest:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{what} can't be used: {_explained(str(error))}") from error


def _refuse_if_failed(what: str, matcher: Any) -> Any:
    if matcher.is_error():
        raise InvalidRequest(f"{what} can't be used: {_explained(matcher.get_error())}")
    return matcher


def _check_size(what: str, pattern: str) -> None:
    check_text(pattern, what)
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise InvalidRequest(f"{what}: {len(pattern):,} characters, and the limit is {MAX_PATTERN_CHARACTERS:,}")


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
