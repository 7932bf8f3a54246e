"""The operations on rewards."""

import sys
from typing import Any

import numpy as np
from numba.core.errors import NumbaError
from numpy import empty, ndarray  # a step is short enough for lookups to show

from vecprep._batch.backend import Array, dtype_name, host_view, is_tensor, same_kind, to_numpy
from vecprep._batch.resident import Resident
from vecprep._ops.numba import return_kernels
from vecprep._ops.scaler import GAMMA, BoundStep, Scaler, Stepped, unbound
from vecprep._ops.table import LARGEST

_UNREADABLE = (NumbaError, NotImplementedError)  # a dtype such as float16 or object


def accumulate(rewards: Array, firsts: Any, gamma: float, start: Any) -> Array:
    """See the contract."""
    running = np.zeros(rewards.shape[1:])
    running[...] = 0 if start is None else to_numpy(start)
    return same_kind(_scan(_floats(rewards), firsts, None, None, gamma, running), rewards)


def advance(scaler: Scaler, rewards: Array, firsts: Any, dones: Any, real: Any) -> Array:
    """See the contract."""
    values, gamma = _floats(rewards), scaler.settings.read()[GAMMA]
    sums = _scan(values, firsts, dones, real, gamma, scaler.returns.write())
    sums[~(np.abs(values) <= np.float64(LARGEST))] = np.nan
    return same_kind(sums, rewards)


def _scan(rewards: ndarray, firsts: Any, dones: Any, real: Any, gamma: float, running: Any) -> Any:
    sums = empty(rewards.shape)
    flags = [
        np.full(sums.size, default) if given is None else to_numpy(given).flatten()
        for given, default in [(firsts, False), (dones, False), (real, True)]
    ]
    return_kernels.accumulate(rewards.ravel(), *flags, gamma, running.ravel(), sums.ravel())
    return sums


def _floats(rewards: Array) -> ndarray:
    array = to_numpy(rewards)
    dtype = np.float32 if array.dtype == np.float32 else np.float64
    return np.require(array, dtype, ("C", "A", "W"))


def scale(scaler: Scaler, rewards: Array, inverse: bool) -> Array:
    """See the contract."""
    out, table = empty(rewards.shape, scaler.dtype), scaler.stats.table.read()
    values, settings = _floats(rewards).ravel(), scaler.settings.read()
    return_kernels.scale(values, out.ravel(), table, settings, inverse)
    return same_kind(out, rewards)


def bind_step(scaler: Scaler, rewards: Array, idle: Resident | None) -> BoundStep:
    """See the contract."""
    envs, dtype, kernel = len(rewards), np.dtype(scaler.dtype), return_kernels.step
    idles, nobody, everybody = idle is not None, np.zeros(envs, np.bool_), np.ones(envs, np.bool_)
    everybody.flags.writeable = False  # all steps share it

    def step(rewards: Any, ends: Any, cuts: Any, real: Any, learn: bool) -> Stepped | None:
        stats = scaler.stats
        if not (type(rewards) is type(ends) is type(cuts) is ndarray) or stats.decay is not None:
            return None
        if idle is None:
            skip = nobody if real is None else ~to_numpy(real)
        elif (skip := idle.writable) is None:  # type: ignore[assignment]
            skip = idle.write()
        learn = learn and not scaler.switch.frozen
        table, returns = stats.table.writable, scaler.returns.writable
        if table is None or returns is None:
            table = stats.table.write() if learn else stats.table.read()
            returns = scaler.returns.write()
        out, raw, settings = empty(envs, dtype), empty(envs, rewards.dtype), scaler.settings.read()
        try:
            if kernel(rewards, ends, cuts, skip, returns, table, out, raw, settings, learn, idles):
                return out, raw, everybody
        except _UNREADABLE:
            pass
        return None

    def step_tensors(rewards: Any, ends: Any, cuts: Any, real: Any, learn: bool) -> Stepped | None:
        values = host_view(rewards)
        done = values is not None and step(values, host_view(ends), host_view(cuts), real, learn)
        wrap = sys.modules["torch"].from_numpy
        return (wrap(done[0]), wrap(done[1]), wrap(everybody.copy())) if done else None

    if scaler.stats.shape or dtype_name(rewards.dtype) not in ("float32", "float64"):
        return unbound
    return step_tensors if is_tensor(rewards) else step
