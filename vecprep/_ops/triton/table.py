"""The layout and formulas of `_ops/table.py`, as Triton reads them."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from vecprep._ops import table

WEIGHT, MEAN, VAR, SKIPPED = map(tl.constexpr, (table.WEIGHT, table.MEAN, table.VAR, table.SKIPPED))
RETAINED, FROZEN, MOMENT_ROWS = map(tl.constexpr, (table.RETAINED, table.FROZEN, table.MOMENT_ROWS))
TABLE_ROWS, _LARGEST = map(tl.constexpr, (table.TABLE_ROWS, table.LARGEST))


@triton.jit
def is_usable(values):
    """Return for each value whether it may enter statistics."""
    if values.dtype == tl.float64:
        usable = tl.abs(values) <= tl.full((), _LARGEST, tl.float64)
    else:
        usable = tl.abs(values.to(tl.float32)) < float("inf")
    return usable


@triton.jit
def combine(a, mean_a, var_a, b, mean_b, var_b):
    """See `table.combine`."""
    weight = a + b
    divisor = tl.where(weight > 0, weight, 1.0)
    share_a, share_b = a / divisor, b / divisor
    gap = mean_b - mean_a
    var = var_a * share_a + var_b * share_b + (gap * share_a) * (gap * share_b)
    return weight, mean_a + gap * share_b, var


@triton.jit
def decay_factor(samples, rate, per_sample):
    """See `Decay.factor`."""
    factor = tl.where(samples > 0, rate, 1.0)
    if per_sample > 0:
        factor = tl.exp(samples * tl.log(rate))
    return factor


@triton.jit
def pool(weights, pivots, totals, squares):
    """Return the moments of all rows together, from each one's sums about its own pivot."""
    weight = tl.sum(weights, 0)
    share = 1.0 / tl.maximum(weight, 1.0)
    rough = tl.sum(weights * pivots + totals, 0) * share
    gaps = pivots - rough[None, :]
    moved = totals + weights * gaps
    shift = tl.sum(moved, 0) * share  # what rounding left of the mean
    var = tl.sum(squares + gaps * (totals + moved), 0) * share - shift * shift
    return weight, rough + shift, tl.maximum(var, 0.0)
