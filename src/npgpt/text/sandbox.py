"""Renders an untrusted Jinja template, with bounds on its time and on the size of what it builds.

Jinja's sandbox keeps a template from Python's objects, but not from looping for a year or asking for a terabyte.
So every loop turn and call looks at the clock, and whatever can make a value grow is sized before it runs.
"""

import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sized
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from npgpt.errors import NpgptError

MAX_SECONDS = 2.0  # of this thread's processor time, so a busy machine doesn't fail a good template
MAX_CHARACTERS = 16_000_000  # of the output, and of any value on the way
MAX_TEMPLATE_CHARACTERS = 200_000
_MAX_BUILT = 16 * MAX_CHARACTERS  # of all values together
_MAX_INTEGER_BITS = 256

# What chat templates use. The rest (center, wordwrap, batch, zfill and so on) can build any size from a small input.
_FILTERS = """abs attr capitalize count d default dictsort e escape first float indent int items join last length list
lower map max min reject rejectattr replace reverse safe select selectattr sort string title trim unique upper format"""
_STRING_METHODS = frozenset(
    """capitalize count endswith find format index isalnum isalpha isdigit islower isspace isupper join lower lstrip
    partition removeprefix removesuffix replace rfind rpartition rsplit rstrip split splitlines startswith strip title
    upper""".split()  # noqa: SIM905
)
_WIDE_FIELD = re.compile(r"%(\([^)]*\))?[-+ #0-9.]{0,8}(\*|\d{4})|:[^{}]{0,8}(\{|\d{4})")


class _Budget:
    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_SECONDS
        self._built = 0

    def spend(self, characters: int = 0) -> None:
        self._built += characters
        if characters > MAX_CHARACTERS or self._built > _MAX_BUILT:
            raise NpgptError(f"the chat template builds more than its limit of {MAX_CHARACTERS:,} characters")
        if time.thread_time() > self._deadline:
            raise NpgptError(f"the chat template ran for more than its limit of {MAX_SECONDS:g} seconds")


_budget: ContextVar[_Budget] = ContextVar("budget")


def compile_template(source: str) -> jinja2.Template:
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise NpgptError(f"the chat template has {len(source):,} characters; the limit is {MAX_TEMPLATE_CHARACTERS:,}")
    environment = _Sandbox()
    try:
        tree = _Metered().visit(environment.parse(source))
        tree.set_environment(environment)
        return environment.from_string(tree)
    except (jinja2.TemplateError, SyntaxError, RecursionError, ValueError) as error:
        raise NpgptError(f"the model's chat template is not valid: {error!s:.200}") from error


def render(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    scope = _budget.set(_Budget())
    try:
        return _Sandbox.concat(template.generate(variables))
    except NpgptError:
        raise
    except Exception as error:  # a template can cause any error that Python's operators can
        raise NpgptError(f"the model's chat template failed: {type(error).__name__}: {error!s:.200}") from error
    finally:
        _budget.reset(scope)


def _size(value: Any, indent: int = 0) -> int:
    """About the length of `value` as text, counted no further than the limit: lists can share their items."""
    total, pending = 0, [(value, 0)]
    while pending and total <= MAX_CHARACTERS:
        item, margin = pending.pop()
        total += margin + (len(item) if isinstance(item, str) else 8)
        if isinstance(item, Namespace):
            item = object.__getattribute__(item, "__dict__")
        if isinstance(item, dict | list | tuple | MappingView):
            _budget.get().spend()
            inner: Any = item.items() if isinstance(item, dict) else item
            pending += [(child, margin + indent) for child in inner]
    return total


def _sized(value: Any) -> Any:
    _budget.get().spend(_size(value))
    return value


def _turns(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.spend()
        yield item


def _check_format(pattern: str, values: Any) -> None:
    if _WIDE_FIELD.search(pattern):
        raise NpgptError("the chat template formats a field wider than 999 characters")
    _budget.get().spend((pattern.count("%") + pattern.count("{")) * (_size(values) + 999))


def _check_growth(name: str, subject: Any, arguments: list[Any]) -> None:
    """Before a method or filter whose result is as large as the product of two of its inputs."""
    if name == "format":
        _check_format(str(subject), arguments)
    elif name == "replace":
        texts = [str(argument) for argument in arguments]
        _budget.get().spend(max(map(str(subject).count, texts[:2]), default=0) * _size(arguments[1:]))
    elif name == "join" and isinstance(subject, Sized):
        _budget.get().spend(len(subject) * _size(arguments))
    elif name == "indent":
        width = max([abs(argument) if isinstance(argument, int) else _size(argument) for argument in (4, *arguments)])
        _budget.get().spend((len(str(subject).splitlines()) + 1) * width)


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some filters its context first

    @functools.wraps(function)
    def metered(*arguments: Any, **keywords: Any) -> Any:
        subject, *rest = arguments[skipped:]
        if name == "join":
            subject = list(_turns(subject))
        if name not in ("length", "count", "first", "last"):
            _sized([subject, rest, keywords])
        _check_growth(name, subject, [*rest, *keywords.values()])
        return function(*arguments[:skipped], subject, *rest, **keywords)

    return metered


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """As in transformers: no HTML escapes, and keys in their own order."""
    margin = indent if isinstance(indent, int) else len(indent or "")
    _budget.get().spend(abs(margin) + _size(value, abs(margin) + sum(map(len, separators or ()))))
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: Any) -> NoReturn:
    raise NpgptError(f"the model's chat template refuses these messages: {message!s:.300}")


def _now(pattern: str) -> str:
    _check_format(pattern, ())
    return datetime.now().strftime(pattern[:200])


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only holds them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Metered(NodeTransformer):
    """Puts the checks where the sandbox has no hook: loops, `~`, slices, and the literals that nest values."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._through("_turns", node.iter)
        elif isinstance(node, nodes.Concat):
            node.nodes = [self._through("_sized", part) for part in node.nodes]
        elif (
            isinstance(node, nodes.List | nodes.Dict)
            or (isinstance(node, nodes.Tuple) and node.ctx == "load")
            or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice))
        ):
            return self._through("_sized", node)
        return node

    @staticmethod
    def _through(name: str, value: Any) -> nodes.Filter:
        return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols], optimized=False)
        self.finalize = jinja2.pass_context(lambda _, value: _sized(value))
        self.filters = {name: _metered_filter(name, self.filters[name]) for name in _FILTERS.split()}
        self.filters |= {"tojson": _to_json, "_turns": _turns, "_sized": _sized}
        del self.globals["lipsum"]
        self.globals |= {"raise_exception": _refuse, "strftime_now": _now}

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Jinja joins the output of every macro and block with this."""
        kept, length = [], 0
        for piece in pieces:
            kept.append(piece)
            length += len(piece)
            if length > MAX_CHARACTERS:
                break
        _budget.get().spend(length)
        return "".join(kept)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, str | int | float):
            return isinstance(obj, str) and attr in _STRING_METHODS
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _budget.get().spend()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(owner := getattr(method, "__self__", None), str):
            values = [*arguments, *(value for key, value in keywords.items() if not key.startswith("_"))]
            if method.__name__ == "join" and arguments:
                arguments = (list(_turns(arguments[0])),)
                _check_growth("join", _sized(arguments[0]), [owner])
            else:
                _check_growth(method.__name__, _sized(owner), _sized(values))
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise NpgptError(f"the chat template computes a number of more than {_MAX_INTEGER_BITS} bits")
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            count, items = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(items, Sized):
                _budget.get().spend(max(count, 0) * _size(items))
        elif operator == "%" and isinstance(left, str):
            _check_format(left, right)
        else:
            _budget.get().spend(_size(left) + _size(right))
        return super().call_binop(context, operator, left, right)
