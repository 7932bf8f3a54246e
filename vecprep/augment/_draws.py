"""Random parameters: what a transform declares, how they are drawn, and how users see them.

Inside, the parameters of a batch are one float32 *table*, `[sample, column]`, drawn by one kernel
call however many transforms are combined. Users see its columns by name.
"""

import functools
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecprep._batch.backend import Array, is_compiling, is_tensor, to_numpy, to_tensor
from vecprep._batch.checks import check_int, check_numbers
from vecprep._batch.stateful import Commit
from vecprep._ops.numba.jit import kernel
from vecprep._ops.numba.splitmix import STEP, mix
from vecprep.augment._layout import Size


@dataclass(frozen=True)
class Field:
    """One named parameter of each sample, uniform from `low` to `high`, both included."""

    name: str
    low: float
    high: float
    dtype: str = "int64"
    """Or "bool", or "float32", whose given values may lie outside the range that is drawn."""
    shape: tuple[int, ...] = ()
    minus: int = 0
    """If set, `high` is lowered by the value this many columns earlier."""
    weights: tuple[float, ...] = ()
    """If set, the probabilities of 0, 1, 2 and so on."""

    def under(self, prefix: str) -> "Field":
        name = f"{prefix}/{self.name}"
        return Field(name, self.low, self.high, self.dtype, self.shape, self.minus, self.weights)


def flag(name: str, probability: float) -> Field:
    """Declare a parameter that is True with some probability."""
    return Field(name, 0, 1, "bool", weights=(1 - probability, probability))


def count_columns(fields: Sequence[Field]) -> int:
    """Give the width of the table that holds these fields."""
    return sum([math.prod(field.shape) for field in fields])


class Params(dict[str, Array]):
    """Arrays by name, with one row a sample. It remembers the image size that it was drawn for."""

    image_size: Size | None = None


class Stream:
    """A SplitMix64 generator. NumPy's take longer to call than this does to draw a whole table."""

    def __init__(self, seed: int | Sequence[int] | None) -> None:
        self.is_seeded = seed is not None
        self.state = np.random.SeedSequence(seed).generate_state(1, np.uint64)

    def draw(self, rules: np.ndarray, count: int) -> np.ndarray:
        """Draw a table for `count` samples."""
        table = np.empty((count, len(rules)), np.float32)
        _fill_table(self.state, rules, table)
        return table

    def spawn_seed(self) -> int:
        """Give a seed for another stream, and a different one next time."""
        seed = self.get_state()
        self.state += STEP
        return seed

    def get_state(self) -> int:
        return int(self.state[0])

    def prepare_load(self, state: Any) -> Commit:
        if type(state) is not int or not 0 <= state < 2**64:
            raise ValueError(f"the saved random state must be a 64-bit integer, got {state!r}")
        return lambda: self.state.fill(state)


def check_seed(seed: Any) -> int | None:
    """Require None or a whole number that is not negative."""
    return None if seed is None else check_int("seed", seed, 0)


_LOW, _SPAN, _IS_WHOLE, _MINUS, _THRESHOLDS, _FIRST_THRESHOLD = range(6)


@functools.lru_cache(maxsize=64)
def make_rules(fields: tuple[Field, ...]) -> np.ndarray:
    """Describe each column to the kernel that draws it."""
    most = max((len(field.weights) for field in fields), default=0)
    rules = np.zeros((len(fields), _FIRST_THRESHOLD + most))
    for rule, field in zip(rules, fields, strict=True):
        is_whole = field.dtype != "float32"
        sums = np.cumsum(field.weights)
        thresholds = sums[:-1] / sums[-1:]
        span = field.high - field.low + is_whole
        values = (field.low, span, is_whole, field.minus, len(thresholds), *thresholds)
        rule[: len(values)] = values
    return np.repeat(rules, [math.prod(field.shape) for field in fields], axis=0)


@kernel
def _fill_table(state: np.ndarray, rules: np.ndarray, table: np.ndarray) -> None:
    count, columns = table.shape
    for column in range(columns):
        low, span = rules[column, _LOW], rules[column, _SPAN]
        is_whole, minus = rules[column, _IS_WHOLE] != 0, int(rules[column, _MINUS])
        thresholds = int(rules[column, _THRESHOLDS])
        position = state[0]
        for sample in range(count):
            position += STEP
            uniform = np.int64(mix(position) >> np.uint64(24)) * 2.0**-40
            if thresholds:
                value = 0.0
                for index in range(thresholds):
                    value += uniform >= rules[column, _FIRST_THRESHOLD + index]
            elif is_whole:
                taken = table[sample, column - minus] if minus else 0.0
                value = np.floor(uniform * (span - taken))
            else:
                value = uniform * span
            table[sample, column] = low + value
        state[0] = position


def to_device(table: Array, device: Any) -> Any:
    """Move a table to a torch device without making the host wait for it."""
    if is_tensor(table):
        return table.to(device)
    tensor = sys.modules["torch"].from_numpy(table)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_params(table: Array, fields: Sequence[Field], size: Size) -> Params:
    """Name the columns of a table."""
    params, start = Params(), 0
    params.image_size = size
    for field in fields:
        stop = start + math.prod(field.shape)
        values = table[:, start:stop].reshape(len(table), *field.shape)
        if is_tensor(values):
            params[field.name] = values.to(getattr(sys.modules["torch"], field.dtype), copy=True)
        else:
            params[field.name] = values.astype(field.dtype)
        start = stop
    return params


def to_table(params: Any, fields: Sequence[Field], size: Size, images: Array) -> Array:
    """Check parameters against a batch and give their table.

    Values on an accelerator or in a compiled graph are not read, as that would stall it. Torch
    operations stay in bounds whatever they are.
    """
    count = images.shape[0]
    columns = _check_columns(params, fields, size, count)
    on_accelerator = is_tensor(images) and not images.is_cpu
    if is_compiling() or (on_accelerator and any(is_tensor(c) and not c.is_cpu for c in columns)):
        torch = sys.modules["torch"]
        tensors = [to_tensor(values, images.device, torch.float32) for values in columns]
        return torch.cat([images.new_zeros((count, 0), dtype=torch.float32), *tensors], 1)
    table = np.concatenate([np.empty((count, 0)), *map(to_numpy, columns)], axis=1)
    check_table(table, fields)
    return np.ascontiguousarray(table, np.float32)


def _check_columns(params: Any, fields: Sequence[Field], size: Size, count: int) -> list[Array]:
    advice = "draw them with this transform's sample(images)"
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict, got {type(params).__name__}: {advice}")
    names = [field.name for field in fields]
    if set(params) != set(names):
        raise ValueError(f"expected the parameters {names}, got {list(params)}: {advice}")
    drawn_for = params.image_size if isinstance(params, Params) else None
    if drawn_for is not None and drawn_for != size:
        raise ValueError(
            f"the parameters were drawn for images of size {drawn_for}, not {size}: {advice}"
        )
    columns = []
    for field in fields:
        values = params[field.name]
        if not is_compiling():
            values = check_numbers(f"the parameter {field.name!r}", values)
        if tuple(values.shape) != (count, *field.shape):
            raise ValueError(
                f"the parameter {field.name!r} has shape {tuple(values.shape)}, but a batch of "
                f"{count} needs {(count, *field.shape)}: {advice}"
            )
        columns.append(values.reshape(count, math.prod(field.shape)))
    return columns


def check_table(table: np.ndarray, fields: Sequence[Field]) -> None:
    """Require values that kernels can take, since those use them as offsets unchecked."""
    wrong = _find_wrong_value(table.astype(np.float64, order="C"), make_rules(tuple(fields)))
    if wrong < 0:
        return
    sample, column = divmod(wrong, table.shape[1])
    field = [field for field in fields for _ in range(math.prod(field.shape))][column]
    high = field.high - (table[sample, column - field.minus] if field.minus else 0)
    allowed = (
        "finite" if field.dtype == "float32" else f"a whole number from {field.low:g} to {high:g}"
    )
    raise ValueError(
        f"the parameter {field.name!r} must be {allowed}, got {table[sample, column]:g} for "
        f"sample {sample}: draw it with this transform's sample(images)"
    )


_FLOAT32_MAX = float(np.finfo(np.float32).max)


@kernel
def _find_wrong_value(table: np.ndarray, rules: np.ndarray) -> int:
    count, columns = table.shape
    for column in range(columns):
        low, span, minus = rules[column, _LOW], rules[column, _SPAN], int(rules[column, _MINUS])
        for sample in range(count):
            value = table[sample, column]
            if rules[column, _IS_WHOLE]:
                taken = table[sample, column - minus] if minus else 0.0
                is_right = value == np.floor(value) and low <= value < low + span - taken
            else:
                is_right = abs(value) <= _FLOAT32_MAX
            if not is_right:
                return sample * columns + column
    return -1
