"""Generalised advantage estimation (Schulman et al. 2016)."""

from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from vecprep._arrays.backend import Array, host_view, is_tensor, same_kind, to_tensor
from vecprep._arrays.checks import (
    check_float,
    check_int,
    check_mask,
    check_numbers,
    check_one_device,
)
from vecprep._arrays.types import ArrayLike, Numbers, Tensor
from vecprep._ops import host, implementation_for

_NAMES = ("rewards", "values", "next_values", "terminated", "truncated", "mask")
_USUAL_DTYPES = frozenset(map(np.dtype, ("bool", "float32", "float64")))


@overload
def gae(  # type: ignore[overload-overlap]
    rewards: NDArray[Any] | Numbers, values: NDArray[Any] | Numbers,
    next_values: NDArray[Any] | Numbers, terminated: NDArray[Any] | Numbers,
    truncated: NDArray[Any] | Numbers, *, gamma: float = 0.99, lambda_: float = 0.95,
    mask: NDArray[Any] | Numbers | None = None, time_axis: int = 0,
) -> tuple[NDArray[Any], NDArray[Any]]: ...  # fmt: skip
@overload
def gae(
    rewards: ArrayLike, values: ArrayLike, next_values: ArrayLike, terminated: ArrayLike,
    truncated: ArrayLike, *, gamma: float = 0.99, lambda_: float = 0.95,
    mask: ArrayLike | None = None, time_axis: int = 0,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def gae(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    *,
    gamma: float = 0.99,
    lambda_: float = 0.95,
    mask: Array | None = None,
    time_axis: int = 0,
) -> tuple[Array, Array]:
    """Give the generalised advantage estimates of a rollout, and the returns to fit a critic to.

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
        gamma: The discount.
        lambda_: 0 gives one-step errors, and 1 whole returns less the values.
        mask: Likewise; False where a step is no transition. Its advantage is 0 and cuts the sum.
        time_axis: Which axis of `rewards` is time, such as 1 for [env, time].

    Returns:
        Advantages and returns: tensors if any argument is one, and float32 unless `values` are
        float64.

    Examples:
        >>> no = [False, False, False]
        >>> gae([1, 1, 1], [2, 4, 6], [4, 6, 8], no, no, gamma=0.5, lambda_=0.5)[0].tolist()
        [0.9375, -0.25, -1.0]
    """
    if not (type(gamma) is type(lambda_) is float and 0 <= gamma <= 1 and 0 <= lambda_ <= 1):
        gamma, lambda_ = check_float("gamma", gamma, 0, 1), check_float("lambda_", lambda_, 0, 1)
    arrays = rewards, values, next_values, terminated, truncated, mask
    if type(time_axis) is int and time_axis == 0:  # the checks take longer than a small rollout
        if _need_no_checks(*arrays):
            return host.advantages.estimate(*arrays, gamma, lambda_, 0)
        views: Any = [host_view(x) for x in arrays]
        if (mask is None or views[-1] is not None) and _need_no_checks(*views):
            advantages, returns = host.advantages.estimate(*views, gamma, lambda_, 0)  # type: ignore[call-arg]
            return same_kind(advantages, values), same_kind(returns, values)

    named, axis = _checked(arrays, time_axis)
    tensors = [x for x in named.values() if is_tensor(x)]
    ops: Any = implementation_for(*tensors)  # mypy cannot count unpacked arguments
    if ops is host:
        advantages, returns = ops.advantages.estimate(*named.values(), gamma, lambda_, axis)
        like = tensors[0] if tensors else None
        return same_kind(advantages, like), same_kind(returns, like)
    check_one_device(named)
    device = next((x.device for x in tensors if not x.is_cpu), "cpu")
    moved = [None if x is None else to_tensor(x, device) for x in named.values()]
    return ops.advantages.estimate(*moved, gamma, lambda_, axis)


def _need_no_checks(rewards: Any, values: Any, nexts: Any, ends: Any, cuts: Any, mask: Any) -> bool:
    return (
        type(rewards) is type(values) is type(nexts) is type(ends) is type(cuts) is np.ndarray
        and rewards.shape == values.shape == nexts.shape == ends.shape == cuts.shape != ()
        and {rewards.dtype, values.dtype, nexts.dtype, ends.dtype, cuts.dtype} <= _USUAL_DTYPES
        and (
            mask is None
            or (type(mask) is np.ndarray and mask.dtype.kind == "b" and mask.shape == ends.shape)
        )
    )


def _checked(arrays: tuple[Any, ...], time_axis: int) -> tuple[dict[str, Array], int]:
    named: dict[str, Any] = {
        name: None if name == "mask" and x is None else check_numbers(name, x)
        for name, x in zip(_NAMES, arrays, strict=True)
    }
    shape, axis = tuple(named["rewards"].shape), check_int("time_axis", time_axis)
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
    return named, axis
