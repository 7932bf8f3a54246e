"""Time-reversed returns."""

from typing import Any, overload

from numpy.typing import NDArray

from vecprep._arrays.checks import check_flags, check_float, check_int, check_numbers
from vecprep._arrays.rows import move_axis
from vecprep._arrays.types import ArrayLike, ArrayT, Numbers
from vecprep._ops import implementation_for


@overload
def backward_discounted_sum(
    rewards: ArrayT,
    firsts: ArrayLike,
    gamma: float,
    *,
    initial: ArrayLike | None = ...,
    time_axis: int = ...,
) -> ArrayT: ...
@overload
def backward_discounted_sum(
    rewards: Numbers | tuple[Any, ...],
    firsts: ArrayLike,
    gamma: float,
    *,
    initial: ArrayLike | None = ...,
    time_axis: int = ...,
) -> NDArray[Any]: ...
def backward_discounted_sum(
    rewards: Any, firsts: Any, gamma: float, *, initial: Any = None, time_axis: int = 0
) -> Any:
    """Sum past rewards with discount: the time-reversed return.

        R[t] = rewards[t] + gamma * (0 if firsts[t] else R[t - 1])

    A reward that is not finite adds nothing.

    Args:
        rewards: A time axis, and any others.
        firsts: True where a step is the first of its episode; the shape of `rewards`.
        gamma: The discount, from 0 to 1.
        initial: `R[-1]`, with the shape of one step; None is 0.
        time_axis: The axis of time.

    Returns:
        `R`, as float64 (float32 on a device without it), of the kind and shape of `rewards`.

    Examples:
        >>> backward_discounted_sum([1, 1, 1, 1], [True, False, False, True], 0.5)
        array([1.  , 1.5 , 1.75, 1.  ])
    """
    rewards = check_numbers("rewards", rewards)
    firsts = check_flags("firsts", firsts, rewards.shape)
    gamma = check_float("gamma", gamma, 0, 1)
    if not -rewards.ndim <= check_int("time_axis", time_axis) < rewards.ndim:
        raise ValueError(f"time_axis={time_axis} is no axis of rewards of shape {rewards.shape}")
    steps, firsts = move_axis(rewards, time_axis, 0), move_axis(firsts, time_axis, 0)
    start = None if initial is None else check_numbers("initial", initial)
    if start is not None and start.shape != steps.shape[1:]:
        expected = tuple(steps.shape[1:])
        raise ValueError(f"initial must have shape {expected}, got {tuple(start.shape)}")
    sums = implementation_for(rewards).returns.accumulate(steps, firsts, gamma, start)
    return move_axis(sums, 0, time_axis)
