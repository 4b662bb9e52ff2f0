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


class BadPickle(ValueError):
    """The message completes "the file can't be read: ..."."""


def unpickle(data: io.BytesIO, names: Mapping[str, Any], persistent: Callable[[Any], Any]) -> Any:
    """Read one pickle. `names` has what each allowed "module.name" stands for; only those can be called."""
    machine = _Machine(names, persistent)
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            if count == MAX_OPCODES:
                raise BadPickle(f"its pickle has more than {MAX_OPCODES:,} opcodes")
            machine.run(opcode.name, argument)
        return machine.stack.pop()
    except BadPickle:
        raise
    except (ValueError, TypeError, IndexError, KeyError, OverflowError) as error:
        raise BadPickle(f"its pickle is damaged or truncated ({error!s:.100})") from error


class _Machine:
    def __init__(self, names: Mapping[str, Any], persistent: Callable[[Any], Any]) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._names, self._persistent = names, persistent

    def run(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE" | "FROZENSET":
                stack.append(self._since_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(self._pop(int(opcode[-1])))
            case "EMPTY_LIST" | "EMPTY_SET":  # a set stays a list, whose items are not hashed
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._since_mark()
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._since_mark()
                dict.update(stack[-1], zip(map(_key, items[::2]), items[1::2], strict=True))
            case "GLOBAL":
                stack.append(self._resolve(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(self._resolve(*self._pop(2)))
            case "REDUCE" | "NEWOBJ":
                function, arguments = self._pop(2)
                if type(arguments) is not tuple or len(arguments) > 8:
                    raise TypeError("a call's arguments are no short tuple")
                stack.append(function(*arguments))
            case "BINPERSID":
                stack.append(self._persistent(stack.pop()))
            case "BUILD" | "POP":  # an object's attributes are dropped
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise BadPickle(f"its pickle has the opcode {opcode}, which a checkpoint does not need")

    def _pop(self, count: int) -> tuple[Any, ...]:
        return tuple([self.stack.pop() for _ in range(count)][::-1])

    def _since_mark(self) -> tuple[Any, ...]:
        return self._pop(len(self.stack) - self._marks.pop())

    def _resolve(self, module: Any, name: Any) -> Any:
        if type(module) is not str or type(name) is not str:
            raise TypeError("a global's name is no string")
        if (full := f"{module:.200}.{name:.200}") not in self._names:
            raise BadPickle(f"it asks for {full!r}, but npgpt runs no code from a file and builds only tensors")
        return self._names[full]


def _key(key: Any) -> Any:
    """Check a dict's key. Large integers could be chosen so that all their hashes collide."""
    if key is None or type(key) in (str, bool, float) or (type(key) is int and abs(key) < 1 << 60):
        return key
    raise BadPickle(f"its pickle has a dictionary key of type {type(key).__name__}")
