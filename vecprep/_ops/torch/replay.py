"""Replay in batched operations that never read a value back.

An env that has nothing to add writes back what is already there, so no shape depends on the data.
"""

import torch
from torch import Tensor

from vecprep._batch.backend import has_float64
from vecprep._ops import ring as at
from vecprep._ops.numba.splitmix import MULTIPLIERS, SHIFTS
from vecprep._ops.ring import CONTINUED, FIELDS, FLAGS, REWARD, SLOT, Ring, Step, Windows


def write(ring: Ring, step: Step) -> int:
    """See the contract."""
    (cursors, records, _, slots, *_), (num_envs, capacity, _) = ring, ring.records.shape
    observations = list(zip(ring.observations, step.obs, step.next_obs, strict=True))
    reward, first = step.reward.float(), step.first
    head, position, held, used, is_open, mismatches, left_out = cursors
    envs = torch.arange(num_envs, device=records.device)
    first_slot, first_position = envs * slots, envs * capacity
    rows = records.view(-1, FIELDS)

    offered = torch.ones_like(step.terminated) if step.mask is None else step.mask
    mask = offered & reward.isfinite()
    refused = offered ^ mask
    newest = [store.index_select(0, first_slot + head) for store, _, _ in observations]
    continues = may_continue = mask & (is_open != 0)
    if first is None:
        for stored, (_, obs, _) in zip(newest, observations, strict=True):
            continues = continues & (stored == obs).all(1)
        counts = may_continue & (mismatches < at.MISMATCH_LIMIT)
        mismatches = torch.where(counts, (mismatches + 1) * ~continues, mismatches)
    else:
        continues = continues & ~first
    restarts = mask & ~continues
    slot = (head + restarts) % slots
    next_slot = (slot + mask) % slots
    new_slots = mask.long() + restarts

    # Drop the transitions, two at most, whose `obs` is about to be overwritten.
    age = held - torch.arange(2, device=records.device)[:, None]
    oldest = rows[first_position + (position - age) % capacity, SLOT]
    dropped = (age > 0) & ((head - oldest) % slots + new_slots >= slots)

    rows[first_position + (position - 1) % capacity, FLAGS] |= continues.int() * CONTINUED
    obs_rows, next_rows = first_slot + slot, first_slot + next_slot
    for stored, (store, obs, next_obs) in zip(newest, observations, strict=True):
        store.index_copy_(0, obs_rows, torch.where(restarts[:, None], obs, stored))
        store.index_copy_(0, next_rows, torch.where(mask[:, None], next_obs, stored))
    flags = step.terminated.int() * at.TERMINATED + step.truncated.int() * at.TRUNCATED
    transition = torch.stack([slot.int(), reward.view(torch.int32), flags], 1)
    to = first_position + position
    for store, values in zip((*ring.actions, rows), (*step.action, transition), strict=True):
        store.index_copy_(0, to, torch.where(mask[:, None], values, store.index_select(0, to)))

    moved = (
        next_slot,
        (position + mask) % capacity,
        (held - dropped.sum(0) + mask).clamp(max=capacity),
        (used + new_slots).clamp(max=slots),
        torch.where(mask, flags == 0, is_open * ~refused),
        mismatches,
        left_out + refused,
    )
    cursors.copy_(torch.stack(moved))
    return at.STORED


def _shift_right(words: Tensor, bits: int) -> Tensor:
    return (words >> bits) & ((1 << (64 - bits)) - 1)  # as if unsigned, which torch cannot shift


def pick(ring: Ring, counter: Tensor, count: int) -> Tensor:
    """See the contract."""
    words = torch.arange(count, device=counter.device) + counter
    for multiplier, shift in zip(MULTIPLIERS, SHIFTS, strict=True):
        words = words * (multiplier - (1 << 64))
        words = words ^ _shift_right(words, shift)
    counter += count
    ends, capacity = ring.cursors[at.HELD].cumsum(0), ring.records.shape[1]
    index = _shift_right(words, 1) % ends[-1]
    envs = torch.searchsorted(ends, index, right=True)
    return envs * capacity + (index + (ring.cursors[at.NEXT] - ends)[envs]) % capacity


def expand(ring: Ring, rows: Tensor, n_step: int, gamma: float) -> Windows:
    """See the contract."""
    capacity, slots, device = ring.records.shape[1], ring.slots, rows.device
    envs, offsets = rows // capacity, torch.arange(n_step, device=device)
    window = ring.records[envs[:, None], (rows[:, None] + offsets) % capacity]

    flags = window[..., FLAGS]
    continued = (flags[:, :-1] & CONTINUED) != 0
    steps = continued.cumprod(1).sum(1) + 1
    last = flags.gather(1, steps[:, None] - 1)[:, 0]
    terminated = (last & at.TERMINATED) != 0

    precise = torch.float64 if has_float64(device) else torch.float32
    powers = gamma ** torch.arange(n_step + 1, device=device, dtype=precise)
    rewards = window[..., REWARD].view(torch.float32) * (offsets < steps[:, None])
    slot = window[:, 0, SLOT]
    return Windows(
        obs_rows=(envs * slots + torch.stack([slot.long(), (slot + steps) % slots])).flatten(),
        reward=(rewards * powers[:-1]).sum(1).float(),
        terminated=terminated,
        truncated=(last & at.TRUNCATED) != 0,
        discount=(powers[steps] * ~terminated).float(),
        steps=steps,
    )


def fetch(store: Tensor, rows: Tensor) -> Tensor:
    """See the contract."""
    return store.index_select(0, rows)
