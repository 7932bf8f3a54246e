"""How a replay buffer's transitions are laid out, in every implementation.

Each env has two rings: `capacity + depth` *slots* of observations, and `capacity` *positions* of
transitions (an action and a record). A record names the slot of its `obs`; its `next_obs` is in
the following slot, which is also the `obs` of the transition that continues it. The transitions
held are contiguous, so drawing one uniformly needs no search for a valid slot. A *row* is a slot
or a position counted through all envs.

With frame stacking, a slot holds one frame, and a stack is that slot and those before it. `depth`
is the size of the deepest stack, or 1. An episode's first stack is stored whole, in `depth` slots,
so it keeps whatever padding the env used.

Kernels see observations and actions as *bits*, so that no dtype needs its own code and NaN equals
itself: [row, byte] in arrays; in tensors, [row, element] of integers as wide as the dtype.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vecprep._arrays.backend import Array, takes_device_path, to_numpy

# The fields of a record. Rewards are the bits of float32: one in REWARD, or several after FLAGS.
SLOT, REWARD, FLAGS = range(3)
FIELDS = 3
RECORD_BYTES = 4 * FIELDS
TERMINATED, TRUNCATED, CONTINUED = 1, 2, 4  # CONTINUED: the env's next record follows from this one

# The cursors of an env.
HEAD = 0  # the slot of the newest observation
NEXT = 1  # the position that the next transition takes
HELD = 2  # how many transitions, up to NEXT, are held
USED = 3  # how many slots have ever been written
OPEN = 4  # 1 if the newest transition can be continued
MISMATCHES = 5  # how often in a row `obs` was not the previous `next_obs`; saved as 0
CUT = 6  # the flag CONTINUED of the last transition dropped, whose record may be gone
ADDED = 7  # how many transitions have ever been written; only a prioritised buffer saves it
CURSORS = 8

# Scratch space, in which one of the host's kernels leaves a value per env for the next.
OBS_ROW, NEXT_ROW, ACTION_ROW = range(3)  # the rows that a step is written to, or -1
DIFFERS = 3  # 1 where `obs` is not the previous `next_obs`, which starts an episode
UNSHIFTED = 4  # 1 where a stack has not shifted by one frame, which makes the step invalid
HELD_SO_FAR = 5  # the cumulative sum of HELD
SCRATCH_ROWS = 64  # on a GPU, each program that draws takes a row for that sum

MISMATCH_LIMIT = 8  # the mismatch that is refused, after which the count starts again
MAX_CAPACITY = 2**31 - 2
MAX_REWARD = float(np.finfo(np.float32).max)


class Ring(NamedTuple):
    """One implementation's views of all envs' rings."""

    cursors: Array  # int64 [cursor, env]
    records: Array  # int32 [env, position, field]: all that a return needs, in one cache line
    scratch: Array  # int64 [SCRATCH_ROWS, env]
    slots: int
    observations: list[Array]  # the bits of each leaf
    actions: list[Array]
    frames: list[int]  # in a stack, for each leaf of observations


class StepBits(NamedTuple):
    """One step of all envs, with the bits of each leaf; those of a stack come frame by frame."""

    obs: Sequence[Array]
    action: Sequence[Array]
    reward: Array
    next_obs: Sequence[Array]
    terminated: Array
    truncated: Array
    mask: Array | None
    first: Array | None  # where episodes start; if given, `obs` is not compared with the last step


class Windows(NamedTuple):
    """A sample of n-step transitions, before its observations and actions are fetched."""

    obs_rows: Array  # of every `obs`, then of every `next_obs`
    action_rows: Array
    reward: Array
    terminated: Array
    truncated: Array
    discount: Array
    steps: Array


class Sequences(NamedTuple):
    """A sample of sequences, flat, before its observations and actions are fetched."""

    obs_rows: Array  # of every `obs`, then of every `next_obs`
    action_rows: Array
    reward: Array
    terminated: Array
    truncated: Array
    mask: Array
    first: Array


def reward_fields(fields: int) -> tuple[int, int]:
    """Return the first field of a record's rewards, and their number."""
    return (REWARD, 1) if fields == FIELDS else (FIELDS, fields - FIELDS)


def non_finite_rewards(rewards: np.ndarray) -> np.ndarray:
    """Mark the rewards that are not finite once stored as float32."""
    return ~(np.abs(rewards, dtype=np.float64) <= MAX_REWARD)


def end_episodes(cursors: Array, records: Array, mask: Array, *, truncated: bool) -> None:
    """Let no later step continue these envs' episodes, and perhaps flag their last step."""
    if not takes_device_path(cursors):  # NumPy is quicker
        cursors, records, mask = map(to_numpy, (cursors, records, mask))
    if truncated:
        envs = (mask | True).cumsum(0) - 1  # an arange, of either kind
        last = (cursors[NEXT] - 1) % records.shape[1]
        records[envs, last, FLAGS] |= cursors[OPEN] * mask * TRUNCATED
    cursors[OPEN] *= ~mask
