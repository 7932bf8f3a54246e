"""Random parameters as the columns of one array.

The parameters of a batch are one float32 array, `drawn[sample, column]`, which one kernel call
fills however many transforms are combined. Each `Param`, a *field* of that array, names some of
its columns.
"""

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from vecprep._ops.draws import find_invalid
from vecprep._ops.stage import FIRST_THRESHOLD, NORMAL, REAL, WHOLE


class Param(NamedTuple):
    """One random parameter of each sample, uniform from `low` to `high`, both included.

    Attributes:
        name: Its key in `params`.
        low: The least value.
        high: The greatest value. Whole numbers reach 2^24 at most.
        dtype: Only "float32" lets `apply` be given values outside the range.
        shape: That of one sample's values, which are drawn independently.
        weights: For whole numbers and booleans: how likely each is, from `low` on, in any scale.
        minus: For a whole number: the name of an earlier one, whose value lowers `high`.
        normal: For floats: a normal distribution in place of the uniform one, clipped to `low` and
            `high`, which lie two standard deviations from its mean.

    Examples:
        >>> box = [Param("side", 4, 8, "int64"), Param("top", 0, 64, "int64", minus="side")]
    """

    name: str
    low: float
    high: float
    dtype: Literal["float32", "int64", "bool"] = "float32"
    shape: tuple[int, ...] = ()
    weights: tuple[float, ...] = ()
    minus: str | None = None
    normal: bool = False


Param.__module__ = "vecprep.augment"


def spans(fields: Sequence[Param]) -> list[tuple[Param, slice]]:
    """Return each parameter with its columns."""
    found, start = [], 0
    for field in fields:
        found.append((field, slice(start, start + math.prod(field.shape))))
        start += math.prod(field.shape)
    return found


def count_columns(fields: Sequence[Param]) -> int:
    """Return how many values one sample draws."""
    return sum([math.prod(field.shape) for field in fields])


def shared_columns(fields: Sequence[Param], others: Sequence[Param]) -> list[tuple[slice, slice]]:
    """Return the columns, in both arrays, of each parameter that both declare identically."""
    theirs = dict(spans(others))
    names = {None, *(field.name for field in fields if field in theirs)}
    return [(own, theirs[f]) for f, own in spans(fields) if f in theirs and f.minus in names]


@functools.lru_cache(maxsize=64)
def make_rules(fields: tuple[Param, ...]) -> np.ndarray:
    """Describe each column to the kernel that draws it."""
    most = max((len(field.weights) for field in fields), default=0)
    rules = np.zeros((count_columns(fields), FIRST_THRESHOLD + most))
    starts = {field.name: columns.start for field, columns in spans(fields)}
    for field, columns in spans(fields):
        kind = WHOLE if field.dtype != "float32" else NORMAL if field.normal else REAL
        sums = np.cumsum(field.weights)
        thresholds = sums[:-1] / sums[-1:]
        span = field.high - field.low + (kind == WHOLE)
        minus = columns.start - starts[field.minus or field.name]
        values = (field.low, span, kind, minus, len(thresholds), *thresholds)
        rules[columns, : len(values)] = values
    return rules


def check_values(drawn: np.ndarray, fields: Sequence[Param]) -> np.ndarray:
    """Require values within their ranges, as CPU kernels trust them. Return a float32 copy."""
    invalid = find_invalid(drawn, make_rules(tuple(fields)))
    if invalid is None:
        return np.array(drawn, np.float32, order="C")
    sample, column = invalid
    starts = {field.name: columns.start for field, columns in spans(fields)}
    field = next(field for field, columns in spans(fields) if column < columns.stop)
    high = field.high - (drawn[sample, starts[field.minus]] if field.minus else 0)
    allowed = (
        "finite" if field.dtype == "float32" else f"a whole number from {field.low:g} to {high:g}"
    )
    raise ValueError(
        f"the parameter {field.name!r} must be {allowed}, got {drawn[sample, column]:g} for "
        f"sample {sample}: draw it with this transform's sample(images)"
    )
