"""Kernels for time-reversed returns. Flags come as bytes or booleans, one an env."""

from typing import Any

import numpy as np

from vecprep._batch.jit import inline, kernel
from vecprep._batch.simd import LANES, cast, load, store, total, where
from vecprep.stats._kernels import absorb, clip, is_usable
from vecprep.stats._moments import LARGEST, MEAN, MOMENT_ROWS, SKIPPED, VAR, WEIGHT, spread

_ONES = np.ones(LANES, np.uint8)


@inline
def _advance(returns: Any, rewards: Any, gamma: float, real: Any) -> Any:
    """Give `R = gamma R + r` where a step is real. A reward that is not finite adds nothing."""
    return where(real, returns * gamma + where(is_usable(rewards), rewards, 0.0), returns)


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
            reward = cast(load(rewards, index, count), np.float64)
            running = _advance(running, reward, gamma, load(real, index, count) > 0)
            store(sums, index, count, running)
            store(returns, env, count, where(load(dones, index, count) == 0, running, 0.0))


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
            index, count = step * envs + env, envs - env
            scaled = cast(load(rewards, index, count), np.float64) * load(factors, env, count)
            store(out, index, count, clip(scaled, limit))


@kernel
def step(
    rewards: Any,
    terminated: Any,
    truncated: Any,
    idle: Any,
    returns: Any,
    table: Any,
    out: Any,
    settings: Any,
    learn: bool,
    idles_after_done: bool,
) -> bool:
    """Do one step with a shared scale, or give False and do nothing if a length is wrong.

    `idle` flags the envs whose step is no transition. `settings` is gamma, epsilon, the clip and
    whether an episode's end restarts the return.
    """
    envs = returns.size
    if not (rewards.size == terminated.size == truncated.size == idle.size == out.size == envs):
        return False
    gamma, epsilon, limit, restarts = settings[0], settings[1], settings[2], settings[3]
    ends, cuts, idles = terminated.view(np.uint8), truncated.view(np.uint8), idle.view(np.uint8)
    pivot = 0.0  # one of the returns, so that the sums about it cancel nothing
    for env in range(envs):
        if not idle[env] and abs(rewards[env]) <= LARGEST:
            pivot = returns[env] * gamma + rewards[env]
            break
    zero = cast(0.0, np.float64)
    offered, weight, shifts, squares = zero, zero, zero, zero
    for env in range(0, envs, LANES):
        count = envs - env
        real = load(idles, env, count) < load(_ONES, 0, count)  # no lane past the end is real
        reward = cast(load(rewards, env, count), np.float64)
        running = _advance(load(returns, env, count), reward, gamma, real)
        taken = real & is_usable(reward)
        deviation = where(taken, running - pivot, 0.0)
        offered += where(real, 1.0, zero)
        weight += where(taken, 1.0, zero)
        shifts += deviation
        squares += deviation * deviation
        done = load(ends, env, count) | load(cuts, env, count)
        store(returns, env, count, where(done == 0, running, running * (1.0 - restarts)))
        if idles_after_done:
            store(idles, env, count, done)
    if learn:
        moments = np.zeros((MOMENT_ROWS, 2))
        taken_count = total(weight)
        shift = total(shifts) / max(taken_count, 1.0)
        moments[WEIGHT, 0], moments[WEIGHT, 1] = taken_count, total(offered)
        moments[MEAN, 0] = pivot + shift
        moments[VAR, 0] = max(total(squares) / max(taken_count, 1.0) - shift * shift, 0.0)
        moments[SKIPPED, 0] = moments[WEIGHT, 1] - taken_count
        absorb(table, moments, np.float64(1.0))
    factor = 1.0 / reward_spread(table[VAR, 0], epsilon)
    for env in range(0, envs, LANES):
        scaled = cast(load(rewards, env, envs - env), np.float64) * factor
        store(out, env, envs - env, clip(scaled, limit))
    return True
