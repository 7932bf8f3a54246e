"""The layout and formulas of `_ops/table.py`, as Triton reads them."""

import triton
import triton.language as tl

from vecprep._ops import table

WEIGHT, MEAN, VAR, SKIPPED = map(tl.constexpr, (table.WEIGHT, table.MEAN, table.VAR, table.SKIPPED))
RETAINED, FROZEN, MOMENT_ROWS = map(tl.constexpr, (table.RETAINED, table.FROZEN, table.MOMENT_ROWS))
_LARGEST = tl.constexpr(table.LARGEST)


@triton.jit
def is_usable(values):
    """Tell for each float64 whether it may enter statistics."""
    return tl.abs(values) <= tl.full((), _LARGEST, tl.float64)


@triton.jit
def combine(a, mean_a, var_a, b, mean_b, var_b):
    """See `table.combine`."""
    weight = a + b
    divisor = tl.where(weight > 0, weight, 1.0)
    share_a, share_b = a / divisor, b / divisor
    gap = mean_b - mean_a
    var = var_a * share_a + var_b * share_b + (gap * share_a) * (gap * share_b)
    return weight, mean_a + gap * share_b, var
