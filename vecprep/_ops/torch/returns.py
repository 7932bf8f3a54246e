"""The operations on rewards."""

from typing import Any

import torch
from torch import Tensor

from vecprep._batch.backend import to_tensor
from vecprep._batch.resident import Resident
from vecprep._ops.scaler import EPSILON, GAMMA, LIMIT, BoundStep, Scaler, unbound
from vecprep._ops.table import VAR
from vecprep._ops.torch.moments import is_usable, widest_float
from vecprep._ops.torch.scan import linear_scan


def accumulate(rewards: Tensor, firsts: Any, gamma: float, start: Any) -> Tensor:
    """See the contract."""
    return _scan(rewards, firsts, None, None, gamma, start)[0]


def advance(scaler: Scaler, rewards: Tensor, firsts: Any, dones: Any, real: Any) -> Tensor:
    """See the contract."""
    device = rewards.device
    running, gamma = scaler.returns.on(device, write=True), scaler.settings.on(device)[GAMMA]
    dones = None if dones is None else to_tensor(dones, device)
    sums, usable = _scan(rewards.detach(), firsts, dones, real, to_tensor(gamma, device), running)
    running.copy_((sums[-1] if dones is None else sums[-1] * ~dones[-1]).to(running.device))
    return torch.where(usable, sums, torch.nan)


def _scan(
    rewards: Tensor, firsts: Any, dones: Any, real: Any, gamma: Any, start: Any
) -> tuple[Tensor, Tensor]:
    """Give the return after each step, and where a reward was of use."""
    device, work = rewards.device, widest_float(rewards.device)
    usable = is_usable(rewards)
    terms = torch.where(usable, rewards.to(work), 0.0)
    carry = torch.ones_like(terms) * gamma  # full_like would compile anew for each gamma
    if real is not None:
        real = to_tensor(real, device)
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


def bind_step(scaler: Scaler, rewards: Tensor, idle: Resident | None) -> BoundStep:
    """Give no quicker step: the checks cost nothing beside torch's operations."""
    return unbound
