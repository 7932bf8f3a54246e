"""Drawing parameters, and checking those that a user gives."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.numba.jit import inline, kernel
from vecprep._ops.numba.splitmix import STEP, mix
from vecprep._ops.stage import FIRST_THRESHOLD, KIND, LOW, MINUS, NORMAL, SPAN, THRESHOLDS, WHOLE
from vecprep._persistence.interrupts import run_atomically

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def draw(rules: Mapping[Any, np.ndarray], count: int, state: MirroredArray) -> dict[Any, Any]:
    """Draw the parameters of `count` samples, by each array of rules."""
    copies = state.write()
    if len(rules) == 1:  # one kernel call is atomic as it is
        ((key, own),) = rules.items()
        values = np.empty((count, len(own)), np.float32)
        _fill(copies, own, values)
        return {key: values}
    drawn = {key: np.empty((count, len(own)), np.float32) for key, own in rules.items()}
    run_atomically(*[partial(_fill, copies, own, drawn[key]) for key, own in rules.items()])
    return drawn


@kernel
def _fill(copies: np.ndarray, rules: np.ndarray, drawn: np.ndarray) -> None:
    count, columns = drawn.shape
    state = np.uint64(copies[0])
    for column in range(columns):
        low, span = rules[column, LOW], rules[column, SPAN]
        kind, minus = int(rules[column, KIND]), int(rules[column, MINUS])
        thresholds = int(rules[column, THRESHOLDS])
        for sample in range(count):
            state += STEP
            uniform = np.int64(mix(state) >> np.uint64(24)) * 2.0**-40
            if thresholds:
                value = 0.0
                for index in range(thresholds):
                    value += uniform >= rules[column, FIRST_THRESHOLD + index]
            elif kind == WHOLE:
                taken = drawn[sample, column - minus] if minus else 0.0
                value = np.floor(uniform * (span - taken))
            else:
                value = (_as_normal(uniform) if kind == NORMAL else uniform) * span
            drawn[sample, column] = low + value
    for copy in range(len(copies)):
        copies[copy] = state


@inline
def _as_normal(uniform: float) -> float:
    """Solve erf(x) = 2 uniform - 1 by Newton's method; the quantile is x times the root of 2."""
    x, limit = 0.0, math.sqrt(2)
    for _ in range(9):
        x += (2 * uniform - 1 - math.erf(x)) * math.exp(x * x) * (math.sqrt(math.pi) / 2)
        x = min(max(x, -limit), limit)
    return x / (2 * limit) + 0.5


@kernel
def find_invalid_index(drawn: np.ndarray, rules: np.ndarray) -> int:
    """Return the flat index of an integer out of its range or a float not finite, or -1."""
    count, columns = drawn.shape
    for column in range(columns):
        low, span, minus = rules[column, LOW], rules[column, SPAN], int(rules[column, MINUS])
        for sample in range(count):
            value = drawn[sample, column]
            if rules[column, KIND] == WHOLE:
                taken = drawn[sample, column - minus] if minus else 0.0
                is_right = value == np.floor(value) and low <= value < low + span - taken
            else:
                is_right = abs(value) <= _FLOAT32_MAX
            if not is_right:
                return sample * columns + column
    return -1
