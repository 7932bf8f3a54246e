"""Kernels for time-reversed returns."""

from typing import Any

import numpy as np
from numba.core import types
from numba.extending import overload

from vecprep._ops.numba.jit import inline, kernel, lean_kernel
from vecprep._ops.numba.moment_kernels import is_usable
from vecprep._ops.numba.simd import LANES, cast, clip, every, load, prefetch, store, total, where
from vecprep._ops.scaler import EPSILON, GAMMA, LIMIT, RESTARTS
from vecprep._ops.table import LARGEST, MEAN, SKIPPED, VAR, WEIGHT, combine, spread

_AHEAD = 64  # envs
_ONES = np.ones(LANES, np.uint8)


@inline
def _usable_part(rewards: Any) -> Any:
    """A reward that is not finite adds nothing."""
    return where(is_usable(rewards), rewards, 0.0)


@inline
def _advance(returns: Any, rewards: Any, gamma: float, real: Any) -> Any:
    """Give `R = gamma R + r` where a step is real."""
    return where(real, returns * gamma + rewards, returns)


@inline
def _divisor(var: float, epsilon: float) -> float:
    """Give the divisor of rewards: 1 until returns vary, or first rewards would blow up."""
    return spread(var, 0.0, epsilon, 0.0) if var > epsilon else 1.0


@kernel
def accumulate(
    rewards: Any, firsts: Any, dones: Any, real: Any, gamma: float, returns: Any, sums: Any
) -> None:
    """Write the return after each step, all flat, and leave `returns` ready for the next."""
    envs = returns.size
    for step in range(rewards.size // max(envs, 1)):
        for env in range(0, envs, LANES):
            index, count = step * envs + env, envs - env
            running = where(load(firsts, index, count) == 0, load(returns, env, count), 0.0)
            reward = _usable_part(cast(load(rewards, index, count), np.float64))
            running = _advance(running, reward, gamma, load(real, index, count) > 0)
            store(sums, index, count, running)
            store(returns, env, count, where(load(dones, index, count) == 0, running, 0.0))


@inline
def _scale_lanes(rewards: Any, out: Any, index: int, count: int, factor: Any, limit: Any) -> None:
    prefetch(out, index + 2 * _AHEAD, True)
    scaled = cast(load(rewards, index, count), np.float64) * factor
    store(out, index, count, clip(cast(scaled, out.dtype), -limit, limit))


@kernel
def scale(rewards: Any, out: Any, table: Any, settings: Any, inverse: bool) -> None:
    """Scale flat rewards, which run through the table's features in turn, or do the inverse."""
    features, limit = table.shape[1] - 1, np.inf if inverse else settings[LIMIT]
    factors = np.empty(features + LANES)  # they repeat, so that a vector may start at any
    for index in range(factors.size):
        divisor = _divisor(table[VAR, index % features], settings[EPSILON])
        factors[index] = divisor if inverse else 1.0 / divisor
    for index in range(0, rewards.size, LANES):
        factor = load(factors, index % features, LANES)
        _scale_lanes(rewards, out, index, rewards.size - index, factor, limit)


def _step(*arguments: Any) -> Any:
    """Call `_take_step` if the arrays' types suit it, and otherwise give False."""


@overload(_step)
def _choose_step(rewards, ends, cuts, *rest):  # type: ignore[no-untyped-def]
    def is_row(array: Any, *dtypes: Any) -> bool:
        return array.ndim == 1 and array.layout == "C" and array.aligned and array.dtype in dtypes

    flags = is_row(ends, types.boolean) and is_row(cuts, types.boolean)
    if flags and is_row(rewards, types.float32, types.float64):
        return lambda rewards, ends, cuts, *rest: _take_step(rewards, ends, cuts, rest)
    return lambda rewards, ends, cuts, *rest: False


@lean_kernel
def step(rewards, ends, cuts, idle, returns, table, out, raw, settings, learns, idles):  # type: ignore[no-untyped-def]
    """Do one step with a shared scale, or give False and do nothing if the arrays do not suit.

    The first three may be any arrays of numbers: checking them here costs less than in Python.
    `idle` flags the envs whose step is no transition, and with `idles` takes those that ended.
    """
    return _step(rewards, ends, cuts, idle, returns, table, out, raw, settings, learns, idles)


@inline
def _take_step(rewards: Any, terminated: Any, truncated: Any, rest: Any) -> bool:
    idle, returns, table, out, raw, settings, learns, keeps_ends = rest
    envs = returns.size
    if not (rewards.size == terminated.size == truncated.size == envs):
        return False
    gamma, epsilon, limit = settings[GAMMA], settings[EPSILON], out.dtype.type(settings[LIMIT])
    restarts, idles = 255 * (settings[RESTARTS] > 0), 255 * keeps_ends
    pivot = 0.0  # one of the returns, so that the sums about it cancel nothing
    for env in range(envs):
        if not idle[env] and abs(rewards[env]) <= LARGEST:
            pivot = returns[env] * gamma + rewards[env]
            break
    arrays, scalars = (rewards, terminated, truncated, idle, returns, raw), (gamma, pivot)
    none, zero, whole = cast(0, np.int32), cast(0.0, np.float64), envs - envs % LANES
    sums = none, none, zero, zero
    for env in range(0, whole, LANES):
        sums = _step_lanes(arrays, env, LANES, scalars, (restarts, idles), sums)
    if whole < envs:
        sums = _step_lanes(arrays, whole, envs - whole, scalars, (restarts, idles), sums)
    offered, skipped, shifts, squares = sums
    if learns:
        samples, left_out = total(cast(offered, np.float64)), total(cast(skipped, np.float64))
        weight = samples - left_out
        table[WEIGHT, 1] += samples
        table[SKIPPED, 0] += left_out
        if weight > 0.0:
            shift = total(shifts) / weight
            var = max(total(squares) / weight - shift * shift, 0.0)
            table[WEIGHT, 0], table[MEAN, 0], table[VAR, 0] = combine(
                table[WEIGHT, 0], table[MEAN, 0], table[VAR, 0], weight, pivot + shift, var
            )
    factor = 1.0 / _divisor(table[VAR, 0], epsilon)
    for env in range(0, whole, LANES):
        _scale_lanes(rewards, out, env, LANES, factor, limit)
    _scale_lanes(rewards, out, whole, envs - whole, factor, limit)
    return True


@inline
def _step_lanes(arrays: Any, env: int, count: int, scalars: Any, switches: Any, sums: Any) -> Any:
    """Advance `count` envs, and add them to the sums of samples, skips, shifts and squares."""
    rewards, terminated, truncated, idle, returns, raw = arrays
    (gamma, pivot), (restarts, idles) = scalars, switches
    offered, skipped, shifts, squares = sums
    prefetch(raw, env + _AHEAD, True)
    prefetch(raw, env + _AHEAD + LANES // 2, True)
    real = load(idle, env, count) < load(_ONES, 0, count)  # no lane past the end is real
    reward = cast(load(rewards, env, count), np.float64)
    store(raw, env, count, reward)
    running = load(returns, env, count)
    if every(reward * reward < LARGEST * LARGEST):
        running = _advance(running, reward, gamma, real)
        deviation = where(real, running - pivot, 0.0)
    else:
        running = _advance(running, _usable_part(reward), gamma, real)
        deviation = where(real & is_usable(reward), running - pivot, 0.0)
        skipped = where(real, where(is_usable(reward), skipped, skipped + 1), skipped)
    done = load(terminated, env, count) | load(truncated, env, count)
    store(returns, env, count, where(done & restarts == 0, running, 0.0))
    store(idle, env, count, done & idles)
    offered = where(real, offered + 1, offered)
    return offered, skipped, shifts + deviation, squares + deviation * deviation
