"""Explicit vectors for kernels, where the compiler's own vectoriser gives up or leaves slow tails.

A vector holds `LANES` numbers. It takes `+ - * /`, `&`, `|` and comparisons, with another vector
of its type or with a scalar, which is converted. LLVM maps it to whatever the CPU has.
Arrays are C-contiguous and indexed flat, whatever their number of axes. Loads and stores obey
`NUMBA_BOUNDSCHECK`. None of this can be called from Python.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from vecprep._ops.numba.jit import inline

LANES = 16
HAS_WIDE_REGISTERS = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
"""Whether one register holds a vector of float32. Cached kernels are kept apart by this too."""

_INDEX = ir.IntType(32)


class Vector(types.Type):
    """The Numba type of `LANES` values of one dtype."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


def shuffle(builder: Any, vector: Any, order: Iterable[int], second: Any = None) -> Any:
    """Emit a choice of lanes. Indices past the first vector mean the second, by default zeros."""
    lanes = list(order)
    second = ir.Constant(vector.type, None) if second is None else second
    return builder.shuffle_vector(vector, second, ir.VectorType(_INDEX, len(lanes))(lanes))


def repeat(builder: Any, scalar: Any, count: int = LANES) -> Any:
    """Emit a vector with `scalar` in every lane."""
    empty = ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined)
    return shuffle(builder, builder.insert_element(empty, scalar, _INDEX(0)), [0] * count)


def _convert(context: Any, builder: Any, value: Any, source: Any, dtype: Any) -> Any:
    """Turn a scalar, or a vector of another dtype, into a vector of `dtype`."""
    if not isinstance(source, Vector):
        return repeat(builder, context.cast(builder, value, source, dtype))
    lane, target = source.dtype, context.get_value_type(Vector(dtype))
    if value.type == target:
        return value
    signed = getattr(lane, "signed", False)
    if isinstance(lane, types.Float) and isinstance(dtype, types.Float):
        step = builder.fpext if dtype.bitwidth > lane.bitwidth else builder.fptrunc
    elif isinstance(lane, types.Float):
        step = builder.fptosi if dtype.signed else builder.fptoui
    elif isinstance(dtype, types.Float):
        step = builder.sitofp if signed else builder.uitofp
    elif dtype.bitwidth < value.type.element.width:
        step = builder.trunc
    else:
        step = builder.sext if signed else builder.zext
    return step(value, target)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call an LLVM intrinsic; the parser completes its name from the types."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    unique = f"{name}.{''.join(filter(str.isalnum, str(signature)))}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, unique), args)


def address(context: Any, builder: Any, kind: Any, array: Any, index: Any, count: Any) -> Any:
    """Emit the address of `count` items from a flat index on."""
    array = context.make_array(kind)(context, builder, array)
    if numba.config.BOUNDSCHECK:
        count = index.type(count) if isinstance(count, int) else count
        negative = builder.icmp_signed("<", builder.or_(index, count), index.type(0))
        beyond = builder.icmp_signed(">", builder.add(index, count), array.nitems)
        with cgutils.if_unlikely(builder, builder.or_(negative, beyond)):
            context.call_conv.return_user_exc(builder, IndexError, ("access out of bounds",))
    return builder.gep(array.data, [index])


def _lanes_at(context: Any, builder: Any, kind: Any, array: Any, index: Any, count: Any) -> Any:
    """Return the pointer, whether all lanes are in use, and the mask of those that are."""
    whole = builder.icmp_signed(">=", count, count.type(LANES))
    used = builder.select(whole, count.type(LANES), count)
    lanes = ir.Constant(ir.VectorType(_INDEX, LANES), list(range(LANES)))
    mask = builder.icmp_signed("<", lanes, repeat(builder, builder.trunc(used, _INDEX)))
    pointer = address(context, builder, kind, array, index, used)
    vector = context.get_value_type(Vector(_lane(kind)))
    return builder.bitcast(pointer, vector.as_pointer()), whole, mask


def _is_flat(array: Any) -> bool:
    return isinstance(array, types.Array) and array.layout == "C"


def _lane(array: Any) -> Any:
    """Return the dtype in which an array's values are read; booleans are bytes."""
    return types.uint8 if array.dtype == types.boolean else array.dtype


@intrinsic
def load(typing: Any, array: Any, index: Any, count: Any) -> Any:
    """Read `min(count, LANES)` values from a flat index on; the other lanes are 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, whole, mask = _lanes_at(context, builder, array, *args)
        vector = context.get_value_type(signature.return_type)
        result = cgutils.alloca_once(builder, vector)
        with builder.if_else(whole, likely=True) as (all_lanes, some_lanes):
            with all_lanes:
                builder.store(builder.load(pointer, typ=vector, align=1), result)
            with some_lanes:
                operands = (pointer, _INDEX(1), mask, ir.Constant(vector, None))
                builder.store(_call(builder, "llvm.masked.load", vector, *operands), result)
        return builder.load(result)

    if not _is_flat(array):
        return None
    return Vector(_lane(array))(array, types.intp, types.intp), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, count: Any, vector: Any) -> Any:
    """Write the first `min(count, LANES)` lanes from a flat index on, in the array's dtype."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, whole, mask = _lanes_at(context, builder, array, *args[:3])
        value = _convert(context, builder, args[3], vector, _lane(array))
        with builder.if_else(whole, likely=True) as (all_lanes, some_lanes):
            with all_lanes:
                builder.store(value, pointer, align=1)
            with some_lanes:
                _call(builder, "llvm.masked.store", ir.VoidType(), value, pointer, _INDEX(1), mask)

    if not (_is_flat(array) and array.mutable):
        return None
    return types.none(array, types.intp, types.intp, vector), generate


def emit_prefetch(builder: Any, pointer: Any, for_writing: bool = False) -> None:
    """Emit what `prefetch` does, for other intrinsics."""
    hints = _INDEX(int(for_writing)), _INDEX(3), _INDEX(1)  # all caches; data
    pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    _call(builder, "llvm.prefetch", ir.VoidType(), pointer, *hints)


@intrinsic(prefer_literal=True)
def prefetch(typing: Any, array: Any, index: Any, for_writing: Any) -> Any:
    """Prefetch the cache line at a flat index. That reads nothing, so it may lie out of bounds."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        emit_prefetch(builder, builder.gep(data, [args[1]]), for_writing.literal_value)

    return types.none(array, types.intp, for_writing), generate


@intrinsic
def cast(typing: Any, value: Any, dtype: Any) -> Any:
    """Convert a vector, or repeat a scalar. A float must fit an integer dtype, and is truncated."""
    lane = getattr(dtype, "instance_type", None) or dtype.dtype

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _convert(context, builder, args[0], value, lane)

    return Vector(lane)(value, dtype), generate


@intrinsic
def where(typing: Any, condition: Any, chosen: Any, other: Any) -> Any:
    """Pick lane by lane; one of the two choices may be a scalar."""
    result = chosen if isinstance(chosen, Vector) else other

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = _convert(context, builder, args[1], chosen, result.dtype)
        second = _convert(context, builder, args[2], other, result.dtype)
        return builder.select(args[0], first, second)

    return result(condition, chosen, other), generate


@inline
def clip(values: Any, low: Any, high: Any) -> Any:
    """Limit each lane. NaN stays NaN."""
    raised = where(values < low, low, values)
    return where(raised > high, high, raised)


@intrinsic
def sqrt(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "llvm.sqrt", args[0].type, args[0])

    return vector(vector), generate


@intrinsic
def every(typing: Any, condition: Any) -> Any:
    """Return whether a comparison holds in all lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.IntType(LANES))
        return builder.icmp_signed("==", bits, bits.type(-1))

    return types.boolean(condition), generate


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """Add up the lanes of a float vector, pairwise and in the same order on every CPU."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, half = args[0], LANES // 2
        while half:
            turned = shuffle(builder, value, [(lane + half) % LANES for lane in range(LANES)])
            value, half = builder.fadd(value, turned), half // 2
        return builder.extract_element(value, _INDEX(0))

    return vector.dtype(vector), generate


def _define(function: Any, emit: Callable[[Any, Any, Any, Any], Any], *, compares: bool) -> None:
    """Teach Numba a binary operator; `emit` takes the builder, the dtype and both operands.

    An `overload` would compile a function for each pair of types, which takes seconds in all.
    """

    def typer(left: Any, right: Any) -> Any:
        lanes = {side.dtype for side in (left, right) if isinstance(side, Vector)}
        return Vector(types.boolean if compares else lanes.pop()) if len(lanes) == 1 else None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = signature.args
        dtype = (left if isinstance(left, Vector) else right).dtype
        first = _convert(context, builder, args[0], left, dtype)
        return emit(builder, dtype, first, _convert(context, builder, args[1], right, dtype))

    type_callable(function)(lambda context: typer)
    for sides in (Vector, Vector), (Vector, types.Any), (types.Any, Vector):
        lower_builtin(function, *sides)(generate)


def _arithmetic(on_floats: str, on_integers: str) -> Any:
    def emit(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
        if isinstance(dtype, types.Float):
            # "contract" fuses a multiplication and an addition, and keeps NaN and inf as they are.
            return getattr(builder, on_floats)(left, right, flags=("contract",))
        return getattr(builder, on_integers)(left, right)

    return emit


def _comparison(symbol: str) -> Any:
    def emit(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
        if isinstance(dtype, types.Float):
            return builder.fcmp_ordered(symbol, left, right)
        return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(symbol, left, right)

    return emit


for _functions, _names in {
    (operator.add, operator.iadd): ("fadd", "add"),
    (operator.sub, operator.isub): ("fsub", "sub"),
    (operator.mul, operator.imul): ("fmul", "mul"),
    (operator.truediv,): ("fdiv", ""),
    (operator.and_, operator.iand): ("", "and_"),
    (operator.or_, operator.ior): ("", "or_"),
}.items():
    for _function in _functions:
        _define(_function, _arithmetic(*_names), compares=False)

for _function, _symbol in {
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
    operator.eq: "==",
}.items():
    _define(_function, _comparison(_symbol), compares=True)
