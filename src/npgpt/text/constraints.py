"""Holds generated text to a JSON Schema, a regular expression or a tool's parameters, through llguidance."""

import functools
import json
import time
from array import array
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npgpt.errors import BadCheckpoint, InvalidRequest, import_extra
from npgpt.system.caching import cached_property
from npgpt.text.arguments_grammar import ArgumentsGrammar
from npgpt.text.matchers import (
    LIMITS,
    SchemaMasks,
    explained,
    new_matcher,
    refuse_if_failed,
    refusing,
    schema_grammar,
    summary,
)
from npgpt.text.notation import JSON, XML
from npgpt.text.number_limit import TAIL_BYTES, NumberLimit
from npgpt.text.reply_grammar import ReplyGrammar
from npgpt.text.reply_parser import ReplyFormat, ReplyParser
from npgpt.text.schema_check import SchemaCheck
from npgpt.text.schemas import Schema, schema_text, unwrapped
from npgpt.text.tokenizer import Tokenizer, check_text
from npgpt.text.tools import NO_TOOLS, Tools

MAX_PATTERN_CHARACTERS = 200_000
_FORCED_AHEAD = 64  # tokens
_SCHEMA = "the JSON Schema"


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
        if tokenizer is None:
            raise InvalidRequest("json_schema, regex and tools need a tokenizer, and this model's folder has none")
        self.size = logits_size
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        self._markers = markers

    def compile(self, reply_format: ReplyFormat | None = None, tools: Tools = NO_TOOLS, **pattern: Any) -> "Grammar":
        return Grammar(self, reply_format, tools, **pattern)

    @cached_property
    def number_limit(self) -> NumberLimit:
        return NumberLimit([self.vocabulary.decode_bytes([token]) for token in range(self.size)], self._end_ids)

    @cached_property
    def special(self) -> dict[str, int]:
        """The tokens that llguidance takes for special, by their text, but for those that end a reply."""
        ids = filter(self.vocabulary.is_special_token, range(self._tokenizer.vocab_size))
        return {self._tokenizer.decode([token]): token for token in ids if token not in self._end_ids}

    @cached_property
    def vocabulary(self) -> Any:
        """llguidance's index of the tokens."""
        tokenizer = self._tokenizer
        size = max(self.size, tokenizer.vocab_size)
        end_ids = [token for token in self._end_ids if token < size] or None
        index = functools.partial(import_extra("llguidance", "json").LLTokenizer, n_vocab=size, eos_token=end_ids)
        # llguidance takes any added token like <b> for special.
        tags = {token for text, token in tokenizer.bracketed_tokens.items() if text[0] + text[-1] == "<>"}
        plain = tags.difference(tokenizer.special_tokens.values(), self._markers)
        encode = tokenizer.encode_continuation
        if not (self.index_in_steps and end_ids and tokenizer.has_bytes):
            try:
                whole = index(tokenizer.definition)
            except ValueError as error:
                raise BadCheckpoint(f"llguidance can't use this model's tokenizer: {summary(str(error))}") from error
            if plain.issubset(whole.eos_tokens):
                return whole
            encode, end_ids = whole.tokenize_str, whole.eos_tokens
        textless = {token for token in range(size) if not tokenizer.token_bytes(token)}
        special = {*tokenizer.special_tokens.values(), *tags, *textless} - plain.difference(end_ids)
        wrapper = functools.partial(encode)  # as llguidance's `TokenizerWrapper`, but with no Python around `encode`
        vars(wrapper).update(
            is_tokenizer_wrapper=True,
            tokens=[tokenizer.token_bytes(token) or b"<[%d]>" % token for token in range(size)],
            special_token_ids=sorted(special),
            eos_token_id=end_ids[0],
            bos_token_id=None,
        )
        bare = index(wrapper, slices=[])
        time.sleep(0.001)  # other threads get the GIL
        return bare.with_slices(bare.general_slices())


class Grammar:
    """A reply's reasoning and calls, and a schema or a regex for its text, compiled.

    All copies of `start` share one lexer, which makes its states as texts reach them.
    """

    def __init__(
        self,
        model: Constraints,
        reply_format: ReplyFormat | None,
        tools: Tools,
        json_schema: Schema | None = None,
        regex: str | None = None,
    ) -> None:
        if json_schema is not None and regex is not None:
            raise InvalidRequest("give either json_schema or regex, not both")
        self.model = model
        self.reply_format = reply_format or ReplyFormat()
        self.checks: dict[str | None, SchemaCheck] = {}  # of what no mask enforces: by tool, and None for the text
        self._masks = SchemaMasks()
        patterns = {}  # by what a message calls them
        if json_schema is not None:
            patterns[_SCHEMA] = self._schema_grammar(json_schema)
        elif regex is not None:
            check_text(regex, "the regex", MAX_PATTERN_CHARACTERS)
            patterns["the regex"] = import_extra("llguidance", "json").LLMatcher.grammar_from_regex(regex)
        self._what = " with ".join(["the tools", *patterns] if tools.schemas else patterns)
        self._parts = [{"lark_grammar": self._reply_rules(tools, bool(patterns))}] if reply_format else []
        self._parts += [json.loads(each)["grammars"][0] | {"name": "pattern"} for each in patterns.values()]
        self.limit_number = None
        if tools.schemas or json_schema is not None:
            texts = self._patterned_texts(tools)
            self.limit_number = functools.partial(
                model.number_limit.narrow, may_be_last=_SCHEMA in patterns, texts=texts
            )
        self.compile()
        self.start.compute_bitmask()  # often the slowest, and here it is outside the shared step
        self.forced = _forced(self.start, model.vocabulary)
        refuse_if_failed(self._what, self.start)

    def compile(self) -> None:
        vocabulary = self.model.vocabulary
        with refusing(self._what):
            self.start = refuse_if_failed(self._what, new_matcher(json.dumps({"grammars": self._parts}), vocabulary))

    def matcher(self) -> "GrammarMatcher":
        return GrammarMatcher(self)

    def _schema_grammar(self, given: Schema) -> str:
        check_text(text := schema_text(given), _SCHEMA, MAX_PATTERN_CHARACTERS)
        with refusing(_SCHEMA):
            schema, strict = unwrapped(json.loads(text))
            masked, enforced = self._masks.masked(_SCHEMA, schema, strict)
            if not enforced:
                self.checks[None] = SchemaCheck(_SCHEMA, schema)
            return schema_grammar(masked, lenient=True)

    def _reply_rules(self, tools: Tools, has_pattern: bool) -> str:
        text = json.dumps(tools.schemas, ensure_ascii=False)
        check_text(text, "the JSON of the tools' parameters", MAX_PATTERN_CHARACTERS)
        calls, special = self.reply_format.calls, self.model.special
        writer = ArgumentsGrammar(calls.notation if calls else JSON, special, self.model.vocabulary)
        names = {tool: f"tool_{index}" for index, tool in enumerate(tools.schemas)}
        rules = [ReplyGrammar(self.reply_format, special).write(tools, names, "@pattern" if has_pattern else None)]
        for tool, name in names.items():
            what, schema = f"the parameters of {tool!r}", tools.schemas[tool]
            masked, enforced = self._masks.masked(what, schema, tool in tools.strict)
            written, exact = writer.write(masked, name)
            rules += written
            if not (enforced and exact):
                self.checks[tool] = SchemaCheck(what, schema)
        return "\n".join(rules)

    def _patterned_texts(self, tools: Tools) -> tuple[bytes, ...]:
        """Return what comes before each value that has a `pattern` and no quotes: its digits may look like a number."""
        if not (calls := self.reply_format.calls) or calls.notation != XML:
            return ()
        listed = (member for schema in tools.schemas.values() for member in schema.get("properties", {}).items())
        keys = (XML.keys(key)[0] for key, value in listed if '"pattern"' in json.dumps(value))
        return tuple((XML.before_key + key + XML.after_key).encode() for key in keys)


class GrammarMatcher:
    """The state of one generation: `mask` its logits, choose a token, `accept` it, until `done`."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._vocabulary = grammar.model.vocabulary
        self._size = grammar.model.size
        self._tokens = array("i")
        self._forced = grammar.forced  # kept, since llguidance would encode all the rest of them again for each
        self._compiled_at: int | None = None  # how many tokens it had when it last compiled the grammar itself

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Set the logit of each token that can't come next to minus infinity."""
        if self._forced:
            allowed = np.arange(self._size) == self._forced[0]
        else:
            bits = np.frombuffer(self._ask(lambda matcher: matcher.compute_bitmask()), np.uint8)
            allowed = np.unpackbits(bits, count=self._size, bitorder="little").view(bool)
            if self._grammar.limit_number:
                tail = self._vocabulary.decode_bytes(self._tokens[-TAIL_BYTES:].tolist())
                self._grammar.limit_number(allowed, tail[-TAIL_BYTES:])
        logits[~allowed] = -np.inf

    def accept(self, token: int) -> None:
        self._ask(lambda matcher: matcher.consume_token(token))
        self._tokens.append(token)
        self._forced = self._forced[1:] or self._ask(lambda matcher: _forced(matcher, self._vocabulary))

    def forced_tokens(self) -> list[int]:
        """Return the first of the usual tokens of the text that must come next, if any must."""
        return [token for token in self._forced[:_FORCED_AHEAD] if token < self._size]

    def finish(self) -> None:
        """Raise if a complete value breaks a part of its schema that no mask enforces."""
        checks, reply_format = self._grammar.checks, self._grammar.reply_format
        has_calls = bool(self._matcher.get_captures())
        if not checks and (has_calls or not reply_format.calls):
            return
        reply = ReplyParser(reply_format).finish(self._vocabulary.decode_str(self._tokens.tolist()))
        if reply.tool_calls and not has_calls:
            raise InvalidRequest("the output matches its pattern, but reads as a tool call; bar that in the pattern")
        for call in reply.call_deltas[: len(reply.tool_calls)]:
            if call.name in checks:
                checks[call.name](call.arguments)
        if None in checks and not has_calls and self._matcher.is_accepting():
            checks[None](reply.text)

    @property
    def done(self) -> bool:
        """Whether the text is complete, and nothing could follow it."""
        return self._matcher.is_stopped()

    @cached_property
    def _matcher(self) -> Any:
        """llguidance's matcher, a copy of `_start` that has read the tokens so far."""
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


def _forced(matcher: Any, vocabulary: Any) -> memoryview:
    """Return the tokens that must come next. Text that spells a special token gets ordinary ones."""
    tokens = [] if matcher.is_stopped() else matcher.compute_ff_tokens()
    if any(map(vocabulary.is_special_token, tokens)):
        valid = matcher.validate_tokens(tokens)
        tokens = tokens[:valid] or vocabulary.greedy_tokenize(vocabulary.decode_str(tokens[:1]))
    return memoryview(array("i", tokens))
