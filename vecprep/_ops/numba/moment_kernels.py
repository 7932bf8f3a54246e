"""Kernels that measure a batch, merge it into a table, and normalise it.

A batch is read as rows of `width` columns, one sample a row. Every column is measured by itself,
in an order that no split over threads changes.
"""

import math
from typing import Any

import numpy as np
from numba.core import types
from numba.extending import overload

from vecprep._arrays.backend import CACHE_LINE
from vecprep._ops.numba.jit import inline, kernel, lean_kernel
from vecprep._ops.numba.simd import LANES, cast, clip, every, load, prefetch, sqrt, store, where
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
)

# A block of rows is summed as deviations from its first row, the pivot. That bounds the rounding by
# the block's length, and keeps the sums of uint8 exact in float32.
_BLOCK_ROWS = 256
_GROUP_ROWS = 8  # read side by side: few enough streams for the prefetcher and the cache's ways
_TILE_COLUMNS = 1024  # their sums stay in the first-level cache
_RUNS, _MAX_CHUNKS = 4, 16
_SPLIT_VALUES = 1 << 19  # a larger batch is measured in chunks, which threads can share
_AHEAD = 512  # values; the hardware's own prefetcher stops at the end of each page
_LANE_NUMBERS = np.arange(LANES, dtype=np.float64)


def _sum_dtype(x: Any) -> Any:
    """Return the dtype in which a block of `x` is summed."""


@overload(_sum_dtype)
def _choose_sum_dtype(x):  # type: ignore[no-untyped-def]
    dtype = np.float32 if x.dtype.bitwidth == 8 else np.float64
    return lambda x: dtype


def _work_dtype(x: Any, out: Any) -> Any:
    """Return the dtype in which `x` is normalised: float32 if it holds both sides exactly."""


@overload(_work_dtype)
def _choose_work_dtype(x, out):  # type: ignore[no-untyped-def]
    narrow = x.dtype == types.float32 or x.dtype.bitwidth <= 16
    dtype = np.float32 if narrow and out.dtype == types.float32 else np.float64
    return lambda x, out: dtype


@inline
def is_usable(values: Any) -> Any:
    """Return lane by lane whether a value may enter statistics."""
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
def _measure_usable(x: Any, starts: Any, column: int, count: int) -> Any:
    """Measure one vector of columns in two passes, leaving out what is not finite."""
    weight = total = squares = cast(0.0, np.float64)
    for start in starts:
        values = cast(load(x, start + column, count), np.float64)
        usable = is_usable(values)
        weight, total = where(usable, weight + 1.0, weight), where(usable, total + values, total)
    divisor = where(weight > 0.0, weight, 1.0)
    mean = total / divisor
    for start in starts:
        values = cast(load(x, start + column, count), np.float64)
        deviation = where(is_usable(values), values - mean, 0.0)
        squares = squares + deviation * deviation
    return weight, mean, squares / divisor, cast(len(starts), np.float64) - weight


@inline
def _add_row(x: Any, index: int, count: int, sums: Any) -> Any:
    pivot, total, squares = sums
    deviation = cast(load(x, index, count), _sum_dtype(x)) - pivot
    # A factor of 1 that the compiler cannot see moves this sum to the otherwise idle multipliers.
    one = cast(x.ctypes.data > 0, _sum_dtype(x))
    return pivot, total + deviation * one, squares + deviation * deviation


@inline
def _add_rows(
    x: Any, starts: Any, first: int, rows: int, column: int, count: int, sums: Any
) -> Any:
    for row in range(rows):
        start = starts[np.uintp(first + row)]  # unsigned, so that no wrap-around is compiled
        prefetch(x, start + column + _GROUP_ROWS * x.shape[1], False)
        sums = _add_row(x, start + column, count, sums)
    return sums


@inline
def _from_sums(pivot: Any, total: Any, squares: Any, rows: int) -> Any:
    """Return whether sums about a pivot are of finite values only, and their moments."""
    pivot, squares, share = cast(pivot, np.float64), cast(squares, np.float64), 1.0 / rows
    shift, zero = cast(total, np.float64) * share, cast(0.0, np.float64)
    moments = cast(rows, np.float64), pivot + shift, squares * share - shift * shift, zero
    return every(pivot * pivot + squares < LARGEST * LARGEST / 4), moments


@kernel
def _measure_block(
    x: Any, starts: Any, sums: Any, first: int, last: int, moments: Any, offset: int, joins: bool
) -> None:
    """Measure the columns `first` to `last` of the rows at `starts`."""
    rows, dtype = len(starts), _sum_dtype(x)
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
    for column in range(first, last, LANES):
        count, slot = last - column, 3 * (column - first)
        pivot, total = load(sums, slot, LANES), load(sums, slot + LANES, LANES)
        usable, block = _from_sums(pivot, total, load(sums, slot + 2 * LANES, LANES), rows)
        if not usable:
            block = _measure_usable(x, starts, column, count)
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
def count_chunks(rows: int, width: int) -> int:
    """Return how many runs of rows to measure apart, so that threads need not share short rows."""
    if width > 2 * _TILE_COLUMNS or rows * width < _SPLIT_VALUES:
        return 1
    return min(_MAX_CHUNKS, 2 * (rows * width // _SPLIT_VALUES))


@kernel
def measure(
    x: Any, picked: Any, moments: Any, offset: int, chunks: int, start: int, stop: int
) -> None:
    """Measure `chunks` runs of rows, each into its own `width` columns from `offset` on.

    The items from `start` to `stop` count the vectors of columns, chunk after chunk. `picked`
    lists the rows to take; an empty list means all. Every chunk has at least one row.
    """
    width, length = x.shape[1], picked.size or x.shape[0]
    vectors = (width + LANES - 1) // LANES
    starts = np.empty(min(length, _BLOCK_ROWS), np.intp)
    sums = _aligned(3 * min(vectors * LANES, _TILE_COLUMNS), _sum_dtype(x))
    for chunk in range(start // vectors, (stop + vectors - 1) // vectors):
        first = max(start - chunk * vectors, 0) * LANES
        last = min((stop - chunk * vectors) * LANES, width)
        top, bottom = length * chunk // chunks, length * (chunk + 1) // chunks
        for block in range(top, bottom, _BLOCK_ROWS):
            rows = min(_BLOCK_ROWS, bottom - block)
            for row in range(rows):
                starts[row] = (picked[block + row] if picked.size else block + row) * width
            for tile in range(first, last, _TILE_COLUMNS):
                end, at = min(tile + _TILE_COLUMNS, last), offset + chunk * width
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


@inline
def _absorb_lanes(table: Any, column: int, count: int, new: Any, factor: Any) -> Any:
    """Decay and update one vector of columns. Return its mean, variance and skipped count."""
    columns = table.shape[1]
    weight, mean, var, skipped = _read(table, column, count)
    learning = load(table, FROZEN * columns + column, count) == 0.0
    if not every(factor == 1.0):
        applied, retained = where(learning, factor, 1.0), RETAINED * columns + column
        weight = weight * applied
        store(table, retained, count, load(table, retained, count) * applied)
    left_out = where(learning, new[SKIPPED], 0.0)
    merged = combine(weight, mean, var, new[WEIGHT], new[MEAN], new[VAR])
    changed = learning & (new[WEIGHT] > 0.0)
    weight, mean = where(changed, merged[WEIGHT], weight), where(changed, merged[MEAN], mean)
    var = where(changed, merged[VAR], var)
    _write(table, column, count, (weight, mean, var, skipped + left_out))
    return mean, var, left_out


@kernel
def absorb(table: Any, moments: Any, factors: Any) -> bool:
    """Decay a table by one factor or one a column, add moments, and return if any were skipped."""
    columns, clean = table.shape[1], True
    for column in range(0, columns, LANES):
        count = columns - column
        factor = load(factors, column, count) if factors.size > 1 else cast(factors[0], np.float64)
        left_out = _absorb_lanes(table, column, count, _read(moments, column, count), factor)[2]
        clean &= every(left_out == 0.0)
    return not clean


@inline
def _terms(mean: Any, var: Any, scaling: Any, dtype: Any, inverse: bool) -> Any:
    """Return `shift`, `scale` and `offset`, for `(x - shift) * scale + offset`.

    In float32, `offset` carries the part of the mean that `shift` cannot hold.
    """
    floor, inside, outside, mean = scaling[0], scaling[1], scaling[2], mean * scaling[3]
    spread = sqrt(where(var < floor, floor, var) + inside) + outside
    if inverse:
        return cast(0.0, dtype), cast(spread, dtype), cast(mean, dtype)
    shift, scale, largest = cast(mean, dtype), 1.0 / spread, np.float64(np.finfo(dtype).max)
    scale = where(scale < largest, scale, largest)
    return shift, cast(scale, dtype), cast((cast(shift, np.float64) - mean) * scale, dtype)


@inline
def _apply_lanes(x: Any, out: Any, index: int, count: int, terms: Any, limit: Any) -> None:
    values = cast(load(x, index, count), _work_dtype(x, out))
    store(out, index, count, clip((values - terms[0]) * terms[1] + terms[2], -limit, limit))


@kernel
def coefficients(x: Any, out: Any, table: Any, inner: int, scaling: Any, inverse: bool) -> Any:
    """Return the three `_terms` of each column.

    The columns repeat to fill a vector and then for one more, so that a vector may run on into
    the next row.
    """
    width, features, dtype = x.shape[1], table.shape[1] - 1, _work_dtype(x, out)
    length = (LANES + width - 1) // width * width + LANES
    terms = np.empty((3, length), dtype)
    for column in range(0, features, LANES):
        _, mean, var, _ = _read(table, column, features - column)
        for row, term in enumerate(_terms(mean, var, scaling, dtype, inverse)):
            store(terms, row * length + column, LANES, term)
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
        _apply_lanes(x, out, index, count, (shift, scale, offset), bound)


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
def learn_and_apply(
    x: Any, out: Any, table: Any, inner: int, scaling: Any, factor: float, picked: Any
) -> bool:
    """Decay the table by `factor`, learn, and normalise. A negative `factor` only normalises.

    `picked` lists the rows to learn from, at least one, or is None for all.
    """
    rows, width = x.shape
    zero, skipped = np.intp(0), False  # a literal 0 would compile the callees once more
    if factor >= 0.0:
        listed = np.empty(0, np.intp) if picked is None else picked
        learned = listed.size or rows
        chunks, vectors = count_chunks(learned, width), (width + LANES - 1) // LANES
        moments = np.empty((MOMENT_ROWS, chunks * width + 1))
        measure(x, listed, moments, zero, chunks, zero, chunks * vectors)
        fold(moments, table.shape[1] - 1, inner, float(learned))
        skipped = absorb(table, moments, np.full(1, factor))
    terms = coefficients(x, out, table, inner, scaling, np.bool_(False))
    apply(x, out, terms, scaling[4], zero, rows)
    return skipped


def suits_columns(rows: int, width: int, itemsize: int) -> bool:
    """Return whether a vector of columns stays in the first-level cache, and all in the second."""
    spacing = max(math.gcd(width * itemsize, 4096), CACHE_LINE)  # of the lines that share a set
    return rows <= _BLOCK_ROWS and rows * spacing <= 1 << 15 and rows * width * itemsize <= 1 << 17


@inline
def _measure_columns(x: Any, starts: Any, first: int, column: int, count: int) -> Any:
    """Measure one vector of columns of a single block, whose first row starts at `first`."""
    zero = cast(0.0, _sum_dtype(x))
    sums = cast(load(x, first + column, count), _sum_dtype(x)), zero, zero
    if count >= LANES:  # as a constant, it lets each load convert its values on the way
        for start in starts:
            sums = _add_row(x, start + column, LANES, sums)
    else:
        for start in starts:
            sums = _add_row(x, start + column, count, sums)
    usable, block = _from_sums(sums[0], sums[1], sums[2], len(starts))
    return block if usable else _measure_usable(x, starts, column, count)


@lean_kernel
def step_by_columns(
    x: Any, out: Any, table: Any, inner: int, scaling: Any, factor: float, picked: Any
) -> bool:
    """Do what `learn_and_apply` does, one vector of columns at a time. Each is a feature.

    Here `picked` lists where the rows start in the flat batch.
    """
    (rows, width), clean = x.shape, True
    starts, limit = range(0, rows * width, width), _work_dtype(x, out)(scaling[4])
    for first in range(0, width, LANES):
        # The last vector overlaps the one before it, since AVX2 is slow to store a part of one.
        column = max(min(first, width - LANES), 0)
        count = width - column
        if factor < 0.0:
            _, mean, var, _ = _read(table, column, count)
        else:
            if picked is None:
                weight, mean, var, skipped = _measure_columns(x, starts, 0, column, count)
            else:
                weight, mean, var, skipped = _measure_columns(x, picked, picked[0], column, count)
            is_new = load(_LANE_NUMBERS, 0, LANES) >= first - column
            block = where(is_new, weight, 0.0), mean, var, where(is_new, skipped, 0.0)
            factors = where(is_new, cast(factor, np.float64), 1.0)
            mean, var, left_out = _absorb_lanes(table, column, count, block, factors)
            clean &= every(left_out == 0.0)
        terms = _terms(mean, var, scaling, _work_dtype(x, out), False)
        for start in starts:
            _apply_lanes(x, out, start + column, count, terms, limit)
    if factor >= 0.0:
        table[WEIGHT, width] = table[WEIGHT, width] * factor + (
            rows if picked is None else len(picked)
        )
        table[VAR, width], table[RETAINED, width] = 0.0, table[RETAINED, width] * factor
    return not clean
