"""Adding to a replay buffer, in batched operations that never read a value back.

An env that has nothing to add writes back what is already there, so no shape depends on the data.
"""

from typing import Any

import torch

from vecprep._ops import ring as at
from vecprep._ops.faults import BAD_REWARD, BAD_STACK, MISMATCH
from vecprep._ops.ring import CONTINUED, FLAGS, SLOT, Ring, StepBits
from vecprep._ops.torch.replay import stack_rows
from vecprep._persistence.interrupts import run_atomically


def write(ring: Ring, step: StepBits, faults: Any) -> None:
    """Store the transition of each env in the mask, and drop those that it overwrites."""
    num_envs, capacity, fields = ring.records.shape
    slots, records, device = ring.slots, ring.records.view(-1, fields), ring.records.device
    head, position, held, used, is_open, mismatches, cut, added = ring.cursors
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
    mask = finite = offered & reward.isfinite().all(1)
    continues = was_open = is_open != 0
    stacks = [stack_rows(first_slot + head, frames, slots) for frames in ring.frames]
    newest = [store[rows] for store, rows in zip(ring.observations, stacks, strict=True)]
    for stored, (_, obs, next_obs, frames) in zip(newest, leaves, strict=True):
        if frames > 1:
            mask = mask & (obs[:, 1:] == next_obs[:, :-1]).flatten(1).all(1)
        if step.first is None:
            continues = continues & (stored == obs).flatten(1).all(1)
    compared = mask & was_open
    mismatches = torch.where(compared, (mismatches + 1) * ~continues, mismatches)
    at_limit = mismatches >= at.MISMATCH_LIMIT
    found = {BAD_REWARD: offered ^ finite, BAD_STACK: finite ^ mask, MISMATCH: at_limit}
    mask, mismatches = mask & ~at_limit, mismatches * ~at_limit
    if step.first is not None:
        continues = continues & ~step.first
    continues = continues & mask
    restarts, refused = mask & ~continues, offered ^ mask
    slot = (head + restarts * depth) % slots
    next_slot, new_slots = (slot + mask) % slots, mask + restarts * depth

    # Drop the transitions whose oldest frame is about to be overwritten.
    age = held - torch.arange(depth + 1, device=device)[:, None]
    oldest = records[first_position + (position - age) % capacity, SLOT]
    dropped = (age > 0) & ((head - oldest) % slots + new_slots > capacity)
    kept, continued = held - dropped.sum(0), continues.int() * CONTINUED
    last_dropped = records[first_position + (position - kept - 1) % capacity, FLAGS] & CONTINUED

    last, to = first_position + (position - 1) % capacity, first_position + position
    flags = step.terminated.int() * at.TERMINATED + step.truncated.int() * at.TRUNCATED
    bits = reward.view(torch.int32)
    one = bits[:, 0] if fields == at.FIELDS else torch.zeros_like(flags)
    record = torch.cat([torch.stack([slot.int(), one, flags], 1), bits], 1)[:, :fields]
    writes = [(records[:, FLAGS], last, records[last, FLAGS] | continued)]
    for stored, (store, obs, next_obs, frames) in zip(newest, leaves, strict=True):
        rows = stack_rows(first_slot + slot, frames, slots)
        writes.append((store, rows, torch.where(restarts[:, None, None], obs, stored)))
        frame = torch.where(mask[:, None], next_obs[:, -1], stored[:, -1])
        writes.append((store, first_slot + next_slot, frame))
    for store, values in zip((*ring.actions, records), (*step.action, record), strict=True):
        writes.append((store, to, torch.where(mask[:, None], values, store[to])))
    moved = (
        next_slot,
        (position + mask) % capacity,
        (kept + mask).clamp(max=capacity),
        (used + new_slots).clamp(max=slots),
        torch.where(mask, flags == 0, is_open * ~refused),
        mismatches,
        torch.where(kept == held, cut, torch.where(kept > 0, last_dropped, continued)),
        added + mask,
    )
    cursors = torch.stack(moved)

    def commit() -> None:
        for store, rows, values in writes:
            store.index_copy_(0, rows.flatten(), values.flatten(0, rows.ndim - 1))
        ring.cursors.copy_(cursors)

    run_atomically(commit)
    for kind, envs in found.items():
        faults.report(kind, envs)
