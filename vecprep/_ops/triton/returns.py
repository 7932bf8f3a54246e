"""The operations on rewards. Scans over a rollout are few, and stay with torch."""

import functools
import math
from typing import Any

import torch
import triton
from torch import Tensor

from vecprep._ops.binding import BoundStep
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.scaler import Scaled, ScalerState, bind_general
from vecprep._ops.table import MOMENT_ROWS
from vecprep._ops.torch import returns as reference
from vecprep._ops.torch.returns import accumulate, rollout
from vecprep._ops.triton import return_kernels, trials
from vecprep._ops.triton.launch import Launcher, constant, readable, trusted

__all__ = ["accumulate", "bind", "rollout", "scale"]

_TILE, _COLUMNS, _COLUMNS_OF_ONE_ROW = 2048, 8, 256
_TILES_OF_ONE_PROGRAM = 4  # up to here a second launch would cost more than it gains
_MOST_REWARDS = 1 << 23  # keeps offsets in 32 bits, and the grid within its limits


def _tiling(samples: int, features: int, rows: int) -> tuple[tuple[int, int], int, int, int]:
    """Return the number of tiles along both axes, a tile's rows and columns, and its warps."""
    fit = triton.next_power_of_2
    columns = min(fit(features), _COLUMNS if rows > 1 else _COLUMNS_OF_ONE_ROW)
    rows = min(fit(rows), _TILE // columns)
    warps = max(rows * columns // 256, 4 if columns > _COLUMNS else 1)
    return (triton.cdiv(samples, rows), triton.cdiv(features, columns)), rows, columns, warps


@functools.lru_cache(64)
def _plan_scale(size: int, features: int, inverse: bool) -> Launcher:
    tiles, *tile, warps = _tiling(size // features, features, _TILE)  # the same for all sizes
    fixed = size // features, features, inverse, *tile
    return Launcher(return_kernels.scale_rewards, tiles, fixed, warps)


def scale(scaler: ScalerState, rewards: Tensor, inverse: bool) -> Tensor:
    device, size, features = rewards.device, rewards.numel(), math.prod(scaler.stats.shape)
    trial = functools.partial(trials.try_reward_scaling, scale, scaler, rewards, inverse)
    variant = rewards.dtype, scaler.dtype, inverse, features
    if not (0 < size <= _MOST_REWARDS and trusted("scaling rewards", device, variant, trial)):
        return reference.scale(scaler, rewards, inverse)
    out = rewards.new_empty(rewards.shape, dtype=getattr(torch, scaler.dtype))
    state = scaler.stats.table.on(device), scaler.settings.on(device)
    _plan_scale(size, features, inverse)(rewards.contiguous(), out, *state)
    return out


def bind(scaler: ScalerState, needs_reset: MirroredArray | None, *example: Any) -> BoundStep:
    rewards, terminated, _, mask, _ = example
    device, size, envs, shape = rewards.device, rewards.numel(), len(rewards), rewards.shape
    features, dtype = math.prod(scaler.stats.shape), getattr(torch, scaler.dtype)
    kind = "needs_reset" if needs_reset else "none" if mask is None else "valid"
    flags = needs_reset or (terminated if mask is None else mask)
    widths = [size // count for count in (envs, *map(math.prod, (terminated.shape, flags.shape)))]
    variant = rewards.dtype, dtype, size, features, *widths, kind
    trial = functools.partial(trials.try_reward_steps, bind, scaler, needs_reset, *example)
    if size > _MOST_REWARDS or not trusted("rewards", device, variant, trial):
        return reference.bind(scaler, needs_reset, *example)
    tiles, rows, columns, warps = _tiling(size // features, features, size // features)
    programs = (1, 1) if tiles[0] <= _TILES_OF_ONE_PROGRAM and tiles[1] == 1 else tiles
    tile = rows, columns, min(triton.next_power_of_2(tiles[0]), rows)

    def plan(learn: bool) -> list[Launcher]:
        # Programs depend on each other through the statistics and an env's flag for a reset.
        alone = programs == (1, 1) or not (learn or (needs_reset and widths[0] > 1))
        work = size // features, features, *widths, kind, learn
        return [
            Launcher(return_kernels.step_rewards, programs, (*work, *halves, *tile), warps)
            for halves in ([(True, True)] if alone else [(True, False), (False, True)])
        ]

    launches, always = [plan(False), plan(True)], constant(device, True)
    flag = scaler.learner.flag(device) if scaler.learner else None
    scratch_size = size + (tiles[0] + 1) * MOMENT_ROWS * (features + 1)
    are_ready = all(x is readable(device, x) for x in example[:4])

    def step(scaler: ScalerState, needs_reset: Any, *given: Any) -> Scaled:
        *arrays, learn = given
        if not are_ready:
            arrays = [readable(device, x) for x in arrays]
        rewards, terminated, truncated, mask = arrays
        flags = needs_reset.on(device, write=True) if needs_reset else mask
        returns, table = scaler.returns.on(device, write=True), scaler.stats.table
        state = returns, table.on(device, write=learn), scaler.settings.on(device)
        is_switched = flag is not None and table.order.is_capturing
        out, present = rewards.new_empty(shape, dtype=dtype), always.new_empty(envs)
        results = out, torch.empty_like(rewards), present
        switch, scratch = flag if is_switched else always, returns.new_empty(scratch_size)
        for half in launches[learn or is_switched]:
            half(rewards, terminated, truncated, flags, switch, *state, scratch, *results)
        return results

    return bind_general(step, scaler, needs_reset, *example)
