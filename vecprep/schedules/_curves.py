"""Schedules: immutable functions from a step to a value, constant outside their range."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Any, SupportsFloat

from vecprep._arrays.checks import check_bool, check_float, unwrap_scalar
from vecprep._persistence.pickling import reduce_by_name

_LONG = 1000  # in a longer schedule, a step between 0 and 1 is a fraction passed by mistake


def _lerp(start: float, end: float, fraction: float) -> float:
    return _clamp(start * (1 - fraction) + end * fraction, start, end)


def _clamp(value: float, start: float, end: float) -> float:
    """Keep rounding from leaving the range: a gamma that ends at 1 must never pass it."""
    return min(max(value, min(start, end)), max(start, end))


def _set_fields(schedule: object, **values: Any) -> None:
    for name, value in values.items():
        object.__setattr__(schedule, name, value)  # the dataclasses are frozen


class _Schedule:
    _last_step: Any = 0  # the value is constant from this step on

    def for_sb3(self, total_steps: float) -> Callable[[float], float]:
        """Return this schedule as Stable-Baselines3 calls one: with the progress that remains.

        Args:
            total_steps: The step at which none remains: the `total_timesteps` of `learn`.

        Examples:
            >>> learning_rate = Linear(1e-3, 0, 2000).for_sb3(4000)
            >>> [learning_rate(remaining) for remaining in (1, 0.75, 0.5, 0)]
            [0.001, 0.0005, 0.0, 0.0]
        """
        return _ByProgress(self, check_float("total_steps", total_steps, 0, above=True))

    def _check_step(self, step: Any) -> float:
        at = check_float("step", unwrap_scalar(step))
        if 0 < at < 1 and self._last_step > _LONG:
            raise ValueError(
                f"this schedule takes a step up to {self._last_step:,.0f}, but got the fraction "
                f"{at}. Give Stable-Baselines3 schedule.for_sb3(total_timesteps)"
            )
        return at

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_by_name(self, self.__getstate__())


@dataclass(frozen=True)
class _ByProgress:
    schedule: Any
    total_steps: float

    def __call__(self, remaining: float) -> float:
        # Rounded, or the step at which a value jumps could be missed by a float's last digit.
        digits = 0 if self.schedule._last_step > _LONG else 6  # noqa: SLF001
        return self.schedule(round((1 - remaining) * self.total_steps, digits))

    def __reduce__(self) -> tuple[Any, ...]:
        return self.schedule.for_sb3, (self.total_steps,)  # a saved model names nothing private


@dataclass(frozen=True)
class _Ramp(_Schedule, ABC):
    """A change from `start`, at step `begin`, to `end`, `steps` steps later."""

    start: float
    end: float
    steps: float
    _: KW_ONLY
    begin: float = 0

    def __post_init__(self) -> None:
        check_float("steps", self.steps, 0, above=True)
        check_float("begin", self.begin, 0)
        _set_fields(self, start=check_float("start", self.start), end=check_float("end", self.end))

    @property
    def _last_step(self) -> float:
        return float(self.begin + self.steps)

    def __call__(self, step: SupportsFloat) -> float:
        """Return the value at a step."""
        progress = (self._check_step(step) - float(self.begin)) / float(self.steps)
        if progress <= 0:
            return self.start
        return self.end if progress >= 1 else self._between(progress)

    @abstractmethod
    def _between(self, progress: float) -> float:
        """Return the value at a progress strictly between 0 and 1."""


class Linear(_Ramp):
    """Go from one value to another in a straight line.

    With p = (step - begin) / steps held between 0 and 1, the value is start + (end - start) p.

    Args:
        start: The value up to step `begin`.
        end: The value from step `begin + steps` on.
        steps: How long the change takes.
        begin: The step at which it starts.

    Examples:
        >>> learning_rate = Linear(5e-4, 0, 100)
        >>> [learning_rate(step) for step in (0, 50, 100, 150)]
        [0.0005, 0.00025, 0.0, 0.0]
    """

    def _between(self, progress: float) -> float:
        return _lerp(self.start, self.end, progress)


class Cosine(_Ramp):
    """Go from one value to another along half a cosine wave, slowly at both ends.

    With p as in `Linear`, the value is start + (end - start) (1 - cos(pi p)) / 2.

    Args:
        start: The value up to step `begin`.
        end: The value from step `begin + steps` on.
        steps: How long the change takes.
        begin: The step at which it starts.

    Examples:
        >>> round(Cosine(1, 0, 90)(30), 6)
        0.75
    """

    def _between(self, progress: float) -> float:
        return _lerp(self.start, self.end, (1 - math.cos(math.pi * progress)) / 2)


class Exponential(_Ramp):
    """Go from one value to another by the same factor each step.

    With p as in `Linear`, the value is start (end / start)^p.

    Args:
        start: The value up to step `begin`. Not 0.
        end: The value from step `begin + steps` on. Not 0, and of the same sign as `start`.
        steps: How long the change takes.
        begin: The step at which it starts.

    Examples:
        >>> round(Exponential(1, 0.01, 100)(50), 6)
        0.1
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.start, self.end) <= 0 <= max(self.start, self.end):
            raise ValueError(
                f"no factor leads from start={self.start} to end={self.end}: both must be above "
                "0 or both below; Linear and Cosine can reach 0"
            )

    def _between(self, progress: float) -> float:
        size = abs(self.start) ** (1 - progress) * abs(self.end) ** progress
        return _clamp(math.copysign(size, self.start), self.start, self.end)


@dataclass(frozen=True, init=False)
class Piecewise(_Schedule):
    """Pass through given points, holding the first value before them and the last after them.

    Args:
        points: `(step, value)` pairs with rising steps, or a dict of them.
        interpolate: Join the points by straight lines. If False, a value holds from its step
            until the next point's.

    Examples:
        >>> warm_up_then_decay = Piecewise([(0, 0.0), (10, 1.0), (110, 0.0)])
        >>> [warm_up_then_decay(step) for step in (5, 10, 60, 500)]
        [0.5, 1.0, 0.5, 0.0]
        >>> Piecewise([(0, 0.2), (100, 0.1)], interpolate=False)(99)
        0.2
    """

    points: tuple[tuple[float, float], ...]
    interpolate: bool

    def __init__(
        self, points: Iterable[Iterable[float]] | Mapping[float, float], *, interpolate: bool = True
    ) -> None:
        pairs = points.items() if isinstance(points, Mapping) else points
        try:
            listed = [(step, value) for step, value in pairs]
        except (TypeError, ValueError):
            raise TypeError(f"points must be (step, value) pairs, got {points!r}") from None
        if not listed:
            raise ValueError("points must hold at least one (step, value) pair, got none")
        checked = tuple(
            (check_float("a point's step", step, 0), check_float("a point's value", value))
            for step, value in listed
        )
        for (earlier, _), (later, _) in pairwise(listed):
            if later <= earlier:
                raise ValueError(f"the points' steps must rise, got {earlier} and then {later}")
        _set_fields(self, points=checked, interpolate=check_bool("interpolate", interpolate))

    @property
    def _last_step(self) -> float:
        return self.points[-1][0]

    def __call__(self, step: SupportsFloat) -> float:
        """Return the value at a step."""
        at = self._check_step(step)
        passed = bisect_right(self.points, (at, math.inf))
        left_step, left = self.points[max(passed - 1, 0)]
        if not self.interpolate or passed in (0, len(self.points)):
            return left
        right_step, right = self.points[passed]
        return _lerp(left, right, (at - left_step) / (right_step - left_step))


@dataclass(frozen=True)
class Constant(_Schedule):
    """Return the same value at every step.

    Args:
        value: That value.

    Examples:
        >>> Constant(0.2)(1_000_000)
        0.2
    """

    value: float

    def __post_init__(self) -> None:
        _set_fields(self, value=check_float("value", self.value))

    def __call__(self, step: SupportsFloat) -> float:
        """Return the value at a step."""
        self._check_step(step)
        return self.value
