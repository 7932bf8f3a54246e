"""The rings on the host: kernels that add a step and draw n-step windows."""

import numpy as np

from vecprep._ops.numba.jit import inline, kernel, lean_kernel
from vecprep._ops.numba.splitmix import STEP, mix
from vecprep.replay import _ring  # as a module, so that the kernel cache watches it
from vecprep.replay._ring import (
    CONTINUED,
    FLAGS,
    HEAD,
    HELD,
    MISMATCH_LIMIT,
    MISMATCHES,
    NEXT,
    OPEN,
    REWARD,
    SLOT,
    TERMINATED,
    TRANSITION_BYTES,
    TRUNCATED,
    USED,
)
from vecprep.replay._rows import copy_row, prefetch_row, rows_differ

STORED, STORED_BUT_MISMATCHING, REFUSED = range(3)  # what `add_step` returns

_ENVS_AHEAD, _WINDOWS_AHEAD = 4, 16


@inline
def _after(index: int, size: int) -> int:
    return index + 1 if index + 1 < size else 0


@inline
def _back(index: int, distance: int, size: int) -> int:
    return index - distance if index >= distance else index - distance + size


@lean_kernel
def add_step(
    cursors: np.ndarray,
    table: np.ndarray,
    written: np.ndarray,
    obs_store: np.ndarray,
    action_store: np.ndarray,
    obs: np.ndarray,
    action: np.ndarray,
    reward: np.ndarray,
    next_obs: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    mask: np.ndarray,
    restart: np.ndarray,
    compare: bool,
) -> int:
    """Store one step of every env in `mask`, for one column of observations and one of actions.

    An env continues its episode unless `restart` says no or, with `compare`, its `obs` is new.
    `written` gets the rows of `obs`, `next_obs` and `action`, or -1, for the other columns.
    """
    num_envs, capacity = table.shape[:2]
    slots, width = capacity + 1, obs_store.shape[1]
    for env in range(num_envs):
        if mask[env] and not abs(reward[env]) <= _ring.MAX_REWARD:
            return REFUSED

    status = STORED
    for env in range(num_envs):
        later = env + _ENVS_AHEAD
        if later < num_envs:  # each env writes far from the last
            prefetch_row(obs_store, later * slots + cursors[HEAD, later], width)
            prefetch_row(obs_store, later * slots + _after(cursors[HEAD, later], slots), width)
            prefetch_row(obs, later, width)
            prefetch_row(next_obs, later, width)
            prefetch_row(table, later * capacity + cursors[NEXT, later], TRANSITION_BYTES)
            prefetch_row(
                action_store, later * capacity + cursors[NEXT, later], action_store.shape[1]
            )
        written[0, env] = written[1, env] = written[2, env] = -1
        if not mask[env]:
            continue
        head, position, held = cursors[HEAD, env], cursors[NEXT, env], cursors[HELD, env]

        continues = cursors[OPEN, env] != 0 and not restart[env]
        if compare and cursors[OPEN, env]:
            continues = continues and not rows_differ(
                obs_store, env * slots + head, obs, env, width
            )
            if cursors[MISMATCHES, env] < MISMATCH_LIMIT:
                cursors[MISMATCHES, env] = 0 if continues else cursors[MISMATCHES, env] + 1
            if cursors[MISMATCHES, env] >= MISMATCH_LIMIT:
                status = STORED_BUT_MISMATCHING

        slot = head if continues else _after(head, slots)
        next_slot = _after(slot, slots)
        new_slots = 1 if continues else 2
        while held:  # drop the transitions whose `obs` is about to be overwritten
            oldest = table[env, _back(position, held, capacity), SLOT]
            if _back(head, oldest, slots) + new_slots < slots:
                break
            held -= 1

        if continues:
            table[env, _back(position, 1, capacity), FLAGS] |= CONTINUED
        else:
            written[0, env] = env * slots + slot
            copy_row(obs_store, written[0, env], obs, env, width)
        written[1, env], written[2, env] = env * slots + next_slot, env * capacity + position
        copy_row(obs_store, written[1, env], next_obs, env, width)
        copy_row(action_store, written[2, env], action, env, action_store.shape[1])
        flags = TERMINATED * terminated[env] + TRUNCATED * truncated[env]
        table[env, position, SLOT] = slot
        table[env, position, REWARD] = np.float32(reward[env]).view(np.int32)
        table[env, position, FLAGS] = flags

        cursors[HEAD, env], cursors[NEXT, env] = next_slot, _after(position, capacity)
        cursors[HELD, env] = min(held + 1, capacity)
        cursors[USED, env] = min(cursors[USED, env] + new_slots, slots)
        cursors[OPEN, env] = flags == 0
    return status


@kernel
def mark_mismatches(
    differs: np.ndarray, cursors: np.ndarray, store: np.ndarray, obs: np.ndarray
) -> None:
    """Set `differs` where `obs` is not an env's newest observation, for one more column."""
    slots = len(store) // len(differs)
    for env in range(len(differs)):
        if cursors[OPEN, env] and not differs[env]:
            row = env * slots + cursors[HEAD, env]
            differs[env] = rows_differ(store, row, obs, env, store.shape[1])


@kernel
def scatter(store: np.ndarray, values: np.ndarray, written: np.ndarray, which: int) -> None:
    """Write one more column to the rows that `add_step` chose."""
    for env in range(written.shape[1]):
        if written[which, env] >= 0:
            copy_row(store, written[which, env], values, env, store.shape[1])


@inline
def _random_below(draw: int, limit: int) -> np.int64:
    word = mix(np.uint64(draw) * STEP)
    return np.int64((word >> np.uint64(1)) % np.uint64(limit))


@inline
def _env_of(index: int, starts: np.ndarray) -> int:
    """Find the env with `starts[env] <= index < starts[env + 1]`."""
    num_envs = len(starts) - 1
    env = min(int(index * (num_envs / starts[num_envs])), num_envs - 1)
    if starts[env] <= index < starts[env + 1]:  # envs mostly hold about the same
        return env
    env, size = 0, num_envs
    while size > 1:
        half = size >> 1
        env += half * (starts[env + half] <= index)
        size -= half
    return env


@kernel
def draw_windows(
    cursors: np.ndarray,
    table: np.ndarray,
    slots: int,
    n_step: int,
    gamma: float,
    draw: int,
    obs_rows: np.ndarray,
    action_rows: np.ndarray,
    reward: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    discount: np.ndarray,
    steps: np.ndarray,
) -> None:
    """Fill the arrays of a `Windows`, from rings that hold at least one transition."""
    num_envs, capacity = table.shape[:2]
    count = len(steps)
    starts = np.zeros(num_envs + 1, np.int64)
    for env in range(num_envs):
        starts[env + 1] = starts[env] + cursors[HELD, env]

    # All starts first, so that the second loop can ask for its memory ahead of time.
    envs = steps
    for i in range(count):
        index = _random_below(draw + i, starts[num_envs])
        envs[i] = env = _env_of(index, starts)
        age = starts[env + 1] - index
        action_rows[i] = env * capacity + _back(cursors[NEXT, env], age, capacity)

    for i in range(count):
        if i + _WINDOWS_AHEAD < count:
            prefetch_row(table, action_rows[i + _WINDOWS_AHEAD], TRANSITION_BYTES)
        env = envs[i]
        position = action_rows[i] - env * capacity
        obs_rows[i] = env * slots + table[env, position, SLOT]
        total, weight, length = 0.0, 1.0, 0
        while True:
            total += weight * float(np.int32(table[env, position, REWARD]).view(np.float32))
            weight *= gamma
            length += 1
            flags = table[env, position, FLAGS]
            if length == n_step or not flags & CONTINUED:
                break
            position = _after(position, capacity)
        obs_rows[count + i] = env * slots + _after(table[env, position, SLOT], slots)
        reward[i], steps[i] = total, length
        terminated[i], truncated[i] = flags & TERMINATED != 0, flags & TRUNCATED != 0
        discount[i] = 0.0 if flags & TERMINATED else weight
