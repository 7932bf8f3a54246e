"""Kernels that measure a batch, merge it into a table, and normalise it.

A batch is read as rows of `width` columns, one sample a row. Every column is measured by itself,
in an order that no split over threads changes. Column `c` belongs to feature
`c // inner % features`, which covers statistics per element and per channel in either layout.
"""

from typing import Any

import numpy as np
from numba.core import types
from numba.extending import overload

from vecprep._batch.jit import inline, kernel
from vecprep._batch.simd import LANES, cast, every, load, store, where
from vecprep.stats._moments import (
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
_TILE_COLUMNS = 512  # their sums stay in the first-level cache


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
def clip(values: Any, limit: Any) -> Any:
    """Clip lane by lane; NaN stays NaN."""
    values = where(values > limit, limit, values)
    return where(values < -limit, -limit, values)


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


@kernel
def measure(x: Any, picked: Any, moments: Any, offset: int, start: int, stop: int) -> None:
    """Write the moments of the columns in vectors `start` to `stop`, from column `offset` on.

    `picked` lists the rows to take; an empty list means all. There is at least one row.
    """
    width, dtype = x.shape[1], _sum_dtype(x)
    length = picked.size or x.shape[0]
    first, last = start * LANES, min(stop * LANES, width)
    starts = np.empty(min(length, _BLOCK_ROWS), np.intp)
    sums = np.empty(2 * min((stop - start) * LANES, _TILE_COLUMNS), dtype)
    for block in range(0, length, _BLOCK_ROWS):
        rows = min(_BLOCK_ROWS, length - block)
        share = 1.0 / rows
        for row in range(rows):
            starts[row] = (picked[block + row] if picked.size else block + row) * width
        for tile in range(first, last, _TILE_COLUMNS):
            for group in range(0, rows, _GROUP_ROWS):
                group_end = min(group + _GROUP_ROWS, rows)
                for column in range(tile, min(tile + _TILE_COLUMNS, last), LANES):
                    count, slot = last - column, 2 * (column - tile)
                    pivot = cast(load(x, starts[0] + column, count), dtype)
                    total, squares = cast(0, dtype), cast(0, dtype)
                    if group:
                        total, squares = load(sums, slot, LANES), load(sums, slot + LANES, LANES)
                    for row in range(group, group_end):
                        deviation = cast(load(x, starts[row] + column, count), dtype) - pivot
                        total += deviation
                        squares += deviation * deviation
                    if group_end < rows:
                        store(sums, slot, LANES, total)
                        store(sums, slot + LANES, LANES, squares)
                        continue
                    base, second = cast(pivot, np.float64), cast(squares, np.float64)
                    if every(base * base + second < LARGEST * LARGEST / 4):
                        shift = cast(total, np.float64) * share
                        zero = cast(0.0, np.float64)
                        found = zero + rows, base + shift, second * share - shift * shift, zero
                    else:
                        found = _measure_usable(x, starts, rows, column, count)
                    if block:
                        found = _join(_read(moments, offset + column, count), found)
                    _write(moments, offset + column, count, found)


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
def absorb(table: Any, moments: Any, fade: float) -> bool:
    """Multiply a table's weights by `fade`, add moments, and tell whether values were skipped."""
    columns, clean = table.shape[1], True
    for column in range(0, columns, LANES):
        count = columns - column
        weight, mean, var, skipped = _read(table, column, count)
        new = _read(moments, column, count)
        learning = load(table, FROZEN * columns + column, count) == 0.0
        if fade != 1.0:
            factor = where(learning, fade, cast(1.0, np.float64))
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

    In float32, `offset` carries the part of the mean that `shift` cannot hold.
    """
    width, features, dtype = x.shape[1], table.shape[1] - 1, _work_dtype(x, out)
    floor, inside, outside, center = scaling[0], scaling[1], scaling[2], scaling[3]
    terms = np.empty((3, width), dtype)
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
    for row in range(3 if width > features else 0):
        first = row * width
        for feature in range(features - 1, -1, -1):  # backwards, so none is overwritten unread
            value = cast(terms[row, feature], dtype)
            for column in range(0, inner, LANES):
                store(terms, first + feature * inner + column, inner - column, value)
        filled = features * inner
        while filled < width:
            size = min(filled, width - filled)
            for column in range(0, size, LANES):
                repeated = load(terms, first + column, size - column)
                store(terms, first + filled + column, size - column, repeated)
            filled += size
    return terms


@kernel
def apply(x: Any, out: Any, terms: Any, limit: float, start: int, stop: int) -> None:
    """Normalise the rows from `start` to `stop`."""
    width, bound = x.shape[1], terms.dtype.type(limit)
    for group in range(start, stop, _GROUP_ROWS // 2):
        group_end = min(group + _GROUP_ROWS // 2, stop)
        for column in range(0, width, LANES):
            count = width - column
            shift = load(terms, column, count)
            scale = load(terms, width + column, count)
            offset = load(terms, 2 * width + column, count)
            for index in range(group * width + column, group_end * width + column, width):
                values = cast(load(x, index, count), terms.dtype)
                store(out, index, count, clip((values - shift) * scale + offset, bound))


@kernel
def learn_and_apply(x: Any, out: Any, table: Any, inner: int, scaling: Any, fade: float) -> bool:
    """Do a whole step in one call. A negative `fade` only normalises."""
    rows, width = x.shape
    zero, skipped = np.intp(0), False  # a literal 0 would compile the callees once more
    if fade >= 0.0:
        moments = np.empty((MOMENT_ROWS, width + 1))
        measure(x, np.empty(0, np.intp), moments, zero, zero, (width + LANES - 1) // LANES)
        fold(moments, table.shape[1] - 1, inner, float(rows))
        skipped = absorb(table, moments, fade)
    terms = coefficients(x, out, table, inner, scaling, np.bool_(False))
    apply(x, out, terms, scaling[4], zero, rows)
    return skipped
