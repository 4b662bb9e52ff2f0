"""Runs a chat template in Jinja's sandbox, within limits of time and memory. Importing this imports Jinja.

Jinja's sandbox keeps a template from Python's objects, but not from `"a" * 10**10`. So each operation that makes a
value is costed before it runs, and its result is counted against the rendering's budget.
"""

import functools
import json
import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn, TypeVar

from jinja2 import Template, TemplateError, ext, nodes, parser, runtime, sandbox, utils, visitor

from npgpt.errors import BadCheckpoint, InvalidRequest

T = TypeVar("T")

MAX_TEMPLATE_CHARACTERS = 200_000
MAX_SECONDS = 2.0  # of this thread's processor time, so a busy machine doesn't fail a good template
MAX_CHARACTERS = 16_000_000  # of the output, or of any value on the way

_BASE_CHARACTERS, _GROWTH = 4_000_000, 64  # below that limit, a value may have this many, and so many times the input
_HELD_VALUES = 8  # of the largest size, that may be in memory at once
_ITEM = 32  # what a place in a list or a dict counts as
_SMALL = 256  # characters: such a text isn't worth keeping track of
_MAX_BITS = 4096  # of a number

# The filters and methods whose time and result are in proportion to their arguments.
_LINEAR = frozenset(
    """abs attr capitalize casefold count d default dictsort e endswith escape find first float from get groupby index
    int isalnum isalpha isdigit islower isspace isupper items keys last length list lower map max min partition reject
    rejectattr removeprefix removesuffix reverse rfind rpartition rsplit safe select selectattr sort split splitlines
    startswith string title truncate unique upper values""".split()  # noqa: SIM905
)


class _Budget:
    """What one rendering may still spend."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._deadline = time.thread_time() + MAX_SECONDS
        self._sizes: dict[int, tuple[object, int]] = {}  # of containers, by id
        self._made: dict[int, tuple[object, int]] = {}  # the values that may be alive
        self._held = 0
        self._limit = min(MAX_CHARACTERS, _BASE_CHARACTERS + _GROWTH * self.size(variables))

    def size(self, value: object) -> int:
        """About the characters of a value, written out. What it holds twice counts twice."""
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3 + 1
        if not isinstance(value, Collection) or isinstance(value, range | runtime.Undefined):
            return _ITEM
        if id(value) not in self._sizes:
            items = [*value, *value.values()] if isinstance(value, Mapping) else value
            self._sizes[id(value)] = value, _ITEM * len(value) + sum(map(self.size, items))
        return self._sizes[id(value)][1]

    def allow(self, characters: int) -> None:
        if characters > self._limit:
            raise InvalidRequest(
                f"the chat template makes a value of more than its limit of {self._limit:,} characters"
            )
        if time.thread_time() > self._deadline:
            raise InvalidRequest(f"the chat template ran for more than its limit of {MAX_SECONDS:g} seconds")

    def keep(self, value: T, size: int | None = None) -> T:
        """Count a new value."""
        size = self.size(value) if size is None else size
        self.allow(size)
        if isinstance(value, int) and value.bit_length() > _MAX_BITS:
            raise InvalidRequest(f"the chat template makes a number of more than its limit of {_MAX_BITS:,} bits")
        if size > _SMALL:
            self._made[id(value)] = value, size
            self._held += size
            if self._held > 2 * _HELD_VALUES * self._limit:
                self._forget_dead()
        return value

    def add(self, left: Any, right: Any) -> Any:
        """A list that grows by an item a turn is not measured again each time."""
        self.allow(size := self.size(left) + self.size(right))
        if isinstance(result := left + right, list):
            self._sizes[id(result)] = result, size
        return self.keep(result)

    def _forget_dead(self) -> None:
        """Let go of the values that only this budget refers to."""
        self._sizes.clear()
        entries = [*self._made.values(), (object(), 0)]
        *references, unused = (sys.getrefcount(entry[0]) for entry in entries)
        self._made = {id(entry[0]): entry for entry, count in zip(entries, references, strict=False) if count > unused}
        self._held = sum(size for _, size in self._made.values())
        if self._held > (limit := _HELD_VALUES * self._limit):
            raise InvalidRequest(f"the chat template holds more than its limit of {limit:,} characters at once")


_budget: ContextVar[_Budget] = ContextVar("budget")  # unset while compiling, which stops Jinja from folding constants


def _cost(name: str, arguments: Sequence[Any]) -> int:
    """An upper bound on the characters that a filter or a method makes, or reads. Its subject is the first argument."""
    size = _budget.get().size
    subject, *rest = arguments
    others = sum(map(size, rest))
    widths = sum(abs(each) for each in rest if isinstance(each, int))
    match name:
        case "strip" | "lstrip" | "rstrip" | "trim":
            return size(subject) * (others // _ITEM + 1)
        case "replace" if isinstance(subject, str) and rest and isinstance(rest[0], str):
            return len(subject) + subject.count(rest[0]) * others
        case "join":  # the method has its separator first, and the filter second
            return max(_length(subject) * others, size(subject) * sum(map(_length, rest)))
        case "indent" if isinstance(subject, str):
            return len(subject) + (len(subject.splitlines()) + 1) * (others + widths)
        case "format" | "format_map" if isinstance(subject, str):
            widths = sum(int(digits[:20]) for digits in re.findall(r"\d+", subject))
            if re.search(r"\*|:[^}]*\{", subject):  # a width is among the arguments
                widths += sum(int(digits[:20]) for digits in re.findall(r"\d+", str(rest)))
            return len(subject) + (subject.count("%") + subject.count("{")) * others + widths * (len(rest) + 1)
        case "tojson":  # it counts its own output
            return others + widths
        case "sum":
            return size(subject) * (
                1 if all(isinstance(each, int | float | str) for each in rest) else _length(subject)
            )
    return (size(subject) + others + widths) ** 2


def _length(value: object) -> int:
    return len(value) if isinstance(value, Collection) else 1


def _listed(value: Any) -> Any:
    """An iterator's items, so that they can be measured. `loop` is an iterator too."""
    return list(value) if isinstance(value, Iterator) and not isinstance(value, runtime.LoopContext) else value


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # such a filter first gets Jinja's context

    @functools.wraps(function)
    def bounded(*arguments: Any, **keywords: Any) -> Any:
        budget = _budget.get()
        if name not in _LINEAR:
            arguments = tuple(map(_listed, arguments))
            budget.allow(_cost(name, [*arguments[skipped:], *keywords.values()]))
        return budget.keep(function(*arguments, **keywords))

    return bounded


def _of_numbers(test: Any) -> Callable[..., bool]:
    """These tests use `%`, which would format a text. A text has no unary plus."""
    return lambda value, *rest: test(+value, *rest)


def _concat(pieces: Iterable[object]) -> str:
    budget, texts, length = _budget.get(), [], 0
    for piece in pieces:
        texts.append(str(piece))
        length += len(texts[-1])
        budget.allow(length)
    return budget.keep("".join(texts))


class _Environment(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "-", "*", "**", "%"})
    concat = staticmethod(_concat)

    def call_binop(self, context: runtime.Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "+":
            return budget.add(left, right)
        if operator == "*":
            for repeated, times in (left, right), (right, left):
                if isinstance(repeated, Sequence) and isinstance(times, int):
                    budget.allow(budget.size(repeated) * times)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int) and right > 0:
            budget.allow((left.bit_length() * right) ** 2 // 4)
        elif operator == "%" and isinstance(left, str | bytes):
            budget.allow(_cost("format", [str(left), *(right if isinstance(right, tuple) else [right])]))
        return budget.keep(super().call_binop(context, operator, left, right))

    def call(self, context: runtime.Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        budget, arguments = _budget.get(), tuple(map(_listed, arguments))
        given = [*arguments, *(value for key, value in keywords.items() if key not in ("_loop_vars", "_block_vars"))]
        budget.allow(sum(map(budget.size, given)))  # a macro may keep them all, as `varargs`
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        subject = getattr(method, "__self__", None)
        if isinstance(subject, int | Collection | type) and method.__name__ not in _LINEAR:
            budget.allow(_cost(method.__name__, [subject, *given]))
        return budget.keep(super().call(context, function, *arguments, **keywords))


class _Counted(visitor.NodeTransformer):
    """Passes through the budget each value that the environment's hooks don't see, and each turn of a loop."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **keywords: Any) -> Any:
        super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_filtered("_keep", nodes.Const(0))))
        elif isinstance(node, nodes.Concat):
            return _filtered("_concat", nodes.List(node.nodes))
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _filtered("_keep_slice", node)
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Compare | nodes.Test) or (
            isinstance(node, nodes.Tuple) and node.ctx == "load"
        ):
            return _filtered("_keep", node)
        return node


def _filtered(name: str, node: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None)


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only holds them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(utils.Namespace):
    def __repr__(self) -> str:
        """It can change after it has been measured, so its contents are never written out."""
        return "<Namespace>"


def compile_template(source: str) -> Callable[[Mapping[str, Any]], str]:
    """Compile a template into a function of its variables, with transformers' settings, filters and functions."""
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise BadCheckpoint(f"the chat template is longer than the limit of {MAX_TEMPLATE_CHARACTERS:,} characters")
    environment = _Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_Generation, ext.loopcontrols],
        optimized=False,
        finalize=lambda value: _budget.get().keep(str(value)),
    )
    filters = environment.filters | {"tojson": _to_json}
    environment.filters = {name: _bounded_filter(name, function) for name, function in filters.items()} | {
        "_keep": lambda value: _budget.get().keep(value),
        "_keep_slice": lambda value: _budget.get().keep(value, sys.getsizeof(value) // 4),
        "_concat": _concat,
    }
    environment.globals |= {"raise_exception": _raise, "strftime_now": _strftime_now, "namespace": _Namespace}
    del environment.globals["lipsum"]
    environment.tests |= {name: _of_numbers(environment.tests[name]) for name in ("odd", "even", "divisibleby")}
    try:
        tree = _Counted().visit(environment.parse(source))
        return functools.partial(_render, environment.from_string(tree.set_lineno(1).set_environment(environment)))
    except (TemplateError, SyntaxError, RecursionError, ValueError) as error:
        raise BadCheckpoint(f"the model's chat template is not valid: {error!s:.200}") from error


def _render(template: Template, variables: Mapping[str, Any]) -> str:
    token = _budget.set(_Budget(variables))
    try:
        return template.render(variables)
    except InvalidRequest:
        raise
    except Exception as error:  # a template can cause any error that Python's operators can
        raise InvalidRequest(f"the model's chat template failed: {type(error).__name__}: {error!s:.200}") from error
    finally:
        _budget.reset(token)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Write JSON as transformers' `tojson` does: with no HTML escapes, and keys in their own order."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if _budget.get().size([indent, separators]) < _SMALL and indent is None:
        return encoder.encode(value)
    return _concat(encoder.iterencode(value))


def _raise(message: Any) -> NoReturn:
    raise InvalidRequest(f"the model's chat template refuses these messages: {message!s:.300}")


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern[:_SMALL])
