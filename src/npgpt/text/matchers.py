"""Makes llguidance's matchers within its limits, and words its errors for users."""

import functools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from npgpt.errors import InvalidRequest, import_extra

# llguidance's limits, by its names, at its defaults: the value, how its error reads, and what that means to a user.
LIMITS = {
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


def schema_grammar(schema: Any, lenient: bool) -> str:
    """A `lenient` grammar ignores the keywords and formats that llguidance lacks, and takes oneOf for anyOf."""
    options = _JSON_LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
    return import_extra("llguidance", "json").LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=options)


def new_matcher(grammar: str, vocabulary: Any = None) -> Any:
    """Return llguidance's matcher, for bytes if there is no vocabulary. A bad grammar leaves it with an error."""
    llguidance = import_extra("llguidance", "json")
    limits = llguidance.LLParserLimits(**{name: limit for name, (limit, _, _) in LIMITS.items()})
    return llguidance.LLMatcher(vocabulary or _byte_vocabulary(), grammar, log_level=0, limits=limits)


@functools.cache
def _byte_vocabulary() -> Any:
    return import_extra("llguidance", "json").LLTokenizer("byte", slices=[])


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turn the errors of malformed JSON into a refusal."""
    try:
        yield
    except InvalidRequest:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{what} can't be used: {explained(str(error))}") from error


def refuse_if_failed(what: str, matcher: Any) -> Any:
    if matcher.is_error():
        raise InvalidRequest(f"{what} can't be used: {explained(matcher.get_error())}")
    return matcher


def explained(error: str) -> str:
    """Name the limit that llguidance's message is about, if it is about one."""
    cause = summary(error)
    for limit, words, meaning in (*LIMITS.values(), *_FIXED_LIMITS):
        if re.search(words, cause):
            return f"it is over the limit of {limit:,} {meaning}; simplify it"
    return cause


def summary(error: str) -> str:
    """Cut the dump of its state from llguidance's message, and the copies of a regex, which may hide the cause."""
    cause = re.search(r"^error: (.*)", error, re.MULTILINE)
    return " ".join((cause[1] if cause else error.split("<state>")[0]).split())[:300]
