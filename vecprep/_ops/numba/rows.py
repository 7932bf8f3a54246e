"""Moving whole rows in kernels. Rows are plain bytes, so one compiled kernel serves every dtype."""

from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from vecprep._arrays.backend import CACHE_LINE
from vecprep._ops import ring, threads
from vecprep._ops.numba.copying import emit_copy
from vecprep._ops.numba.jit import inline, kernel, lean_kernel
from vecprep._ops.numba.simd import emit_prefetch

_INT = ir.IntType(32)
_PREFETCHED_BYTES = 1024  # of a longer row, the processor fetches the rest by itself
_BYTES_IN_FLIGHT = 2048
_SHORT_RUN = 16
_CACHED_BYTES = 1 << 16

reward_fields = inline(ring.reward_fields)


@inline
def after(index: int, size: int) -> int:
    """Go one place on in a ring."""
    return index + 1 if index + 1 < size else 0


@inline
def back(index: int, distance: int, size: int) -> int:
    """Go back in a ring, by at most its size."""
    return index - distance if index >= distance else index - distance + size


@inline
def env_of(row: int, size: int) -> int:
    """Return `row // size`: exact below 2^50, and far quicker than a division."""
    return int((row + 0.5) * (1 / size))


def _row_address(context: Any, builder: Any, kind: Any, array: Any, row: Any, width: Any) -> Any:
    """Point at row `row` of a C-contiguous array, taken as rows of `width` bytes."""
    array = context.make_array(kind)(context, builder, array)
    offset = builder.mul(row, width)
    if numba.config.BOUNDSCHECK:
        size = builder.mul(array.nitems, array.itemsize)
        before = builder.icmp_signed("<", offset, offset.type(0))
        beyond = builder.icmp_signed(">", builder.add(offset, width), size)
        with cgutils.if_unlikely(builder, builder.or_(before, beyond)):
            context.call_conv.return_user_exc(builder, IndexError, ("row out of bounds",))
    return builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [offset])


def _two_rows(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    return [
        _row_address(context, builder, signature.args[at], args[at], args[at + 1], args[4])
        for at in (0, 2)
    ]


@intrinsic
def copy_row(typing: Any, target: Any, to: Any, source: Any, at: Any, width: Any) -> Any:
    """Copy row `at` of `source` to row `to` of `target`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        into, origin = _two_rows(context, builder, signature, args)
        emit_copy(builder, origin, into, args[4])

    return types.none(target, types.intp, source, types.intp, types.intp), generate


@intrinsic
def rows_differ(typing: Any, left: Any, first: Any, right: Any, second: Any, width: Any) -> Any:
    """Return whether row `first` of `left` and row `second` of `right` differ in any bit."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [*_two_rows(context, builder, signature, args), args[4]]
        kind = ir.FunctionType(_INT, [operand.type for operand in operands])
        memcmp = cgutils.get_or_insert_function(builder.module, kind, "memcmp")
        return builder.icmp_signed("!=", builder.call(memcmp, operands), _INT(0))

    return types.boolean(left, types.intp, right, types.intp, types.intp), generate


@intrinsic
def prefetch_row(typing: Any, array: Any, row: Any, width: Any) -> Any:
    """Start loading a row into the cache, and do not wait for it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start, size = _row_address(context, builder, array, *args), args[2]
        most = size.type(_PREFETCHED_BYTES)
        size = builder.select(builder.icmp_signed("<", size, most), size, most)
        with cgutils.for_range_slice(builder, size.type(0), size, size.type(CACHE_LINE)) as loop:
            emit_prefetch(builder, builder.gep(start, [loop[0]]))
        last = builder.sub(size, size.type(1))  # a row need not start where a line does
        emit_prefetch(builder, builder.gep(start, [last]))

    return types.none(array, types.intp, types.intp), generate


@intrinsic
def _clear_row(typing: Any, array: Any, row: Any, width: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.memset(builder, _row_address(context, builder, array, *args), args[2], 0)

    return types.none(array, types.intp, types.intp), generate


@partial(kernel, _nrt=False)
def gather(out: np.ndarray, store: np.ndarray, rows: np.ndarray, start: int, stop: int) -> None:
    """Copy `store[rows[i]]` to row i of `out`, or zeros for a row of -1."""
    width = store.shape[1]
    ahead = max(2, _BYTES_IN_FLIGHT // max(width, CACHE_LINE))
    for i in range(start, min(start + ahead, stop)):
        prefetch_row(store, max(rows[i], 0), width)
    for i in range(start, stop):
        if i + ahead < stop:
            prefetch_row(store, max(rows[i + ahead], 0), width)
        if rows[i] >= 0:
            copy_row(out, i, store, rows[i], width)
        else:
            _clear_row(out, i, width)


@partial(kernel, _nrt=False)
def _gather_halves(
    out: np.ndarray, store: np.ndarray, rows: np.ndarray, start: int, stop: int
) -> None:
    """Gather from both halves of `rows` in turn, so that what they share is still in the cache."""
    half, block = len(rows) // 2, 1 + _CACHED_BYTES // (1 + store.shape[1])
    for i in range(start, stop, block):
        gather(out, store, rows, i, min(i + block, stop))
        gather(out, store, rows, half + i, half + min(i + block, stop))


def fetch(
    store: np.ndarray, rows: np.ndarray, frames: int, slots: int, is_paired: bool = False
) -> np.ndarray:
    """Copy out the bits of each row, after the `frames - 1` before it in its ring of `slots`."""
    if frames > 1:
        newest, rows = rows, np.empty(frames * len(rows), np.int64)
        _list_frames(rows, newest, frames, slots)
    count = len(rows)
    out = np.empty(size := count * store.shape[1], np.uint8)
    if size < threads.MIN_BYTES_PER_THREAD:
        gather(out, store, rows, 0, count)
    elif is_paired:
        threads.split(_gather_halves, count // 2, size, out, store, rows)
    else:
        threads.split(gather, count, size, out, store, rows)
    return out


@lean_kernel
def _list_frames(rows: np.ndarray, newest: np.ndarray, frames: int, slots: int) -> None:
    for i in range(len(newest)):
        start = env_of(newest[i], slots) * slots
        for frame in range(frames):
            row = start + back(newest[i] - start, frames - 1 - frame, slots)
            rows[i * frames + frame] = row if newest[i] >= 0 else -1


def regroup(bits: np.ndarray, frames: int, runs: int, run: int, apart: bool) -> np.ndarray:
    """Copy stacks from [runs, frames, run] to [frames, runs, run] if `apart`, or back."""
    out, short = np.empty_like(bits), run if run <= _SHORT_RUN else 0
    # Sizes go in as tuple lengths, which Numba compiles in: only such loops become SIMD shuffles.
    if len(bits):
        _regroup(out, bits, (0,) * frames, (0,) * short, runs, run, apart)
    return out


@kernel
def _regroup(
    out: np.ndarray, bits: np.ndarray, frames: tuple[int, ...], short: tuple[int, ...],
    runs: int, run: int, apart: bool,
) -> None:  # fmt: skip
    run = len(short) if len(short) else run
    for start in range(0, len(bits), len(frames) * runs * run):
        if apart:
            _move_stack(out[start:], bits[start:], len(frames), runs, run, True)
        else:
            _move_stack(out[start:], bits[start:], len(frames), runs, run, False)


@inline
def _move_stack(
    out: np.ndarray, bits: np.ndarray, frames: int, runs: int, run: int, apart: bool
) -> None:
    for index in range(runs):
        for frame in range(frames):
            for byte in range(run):
                mixed = np.uint64((index * frames + frame) * run + byte)
                separate = np.uint64((frame * runs + index) * run + byte)
                out[separate if apart else mixed] = bits[mixed if apart else separate]
