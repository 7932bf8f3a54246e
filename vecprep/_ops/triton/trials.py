"""The trials that kernels must pass on first use. `launch.trusted` runs them.

Each takes an area's `bind`, and a state and arguments to imitate. It runs that kind of step on
small data of its own, and returns all that was written.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecprep._arrays.backend import to_tensor
from vecprep._ops.binding import BoundStep
from vecprep._ops.exposed import ExposedArray
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.normalization import Leaf, Normalization
from vecprep._ops.scaler import ScalerState, pack_settings
from vecprep._ops.table import FROZEN, MEAN, VAR, WEIGHT, Decay, empty_table
from vecprep.pickles import Lock

Bind = Callable[..., BoundStep]


def try_normalization(
    bind: Bind, state: Normalization, leaf: Leaf, x: Tensor, mask: Any, out: Any, finals: Any
) -> list[Tensor]:
    """Take two steps, since a repeated launch goes another way than the first."""
    (width, features, _), device = leaf.layout, x.device
    rng, rows = np.random.default_rng(0), min(max(4096 // width, 3), 150)
    start = empty_table(features)
    start[: VAR + 1, :-1], start[FROZEN, 1:-1:7] = rng.uniform(1, 50, (3, features)), 1
    leaf = leaf._replace(table=ExposedArray(start), shape=(width,))
    state = state._replace(leaves={"": leaf}, lock=Lock(), on_skipped=())
    results: list[Tensor] = []

    def draw(dtype: torch.dtype, columns: int = width) -> Tensor:
        values = rng.integers(0, 2 if dtype == torch.bool else 100, (rows, columns)) * 1.25
        values[0, 0] = np.nan if dtype.is_floating_point else 0
        return to_tensor(values, device, dtype)

    masked = x if finals is None else finals
    for _ in range(2):
        flags = (
            None
            if mask is None
            else draw(torch.bool, math.prod(mask.shape) * width // masked.numel())
        )
        args = draw(x.dtype), flags, None, None if finals is None else draw(finals.dtype)
        result = bind(state, *args)(*args)
        results += [] if state.output is None else [result] if finals is None else result
    table = leaf.table.on(device)
    return [*results, table[:, :-1], table[WEIGHT, -1]]


def try_reward_scaling(
    scale: Callable[..., Tensor], like: ScalerState, rewards: Tensor, inverse: bool
) -> list[Tensor]:
    """Scale rewards without a step."""
    return [scale(_scaler(like), _rewards(rewards), inverse)]


def try_reward_step(
    step: Callable[..., Any], like: ScalerState, rewards: Tensor, terminated: Tensor,
    truncated: Tensor, valid: Any, learn: bool,
) -> list[Tensor]:  # fmt: skip
    """Take one step, in which some episodes end and some envs make no transition."""
    rng, scaler, device = np.random.default_rng(2), _scaler(like), rewards.device
    if tracks_resets := isinstance(valid, MirroredArray):
        valid = MirroredArray(rng.random(valid.shape) < 0.2)
    elif valid is not None:
        valid = to_tensor(rng.random(valid.shape) < 0.8, device)
    flags = [to_tensor(rng.random(x.shape) < 0.2, device, x.dtype) for x in (terminated, truncated)]
    results = step(scaler, _rewards(rewards), *flags, valid, learn)
    table, needs_reset = scaler.stats.table.on(device), [valid.on(device)] if tracks_resets else []
    return [*results, scaler.returns.on(device), table[:, :-1], table[WEIGHT], *needs_reset]


def _scaler(like: ScalerState) -> ScalerState:
    """Make a scaler of the same shapes that has seen data, and decays."""
    rng, table = np.random.default_rng(0), empty_table(math.prod(like.stats.shape))
    table[WEIGHT], table[[MEAN, VAR], :-1] = 100, rng.random((2, table.shape[1] - 1))
    decay = Decay(0.999, True)
    stats: Any = SimpleNamespace(shape=like.stats.shape, table=ExposedArray(table), decay=decay)
    returns, settings = rng.normal(size=like.returns.shape), pack_settings(0.9, 0.1, 3, True, decay)
    return ScalerState(
        stats, like.switch, ExposedArray(returns), MirroredArray(settings), like.dtype
    )


def _rewards(like: Tensor) -> Tensor:
    values = np.random.default_rng(1).normal(3, 1, like.shape).clip(0)
    if like.is_floating_point():
        values.flat[1::7] = np.nan
    return to_tensor(values, like.device, like.dtype)
