"""Advantages in one pass from the last step to the first, with all envs in vector registers."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import uint64

from vecprep._arrays.backend import (
    Array,
    host_view,
    is_tensor,
    same_kind,
    takes_device_path,
    to_numpy,
)
from vecprep._ops.binding import BoundStep
from vecprep._ops.numba.direct import matcher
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
    """Scan arrays of [row, lane], in which every `steps` rows are one rollout."""
    number = advantages.dtype.type
    gamma, decay, zero = number(gamma), number(decay), number(0)
    for start in range(0, len(rewards), steps):
        last = start + steps - 1
        for row in range(last, start - 1, -1):
            following, is_last = min(row + 1, last), (row == last) | (decay == zero)
            for lane in range(rewards.shape[1]):
                at = row, lane
                is_terminal, value, later = terminated[at], values[at], advantages[following, lane]
                error = _error(rewards[at], value, next_values[at], is_terminal, gamma, zero)
                total = error + (zero if is_terminal | truncated[at] | is_last else decay * later)
                advantage = total if mask is None or mask[at] else zero
                advantages[at], returns[at] = advantage, advantage + value


@lean_kernel
def _scan_few_lanes(  # type: ignore[no-untyped-def]
    advantages, returns, rewards, values, next_values, terminated, truncated, mask,
    gamma, decay, steps,
):  # fmt: skip
    """Do as `_scan` does, but compute the TD errors first, in one vector loop over all rows."""
    number, lanes = advantages.dtype.type, uint64(rewards.shape[1])
    gamma, decay, zero = number(gamma), number(decay), number(0)
    sums, carry, value = advantages.flat, returns.flat, values.flat
    reward, next_value = rewards.flat, next_values.flat
    is_terminated, is_truncated = terminated.flat, truncated.flat
    for i in range(rewards.size):
        error = _error(reward[i], value[i], next_value[i], is_terminated[i], gamma, zero)
        valid = mask is None or mask.flat[i]
        sums[i] = error if valid else zero
        carry[i] = decay if valid & ~(is_terminated[i] | is_truncated[i]) else zero
    size = steps * rewards.shape[1]
    for start in range(0, rewards.size, size):
        for at in range(start + size - rewards.shape[1] - 1, start - 1, -1):
            if carry[uint64(at)]:  # unsigned, or each index is tested for being negative
                sums[uint64(at)] += decay * sums[uint64(at) + lanes]
    for i in range(rewards.size):
        carry[i] = sums[i] + value[i]


@lean_kernel
def _scan_any(  # type: ignore[no-untyped-def]
    advantages, returns, rewards, values, next_values, terminated, truncated, mask,
    gammas, lambda_, steps, episodic, following,
):  # fmt: skip
    """Do as `_scan` does, with a gamma for each reward. `following` is each lane's next step."""
    lambda_, zero = advantages.dtype.type(lambda_), advantages.dtype.type(0)
    for row in range(len(rewards) - 1, -1, -1):
        is_last = (row + 1) % steps == 0
        for lane in range(rewards.shape[1]):
            at, later, advantage = (row, lane), -1 if is_last else following[lane], zero
            if mask is None or mask[at]:
                gamma, next_value = gammas[at], next_values[at]
                if later >= 0 and (terminated[at] or truncated[at]):
                    next_value, later = (
                        (next_value, -1) if episodic else (values[later, lane], later)
                    )
                is_terminal = episodic and terminated[at]
                advantage = _error(rewards[at], values[at], next_value, is_terminal, gamma, zero)
                if later >= 0 and gamma * lambda_:
                    advantage += gamma * lambda_ * advantages[later, lane]
                later = row
            elif episodic:
                later = -1
            advantages[at], returns[at], following[lane] = advantage, advantage + values[at], later


def _prepared(x: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return a contiguous array of a shape and dtype. Flags are repeated along further axes."""
    if x.dtype is dtype and x.shape == shape and x.flags.carray:
        return x
    if x.shape != shape:
        x = x.repeat(math.prod(shape[x.ndim :])).reshape(shape)
    return x.astype(dtype, order="C")


def _as_array(x: Any) -> Any:
    """View a tensor as an array, unless it needs another implementation."""
    if (view := host_view(x)) is not None:
        return view
    return to_numpy(x) if is_tensor(x) and not takes_device_path(x) else x  # bfloat16 is copied


def bind(episodic: bool, axis: int, *example: Any) -> BoundStep:
    like = *map(_as_array, example[:7]), example[7]
    shape, accepts = like[0].shape, matcher(*like)
    dtype = _FLOAT64 if like[1].dtype.char in "dg" else _FLOAT32
    dtypes = dtype, dtype, dtype, _BOOL, _BOOL, _BOOL
    size, steps, lanes = math.prod(shape), shape[axis], math.prod(shape[axis + 1 :])
    scan = _scan if lanes >= _FEW_LANES else _scan_few_lanes

    def prepared(arrays: Sequence[Any]) -> list[Any]:
        pairs = zip(arrays, dtypes, strict=True)
        return [x if x is None else _prepared(x, shape, kind) for x, kind in pairs]

    is_prepared = all(map(operator.is_, prepared(like[:6]), like))

    def estimate(*args: Any) -> tuple[np.ndarray, np.ndarray] | None:
        if not accepts(args):
            return None
        gamma, lambda_ = args[6:]
        advantages, returns = np.empty(shape, dtype), np.empty(shape, dtype)
        arrays: Any = advantages, returns, *(args[:6] if is_prepared else prepared(args[:6]))
        if size:
            if axis or len(shape) != 2:
                arrays = [x if x is None else x.reshape(-1, lanes) for x in arrays]
            if episodic and type(gamma) is float:
                scan(*arrays, gamma, gamma * lambda_, steps)
            else:
                gammas = np.full(shape, gamma, dtype).reshape(-1, lanes)
                _scan_any(*arrays, gammas, lambda_, steps, episodic, np.empty(lanes, np.int64))
        return advantages, returns

    def estimate_tensors(*args: Any) -> tuple[Array, Array] | None:
        like = args[first_tensor]
        arrays = [_as_array(x) for x in args[:7]]
        if not is_tensor(like) or (found := estimate(*arrays, *args[7:])) is None:
            return None
        return same_kind(found[0], like), same_kind(found[1], like)

    first_tensor = next((i for i, x in enumerate(example) if is_tensor(x)), -1)
    return estimate if first_tensor < 0 else estimate_tensors
