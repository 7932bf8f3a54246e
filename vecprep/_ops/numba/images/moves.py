"""Moving bytes inside kernels: copies, fills, evenly spaced runs, and shuffles of pixels.

Arrays are C-contiguous bytes, indexed flat. Every access obeys `NUMBA_BOUNDSCHECK`. A shuffle must
know the size of a pixel when it is compiled, so it takes a *pixel*: a tuple with one entry a byte,
whose length is part of its type.
"""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from vecprep._ops.numba.copying import (
    emit_copies,
    emit_copy,
    load_vector,
    rolled_loop,
    store_vector,
)
from vecprep._ops.numba.jit import inline
from vecprep._ops.numba.simd import address, emit_prefetch, repeat, shuffle

StageFunction: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], None]
"""`function(source, target, drawn, chosen)` transforms the chosen samples on the calling thread.

`source` and `target` are C-contiguous `[sample, byte]`. `chosen` has a flag for each sample.
"""

EVERY_SAMPLE = np.empty(0, np.bool_)
"""Stands for flags that are all True, however it is sliced."""

BLOCK = 16
"""How many pixels of a row one shuffle takes."""

LINE = 64
"""How many bytes one vector load or store takes."""

STRIP = 4 * LINE
"""The longest run of `mask_runs`, whose masks stay in registers."""

Pixel = tuple[int, ...]

_BYTES_AHEAD = 4096  # the processor's own prefetcher stops at the end of each page
_I8, _I32 = ir.IntType(8), ir.IntType(32)
_WORDS = ir.VectorType(_I32, BLOCK)
_INTP = types.intp


def _run_address(context: Any, builder: Any, kind: Any, runs: Any, run: Any, count: Any) -> Any:
    """Emit the address of one run, where `runs` is an array, a first index and a stride."""
    array, first, stride = runs
    index = builder.add(first, builder.mul(run, stride))
    return address(context, builder, kind, array, index, count)


def _fence(builder: Any, vector: Any) -> Any:
    """Stop LLVM from merging a shuffle of 64 bytes with the loads or stores next to it.

    On x86 it would go through vectors of 48 bytes, for which it emits five times the instructions.
    """
    if platform.machine() not in ("x86_64", "AMD64"):
        return vector
    floats = ir.VectorType(ir.FloatType(), BLOCK)
    name, signature = f"llvm.arithmetic.fence.v{BLOCK}f32", ir.FunctionType(floats, [floats])
    fence = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.bitcast(builder.call(fence, [builder.bitcast(vector, floats)]), vector.type)


def load_triples(builder: Any, pointer: Any) -> Any:
    """Emit a load of `BLOCK` three-byte pixels as 32-bit words, the third byte twice."""
    head = load_vector(builder, pointer, _I8, 2 * BLOCK)
    tail = load_vector(builder, builder.gep(pointer, [_I32(2 * BLOCK)]), _I8, BLOCK)
    tail = shuffle(builder, tail, range(2 * BLOCK))
    block = _fence(builder, shuffle(builder, head, range(4 * BLOCK), tail))
    picks = [3 * x + byte for x in range(BLOCK) for byte in (0, 1, 2, 2)]
    return builder.bitcast(_fence(builder, shuffle(builder, block, picks)), _WORDS)


def store_triples(builder: Any, pointer: Any, words: Any) -> None:
    """Emit a store of the low three bytes of `BLOCK` 32-bit words."""
    block = _fence(builder, builder.bitcast(words, ir.VectorType(_I8, 4 * BLOCK)))
    picks = [4 * x + byte for x in range(BLOCK) for byte in range(3)]
    block = _fence(builder, shuffle(builder, block, picks + picks[-BLOCK:]))
    store_vector(builder, pointer, shuffle(builder, block, range(2 * BLOCK)))
    tail = shuffle(builder, block, range(2 * BLOCK, 3 * BLOCK))
    store_vector(builder, builder.gep(pointer, [_I32(2 * BLOCK)]), tail)


@intrinsic
def copy(typing: Any, source: Any, start: Any, target: Any, at: Any, count: Any) -> Any:
    """Copy `count` items between places that do not overlap."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        origin = address(context, builder, source, args[0], args[1], args[4])
        destination = address(context, builder, target, args[2], args[3], args[4])
        size = builder.mul(args[4], args[4].type(source.dtype.bitwidth // 8))
        emit_copy(builder, origin, destination, size)

    return types.none(source, _INTP, target, _INTP, _INTP), generate


@intrinsic
def fill(typing: Any, target: Any, at: Any, count: Any, byte: Any) -> Any:
    """Set every byte of `count` items to one value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        size = builder.mul(args[2], args[2].type(target.dtype.bitwidth // 8))
        cgutils.memset(builder, address(context, builder, target, *args[:3]), size, args[3])

    return types.none(target, _INTP, _INTP, types.uint8), generate


@intrinsic
def copy_runs(
    typing: Any,
    source: Any,
    start: Any,
    source_stride: Any,
    target: Any,
    at: Any,
    target_stride: Any,
    runs: Any,
    count: Any,
) -> Any:
    """Copy `runs` runs of `count` bytes, each a stride further on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        runs, count = args[6:]

        @contextmanager
        def each_run() -> Iterator[Any]:
            with rolled_loop(builder, runs) as run:
                origin = _run_address(context, builder, source, args[:3], run, count)
                yield origin, _run_address(context, builder, target, args[3:6], run, count)

        emit_copies(builder, each_run, count)

    return types.none(source, _INTP, _INTP, target, _INTP, _INTP, _INTP, _INTP), generate


@intrinsic
def mask_runs(
    typing: Any,
    source: Any,
    start: Any,
    source_stride: Any,
    target: Any,
    at: Any,
    target_stride: Any,
    runs: Any,
    count: Any,
    begin: Any,
    end: Any,
) -> Any:
    """Do as `copy_runs` for `LINE` to `STRIP` bytes, with zeros outside `begin` to `end`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        runs, count = args[6:8]
        constant, lanes = count.type, ir.VectorType(_I8, LINE)

        def lanes_before(limit: Any, offset: Any) -> Any:
            limit = builder.sub(limit, offset)
            for order, bound in (("<", constant(0)), (">", constant(LINE))):
                limit = builder.select(builder.icmp_signed(order, limit, bound), bound, limit)
            limits = repeat(builder, builder.trunc(limit, _I8), LINE)
            return builder.icmp_signed("<", lanes(list(range(LINE))), limits)

        def mask_at(offset: Any) -> Any:
            before, within = (lanes_before(limit, offset) for limit in args[8:])
            return builder.sext(builder.and_(builder.not_(before), within), lanes)

        done = builder.append_basic_block("masked")
        for size in range(LINE, STRIP + 1, LINE):
            with builder.if_then(builder.icmp_signed("<=", count, constant(size))):
                last = builder.sub(count, constant(LINE))  # may overlap the line before
                offsets = [*map(constant, range(0, size - LINE, LINE)), last]
                masks = [mask_at(offset) for offset in offsets]
                with rolled_loop(builder, runs) as run:
                    origin = _run_address(context, builder, source, args[:3], run, count)
                    into = _run_address(context, builder, target, args[3:6], run, count)
                    for offset, mask in zip(offsets, masks, strict=True):
                        ends = [builder.gep(pointer, [offset]) for pointer in (origin, into)]
                        for writes, pointer in enumerate(ends):
                            ahead = builder.gep(pointer, [_I32(_BYTES_AHEAD)])
                            emit_prefetch(builder, ahead, bool(writes))
                        value = load_vector(builder, ends[0], _I8, LINE)
                        store_vector(builder, ends[1], builder.and_(value, mask))
                builder.branch(done)
        builder.branch(done)
        builder.position_at_end(done)

    return types.none(source, _INTP, _INTP, target, *[_INTP] * 6), generate


@intrinsic
def read_pixel(typing: Any, source: Any, start: Any, pixel: Any) -> Any:
    """Read one pixel as the low bytes of an integer."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = address(context, builder, source, args[0], args[1], len(pixel))
        value = load_vector(builder, pointer, _I8, len(pixel))
        return builder.zext(builder.bitcast(value, ir.IntType(8 * len(pixel))), _I32)

    return types.uint32(source, _INTP, pixel), generate


@intrinsic
def paint_block(
    typing: Any, target: Any, at: Any, first: Any, stop: Any, value: Any, pixel: Any
) -> Any:
    """Set the pixels `first` to `stop` of a block to a value from `read_pixel`."""
    size, count = len(pixel), BLOCK * len(pixel)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = address(context, builder, target, args[0], args[1], count)
        owners = ir.VectorType(_I8, count)([byte // size for byte in range(count)])
        chosen = builder.and_(
            builder.icmp_signed(">=", owners, repeat(builder, args[2], count)),
            builder.icmp_signed("<", owners, repeat(builder, args[3], count)),
        )
        color = builder.bitcast(args[4], ir.VectorType(_I8, 4))
        color = shuffle(builder, color, [byte % size for byte in range(count)])
        old = load_vector(builder, pointer, _I8, count)
        store_vector(builder, pointer, builder.select(chosen, color, old))

    return types.none(target, _INTP, types.int8, types.int8, types.uint32, pixel), generate


@intrinsic
def mirror_block(typing: Any, source: Any, start: Any, target: Any, at: Any, pixel: Any) -> Any:
    """Copy `2 * BLOCK` pixels in reverse order."""
    size, count = len(pixel), 2 * BLOCK * len(pixel)
    order = [first + byte for first in range(count - size, -1, -size) for byte in range(size)]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        origin = address(context, builder, source, args[0], args[1], count)
        destination = address(context, builder, target, args[2], args[3], count)
        block = load_vector(builder, origin, _I8, count)
        store_vector(builder, destination, shuffle(builder, block, order))

    return types.none(source, _INTP, target, _INTP, pixel), generate


@intrinsic
def transpose_block(
    typing: Any,
    source: Any,
    start: Any,
    source_stride: Any,
    target: Any,
    at: Any,
    target_stride: Any,
    pixel: Any,
) -> Any:
    """Copy a square of `BLOCK` pixels, transposed. A negative stride runs up the rows."""
    size, count = len(pixel), BLOCK * len(pixel)
    woven = [lane // 2 + lane % 2 * BLOCK for lane in range(2 * BLOCK)]
    halves = woven[:BLOCK], woven[BLOCK:]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def row_address(array_type: Any, operands: Any, row: int) -> Any:
            return _run_address(context, builder, array_type, operands, args[1].type(row), count)

        rows = []
        for row in range(BLOCK):
            pointer = row_address(source, args[:3], row)
            if size == 3:
                rows.append(load_triples(builder, pointer))
            else:
                rows.append(load_vector(builder, pointer, ir.IntType(8 * size), BLOCK))
        for _ in range(BLOCK.bit_length() - 1):  # log2(n) perfect shuffles make a transposition
            pairs = zip(rows[: BLOCK // 2], rows[BLOCK // 2 :], strict=True)
            rows = [shuffle(builder, top, half, low) for top, low in pairs for half in halves]
        store = store_triples if size == 3 else store_vector
        for row, value in enumerate(rows):
            store(builder, row_address(target, args[3:6], row), value)

    return types.none(source, _INTP, _INTP, target, _INTP, _INTP, pixel), generate


@inline
def copy_sample(source: np.ndarray, target: np.ndarray, sample: int) -> None:
    """Copy one row of `[sample, item]` arrays, unless the transform runs in place."""
    if source.ctypes.data != target.ctypes.data:
        size = source.shape[1]
        copy(source, sample * size, target, sample * size, size)


@inline
def is_chosen(chosen: np.ndarray, sample: int) -> bool:
    """Return whether a stage must process a sample. An empty `chosen` means every sample."""
    return len(chosen) == 0 or chosen[sample]
