"""Generalised advantage estimation (Schulman et al. 2016)."""

from collections import defaultdict
from functools import partial
from numbers import Real
from typing import Any, overload

from numpy.typing import NDArray

from vecprep._arrays.backend import Array, host_view, is_compiling, is_tensor
from vecprep._arrays.checks import (
    check_bool,
    check_float,
    check_int,
    check_mask,
    check_numbers,
    check_one_device,
)
from vecprep._arrays.types import ArrayLike, Numbers, Tensor
from vecprep._ops import implementation_for
from vecprep._ops.binding import BoundStep, StepCache

_NAMES = ("rewards", "values", "next_values", "terminated", "truncated", "mask")
_steps_by_options: defaultdict[tuple[int, bool], StepCache] = defaultdict(StepCache)


@overload
def gae(  # type: ignore[overload-overlap]
    rewards: NDArray[Any] | Numbers, values: NDArray[Any] | Numbers,
    next_values: NDArray[Any] | Numbers, terminated: NDArray[Any] | Numbers,
    truncated: NDArray[Any] | Numbers, *, gamma: float | NDArray[Any] | Numbers = 0.99,
    lambda_: float = 0.95, mask: NDArray[Any] | Numbers | None = None, time_axis: int = 0,
    episodic: bool = True,
) -> tuple[NDArray[Any], NDArray[Any]]: ...  # fmt: skip
@overload
def gae(
    rewards: ArrayLike, values: ArrayLike, next_values: ArrayLike, terminated: ArrayLike,
    truncated: ArrayLike, *, gamma: float | ArrayLike = 0.99, lambda_: float = 0.95,
    mask: ArrayLike | None = None, time_axis: int = 0, episodic: bool = True,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def gae(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    *,
    gamma: Array = 0.99,
    lambda_: float = 0.95,
    mask: Array | None = None,
    time_axis: int = 0,
    episodic: bool = True,
) -> tuple[Array, Array]:
    """Return the generalised advantage estimates of a rollout, and the returns to fit a critic to.

        error[t]     = reward[t] + gamma * next_value[t] * (not terminated[t]) - value[t]
        advantage[t] = error[t] + gamma * lambda_ * advantage[t + 1] * (not ended[t])
        return[t]    = advantage[t] + value[t]

    An episode has ended where it is terminated or truncated. A term that is left out may be NaN.

    Args:
        rewards: [time, env, ...]. Agents or objectives on further axes are kept apart.
        values: Of the observations that the actions were chosen on, shaped like `rewards`.
        next_values: Of the observations that followed: after a truncation, of the final one.
        terminated: [time, env], or with more of the axes of `rewards`.
        truncated: Likewise.
        gamma: The discount, or one for each step or stream: it broadcasts against `rewards`.
        lambda_: 0 gives one-step errors, and 1 whole returns less the values.
        mask: Likewise; False where a step is no transition. Its advantage is 0 and cuts the sum.
        time_axis: Which axis of `rewards` is time, such as 1 for [env, time].
        episodic: False sums on through ends, as for intrinsic rewards. A masked step is then
            skipped without a discount, and the next value of an end is the next unmasked step's.

    Returns:
        Advantages and returns: tensors if any argument is one, and float32 unless `values` are
        float64.

    Examples:
        >>> no = [False, False, False]
        >>> gae([1, 1, 1], [2, 4, 6], [4, 6, 8], no, no, gamma=0.5, lambda_=0.5)[0].tolist()
        [0.9375, -0.25, -1.0]
    """
    if not (type(gamma) is type(lambda_) is float and 0 <= gamma <= 1 and 0 <= lambda_ <= 1):
        gamma, lambda_ = _check_gamma(gamma), check_float("lambda_", lambda_, 0, 1)
    if type(time_axis) is not int or type(episodic) is not bool:
        time_axis, episodic = check_int("time_axis", time_axis), check_bool("episodic", episodic)
    # Compiled code that read the shared cache would be compiled again whenever that changed.
    steps = StepCache() if is_compiling() else _steps_by_options[time_axis, episodic]
    args = rewards, values, next_values, terminated, truncated, mask, gamma, lambda_
    if (found := steps.last(*args)) is None and (found := steps.lookup(*args)) is None:
        found = steps.bind(partial(_bind, episodic, time_axis), *_check(args, time_axis), lambda_)
    return found


def _bind(episodic: bool, axis: int, *example: Any) -> BoundStep:
    return implementation_for(*example).advantages.bind(episodic, axis % example[0].ndim, *example)


def _check_gamma(gamma: Any) -> Any:
    """Require discounts from 0 to 1, unless reading them would wait for a device."""
    if isinstance(gamma, Real):
        return check_float("gamma", gamma, 0, 1)
    gamma = check_numbers("gamma", gamma)
    values = host_view(gamma) if is_tensor(gamma) else gamma
    if values is not None and values.size:
        for extreme in values.min(), values.max():
            check_float("gamma", extreme, 0, 1)
    return gamma


def _check(arrays: tuple[Any, ...], axis: int) -> list[Array]:
    named: dict[str, Any] = {
        name: None if name == "mask" and x is None else check_numbers(name, x)
        for name, x in zip(_NAMES, arrays[:6], strict=True)
    }
    shape = tuple(named["rewards"].shape)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"time_axis={axis} is no axis of rewards, whose shape is {shape}")
    axis %= len(shape)
    for name in _NAMES[1:3]:
        if named[name].shape != shape:
            raise ValueError(
                f"{name} must have the shape of rewards, {shape}, got {tuple(named[name].shape)}: "
                "give one value for each reward, and squeeze a critic's last axis"
            )
    fewest = max(axis + 1, min(len(shape), 2))  # with time alone, a flag would end every env
    for name in _NAMES[3:]:
        if (flags := named[name]) is not None and flags.shape != shape[: max(flags.ndim, fewest)]:
            fitting = " or ".join(str(shape[:axes]) for axes in range(fewest, len(shape) + 1))
            raise ValueError(f"{name} must have shape {fitting}, got {tuple(flags.shape)}")
    if (mask := named["mask"]) is not None:
        named["mask"] = check_mask("mask", mask, mask.shape)
    named["gamma"], own = arrays[6], tuple(getattr(arrays[6], "shape", ()))
    pairs = zip(own[::-1], shape[::-1], strict=False)
    if len(own) > len(shape) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"gamma must broadcast against rewards, {shape}, got {own}: for one at each step, "
            "give it an axis of size 1 for the envs"
        )
    check_one_device(named)
    return list(named.values())
