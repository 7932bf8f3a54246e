"""Hyperparameters that follow schedules."""

import math
import sys
import warnings
from collections.abc import Callable
from typing import Any, SupportsFloat, TypeAlias, TypedDict, Unpack

from vecprep._arrays.checks import check_bool, check_float, unwrap_scalar
from vecprep.rllib._hyperparameters import Value, module_values
from vecprep.rllib._run import Callback, Run, refuse_assignment
from vecprep.schedules import Constant, Cosine, Exponential, Linear, Piecewise

Schedule: TypeAlias = Callable[[int], SupportsFloat]
Setting: TypeAlias = Schedule | float | None


class Schedules(TypedDict, total=False):
    """The hyperparameters that can be scheduled."""

    lr: Setting
    gamma: Setting
    lambda_: Setting
    entropy_coeff: Setting
    clip_param: Setting
    vf_loss_coeff: Setting
    grad_clip: Setting
    tau: Setting
    actor_lr: Setting
    critic_lr: Setting
    alpha_lr: Setting


_NAMES = tuple(Schedules.__annotations__)


class ScheduleCallback(Callback):
    """Drive hyperparameters by schedules over the lifetime env steps.

    Values are set when the algorithm is built or restored, and after every iteration.
    `result["vecprep"]` holds the values for the next one.

    Args:
        relative: Multiply the config's own value, that of each optimizer and module, by the
            schedule. Tune can then search that value, and PBT can change it.
        **schedules: For `lr`, `gamma`, `lambda_`, `entropy_coeff`, `clip_param`,
            `vf_loss_coeff`, `grad_clip` or `tau`: any function from a step to a value, or a
            number. `lr` drives every optimizer; SAC's can also be driven apart, as
            `actor_lr`, `critic_lr` and `alpha_lr`.

    Examples:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> from vecprep.schedules import Linear
        >>> config = PPOConfig().callbacks(ScheduleCallback.of(lr=Linear(5e-4, 0, 1_000_000)))
    """

    def __init__(self, *, relative: bool = False, **schedules: Unpack[Schedules]) -> None:
        super().__init__()
        self._relative = check_bool("relative", relative)
        self._schedules: dict[str, Schedule] = {}
        self._fields: dict[str, tuple[str, ...]] = {}
        for name, schedule in schedules.items():
            if name not in _NAMES:
                raise TypeError(
                    f"ScheduleCallback drives {', '.join(_NAMES)}, and takes relative; got {name!r}"
                )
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

    def _start(self, run: Run) -> None:
        for name, schedule in self._schedules.items():
            fields = self._fields[name] = run.claim(name, self, relative=self._relative)
            for field in fields if self._relative else ():
                _check_multipliable(field, run.configured[field])
            for step in _turning_points(schedule):
                self._at(name, step, f"the end or a point of the schedule for {name}")
            if not self._relative:
                start = self._at(name, 0, f"the schedule for {name} at step 0")[name]
                for field in fields:
                    run.refuse_if_chosen(field, start.number)

    def _values(self, steps: int) -> dict[str, Value]:
        values: dict[str, Value] = {}
        for name in self._schedules:
            values |= self._at(name, steps, f"the schedule for {name} at step {steps}")
        return values

    def _at(self, name: str, step: Any, what: str) -> dict[str, Value]:
        """Return what one schedule sets at a step, checked."""
        number = unwrap_scalar(self._schedules[name](step))
        if not self._relative:
            return {name: Value(_check_range(name, number, what))}
        factor, values = check_float(what, number, 0), {}
        for field in self._fields[name]:
            configured = self._run.configured[field]
            for own in (configured, *module_values(self._run.algorithm.config, field).values()):
                if own is not None:
                    _check_range(field, own * factor, f"{what}, times the config's {own},")
            values[field] = Value(configured * factor, factor)
        return values


refuse_assignment(ScheduleCallback, "relative", *_NAMES)


def _check_range(name: str, number: Any, what: str) -> float:
    high = 1 if name in ("gamma", "lambda_", "tau") else math.inf
    return check_float(what, number, 0, high, above=name == "grad_clip")  # RLlib takes 0 as no step


def _check_multipliable(name: str, configured: float | None) -> None:
    what = f"relative=True multiplies config.{name}, which is {configured}"
    advice = "set it in config.training(...), or drive it by a ScheduleCallback that is absolute"
    if configured is None:
        raise ValueError(f"{what}: {advice}")
    if configured == 0:  # no error, since it may be one trial of a search
        warnings.warn(f"{what}, so the schedule changes nothing: {advice}", stacklevel=2)


def _turning_points(schedule: Schedule) -> list[float]:
    """Return the steps of a schedule's extremes; none for a user's function, of unknown range."""
    if isinstance(schedule, Piecewise):
        return [step for step, _ in schedule.points]
    return [sys.maxsize] if isinstance(schedule, Linear | Cosine | Exponential) else []
