"""How transitions are laid out. `_host` and `_device` do the same things to this one layout.

Each env has two rings: `capacity + 1` *slots* of observations, and `capacity` *positions* of
transitions (an action, and a row of the table). A transition names the slot of its `obs`; its
`next_obs` is in the following slot, which is also the `obs` of the transition that continues it.
The transitions held lie side by side, so drawing one uniformly needs no search for a valid slot.

`table` is int32, [env, position, field]: all that an n-step return needs, in one cache line.
`cursors` is int64, [cursor, env].
"""

from typing import NamedTuple

import numpy as np

from vecprep._batch.backend import Array

# The fields of `table`. REWARD holds the bits of a float32.
SLOT, REWARD, FLAGS = range(3)
FIELDS = 3
TRANSITION_BYTES = 4 * FIELDS
TERMINATED, TRUNCATED, CONTINUED = 1, 2, 4

HEAD = 0  # the slot of the newest observation
NEXT = 1  # the position that the next transition takes
HELD = 2  # how many transitions, up to NEXT, are held
USED = 3  # how many slots have ever been written
OPEN = 4  # 1 if the newest transition can be continued
MISMATCHES = 5  # how often in a row `obs` was not the previous `next_obs`; stops at the limit
LEFT_OUT = 6  # non-finite rewards that the device path could not refuse
CURSORS = 7

MISMATCH_LIMIT = 8
MAX_CAPACITY = 2**31 - 2
MAX_REWARD = float(np.finfo(np.float32).max)


class Windows(NamedTuple):
    """A draw of n-step windows, before observations and actions are fetched."""

    obs_rows: Array
    """The rows of every `obs`, then those of every `next_obs`."""
    action_rows: Array
    reward: Array
    terminated: Array
    truncated: Array
    discount: Array
    steps: Array


def unfit_rewards(rewards: np.ndarray) -> np.ndarray:
    """Mark the rewards that are not finite once stored as float32."""
    return ~(np.abs(rewards, dtype=np.float64) <= MAX_REWARD)


def check_saved_ring(cursors: np.ndarray, table: np.ndarray, capacity: int) -> None:
    """Require that saved cursors and transitions point inside the rings: kernels trust them."""
    most = np.full((CURSORS, 1), 2**62)
    most[[HEAD, NEXT, HELD, USED, OPEN], 0] = capacity, capacity - 1, capacity, capacity + 1, 1
    slots = table[..., SLOT]
    if (
        ((cursors < 0) | (cursors > most)).any()
        or (cursors[HELD] > np.maximum(cursors[USED] - 1, 0)).any()
        or ((slots < 0) | (slots > capacity)).any()
    ):
        raise ValueError("the saved buffer is damaged: it points outside its rings")
    if unfit_rewards(table[..., REWARD].view(np.float32)).any():
        raise ValueError("the saved buffer is damaged: it holds a non-finite reward")
