"""The first-use trials of replay and advantages. Each runs an operation on small new data."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vecprep._ops import ring as at
from vecprep._ops import sum_tree
from vecprep._ops.ring import Ring, StepBits
from vecprep._ops.sum_tree import SumTree
from vecprep._ops.torch import priorities, replay, writing

_ENVS, _CAPACITY = 5, 4


def try_write(write: Any, like: Ring, step: StepBits) -> list[Tensor]:
    ring = _filled_ring(like)
    for time in (_CAPACITY + 2, 0):
        write(ring, _ring_step(ring, time, step))
    return [x.long() for x in (ring.cursors, ring.records, *ring.observations, *ring.actions)]


def try_pick(pick: Any, like: Ring) -> list[Tensor]:
    counter = like.cursors.new_full((1,), 1 << 61)
    return [pick(_filled_ring(like), counter, 99), counter]


def try_following(follow: Any, like: Ring, *gamma: Tensor) -> list[Tensor]:
    """Try `expand` or `unroll`."""
    ring = _filled_ring(like)
    return follow(ring, replay.pick(ring, like.cursors.new_zeros(1), 9), 3, *gamma)


def try_fetch(fetch: Any, like: Tensor, frames: int) -> list[Tensor]:
    store = _integers(0, 99, like, 2 * frames, like.shape[1])
    rows = torch.arange(-1, 2 * frames, device=like.device)
    return [fetch(store, rows, frames, frames, padded=True).long()]


def try_admit(admit: Any, like: SumTree, like_ring: Ring) -> tuple[Tensor, ...]:
    tree, ring = _filled_tree(like, like_ring)
    writing.write(ring, _ring_step(ring, 0))
    admit(tree, ring)
    return tree[:4]


def try_pick_by_mass(pick: Any, like: SumTree, like_ring: Ring) -> tuple[Tensor, ...]:
    return pick(*_filled_tree(like, like_ring), like_ring.cursors.new_zeros(1), 40, 0.5)


def try_update(update: Any, like: SumTree, like_ring: Ring, given: Tensor) -> tuple[Tensor, ...]:
    tree, ring = _filled_tree(like, like_ring)
    update(tree, ring, _integers(2, 33, ring.cursors, 40), _integers(3, 99, given, 40))
    return tree[:4]


def try_advantages(estimate: Any, dtypes: Any, steps: int, envs: int, device: Any) -> list[Tensor]:
    count = torch.arange(steps * envs, device=device).view(steps, envs)
    data = count % 5, count % 3, count % 4, count % 11 == 0, count % 7 == 0, count % 13 > 0
    tensors = [dtype and x.to(dtype) for x, dtype in zip(data, dtypes, strict=True)]
    return estimate(*tensors, gamma=0.5, lambda_=0.5, axis=0)


def _integers(seed: int, high: int, like: Tensor, *shape: int) -> Tensor:
    """Return seeded random integers below `high`, with the dtype and device of `like`."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randint(high, shape, generator=generator, device="cpu")
    return drawn.to(like.device, like.dtype)


def _empty_ring(like: Ring) -> Ring:
    """Return a small empty ring with the leaves of another."""
    slots, new = _CAPACITY + like.slots - like.records.shape[1], like.cursors.new_zeros
    return Ring(
        new(at.CURSORS, _ENVS),
        like.records.new_zeros(_ENVS, _CAPACITY, like.records.shape[2]),
        new(at.SCRATCH_ROWS, _ENVS),
        slots,
        [store.new_zeros(_ENVS * slots, store.shape[1]) for store in like.observations],
        [store.new_zeros(_ENVS * _CAPACITY, store.shape[1]) for store in like.actions],
        like.frames,
    )


def _ring_step(ring: Ring, time: int, like: StepBits | None = None) -> StepBits:
    """Return a step that continues the one before, with the dtypes and options of `like`."""

    def stacks(time: int) -> list[Tensor]:
        return [
            torch.cat([_integers(time + 9 - age, 99, x, _ENVS, x.shape[1]) for age in ages], 1)
            for x, frames in zip(ring.observations, ring.frames, strict=True)
            for ages in [range(frames, 0, -1)]
        ]

    flags = _integers(time, 5, ring.cursors, 4, _ENVS) == 0
    rewards = at.reward_fields(ring.records.shape[2])[1]
    return StepBits(
        stacks(time),
        [_integers(time, 99, store, _ENVS, store.shape[1]) for store in ring.actions],
        _integers(time, 9, ring.records if like is None else like.reward, _ENVS, rewards),
        stacks(time + 1),
        flags[0].clone(),
        flags[1].clone(),
        None if like is None or like.mask is None else ~flags[2],
        None if like is None or like.first is None else flags[3].clone(),
    )


def _filled_ring(like: Ring, after_step: Callable[[Ring], None] = lambda ring: None) -> Ring:
    """Return a small ring that has wrapped around."""
    ring = _empty_ring(like)
    for time in range(_CAPACITY + 2):
        writing.write(ring, _ring_step(ring, time))
        after_step(ring)
    return ring


def _filled_tree(like: SumTree, like_ring: Ring) -> tuple[SumTree, Ring]:
    """Return a small tree of two levels with unequal masses, and its ring."""
    levels, first, size = sum_tree.tree_size(_ENVS * _CAPACITY)
    floats, counts = like.sums.new_zeros, like.admitted.new_zeros
    tree = like._replace(
        sums=floats(size), largest=floats(1), admitted=counts(_ENVS),
        faults=counts(sum_tree.FAULTS), levels=levels, first=first,
    )  # fmt: skip
    ring = _filled_ring(like_ring, partial(priorities.admit, tree))
    index = _integers(0, _ENVS * (_CAPACITY + 2), ring.cursors, 19)
    priorities.update(tree, ring, index, _integers(1, 9, tree.sums, 19))
    return tree, ring
