"""Kernels that measure a batch, and that merge it into a table and normalise it.

A program takes `COLUMNS` features and one *chunk* of their values, `ROWS` of each at a time.
`measure` writes only to a scratch tensor: a copy of the table, and then the moments of each chunk.
Every program of `normalize` merges those of its own features, so none waits for another, and
repeating that launch writes the same table again.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from vecprep._ops.triton.table import (
    FROZEN,
    MEAN,
    MOMENT_ROWS,
    RETAINED,
    SKIPPED,
    TABLE_ROWS,
    VAR,
    WEIGHT,
    combine,
    decay_factor,
    is_usable,
    pool,
)

# The settings lie in a tensor, since a float argument would arrive as float32.
FLOOR, INSIDE, OUTSIDE, CENTER, LIMIT, RATE, PER_SAMPLE = map(tl.constexpr, range(7))


@triton.jit
def _program(FEATURES: tl.constexpr, COLUMNS: tl.constexpr):
    """Return this program's chunk, the number of chunks, and its features."""
    tiles: tl.constexpr = (FEATURES + COLUMNS - 1) // COLUMNS
    columns = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)
    return tl.program_id(0) // tiles, tl.num_programs(0) // tiles, columns


@triton.jit
def _tile(start, stop, columns, FEATURES: tl.constexpr, INNER: tl.constexpr, ROWS: tl.constexpr):
    """Return where the features' values from `start` on lie in the batch, and which exist."""
    rows = start + tl.arange(0, ROWS)
    starts = rows // INNER * (FEATURES * INNER) + rows % INNER
    inside = (rows < stop)[:, None] & (columns < FEATURES)[None, :]
    return starts[:, None] + (columns * INNER)[None, :], inside


@triton.jit(do_not_specialize=["samples", "first"])
def measure(
    x,
    flags,
    table,
    scratch,
    samples,
    first,
    SPAN: tl.constexpr,
    SUMS: tl.constexpr,
    SQUARES: tl.constexpr,
    VALUES: tl.constexpr,
    FEATURES: tl.constexpr,
    INNER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Store each chunk's moments, from slot `first` on. A flag covers `SPAN` values of `x`.

    `VALUES` is how many each feature has in a sample. Each lane sums about its own first value.
    """
    chunk, chunks, columns = _program(FEATURES, COLUMNS)
    offered, weights = tl.zeros((ROWS, COLUMNS), tl.int32), tl.zeros((ROWS, COLUMNS), tl.int32)
    pivots, totals = tl.zeros((ROWS, COLUMNS), SUMS), tl.zeros((ROWS, COLUMNS), SUMS)
    squares = tl.zeros((ROWS, COLUMNS), SQUARES)
    for start in range(chunk * ROWS, samples * VALUES, chunks * ROWS):
        places, inside = _tile(start, samples * VALUES, columns, FEATURES, INNER, ROWS)
        if flags is not None:
            inside = inside & (tl.load(flags + places // SPAN, inside, other=0) != 0)
        values = tl.load(x + places, inside, other=0)
        taken = inside & is_usable(values)
        pivots = tl.where(taken & (weights == 0), values.to(SUMS), pivots)
        deviations = tl.where(taken, values.to(SUMS), pivots) - pivots
        offered += inside.to(tl.int32)
        weights += taken.to(tl.int32)
        totals += deviations
        squares += (deviations * deviations).to(SQUARES)
    weight, mean, var = pool(
        weights.to(tl.float64), pivots.to(tl.float64), totals.to(tl.float64), squares.to(tl.float64)
    )
    stride: tl.constexpr = FEATURES + 1
    wanted = columns < FEATURES
    own = scratch + ((first + chunk) * MOMENT_ROWS + TABLE_ROWS) * stride + columns
    tl.store(own + WEIGHT * stride, weight, wanted)
    tl.store(own + MEAN * stride, mean, wanted)
    tl.store(own + VAR * stride, var, wanted)
    tl.store(own + SKIPPED * stride, tl.sum(offered - weights, 0).to(tl.float64), wanted)
    if first + chunk == 0:
        for row in tl.static_range(TABLE_ROWS):
            places = columns + row * stride
            tl.store(scratch + places, tl.load(table + places, wanted), wanted)
            if tl.program_id(0) == 0:
                last = row * stride + FEATURES
                tl.store(scratch + last, tl.load(table + last))


@triton.jit
def _merge(
    scratch, measured, count, table, settings, columns, writes,
    CHUNKS: tl.constexpr, VALUES: tl.constexpr, FEATURES: tl.constexpr,
):  # fmt: skip
    """Add the measured chunks to the table as it was, and return its mean and variance."""
    stride: tl.constexpr = FEATURES + 1
    wanted, chunks = columns < FEATURES, tl.arange(0, CHUNKS)
    places = scratch + ((chunks * MOMENT_ROWS + TABLE_ROWS) * stride)[:, None] + columns[None, :]
    inside = (chunks < measured)[:, None] & wanted[None, :]
    weights = tl.load(places + WEIGHT * stride, inside, other=0.0)
    means = tl.load(places + MEAN * stride, inside, other=0.0)
    squares = weights * tl.load(places + VAR * stride, inside, other=0.0)
    added, mean, var = pool(weights, means, tl.zeros_like(means), squares)
    skipped = tl.sum(tl.load(places + SKIPPED * stride, inside, other=0.0), 0)

    rate, per_sample = tl.load(settings + RATE), tl.load(settings + PER_SAMPLE)
    old, samples = scratch + columns, (added + skipped) / VALUES
    factor = decay_factor(samples, rate, per_sample)
    decayed = tl.load(old + WEIGHT * stride, wanted, other=0.0) * factor
    old_mean = tl.load(old + MEAN * stride, wanted, other=0.0)
    old_var = tl.load(old + VAR * stride, wanted, other=1.0)
    learning = tl.load(old + FROZEN * stride, wanted, other=1.0) == 0
    weight, mean, var = combine(decayed, old_mean, old_var, added, mean, var)
    mean = tl.where(learning & (added > 0), mean, old_mean)
    var = tl.where(learning & (added > 0), var, old_var)
    if writes:
        own = table + columns
        skipped += tl.load(old + SKIPPED * stride, wanted, other=0.0)
        retained = tl.load(old + RETAINED * stride, wanted, other=0.0) * factor
        tl.store(own + WEIGHT * stride, weight, learning)
        tl.store(own + MEAN * stride, mean, learning)
        tl.store(own + VAR * stride, var, learning)
        tl.store(own + SKIPPED * stride, skipped, learning)
        tl.store(own + RETAINED * stride, retained, learning)
    if tl.program_id(0) == 0:
        offered = tl.max(samples, 0)  # which all features share, unless a mask has their axes
        if count is not None:
            offered = tl.load(count).to(tl.float64)
        kept = decay_factor(offered, rate, per_sample)
        total, aged = WEIGHT * stride + FEATURES, RETAINED * stride + FEATURES
        tl.store(table + total, tl.load(scratch + total) * kept + offered)
        tl.store(table + aged, tl.load(scratch + aged) * kept)
    return mean, var


@triton.jit(do_not_specialize=["samples", "measured"])
def normalize(
    table,
    settings,
    scratch,
    count,
    x,
    out,
    samples,
    measured,
    INVERSE: tl.constexpr,
    WORK: tl.constexpr,
    CHUNKS: tl.constexpr,
    VALUES: tl.constexpr,
    FEATURES: tl.constexpr,
    INNER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Merge the moments in `scratch` if there is one, and then normalise `x` if there is one."""
    chunk, chunks, columns = _program(FEATURES, COLUMNS)
    if scratch is None:
        mean = tl.load(table + MEAN * (FEATURES + 1) + columns, columns < FEATURES, other=0.0)
        var = tl.load(table + VAR * (FEATURES + 1) + columns, columns < FEATURES, other=1.0)
    else:
        mean, var = _merge(
            scratch, measured, count, table, settings, columns, chunk == 0, CHUNKS, VALUES, FEATURES
        )
    if x is not None:
        mean *= tl.load(settings + CENTER)
        var = tl.maximum(var, tl.load(settings + FLOOR)) + tl.load(settings + INSIDE)
        spread = tl.sqrt(var) + tl.load(settings + OUTSIDE)
        if INVERSE:
            shift, scale, offset = tl.zeros_like(mean).to(WORK), spread.to(WORK), mean.to(WORK)
        else:
            shift, exact = mean.to(WORK), 1.0 / spread
            if tl.float32 == WORK:
                exact = tl.minimum(exact, 3.4028234663852886e38)
            # In float32 the offset carries the part of the mean that the shift cannot hold.
            scale, offset = exact.to(WORK), ((shift.to(tl.float64) - mean) * exact).to(WORK)
        limit = tl.load(settings + LIMIT).to(WORK)
        for start in range(chunk * ROWS, samples * VALUES, chunks * ROWS):
            places, inside = _tile(start, samples * VALUES, columns, FEATURES, INNER, ROWS)
            values = tl.load(x + places, inside, other=0).to(WORK)
            values = (values - shift[None, :]) * scale[None, :] + offset[None, :]
            if not INVERSE:  # NaN stays NaN
                values = tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))
            if out.dtype.element_ty != tl.float64:
                values = values.to(tl.float32)
            tl.store(out + places, values.to(out.dtype.element_ty), inside)
