"""The operations on rewards. Scans over a rollout are few, and stay with torch."""

import functools
import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from vecprep._arrays.backend import suits_fused_kernels, to_tensor
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.scaler import BoundStep, Scaler, Stepped, pack_settings
from vecprep._ops.table import MEAN, MOMENT_ROWS, VAR, WEIGHT, Decay, empty_table
from vecprep._ops.torch import returns as reference
from vecprep._ops.torch.returns import accumulate, advance
from vecprep._ops.triton import return_kernels
from vecprep._ops.triton.launch import Launcher, launch, trusted

__all__ = ["accumulate", "advance", "bind_step", "scale", "step"]

_TILE, _COLUMNS, _COLUMNS_OF_ONE_ROW = 2048, 8, 256
_TILES_OF_ONE_PROGRAM = 4  # up to here a second launch would cost more than it gains
_MOST_REWARDS = 1 << 23  # keeps offsets in 32 bits, and the grid within its limits


def _tiling(size: int, features: int) -> tuple[tuple[int, int], int, int, int]:
    """Give the number of tiles along both axes, a tile's rows and columns, and its warps."""
    samples, fit = size // features, triton.next_power_of_2
    columns = min(fit(features), _COLUMNS if samples > 1 else _COLUMNS_OF_ONE_ROW)
    rows = min(fit(samples), _TILE // columns)
    warps = max(rows * columns // 256, 4 if columns > _COLUMNS else 1)
    return (triton.cdiv(samples, rows), triton.cdiv(features, columns)), rows, columns, warps


@functools.lru_cache(64)
def _plan_step(
    types: tuple[Any, ...], sizes: tuple[int, ...], features: int, flags: str, learn: bool
) -> tuple[list[Launcher], int]:
    """Give the launches for a device and dtypes, and how many numbers they note.

    `sizes` counts the rewards, the envs, the ends and the other flags.
    """
    size, widths = sizes[0], [sizes[0] // count for count in sizes[1:]]
    tiles, rows, columns, warps = _tiling(size, features)
    programs = (1, 1) if tiles[0] <= _TILES_OF_ONE_PROGRAM and tiles[1] == 1 else tiles
    # Programs depend on each other through the statistics, and through an env's idle flag.
    alone = programs == (1, 1) or not (learn or (flags == "idle" and widths[0] > 1))
    work = size // features, features, *widths, flags, learn
    tile = rows, columns, min(triton.next_power_of_2(tiles[0]), rows)
    launches = [
        Launcher(return_kernels.step_rewards, programs, (*work, *halves, *tile), warps)
        for halves in ([(True, True)] if alone else [(True, False), (False, True)])
    ]
    return launches, size + (tiles[0] + 1) * MOMENT_ROWS * (features + 1)


def scale(scaler: Scaler, rewards: Tensor, inverse: bool) -> Tensor:
    """See the contract."""
    device, size, features = rewards.device, rewards.numel(), math.prod(scaler.stats.shape)
    if not 0 < size <= _MOST_REWARDS:
        return reference.scale(scaler, rewards, inverse)
    tiles, *tile, warps = _tiling(size, features)

    def trial() -> list[Tensor]:
        return [scale(_trial_scaler(scaler), _trial_rewards(rewards), inverse)]

    variant = rewards.dtype, scaler.dtype, inverse, *tile
    if not trusted("scaling rewards", device, variant, trial):
        return reference.scale(scaler, rewards, inverse)
    out = rewards.new_empty(rewards.shape, dtype=getattr(torch, scaler.dtype))
    state = scaler.stats.table.on(device), scaler.settings.on(device)
    arguments = rewards.contiguous(), out, *state, size // features, features, inverse, *tile
    launch(return_kernels.scale_rewards, tiles, *arguments, num_warps=warps)
    return out


def step(scaler: Scaler, rewards: Tensor, ends: Any, cuts: Any, skips: Any, learn: bool) -> Stepped:
    """See the contract."""
    ends, cuts = (to_tensor(flags, rewards.device).contiguous() for flags in (ends, cuts))
    if not (skips is None or isinstance(skips, MirroredArray)):
        skips = to_tensor(skips, rewards.device).contiguous()
    return _step(scaler, rewards.contiguous(), ends, cuts, skips, learn)


def bind_step(scaler: Scaler, rewards: Tensor, idle: MirroredArray | None) -> BoundStep:
    """See the contract."""
    device, shape, scales = rewards.device, rewards.shape, scaler.stats.shape
    envs = shape[:1]

    def suits(value: Any, expected: torch.Size) -> bool:
        plain = type(value) is Tensor and value.device == device and value.shape == expected
        return plain and value.is_contiguous() and not value.is_complex()

    def bound(rewards: Any, ends: Any, cuts: Any, learn: bool) -> Stepped | None:
        if not (suits(rewards, shape) and suits_fused_kernels(rewards)):
            return None
        if not (suits(ends, envs) and suits(cuts, envs) and scaler.stats.shape == scales):
            return None
        return _step(scaler, rewards, ends, cuts, idle, learn and not scaler.switch["frozen"])

    return bound


def _step(
    scaler: Scaler, rewards: Tensor, ends: Tensor, cuts: Tensor, skips: Any, learn: bool
) -> Stepped:
    device, size, envs = rewards.device, rewards.numel(), rewards.shape[0]
    kind = "none" if skips is None else "idle" if isinstance(skips, MirroredArray) else "real"
    flags = ends if skips is None else skips.on(device, write=True) if kind == "idle" else skips
    types = device, rewards.dtype, ends.dtype, cuts.dtype, scaler.dtype
    sizes = size, envs, ends.numel(), flags.numel()
    variant = types, sizes, math.prod(scaler.stats.shape), kind, learn
    trial = functools.partial(_trial_step, scaler, rewards, ends, cuts, skips, learn)
    if size > _MOST_REWARDS or not trusted("rewards", device, variant, trial):
        return reference.step(scaler, rewards, ends.bool(), cuts.bool(), skips, learn)
    launches, noted = _plan_step(*variant)
    returns = scaler.returns.on(device, write=True)
    state = returns, scaler.stats.table.on(device, write=learn), scaler.settings.on(device)
    out = rewards.new_empty(rewards.shape, dtype=getattr(torch, scaler.dtype))
    results = out, torch.empty_like(rewards), rewards.new_empty(envs, dtype=torch.bool)
    notes = returns.new_empty(noted)
    for half in launches:
        half(rewards, ends, cuts, flags, *state, notes, *results)
    return results


def _trial_scaler(like: Scaler) -> Scaler:
    """Make a scaler of the same shapes that has seen data, and decays."""
    rng, table = np.random.default_rng(0), empty_table(math.prod(like.stats.shape))
    table[WEIGHT], table[[MEAN, VAR], :-1] = 100, rng.random((2, table.shape[1] - 1))
    decay = Decay(0.999, True)
    stats = SimpleNamespace(shape=like.stats.shape, table=MirroredArray(table), fading=decay)
    returns, settings = rng.normal(size=like.returns.shape), pack_settings(0.9, 0.1, 3, True, decay)
    return Scaler(stats, like.switch, MirroredArray(returns), MirroredArray(settings), like.dtype)


def _trial_rewards(like: Tensor) -> Tensor:
    values = np.random.default_rng(1).normal(3, 1, like.shape).clip(0)
    if like.is_floating_point():
        values.flat[1::7] = np.nan
    return to_tensor(values, like.device, like.dtype)


def _trial_step(
    like: Scaler, rewards: Tensor, ends: Tensor, cuts: Tensor, skips: Any, learn: bool
) -> list[Tensor]:
    rng, scaler, device = np.random.default_rng(2), _trial_scaler(like), rewards.device
    if idles := isinstance(skips, MirroredArray):
        skips = MirroredArray(rng.random(skips.shape) < 0.2)
    elif skips is not None:
        skips = to_tensor(rng.random(skips.shape) < 0.8, device)
    ends, cuts = (to_tensor(rng.random(x.shape) < 0.2, device, x.dtype) for x in (ends, cuts))
    results = _step(scaler, _trial_rewards(rewards), ends, cuts, skips, learn)
    table, idle = scaler.stats.table.on(device), [skips.on(device)] if idles else []
    return [*results, scaler.returns.on(device), table[:, :-1], table[WEIGHT], *idle]
