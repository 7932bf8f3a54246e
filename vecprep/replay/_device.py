"""The rings on a device: what `_host` does, in batched operations that never read a value back.

An env that has nothing to add writes back what is already there, so no shape depends on the data.
"""

import torch
from torch import Tensor

from vecprep._batch.backend import has_float64
from vecprep._ops.numba.splitmix import MULTIPLIERS, SHIFTS
from vecprep.replay._ring import (
    CONTINUED,
    FIELDS,
    FLAGS,
    MISMATCH_LIMIT,
    REWARD,
    SLOT,
    TERMINATED,
    TRUNCATED,
    Windows,
)


def add_step(
    cursors: Tensor,
    table: Tensor,
    observations: list[tuple[Tensor, Tensor, Tensor]],
    actions: list[tuple[Tensor, Tensor]],
    reward: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    mask: Tensor,
    first: Tensor | None,
) -> None:
    """Store one step. Columns come as words: `(store, obs, next_obs)` and `(store, action)`."""
    num_envs, capacity, _ = table.shape
    slots = capacity + 1
    head, position, held, used, is_open, mismatches, left_out = cursors
    envs = torch.arange(num_envs, device=table.device)
    first_slot, first_position = envs * slots, envs * capacity
    rows = table.view(-1, FIELDS)

    offered, mask = mask, mask & reward.isfinite()
    refused = offered ^ mask
    newest = [store.index_select(0, first_slot + head) for store, _, _ in observations]
    continues = may_continue = mask & (is_open != 0)
    if first is None:
        for stored, (_, obs, _) in zip(newest, observations, strict=True):
            continues = continues & (stored == obs).all(1)
        counts = may_continue & (mismatches < MISMATCH_LIMIT)
        mismatches = torch.where(counts, (mismatches + 1) * ~continues, mismatches)
    else:
        continues = continues & ~first
    restarts = mask & ~continues
    slot = (head + restarts) % slots
    next_slot = (slot + mask) % slots
    new_slots = mask.long() + restarts

    # Drop the transitions, two at most, whose `obs` is about to be overwritten.
    age = held - torch.arange(2, device=table.device)[:, None]
    oldest = rows[first_position + (position - age) % capacity, SLOT]
    dropped = (age > 0) & ((head - oldest) % slots + new_slots >= slots)

    rows[first_position + (position - 1) % capacity, FLAGS] |= continues.int() * CONTINUED
    obs_rows, next_rows = first_slot + slot, first_slot + next_slot
    for stored, (store, obs, next_obs) in zip(newest, observations, strict=True):
        store.index_copy_(0, obs_rows, torch.where(restarts[:, None], obs, stored))
        store.index_copy_(0, next_rows, torch.where(mask[:, None], next_obs, stored))
    flags = terminated.int() * TERMINATED + truncated.int() * TRUNCATED
    transition = torch.stack([slot.int(), reward.view(torch.int32), flags], 1)
    at = first_position + position
    for store, values in (*actions, (rows, transition)):
        store.index_copy_(0, at, torch.where(mask[:, None], values, store.index_select(0, at)))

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


def _shift_right(words: Tensor, bits: int) -> Tensor:
    return (words >> bits) & ((1 << (64 - bits)) - 1)  # as if unsigned, which torch cannot shift


def _random_below(draw: int, count: int, limit: Tensor) -> Tensor:
    words = torch.arange(count, device=limit.device) + draw
    for multiplier, shift in zip(MULTIPLIERS, SHIFTS, strict=True):
        words = words * (multiplier - (1 << 64))
        words = words ^ _shift_right(words, shift)
    return _shift_right(words, 1) % limit


def draw_windows(
    cursors: Tensor, table: Tensor, slots: int, n_step: int, gamma: float, draw: int, count: int
) -> Windows:
    """Draw from rings that hold at least one transition."""
    capacity, device = table.shape[1], table.device
    _, position, held, *_ = cursors
    ends = held.cumsum(0)
    index = _random_below(draw, count, ends[-1])
    envs = torch.searchsorted(ends, index, right=True)
    start = index + (position - ends)[envs]
    offsets = torch.arange(n_step, device=device)
    rows = (envs * capacity)[:, None] + (start[:, None] + offsets) % capacity
    window = table.view(-1, FIELDS)[rows]  # [sample, step, field]

    flags = window[..., FLAGS]
    continued = (flags[:, :-1] & CONTINUED) != 0
    steps = continued.cumprod(1).sum(1) + 1
    last = flags.gather(1, steps[:, None] - 1)[:, 0]
    terminated = (last & TERMINATED) != 0

    precise = torch.float64 if has_float64(device) else torch.float32
    powers = gamma ** torch.arange(n_step + 1, device=device, dtype=precise)
    rewards = window[..., REWARD].view(torch.float32) * (offsets < steps[:, None])
    slot = window[:, 0, SLOT]
    return Windows(
        obs_rows=(envs * slots + torch.stack([slot.long(), (slot + steps) % slots])).flatten(),
        action_rows=rows[:, 0],
        reward=(rewards * powers[:-1]).sum(1).float(),
        terminated=terminated,
        truncated=(last & TRUNCATED) != 0,
        discount=(powers[steps] * ~terminated).float(),
        steps=steps,
    )
