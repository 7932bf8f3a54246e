"""The sum tree of prioritised replay, which every implementation lays out alike.

A transition is drawn in proportion to its *mass*, (|priority| + epsilon)^alpha.

A *node* is `FAN` float32 *entries*, one cache line. Node 0 is the root, and entry e holds the sum
of node e + 1. The entries from `first` on are the masses of the ring's rows, 0 where none is held.
A sum is always recomputed from its node, so no rounding error builds up, and an empty row stays
empty at every level. A draw takes a new random number at each level, so float32 is enough.

The *index* of a transition is `serial * num_envs + env`, where `serial` counts the env's earlier
transitions. So it tells a transition from those that take its row later.
"""

from typing import Any, NamedTuple

import numpy as np

from vecprep._arrays.backend import Array

FAN = 16
LEAST_MASS, MOST_MASS = 1e-30, 1e28  # all that is held can be drawn, and no sum overflows
LEVEL_STRIDE = 1 << 56  # between the draws that the levels of one descent take
FRACTION_BITS = 23  # of a draw, for the fraction (bits + 0.5) / 2^23


class MassTree(NamedTuple):
    """The memory of a tree, as arrays or as tensors, and its settings."""

    sums: Array  # float32 [entry]
    largest: Array  # float32 [1]: the largest mass given so far, or 0
    admitted: Array  # int64 [env]: the cursor ADDED, as the last `admit` saw it
    levels: int
    first: int
    alpha: float
    epsilon: float
    first_mass: float  # that of priority 1


class Starts(NamedTuple):
    """A second tree, of only those transitions at which `length` real steps start.

    They have their mass, or 1 in a buffer without priorities. The tree is brought up to date before
    a draw, so adding costs nothing more. Its `admitted` is the cursor ADDED at that time.
    """

    tree: MassTree
    length: int
    crosses: bool  # whether the steps may run on through the end of an episode


def stale_ages(added: int, capacity: int, slots: int) -> tuple[int, int]:
    """Count an env's rows in `Starts` that `added` steps may have changed: the recent, and all.

    The newest row has age 1. The recent ones have the ages from `length` on. The others follow the
    oldest that is held, since a step drops at most `slots - capacity + 1`. Ages wrap around.
    """
    count = min(added, capacity) * (slots - capacity + 2)
    return (added, count) if count < capacity else (capacity, capacity)


def tree_size(rows: int) -> tuple[int, int, int]:
    """Return a tree's number of levels, the entry of its first row, and its number of entries."""
    levels, first = 1, 0
    while FAN**levels < rows:
        levels, first = levels + 1, FAN * (first + 1)
    return levels, first, first + -(-rows // FAN) * FAN


def add_up(sums: Array, first: int, precise: Any = np.float64) -> None:
    """Recompute every sum from the masses."""
    start, stop = first // FAN, len(sums) // FAN  # the nodes of one level
    while start:
        nodes = sums[start * FAN : stop * FAN].reshape(-1, FAN)
        sums[start - 1 : stop - 1] = nodes.sum(1, dtype=precise)
        start, stop = (start - 1) // FAN, -(-(stop - 1) // FAN)
