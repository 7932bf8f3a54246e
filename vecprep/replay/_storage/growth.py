"""Loading rings into larger ones. Each env's is rotated as it is copied, so its oldest is first."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vecprep._arrays.backend import Array, to_numpy
from vecprep._ops.ring import HEAD, HELD, NEXT, SLOT, USED
from vecprep._persistence.blocks import CopyBlock, Index, copy_block


class Growth(NamedTuple):
    """The cursors after a load, and how it copies what lies in slots, positions and records."""

    cursors: np.ndarray
    slots: CopyBlock = copy_block
    positions: CopyBlock = copy_block
    records: CopyBlock = copy_block


def plan_growth(cursors: np.ndarray, saved_capacity: int, capacity: int, depth: int) -> Growth:
    if saved_capacity == capacity:
        return Growth(cursors)
    moved, slots = cursors.copy(), saved_capacity + depth
    moved[HEAD], moved[NEXT] = (cursors[USED] - 1) % (capacity + depth), cursors[HELD]
    oldest_slot = (cursors[HEAD] + 1 - cursors[USED]) % slots
    positions = partial(_copy_rotated, (cursors[NEXT] - cursors[HELD]) % saved_capacity)

    def records(target: Array, index: Index, block: Array) -> None:
        block = to_numpy(block).copy()
        slot, shift = block[..., SLOT], oldest_slot[index[0], None]
        slot[...] = np.where((slot >= 0) & (slot < slots), (slot - shift) % slots, -1)  # or damaged
        positions(target, index, block)

    return Growth(moved, partial(_copy_rotated, oldest_slot), positions, records)


def _copy_rotated(oldest: np.ndarray, target: Array, index: Index, block: Array) -> None:
    """Copy a block of [env, place, ...] so that each env's `oldest` place becomes its first."""
    spans: Any = [slice(i, i + 1) if type(i) is int else i for i in index if i is not ...]
    envs, places, *inner = spans + [slice(None)] * (2 - len(spans))
    parts, size = block.reshape(target[(envs, places, *inner)].shape), target.shape[1]
    for env, part in enumerate(parts, envs.start or 0):
        to = int((places.start or 0) - oldest[env]) % max(size, 1)
        before, after = part[: size - to], part[size - to :]
        copy_block(target, (env, slice(to, to + len(before)), *inner), before)
        copy_block(target, (env, slice(len(after)), *inner), after)
