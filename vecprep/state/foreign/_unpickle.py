"""Reading a pickle as data: nothing that it names is imported, created or called.

`pickle.Unpickler` with a narrow `find_class` is not enough. A few bytes can still make it allocate
gigabytes or hash for ever, and NumPy's own `__setstate__` trusts what it is given. So the opcodes
are followed here, and objects come out as `PickledObject`s.
"""

import math
import pickletools
import re
from typing import Any

import numpy as np

_NUMPY = ("numpy.core", "numpy._core")
_MULTIARRAY = [f"{core}.{name}" for core in _NUMPY for name in ("multiarray", "_multiarray_umath")]
_SCALAR = [f"{module}.scalar" for module in _MULTIARRAY]
_ARRAY = [f"{module}._reconstruct" for module in _MULTIARRAY]
_ARRAY_FROM_BUFFER = [f"{core}.numeric._frombuffer" for core in _NUMPY]
_RANDOM = [
    "__RandomState_ctor",  # before NumPy 1.17
    "mtrand.RandomState",
    *(f"_pickle.__{kind}_ctor" for kind in ("randomstate", "generator", "bit_generator")),
    *(
        f"{module}.{maker}{kind}SeedSequence"
        for module in ("bit_generator", "_bit_generator")  # the second in NumPy 1.18
        for maker in ("", "__pyx_unpickle_")
        for kind in ("", "Seedless")
    ),
    *("_mt19937.MT19937", "_pcg64.PCG64", "_pcg64.PCG64DXSM", "_philox.Philox", "_sfc64.SFC64"),
]
NUMPY_NAMES = (
    *(*_SCALAR, *_ARRAY, *_ARRAY_FROM_BUFFER, "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.random.{name}" for name in _RANDOM),
)

# What pickles of envs and wrappers call. None is really called; any other call is refused.
_HARMLESS = re.compile(
    r"(builtins|__builtin__)\.(bytearray|bytes|complex|frozenset|x?range|set|slice)"
    r"|collections\.(deque|Counter)|_codecs\.encode|functools\.partial"
    r"|gym\.utils\.seeding\.RandomNumberGenerator\._generator_ctor"
    r"|gymnasium\.vector\.vector_env\.AutoresetMode"
)
_VALUE_OPCODES = re.compile(
    r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)[1248]?"
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_FILLING = ("APPEND", "ADDITEMS", "SETITEM", "BUILD")  # these add to their first operand
MAX_VALUES = 1_000_000
_MAX_DEPTH = 1000  # Python's default recursion limit, so `pickle` writes nothing deeper
_MAX_HASHED = 100_000_000


class RunsCodeError(ValueError):
    """Loading the file in the usual way would call something that is not known to be harmless."""


class OversizedError(ValueError):
    """The file is past the limits within which it can be read in little time and memory."""

    def __str__(self) -> str:
        return super().__str__() or f"it lists over {MAX_VALUES:,} values or thousands of files"


class PickledObject:
    """What a pickle says about one object: its class or maker, the arguments, and its state."""

    name = ""
    args: Any = ()  # None for the class or function itself
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


def check_limits(source: Any, *, hashes_tuples: bool) -> None:
    """Bound the length and nesting of a pickle, or of a stream's next one, and build nothing.

    Torch's reader hashes tuples, and a tuple that holds another twice doubles the time for that.
    """
    stack: list[Any] = []  # None for a mark; for a value, its depth and the items in its hash
    memo: dict[Any, Any] = {}
    hashed = 0
    for count, (opcode, argument, _) in enumerate(pickletools.genops(source)):
        if count >= MAX_VALUES:
            raise OversizedError
        if opcode.name == "MARK":
            stack.append(None)
        elif opcode.name.endswith(("PUT", "MEMOIZE")):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif opcode.name.endswith("GET"):
            stack.append(memo[argument])
            hashed += memo[argument][1]
            if hashes_tuples and hashed > _MAX_HASHED:
                raise OversizedError(f"its tuples repeat over {_MAX_HASHED:,} values")
        else:
            operands = _pop_operands(stack, opcode.stack_before)
            if opcode.stack_after:
                stack.append(_measure(opcode.name, operands))


def _pop_operands(stack: list[Any], kinds: list[Any]) -> list[Any]:
    """Pop what an opcode takes, from the top down. A mark stands for all the values above it."""
    operands = []
    if pickletools.markobject in kinds:
        operands = list(iter(stack.pop, None))
        kinds = kinds[: kinds.index(pickletools.markobject)]
    return operands + [stack.pop() for _ in kinds]


def _measure(opcode: str, operands: list[Any]) -> tuple[int, int]:
    """Return the depth of an opcode's result, and the items in its hash."""
    own = operands.pop()[0] if opcode.startswith(_FILLING) else 0
    if (depth := max([own, *(inner + 1 for inner, _ in operands)])) > _MAX_DEPTH:
        raise OversizedError(f"it is nested over {_MAX_DEPTH:,} deep, which no statistics need")
    items = sum(size + 1 for _, size in operands) if opcode.startswith("TUPLE") else 0
    return depth, min(items, _MAX_HASHED)


def unpickle(data: bytes) -> Any:
    """Return a pickle as plain data and `PickledObject`s, in time and memory linear in its size."""
    check_limits(data, hashes_tuples=False)
    machine = _Machine()
    for opcode, argument, _ in pickletools.genops(data):
        machine.follow(opcode.name, argument)
    return machine.stack.pop()


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def pop_to_mark(self) -> list[Any]:
        items, self.stack = self.stack, self.outer_stacks.pop()
        return items

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def push(self, value: Any) -> None:
        self.stack.append(value)

    def follow(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "MARK":
                self.outer_stacks.append(self.stack)
                self.stack = []
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self.pop_to_mark()
            case "MEMOIZE" | "PUT" | "BINPUT" | "LONG_BINPUT":
                self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                self.push(self.memo[argument])
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                self.push(tuple(self.pop(int(opcode[-1]))))
            case "TUPLE" | "FROZENSET":
                self.push(tuple(self.pop_to_mark()))
            case "LIST" | "EMPTY_LIST" | "EMPTY_SET":
                self.push(self.pop_to_mark() if opcode == "LIST" else [])
            case "DICT" | "EMPTY_DICT":
                self.push(_entries(self.pop_to_mark() if opcode == "DICT" else []))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self.pop(1) if opcode == "APPEND" else self.pop_to_mark()
                if not isinstance(self.stack[-1], PickledObject):
                    self.stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self.pop(2) if opcode == "SETITEM" else self.pop_to_mark()
                if not isinstance(self.stack[-1], PickledObject):
                    self.stack[-1].update(_entries(items))
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ") if opcode == "GLOBAL" else self.pop(2)
                self.push(_pickled_object(".".join(part[:200] for part in parts), args=None))
            case "REDUCE":
                self.push(_call(*self.pop(2)))
            case "NEWOBJ" | "NEWOBJ_EX":
                self.push(_pickled_object(self.pop(2 if opcode == "NEWOBJ" else 3)[0].name))
            case "BUILD":
                state = self.stack.pop()
                if not isinstance(self.stack[-1], dict):  # an OrderedDict's attributes
                    self.stack[-1].state = state
            case _ if opcode in _CONSTANTS:
                self.push(_CONSTANTS[opcode])
            case _ if _VALUE_OPCODES.fullmatch(opcode):
                self.push(bytes(argument) if isinstance(argument, bytearray) else argument)
            case _:
                raise ValueError(f"it has the pickle opcode {opcode}, which plain data never needs")


def _pickled_object(name: str, args: Any = ()) -> PickledObject:
    obj = PickledObject()
    obj.name, obj.args = name, args
    return obj


def _entries(items: list[Any]) -> dict[Any, Any]:
    """Pair keys with values. Only strings and small integers count: others can be slow to hash."""
    return {
        key: value
        for key, value in zip(items[::2], items[1::2], strict=True)
        if isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**60)
    }


def _call(function: PickledObject, args: tuple[Any, ...]) -> Any:
    if function.args is not None:
        raise RunsCodeError(f"it calls what {function.name!r} gives")
    if function.name in ("collections.OrderedDict", "collections.defaultdict"):
        return {}
    if function.name in ("copyreg._reconstructor", "copy_reg._reconstructor"):
        return _pickled_object(args[0].name)  # how protocols 0 and 1 create an instance
    if function.name in NUMPY_NAMES or _HARMLESS.fullmatch(function.name):
        return _pickled_object(function.name, args or ())
    raise RunsCodeError(f"it calls {function.name!r}")


def to_array(obj: PickledObject) -> np.ndarray:
    """Rebuild a NumPy array or scalar of real numbers from its bytes."""
    shape: Any
    order: Any = "C"
    axes = None
    if obj.name in _SCALAR:
        (dtype, data), shape = obj.args, ()
    elif obj.name in _ARRAY:
        _, shape, dtype, is_fortran, data = obj.state
        order = "F" if is_fortran else "C"
    elif obj.name in _ARRAY_FROM_BUFFER:
        data, dtype, shape, order, axes = (*obj.args, None)[:5]
    else:
        raise ValueError(f"expected numbers, got a {obj.name!r}")
    code, byte_order = dtype.args[0], dtype.state[1]
    if not re.fullmatch(r"[<>|=](b1|[iu][1248]|f[248])", byte_order + code):
        raise ValueError("expected real numbers, got an array of another dtype")
    if isinstance(data, PickledObject) and data.name == "_codecs.encode":  # bytes before protocol 3
        data = data.args[0]
    if isinstance(data, str):  # such encoded bytes, or a string of Python 2
        data = data.encode("latin1")
    flat = np.frombuffer(data, byte_order + code)
    if len(shape) > 32 or any(type(n) is not int for n in shape) or math.prod(shape) != flat.size:
        raise ValueError(f"an array's {flat.size} values do not fill its shape")
    array = flat.reshape(shape, order="F" if order == "F" else "C")
    return array if axes is None else array.transpose(axes)
