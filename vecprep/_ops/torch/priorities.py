"""Priorities in batched operations that never read a value back."""

from typing import Any

import torch
from torch import Tensor

from vecprep._arrays.backend import has_float64
from vecprep._ops import sum_tree
from vecprep._ops.faults import BAD_INDEX, BAD_PRIORITY
from vecprep._ops.ring import ADDED, HELD, NEXT, SLOT, Ring
from vecprep._ops.sum_tree import FAN, MassTree, Starts
from vecprep._ops.torch.replay import random_bits
from vecprep._persistence.interrupts import run_atomically


def _entries(tree: MassTree, ring: Ring, envs: Tensor, ages: Tensor) -> Tensor:
    """Find the masses of transitions; the newest of an env has age 1."""
    capacity = ring.records.shape[1]
    return tree.first + envs * capacity + (ring.cursors[NEXT][envs] - ages) % capacity


def _set_masses(tree: MassTree, entries: Tensor, masses: Tensor) -> None:
    """Write masses and the sums above them. An entry that repeats must repeat its mass."""
    precise = torch.float64 if has_float64(entries.device) else torch.float32
    tree.sums[entries] = masses
    if len(entries) > len(tree.sums) // 2:
        sum_tree.add_up(tree.sums, tree.first, precise)
        return
    for _ in range(tree.levels - 1):
        nodes = entries // FAN
        entries = nodes - 1
        tree.sums[entries] = tree.sums.view(-1, FAN)[nodes].sum(1, dtype=precise).float()


def admit(tree: MassTree, ring: Ring) -> None:
    """Give the newest transitions the largest mass, and dropped ones none. Safe to repeat."""
    (num_envs, capacity, _), held, device = ring.records.shape, ring.cursors[HELD], tree.sums.device
    offsets = torch.arange(ring.slots - capacity + 2, device=device)[:, None]
    ages = torch.where(offsets == 0, 1, held + offsets).clamp(max=capacity)
    entries = _entries(tree, ring, torch.arange(num_envs, device=device), ages)
    is_new = (ages == 1) & (tree.admitted != ring.cursors[ADDED])
    largest = torch.where(tree.largest > 0, tree.largest, tree.first_mass)
    masses = torch.where(is_new, largest, tree.sums[entries]) * (ages <= held)
    _set_masses(tree, entries.flatten(), masses.flatten())
    tree.admitted.copy_(ring.cursors[ADDED])


def refresh(starts: Starts, tree: MassTree | None, ring: Ring, added: int) -> None:
    """Bring `starts` up to date after at most `added` steps, with the masses in `tree`."""
    (num_envs, capacity, _), held, (own, length, _) = ring.records.shape, ring.cursors[HELD], starts
    recent, count = sum_tree.stale_ages(added, capacity, ring.slots)
    envs, steps = (torch.arange(size, device=held.device) for size in (num_envs, count))
    steps = steps[:, None]
    ages = torch.where(steps < recent, length - 1 + steps, held + steps - recent) % capacity + 1
    entries, fits = _entries(own, ring, envs, ages), (length <= ages) & (ages <= held)
    if not starts.crosses:
        slots, last = ring.records[..., SLOT].view(-1), _entries(own, ring, envs, ages - length + 1)
        fits &= (slots[last - own.first] - slots[entries - own.first]) % ring.slots == length - 1
    masses = fits.float() if tree is None else tree.sums[entries] * fits
    _set_masses(own, entries.flatten(), masses.flatten())
    own.admitted.copy_(ring.cursors[ADDED])


def pick(tree: MassTree, ring: Ring, counter: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Draw by mass, and advance `counter`. Return rows, indices and masses."""
    (num_envs, capacity, _), device = ring.records.shape, counter.device
    levels = torch.arange(tree.levels, device=device)[:, None]
    draws = counter + levels * sum_tree.LEVEL_STRIDE + torch.arange(count, device=device)
    bits = random_bits(draws, sum_tree.FRACTION_BITS)
    lanes, nodes = torch.arange(FAN, device=device), torch.zeros_like(bits[0])
    for fraction in (bits.float() + 0.5) / (1 << sum_tree.FRACTION_BITS):
        entries = tree.sums.view(-1, FAN)[nodes]
        totals = entries.cumsum(1)
        fit = (entries > 0) & (totals - entries <= fraction[:, None] * totals[:, -1:])
        nodes = FAN * nodes + (fit * lanes).amax(1) + 1
    rows = nodes - (1 + tree.first)
    envs = rows // capacity
    serials = ring.cursors[ADDED][envs] - 1 - (ring.cursors[NEXT][envs] - 1 - rows) % capacity
    counter += count
    return rows, serials * num_envs + envs, tree.sums[nodes - 1]


def update(tree: MassTree, ring: Ring, index: Tensor, priorities: Tensor, faults: Any) -> None:
    """Set the masses of held transitions, and count the invalid indices and priorities."""
    num_envs = len(ring.records)
    envs = index % num_envs
    ages = ring.cursors[ADDED][envs] - index // num_envs
    not_finite, foreign = ~priorities.isfinite(), (index < 0) | (ages < 1)
    before = tree.sums[entries := _entries(tree, ring, envs, ages)]
    counts = ~(not_finite | foreign) & (ages <= ring.cursors[HELD][envs]) & (before > 0)
    given = (priorities.float().abs() + tree.epsilon) ** tree.alpha
    given = given.clamp(sum_tree.LEAST_MASS, sum_tree.MOST_MASS)
    # Scatter order is undefined, so all updates of an entry write the mass of its last valid one.
    keys, order = (2 * entries + counts).sort(stable=True)
    last = order[torch.searchsorted(keys, 2 * entries + 1, right=True) - 1]
    masses = torch.where(counts, given, before)[last]
    largest = torch.maximum(tree.largest, torch.where(counts, given, 0).max())

    def commit() -> None:
        _set_masses(tree, entries, masses)
        tree.largest.copy_(largest)

    run_atomically(commit)
    faults.report(BAD_PRIORITY, not_finite)
    faults.report(BAD_INDEX, foreign & ~not_finite)
