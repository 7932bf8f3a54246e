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
from vecprep._ops.binding import BoundStep
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.numba import return_kernels
from vecprep._ops.numba.moments import update
from vecprep._ops.scaler import GAMMA, Scaled, ScalerState, bind_general
from vecprep._ops.table import LARGEST
from vecprep._persistence.interrupts import Commit, run_atomically

_UNREADABLE = (NumbaError, NotImplementedError)  # a dtype such as float16 or object


def accumulate(rewards: Array, firsts: Any, gamma: float, start: Any) -> Array:
    running = np.zeros(rewards.shape[1:])
    running[...] = 0 if start is None else to_numpy(start)
    return same_kind(_scan(_floats(rewards), firsts, None, None, gamma, running), rewards)


def rollout(
    scaler: ScalerState, rewards: Array, firsts: Any, dones: Any, valid: Any, learn: bool
) -> None:
    values, returns = _floats(rewards), scaler.returns.write()
    last = returns.copy()
    sums = _scan(values, firsts, dones, valid, scaler.settings.read()[GAMMA], last)
    sums[~(np.abs(values) <= np.float64(LARGEST))] = np.nan
    commits: list[Commit] = [partial(returns.__setitem__, ..., last)]
    if learn:
        commits.append(update(scaler.stats.leaf, [(sums, valid)]))
    run_atomically(*commits)


def _scan(rewards: ndarray, firsts: Any, dones: Any, valid: Any, gamma: float, running: Any) -> Any:
    sums = empty(rewards.shape)
    flags = _each(firsts, sums, False), _each(dones, sums, False), _each(valid, sums, True)
    return_kernels.accumulate(rewards.ravel(), *flags, gamma, running.ravel(), sums.ravel())
    return sums


def _each(flags: Any, rewards: ndarray, default: bool) -> ndarray:
    """Return a flat flag for each reward."""
    if flags is None or not rewards.size:
        return np.full(rewards.size, default)
    flat = to_numpy(flags).flatten()
    return flat if flat.size == rewards.size else flat.repeat(rewards.size // flat.size)


def _floats(rewards: Array) -> ndarray:
    array = to_numpy(rewards)
    dtype = np.float32 if array.dtype == np.float32 else np.float64
    return np.require(array, dtype, ("C", "A", "W"))


def scale(scaler: ScalerState, rewards: Array, inverse: bool) -> Array:
    out, table = empty(rewards.shape, scaler.dtype), scaler.stats.table.read()
    values, settings = _floats(rewards).ravel(), scaler.settings.read()
    return_kernels.scale(values, out.ravel(), table, settings, inverse)
    return same_kind(out, rewards)


def _step(scaler: ScalerState, needs_reset: MirroredArray | None, *arguments: Any) -> Scaled:
    rewards, terminated, truncated, mask, learn = arguments
    values, ended = _floats(rewards), (to_numpy(terminated) | to_numpy(truncated)).ravel()
    if needs_reset is not None:
        skip = needs_reset.write()
    else:
        skip = np.zeros(1, np.bool_) if mask is None else ~to_numpy(mask).ravel()
    table = scaler.stats.table.write() if learn else scaler.stats.table.read()
    out, settings = empty(values.shape, scaler.dtype), scaler.settings.read()
    arrays = values.ravel(), ended, skip, scaler.returns.write().ravel(), table, out.ravel()
    return_kernels.step_features(*arrays, settings, learn, needs_reset is not None)
    return same_kind(out, rewards), copy_of(rewards), same_kind(np.ones(len(out), bool), rewards)


def bind(scaler: ScalerState, needs_reset: MirroredArray | None, *example: Any) -> BoundStep:
    """With one scale for all envs, bind a kernel that checks the arrays itself."""
    general, (like, _, _, mask, _) = bind_general(_step, scaler, needs_reset, *example), example
    is_float = dtype_name(like.dtype) in ("float32", "float64")
    if scaler.stats.shape or mask is not None or not is_float:
        return general
    envs, kernel, kind = len(like), return_kernels.step, int if is_tensor(like) else ndarray
    dtype, raw_dtype = np.dtype(scaler.dtype), np.dtype(dtype_name(like.dtype))
    flags = needs_reset or MirroredArray(np.zeros(envs, np.bool_))
    fixed = 0 if needs_reset is None else return_kernels.TRACKS_RESETS
    learning = fixed | return_kernels.LEARNS
    packed, present = scaler.settings, np.ones(envs, np.bool_)
    present.flags.writeable = False  # all steps share it

    def step(rewards: Any, terminated: Any, truncated: Any, mask: Any, learn: bool) -> Any:
        if type(rewards) is type(terminated) is type(truncated) is kind and mask is None:
            mode = learning if learn and not scaler.switch["frozen"] else fixed
            skip, returns = flags.writable, scaler.returns.writable
            table, settings = scaler.stats.table.writable, packed.writable
            if skip is None or returns is None or table is None or settings is None:
                skip, returns, settings = flags.write(), scaler.returns.write(), packed.write()
                table = scaler.stats.table.read() if mode == fixed else scaler.stats.table.write()
            out, raw = empty(envs, dtype), empty(envs, raw_dtype)
            try:
                if kernel(
                    rewards, terminated, truncated, skip, returns, table, out, raw, settings, mode
                ):
                    return out, raw, present
            except _UNREADABLE:
                pass
        return general(rewards, terminated, truncated, mask, learn)

    return _on_tensors(step, general, like) if kind is int else step


def _on_tensors(at_addresses: BoundStep, general: BoundStep, like: Any) -> BoundStep:
    """Pass CPU tensors by address, since viewing three as arrays takes as long as the kernel."""
    torch = sys.modules["torch"]
    plain, wrap, flag = torch.Tensor, torch.from_numpy, torch.bool
    dtype, shape = like.dtype, like.shape
    ones = torch.inference_mode(False)(lambda: wrap(np.ones(shape, np.bool_)))
    present = ones()

    def step(rewards: Any, terminated: Any, truncated: Any, mask: Any, learn: bool) -> Any:
        nonlocal present
        if (
            type(rewards) is type(terminated) is type(truncated) is plain
            and not takes_device_path(rewards)
            and terminated.is_cpu
            and truncated.is_cpu
            and rewards.dtype is dtype
            and terminated.dtype is truncated.dtype is flag
            and rewards.shape == terminated.shape == truncated.shape == shape
            and rewards.is_contiguous()
            and terminated.is_contiguous()
            and truncated.is_contiguous()
        ):
            if present._version:  # noqa: SLF001  # steps share it until someone writes to it
                present = ones()
            if scaled := at_addresses(
                rewards.data_ptr(), terminated.data_ptr(), truncated.data_ptr(), mask, learn
            ):
                return wrap(scaled[0]), wrap(scaled[1]), present
        return general(rewards, terminated, truncated, mask, learn)

    return step
