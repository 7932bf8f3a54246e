"""How transitions are laid out. Every implementation does the same things to this one layout.

Each env has two rings: `capacity + depth` *slots* of observations, and `capacity` *positions* of
transitions (an action and a record). A record names the slot of its `obs`; its `next_obs` is in
the following slot, which is also the `obs` of the transition that continues it. The transitions
held lie side by side, so drawing one uniformly needs no search for a valid slot. A *row* is a slot
or a position counted through all envs.

Of a stack of frames, a slot holds the newest, and the slots before it the others. So an episode
starts with `depth` slots: the frames of the deepest stack, or 1. No padding needs a rule.

Observations and actions are held as *bits*, so that nothing needs code for each dtype and NaN
equals itself: [row, byte] in arrays; in tensors, [row, element] of integers as wide as the dtype.
"""

from typing import NamedTuple

import numpy as np

from vecprep._arrays.backend import Array

# The fields of a record. Rewards are the bits of float32: one in REWARD, or several after FLAGS.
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
LEFT_OUT = 6  # steps that the device path could not refuse
ADDED = 7  # how many transitions have ever been written; only priorities need it, and save it
CURSORS = 8

# What one kernel leaves for the next: the rows that a step goes to, or -1; 1 where its `obs` is
# new, and where its stacks have not moved on; and how many transitions the envs up to each hold.
OBS_ROW, NEXT_ROW, ACTION_ROW, DIFFERS, UNSHIFTED, ENDS = range(6)
NOTES = 6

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
    frames: list[int]  # in a stack, for each leaf of observations


class Step(NamedTuple):
    """One step of all envs, with the bits of each leaf; those of a stack come frame by frame."""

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


class Sequences(NamedTuple):
    """The steps that follow from some transitions, flat, before anything is fetched."""

    obs_rows: Array  # of every `obs`, then of every `next_obs`
    action_rows: Array
    reward: Array
    terminated: Array
    truncated: Array
    mask: Array


def reward_fields(fields: int) -> tuple[int, int]:
    """Give the first field of a record's rewards, and their number."""
    return (REWARD, 1) if fields == FIELDS else (FIELDS, fields - FIELDS)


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
