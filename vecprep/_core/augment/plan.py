"""What a transform does to images of one layout: its random parameters, and its stage.

The parameters of a batch are one float32 array, `drawn[sample, column]`, which one kernel call
fills however many transforms are combined. Each `Param`, a *field* of that array, names some of
its columns.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from vecprep._arrays.backend import Array, is_tensor
from vecprep._arrays.layout import Layout
from vecprep._arrays.rows import copy_of
from vecprep._ops import implementation_for
from vecprep._ops.binding import BoundStep, StepCache, guarded
from vecprep._ops.draws import find_invalid
from vecprep._ops.stage import FIRST_THRESHOLD, NORMAL, REAL, WHOLE, Stage, chain, run_parts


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


@lru_cache(maxsize=64)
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


class Plan:
    """A stage, and the parameters that it takes.

    A user's code is a stage of the kind "custom", whose one setting is `function(images, drawn)`.
    No implementation knows that kind, so a stage that contains one runs here, part by part. So
    does one that converts to floats anywhere but at its very end.

    Attributes:
        key: The entries of a batch whose plans have equal keys share their draw.
    """

    def __init__(self, stage: Stage, fields: Sequence[Param] = ()) -> None:
        self.is_built_in = _is_built_in(stage)
        self.stage = _grouped(stage) if stage.kind == "chain" and not self.is_built_in else stage
        self.layout, self.result, self.fields = stage.layout, stage.result, tuple(fields)
        # Only a user's parameters can depend on more than the size.
        self.key: tuple[Any, ...] = (
            self.layout.size if self.is_built_in else (*self.layout.size, self.fields)
        )
        self._parts = [] if self.is_built_in else [Plan(part) for part in self.stage.parts]
        self._steps = StepCache()

    def run(self, images: Array, drawn: Array, out: Array | None = None) -> Array:
        """Transform one array or tensor. All three arguments have been checked."""
        if self.is_built_in:
            drawn = drawn.contiguous() if is_tensor(drawn) else np.ascontiguousarray(drawn)
            if (result := self._steps.last(images, drawn)) is None:
                result = self._steps.bind(partial(_make_step, self.stage), images, drawn)
        elif self._parts:
            result = run_parts(self.stage, [part.run for part in self._parts], images, drawn)
        elif images.shape[0] == 0:
            result = copy_of(images).reshape(0, *self.result.shape)
        else:
            result = self.stage.settings[0](images, drawn)
        if out is None:
            return result
        out[...] = result
        return out


def make_plan(
    kind: str, image: Layout, result: Layout, fields: Sequence[Param], *settings: Any
) -> Plan:
    """Return the plan of a stage that has no parts."""
    return Plan(Stage(kind, image, result, count_columns(fields), settings), fields)


def _grouped(stage: Stage) -> Stage:
    """Join the built-in neighbours in a chain, so that an implementation can fuse them."""
    runs = [[stage.parts[0]]]
    for part in stage.parts[1:]:
        if _is_built_in(chain([*runs[-1], part])):
            runs[-1].append(part)
        else:
            runs.append([part])
    return chain([chain(run) for run in runs])


def _is_built_in(stage: Stage, is_last: bool = True) -> bool:
    if not stage.parts:
        return stage.kind != "custom" and (is_last or stage.kind != "convert")
    *others, last = stage.parts
    ends_well = _is_built_in(last, is_last and stage.kind == "chain")
    return ends_well and all([_is_built_in(part, False) for part in others])  # noqa: C419


def _make_step(stage: Stage, images: Array, drawn: Array) -> BoundStep:
    (apply,) = implementation_for(images, keeps_dtype=True).images.bind([stage], {}, [images]).apply
    return guarded(lambda images, drawn: apply(images, drawn, None), images, drawn)
