"""How transitions are laid out. Every implementation does the same things to this one layout.

Each env has two rings: `capacity + 1` *slots* of observations, and `capacity` *positions* of
transitions (an action and a record). A record names the slot of its `obs`; its `next_obs` is in
the following slot, which is also the `obs` of the transition that continues it. The transitions
held lie side by side, so drawing one uniformly needs no search for a valid slot. A *row* is a slot
or a position counted through all envs.

Observations and actions are held as *bits*, so that nothing needs code for each dtype and NaN
equals itself: [row, byte] in arrays; in tensors, [row, element] of integers as wide as the dtype.
"""

from typing import NamedTuple

import numpy as np

from vecprep._batch.backend import Array

# The fields of a record. REWARD holds the bits of a float32.
SLOT, REWARD, FLAGS = range(3)
FIELDS = 3
RECORD_BYTES = 4 * FIELDS
TERMINATED, TRUNCATED, CONTINUED = 1, 2, 4

HEAD = 0  # the slot of the newest observation
NEXT = 1  # the position that the next transition takes
HELD = 2  # how many transitions, up to NEXT, are held
USED = 3  # how many slots have ever been written
OPEN = 4  # 1 if the newest transition can be continued
MISMATCHES = 5  # how often in a row `obs` was not the previous `next_obs`; stops at the limit
LEFT_OUT = 6  # non-finite rewards that the device path could not refuse
CURSORS = 7

# What one kernel leaves for the next: the rows that a step goes to, or -1; 1 where its `obs` is
# new; and how many transitions the envs up to each one hold.
OBS_ROW, NEXT_ROW, ACTION_ROW, DIFFERS, ENDS = range(5)
NOTES = 5

STORED, STORED_BUT_MISMATCHING, REFUSED = range(3)  # what `write` gives

MISMATCH_LIMIT = 8
MAX_CAPACITY = 2**31 - 2
MAX_REWARD = float(np.finfo(np.float32).max)


class Ring(NamedTuple):
    """The memory of all envs' rings, as arrays or as tensors."""

    cursors: Array  # int64 [cursor, env]
    records: Array  # int32 [env, position, field]: all that a return needs, in one cache line
    notes: Array  # int64 [note, env]
    slots: int
    observations: list[Array]  # the bits of each leaf
    actions: list[Array]


class Step(NamedTuple):
    """One step of all envs, with the bits of each leaf."""

    obs: list[Array]
    action: list[Array]
    reward: Array
    next_obs: list[Array]
    terminated: Array
    truncated: Array
    mask: Array | None
    first: Array | None


class Windows(NamedTuple):
    """What follows from some transitions, before observations are fetched."""

    obs_rows: Array  # of every `obs`, then of every `next_obs`
    reward: Array
    terminated: Array
    truncated: Array
    discount: Array
    steps: Array


def unfit_rewards(rewards: np.ndarray) -> np.ndarray:
    """Mark the rewards that are not finite once stored as float32."""
    return ~(np.abs(rewards, dtype=np.float64) <= MAX_REWARD)


def end_episodes(ring: Ring, mask: Array, *, truncated: bool) -> None:
    """Let no later step continue these envs' episodes, and perhaps flag their last step."""
    if truncated:
        envs = (mask | True).cumsum(0) - 1  # an arange, of either kind
        last = (ring.cursors[NEXT] - 1) % ring.records.shape[1]
        ring.records[envs, last, FLAGS] |= ring.cursors[OPEN] * mask * TRUNCATED
    ring.cursors[OPEN] *= ~mask
