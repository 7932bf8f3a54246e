"""Emitting copies of bytes as vector loads and stores.

The C library's memcpy is avoided. For a short row the call takes longer than the copy. From 2 KB on
glibc may use `rep movsb`, which some AMD processors run many times slower when the source and the
target lie at nearly the same place in their pages, as two large NumPy arrays do (glibc bug 30994).
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from llvmlite import ir
from numba.core import cgutils

_I8 = ir.IntType(8)


def load_vector(builder: Any, pointer: Any, lane: Any, count: int) -> Any:
    """Emit an unaligned load."""
    vector = ir.VectorType(lane, count)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), typ=vector, align=1)


def store_vector(builder: Any, pointer: Any, vector: Any) -> None:
    """Emit an unaligned store."""
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


@contextmanager
def rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
    """Emit a loop that LLVM must not unroll, as it then runs out of registers for the addresses."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        last_block = builder.block
    module = builder.module
    hints = ir.MDValue(module, [], name=str(len(module.metadata)))
    hints.operands = (hints, module.add_metadata(["llvm.loop.unroll.disable"]))
    last_block.terminator.set_metadata("llvm.loop", hints)


def emit_copy(builder: Any, source: Any, target: Any, count: Any) -> None:
    """Emit a copy of `count` bytes between two places that do not overlap."""
    ends = [builder.bitcast(pointer, cgutils.voidptr_t) for pointer in (source, target)]
    emit_copies(builder, lambda: nullcontext(ends), count)


def emit_copies(
    builder: Any, places: Callable[[], AbstractContextManager[Any]], count: Any
) -> None:
    """Emit such a copy inside `places()`, which may be a loop, and gives two byte pointers.

    It moves vectors of the largest power of two that fits. The last may overlap the one before.
    """

    def move(source: Any, target: Any, offset: Any, width: int) -> None:
        value = load_vector(builder, builder.gep(source, [offset]), _I8, width)
        store_vector(builder, builder.gep(target, [offset]), value)

    constant, done = count.type, builder.append_basic_block("copied")
    for width in (64, 32, 16, 8, 4, 2, 1):
        with builder.if_then(builder.icmp_signed(">=", count, constant(width))):
            with places() as (source, target):
                if width == 64:
                    lines = builder.lshr(builder.sub(count, constant(1)), constant(6))
                    with rolled_loop(builder, lines) as line:
                        move(source, target, builder.mul(line, constant(64)), width)
                elif width > 1:
                    move(source, target, constant(0), width)
                move(source, target, builder.sub(count, constant(width)), width)
            builder.branch(done)
    builder.branch(done)
    builder.position_at_end(done)
