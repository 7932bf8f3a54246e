"""Sampling from a replay buffer, in batched operations that never read a value back."""

import torch
from torch import Tensor

from vecprep._ops import ring as at
from vecprep._ops.numba.splitmix import MULTIPLIERS, SHIFTS
from vecprep._ops.ring import CONTINUED, FLAGS, SLOT, Ring, Sequences, Windows


def random_bits(draws: Tensor, count: int) -> Tensor:
    """Return the `count` highest bits of these draws of SplitMix64."""
    for multiplier, shift in zip(MULTIPLIERS, SHIFTS, strict=True):
        draws = draws * (multiplier - (1 << 64))
        draws = draws ^ _shift_right(draws, shift)
    return _shift_right(draws, 64 - count)


def _shift_right(words: Tensor, bits: int) -> Tensor:
    return (words >> bits) & ((1 << (64 - bits)) - 1)  # as if unsigned, which torch cannot shift


def pick(ring: Ring, counter: Tensor, count: int) -> Tensor:
    """Draw the rows of transitions uniformly, and advance `counter`."""
    totals, capacity = ring.cursors[at.HELD].cumsum(0), ring.records.shape[1]
    index = random_bits(torch.arange(count, device=counter.device) + counter, 63) % totals[-1]
    counter += count
    envs = torch.searchsorted(totals, index, right=True)
    return envs * capacity + (index + (ring.cursors[at.NEXT] - totals)[envs]) % capacity


def _follow(ring: Ring, rows: Tensor, length: int, is_whole: Tensor | None) -> tuple[Tensor, ...]:
    """Return the rows, slots, flags and rewards of the next steps, and which continue the first."""
    _, capacity, fields = ring.records.shape
    start = (rows % capacity)[:, None]
    rows = rows[:, None] - start + (start + torch.arange(length, device=rows.device)) % capacity
    records = ring.records.view(-1, fields)[rows]  # [sample, step, field]
    stops = ((records[..., FLAGS] & CONTINUED) == 0).long()
    belongs = stops.cumsum(1) == stops if is_whole is None else is_whole[:, None].repeat(1, length)
    first_reward, rewards = at.reward_fields(fields)
    records = records * belongs[..., None]
    reward = records[..., first_reward : first_reward + rewards].contiguous().view(torch.float32)
    return rows, records[..., SLOT].long(), records[..., FLAGS], reward, belongs


def expand(ring: Ring, rows: Tensor, n_step: int, gamma: Tensor) -> Windows:
    """Follow each transition for up to `n_step` steps."""
    _, slots, flags, reward, belongs = _follow(ring, rows, n_step, None)
    steps, slot = belongs.sum(1), slots[:, 0]
    last = flags.gather(1, steps[:, None] - 1)[:, 0]
    terminated = (last & at.TERMINATED) != 0
    powers = gamma ** torch.arange(n_step + 1, device=rows.device, dtype=gamma.dtype)
    first_slot = rows // ring.records.shape[1] * ring.slots
    return Windows(
        obs_rows=(first_slot + torch.stack([slot, (slot + steps) % ring.slots])).flatten(),
        action_rows=rows,
        reward=(reward * powers[:-1, None]).sum(1).float().flatten(),
        terminated=terminated,
        truncated=(last & at.TRUNCATED) != 0,
        discount=(powers[steps] * ~terminated).float(),
        steps=steps,
    )


def unroll(ring: Ring, rows: Tensor, length: int, is_whole: Tensor | None) -> Sequences:
    """List `length` steps from each row on: all or none by `is_whole`, or else those of an episode.

    The other steps have rows of -1.
    """
    envs, capacity = rows // ring.records.shape[1], ring.records.shape[1]
    cursors, before = ring.cursors[:, envs], ring.records[envs, (rows - 1) % capacity, FLAGS]
    is_oldest = (cursors[at.NEXT] - cursors[at.HELD] - rows) % capacity == 0
    before = before | (cursors[at.CUT] * is_oldest).int()
    rows, slots, flags, reward, belongs = _follow(ring, rows, length, is_whole)
    obs_rows = envs[:, None] * ring.slots + torch.stack([slots, (slots + 1) % ring.slots])
    parts = (
        torch.where(belongs, obs_rows, -1),
        torch.where(belongs, rows, -1),
        reward,
        (flags & at.TERMINATED) != 0,
        (flags & at.TRUNCATED) != 0,
        belongs,
        belongs & ((torch.cat([before[:, None], flags[:, :-1]], 1) & CONTINUED) == 0),
    )
    return Sequences(*(part.flatten() for part in parts))


def stack_rows(newest: Tensor, frames: int, slots: int) -> Tensor:
    """Return the rows of each stack, [stack, frame]."""
    if frames == 1:
        return newest[:, None]
    slot = (newest % slots)[:, None]
    offsets = torch.arange(1 - frames, 1, device=newest.device)
    return newest[:, None] - slot + (slot + offsets) % slots


def fetch(store: Tensor, rows: Tensor, frames: int, slots: int, padded: bool) -> Tensor:
    """Copy out the bits of each row, after the `frames - 1` before it in its ring of `slots`."""
    stacks = stack_rows(rows.clamp(min=0) if padded else rows, frames, slots)
    bits = store.index_select(0, stacks.flatten()).view(len(rows), frames * store.shape[1])
    return bits.masked_fill_((rows < 0)[:, None], 0) if padded else bits
