"""Kernels that measure a batch, merge it into a table, and normalise it.

A batch is read as rows of `width` columns, one sample a row. Every column is measured by itself,
in an order that no split over threads changes.
"""

import math
from typing import Any

import numpy as np
from numba.core import types
from numba.extending import overload

from vecprep._batch.backend import CACHE_LINE
from vecprep._ops.numba.jit import inline, kernel
from vecprep._ops.numba.simd import LANES, cast, clip, every, load, prefetch, store, where
from vecprep._ops.table import (
    FROZEN,
    LARGEST,
    MEAN,
    MOMENT_ROWS,
    RETAINED,
    SKIPPED,
    VAR,
    WEIGHT,
    combine,
    spread,
)

# Sums run about a block's first value and restart with each block. That bounds their rounding by
# the block's length, and keeps the sums of bytes exact in float32.
_BLOCK_ROWS = 256
_GROUP_ROWS = 8  # read side by side: few enough streams for the prefetcher and the cache's ways
_TILE_COLUMNS = 1024  # their sums stay in the first-level cache
_RUNS, _MOST_PIECES = 4, 16
SPLIT_VALUES = 1 << 19  # a larger batch is measured in pieces, which threads can share
_AHEAD = 512  # values; the hardware's own prefetcher stops at the end of each page


def _sum_dtype(x: Any) -> Any:
    """Give the dtype in which a block of `x` is summed."""


@overload(_sum_dtype)
def _choose_sum_dtype(x):  # type: ignore[no-untyped-def]
    dtype = np.float32 if x.dtype.bitwidth == 8 else np.float64
    return lambda x: dtype


def _work_dtype(x: Any, out: Any) -> Any:
    """Give the dtype in which `x` is normalised: float32 if it holds both sides exactly."""


@overload(_work_dtype)
def _choose_work_dtype(x, out):  # type: ignore[no-untyped-def]
    narrow = x.dtype == types.float32 or x.dtype.bitwidth <= 16
    dtype = np.float32 if narrow and out.dtype == types.float32 else np.float64
    return lambda x, out: dtype


@inline
def is_usable(values: Any) -> Any:
    """Tell lane by lane whether a value may enter statistics."""
    return (values <= LARGEST) & (values >= -LARGEST)


@inline
def _read(moments: Any, column: int, count: int) -> Any:
    stride = moments.shape[1]
    return (
        load(moments, WEIGHT * stride + column, count),
        load(moments, MEAN * stride + column, count),
        load(moments, VAR * stride + column, count),
        load(moments, SKIPPED * stride + column, count),
    )


@inline
def _write(moments: Any, column: int, count: int, values: Any) -> None:
    stride = moments.shape[1]
    store(moments, WEIGHT * stride + column, count, values[WEIGHT])
    store(moments, MEAN * stride + column, count, values[MEAN])
    store(moments, VAR * stride + column, count, values[VAR])
    store(moments, SKIPPED * stride + column, count, values[SKIPPED])


@inline
def _join(a: Any, b: Any) -> Any:
    weight, mean, var = combine(a[WEIGHT], a[MEAN], a[VAR], b[WEIGHT], b[MEAN], b[VAR])
    return weight, mean, var, a[SKIPPED] + b[SKIPPED]


@inline
def _measure_usable(x: Any, starts: Any, rows: int, column: int, count: int) -> Any:
    """Measure one vector of columns in two passes, leaving out what is not finite."""
    zero = cast(0.0, np.float64)
    weight, total, squares = zero, zero, zero
    for row in range(rows):
        values = cast(load(x, starts[row] + column, count), np.float64)
        weight += where(is_usable(values), 1.0, zero)
        total += where(is_usable(values), values, 0.0)
    divisor = where(weight > 0.0, weight, 1.0)
    mean = total / divisor
    for row in range(rows):
        values = cast(load(x, starts[row] + column, count), np.float64)
        deviation = where(is_usable(values), values - mean, 0.0)
        squares += deviation * deviation
    return weight, mean, squares / divisor, rows - weight


@inline
def _add_rows(
    x: Any, starts: Any, first: int, rows: int, column: int, count: int, sums: Any
) -> Any:
    pivot, total, squares = sums
    for row in range(rows):
        start = starts[np.uintp(first + row)]  # unsigned, so that no wrap-around is compiled
        prefetch(x, start + column + _GROUP_ROWS * x.shape[1], False)
        deviation = cast(load(x, start + column, count), _sum_dtype(x)) - pivot
        total += deviation
        squares += deviation * deviation
    return pivot, total, squares


@kernel
def _measure_block(
    x: Any, starts: Any, sums: Any, first: int, last: int, moments: Any, offset: int, joins: bool
) -> None:
    """Measure the columns `first` to `last` of the rows at `starts`."""
    rows, dtype, zero = len(starts), _sum_dtype(x), cast(0.0, np.float64)
    for column in range(first, last, LANES):
        slot = 3 * (column - first)
        store(sums, slot, LANES, cast(load(x, starts[0] + column, last - column), dtype))
        store(sums, slot + LANES, LANES, cast(0, dtype))
        store(sums, slot + 2 * LANES, LANES, cast(0, dtype))
    for group in range(0, rows, _GROUP_ROWS):
        for column in range(first, last, LANES):
            count, slot = last - column, 3 * (column - first)
            found = (
                load(sums, slot, LANES),
                load(sums, slot + LANES, LANES),
                load(sums, slot + 2 * LANES, LANES),
            )
            if count >= LANES and rows - group >= _GROUP_ROWS:  # constants, so that it unrolls
                found = _add_rows(x, starts, group, _GROUP_ROWS, column, LANES, found)
            else:
                size = min(rows - group, _GROUP_ROWS)
                found = _add_rows(x, starts, group, size, column, count, found)
            store(sums, slot + LANES, LANES, found[1])
            store(sums, slot + 2 * LANES, LANES, found[2])
    share = 1.0 / rows
    for column in range(first, last, LANES):
        count, slot = last - column, 3 * (column - first)
        pivot = cast(load(sums, slot, LANES), np.float64)
        shift = cast(load(sums, slot + LANES, LANES), np.float64) * share
        squares = cast(load(sums, slot + 2 * LANES, LANES), np.float64)
        if every(pivot * pivot + squares < LARGEST * LARGEST / 4):
            block = zero + rows, pivot + shift, squares * share - shift * shift, zero
        else:
            block = _measure_usable(x, starts, rows, column, count)
        if joins:
            block = _join(_read(moments, offset + column, count), block)
        _write(moments, offset + column, count, block)


@inline
def _aligned(size: int, dtype: Any) -> Any:
    """Allocate so that no vector straddles two cache lines."""
    array = np.empty(size + LANES, dtype)
    skip = -np.intp(array.ctypes.data) % CACHE_LINE // array.itemsize
    return array[skip : skip + size]


@inline
def count_pieces(rows: int, width: int) -> int:
    """Give how many runs of rows to measure apart, so that threads need not share short rows."""
    if width > 2 * _TILE_COLUMNS or rows * width < SPLIT_VALUES:
        return 1
    return min(_MOST_PIECES, 2 * (rows * width // SPLIT_VALUES))


@kernel
def measure(
    x: Any, picked: Any, moments: Any, offset: int, pieces: int, start: int, stop: int
) -> None:
    """Measure `pieces` runs of rows, each into its own `width` columns from `offset` on.

    The items from `start` to `stop` count the vectors of columns, piece after piece. `picked`
    lists the rows to take; an empty list means all. Every piece has at least one row.
    """
    width, length = x.shape[1], picked.size or x.shape[0]
    vectors = (width + LANES - 1) // LANES
    starts = np.empty(min(length, _BLOCK_ROWS), np.intp)
    sums = _aligned(3 * min(vectors * LANES, _TILE_COLUMNS), _sum_dtype(x))
    for piece in range(start // vectors, (stop + vectors - 1) // vectors):
        first = max(start - piece * vectors, 0) * LANES
        last = min((stop - piece * vectors) * LANES, width)
        top, bottom = length * piece // pieces, length * (piece + 1) // pieces
        for block in range(top, bottom, _BLOCK_ROWS):
            rows = min(_BLOCK_ROWS, bottom - block)
            for row in range(rows):
                starts[row] = (picked[block + row] if picked.size else block + row) * width
            for tile in range(first, last, _TILE_COLUMNS):
                end, at = min(tile + _TILE_COLUMNS, last), offset + piece * width
                _measure_block(x, starts[:rows], sums, tile, end, moments, at, block > top)


@kernel
def _halve(moments: Any, first: int, parts: int, size: int) -> None:
    """Merge `parts` neighbouring runs of `size` columns into the first, pairwise."""
    while parts > 1:
        kept = (parts + 1) // 2
        end = first + (parts - kept) * size
        for column in range(first, end, LANES):
            count = end - column
            other = _read(moments, column + kept * size, count)
            _write(moments, column, count, _join(_read(moments, column, count), other))
        parts = kept


@kernel
def fold(moments: Any, features: int, inner: int, offered: float) -> None:
    """Turn the moments of columns into those of features, in the leading columns."""
    width = moments.shape[1] - 1
    if width > features:
        _halve(moments, 0, width // (features * inner), features * inner)
        for feature in range(features if inner > 1 else 0):
            _halve(moments, feature * inner, inner, 1)
            for row in range(MOMENT_ROWS):
                moments[row, feature] = moments[row, feature * inner]
    for row in range(MOMENT_ROWS):
        moments[row, features] = offered if row == WEIGHT else 0.0


@kernel
def absorb(table: Any, moments: Any, fades: Any) -> bool:
    """Fade a table by one factor or one a column, add moments, and tell if values were skipped."""
    columns, clean = table.shape[1], True
    for column in range(0, columns, LANES):
        count = columns - column
        weight, mean, var, skipped = _read(table, column, count)
        new = _read(moments, column, count)
        learning = load(table, FROZEN * columns + column, count) == 0.0
        if fades.size > 1 or fades[0] != 1.0:
            fade = load(fades, column, count) if fades.size > 1 else cast(fades[0], np.float64)
            factor = where(learning, fade, 1.0)
            weight *= factor
            retained = RETAINED * columns + column
            store(table, retained, count, load(table, retained, count) * factor)
        left_out = where(learning, new[SKIPPED], 0.0)
        clean &= every(left_out == 0.0)
        merged = combine(weight, mean, var, new[WEIGHT], new[MEAN], new[VAR])
        changed = learning & (new[WEIGHT] > 0.0)
        weight, mean = where(changed, merged[WEIGHT], weight), where(changed, merged[MEAN], mean)
        var = where(changed, merged[VAR], var)
        _write(table, column, count, (weight, mean, var, skipped + left_out))
    return not clean


@kernel
def coefficients(x: Any, out: Any, table: Any, inner: int, scaling: Any, inverse: bool) -> Any:
    """Give `shift`, `scale` and `offset` for each column, for `(x - shift) * scale + offset`.

    In float32, `offset` carries the part of the mean that `shift` cannot hold. The columns repeat
    to fill a vector and then for one more, so that a vector may run on into the next row.
    """
    width, features, dtype = x.shape[1], table.shape[1] - 1, _work_dtype(x, out)
    floor, inside, outside, center = scaling[0], scaling[1], scaling[2], scaling[3]
    length = (LANES + width - 1) // width * width + LANES
    terms = np.empty((3, length), dtype)
    if inverse:
        for feature in range(features):
            terms[0, feature] = 0.0
            terms[1, feature] = spread(table[VAR, feature], floor, inside, outside)
            terms[2, feature] = table[MEAN, feature] * center
    else:
        largest = np.finfo(dtype).max
        for feature in range(features):
            mean = table[MEAN, feature] * center
            scale = min(1.0 / spread(table[VAR, feature], floor, inside, outside), largest)
            shift = dtype(mean)
            terms[0, feature], terms[1, feature] = shift, scale
            terms[2, feature] = (shift - mean) * scale
    for row in range(3):
        first = row * length
        for feature in range(features - 1 if inner > 1 else -1, -1, -1):  # none overwritten unread
            value = cast(terms[row, feature], dtype)
            for column in range(0, inner, LANES):
                store(terms, first + feature * inner + column, inner - column, value)
        filled = features * inner
        while filled < length:
            size = min(filled, length - filled)
            for column in range(0, size, LANES):
                repeated = load(terms, first + column, size - column)
                store(terms, first + filled + column, size - column, repeated)
            filled += size
    return terms


@inline
def _apply_vectors(
    x: Any, out: Any, terms: Any, bound: Any, column: int, count: int, runs: tuple[int, int, int]
) -> None:
    """Normalise `count` values from one column on, at several places an equal distance apart."""
    length = terms.shape[1]
    shift, scale = load(terms, column, LANES), load(terms, length + column, LANES)
    offset = load(terms, 2 * length + column, LANES)
    first, distance, number = runs
    for run in range(number):
        index = first + run * distance
        prefetch(out, index + _AHEAD, True)
        prefetch(x, index + _AHEAD, False)
        values = cast(load(x, index, count), terms.dtype)
        store(out, index, count, clip((values - shift) * scale + offset, -bound, bound))


@kernel
def apply(x: Any, out: Any, terms: Any, limit: float, start: int, stop: int) -> None:
    """Normalise the rows from `start` to `stop`.

    The values are taken flat, in whole cache lines of `out`. Several runs that start in the same
    column go side by side, and share the loads of its terms.
    """
    width, period, bound = x.shape[1], terms.shape[1] - LANES, terms.dtype.type(limit)
    index, end = start * width, stop * width
    address = np.intp(out.ctypes.data) + index * out.itemsize
    column = min(-address % CACHE_LINE // out.itemsize, end - index)
    _apply_vectors(x, out, terms, bound, 0, column, (index, 0, 1))
    index += column
    cycle = width * LANES // math.gcd(width, LANES)
    distance = (end - index) // (_RUNS * cycle) * cycle
    for first in range(index, index + distance, LANES):
        _apply_vectors(x, out, terms, bound, column, LANES, (first, distance, _RUNS))
        column += LANES - period if column + LANES >= period else LANES
    for first in range(index + _RUNS * distance, end, LANES):
        _apply_vectors(x, out, terms, bound, column, end - first, (first, 0, 1))
        column += LANES - period if column + LANES >= period else LANES


@kernel
def learn_and_apply(x: Any, out: Any, table: Any, inner: int, scaling: Any, fade: float) -> bool:
    """Do a whole step in one call. A negative `fade` only normalises."""
    rows, width = x.shape
    zero, skipped = np.intp(0), False  # a literal 0 would compile the callees once more
    if fade >= 0.0:
        pieces, vectors = count_pieces(rows, width), (width + LANES - 1) // LANES
        moments = np.empty((MOMENT_ROWS, pieces * width + 1))
        measure(x, np.empty(0, np.intp), moments, zero, pieces, zero, pieces * vectors)
        fold(moments, table.shape[1] - 1, inner, float(rows))
        skipped = absorb(table, moments, np.full(1, fade))
    terms = coefficients(x, out, table, inner, scaling, np.bool_(False))
    apply(x, out, terms, scaling[4], zero, rows)
    return skipped
