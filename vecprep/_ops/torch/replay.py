"""Sampling from a replay buffer, in batched operations that never read a value back."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vecprep._arrays.backend import takes_device_path, to_kind
from vecprep._ops import ring as at
from vecprep._ops.binding import BoundStep
from vecprep._ops.columns import while_current
from vecprep._ops.faults import check_beta
from vecprep._ops.replay_state import ReplayState, ReplayViews
from vecprep._ops.ring import CONTINUED, FLAGS, SLOT, Ring, Sequences, Windows
from vecprep._ops.torch import priorities
from vecprep._ops.torch.columns import TensorColumn, fetch
from vecprep._ops.torch.random_bits import random_bits


class SamplingOps(NamedTuple):
    """The parts of a sample. The Triton implementation has a kernel for each."""

    pick: Callable[..., Tensor]
    pick_by_mass: Callable[..., tuple[Tensor, Tensor, Tensor]]
    expand: Callable[..., Windows]
    unroll: Callable[..., Sequences]
    fetch: Callable[..., Tensor]


def bind(state: ReplayState, ops: SamplingOps | None = None) -> BoundStep:
    """See the contract."""
    ops = ops or SamplingOps(pick, priorities.pick, expand, unroll, fetch)
    views = ReplayViews(state, partial(TensorColumn, fetch=ops.fetch))
    ring, tree, device = views.ring, views.tree, state.cursors.device

    def sample(count: int, n_step: int, length: int | None, beta: Any) -> dict[str, Any]:
        if tree is not None:
            is_on_device = takes_device_path(beta) and beta.numel() == 1
            beta = to_kind(beta, device).reshape(()) if is_on_device else check_beta(beta)
        counter = state.generator.array().on(device, write=True)
        if tree is None:
            rows, weighting = ops.pick(ring, counter, count), {}
        else:
            rows, index, weight = ops.pick_by_mass(tree, ring, counter, count, beta)
            weighting = {"index": index, "weight": weight}
        if length is None:
            return views.fetch(ops.expand(ring, rows, n_step, state.gamma), (count,)) | weighting
        return views.fetch(ops.unroll(ring, rows, length), (count, length)) | weighting

    return while_current(state.cursors, sample)


def pick(ring: Ring, counter: Tensor, count: int) -> Tensor:
    """Draw the rows of transitions uniformly, and advance `counter`."""
    totals, capacity = ring.cursors[at.HELD].cumsum(0), ring.records.shape[1]
    index = random_bits(torch.arange(count, device=counter.device) + counter, 63) % totals[-1]
    counter += count
    envs = torch.searchsorted(totals, index, right=True)
    return envs * capacity + (index + (ring.cursors[at.NEXT] - totals)[envs]) % capacity


def _follow(ring: Ring, rows: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the rows, slots, flags and rewards of the next steps, and which continue the first."""
    _, capacity, fields = ring.records.shape
    start = (rows % capacity)[:, None]
    rows = rows[:, None] - start + (start + torch.arange(length, device=rows.device)) % capacity
    records = ring.records.view(-1, fields)[rows]  # [sample, step, field]
    stops = ((records[..., FLAGS] & CONTINUED) == 0).long()
    belongs = stops.cumsum(1) == stops
    first_reward, rewards = at.reward_fields(fields)
    records = records * belongs[..., None]
    reward = records[..., first_reward : first_reward + rewards].contiguous().view(torch.float32)
    return rows, records[..., SLOT].long(), records[..., FLAGS], reward, belongs


def expand(ring: Ring, rows: Tensor, n_step: int, gamma: Tensor) -> Windows:
    """Follow each transition for up to `n_step` steps."""
    _, slots, flags, reward, belongs = _follow(ring, rows, n_step)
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


def unroll(ring: Ring, rows: Tensor, length: int) -> Sequences:
    """List each transition and those that continue it, padded to `length` with rows of -1."""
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
