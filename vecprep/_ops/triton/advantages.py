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
from vecprep._ops.triton.launch import Launcher, trusted

_TILE, _LANES = 1024, 32


@triton.jit
def _join(later_carry, later_sum, carry, own_sum):  # type: ignore[no-untyped-def]
    return later_carry * carry, own_sum + tl.where(carry != 0, carry * later_sum, 0)


@triton.jit
def _number(bits, dtype: tl.constexpr):  # type: ignore[no-untyped-def]
    return bits.to(tl.int64).to(tl.float64, bitcast=True).to(dtype)


@triton.jit(do_not_specialize=["steps", "stride", "lanes", "gamma_bits", "decay_bits"])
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
    device = next((x.device for x in example if is_tensor(x) and not x.is_cpu), torch.device("cpu"))

    def converted(given: Any) -> list[Any]:
        return [x if x is None else to_tensor(x, device).contiguous() for x in given]

    given = converted(example[:6])
    converts, values = any(map(operator.is_not, given, example)), given[1]
    shape, size, steps = values.shape, values.numel(), values.shape[axis]
    if not size:
        return reference.bind(axis, *example)
    lanes = size // steps
    width = min(_LANES, 1 << (lanes - 1).bit_length())
    height = min(_TILE // width, 1 << (max(steps, 2) - 1).bit_length())
    dtypes = tuple(None if x is None else x.dtype for x in given)
    trial = partial(try_advantages, bind, dtypes, height + (steps > height), width, device)
    if not trusted("gae", device, (dtypes, height, width), trial):
        return reference.bind(axis, *example)
    dtype = torch.float64 if values.dtype is torch.float64 else torch.float32
    spans = [1 if flags is None else size // flags.numel() for flags in given[3:]]
    sizes = *spans, steps, math.prod(shape[axis + 1 :]), lanes

    @lru_cache(1)
    def launcher(gamma: float, lambda_: float) -> Launcher:
        fixed = *sizes, _bits(gamma), _bits(gamma * lambda_), height, width
        return Launcher(_scan, -(-lanes // width), fixed)

    def estimate(*args: Any) -> tuple[Tensor, Tensor]:
        advantages = torch.empty(shape, dtype=dtype, device=device)
        returns = torch.empty_like(advantages)
        launcher(*args[6:])(advantages, returns, *(converted(args[:6]) if converts else args[:6]))
        return advantages, returns

    return guarded(estimate, *example)
