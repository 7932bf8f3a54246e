"""Hyperparameters that follow schedules."""

import math
import sys
from collections.abc import Callable
from typing import Any, Self, SupportsFloat, TypeAlias, TypedDict, Unpack

from vecprep._batch.checks import check_float, unwrap_scalar
from vecprep.rllib._run import Callback, Run
from vecprep.schedules import Constant, Cosine, Exponential, Linear, Piecewise

Schedule: TypeAlias = Callable[[int], SupportsFloat]
Setting: TypeAlias = Schedule | float | None


class Schedules(TypedDict, total=False):
    """What can be driven."""

    lr: Setting
    gamma: Setting
    lambda_: Setting
    entropy_coeff: Setting
    clip_param: Setting
    actor_lr: Setting
    critic_lr: Setting
    alpha_lr: Setting


_NAMES = tuple(Schedules.__annotations__)


class ScheduleCallback(Callback):
    """Drive hyperparameters by schedules over the lifetime env steps.

    Values are set when the algorithm is built or restored, and after every iteration.
    `result["vecprep"]` holds those in force for the next one.

    Examples:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> from vecprep.schedules import Linear
        >>> config = PPOConfig().callbacks(ScheduleCallback.of(lr=Linear(5e-4, 0, 1_000_000)))
    """

    def __init__(self, **schedules: Unpack[Schedules]) -> None:
        super().__init__()
        self._schedules: dict[str, Schedule] = {}
        for name, schedule in schedules.items():
            if name not in _NAMES:
                raise TypeError(f"ScheduleCallback drives {', '.join(_NAMES)}, got {name!r}")
            if isinstance(schedule, list | tuple):
                raise TypeError(f"{name} must be a schedule: pass Piecewise({schedule})")
            if callable(schedule):
                self._schedules[name] = schedule
            elif schedule is not None:
                self._schedules[name] = Constant(check_float(f"{name}, if no schedule,", schedule))
        if not self._schedules:
            raise ValueError(
                "ScheduleCallback has nothing to drive: pass a schedule, as in "
                "ScheduleCallback.of(lr=Linear(5e-4, 0, 1_000_000))"
            )

    @classmethod
    def of(cls, **schedules: Unpack[Schedules]) -> type[Self]:
        """Give what `config.callbacks` takes.

        Args:
            **schedules: For `lr`, `gamma`, `lambda_`, `entropy_coeff` or `clip_param`: any
                function from a step to a value, or a number. `lr` drives every optimizer; SAC's
                can also be driven apart, as `actor_lr`, `critic_lr` and `alpha_lr`.
        """
        return cls._with(**schedules)

    def _start(self, run: Run) -> None:
        for name, schedule in self._schedules.items():
            run.claim(name, self)
            for step in _turning_points(schedule):
                self._value(name, step, f"the end or a point of the schedule for {name}")

    def _values(self, steps: int) -> dict[str, float]:
        return {
            name: self._value(name, steps, f"the schedule for {name} at step {steps}")
            for name in self._schedules
        }

    def _value(self, name: str, step: Any, what: str) -> float:
        high = 1 if name in ("gamma", "lambda_") else math.inf
        return check_float(what, unwrap_scalar(self._schedules[name](step)), 0, high)


def _turning_points(schedule: Schedule) -> list[float]:
    """List where a schedule has its extremes. A user's function may end where the run does."""
    if isinstance(schedule, Piecewise):
        return [step for step, _ in schedule.points]
    return [sys.maxsize] if isinstance(schedule, Linear | Cosine | Exponential) else []
