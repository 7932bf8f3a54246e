"""The operations on rewards."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vecprep._arrays.backend import to_tensor
from vecprep._arrays.rows import with_axes
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.scaler import EPSILON, GAMMA, LIMIT, RESTARTS, Scaled, ScalerState, bind_general
from vecprep._ops.table import VAR
from vecprep._ops.torch.moments import is_usable, update, widest_float
from vecprep._ops.torch.scan import linear_scan
from vecprep._persistence.interrupts import Commit, run_atomically


def accumulate(rewards: Tensor, firsts: Any, gamma: float, start: Any) -> Tensor:
    return _scan(rewards, firsts, None, None, gamma, start)[0]


def rollout(
    scaler: ScalerState, rewards: Tensor, firsts: Any, dones: Any, valid: Any, learn: bool
) -> None:
    run_atomically(*_prepare(scaler, rewards, firsts, dones, valid, learn))


def _prepare(
    scaler: ScalerState, rewards: Tensor, firsts: Any, dones: Any, valid: Any, learn: bool
) -> list[Commit]:
    device = rewards.device
    running, gamma = scaler.returns.on(device, write=True), scaler.settings.on(device)[GAMMA]
    dones = None if dones is None else _beside(rewards, dones)
    sums, usable = _scan(rewards.detach(), firsts, dones, valid, to_tensor(gamma, device), running)
    last = sums[-1] if dones is None else sums[-1].masked_fill(dones[-1], 0)
    commits: list[Commit] = [lambda: _write(running, last)]
    if (learn := scaler.learner.gate(learn, rewards) if scaler.learner else learn) is not False:
        part = torch.where(usable, sums, torch.nan), valid
        commits.append(update(scaler.stats.leaf, [part], learn))
    return commits


def _write(state: Tensor, values: Tensor) -> None:
    state.copy_(values.to(state.device))


def _beside(rewards: Tensor, flags: Any) -> Tensor:
    """Return flags on the device of rewards, and with as many axes."""
    return with_axes(to_tensor(flags, rewards.device), rewards.ndim)


def _scan(
    rewards: Tensor, firsts: Any, dones: Any, valid: Any, gamma: Any, start: Any
) -> tuple[Tensor, Tensor]:
    """Return the return after each step, and where a reward was finite."""
    device, work = rewards.device, widest_float(rewards.device)
    usable = is_usable(rewards)
    terms = torch.where(usable, rewards.to(work), 0.0)
    carry = torch.ones_like(terms) * gamma  # full_like would compile anew for each gamma
    if valid is not None:
        valid = _beside(rewards, valid)
        terms, carry = terms * valid, torch.where(valid, carry, 1.0)
    if firsts is not None:
        carry = carry * ~to_tensor(firsts, device)
    if dones is not None and len(dones) > 1:
        carry = torch.cat([carry[:1], carry[1:] * ~dones[:-1]])
    sums, carried = linear_scan(terms, carry)
    return sums if start is None else sums + carried * to_tensor(start, device, work), usable


def scale(scaler: ScalerState, rewards: Tensor, inverse: bool) -> Tensor:
    device, work = rewards.device, widest_float(rewards.device)
    settings, stats = scaler.settings.on(device), scaler.stats
    var, epsilon = stats.table.on(device)[VAR, :-1].reshape(stats.shape), settings[EPSILON]
    divisor = to_tensor(torch.where(var > epsilon, (var + epsilon).sqrt(), 1.0), device, work)
    limit, values = to_tensor(settings[LIMIT], device, work), rewards.to(work)
    scaled = values * divisor if inverse else (values / divisor).clamp(-limit, limit)
    return scaled.to(getattr(torch, scaler.dtype))


def step(scaler: ScalerState, needs_reset: MirroredArray | None, *arguments: Any) -> Scaled:
    rewards, terminated, truncated, valid, learn = arguments
    device, commits = rewards.device, []
    ended = to_tensor(terminated, device) | to_tensor(truncated, device)
    if needs_reset is not None:
        flags = needs_reset.on(device, write=True)
        valid = ~flags
        commits.append(lambda: _write(flags, ended))
    restarts = ended & to_tensor(scaler.settings.on(device)[RESTARTS] > 0, device)
    valid = None if valid is None else valid[None]
    run_atomically(*commits, *_prepare(scaler, rewards[None], None, restarts[None], valid, learn))
    return scale(scaler, rewards, False), rewards.clone(), ended.new_ones(len(rewards))


bind = partial(bind_general, step)
