"""Kernels that measure all leaves of a batch, and that merge them into tables and normalise them.

A program takes some features of one leaf, and one *chunk* of their values, some rows at a time.
`measure` writes only to each leaf's scratch: a copy of the table, and then the moments of each
chunk. Every program of `normalize` merges those of its own features, so none waits for another.

`sources` has each leaf's batch, and after those any final observations. `moments.py` describes
a `LEAF`.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from vecprep._ops.triton.device_faults import report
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
def _is_mine(LEAF: tl.constexpr, CHUNKS: tl.constexpr):
    """Return whether this program has a part in a leaf, which it cuts into at most `CHUNKS`."""
    tile = tl.program_id(0) - LEAF("first_tile")
    return (tile >= 0) & (tile < LEAF("tiles")) & (tl.program_id(1) < CHUNKS)


@triton.jit
def _features(LEAF: tl.constexpr):
    return (tl.program_id(0) - LEAF("first_tile")) * LEAF("columns") + tl.arange(0, LEAF("columns"))


@triton.jit
def _tile(start, stop, LEAF: tl.constexpr):
    """Return where the features' values from `start` on lie in the batch, and which exist."""
    rows, columns = start + tl.arange(0, LEAF("rows")), _features(LEAF)
    starts = rows // LEAF("inner") * (LEAF("features") * LEAF("inner")) + rows % LEAF("inner")
    inside = (rows < stop)[:, None] & (columns < LEAF("features"))[None, :]
    return starts[:, None] + (columns * LEAF("inner"))[None, :], inside


@triton.jit(do_not_specialize=["samples", "final_samples"])
def measure(tables, sources, scratch, switch, flags, samples, final_samples, LEAVES: tl.constexpr):
    """Store each chunk's moments. `flags` mask the final observations, or else the batch."""
    for leaf in tl.static_range(LEAVES("count")):
        if _is_mine(LEAVES(leaf), LEAVES(leaf)("measured")) & (tl.load(switch) != 0):
            _measure(
                tables[leaf], sources, scratch[leaf], flags, samples, final_samples,
                leaf, LEAVES("count"), LEAVES(leaf),
            )  # fmt: skip


@triton.jit
def _measure(
    table, sources, scratch, flags, samples, final_samples,
    INDEX: tl.constexpr, COUNT: tl.constexpr, LEAF: tl.constexpr,
):  # fmt: skip
    """Each lane sums about its own first value."""
    ROWS: tl.constexpr = LEAF("rows")
    COLUMNS: tl.constexpr = LEAF("columns")
    SUMS: tl.constexpr = LEAF("sums")
    chunk, chunks = tl.program_id(1), tl.minimum(tl.num_programs(1), LEAF("measured"))
    skipped, weights = tl.zeros((ROWS, COLUMNS), tl.int32), tl.zeros((ROWS, COLUMNS), tl.int32)
    pivots, totals = tl.zeros((ROWS, COLUMNS), SUMS), tl.zeros((ROWS, COLUMNS), SUMS)
    squares = tl.zeros((ROWS, COLUMNS), LEAF("squares"))
    for part in tl.static_range(INDEX, len(sources), COUNT):
        stop = (samples if part == INDEX else final_samples) * LEAF("values")
        for start in range(chunk * ROWS, stop, chunks * ROWS):
            places, inside = _tile(start, stop, LEAF)
            if flags is not None and part + COUNT >= len(sources):
                inside = inside & (tl.load(flags + places // LEAF("span"), inside, other=0) != 0)
            values = tl.load(sources[part] + places, inside, other=0)
            taken = inside & is_usable(values)
            pivots = tl.where(taken & (weights == 0), values.to(SUMS), pivots)
            deviations = tl.where(taken, values.to(SUMS), pivots) - pivots
            skipped += (inside & ~taken).to(tl.int32)
            weights += taken.to(tl.int32)
            totals += deviations
            squares += (deviations * deviations).to(squares.dtype)
    left_out = tl.sum(skipped, 0)
    weight, mean, var = pool(
        weights.to(tl.float64), pivots.to(tl.float64), totals.to(tl.float64), squares.to(tl.float64)
    )
    stride: tl.constexpr = LEAF("features") + 1
    columns = _features(LEAF)
    wanted = columns < LEAF("features")
    own = scratch + (chunk * MOMENT_ROWS + TABLE_ROWS) * stride + columns
    tl.store(own + WEIGHT * stride, weight, wanted)
    tl.store(own + MEAN * stride, mean, wanted)
    tl.store(own + VAR * stride, var, wanted)
    tl.store(own + SKIPPED * stride, left_out.to(tl.float64), wanted)
    if chunk == 0:
        for row in tl.static_range(TABLE_ROWS):
            kept = columns + row * stride
            tl.store(scratch + kept, tl.load(table + kept, wanted), wanted)
            if tl.program_id(0) == LEAF("first_tile"):
                last = row * stride + LEAF("features")
                tl.store(scratch + last, tl.load(table + last))


@triton.jit
def _merge(
    table, scratch, count, faults, settings, measured, INDEX: tl.constexpr, LEAF: tl.constexpr
):
    """Add the measured chunks to the table as it was, and return its mean and variance."""
    stride: tl.constexpr = LEAF("features") + 1
    columns, chunks = _features(LEAF), tl.arange(0, LEAF("measured"))
    wanted = columns < LEAF("features")
    places = scratch + ((chunks * MOMENT_ROWS + TABLE_ROWS) * stride)[:, None] + columns[None, :]
    inside = (chunks < measured)[:, None] & wanted[None, :]
    weights = tl.load(places + WEIGHT * stride, inside, other=0.0)
    means = tl.load(places + MEAN * stride, inside, other=0.0)
    squares = weights * tl.load(places + VAR * stride, inside, other=0.0)
    added, mean, var = pool(weights, means, tl.zeros_like(means), squares)
    skipped = tl.sum(tl.load(places + SKIPPED * stride, inside, other=0.0), 0)
    learning = tl.load(scratch + columns + FROZEN * stride, wanted, other=1.0) == 0
    if faults is not None:  # noqa: SIM102
        if tl.program_id(1) == 0:
            report(faults, INDEX, learning & (skipped > 0))

    rate, per_sample = tl.load(settings + RATE), tl.load(settings + PER_SAMPLE)
    old, samples = scratch + columns, (added + skipped) / LEAF("values")
    factor = decay_factor(samples, rate, per_sample)
    decayed = tl.load(old + WEIGHT * stride, wanted, other=0.0) * factor
    old_mean, old_var = _moments(scratch, LEAF)
    weight, mean, var = combine(decayed, old_mean, old_var, added, mean, var)
    mean = tl.where(learning & (added > 0), mean, old_mean)
    var = tl.where(learning & (added > 0), var, old_var)
    if tl.program_id(1) == 0:
        own = table + columns
        skipped += tl.load(old + SKIPPED * stride, wanted, other=0.0)
        retained = tl.load(old + RETAINED * stride, wanted, other=0.0) * factor
        tl.store(own + WEIGHT * stride, weight, learning)
        tl.store(own + MEAN * stride, mean, learning)
        tl.store(own + VAR * stride, var, learning)
        tl.store(own + SKIPPED * stride, skipped, learning)
        tl.store(own + RETAINED * stride, retained, learning)
        if tl.program_id(0) == LEAF("first_tile"):
            offered = tl.max(samples, 0)  # which all features share, unless a mask has their axes
            if count is not None:
                offered = tl.load(count).to(tl.float64)
            kept = decay_factor(offered, rate, per_sample)
            total, aged = WEIGHT * stride + stride - 1, RETAINED * stride + stride - 1
            tl.store(table + total, tl.load(scratch + total) * kept + offered)
            tl.store(table + aged, tl.load(scratch + aged) * kept)
    return mean, var


@triton.jit
def _moments(table, LEAF: tl.constexpr):
    own, wanted = table + _features(LEAF), _features(LEAF) < LEAF("features")
    mean = tl.load(own + MEAN * (LEAF("features") + 1), wanted, other=0.0)
    return mean, tl.load(own + VAR * (LEAF("features") + 1), wanted, other=1.0)


@triton.jit
def _mean_and_spread(mean, var, settings):
    var = tl.maximum(var, tl.load(settings + FLOOR)) + tl.load(settings + INSIDE)
    return mean * tl.load(settings + CENTER), tl.sqrt(var) + tl.load(settings + OUTSIDE)


@triton.jit
def _store(places, values, inside):
    if places.dtype.element_ty != tl.float64:
        values = values.to(tl.float32)
    tl.store(places, values.to(places.dtype.element_ty), inside)


@triton.jit
def _rescale(head, before, mean, spread, settings, LEAF: tl.constexpr):
    """Keep a linear head's denormalised outputs. The table `before` has the old statistics."""
    old_mean, old_var = _moments(before, LEAF)
    old_mean, old_spread = _mean_and_spread(old_mean, old_var, settings)
    columns, ratio = _features(LEAF), old_spread / spread
    for start in range(0, LEAF("inputs"), LEAF("rows")):
        inputs = start + tl.arange(0, LEAF("rows"))[:, None]
        places = head[0] + columns[None, :] * LEAF("inputs") + inputs
        inside = (inputs < LEAF("inputs")) & (columns < LEAF("features"))[None, :]
        weight = tl.load(places, inside, other=0).to(tl.float64)
        tl.debug_barrier()
        _store(places, weight * ratio[None, :], inside)
    bias = tl.load(head[1] + columns, columns < LEAF("features"), other=0).to(tl.float64)
    tl.debug_barrier()
    _store(head[1] + columns, bias * ratio + (old_mean - mean) / spread, columns < LEAF("features"))


@triton.jit(do_not_specialize=["samples", "final_samples", "measured"])
def normalize(
    tables, sources, targets, scratch, switch, count, head, faults, settings,
    samples, final_samples, measured, INVERSE: tl.constexpr, LEAVES: tl.constexpr,
):  # fmt: skip
    """Merge what `scratch` holds if `switch` is on, and then fill any `targets`."""
    for leaf in tl.static_range(LEAVES("count")):
        if _is_mine(LEAVES(leaf), LEAVES(leaf)("written")):
            if scratch is None:  # noqa: SIM114
                mean, var = _moments(tables[leaf], LEAVES(leaf))
            elif tl.load(switch) == 0:
                mean, var = _moments(tables[leaf], LEAVES(leaf))
            else:
                mean, var = _merge(
                    tables[leaf], scratch[leaf], count, faults, settings[leaf], measured,
                    leaf, LEAVES(leaf),
                )  # fmt: skip
            mean, spread = _mean_and_spread(mean, var, settings[leaf])
            if head is not None:  # noqa: SIM102
                if tl.load(switch) != 0:
                    _rescale(head, scratch[leaf], mean, spread, settings[leaf], LEAVES(leaf))
            if targets is not None:
                for part in tl.static_range(leaf, len(sources), LEAVES("count")):
                    _apply(
                        sources[part], targets[part], mean, spread, settings[leaf],
                        samples if part == leaf else final_samples, INVERSE, LEAVES(leaf),
                    )  # fmt: skip


@triton.jit
def _apply(x, out, mean, spread, settings, samples, INVERSE: tl.constexpr, LEAF: tl.constexpr):
    WORK: tl.constexpr = LEAF("work")
    if INVERSE:
        shift, scale, offset = tl.zeros_like(mean).to(WORK), spread.to(WORK), mean.to(WORK)
    else:
        shift, exact = mean.to(WORK), 1.0 / spread
        if tl.float32 == WORK:
            exact = tl.minimum(exact, 3.4028234663852886e38)
        # In float32 the offset carries the part of the mean that the shift cannot hold.
        scale, offset = exact.to(WORK), ((shift.to(tl.float64) - mean) * exact).to(WORK)
    limit, stop = tl.load(settings + LIMIT).to(WORK), samples * LEAF("values")
    chunks = tl.minimum(tl.num_programs(1), LEAF("written"))
    for start in range(tl.program_id(1) * LEAF("rows"), stop, chunks * LEAF("rows")):
        places, inside = _tile(start, stop, LEAF)
        values = tl.load(x + places, inside, other=0).to(WORK)
        values = (values - shift[None, :]) * scale[None, :] + offset[None, :]
        if not INVERSE:  # NaN stays NaN
            values = tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))
        _store(out + places, values, inside)
