"""Drawing parameters, and checking those that a user gives."""

import math
from typing import Any

import numpy as np

from vecprep._ops.contract_images import Draw
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.numba.jit import inline, kernel
from vecprep._ops.numba.splitmix import STEP, mix
from vecprep._ops.stage import FIRST_THRESHOLD, KIND, LOW, MINUS, NORMAL, SPAN, THRESHOLDS, WHOLE

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def bind_draw(rules: np.ndarray) -> Draw:
    def draw(position: MirroredArray, count: int, device: Any) -> np.ndarray:
        table = np.empty((count, len(rules)), np.float32)
        _fill_table(position.write(), rules, table)
        return table

    return draw


@kernel
def _fill_table(state: np.ndarray, rules: np.ndarray, table: np.ndarray) -> None:
    count, columns = table.shape
    position = np.uint64(state[0])
    for column in range(columns):
        low, span = rules[column, LOW], rules[column, SPAN]
        kind, minus = int(rules[column, KIND]), int(rules[column, MINUS])
        thresholds = int(rules[column, THRESHOLDS])
        for sample in range(count):
            position += STEP
            uniform = np.int64(mix(position) >> np.uint64(24)) * 2.0**-40
            if thresholds:
                value = 0.0
                for index in range(thresholds):
                    value += uniform >= rules[column, FIRST_THRESHOLD + index]
            elif kind == WHOLE:
                taken = table[sample, column - minus] if minus else 0.0
                value = np.floor(uniform * (span - taken))
            else:
                value = (_as_normal(uniform) if kind == NORMAL else uniform) * span
            table[sample, column] = low + value
    for copy in range(len(state)):
        state[copy] = position


@inline
def _as_normal(uniform: float) -> float:
    """Solve erf(x) = 2 uniform - 1 by Newton's method; the quantile is x times the root of 2."""
    x, limit = 0.0, math.sqrt(2)
    for _ in range(9):
        x += (2 * uniform - 1 - math.erf(x)) * math.exp(x * x) * (math.sqrt(math.pi) / 2)
        x = min(max(x, -limit), limit)
    return x / (2 * limit) + 0.5


@kernel
def find_wrong_value(table: np.ndarray, rules: np.ndarray) -> int:
    """Give the flat index of a whole number outside its rule or a real one not finite, or -1."""
    count, columns = table.shape
    for column in range(columns):
        low, span, minus = rules[column, LOW], rules[column, SPAN], int(rules[column, MINUS])
        for sample in range(count):
            value = table[sample, column]
            if rules[column, KIND] == WHOLE:
                taken = table[sample, column - minus] if minus else 0.0
                is_right = value == np.floor(value) and low <= value < low + span - taken
            else:
                is_right = abs(value) <= _FLOAT32_MAX
            if not is_right:
                return sample * columns + column
    return -1
