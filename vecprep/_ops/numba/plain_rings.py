"""Steps bound to rings whose observations and actions are plain arrays, with one reward each.

At these sizes the time goes to Python, so each is one call of a kernel that joins the usual ones.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vecprep._ops import ring as at
from vecprep._ops import threads
from vecprep._ops.numba.jit import lean_kernel
from vecprep._ops.numba.replay import expand_windows
from vecprep._ops.numba.rows import as_bytes, gather
from vecprep._ops.numba.writing import ABSENT, compare, place, scatter_action, scatter_obs
from vecprep._ops.ring import Ring

Row: TypeAlias = tuple[tuple[int, ...], np.dtype]
"""The shape and dtype of one observation or action."""

_BOOL, _BYTE, _INT64, _FLOAT32, _FLOAT64 = map(np.dtype, ("?", "u1", "i8", "f4", "f8"))


class Bound(NamedTuple):
    """What `bind` gives."""

    write: Callable[..., int]
    """Takes the parts of a `Step` as they came, and refuses any but arrays like the ring's."""
    read: Callable[[np.ndarray, int, np.ndarray], dict[str, np.ndarray]]
    """Takes what `expand` does but the ring, and gives the whole sample."""
    most_read: int
    """The largest batch for `read`. Larger ones let other threads run, or are split over some."""


def bind(ring: Ring, obs_row: Row, action_row: Row) -> Bound:
    """Bind writing and reading to a ring."""
    cursors, records, notes, slots, (obs_store,), (action_store,), _ = ring
    (obs_axes, obs_dtype), (action_axes, action_dtype) = obs_row, action_row
    envs, array, empty = (len(records),), np.ndarray, np.empty
    obs_shape, action_shape = envs + obs_axes, envs + action_axes
    obs_width, action_width = obs_store.shape[1], action_store.shape[1]

    def are_flags(value: Any) -> bool:
        return type(value) is array and value.dtype is _BOOL and value.shape == envs

    def write(
        obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any,
        mask: Any, first: Any,
    ) -> int:  # fmt: skip
        if not (
            type(obs) is type(next_obs) is type(action) is type(reward) is array
            and type(terminated) is type(truncated) is array
            and obs.dtype is next_obs.dtype is obs_dtype
            and action.dtype is action_dtype
            and (reward.dtype is _FLOAT64 or reward.dtype is _FLOAT32)
            and terminated.dtype is truncated.dtype is _BOOL
            and obs.shape == next_obs.shape == obs_shape
            and action.shape == action_shape
            and reward.shape == terminated.shape == truncated.shape == envs
            and (mask is None or are_flags(mask))
            and (first is None or are_flags(first))
        ):  # fmt: skip
            return at.REFUSED
        return _write(
            notes, cursors, records, obs_store, action_store, obs, action, next_obs,
            reward, terminated, truncated,
            ABSENT if mask is None else mask, ABSENT if first is None else first,
        )  # fmt: skip

    def read(rows: np.ndarray, n_step: int, gamma: np.ndarray) -> dict[str, np.ndarray]:
        count = len(rows)
        both, action = empty(2 * count * obs_width, _BYTE), empty(count * action_width, _BYTE)
        reward, discount = empty(count, _FLOAT32), empty(count, _FLOAT32)
        steps = empty(count, _INT64)
        terminated, truncated = empty(count, _BOOL), empty(count, _BOOL)
        _read(
            records, slots, rows, n_step, gamma, obs_store, action_store, empty(2 * count, _INT64),
            both, action, reward, terminated, truncated, discount, steps,
        )  # fmt: skip
        shape = (count, *obs_axes)
        return {
            "obs": array(shape, obs_dtype, both),
            "action": array((count, *action_axes), action_dtype, action),
            "reward": reward,
            "next_obs": array(shape, obs_dtype, both, count * obs_width),
            "terminated": terminated,
            "truncated": truncated,
            "discount": discount,
            "steps": steps,
        }

    return Bound(write, read, threads.MIN_BYTES_PER_THREAD // (2 * obs_width + action_width + 64))


@lean_kernel
def _write(
    notes: np.ndarray, cursors: np.ndarray, records: np.ndarray,
    obs_store: np.ndarray, action_store: np.ndarray,
    obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray, reward: np.ndarray,
    terminated: np.ndarray, truncated: np.ndarray, mask: np.ndarray, first: np.ndarray,
) -> int:  # fmt: skip
    olds, moves, news = as_bytes(obs), as_bytes(action), as_bytes(next_obs)
    if len(olds) + len(moves) + len(news) < obs.nbytes + action.nbytes + next_obs.nbytes:
        return at.REFUSED
    for note in range(at.ENDS):
        for env in range(notes.shape[1]):
            notes[note, env] = -1
    compare(notes, cursors, obs_store, olds, news, np.int64(1), not len(first))
    slots = records.shape[1] + 1
    status = place(notes, cursors, records, slots, reward, terminated, truncated, mask, first)
    scatter_obs(notes, obs_store, olds, news, np.int64(1))
    scatter_action(notes, action_store, moves)
    return status


@lean_kernel
def _read(
    records: np.ndarray, slots: int, rows: np.ndarray, n_step: int, gamma: np.ndarray,
    obs_store: np.ndarray, action_store: np.ndarray, obs_rows: np.ndarray,
    both: np.ndarray, action: np.ndarray, reward: np.ndarray, terminated: np.ndarray,
    truncated: np.ndarray, discount: np.ndarray, steps: np.ndarray,
) -> None:  # fmt: skip
    expand_windows(
        records, slots, rows, n_step, gamma,
        obs_rows, reward, terminated, truncated, discount, steps,
    )  # fmt: skip
    gather(both, obs_store, obs_rows, np.int64(0), len(obs_rows))
    gather(action, action_store, rows, np.int64(0), len(rows))
