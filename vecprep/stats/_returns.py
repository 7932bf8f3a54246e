"""Time-reversed returns over `[time, env]`, and rewards scaled by them, on either path."""

from typing import Any

import numpy as np

from vecprep._batch.backend import Array, same_kind, takes_device_path, to_numpy, to_tensor
from vecprep._batch.checks import check_flags, check_float, check_int, check_numbers
from vecprep.stats import _return_kernels


def backward_discounted_sum(
    rewards: Array, firsts: Array, gamma: float, *, initial: Array | None = None, time_axis: int = 0
) -> Array:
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
    shape = time_first(rewards, time_axis).shape
    steps, envs = shape[0], int(np.prod(shape[1:]))
    start = np.zeros(shape[1:]) if initial is None else check_numbers("initial", initial)
    if start.shape != shape[1:]:
        raise ValueError(f"initial must have shape {tuple(shape[1:])}, got {tuple(start.shape)}")
    table, restarts = (time_first(x, time_axis).reshape(steps, envs) for x in (rewards, firsts))
    if takes_device_path(rewards):
        start = None if initial is None else to_tensor(start, rewards.device).reshape(envs)
        sums = on_device(table, restarts, None, None, gamma, start)[0]
        return sums.reshape(shape).movedim(0, time_axis)
    start = to_numpy(start).astype(np.float64).reshape(envs)
    sums = on_host(as_floats(table), restarts, None, None, gamma, start)
    return same_kind(np.moveaxis(sums.reshape(shape), 0, time_axis), rewards)


def time_first(values: Array, time_axis: int) -> Array:
    """View an array or tensor with time as its first axis."""
    if isinstance(values, np.ndarray):
        return np.moveaxis(values, time_axis, 0) if time_axis else values
    return values.movedim(time_axis, 0)


def as_floats(rewards: Array) -> np.ndarray:
    """Give rewards as a C-contiguous float32 or float64 array."""
    array = to_numpy(rewards)
    dtype = np.float32 if array.dtype == np.float32 else np.float64
    return np.require(array, dtype, ("C", "A", "W"))


def on_host(
    rewards: np.ndarray, firsts: Any, dones: Any, real: Any, gamma: float, returns: np.ndarray
) -> np.ndarray:
    """Give the return after each step, and advance `returns` in place. Flags may be None."""

    def whole(flags: Any, default: bool) -> np.ndarray:
        if flags is None:
            return np.full(rewards.shape, default)
        return np.require(to_numpy(flags), requirements=("C", "W"))

    sums = np.empty(rewards.shape)
    flags = whole(firsts, False), whole(dones, False), whole(real, True)
    _return_kernels.accumulate(rewards, *flags, gamma, returns, sums)
    return sums


def on_device(
    rewards: Any, firsts: Any, dones: Any, real: Any, gamma: float, returns: Any
) -> tuple[Any, Any]:
    """Give the return after each step, and the returns to go on from. Flags may be None."""
    import torch

    from vecprep.stats._device import is_usable, widest_float

    device = rewards.device
    sums = rewards.to(widest_float(device))
    sums = torch.where(is_usable(sums), sums, 0.0)
    carry = torch.ones_like(sums) * gamma  # full_like would compile anew for each gamma
    if real is not None:
        real = to_tensor(real, device)
        sums, carry = sums * real, torch.where(real, carry, 1.0)
    if firsts is not None:
        carry = carry * ~to_tensor(firsts, device)
    if dones is not None:
        dones = to_tensor(dones, device)
        carry = torch.cat([carry[:1], carry[1:] * ~dones[:-1]])
    # A scan by doubling takes log(time) operations where a loop would take one a step.
    reach = 1
    while reach < len(sums):
        sums = torch.cat([sums[:reach], sums[reach:] + carry[reach:] * sums[:-reach]])
        carry = torch.cat([carry[:reach], carry[reach:] * carry[:-reach]])
        reach *= 2
    if returns is not None:
        sums = sums + carry * returns.to(sums.dtype).to(device)
    return sums, (sums[-1:] if dones is None else sums[-1:] * ~dones[-1:]).sum(0)


def scale_on_device(
    rewards: Any, var: Any, epsilon: float, clip: float | None, inverse: bool
) -> Any:
    """Scale rewards whose last axis is the env, or do the inverse."""
    import torch

    from vecprep.stats._device import widest_float

    work = widest_float(rewards.device)
    divisor = torch.where(var > epsilon, (var + epsilon).sqrt(), 1.0).to(work).to(rewards.device)
    if inverse:
        return rewards.to(work) * divisor
    scaled = rewards.to(work) / divisor
    return scaled if clip is None else scaled.clamp(-clip, clip)
