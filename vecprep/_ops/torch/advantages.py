"""Advantages in torch operations, as a scan of log(time) steps."""

from typing import Any

import torch
from torch import Tensor

from vecprep._arrays.backend import is_tensor, to_tensor
from vecprep._arrays.rows import with_axes
from vecprep._ops.binding import BoundStep, guarded
from vecprep._ops.torch.scan import linear_scan


def estimate(
    rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor,
    truncated: Tensor, mask: Tensor | None, gamma: Any, lambda_: float, episodic: bool, axis: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return advantages and returns for tensors on one device."""
    dtype = torch.float64 if values.dtype is torch.float64 else torch.float32
    rewards, values, next_values = (x.to(dtype) for x in (rewards, values, next_values))
    gamma = gamma.to(dtype) if is_tensor(gamma) else gamma

    def spread(flags: Tensor) -> Tensor:
        return with_axes(flags.bool(), values.ndim)

    def scan_back(terms: Tensor, carry: Tensor) -> list[Tensor]:
        back = [x.expand_as(values).movedim(axis, 0).flip(0) for x in (terms, carry)]
        return [x.flip(0).movedim(0, axis) for x in linear_scan(*back)]

    ended = spread(terminated) | spread(truncated)
    valid = torch.ones_like(ended) if mask is None else spread(mask)
    if episodic:
        next_values = next_values.masked_fill(spread(terminated), 0)
        carry = (valid & ~ended).to(dtype) * (gamma * lambda_)
    else:
        is_next = valid.roll(-1, axis)
        is_next.movedim(axis, 0)[-1:] = False
        following, is_last = scan_back(
            values.roll(-1, axis).where(is_next, 0), (~is_next).to(dtype)
        )
        next_values = following.where(ended & (is_last == 0), next_values)
        carry = (valid.to(dtype) * (gamma * lambda_)).where(valid, 1)
    sums, _ = scan_back((rewards + gamma * next_values - values).where(valid, 0), carry)
    advantages = (sums if episodic else sums.where(valid, 0)).contiguous()
    return advantages, advantages + values


def bind(episodic: bool, axis: int, *example: Any) -> BoundStep:
    device = next((x.device for x in example if is_tensor(x) and not x.is_cpu), "cpu")

    def step(*args: Any) -> tuple[Tensor, Tensor]:
        tensors: Any = [x if x is None or type(x) is float else to_tensor(x, device) for x in args]
        return estimate(*tensors, episodic=episodic, axis=axis)  # type: ignore[misc]

    return guarded(step, *example)
