"""Holds generated text to a JSON Schema, a regular expression or a tool's parameters, through llguidance."""

import functools
import json
import time
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npgpt.errors import BadCheckpoint, InvalidRequest, import_extra
from npgpt.system.caching import cached_property
from npgpt.text.arguments_grammar import ArgumentsGrammar
from npgpt.text.matchers import LIMITS, explained, new_matcher, refuse_if_failed, refusing, schema_grammar, summary
from npgpt.text.notation import JSON, Notation
from npgpt.text.number_limit import TAIL_BYTES, NumberLimit
from npgpt.text.reply_grammar import ReplyGrammar
from npgpt.text.reply_parser import ReplyFormat, ReplyParser
from npgpt.text.schema_check import SchemaCheck
from npgpt.text.schemas import Schema, schema_text, simplified, unwrapped
from npgpt.text.tokenizer import Tokenizer, check_text
from npgpt.text.tools import Tools

MAX_PATTERN_CHARACTERS = 200_000
_FORCED_AHEAD = 64  # tokens


class _Pattern(NamedTuple):
    """A schema or a regex, for a reply's text."""

    what: str  # a message calls it
    grammar: dict[str, Any]
    check: SchemaCheck | None = None  # of what the masks can't enforce


@dataclass
class _Grammar:
    """A compiled pattern. All copies of `start` share one lexer, which makes its states as texts reach them."""

    what: str
    parts: list[dict[str, Any]]
    vocabulary: Any
    size: int  # of the logits
    limit_number: Callable[[NDArray[np.bool_], bytes], None] | None
    text_check: SchemaCheck | None
    call_checks: Mapping[str, SchemaCheck] = field(default_factory=dict)  # by the tool's name
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)

    def __post_init__(self) -> None:
        self.compile()
        self.start.compute_bitmask()  # often the slowest, and here it is outside the shared step
        self.forced = _forced(self.start, self.vocabulary)
        refuse_if_failed(self.what, self.start)

    def compile(self) -> None:
        with refusing(self.what):
            self.start = refuse_if_failed(self.what, new_matcher(json.dumps({"grammars": self.parts}), self.vocabulary))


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
            if LIMITS["max_lexer_states"][1] not in summary(error) or self._compiled_at == len(self._tokens):
                raise InvalidRequest(f"the output can't be held to its pattern: {explained(error)}")
            if self._start is self._grammar.start:
                self._grammar.compile()
                self._compiled_at = len(self._tokens)
            del self._matcher


class Constraints:
    """Makes the constraints of one model. Its vocabulary is indexed when the first is asked for.

    `markers` are the added tokens that give a chat its structure. Any other that is not special is text.
    """

    # llguidance holds the GIL for about a second while it reads a large tokenizer. In steps it reads none, but calls
    # Python from Rust, where KeyboardInterrupt becomes a panic: so this is for a program that handles Ctrl-C itself.
    index_in_steps = False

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
        limit = functools.partial(self._number_limit.narrow, may_be_last=True) if json_schema is not None else None
        return GrammarMatcher(
            _Grammar(pattern.what, [pattern.grammar], self._vocabulary, self._size, limit, pattern.check)
        )

    def start_reply(
        self, reply_format: ReplyFormat, tools: Tools, json_schema: Schema | None = None, regex: str | None = None
    ) -> GrammarMatcher:
        """Compile a matcher for a reply's reasoning and calls. A schema or a regex holds its text."""
        pattern = None if json_schema is None and regex is None else _pattern(json_schema, regex)
        check_text(json.dumps(tools.schemas), "the JSON of the tools' parameters", MAX_PATTERN_CHARACTERS)
        names = {name: f"tool_{index}" for index, name in enumerate(tools.schemas)}
        notation = reply_format.calls.notation if reply_format.calls else JSON
        writer = ArgumentsGrammar(notation, self._special, self._vocabulary)
        rules, checks = _argument_rules(tools, names, writer)
        lark = ReplyGrammar(reply_format, self._special).write(tools, names, "@pattern" if pattern else None)
        grammars = [{"lark_grammar": "\n".join([lark, *rules])}]
        if pattern:
            grammars.append(pattern.grammar | {"name": "pattern"})
        what = " with ".join(["the tools"] * bool(names) + ([pattern.what] if pattern else []))
        limit = None
        if names or json_schema is not None:
            texts = _patterned_texts(tools, notation)
            limit = functools.partial(self._number_limit.narrow, may_be_last=json_schema is not None, texts=texts)
        text_check = pattern.check if pattern else None
        return GrammarMatcher(
            _Grammar(what, grammars, self._vocabulary, self._size, limit, text_check, checks, reply_format)
        )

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
        tokenizer = self._tokenizer
        # llguidance takes any added token like <b> for special.
        tags = {token for text, token in tokenizer.bracketed_tokens.items() if text[0] + text[-1] == "<>"}
        plain = tags.difference(tokenizer.special_tokens.values(), self._markers)
        if self.index_in_steps and end_ids and tokenizer.has_bytes:
            textless = {token for token in range(size) if not tokenizer.token_bytes(token)}
            special = {*tokenizer.special_tokens.values(), *tags, *textless} - plain.difference(end_ids)
            spellings = [tokenizer.token_bytes(token) or b"<[%d]>" % token for token in range(size)]
            bare = index(_wrapper(tokenizer.encode_continuation, spellings, special, end_ids[0]), slices=[])
            time.sleep(0.001)  # other threads get the GIL
            return bare.with_slices(bare.general_slices())
        try:
            whole = index(tokenizer.definition)
        except ValueError as error:
            raise BadCheckpoint(f"llguidance can't use this model's tokenizer: {summary(str(error))}") from error
        if not (plain := plain.difference(whole.eos_tokens)):
            return whole
        special = set(filter(whole.is_special_token, range(size))) - plain
        spellings = [whole.decode_bytes([token]) for token in range(size)]
        return index(_wrapper(whole.tokenize_str, spellings, special, whole.eos_token))


def _wrapper(encode: Callable[[str], list[int]], spellings: list[bytes], special: Collection[int], end: int) -> Any:
    """Describe a vocabulary as llguidance's `TokenizerWrapper` does, but with no Python around `encode`."""
    wrapper = functools.partial(encode)
    vars(wrapper).update(
        is_tokenizer_wrapper=True,
        tokens=spellings,
        special_token_ids=sorted(special),
        eos_token_id=end,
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
    check_text(text, what, MAX_PATTERN_CHARACTERS)
    with refusing(what):
        if regex is not None:
            grammar = import_extra("llguidance", "json").LLMatcher.grammar_from_regex(text)
            return _Pattern(what, json.loads(grammar)["grammars"][0])
        given, strict = unwrapped(json.loads(text))
        schema = simplified(given)
        exact = _is_enforceable(what, schema, strict)
        grammar = json.loads(schema_grammar(schema, lenient=True))["grammars"][0]
        return _Pattern(what, grammar, None if exact else SchemaCheck(what, schema))


def _argument_rules(
    tools: Tools, names: Mapping[str, str], writer: ArgumentsGrammar
) -> tuple[list[str], dict[str, SchemaCheck]]:
    """Return the rules for the tools' arguments, under these names, and checks of what they can't enforce."""
    rules, checks = [], {}
    for tool, name in names.items():
        what, schema = f"the parameters of {tool!r}", simplified(tools.schemas[tool])
        with refusing(what):
            enforceable = _is_enforceable(what, schema, tool in tools.strict)
        written, exact = writer.write(schema, name)
        rules += written
        if not (enforceable and exact):
            checks[tool] = SchemaCheck(what, schema)
    return rules, checks


def _patterned_texts(tools: Tools, notation: Notation) -> tuple[bytes, ...]:
    """Return what comes before each value that has a `pattern` and no quotes: its digits may look like a number."""
    if not (notation.members and notation.members.terminator):
        return ()
    listed = (member for schema in tools.schemas.values() for member in schema.get("properties", {}).items())
    keys = (notation.keys(key)[0] for key, value in listed if '"pattern"' in json.dumps(value))
    return tuple((notation.before_key + key + notation.after_key).encode() for key in keys)


def _is_enforceable(what: str, schema: Any, strict: bool) -> bool:
    """Whether masks can enforce all of a schema. Raises if they can't and it is `strict`, or if it is invalid."""
    matcher = new_matcher(schema_grammar(schema, lenient=False))
    if not matcher.is_error():
        return True
    refuse_if_failed(what, matcher if strict else new_matcher(schema_grammar(schema, lenient=True)))
    return False
