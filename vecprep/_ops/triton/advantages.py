"""Advantages in one launch. A program takes some envs through time, a tile at a time."""

import math
import struct
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vecprep._ops.binding import BoundStep
from vecprep._ops.torch import advantages as reference
from vecprep._ops.triton.launch import Launcher, trusted
from vecprep._ops.triton.trials import try_advantages

_TILE, _LANES = 1024, 32


@triton.jit
def _join(later_carry, later_sum, carry, own_sum):  # type: ignore[no-untyped-def]
    return later_carry * carry, own_sum + tl.where(carry != 0, carry * later_sum, 0)


@triton.jit
def _number(bits, dtype: tl.constexpr):  # type: ignore[no-untyped-def]
    return bits.to(tl.int64).to(tl.float64, bitcast=True).to(dtype)


@triton.jit(do_not_specialize=["steps", "gamma_bits", "decay_bits"])
def _scan(  # type: ignore[no-untyped-def]
    advantages, returns, rewards, values, next_values, terminated, truncated, mask,
    per_terminated, per_truncated, per_mask, steps, stride, lanes, gamma_bits, decay_bits,
    STEPS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Steps lie `stride` apart. Each flag covers `per_<flag>` consecutive values."""
    dtype = advantages.dtype.element_ty
    gamma, decay = _number(gamma_bits, dtype), _number(decay_bits, dtype)
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    first = lane // stride * stride * steps + lane % stride
    back = tl.arange(0, STEPS)[:, None]  # a tile's rows run back in time
    later = tl.zeros((LANES,), dtype)
    for done in range(0, steps, STEPS):
        step = (steps - 1 - done - back).to(tl.int64)
        at, inside = first[None, :] + step * stride, (step >= 0) & (lane < lanes)[None, :]
        value = tl.load(values + at, inside, 0).to(dtype)
        reward = tl.load(rewards + at, inside, 0).to(dtype)
        next_value = tl.load(next_values + at, inside, 0).to(dtype)
        is_terminal = tl.load(terminated + at // per_terminated, inside, 0) != 0
        stops = is_terminal | (tl.load(truncated + at // per_truncated, inside, 0) != 0)
        error = reward + tl.where(is_terminal, 0, gamma * next_value) - value
        if mask is not None:
            skipped = tl.load(mask + at // per_mask, inside, 0) == 0
            error, stops = tl.where(skipped, 0, error), stops | skipped
        carry, sums = tl.associative_scan((tl.where(stops, 0, decay), error), 0, _join)
        _, sums = _join(carry, later[None, :], carry, sums)
        tl.store(advantages + at, sums, inside)
        tl.store(returns + at, sums + value, inside)
        later = tl.sum(tl.where(back == STEPS - 1, sums, 0), 0)


def _bits(number: float) -> int:
    """Return a float64 as an integer, since Triton would round a float argument to float32."""
    return struct.unpack("q", struct.pack("d", number))[0]


def bind(axis: int, *example: Any) -> BoundStep:
    return reference.bind(axis, *example, estimate=estimate)


def estimate(
    rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor,
    truncated: Tensor, mask: Tensor | None, gamma: float, lambda_: float, axis: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return advantages and returns for tensors on one device."""
    given = rewards, values, next_values, terminated, truncated, mask
    size, steps, device = values.numel(), values.shape[axis], values.device
    if not size:
        return reference.estimate(*given, gamma, lambda_, axis)
    lanes = size // steps
    width = min(_LANES, 1 << (lanes - 1).bit_length())
    height = min(_TILE // width, 1 << (max(steps, 2) - 1).bit_length())
    dtypes = tuple(None if x is None else x.dtype for x in given)
    trial = partial(try_advantages, estimate, dtypes, height + (steps > height), width, device)
    if not trusted("gae", device, (dtypes, height, width), trial):
        return reference.estimate(*given, gamma, lambda_, axis)
    dtype = torch.float64 if values.dtype is torch.float64 else torch.float32
    advantages = torch.empty(values.shape, dtype=dtype, device=device)
    returns = torch.empty_like(advantages)
    fixed = (
        *(1 if flags is None else size // flags.numel() for flags in given[3:]),
        steps, math.prod(values.shape[axis + 1 :]), lanes, _bits(gamma), _bits(gamma * lambda_),
        height, width,
    )  # fmt: skip
    launch = Launcher(_scan, -(-lanes // width), fixed)
    launch(advantages, returns, *(x if x is None else x.contiguous() for x in given))
    return advantages, returns
