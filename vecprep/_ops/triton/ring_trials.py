"""Small rings and trees on which replay's kernels are tried against the torch path."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vecprep._ops import ring as at
from vecprep._ops import sum_tree
from vecprep._ops.ring import Ring, Step
from vecprep._ops.sum_tree import SumTree
from vecprep._ops.torch import priorities, replay

ENVS, CAPACITY = 5, 4


def numbers(seed: int, high: int, like: Tensor, *shape: int) -> Tensor:
    """Give the same whole numbers below `high` on each call, of the dtype and device of `like`."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randint(high, shape, generator=generator, device="cpu")
    return drawn.to(like.device, like.dtype)


def small_ring(like: Ring) -> Ring:
    """Give a ring with the leaves of another, and empty."""
    slots, new = CAPACITY + like.slots - like.records.shape[1], like.cursors.new_zeros
    return Ring(
        new(at.CURSORS, ENVS),
        like.records.new_zeros(ENVS, CAPACITY, like.records.shape[2]),
        new(at.NOTES, ENVS),
        slots,
        [store.new_zeros(ENVS * slots, store.shape[1]) for store in like.observations],
        [store.new_zeros(ENVS * CAPACITY, store.shape[1]) for store in like.actions],
        like.frames,
    )


def small_step(ring: Ring, time: int, like: Step | None = None) -> Step:
    """Give a step that continues the one before, with the dtypes and options of `like`."""

    def stacks(time: int) -> list[Tensor]:
        return [
            torch.cat([numbers(time + 9 - age, 99, x, ENVS, x.shape[1]) for age in ages], 1)
            for x, frames in zip(ring.observations, ring.frames, strict=True)
            for ages in [range(frames, 0, -1)]
        ]

    flags = numbers(time, 5, ring.cursors, 4, ENVS) == 0
    rewards = at.reward_fields(ring.records.shape[2])[1]
    return Step(
        stacks(time),
        [numbers(time, 99, store, ENVS, store.shape[1]) for store in ring.actions],
        numbers(time, 9, ring.records if like is None else like.reward, ENVS, rewards),
        stacks(time + 1),
        flags[0].clone(),
        flags[1].clone(),
        None if like is None or like.mask is None else ~flags[2],
        None if like is None or like.first is None else flags[3].clone(),
    )


def filled_ring(like: Ring, after_step: Callable[[Ring], None] = lambda ring: None) -> Ring:
    """Give a small ring that has wrapped around."""
    ring = small_ring(like)
    for time in range(CAPACITY + 2):
        replay.write(ring, small_step(ring, time))
        after_step(ring)
    return ring


def filled_tree(like: SumTree, like_ring: Ring) -> tuple[SumTree, Ring]:
    """Give a small tree of two levels with unequal masses, and its ring."""
    levels, first, size = sum_tree.measure(ENVS * CAPACITY)
    floats, counts = like.sums.new_zeros, like.admitted.new_zeros
    tree = like._replace(
        sums=floats(size), largest=floats(1), admitted=counts(ENVS),
        faults=counts(sum_tree.FAULTS), levels=levels, first=first,
    )  # fmt: skip
    ring = filled_ring(like_ring, partial(priorities.admit, tree))
    index = numbers(0, ENVS * (CAPACITY + 2), ring.cursors, 19)
    priorities.update(tree, ring, index, numbers(1, 9, tree.sums, 19))
    return tree, ring
