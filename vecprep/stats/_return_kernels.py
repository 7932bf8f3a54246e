"""Kernels for time-reversed returns."""

from typing import Any

import numpy as np
from numba.core import types
from numba.extending import overload

from vecprep._ops.numba.jit import inline, kernel, lean_kernel
from vecprep._ops.numba.simd import LANES, cast, every, load, prefetch, store, total, where
from vecprep.stats._kernels import clip, is_usable
from vecprep.stats._moments import LARGEST, MEAN, SKIPPED, VAR, WEIGHT, combine, spread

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
def reward_spread(var: float, epsilon: float) -> float:
    """Give the divisor of rewards: 1 until returns vary, or first rewards would blow up."""
    return spread(var, 0.0, epsilon, 0.0) if var > epsilon else 1.0


@kernel
def accumulate(
    rewards: Any, firsts: Any, dones: Any, real: Any, gamma: float, returns: Any, sums: Any
) -> None:
    """Write the return after each step of `[time, env]`, and leave `returns` ready for the next."""
    steps, envs = rewards.shape
    for step in range(steps):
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
    store(out, index, count, clip(cast(scaled, out.dtype), limit))


@kernel
def scale(rewards: Any, out: Any, table: Any, epsilon: float, limit: float, inverse: bool) -> None:
    """Scale `[time, env]` by one variance or by one an env, or do the inverse."""
    steps, envs = rewards.shape
    factors = np.empty(envs)
    for env in range(envs):
        divisor = reward_spread(table[VAR, env if table.shape[1] > 2 else 0], epsilon)
        factors[env] = divisor if inverse else 1.0 / divisor
    for step in range(steps):
        for env in range(0, envs, LANES):
            factor = load(factors, env, envs - env)
            _scale_lanes(rewards, out, step * envs + env, envs - env, factor, limit)


def _step(*arrays: Any) -> Any:
    """Call `_take_step` if the arrays' types suit it, and otherwise give False."""


@overload(_step)
def _choose_step(rewards, terminated, truncated, *rest):  # type: ignore[no-untyped-def]
    def is_row(array: Any, *dtypes: Any) -> bool:
        return array.ndim == 1 and array.layout == "C" and array.aligned and array.dtype in dtypes

    flags = is_row(terminated, types.boolean) and is_row(truncated, types.boolean)
    if flags and is_row(rewards, types.float32, types.float64):
        return lambda rewards, terminated, truncated, *rest: _take_step(
            rewards, terminated, truncated, *rest
        )
    return lambda rewards, terminated, truncated, *rest: False


@lean_kernel
def step(
    rewards: Any,
    terminated: Any,
    truncated: Any,
    idle: Any,
    returns: Any,
    table: Any,
    out: Any,
    raw: Any,
    settings: Any,
) -> bool:
    """Do one step with a shared scale, or give False and do nothing if the arrays do not suit.

    The first three may be any arrays of numbers: checking them here costs less than in Python.
    `idle` flags the envs whose step is no transition, and `raw` gets a copy of the rewards.
    `settings` is from `pack_settings`.
    """
    return _step(rewards, terminated, truncated, idle, returns, table, out, raw, settings)


def pack_settings(
    gamma: float, epsilon: float, limit: float, restarts: bool, learns: bool, idles: bool
) -> np.ndarray:
    """Pack the scalars of `step`. With `idles`, the envs that end are idle in the next step."""
    return np.array([gamma, epsilon, limit, restarts, learns, idles])


@inline
def _take_step(
    rewards: Any,
    terminated: Any,
    truncated: Any,
    idle: Any,
    returns: Any,
    table: Any,
    out: Any,
    raw: Any,
    settings: Any,
) -> bool:
    envs = returns.size
    if not (rewards.size == terminated.size == truncated.size == envs):
        return False
    gamma, epsilon, limit = settings[0], settings[1], out.dtype.type(settings[2])
    restarts, learns, idles = 255 * (settings[3] > 0), settings[4] > 0, 255 * (settings[5] > 0)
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
    factor = 1.0 / reward_spread(table[VAR, 0], epsilon)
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
