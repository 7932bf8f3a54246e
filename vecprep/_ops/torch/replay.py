"""Replay in batched operations that never read a value back.

An env that has nothing to add writes back what is already there, so no shape depends on the data.
"""

from typing import Any

import torch
from torch import Tensor

from vecprep._ops import ring as at
from vecprep._ops.numba.splitmix import MULTIPLIERS, SHIFTS
from vecprep._ops.ring import CONTINUED, FLAGS, SLOT, Ring, Sequences, Step, Windows
from vecprep._persistence.interrupts import run_atomically


def write(ring: Ring, step: Step) -> int:
    """See the contract."""
    num_envs, capacity, fields = ring.records.shape
    slots, records, device = ring.slots, ring.records.view(-1, fields), ring.records.device
    head, position, held, used, is_open, mismatches, left_out, added = ring.cursors
    envs, depth = torch.arange(num_envs, device=device), slots - capacity
    first_slot, first_position = envs * slots, envs * capacity
    leaves: list[Any] = [
        (store, *(x.view(num_envs, frames, store.shape[1]) for x in (obs, next_obs)), frames)
        for store, obs, next_obs, frames in zip(
            ring.observations, step.obs, step.next_obs, ring.frames, strict=True
        )
    ]

    reward = step.reward.float().reshape(num_envs, -1)
    offered = torch.ones_like(step.terminated) if step.mask is None else step.mask
    mask, continues = offered & reward.isfinite().all(1), is_open != 0
    stacks = [_stack_rows(first_slot + head, frames, slots) for frames in ring.frames]
    newest = [store[rows] for store, rows in zip(ring.observations, stacks, strict=True)]
    for stored, (_, obs, next_obs, frames) in zip(newest, leaves, strict=True):
        if frames > 1:
            mask = mask & (obs[:, 1:] == next_obs[:, :-1]).flatten(1).all(1)
        if step.first is None:
            continues = continues & (stored == obs).flatten(1).all(1)
    if step.first is None:
        counts = mask & (is_open != 0) & (mismatches < at.MISMATCH_LIMIT)
        mismatches = torch.where(counts, (mismatches + 1) * ~continues, mismatches)
    else:
        continues = continues & ~step.first
    continues = continues & mask
    restarts, refused = mask & ~continues, offered ^ mask
    slot = (head + restarts * depth) % slots
    next_slot, new_slots = (slot + mask) % slots, mask + restarts * depth

    # Drop the transitions whose oldest frame is about to be overwritten.
    age = held - torch.arange(depth + 1, device=device)[:, None]
    oldest = records[first_position + (position - age) % capacity, SLOT]
    dropped = (age > 0) & ((head - oldest) % slots + new_slots > capacity)

    last, to = first_position + (position - 1) % capacity, first_position + position
    flags = step.terminated.int() * at.TERMINATED + step.truncated.int() * at.TRUNCATED
    bits = reward.view(torch.int32)
    one = bits[:, 0] if fields == at.FIELDS else torch.zeros_like(flags)
    record = torch.cat([torch.stack([slot.int(), one, flags], 1), bits], 1)[:, :fields]
    writes = [(records[:, FLAGS], last, records[last, FLAGS] | continues.int() * CONTINUED)]
    for stored, (store, obs, next_obs, frames) in zip(newest, leaves, strict=True):
        rows = _stack_rows(first_slot + slot, frames, slots)
        writes.append((store, rows, torch.where(restarts[:, None, None], obs, stored)))
        frame = torch.where(mask[:, None], next_obs[:, -1], stored[:, -1])
        writes.append((store, first_slot + next_slot, frame))
    for store, values in zip((*ring.actions, records), (*step.action, record), strict=True):
        writes.append((store, to, torch.where(mask[:, None], values, store[to])))
    moved = (
        next_slot,
        (position + mask) % capacity,
        (held - dropped.sum(0) + mask).clamp(max=capacity),
        (used + new_slots).clamp(max=slots),
        torch.where(mask, flags == 0, is_open * ~refused),
        mismatches,
        left_out + refused,
        added + mask,
    )
    cursors = torch.stack(moved)

    def commit() -> None:
        for store, rows, values in writes:
            store.index_copy_(0, rows.flatten(), values.flatten(0, rows.ndim - 1))
        ring.cursors.copy_(cursors)

    run_atomically(commit)
    return at.STORED


def _stack_rows(newest: Tensor, frames: int, slots: int) -> Tensor:
    """Give the rows of each stack, [stack, frame]."""
    if frames == 1:
        return newest[:, None]
    slot = (newest % slots)[:, None]
    offsets = torch.arange(1 - frames, 1, device=newest.device)
    return newest[:, None] - slot + (slot + offsets) % slots


def random_bits(draws: Tensor, count: int) -> Tensor:
    """Give the `count` highest bits of these draws of SplitMix64."""
    for multiplier, shift in zip(MULTIPLIERS, SHIFTS, strict=True):
        draws = draws * (multiplier - (1 << 64))
        draws = draws ^ _shift_right(draws, shift)
    return _shift_right(draws, 64 - count)


def _shift_right(words: Tensor, bits: int) -> Tensor:
    return (words >> bits) & ((1 << (64 - bits)) - 1)  # as if unsigned, which torch cannot shift


def pick(ring: Ring, counter: Tensor, count: int) -> Tensor:
    """See the contract."""
    ends, capacity = ring.cursors[at.HELD].cumsum(0), ring.records.shape[1]
    index = random_bits(torch.arange(count, device=counter.device) + counter, 63) % ends[-1]
    counter += count
    envs = torch.searchsorted(ends, index, right=True)
    return envs * capacity + (index + (ring.cursors[at.NEXT] - ends)[envs]) % capacity


def _follow(ring: Ring, rows: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Give the rows, slots, flags and rewards of the next steps, and which of them belong."""
    _, capacity, fields = ring.records.shape
    start = (rows % capacity)[:, None]
    rows = rows[:, None] - start + (start + torch.arange(length, device=rows.device)) % capacity
    records = ring.records.view(-1, fields)[rows]  # [sample, step, field]
    ends = ((records[..., FLAGS] & CONTINUED) == 0).long()
    belongs = ends.cumsum(1) == ends
    first_reward, rewards = at.reward_fields(fields)
    records = records * belongs[..., None]
    reward = records[..., first_reward : first_reward + rewards].contiguous().view(torch.float32)
    return rows, records[..., SLOT].long(), records[..., FLAGS], reward, belongs


def expand(ring: Ring, rows: Tensor, n_step: int, gamma: Tensor) -> Windows:
    """See the contract."""
    _, slots, flags, reward, belongs = _follow(ring, rows, n_step)
    steps, slot = belongs.sum(1), slots[:, 0]
    last = flags.gather(1, steps[:, None] - 1)[:, 0]
    terminated = (last & at.TERMINATED) != 0
    powers = gamma ** torch.arange(n_step + 1, device=rows.device, dtype=gamma.dtype)
    first_slot = rows // ring.records.shape[1] * ring.slots
    return Windows(
        obs_rows=(first_slot + torch.stack([slot, (slot + steps) % ring.slots])).flatten(),
        reward=(reward * powers[:-1, None]).sum(1).float().flatten(),
        terminated=terminated,
        truncated=(last & at.TRUNCATED) != 0,
        discount=(powers[steps] * ~terminated).float(),
        steps=steps,
    )


def unroll(ring: Ring, rows: Tensor, length: int) -> Sequences:
    """See the contract."""
    rows, slots, flags, reward, belongs = _follow(ring, rows, length)
    first_slot = rows // ring.records.shape[1] * ring.slots
    obs_rows = first_slot + torch.stack([slots, (slots + 1) % ring.slots])
    parts = (
        torch.where(belongs, obs_rows, -1),
        torch.where(belongs, rows, -1),
        reward,
        (flags & at.TERMINATED) != 0,
        (flags & at.TRUNCATED) != 0,
        belongs,
    )
    return Sequences(*(part.flatten() for part in parts))


def fetch(store: Tensor, rows: Tensor, frames: int, slots: int, padded: bool) -> Tensor:
    """See the contract."""
    stacks = _stack_rows(rows.clamp(min=0) if padded else rows, frames, slots)
    bits = store.index_select(0, stacks.flatten()).view(len(rows), frames * store.shape[1])
    return bits.masked_fill_((rows < 0)[:, None], 0) if padded else bits


def regroup(bits: Tensor, frames: int, runs: int, run: int, apart: bool) -> Tensor:
    """See the contract."""
    axes = (runs, frames) if apart else (frames, runs)
    return bits.view(len(bits), *axes, run).transpose(1, 2).reshape(bits.shape)
