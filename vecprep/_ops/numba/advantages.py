"""Advantages in one pass from the last step to the first, with all envs in vector registers."""

import math

import numpy as np
from numba import uint64

from vecprep._arrays.backend import Array, to_numpy
from vecprep._ops.numba.jit import inline, lean_kernel

_BOOL, _FLOAT32, _FLOAT64 = np.dtype(np.bool_), np.dtype(np.float32), np.dtype(np.float64)
_FEW_LANES = 16  # fewer do not repay starting a vector loop in each row


@inline
def _error(reward, value, next_value, terminated, gamma, zero):  # type: ignore[no-untyped-def]
    return reward + (zero if terminated else gamma * next_value) - value


@lean_kernel
def _scan(  # type: ignore[no-untyped-def]
    advantages, returns, rewards, values, next_values, terminated, truncated, mask,
    gamma, decay, steps,
):  # fmt: skip
    """Take [row, lane], where each `steps` rows are one rollout."""
    number = advantages.dtype.type
    gamma, decay, zero = number(gamma), number(decay), number(0)
    for start in range(0, len(rewards), steps):
        last = start + steps - 1
        for row in range(last, start - 1, -1):
            following, is_cut = min(row + 1, last), (row == last) | (decay == zero)
            for lane in range(rewards.shape[1]):
                at = row, lane
                ends, value, later = terminated[at], values[at], advantages[following, lane]
                error = _error(rewards[at], value, next_values[at], ends, gamma, zero)
                total = error + (zero if ends | truncated[at] | is_cut else decay * later)
                advantage = total if mask is None or mask[at] else zero
                advantages[at], returns[at] = advantage, advantage + value


@lean_kernel
def _scan_few_lanes(  # type: ignore[no-untyped-def]
    advantages, returns, rewards, values, next_values, terminated, truncated, mask,
    gamma, decay, steps,
):  # fmt: skip
    """Do the same, with vector loops over all rows for what does not depend on the next step."""
    number, lanes = advantages.dtype.type, uint64(rewards.shape[1])
    gamma, decay, zero = number(gamma), number(decay), number(0)
    sums, carry, value = advantages.flat, returns.flat, values.flat
    reward, next_value = rewards.flat, next_values.flat
    ends, cuts = terminated.flat, truncated.flat
    for i in range(rewards.size):
        error = _error(reward[i], value[i], next_value[i], ends[i], gamma, zero)
        real = mask is None or mask.flat[i]
        sums[i] = error if real else zero
        carry[i] = decay if real & ~(ends[i] | cuts[i]) else zero
    size = steps * rewards.shape[1]
    for start in range(0, rewards.size, size):
        for at in range(start + size - rewards.shape[1] - 1, start - 1, -1):
            if carry[uint64(at)]:  # unsigned, or each index is tested for being negative
                sums[uint64(at)] += decay * sums[uint64(at) + lanes]
    for i in range(rewards.size):
        carry[i] = sums[i] + value[i]


def _plain(x: Array, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if type(x) is not np.ndarray:
        x = to_numpy(x)
    if x.dtype is dtype and x.shape == shape and x.flags.carray:
        return x
    if x.shape != shape:
        x = x.repeat(math.prod(shape[x.ndim :])).reshape(shape)
    return x.astype(dtype, order="C")


def estimate(
    rewards: Array, values: Array, next_values: Array, terminated: Array,
    truncated: Array, mask: Array | None, gamma: float, lambda_: float, axis: int,
) -> tuple[Array, Array]:  # fmt: skip
    """See the contract."""
    if type(values) is not np.ndarray:
        values = to_numpy(values)
    shape, dtype = values.shape, _FLOAT64 if values.dtype.char in "dg" else _FLOAT32
    advantages, returns = np.empty(shape, dtype), np.empty(shape, dtype)
    arrays = (
        advantages,
        returns,
        _plain(rewards, shape, dtype),
        _plain(values, shape, dtype),
        _plain(next_values, shape, dtype),
        _plain(terminated, shape, _BOOL),
        _plain(truncated, shape, _BOOL),
        None if mask is None else _plain(mask, shape, _BOOL),
    )
    if values.size:
        if axis or len(shape) != 2:
            lanes = math.prod(shape[axis + 1 :])
            arrays = [x if x is None else x.reshape(-1, lanes) for x in arrays]  # type: ignore[assignment]
        scan = _scan if arrays[0].shape[1] >= _FEW_LANES else _scan_few_lanes
        scan(*arrays, gamma, gamma * lambda_, shape[axis])
    return advantages, returns
