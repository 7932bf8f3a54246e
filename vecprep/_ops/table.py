"""The layout of running moments, and the formulas that NumPy, Numba and torch share.

*Moments* are a float64 array with the rows `WEIGHT` to `SKIPPED`, and a column for each feature.
One more column, the last, holds in `WEIGHT` the samples offered, so that it merges and decays
like the rest. The *table* of a `RunningMeanStd` is moments with two more rows.
"""

from typing import Any, NamedTuple

import numpy as np

WEIGHT, MEAN, VAR, SKIPPED = range(4)
MOMENT_ROWS = 4
RETAINED = 4
"""The factor by which decay has shrunk the statistics of the last sync."""
FROZEN = 5
TABLE_ROWS = 6

LARGEST = 1e140
"""Values beyond this count as infinite, since a sum of their squares could be."""


class FeatureLayout(NamedTuple):
    """How a sample maps to features: its value `i` belongs to feature `i // inner % features`."""

    width: int
    features: int
    inner: int = 1

    def values_per_feature(self) -> int:  # torch 2.7 cannot trace a named tuple's property
        return self.width // max(self.features, 1)


class Decay(NamedTuple):
    """How old data lose weight."""

    rate: float
    per_sample: bool

    def factor(self, samples: Any) -> Any:
        """Return the factor on the old weight in an update with so many samples."""
        # The quotient is 1 with samples and 0 without, in a form that keeps a tensor in float64.
        return self.rate ** (samples if self.per_sample else samples / (samples + 1e-300))


def empty_table(features: int) -> np.ndarray:
    """Return the table before any data."""
    table = np.zeros((TABLE_ROWS, features + 1))
    table[VAR] = table[RETAINED] = 1.0
    return table


def combine(a: Any, mean_a: Any, var_a: Any, b: Any, mean_b: Any, var_b: Any) -> Any:
    """Return the weight, mean and variance of two groups with weights `a` and `b`, taken together.

        n    = a + b
        mean = mean_a + (mean_b - mean_a) b / n
        var  = (a var_a + b var_b) / n + (mean_b - mean_a)^2 a b / n^2

    A negative `b` takes a group out again. This is arithmetic alone, so that it serves arrays,
    tensors and the vectors of kernels.
    """
    weight = a + b
    divisor = weight + 1e-300  # changes nothing but 0 / 0
    share_a, share_b = a / divisor, b / divisor
    gap = mean_b - mean_a
    var = var_a * share_a + var_b * share_b + (gap * share_a) * (gap * share_b)
    return weight, mean_a + gap * share_b, var


def spread(var: Any, floor: float, inside: float, outside: float) -> Any:
    """Return the denominator of a normalisation. Each `epsilon_mode` sets one of the terms."""
    return np.sqrt(np.maximum(var, floor) + inside) + outside
