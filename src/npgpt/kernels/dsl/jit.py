"""How kernels are declared to Numba: the options, the pointer and vector types, and operations written in LLVM IR."""

from collections import namedtuple
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast

from llvmlite import ir
from numba import cfunc, njit, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from npgpt.kernels.calls import FloatRows
from npgpt.weights.format import PANEL

# In kernels, these name values whose types only Numba knows.
Lanes: TypeAlias = Any
Pointer: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

i8, i16, i32, i64, f32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
# Nothing raises or allocates. There is no fastmath, so sums keep their order.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_PART_OPTIONS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def lanes_of(lane: ir.Type, count: int = PANEL) -> ir.VectorType:
    return ir.VectorType(lane, count)


class VectorType(types.Type):
    """Sixteen lanes, held in as many registers as the instruction set needs."""

    def __init__(self, lane: ir.Type) -> None:
        self.llvm = lanes_of(lane)
        super().__init__(f"Vector({lane})")


FLOATS, INTS, INT, FLOAT = VectorType(f32), VectorType(i32), types.int64, types.float32
_ELEMENTS = {  # how an element is stored, and what indexing gives
    "float32": (f32, FLOAT),
    "float16": (i16, None),
    "bfloat16": (i16, None),
    "int8": (i8, INT),
    "int32": (i32, INT),
    "int64": (i64, INT),
    "floats": (FLOATS.llvm, FLOATS),
    "ints": (INTS.llvm, INTS),
}


class PointerType(types.Type):
    def __init__(self, element: str) -> None:
        self.element = element
        self.stored, self.value = _ELEMENTS[element]
        self.llvm = self.stored.as_pointer()
        super().__init__(f"Pointer({element})")


@register_model(VectorType)
@register_model(PointerType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, kind.llvm)


def overload(function: Any, result: Callable[..., Any], emit: Callable[..., Any], *patterns: tuple[Any, ...]) -> None:
    """Let kernels call `function`: `result(*types)` types it, or gives None, and `emit(builder, types, *values)`."""

    class Typing(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, arguments: Any, _: Any) -> Any:
            kinds = [types.unliteral(argument) for argument in arguments]
            kinds = [FLOAT if kind == types.float64 else kind for kind in kinds]
            returned = result(*kinds)
            return None if returned is None else signature(returned, *kinds)

    def lower(context: Any, builder: ir.IRBuilder, typed: Any, values: Any) -> Any:
        value = emit(builder, typed.args, *values)
        return context.get_dummy_value() if typed.return_type is types.void else value

    infer_global(function, types.Function(Typing))
    for pattern in patterns or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *pattern)(lower)


def primitive(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn `emit(builder, *values)` into an operation that kernels can call."""

    def declare(emit: Callable[..., Any]) -> Callable[..., Any]:
        def operation(*values: Any) -> Any:
            raise TypeError("only a kernel can call this")

        overload(operation, lambda *_: result, lambda builder, _, *values: emit(builder, *values))
        return operation

    return declare


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def inline(function: Function) -> Function:
    """A part of a kernel. The compiler inlines it, so its constant arguments stay constants."""
    return cast("Function", njit(function, **_PART_OPTIONS))


def struct_reader(arguments: Any, stored: str = "int8") -> Callable[[Pointer], Any]:
    """An operation that reads one of the tuples in calls.py from memory."""
    kinds: dict[str, Any] = {}
    for name, annotation in arguments.__annotations__.items():
        if annotation in (int, float):
            kinds[name] = INT if annotation is int else FLOAT
        else:
            element = annotation.__metadata__[0]
            kinds[name] = PointerType(stored if element == "stored" else element)
        if annotation is FloatRows:
            kinds[f"{name}_stride"] = INT
    slots = [getattr(kind, "llvm", f32 if kind == FLOAT else i64) for kind in kinds.values()]

    @primitive(types.NamedTuple(kinds.values(), namedtuple(arguments.__name__, kinds)))
    def read(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        places = [builder.bitcast(builder.gep(address, [i64(n)]), slot.as_pointer()) for n, slot in enumerate(slots)]
        return cgutils.make_anonymous_struct(builder, [builder.load(place) for place in places])

    return read


def kernel(arguments: Any, stored: str = "int8") -> Callable[[Callable[..., None]], Callable[[], Any]]:
    """Declare `body(arguments, first, last, part, scratch)` a kernel. Calling the result compiles it."""

    def compiled(body: Callable[..., None]) -> Any:
        read, run = struct_reader(arguments, stored), inline(body)

        def entry(address: Pointer, first: int, last: int, part: int, scratch: Pointer) -> None:
            run(read(address), first, last, part, scratch)

        return cfunc(types.void(PointerType("int64"), INT, INT, INT, PointerType("float32")), **_OPTIONS)(entry)

    return lambda body: partial(compiled, body)
