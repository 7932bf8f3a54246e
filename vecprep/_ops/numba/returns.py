"""The operations on rewards."""

import sys
from functools import partial
from typing import Any

import numpy as np
from numba.core.errors import NumbaError
from numpy import empty, ndarray  # a step is short enough for lookups to show

from vecprep._arrays.backend import (
    Array,
    dtype_name,
    is_tensor,
    same_kind,
    takes_device_path,
    to_numpy,
)
from vecprep._arrays.rows import copy_of
from vecprep._ops.contract import Job
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.numba import return_kernels
from vecprep._ops.scaler import GAMMA, BoundStep, Scaler, Stepped, unbound
from vecprep._ops.table import LARGEST

_UNREADABLE = (NumbaError, NotImplementedError)  # a dtype such as float16 or object


def accumulate(rewards: Array, firsts: Any, gamma: float, start: Any) -> Array:
    """See the contract."""
    running = np.zeros(rewards.shape[1:])
    running[...] = 0 if start is None else to_numpy(start)
    return same_kind(_scan(_floats(rewards), firsts, None, None, gamma, running), rewards)


def advance(
    scaler: Scaler, rewards: Array, firsts: Any, dones: Any, real: Any
) -> tuple[Array, Job]:
    """See the contract."""
    values, returns = _floats(rewards), scaler.returns.write()
    sums = _scan(values, firsts, dones, real, scaler.settings.read()[GAMMA], last := returns.copy())
    sums[~(np.abs(values) <= np.float64(LARGEST))] = np.nan
    return same_kind(sums, rewards), partial(returns.__setitem__, ..., last)


def _scan(rewards: ndarray, firsts: Any, dones: Any, real: Any, gamma: float, running: Any) -> Any:
    sums = empty(rewards.shape)
    flags = _each(firsts, sums, False), _each(dones, sums, False), _each(real, sums, True)
    return_kernels.accumulate(rewards.ravel(), *flags, gamma, running.ravel(), sums.ravel())
    return sums


def _each(flags: Any, rewards: ndarray, default: bool) -> ndarray:
    """Give a flat flag for each reward."""
    if flags is None or not rewards.size:
        return np.full(rewards.size, default)
    flat = to_numpy(flags).flatten()
    return flat if flat.size == rewards.size else flat.repeat(rewards.size // flat.size)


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


def step(scaler: Scaler, rewards: Array, ends: Any, cuts: Any, skips: Any, learn: bool) -> Stepped:
    """See the contract."""
    values, ended = _floats(rewards), (to_numpy(ends) | to_numpy(cuts)).ravel()
    if idles := isinstance(skips, MirroredArray):
        idle = skips.write()
    else:
        idle = np.zeros(1, np.bool_) if skips is None else ~to_numpy(skips).ravel()
    table = scaler.stats.table.write() if learn else scaler.stats.table.read()
    out, settings = empty(values.shape, scaler.dtype), scaler.settings.read()
    arrays = values.ravel(), ended, idle, scaler.returns.write().ravel(), table, out.ravel()
    return_kernels.step_features(*arrays, settings, learn, idles)
    return same_kind(out, rewards), copy_of(rewards), same_kind(np.ones(len(out), bool), rewards)


def bind_step(scaler: Scaler, rewards: Array, idle: MirroredArray | None) -> BoundStep:
    """See the contract."""
    if scaler.stats.shape or dtype_name(rewards.dtype) not in ("float32", "float64"):
        return unbound
    envs, kernel, kind = len(rewards), return_kernels.step, int if is_tensor(rewards) else ndarray
    dtype, raw_dtype = np.dtype(scaler.dtype), np.dtype(dtype_name(rewards.dtype))
    flags = idle or MirroredArray(np.zeros(envs, np.bool_))
    fixed = 0 if idle is None else return_kernels.IDLES
    learning = fixed | return_kernels.LEARNS
    packed, present = scaler.settings, np.ones(envs, np.bool_)
    present.flags.writeable = False  # all steps share it

    def bound(rewards: Any, ends: Any, cuts: Any, learn: bool) -> Stepped | None:
        if not (type(rewards) is type(ends) is type(cuts) is kind):
            return None
        mode = learning if learn and not scaler.switch["frozen"] else fixed
        skip, returns = flags.writable, scaler.returns.writable
        table, settings = scaler.stats.table.writable, packed.writable
        if skip is None or returns is None or table is None or settings is None:
            skip, returns, settings = flags.write(), scaler.returns.write(), packed.write()
            table = scaler.stats.table.read() if mode == fixed else scaler.stats.table.write()
        out, raw = empty(envs, dtype), empty(envs, raw_dtype)
        try:
            if kernel(rewards, ends, cuts, skip, returns, table, out, raw, settings, mode):
                return out, raw, present
        except _UNREADABLE:
            pass
        return None

    return _on_tensors(bound, rewards) if kind is int else bound


def _on_tensors(at_addresses: BoundStep, like: Any) -> BoundStep:
    """Give the step for CPU tensors. Viewing three as arrays would take as long as the kernel."""
    torch = sys.modules["torch"]
    plain, wrap, flag = torch.Tensor, torch.from_numpy, torch.bool
    dtype, shape = like.dtype, like.shape
    ones = torch.inference_mode(False)(lambda: wrap(np.ones(shape, np.bool_)))
    present = ones()

    def bound(rewards: Any, ends: Any, cuts: Any, learn: bool) -> Stepped | None:
        if not (
            type(rewards) is type(ends) is type(cuts) is plain
            and not takes_device_path(rewards)
            and ends.is_cpu
            and cuts.is_cpu
            and rewards.dtype is dtype
            and ends.dtype is cuts.dtype is flag
            and rewards.shape == ends.shape == cuts.shape == shape
            and rewards.is_contiguous()
            and ends.is_contiguous()
            and cuts.is_contiguous()
        ):
            return None
        nonlocal present
        if present._version:  # noqa: SLF001  # steps share it until someone writes to it
            present = ones()
        stepped = at_addresses(rewards.data_ptr(), ends.data_ptr(), cuts.data_ptr(), learn)
        return stepped and (wrap(stepped[0]), wrap(stepped[1]), present)

    return bound
