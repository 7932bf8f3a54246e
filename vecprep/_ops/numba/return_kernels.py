"""Kernels for time-reversed returns."""

from typing import Any

import numpy as np
from numba.core import types
from numba.extending import overload

from vecprep._ops.numba.direct import array_at
from vecprep._ops.numba.jit import inline, kernel, lean_kernel
from vecprep._ops.numba.moment_kernels import absorb, is_usable
from vecprep._ops.numba.simd import LANES, cast, clip, every, load, prefetch, store, total, where
from vecprep._ops.scaler import DECAY, EPSILON, GAMMA, LIMIT, PER_SAMPLE, RESTARTS
from vecprep._ops.table import (
    FROZEN,
    LARGEST,
    MEAN,
    MOMENT_ROWS,
    SKIPPED,
    VAR,
    WEIGHT,
    combine,
    spread,
)

LEARNS, TRACKS_RESETS = 1, 2  # bits, since one integer is quicker to pass than two booleans
_AHEAD = 64  # envs
_ONES = np.ones(LANES, np.uint8)


@inline
def _usable_part(rewards: Any) -> Any:
    """A reward that is not finite adds nothing."""
    return where(is_usable(rewards), rewards, 0.0)


@inline
def _advance(returns: Any, rewards: Any, gamma: float, valid: Any) -> Any:
    """Return `R = gamma R + r` where a step is valid."""
    return where(valid, returns * gamma + rewards, returns)


@inline
def _divisor(var: float, epsilon: float) -> float:
    """Return the divisor of rewards: 1 until returns vary, or first rewards would blow up."""
    return spread(var, 0.0, epsilon, 0.0) if var > epsilon else 1.0


@kernel
def accumulate(
    rewards: Any, firsts: Any, dones: Any, valid: Any, gamma: float, returns: Any, sums: Any
) -> None:
    """Write the return after each step, all flat, and leave `returns` ready for the next."""
    envs = returns.size
    for step in range(rewards.size // max(envs, 1)):
        for env in range(0, envs, LANES):
            index, count = step * envs + env, envs - env
            running = where(load(firsts, index, count) == 0, load(returns, env, count), 0.0)
            reward = _usable_part(cast(load(rewards, index, count), np.float64))
            running = _advance(running, reward, gamma, load(valid, index, count) > 0)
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


@kernel
def step_features(
    rewards: Any, ended: Any, needs_reset: Any, returns: Any, table: Any, out: Any, settings: Any,
    learns: bool, tracks_resets: bool,
) -> None:  # fmt: skip
    """Do any step of flat rewards. A flag covers an equal run of them, such as one env's agents."""
    size, features = rewards.size, table.shape[1] - 1
    # Unsigned, so that the divisions are quick.
    per_end, per_reset = np.uint32(size // ended.size), np.uint32(size // needs_reset.size)
    moments, pivots = np.zeros((MOMENT_ROWS, features + 1)), np.zeros(features)
    for first in range(0, size, features):
        offered = False
        for feature in range(features):
            index = np.uint32(first + feature)
            running, reward = returns[index], np.float64(rewards[index])
            if not needs_reset[index // per_reset]:
                offered, running = True, running * settings[GAMMA]
                if is_usable(reward):
                    running += reward
                    if moments[WEIGHT, feature] == 0.0:
                        pivots[feature] = running  # deviations from it lose no digits
                    moments[WEIGHT, feature] += 1.0
                    moments[MEAN, feature] += running - pivots[feature]
                    moments[VAR, feature] += (running - pivots[feature]) ** 2
                else:
                    moments[SKIPPED, feature] += 1.0
            returns[index] = 0.0 if settings[RESTARTS] and ended[index // per_end] else running
        moments[WEIGHT, features] += offered
    for env in range(needs_reset.size if tracks_resets else 0):
        needs_reset[env] = ended[env]
    if learns:
        factors = np.ones(features + 1)
        for feature in range(features + 1):
            weight = moments[WEIGHT, feature]
            if weight > 0.0 and feature < features:
                shift = moments[MEAN, feature] / weight
                moments[MEAN, feature] = pivots[feature] + shift
                moments[VAR, feature] = max(moments[VAR, feature] / weight - shift * shift, 0.0)
            samples = weight + moments[SKIPPED, feature]
            if samples > 0.0 and settings[DECAY] < 1.0:
                factors[feature] = settings[DECAY] ** (samples if settings[PER_SAMPLE] else 1.0)
        absorb(table, moments, factors)
    scale(rewards, out, table, settings, np.bool_(False))


def _step(rewards: Any, terminated: Any, truncated: Any, raw: Any, rest: Any) -> Any:
    """Call `_take_step` if the arrays' types suit it, and otherwise return False."""


@overload(_step)
def _choose_step(rewards, terminated, truncated, raw, rest):  # type: ignore[no-untyped-def]
    def is_row(array: Any, dtype: Any) -> bool:
        return array.ndim == 1 and array.layout == "C" and array.aligned and array.dtype == dtype

    def at_addresses(rewards, terminated, truncated, raw, rest):  # type: ignore[no-untyped-def]
        flags = array_at(terminated, raw.size, np.bool_), array_at(truncated, raw.size, np.bool_)
        return _take_step(array_at(rewards, raw.size, raw.dtype), flags[0], flags[1], raw, rest)

    if isinstance(rewards, types.Integer):
        return at_addresses
    if (
        is_row(rewards, raw.dtype)
        and is_row(terminated, types.boolean)
        and is_row(truncated, types.boolean)
    ):
        return lambda rewards, terminated, truncated, raw, rest: _take_step(
            rewards, terminated, truncated, raw, rest
        )
    return lambda rewards, terminated, truncated, raw, rest: False


@lean_kernel
def step(rewards, terminated, truncated, needs_reset, returns, table, out, raw, settings, mode):  # type: ignore[no-untyped-def]
    """Do one step with a shared scale, or return False and do nothing if the arrays do not suit.

    The first three may be any arrays of numbers: checking them here costs less than in Python.
    Or they are addresses, and the caller has checked what lies there.
    `needs_reset` flags the envs whose step is no transition. If `mode` has `TRACKS_RESETS`, it is
    then overwritten with the envs that ended.
    """
    return _step(
        rewards, terminated, truncated, raw, (needs_reset, returns, table, out, settings, mode)
    )


@inline
def _take_step(rewards: Any, terminated: Any, truncated: Any, raw: Any, rest: Any) -> bool:
    needs_reset, returns, table, out, settings, mode = rest
    envs = returns.size
    if not (rewards.size == terminated.size == truncated.size == envs):
        return False
    if table.shape[1] != 2 or table[FROZEN, 0] or settings[DECAY] < 1.0:
        return False
    gamma, epsilon, limit = settings[GAMMA], settings[EPSILON], out.dtype.type(settings[LIMIT])
    restarts, tracks_resets = 255 * (settings[RESTARTS] > 0), 255 * (mode & TRACKS_RESETS > 0)
    pivot = 0.0  # one of the returns, since deviations from it lose no digits
    for env in range(envs):
        if not needs_reset[env] and abs(rewards[env]) <= LARGEST:
            pivot = returns[env] * gamma + rewards[env]
            break
    arrays, scalars = (rewards, terminated, truncated, needs_reset, returns, raw), (gamma, pivot)
    none, zero, whole = cast(0, np.int32), cast(0.0, np.float64), envs - envs % LANES
    sums = none, none, zero, zero
    for env in range(0, whole, LANES):
        sums = _step_lanes(arrays, env, LANES, scalars, (restarts, tracks_resets), sums)
    if whole < envs:
        sums = _step_lanes(arrays, whole, envs - whole, scalars, (restarts, tracks_resets), sums)
    offered, skipped, shifts, squares = sums
    if mode & LEARNS:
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
    rewards, terminated, truncated, needs_reset, returns, raw = arrays
    (gamma, pivot), (restarts, tracks_resets) = scalars, switches
    offered, skipped, shifts, squares = sums
    prefetch(raw, env + _AHEAD, True)
    prefetch(raw, env + _AHEAD + LANES // 2, True)
    valid = load(needs_reset, env, count) < load(_ONES, 0, count)  # no lane past the end is valid
    reward = cast(load(rewards, env, count), np.float64)
    store(raw, env, count, reward)
    running = load(returns, env, count)
    if every(reward * reward < LARGEST * LARGEST):
        running = _advance(running, reward, gamma, valid)
        deviation = where(valid, running - pivot, 0.0)
    else:
        running = _advance(running, _usable_part(reward), gamma, valid)
        deviation = where(valid & is_usable(reward), running - pivot, 0.0)
        skipped = where(valid, where(is_usable(reward), skipped, skipped + 1), skipped)
    done = load(terminated, env, count) | load(truncated, env, count)
    store(returns, env, count, where(done & restarts == 0, running, 0.0))
    store(needs_reset, env, count, done & tracks_resets)
    offered = where(valid, offered + 1, offered)
    return offered, skipped, shifts + deviation, squares + deviation * deviation
