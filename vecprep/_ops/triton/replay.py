"""Replay on a GPU. A sample is one launch to pick, one to expand, and one to fetch each leaf."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from vecprep._ops.ring import Ring, Sequences, Windows, reward_fields
from vecprep._ops.torch import replay as reference
from vecprep._ops.torch.replay import regroup
from vecprep._ops.triton import ring_trials
from vecprep._ops.triton.launch import launch, trusted
from vecprep._ops.triton.splitmix import STEP, mix
from vecprep._ops.triton.writing import (
    CONTINUED,
    ENDS,
    FLAGS,
    HELD,
    NEXT,
    SLOT,
    TERMINATED,
    TRUNCATED,
    back,
    block_of,
    tile,
    write,
)

__all__ = ["expand", "fetch", "pick", "regroup", "unroll", "write"]

_DRAWS, _WINDOWS, _STEPS = 1024, 128, 128  # in a program at a time
_SIZES = ["count", "num_envs", "capacity", "slots", "fields", "first_reward", "rewards", "length"]


def pick(ring: Ring, counter: Tensor, count: int) -> Tensor:
    """See the contract."""

    def trial() -> list[Tensor]:
        start = torch.full_like(counter, 1 << 61)
        return [pick(ring_trials.filled_ring(ring), start, 99), start]

    if not trusted("drawing from a replay buffer", counter.device, None, trial):
        return reference.pick(ring, counter, count)
    rows, (num_envs, capacity, _) = counter.new_empty(count), ring.records.shape
    launch(
        _pick, (1,), rows, counter, ring.notes, ring.cursors, count, num_envs, capacity, _DRAWS,
        num_warps=8,
    )  # fmt: skip
    return rows


def _small(ring: Ring) -> tuple[Ring, Tensor]:
    small = ring_trials.filled_ring(ring)
    return small, reference.pick(small, ring.cursors.new_zeros(1), 9)


def expand(ring: Ring, rows: Tensor, n_step: int, gamma: Tensor) -> Windows:
    """See the contract."""
    if not trusted("n-step returns", rows.device, None, lambda: expand(*_small(ring), 3, gamma)):
        return reference.expand(ring, rows, n_step, gamma)
    count, (_, capacity, fields), empty = len(rows), ring.records.shape, rows.new_empty
    first_reward, rewards = reward_fields(fields)
    windows = Windows(
        empty(2 * count), empty(count * rewards, dtype=torch.float32),
        empty(count, dtype=torch.bool), empty(count, dtype=torch.bool),
        empty(count, dtype=torch.float32), empty(count),
    )  # fmt: skip
    launch(
        _expand, (-(-count // _WINDOWS), rewards), *windows, ring.records, rows, gamma,
        count, capacity, ring.slots, fields, first_reward, rewards, n_step, _WINDOWS,
        enable_fp_fusion=False,
    )  # fmt: skip
    return windows


def unroll(ring: Ring, rows: Tensor, length: int) -> Sequences:
    """See the contract."""
    if not trusted("replayed sequences", rows.device, None, lambda: unroll(*_small(ring), 3)):
        return reference.unroll(ring, rows, length)
    count, (_, capacity, fields), empty = len(rows) * length, ring.records.shape, rows.new_empty
    first_reward, rewards = reward_fields(fields)
    sequences = Sequences(
        empty(2 * count), empty(count), empty(count * rewards, dtype=torch.float32),
        *(empty(count, dtype=torch.bool) for _ in range(3)),
    )  # fmt: skip
    launch(
        _unroll, (len(rows),), *sequences, ring.records, rows,
        count, capacity, ring.slots, fields, first_reward, rewards, length, _STEPS,
    )  # fmt: skip
    return sequences


def fetch(store: Tensor, rows: Tensor, frames: int, slots: int, padded: bool) -> Tensor:
    """See the contract."""
    width = store.shape[1]

    def trial() -> list[Tensor]:
        small = ring_trials.numbers(0, 99, store, 2 * frames, width)
        chosen = torch.arange(-1, 2 * frames, device=rows.device)
        return [fetch(small, chosen, frames, frames, padded=True).long()]

    if not trusted("fetching replayed data", rows.device, (store.dtype, width, frames), trial):
        return reference.fetch(store, rows, frames, slots, padded)
    out, count, (down, lanes) = store.new_empty(len(rows), frames * width), len(rows), tile(store)
    programs = -(-count * frames // down) * -(-width // lanes)
    launch(_fetch, (programs,), out, store, rows, count, slots, width, frames, down, lanes)
    return out


@triton.jit(do_not_specialize=_SIZES)
def _pick(rows, counter, notes, cursors, count, num_envs, capacity, BLOCK: tl.constexpr):
    """Do all in one program, which alone may both read the counter and move it on."""
    ends, total = notes + ENDS * num_envs, tl.zeros([], tl.int64)
    for start in range(0, num_envs, BLOCK):
        each = start + tl.arange(0, BLOCK)
        held = tl.load(cursors + HELD * num_envs + each, each < num_envs, other=0)
        tl.store(ends + each, total + tl.cumsum(held, 0), each < num_envs)
        total += tl.sum(held, 0)
    first = tl.load(counter)
    tl.debug_barrier()
    tl.store(counter, first + count)
    for start in range(0, count, BLOCK):
        draw = start + tl.arange(0, BLOCK)
        bits = mix((first + draw).to(tl.uint64) * STEP) >> 1
        index = bits.to(tl.int64) % tl.maximum(total, 1)
        env, size = tl.zeros([BLOCK], tl.int64), num_envs
        while size > 1:
            half = size >> 1
            env += tl.where(tl.load(ends + env + half - 1) <= index, half, 0)
            size -= half
        age = tl.load(ends + env) - index
        position = back(tl.load(cursors + NEXT * num_envs + env), age, capacity)
        tl.store(rows + draw, env * capacity + position, draw < count)


@triton.jit(do_not_specialize=_SIZES)
def _expand(
    obs_rows, reward, terminated, truncated, discount, steps, records, rows, discounting,
    count, capacity, slots, fields, first_reward, rewards, length, BLOCK: tl.constexpr,
):  # fmt: skip
    """Sum one of the rewards. The programs of the first write the rest too."""
    window, which = block_of(tl.program_id(0), BLOCK), tl.program_id(1)
    real, gamma = window < count, tl.load(discounting)
    row = tl.load(rows + window, real, other=0)
    env = row // capacity
    ring, position = records + env * capacity * fields, row - env * capacity
    slot = tl.load(ring + position * fields + SLOT)
    total, weight = tl.zeros([BLOCK], tl.float64), tl.full([BLOCK], 1, tl.float64)
    taken, flags = tl.zeros([BLOCK], tl.int64), tl.full([BLOCK], CONTINUED, tl.int32)
    for _ in range(length):
        goes_on, record = (flags & CONTINUED) != 0, ring + position * fields
        bits = tl.load(record + first_reward + which)
        total = tl.where(goes_on, total + weight * bits.to(tl.float32, bitcast=True), total)
        weight = tl.where(goes_on, weight * gamma, weight)
        flags = tl.where(goes_on, tl.load(record + FLAGS), flags)
        taken += goes_on.to(tl.int64)
        position = back(position, capacity - 1, capacity)
    tl.store(reward + window * rewards + which, total.to(tl.float32), real)
    real = window < tl.where(which == 0, count, 0)
    ends = (flags & TERMINATED) != 0
    tl.store(obs_rows + window, env * slots + slot, real)
    tl.store(obs_rows + count + window, env * slots + back(slot, slots - taken, slots), real)
    tl.store(terminated + window, ends, real)
    tl.store(truncated + window, (flags & TRUNCATED) != 0, real)
    tl.store(discount + window, tl.where(ends, 0.0, weight.to(tl.float32)), real)
    tl.store(steps + window, taken, real)


@triton.jit(do_not_specialize=_SIZES)
def _unroll(
    obs_rows, action_rows, reward, terminated, truncated, mask, records, rows,
    count, capacity, slots, fields, first_reward, rewards, length, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + sequence)
    env, earlier_ends = row // capacity, tl.zeros([], tl.int32)
    for start in range(0, length, BLOCK):
        step = start + tl.arange(0, BLOCK)
        real, to = step < length, sequence * length + step
        own = env * capacity + (row + step) % capacity
        flags = tl.load(records + own * fields + FLAGS, real, other=0)
        slot = tl.load(records + own * fields + SLOT, real, other=0)
        ends = ((flags & CONTINUED) == 0).to(tl.int32)
        belongs = earlier_ends + tl.cumsum(ends, 0) == ends
        earlier_ends += tl.sum(ends, 0)
        next_row = env * slots + back(slot, slots - 1, slots)
        tl.store(obs_rows + to, tl.where(belongs, env * slots + slot, -1), real)
        tl.store(obs_rows + count + to, tl.where(belongs, next_row, -1), real)
        tl.store(action_rows + to, tl.where(belongs, own, -1), real)
        tl.store(terminated + to, belongs & ((flags & TERMINATED) != 0), real)
        tl.store(truncated + to, belongs & ((flags & TRUNCATED) != 0), real)
        tl.store(mask + to, belongs, real)
        for which in range(rewards):
            bits = tl.load(records + own * fields + first_reward + which, real & belongs, other=0)
            tl.store(reward + to * rewards + which, bits.to(tl.float32, bitcast=True), real)


@triton.jit(do_not_specialize=_SIZES)
def _fetch(
    out, store, rows, count, slots, width,
    FRAMES: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(width, LANES)
    frame = block_of(tl.program_id(0) // across, ROWS)
    lane = (tl.program_id(0) % across * LANES + tl.arange(0, LANES))[None, :]
    real = frame // FRAMES < count
    row = tl.load(rows + frame // FRAMES, real, other=-1)
    is_held = row >= 0
    if FRAMES > 1:
        slot = tl.maximum(row, 0) % slots
        row += back(slot, FRAMES - 1 - frame % FRAMES, slots) - slot
    bits = tl.load(store + row[:, None] * width + lane, is_held[:, None] & (lane < width), other=0)
    tl.store(out + frame[:, None] * width + lane, bits, real[:, None] & (lane < width))
