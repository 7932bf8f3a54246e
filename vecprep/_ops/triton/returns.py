"""The operations on rewards. Scans over a rollout are few, and stay with torch."""

import functools
import math
from typing import Any

import torch
import triton
from torch import Tensor

from vecprep._arrays.backend import to_tensor
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.scaler import Scaled, ScalerState, bind_general
from vecprep._ops.table import MOMENT_ROWS
from vecprep._ops.torch import returns as reference
from vecprep._ops.torch.returns import accumulate, rollout
from vecprep._ops.triton import return_kernels, trials
from vecprep._ops.triton.launch import Launcher, trusted

__all__ = ["accumulate", "bind", "rollout", "scale"]

_TILE, _COLUMNS, _COLUMNS_OF_ONE_ROW = 2048, 8, 256
_TILES_OF_ONE_PROGRAM = 4  # up to here a second launch would cost more than it gains
_MOST_REWARDS = 1 << 23  # keeps offsets in 32 bits, and the grid within its limits


def _tiling(size: int, features: int) -> tuple[tuple[int, int], int, int, int]:
    """Return the number of tiles along both axes, a tile's rows and columns, and its warps."""
    samples, fit = size // features, triton.next_power_of_2
    columns = min(fit(features), _COLUMNS if samples > 1 else _COLUMNS_OF_ONE_ROW)
    rows = min(fit(samples), _TILE // columns)
    warps = max(rows * columns // 256, 4 if columns > _COLUMNS else 1)
    return (triton.cdiv(samples, rows), triton.cdiv(features, columns)), rows, columns, warps


@functools.lru_cache(64)
def _plan_step(
    types: tuple[Any, ...], sizes: tuple[int, ...], features: int, flags: str, learn: bool
) -> tuple[list[Launcher], int]:
    """Return the launches for a device and dtypes, and the size of their scratch tensor.

    `sizes` counts the rewards, the envs, the flags of endings, and the other flags.
    """
    size, widths = sizes[0], [sizes[0] // count for count in sizes[1:]]
    tiles, rows, columns, warps = _tiling(size, features)
    programs = (1, 1) if tiles[0] <= _TILES_OF_ONE_PROGRAM and tiles[1] == 1 else tiles
    # Programs depend on each other through the statistics and through an env's flag for a reset.
    alone = programs == (1, 1) or not (learn or (flags == "needs_reset" and widths[0] > 1))
    work = size // features, features, *widths, flags, learn
    tile = rows, columns, min(triton.next_power_of_2(tiles[0]), rows)
    launches = [
        Launcher(return_kernels.step_rewards, programs, (*work, *halves, *tile), warps)
        for halves in ([(True, True)] if alone else [(True, False), (False, True)])
    ]
    return launches, size + (tiles[0] + 1) * MOMENT_ROWS * (features + 1)


def scale(scaler: ScalerState, rewards: Tensor, inverse: bool) -> Tensor:
    device, size, features = rewards.device, rewards.numel(), math.prod(scaler.stats.shape)
    if not 0 < size <= _MOST_REWARDS:
        return reference.scale(scaler, rewards, inverse)
    tiles, *tile, warps = _tiling(size, features)

    trial = functools.partial(trials.try_reward_scaling, scale, scaler, rewards, inverse)
    variant = rewards.dtype, scaler.dtype, inverse, *tile
    if not trusted("scaling rewards", device, variant, trial):
        return reference.scale(scaler, rewards, inverse)
    out = rewards.new_empty(rewards.shape, dtype=getattr(torch, scaler.dtype))
    state = scaler.stats.table.on(device), scaler.settings.on(device)
    fixed = size // features, features, inverse, *tile
    Launcher(return_kernels.scale_rewards, tiles, fixed, warps)(rewards.contiguous(), out, *state)
    return out


def _step(scaler: ScalerState, needs_reset: MirroredArray | None, *arguments: Any) -> Scaled:
    rewards, terminated, truncated, mask, learn = arguments
    device, size, envs = rewards.device, rewards.numel(), rewards.shape[0]
    rewards = rewards.contiguous()
    terminated, truncated = (to_tensor(x, device).contiguous() for x in (terminated, truncated))
    if needs_reset is not None:
        kind, flags = "needs_reset", needs_reset.on(device, write=True)
    elif mask is not None:
        kind, flags = "valid", to_tensor(mask, device).contiguous()
    else:
        kind, flags = "none", terminated  # which the kernel then ignores
    types = device, rewards.dtype, terminated.dtype, truncated.dtype, scaler.dtype
    sizes = size, envs, terminated.numel(), flags.numel()
    variant = types, sizes, math.prod(scaler.stats.shape), kind, learn
    trial = functools.partial(trials.try_reward_step, _step, scaler, needs_reset, *arguments)
    if size > _MOST_REWARDS or not trusted("rewards", device, variant, trial):
        return reference.step(scaler, needs_reset, *arguments)
    launches, scratch_size = _plan_step(*variant)
    returns = scaler.returns.on(device, write=True)
    state = returns, scaler.stats.table.on(device, write=learn), scaler.settings.on(device)
    out = rewards.new_empty(rewards.shape, dtype=getattr(torch, scaler.dtype))
    results = out, torch.empty_like(rewards), rewards.new_empty(envs, dtype=torch.bool)
    scratch = returns.new_empty(scratch_size)
    for half in launches:
        half(rewards, terminated, truncated, flags, *state, scratch, *results)
    return results


bind = functools.partial(bind_general, _step)
