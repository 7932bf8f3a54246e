"""Copying evenly spaced runs of bytes inside kernels, such as the rows of a window."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from vecprep._ops.numba.images.moves import LINE, load_vector, run_address, store_vector
from vecprep._ops.numba.simd import emit_prefetch, repeat

STRIP = 4 * LINE
"""The longest run of `mask_runs`, whose masks stay in registers."""

_BYTES_AHEAD = 4096  # the processor's own prefetcher stops at the end of each page

_I8, _I32, _INTP = ir.IntType(8), ir.IntType(32), types.intp


@contextmanager
def _rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
    """Emit a loop that LLVM must not unroll, as it then runs out of registers for the addresses."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        last_block = builder.block
    module = builder.module
    hints = ir.MDValue(module, [], name=str(len(module.metadata)))
    hints.operands = (hints, module.add_metadata(["llvm.loop.unroll.disable"]))
    last_block.terminator.set_metadata("llvm.loop", hints)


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
    """Copy `runs` runs of `count` bytes, each a stride further on, without a memcpy for each.

    A run is copied in vectors of the largest power of two that fits; the last one may overlap.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        runs, count = args[6:]
        constant = count.type
        done = builder.append_basic_block("copied")
        for width in (64, 32, 16, 8, 4, 2, 1):
            with builder.if_then(builder.icmp_signed(">=", count, constant(width))):
                last = builder.sub(count, constant(width))
                with _rolled_loop(builder, runs) as run:
                    origin = run_address(context, builder, source, args[:3], run, count)
                    destination = run_address(context, builder, target, args[3:6], run, count)

                    def move(offset: Any, ends: Any = (origin, destination, width)) -> None:
                        value = load_vector(builder, builder.gep(ends[0], [offset]), _I8, ends[2])
                        store_vector(builder, builder.gep(ends[1], [offset]), value)

                    if width == 64:
                        lines = builder.lshr(builder.sub(count, constant(1)), constant(6))
                        with _rolled_loop(builder, lines) as line:
                            move(builder.mul(line, constant(64)))
                    elif width > 1:
                        move(constant(0))
                    move(last)
                builder.branch(done)
        builder.branch(done)
        builder.position_at_end(done)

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
                with _rolled_loop(builder, runs) as run:
                    origin = run_address(context, builder, source, args[:3], run, count)
                    into = run_address(context, builder, target, args[3:6], run, count)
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
