"""Replay on a GPU. A sample is one launch to pick, one to expand, and one to fetch each leaf."""

# mypy: allow-untyped-defs

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from vecprep._ops import ring as at
from vecprep._ops.ring import Ring, Sequences, Windows, reward_fields
from vecprep._ops.torch import replay as reference
from vecprep._ops.triton.launch import Launcher, trusted
from vecprep._ops.triton.ring import back, block_of, tile
from vecprep._ops.triton.splitmix import STEP, mix
from vecprep._ops.triton.trials import try_fetch, try_following, try_pick

SLOT, FLAGS, HELD, NEXT = map(tl.constexpr, (at.SLOT, at.FLAGS, at.HELD, at.NEXT))
TERMINATED, TRUNCATED, CONTINUED = map(tl.constexpr, (at.TERMINATED, at.TRUNCATED, at.CONTINUED))
HELD_SO_FAR = tl.constexpr(at.HELD_SO_FAR)
_DRAWS, _WINDOWS, _STEPS = 1024, 128, 128  # in a program at a time
_SIZES = ["count", "num_envs", "capacity", "slots", "fields", "first_reward", "rewards", "length"]


def pick(ring: Ring, counter: Tensor, count: int) -> Tensor:
    """Draw the rows of transitions uniformly, and advance `counter`."""
    trial = partial(try_pick, pick, ring)
    if not trusted("drawing from a replay buffer", counter.device, None, trial):
        return reference.pick(ring, counter, count)
    rows, (num_envs, capacity, _) = counter.new_empty(count), ring.records.shape
    fixed = count, num_envs, capacity, _DRAWS
    Launcher(_pick, 1, fixed, warps=8)(rows, counter, ring.scratch, ring.cursors)
    return rows


def expand(ring: Ring, rows: Tensor, n_step: int, gamma: Tensor) -> Windows:
    """Follow each transition for up to `n_step` steps."""
    trial = partial(try_following, expand, ring, gamma)
    if not trusted("n-step returns", rows.device, None, trial):
        return reference.expand(ring, rows, n_step, gamma)
    count, (_, capacity, fields), empty = len(rows), ring.records.shape, rows.new_empty
    first_reward, rewards = reward_fields(fields)
    obs_rows, *others = (
        empty(2 * count), empty(count * rewards, dtype=torch.float32),
        empty(count, dtype=torch.bool), empty(count, dtype=torch.bool),
        empty(count, dtype=torch.float32), empty(count),
    )  # fmt: skip
    fixed = count, capacity, ring.slots, fields, first_reward, rewards, n_step, _WINDOWS
    launch = Launcher(_expand, (-(-count // _WINDOWS), rewards), fixed, enable_fp_fusion=False)
    launch(obs_rows, *others, ring.records, rows, gamma)
    return Windows(obs_rows, rows, *others)


def unroll(ring: Ring, rows: Tensor, length: int) -> Sequences:
    """List each transition and those that continue it, padded to `length` with rows of -1."""
    if not trusted("replayed sequences", rows.device, None, partial(try_following, unroll, ring)):
        return reference.unroll(ring, rows, length)
    count, (_, capacity, fields), empty = len(rows) * length, ring.records.shape, rows.new_empty
    first_reward, rewards = reward_fields(fields)
    sequences = Sequences(
        empty(2 * count), empty(count), empty(count * rewards, dtype=torch.float32),
        *(empty(count, dtype=torch.bool) for _ in range(3)),
    )  # fmt: skip
    fixed = count, capacity, ring.slots, fields, first_reward, rewards, length, _STEPS
    Launcher(_unroll, len(rows), fixed)(*sequences, ring.records, rows)
    return sequences


def fetch(store: Tensor, rows: Tensor, frames: int, slots: int, padded: bool) -> Tensor:
    """Copy out the bits of each row, after the `frames - 1` before it in its ring of `slots`."""
    width, trial = store.shape[1], partial(try_fetch, fetch, store, frames)
    if not trusted("fetching replayed data", rows.device, (store.dtype, width, frames), trial):
        return reference.fetch(store, rows, frames, slots, padded)
    out, count, (down, lanes) = store.new_empty(len(rows), frames * width), len(rows), tile(store)
    programs = -(-count * frames // down) * -(-width // lanes)
    Launcher(_fetch, programs, (count, slots, width, frames, down, lanes))(out, store, rows)
    return out


@triton.jit(do_not_specialize=_SIZES)
def _pick(rows, counter, scratch, cursors, count, num_envs, capacity, BLOCK: tl.constexpr):
    """Run as one program: with several, one would advance the counter while others read it."""
    totals, total = scratch + HELD_SO_FAR * num_envs, tl.zeros([], tl.int64)
    for start in range(0, num_envs, BLOCK):
        each = start + tl.arange(0, BLOCK)
        held = tl.load(cursors + HELD * num_envs + each, each < num_envs, other=0)
        tl.store(totals + each, total + tl.cumsum(held, 0), each < num_envs)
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
            env += tl.where(tl.load(totals + env + half - 1) <= index, half, 0)
            size -= half
        age = tl.load(totals + env) - index
        position = back(tl.load(cursors + NEXT * num_envs + env), age, capacity)
        tl.store(rows + draw, env * capacity + position, draw < count)


@triton.jit(do_not_specialize=_SIZES)
def _expand(
    obs_rows, reward, terminated, truncated, discount, steps, records, rows, gammas,
    count, capacity, slots, fields, first_reward, rewards, length, BLOCK: tl.constexpr,
):  # fmt: skip
    """Sum one component of the reward. Component 0's programs also write the other outputs."""
    window, which = block_of(tl.program_id(0), BLOCK), tl.program_id(1)
    valid, gamma = window < count, tl.load(gammas)
    row = tl.load(rows + window, valid, other=0)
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
    tl.store(reward + window * rewards + which, total.to(tl.float32), valid)
    valid = window < tl.where(which == 0, count, 0)
    is_terminal = (flags & TERMINATED) != 0
    tl.store(obs_rows + window, env * slots + slot, valid)
    tl.store(obs_rows + count + window, env * slots + back(slot, slots - taken, slots), valid)
    tl.store(terminated + window, is_terminal, valid)
    tl.store(truncated + window, (flags & TRUNCATED) != 0, valid)
    tl.store(discount + window, tl.where(is_terminal, 0.0, weight.to(tl.float32)), valid)
    tl.store(steps + window, taken, valid)


@triton.jit(do_not_specialize=_SIZES)
def _unroll(
    obs_rows, action_rows, reward, terminated, truncated, mask, records, rows,
    count, capacity, slots, fields, first_reward, rewards, length, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + sequence)
    env, earlier_stops = row // capacity, tl.zeros([], tl.int32)
    for start in range(0, length, BLOCK):
        step = start + tl.arange(0, BLOCK)
        valid, to = step < length, sequence * length + step
        own = env * capacity + (row + step) % capacity
        flags = tl.load(records + own * fields + FLAGS, valid, other=0)
        slot = tl.load(records + own * fields + SLOT, valid, other=0)
        stops = ((flags & CONTINUED) == 0).to(tl.int32)
        belongs = earlier_stops + tl.cumsum(stops, 0) == stops
        earlier_stops += tl.sum(stops, 0)
        next_row = env * slots + back(slot, slots - 1, slots)
        tl.store(obs_rows + to, tl.where(belongs, env * slots + slot, -1), valid)
        tl.store(obs_rows + count + to, tl.where(belongs, next_row, -1), valid)
        tl.store(action_rows + to, tl.where(belongs, own, -1), valid)
        tl.store(terminated + to, belongs & ((flags & TERMINATED) != 0), valid)
        tl.store(truncated + to, belongs & ((flags & TRUNCATED) != 0), valid)
        tl.store(mask + to, belongs, valid)
        for which in range(rewards):
            bits = tl.load(records + own * fields + first_reward + which, valid & belongs, other=0)
            tl.store(reward + to * rewards + which, bits.to(tl.float32, bitcast=True), valid)


@triton.jit(do_not_specialize=_SIZES)
def _fetch(
    out, store, rows, count, slots, width,
    FRAMES: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(width, LANES)
    frame = block_of(tl.program_id(0) // across, ROWS)
    lane = (tl.program_id(0) % across * LANES + tl.arange(0, LANES))[None, :]
    valid = frame // FRAMES < count
    row = tl.load(rows + frame // FRAMES, valid, other=-1)
    is_held = row >= 0
    if FRAMES > 1:
        slot = tl.maximum(row, 0) % slots
        row += back(slot, FRAMES - 1 - frame % FRAMES, slots) - slot
    bits = tl.load(store + row[:, None] * width + lane, is_held[:, None] & (lane < width), other=0)
    tl.store(out + frame[:, None] * width + lane, bits, valid[:, None] & (lane < width))
