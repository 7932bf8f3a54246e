"""The operations on rewards."""

import math
from typing import Any

import torch
from torch import Tensor

from vecprep._arrays.backend import is_compiling, to_tensor
from vecprep._arrays.rows import with_axes
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.scaler import EPSILON, GAMMA, LIMIT, RESTARTS, BoundStep, Scaler, Stepped, unbound
from vecprep._ops.table import VAR, FeatureLayout
from vecprep._ops.torch.moments import is_usable, update, widest_float
from vecprep._ops.torch.scan import linear_scan
from vecprep._persistence.interrupts import Commit, all_of, run_atomically


def accumulate(rewards: Tensor, firsts: Any, gamma: float, start: Any) -> Tensor:
    """See the contract."""
    return _scan(rewards, firsts, None, None, gamma, start)[0]


def advance(
    scaler: Scaler, rewards: Tensor, firsts: Any, dones: Any, real: Any
) -> tuple[Tensor, Commit]:
    """See the contract."""
    device = rewards.device
    running, gamma = scaler.returns.on(device, write=True), scaler.settings.on(device)[GAMMA]
    dones = None if dones is None else _beside(rewards, dones)
    sums, usable = _scan(rewards.detach(), firsts, dones, real, to_tensor(gamma, device), running)
    last = sums[-1] if dones is None else sums[-1].masked_fill(dones[-1], 0)
    return torch.where(usable, sums, torch.nan), lambda: _write(running, last)


def _write(state: Tensor, values: Tensor) -> None:
    state.copy_(values.to(state.device))


def _beside(rewards: Tensor, flags: Any) -> Tensor:
    """Give flags on the device of rewards, and with as many axes."""
    return with_axes(to_tensor(flags, rewards.device), rewards.ndim)


def _scan(
    rewards: Tensor, firsts: Any, dones: Any, real: Any, gamma: Any, start: Any
) -> tuple[Tensor, Tensor]:
    """Give the return after each step, and where a reward was of use."""
    device, work = rewards.device, widest_float(rewards.device)
    usable = is_usable(rewards)
    terms = torch.where(usable, rewards.to(work), 0.0)
    carry = torch.ones_like(terms) * gamma  # full_like would compile anew for each gamma
    if real is not None:
        real = _beside(rewards, real)
        terms, carry = terms * real, torch.where(real, carry, 1.0)
    if firsts is not None:
        carry = carry * ~to_tensor(firsts, device)
    if dones is not None and len(dones) > 1:
        carry = torch.cat([carry[:1], carry[1:] * ~dones[:-1]])
    sums, carried = linear_scan(terms, carry)
    return sums if start is None else sums + carried * to_tensor(start, device, work), usable


def scale(scaler: Scaler, rewards: Tensor, inverse: bool) -> Tensor:
    """See the contract."""
    device, work = rewards.device, widest_float(rewards.device)
    settings, stats = scaler.settings.on(device), scaler.stats
    var, epsilon = stats.table.on(device)[VAR, :-1].reshape(stats.shape), settings[EPSILON]
    divisor = to_tensor(torch.where(var > epsilon, (var + epsilon).sqrt(), 1.0), device, work)
    limit, values = to_tensor(settings[LIMIT], device, work), rewards.to(work)
    scaled = values * divisor if inverse else (values / divisor).clamp(-limit, limit)
    return scaled.to(getattr(torch, scaler.dtype))


def step(scaler: Scaler, rewards: Tensor, ends: Any, cuts: Any, skips: Any, learn: bool) -> Stepped:
    """See the contract."""
    device, stats = rewards.device, scaler.stats
    jobs: list[Any] = []
    ended = to_tensor(ends, device) | to_tensor(cuts, device)
    if isinstance(skips, MirroredArray):
        idle = skips.on(device, write=True)
        skips = ~idle.to(device)
        jobs.append(lambda: _write(idle, ended))
    restarts = ended & to_tensor(scaler.settings.on(device)[RESTARTS] > 0, device)
    real = None if skips is None else skips[None]
    returns, keep = advance(scaler, rewards[None], None, restarts[None], real)
    if learn:
        features = math.prod(stats.shape)
        jobs.append(
            update(stats.table, [(returns, real)], FeatureLayout(features, features), stats.fading)
        )
    commit = all_of(keep, *jobs)
    if is_compiling():
        commit()
    else:
        run_atomically(commit)
    return scale(scaler, rewards, False), rewards.clone(), ended.new_ones(len(rewards))


def bind_step(scaler: Scaler, rewards: Tensor, idle: MirroredArray | None) -> BoundStep:
    """Give no quicker step: the checks cost nothing beside torch's operations."""
    return unbound
