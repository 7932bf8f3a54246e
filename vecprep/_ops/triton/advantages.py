"""Advantages in one launch. A program takes some envs through time, a tile at a time."""

import math
import operator
import struct
from functools import lru_cache, partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vecprep._arrays.backend import is_tensor, to_tensor
from vecprep._ops.binding import BoundStep, guarded
from vecprep._ops.torch import advantages as reference
from vecprep._ops.triton.buffer_trials import try_advantages
from vecprep._ops.triton.launch import Launcher, readable, trusted

_TILE, _LANES = 1024, 32


@triton.jit
def _join(later_carry, later_sum, carry, own_sum):  # type: ignore[no-untyped-def]
    return later_carry * carry, own_sum + tl.where(carry != 0, carry * later_sum, 0)


@triton.jit
def _least(one, other):  # type: ignore[no-untyped-def]
    return tl.minimum(one, other)


@triton.jit
def _number(bits, dtype: tl.constexpr):  # type: ignore[no-untyped-def]
    return bits.to(tl.int64).to(tl.float64, bitcast=True).to(dtype)


@triton.jit(do_not_specialize=["steps", "stride", "lanes", "gamma_bits", "decay_bits"])
def _scan(  # type: ignore[no-untyped-def]
    advantages, returns, rewards, values, next_values, terminated, truncated, mask, gammas,
    per_terminated, per_truncated, per_mask, steps, stride, lanes, gamma_bits, decay_bits,
    STEPS: tl.constexpr, LANES: tl.constexpr, EPISODIC: tl.constexpr,
):  # fmt: skip
    """Steps lie `stride` apart. Each flag covers `per_<flag>` consecutive values.

    With `gammas`, which has one for each reward, the number gamma is 1.
    """
    dtype = advantages.dtype.element_ty
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    first = lane // stride * stride * steps + lane % stride
    back = tl.arange(0, STEPS)[:, None]  # a tile's rows run back in time
    later, later_step = tl.zeros((LANES,), dtype), tl.zeros((LANES,), tl.int64) + steps
    for done in range(0, steps, STEPS):
        step = (steps - 1 - done - back).to(tl.int64)
        at, inside = first[None, :] + step * stride, (step >= 0) & (lane < lanes)[None, :]
        value = tl.load(values + at, inside, 0).to(dtype)
        reward = tl.load(rewards + at, inside, 0).to(dtype)
        next_value = tl.load(next_values + at, inside, 0).to(dtype)
        is_terminal = tl.load(terminated + at // per_terminated, inside, 0) != 0
        stops = is_terminal | (tl.load(truncated + at // per_truncated, inside, 0) != 0)
        gamma, decay = _number(gamma_bits, dtype), _number(decay_bits, dtype)
        if gammas is not None:
            gamma = tl.load(gammas + at, inside, 0).to(dtype)
            decay = decay * gamma
        valid = inside
        if mask is not None:
            valid = tl.load(mask + at // per_mask, inside, 0) != 0
        if EPISODIC:
            bootstrap = tl.where(is_terminal, 0, gamma * next_value)
            carry = tl.where(valid & (stops == 0), decay, 0)
        else:
            is_next = inside & (step < steps - 1)
            if mask is not None:
                is_next = tl.load(mask + (at + stride) // per_mask, is_next, 0) != 0
            following = tl.associative_scan(tl.where(is_next, step + 1, steps), 0, _least)
            following = tl.minimum(following, later_step[None, :])  # the next unmasked step
            later_step, jumps = tl.min(following, 0), stops & (following < steps)
            after = tl.load(values + first[None, :] + following * stride, jumps, 0).to(dtype)
            bootstrap, carry = gamma * tl.where(jumps, after, next_value), tl.where(valid, decay, 1)
        error = tl.where(valid, reward + bootstrap - value, 0)
        carry, sums = tl.associative_scan((carry, error), 0, _join)
        _, sums = _join(carry, later[None, :], carry, sums)
        later = tl.sum(tl.where(back == STEPS - 1, sums, 0), 0)
        sums = tl.where(valid, sums, 0)
        tl.store(advantages + at, sums, inside)
        tl.store(returns + at, sums + value, inside)


def _bits(number: float) -> int:
    """Return a float64 as an integer, since Triton would round a float argument to float32."""
    return struct.unpack("q", struct.pack("d", number))[0]


def bind(episodic: bool, axis: int, *example: Any) -> BoundStep:
    device = next((x.device for x in example if is_tensor(x) and not x.is_cpu), torch.device("cpu"))

    def converted(given: Any) -> list[Any]:
        gamma = None if is_number else to_tensor(given[6], device).expand(given[0].shape)
        return [readable(device, x) for x in (*given[:6], gamma)]

    is_number = type(example[6]) is float
    given = converted(example)
    converts, values = not is_number or any(map(operator.is_not, given[:6], example)), given[1]
    shape, size, steps = values.shape, values.numel(), values.shape[axis]
    if not size:
        return reference.bind(episodic, axis, *example)
    lanes = size // steps
    width = min(_LANES, 1 << (lanes - 1).bit_length())
    height = min(_TILE // width, 1 << (max(steps, 2) - 1).bit_length())
    dtypes, rows = tuple(None if x is None else x.dtype for x in given), height + (steps > height)
    trial = partial(try_advantages, partial(bind, episodic), dtypes, rows, width, device)
    if not trusted("gae", device, (dtypes, height, width, episodic), trial):
        return reference.bind(episodic, axis, *example)
    dtype = torch.float64 if values.dtype is torch.float64 else torch.float32
    spans = [1 if flags is None else size // flags.numel() for flags in given[3:6]]
    sizes = *spans, steps, math.prod(shape[axis + 1 :]), lanes

    @lru_cache(1)
    def launcher(gamma: float, lambda_: float) -> Launcher:
        fixed = *sizes, _bits(gamma), _bits(gamma * lambda_), height, width, episodic
        return Launcher(_scan, -(-lanes // width), fixed)

    def estimate(*args: Any) -> tuple[Tensor, Tensor]:
        advantages = torch.empty(shape, dtype=dtype, device=device)
        returns = torch.empty_like(advantages)
        launch = launcher(args[6] if is_number else 1.0, args[7])
        launch(advantages, returns, *(converted(args) if converts else (*args[:6], None)))
        return advantages, returns

    return guarded(estimate, *example)
