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
    truncated: Tensor, mask: Tensor | None, gamma: float, lambda_: float, axis: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return advantages and returns for tensors on one device."""
    dtype = torch.float64 if values.dtype is torch.float64 else torch.float32
    rewards, values, next_values = (x.to(dtype) for x in (rewards, values, next_values))

    def spread(flags: Tensor) -> Tensor:
        return with_axes(flags.bool(), values.ndim)

    errors = rewards + gamma * next_values.masked_fill(spread(terminated), 0) - values
    stops = spread(terminated) | spread(truncated)
    if mask is not None:
        errors, stops = errors.where(spread(mask), 0), stops | ~spread(mask)
    carry = (~stops).to(dtype) * (gamma * lambda_)
    sums, _ = linear_scan(errors.movedim(axis, 0).flip(0), carry.movedim(axis, 0).flip(0))
    advantages = sums.flip(0).movedim(0, axis).contiguous()
    return advantages, advantages + values


def bind(axis: int, *example: Any) -> BoundStep:
    device = next((x.device for x in example if is_tensor(x) and not x.is_cpu), "cpu")

    def step(*args: Any) -> tuple[Tensor, Tensor]:
        tensors: Any = [None if x is None else to_tensor(x, device) for x in args[:6]]
        return estimate(*tensors, *args[6:], axis=axis)  # type: ignore[misc]

    return guarded(step, *example)
