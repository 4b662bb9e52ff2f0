"""Pickles as plain data.

`pickle.Unpickler` won't do, even with an allow-list: a few bytes make it allocate gigabytes for its memo, or hash a
tuple without end. Here `pickletools` reads the opcodes, and nothing is imported, hashed deeply or given attributes.
"""

import io
import pickletools
from collections.abc import Callable, Mapping
from typing import Any

MAX_OPCODES = 2_000_000

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class BadPickle(Exception):
    """The message completes "the file can't be read: ..."."""


def unpickle(data: io.BytesIO, names: Mapping[str, Any], persistent: Callable[[Any], Any]) -> Any:
    """Read one pickle. `names` has what each allowed "module.name" stands for; only those can be called."""
    try:
        return _run(data, names, persistent)
    except (ValueError, TypeError, IndexError, KeyError, OverflowError) as error:
        raise BadPickle(f"its pickle is damaged or truncated ({error!s:.100})") from error


def _run(data: io.BytesIO, names: Mapping[str, Any], persistent: Callable[[Any], Any]) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    argument: Any

    def pop(count: int) -> tuple[Any, ...]:
        return tuple([stack.pop() for _ in range(count)][::-1])

    for count, (operation, argument, _) in enumerate(pickletools.genops(data)):
        if count == MAX_OPCODES:
            raise BadPickle(f"its pickle has more than {MAX_OPCODES:,} opcodes")
        match opcode := operation.name:
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                marks.append(len(stack))
            case "TUPLE" | "FROZENSET":
                stack.append(pop(len(stack) - marks.pop()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(pop(int(opcode[-1])))
            case "EMPTY_LIST" | "EMPTY_SET":  # a set stays a list, whose items are not hashed
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = pop(1 if opcode == "APPEND" else len(stack) - marks.pop())
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = pop(2 if opcode == "SETITEM" else len(stack) - marks.pop())
                dict.update(stack[-1], zip(map(_key, items[::2]), items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ", 1) if opcode == "GLOBAL" else pop(2)
                if (name := ".".join(parts)[:400]) not in names:
                    raise BadPickle(f"it asks for {name!r}, but npgpt runs no code from a file and builds only tensors")
                stack.append(names[name])
            case "REDUCE" | "NEWOBJ":
                function, arguments = pop(2)
                if type(arguments) is not tuple or len(arguments) > 8:
                    raise TypeError("a call's arguments are no short tuple")
                stack.append(function(*arguments))
            case "BINPERSID":
                stack.append(persistent(stack.pop()))
            case "BUILD" | "POP":  # an object's attributes are dropped
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise BadPickle(f"its pickle has the opcode {opcode}, which a checkpoint does not need")
    return stack.pop()


def _key(key: Any) -> Any:
    """Check a dict's key. Large integers could be chosen so that all their hashes collide."""
    if key is None or type(key) in (str, bool, float) or (type(key) is int and abs(key) < 1 << 60):
        return key
    raise BadPickle(f"its pickle has a dictionary key of type {type(key).__name__}")
