"""Writing a step into the rings on the host: compare, place, scatter."""

import numpy as np

from vecprep._ops import ring as at
from vecprep._ops.numba.jit import inline, lean_kernel
from vecprep._ops.numba.rows import copy_row, prefetch_row, rows_differ
from vecprep._ops.ring import FLAGS, HEAD, HELD, MISMATCHES, NEXT, SLOT, Ring, Step
from vecprep._persistence.interrupts import run_atomically

_ENVS_AHEAD = 4  # each env's rows lie far from the last one's, so they are asked for early
ABSENT = np.empty(0, np.bool_)  # flags that were not given; None would compile the kernels again

reward_fields = inline(at.reward_fields)


def write(ring: Ring, step: Step) -> int:
    """See the contract."""
    cursors, records, notes, slots, observations, actions, frames = ring
    olds, moves, reward, news, terminated, truncated, mask, first = step
    mask, first = ABSENT if mask is None else mask, ABSENT if first is None else first
    numbers = reward.ravel(), terminated, truncated, mask, first
    leaves = list(zip(observations, olds, news, frames, strict=True))
    notes.fill(-1)
    for store, old, new, count in leaves:
        compare(notes, cursors, store, old, new, count, not len(first))

    def scatter() -> None:
        for store, old, new, count in leaves:
            scatter_obs(notes, store, old, new, count)
        for store, move in zip(actions, moves, strict=True):
            scatter_action(notes, store, move)

    try:
        status = place(notes, cursors, records, slots, *numbers)
        scatter()
    except BaseException:  # no row is noted unless the step was placed
        run_atomically(scatter)
        raise
    return status


@inline
def after(index: int, size: int) -> int:
    """Go one place on in a ring."""
    return index + 1 if index + 1 < size else 0


@inline
def back(index: int, distance: int, size: int) -> int:
    """Go back in a ring, by at most its size."""
    return index - distance if index >= distance else index - distance + size


@lean_kernel
def compare(
    notes: np.ndarray, cursors: np.ndarray, store: np.ndarray,
    obs: np.ndarray, next_obs: np.ndarray, frames: int, with_newest: bool,
) -> None:  # fmt: skip
    """Note where a leaf of `obs` is not the env's newest, and where its stack has not moved on."""
    num_envs, width = cursors.shape[1], store.shape[1]
    slots = len(store) // num_envs
    for env in range(num_envs):
        later = env + _ENVS_AHEAD
        if with_newest and later < num_envs:
            prefetch_row(store, later * slots + cursors[HEAD, later], width)
        for frame in range(frames):
            given = env * frames + frame
            row = env * slots + back(cursors[HEAD, env], frames - 1 - frame, slots)
            if with_newest and cursors[at.OPEN, env] and rows_differ(store, row, obs, given, width):
                notes[at.DIFFERS, env] = 1
            if frame and rows_differ(obs, given, next_obs, given - 1, width):
                notes[at.UNSHIFTED, env] = 1


@lean_kernel
def place(
    notes: np.ndarray, cursors: np.ndarray, records: np.ndarray, slots: int, reward: np.ndarray,
    terminated: np.ndarray, truncated: np.ndarray, mask: np.ndarray, first: np.ndarray,
) -> int:  # fmt: skip
    """Write the records, move the cursors, and note the rows that the rest of the step takes."""
    num_envs, capacity, fields = records.shape
    depth, (first_reward, rewards), status = slots - capacity, reward_fields(fields), at.STORED
    for env in range(num_envs):
        is_fit = notes[at.UNSHIFTED, env] < 0
        for which in range(rewards):
            is_fit &= abs(reward[env * rewards + which]) <= at.MAX_REWARD
        if not is_fit and (not len(mask) or mask[env]):
            return at.REFUSED

    for env in range(num_envs):
        later = env + _ENVS_AHEAD
        if later < num_envs:
            prefetch_row(records, later * capacity + cursors[NEXT, later], 4 * fields)
        if len(mask) and not mask[env]:
            continue
        head, position, held = cursors[HEAD, env], cursors[NEXT, env], cursors[HELD, env]
        is_open = cursors[at.OPEN, env] != 0
        continues = is_open and not (first[env] if len(first) else notes[at.DIFFERS, env] > 0)
        if is_open and not len(first):
            if cursors[MISMATCHES, env] < at.MISMATCH_LIMIT:
                cursors[MISMATCHES, env] = 0 if continues else cursors[MISMATCHES, env] + 1
            if cursors[MISMATCHES, env] >= at.MISMATCH_LIMIT:
                status = at.STORED_BUT_MISMATCHING

        slot = head if continues else back(head, capacity, slots)  # which is `depth` slots on
        next_slot, new_slots = after(slot, slots), 1 if continues else depth + 1
        while held:  # drop the transitions whose oldest frame is about to be overwritten
            oldest = records[env, back(position, held, capacity), SLOT]
            if back(head, oldest, slots) + new_slots <= capacity:
                break
            held -= 1

        if continues:
            records[env, back(position, 1, capacity), FLAGS] |= at.CONTINUED
        else:
            notes[at.OBS_ROW, env] = env * slots + slot
        notes[at.NEXT_ROW, env] = env * slots + next_slot
        notes[at.ACTION_ROW, env] = env * capacity + position
        flags = at.TERMINATED * terminated[env] + at.TRUNCATED * truncated[env]
        records[env, position, SLOT], records[env, position, FLAGS] = slot, flags
        for which in range(rewards):
            bits = np.float32(reward[env * rewards + which]).view(np.int32)
            records[env, position, first_reward + which] = bits

        cursors[HEAD, env], cursors[NEXT, env] = next_slot, after(position, capacity)
        cursors[HELD, env] = min(held + 1, capacity)
        cursors[at.USED, env] = min(cursors[at.USED, env] + new_slots, slots)
        cursors[at.OPEN, env] = flags == 0
        cursors[at.ADDED, env] += 1
    return status


@lean_kernel
def scatter_obs(
    notes: np.ndarray, store: np.ndarray, obs: np.ndarray, next_obs: np.ndarray, frames: int
) -> None:
    """Write a leaf's newest frame, and where an episode starts, all those of `obs`."""
    num_envs, width = notes.shape[1], store.shape[1]
    slots = len(store) // num_envs
    for env in range(num_envs):
        later = env + _ENVS_AHEAD
        if later < num_envs and notes[at.NEXT_ROW, later] >= 0:
            prefetch_row(store, notes[at.NEXT_ROW, later], width)
        if notes[at.OBS_ROW, env] >= 0:
            for frame in range(frames):
                slot = back(notes[at.OBS_ROW, env] - env * slots, frames - 1 - frame, slots)
                copy_row(store, env * slots + slot, obs, env * frames + frame, width)
        if notes[at.NEXT_ROW, env] >= 0:
            copy_row(store, notes[at.NEXT_ROW, env], next_obs, (env + 1) * frames - 1, width)


@lean_kernel
def scatter_action(notes: np.ndarray, store: np.ndarray, action: np.ndarray) -> None:
    """Write a leaf of the actions."""
    num_envs, width = notes.shape[1], store.shape[1]
    for env in range(num_envs):
        later = env + _ENVS_AHEAD
        if later < num_envs and notes[at.ACTION_ROW, later] >= 0:
            prefetch_row(store, notes[at.ACTION_ROW, later], width)
        if notes[at.ACTION_ROW, env] >= 0:
            copy_row(store, notes[at.ACTION_ROW, env], action, env, width)
