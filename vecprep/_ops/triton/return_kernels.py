"""Kernels for rewards.

Rewards are read as `[sample, feature]`, with a feature for each scale, a tile at a time. A step
has two halves: one advances the returns and measures each tile, and the other merges those moments
and scales. One program does both in one launch; several need a launch for each. The first half
writes only to scratch, so a step that is interrupted between the two has changed nothing.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from vecprep._ops import scaler
from vecprep._ops.triton.table import (
    FROZEN,
    MEAN,
    MOMENT_ROWS,
    RETAINED,
    SKIPPED,
    VAR,
    WEIGHT,
    combine,
    decay_factor,
    is_usable,
    pool,
)

GAMMA, EPSILON, LIMIT = map(tl.constexpr, (scaler.GAMMA, scaler.EPSILON, scaler.LIMIT))
RESTARTS, DECAY, PER_SAMPLE = map(tl.constexpr, (scaler.RESTARTS, scaler.DECAY, scaler.PER_SAMPLE))


@triton.jit
def _divisor(var, settings):
    epsilon = tl.load(settings + EPSILON)
    return tl.where(var > epsilon, tl.sqrt(var + epsilon), 1.0)


@triton.jit
def _clipped(values, settings, dtype: tl.constexpr):
    """Clip in the output's dtype. NaN stays NaN."""
    values, limit = values.to(dtype), tl.load(settings + LIMIT).to(dtype)
    return tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))


@triton.jit
def _tile(part, columns, samples, features, ROWS: tl.constexpr):
    rows = part * ROWS + tl.arange(0, ROWS)
    inside = (rows < samples)[:, None] & (columns < features)[None, :]
    return rows, rows[:, None] * features + columns[None, :], inside


@triton.jit(do_not_specialize=["samples"])
def scale_rewards(
    rewards,
    out,
    table,
    settings,
    samples,
    features,
    INVERSE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Scale and clip, or multiply back."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    _, lanes, inside = _tile(tl.program_id(0), columns, samples, features, ROWS)
    var = tl.load(table + VAR * (features + 1) + columns, columns < features, other=1.0)
    values, divisor = tl.load(rewards + lanes, inside).to(tl.float64), _divisor(var, settings)
    if INVERSE:
        result = (values * divisor[None, :]).to(out.dtype.element_ty)
    else:
        result = _clipped(values * (1.0 / divisor)[None, :], settings, out.dtype.element_ty)
    tl.store(out + lanes, result, inside)


@triton.jit
def _is_valid(flags, lanes, inside, width, FLAGS: tl.constexpr):
    """Return which lanes make a transition. `width` neighbours share a flag."""
    if FLAGS == "needs_reset":
        inside = inside & (tl.load(flags + lanes // width, inside, other=0) == 0)
    elif FLAGS == "valid":
        inside = inside & (tl.load(flags + lanes // width, inside, other=0) != 0)
    return inside


@triton.jit
def _store_moments(own, columns, features, returns, valid, usable):
    """Write a tile's moments."""
    stride, wanted = features + 1, columns < features
    taken = valid & usable
    weight, mean, var = pool(taken.to(tl.float64), tl.where(taken, returns, 0.0), 0.0, 0.0)
    own += columns
    tl.store(own + WEIGHT * stride, weight, wanted)
    tl.store(own + MEAN * stride, mean, wanted)
    tl.store(own + VAR * stride, var, wanted)
    tl.store(own + SKIPPED * stride, tl.sum((valid & ~usable).to(tl.int32), 0), wanted)


@triton.jit
def _merge(parts, count, table, settings, switch, columns, features, PARTS: tl.constexpr):
    """Add the tiles' moments to the table's copy that follows them; store it, return `var`."""
    stride, wanted, zero = features + 1, columns < features, tl.zeros(columns.shape, tl.float64)
    weight, mean, var, skipped, offered = zero, zero, zero, zero, tl.zeros((), tl.float64)
    for first in range(0, count, PARTS):
        indices = first + tl.arange(0, PARTS)
        starts = parts + indices * MOMENT_ROWS * stride
        places, inside = starts[:, None] + columns[None, :], (indices < count)[:, None] & wanted
        weights = tl.load(places + WEIGHT * stride, inside, other=0.0)
        means = tl.load(places + MEAN * stride, inside, other=0.0)
        squares = weights * tl.load(places + VAR * stride, inside, other=0.0)
        more, more_mean, more_var = pool(weights, means, 0.0, squares)
        weight, mean, var = combine(weight, mean, var, more, more_mean, more_var)
        skipped += tl.sum(tl.load(places + SKIPPED * stride, inside, other=0.0), 0)
        offered += tl.sum(tl.load(starts + WEIGHT * stride + features, indices < count, other=0.0))
    rate, per_sample = tl.load(settings + DECAY), tl.load(settings + PER_SAMPLE)
    factor, count_factor = (
        decay_factor(weight + skipped, rate, per_sample),
        decay_factor(offered, rate, per_sample),
    )
    before = parts + count * MOMENT_ROWS * stride + columns
    old_weight = tl.load(before + WEIGHT * stride, wanted, other=0.0) * factor
    old_mean = tl.load(before + MEAN * stride, wanted, other=0.0)
    old_var = tl.load(before + VAR * stride, wanted, other=1.0)
    is_off = 1 - tl.load(switch).to(tl.int32)
    learning = tl.load(table + FROZEN * stride + columns, wanted, other=1.0) + is_off == 0
    changed = learning & (weight > 0)
    weight, mean, var = combine(old_weight, old_mean, old_var, weight, mean, var)
    own = table + columns
    writes = learning & (columns < tl.where(tl.program_id(0) == 0, features, 0))
    counts = tl.program_id(0) + tl.program_id(1) + is_off == 0
    skipped += tl.load(own + SKIPPED * stride, writes, other=0.0)
    retained = tl.load(own + RETAINED * stride, writes, other=0.0) * factor
    offered += tl.load(table + WEIGHT * stride + features, counts, other=0.0) * count_factor
    all_retained = tl.load(table + RETAINED * stride + features, counts, other=0.0) * count_factor
    tl.debug_barrier()
    tl.store(own + WEIGHT * stride, weight, writes)
    tl.store(own + MEAN * stride, mean, writes & changed)
    tl.store(own + VAR * stride, var, writes & changed)
    tl.store(own + SKIPPED * stride, skipped, writes)
    tl.store(own + RETAINED * stride, retained, writes)
    tl.store(table + WEIGHT * stride + features, offered, counts)
    tl.store(table + RETAINED * stride + features, all_retained, counts)
    return tl.where(changed, var, old_var)


@triton.jit
def step_rewards(
    rewards,
    terminated,
    truncated,
    flags,
    switch,
    returns,
    table,
    settings,
    scratch,
    out,
    raw,
    present,
    samples,
    features,
    env_width,
    end_width,
    flag_width,
    FLAGS: tl.constexpr,
    LEARNS: tl.constexpr,
    ADVANCES: tl.constexpr,
    FINISHES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
):
    """Take either half of a step, or both. A width is how many rewards share an env or a flag."""
    parts, count, stride = scratch + samples * features, tl.cdiv(samples, ROWS), features + 1
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if ADVANCES:
        for part in range(tl.program_id(0), count, tl.num_programs(0)):
            rows, lanes, inside = _tile(part, columns, samples, features, ROWS)
            values = tl.load(rewards + lanes, inside, other=0).to(tl.float64)
            valid, usable = _is_valid(flags, lanes, inside, flag_width, FLAGS), is_usable(values)
            running = tl.load(returns + lanes, inside, other=0.0)
            advanced = running * tl.load(settings + GAMMA) + tl.where(usable, values, 0.0)
            running = tl.where(valid, advanced, running)
            tl.store(scratch + lanes, running, inside)
            if LEARNS:
                own = parts + part * MOMENT_ROWS * stride
                _store_moments(own, columns, features, running, valid, usable)
                if tl.program_id(1) == 0:  # a sample is offered if any of its features is
                    offered = tl.max(valid.to(tl.int32), 1)
                    for shift in range(COLUMNS, features, COLUMNS):
                        within = (rows < samples)[:, None] & (columns + shift < features)[None, :]
                        more = _is_valid(flags, lanes + shift, within, flag_width, FLAGS)
                        offered |= tl.max(more.to(tl.int32), 1)
                    tl.store(own + WEIGHT * stride + features, tl.sum(offered))
        if LEARNS:  # the others read this copy while the first writes the table
            copies = columns < tl.where(tl.program_id(0) == 0, features, 0)
            for row in tl.static_range(SKIPPED):
                before = tl.load(table + row * stride + columns, copies)
                tl.store(parts + (count * MOMENT_ROWS + row) * stride + columns, before, copies)
    if ADVANCES and FINISHES:
        tl.debug_barrier()
    if FINISHES:
        if LEARNS:
            var = _merge(parts, count, table, settings, switch, columns, features, PARTS)
        else:
            var = tl.load(table + VAR * stride + columns, columns < features, other=1.0)
        factor = (1.0 / _divisor(var, settings))[None, :]
        for part in range(tl.program_id(0), count, tl.num_programs(0)):
            rows, lanes, inside = _tile(part, columns, samples, features, ROWS)
            given = tl.load(rewards + lanes, inside, other=0)
            ended = tl.load(terminated + lanes // end_width, inside, other=0) != 0
            ended |= tl.load(truncated + lanes // end_width, inside, other=0) != 0
            running = tl.load(scratch + lanes, inside, other=0.0)
            restarts = tl.where(ended, tl.load(settings + RESTARTS), 0.0) > 0
            scaled = _clipped(given.to(tl.float64) * factor, settings, out.dtype.element_ty)
            tl.store(out + lanes, scaled, inside)
            tl.store(raw + lanes, given, inside)
            tl.store(returns + lanes, tl.where(restarts, 0.0, running), inside)
            leads = inside & (lanes % env_width == 0)
            tl.store(present + lanes // env_width, leads, leads)
            if FLAGS == "needs_reset":
                tl.store(flags + lanes // env_width, ended, leads)
