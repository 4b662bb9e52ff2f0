"""Makes llguidance's matchers within its limits, and words its errors for users."""

import functools
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

from npgpt.errors import InvalidRequest, import_extra
from npgpt.text.schemas import possible_schemas, simplified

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
MAX_REMAINDERS = 100_000  # that all of a request's `multipleOf`s may make it try: no limit of its own counts them
_LISTS = ("allOf", "anyOf", "oneOf")
_OWN_STEPS = {"multipleOf", "properties", "additionalProperties", "items", "prefixItems", "additionalItems"}
_ANY_STEPS = {*_OWN_STEPS, *_LISTS, "$ref"}  # the keywords that may lead to a `multipleOf`

# Left free, a model may write whitespace without end.
_JSON_LAYOUT = {"whitespace_flexible": False}


class SchemaMasks:
    """Decides how much of each of one request's schemas the masks enforce."""

    def __init__(self) -> None:
        self._remainders = 0

    def masked(self, what: str, schema: Any, strict: bool) -> tuple[Any, bool]:
        """Return a schema for llguidance, and whether that enforces it all. An invalid one is refused."""
        with refusing(what):
            schema = simplified(schema)
            masked = self._without_costly_steps(schema)
            matcher = new_matcher(schema_grammar(masked, lenient=False))
            if matcher.is_error():
                refuse_if_failed(what, matcher if strict else new_matcher(schema_grammar(masked, lenient=True)))
            if strict and masked != schema:
                raise ValueError(
                    f"its multipleOf is over the limit of {MAX_REMAINDERS:,} remainders for a strict schema"
                )
            return masked, masked == schema and not matcher.is_error()

    def _without_costly_steps(self, schema: Any) -> Any:
        masked = json.loads(json.dumps(schema))
        parts = possible_schemas(masked)
        may_join, common = any(map(_joins_schemas, parts)), 1
        for part in parts:
            if isinstance(step := part.get("multipleOf"), int | float) and 0 < abs(step) < 2**32:
                digits = int(f"{Decimal(str(+step)).normalize():f}".replace(".", ""))
                divisor = math.lcm(common if may_join else 1, digits)
                if self._remainders + divisor > MAX_REMAINDERS:
                    del part["multipleOf"]
                else:
                    common = divisor
                    self._remainders += divisor
        return masked


def _joins_schemas(part: dict[str, Any]) -> bool:
    """Whether two steps may meet in one number, even as alternatives: llguidance then tries their common multiple."""
    listed = [each for key in _LISTS if isinstance(part.get(key), list) for each in part[key]]
    sources = [isinstance(each, dict) and not _ANY_STEPS.isdisjoint(each) for each in listed]
    sources += ["$ref" in part, not _OWN_STEPS.isdisjoint(part)]
    return sum(sources) > 1 or "patternProperties" in part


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
