"""Adding to a buffer on the host, in one kernel. For replay: compare, place, scatter."""

from typing import Any

import numpy as np

from vecprep._ops import ring as at
from vecprep._ops.numba.direct import array_at, data_address, matches
from vecprep._ops.numba.jit import inline, lean_kernel
from vecprep._ops.numba.rows import (
    after,
    back,
    copy_row,
    prefetch_row,
    reward_fields,
    rows_differ,
)
from vecprep._ops.numba.simd import prefetch
from vecprep._ops.ring import FLAGS, HEAD, HELD, MISMATCHES, NEXT, SLOT
from vecprep._ops.slots import UNKNOWN

STORED, INVALID, MISMATCHING, DECLINED = range(4)  # the outcomes of a write
_ENVS_AHEAD = 4  # each env's rows lie far from the last one's, so they are prefetched


@inline
def _write(
    scratch: np.ndarray, cursors: np.ndarray, records: np.ndarray, slots: int,
    obs_stores: tuple[np.ndarray, ...], action_stores: tuple[np.ndarray, ...],
    frames: tuple[int, ...], obs: tuple[np.ndarray, ...], action: tuple[np.ndarray, ...],
    next_obs: tuple[np.ndarray, ...], reward: np.ndarray, terminated: np.ndarray,
    truncated: np.ndarray, mask: np.ndarray, first: np.ndarray,
) -> int:  # fmt: skip
    """Write all leaves in one call, which Ctrl-C cannot split. Flags not given are empty."""
    for env in range(scratch.shape[1]):
        for row in range(at.HELD_SO_FAR):
            scratch[row, env] = -1
    for i in range(len(obs)):
        _compare(scratch, cursors, obs_stores[i], obs[i], next_obs[i], frames[i], not len(first))
    status = _place(scratch, cursors, records, slots, reward, terminated, truncated, mask, first)
    for i in range(len(obs)):
        _scatter_stacks(scratch[at.OBS_ROW], obs_stores[i], obs[i], frames[i])
        _scatter(scratch[at.NEXT_ROW], obs_stores[i], next_obs[i], frames[i])
    for i in range(len(action)):
        _scatter(scratch[at.ACTION_ROW], action_stores[i], action[i], np.int64(1))
    return status


write = lean_kernel(_write)


@inline
def _unpack(step: Any, like: Any, num_envs: int, obs_width: int, action_width: int) -> Any:
    """View a step that matches. Flags not given are empty."""
    mask, first = data_address(step, 6), data_address(step, 7)
    return (
        array_at(data_address(step, 0), num_envs * obs_width, np.uint8),
        array_at(data_address(step, 1), num_envs * action_width, np.uint8),
        array_at(data_address(step, 2), num_envs, like.dtype),
        array_at(data_address(step, 3), num_envs * obs_width, np.uint8),
        array_at(data_address(step, 4), num_envs, np.bool_),
        array_at(data_address(step, 5), num_envs, np.bool_),
        array_at(mask, num_envs if mask else 0, np.bool_),
        array_at(first, num_envs if first else 0, np.bool_),
    )


@lean_kernel
def write_flat(
    scratch: np.ndarray, cursors: np.ndarray, records: np.ndarray, obs_store: np.ndarray,
    action_store: np.ndarray, description: np.ndarray, like: np.ndarray, step: Any,
) -> int:  # fmt: skip
    """Write a `TUPLE` of contiguous arrays, if it matches. `like` has the rewards' dtype."""
    if not matches(description, step):
        return DECLINED
    views = _unpack(step, like, len(records), obs_store.shape[1], action_store.shape[1])
    obs, action, reward, next_obs, terminated, truncated, mask, first = views
    return _write(
        scratch, cursors, records, records.shape[1] + 1, (obs_store,), (action_store,),
        (np.int64(1),), (obs,), (action,), (next_obs,), reward, terminated, truncated, mask, first,
    )  # fmt: skip


@lean_kernel
def write_slot(
    cursors: np.ndarray, obs_store: np.ndarray, action_store: np.ndarray, next_store: np.ndarray,
    rewards: np.ndarray, terminations: np.ndarray, truncations: np.ndarray, masks: np.ndarray,
    firsts: np.ndarray, description: np.ndarray, like: np.ndarray, step: Any,
) -> int:  # fmt: skip
    """Do for a rollout what `write_flat` does for rings. A full one declines the step."""
    num_envs, slot = len(cursors), cursors[0]
    if not matches(description, step) or (slot + 1) * num_envs > len(masks):
        return DECLINED
    views = _unpack(step, like, num_envs, obs_store.shape[1], action_store.shape[1])
    obs, action, reward, next_obs, terminated, truncated, mask, first = views
    for env in range(num_envs):
        row, is_finite = slot * num_envs + env, abs(reward[env]) <= at.MAX_REWARD
        masks[row], firsts[row] = not len(mask) or mask[env], first[env] if len(first) else UNKNOWN
        if masks[row] and not is_finite:
            return INVALID
        rewards[row] = reward[env] if is_finite else 0
        terminations[row], truncations[row] = terminated[env], truncated[env]
    copy_row(obs_store, slot, obs, 0, len(obs))
    copy_row(action_store, slot, action, 0, len(action))
    copy_row(next_store, slot % (len(next_store) // num_envs), next_obs, 0, len(obs))
    for env in range(num_envs):
        cursors[env] = slot + 1
    return STORED


@inline
def _compare(
    scratch: np.ndarray, cursors: np.ndarray, store: np.ndarray,
    obs: np.ndarray, next_obs: np.ndarray, frames: int, with_newest: bool,
) -> None:  # fmt: skip
    """Flag the envs whose `obs` is not their newest stored one, or whose stack has not shifted."""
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
                scratch[at.DIFFERS, env] = 1
            if frame and rows_differ(obs, given, next_obs, given - 1, width):
                scratch[at.UNSHIFTED, env] = 1


@inline
def _place(
    scratch: np.ndarray, cursors: np.ndarray, records: np.ndarray, slots: int, reward: np.ndarray,
    terminated: np.ndarray, truncated: np.ndarray, mask: np.ndarray, first: np.ndarray,
) -> int:  # fmt: skip
    """Write the records, advance the cursors, and leave the rows to scatter to in `scratch`."""
    num_envs, capacity, fields = records.shape
    depth, (first_reward, rewards), status = slots - capacity, reward_fields(fields), STORED
    for env in range(num_envs):
        if len(mask) and not mask[env]:
            continue
        is_valid = scratch[at.UNSHIFTED, env] < 0
        for which in range(rewards):
            is_valid &= abs(reward[env * rewards + which]) <= at.MAX_REWARD
        if not is_valid:
            return INVALID
        if scratch[at.DIFFERS, env] > 0 and cursors[MISMATCHES, env] >= at.MISMATCH_LIMIT - 1:
            cursors[MISMATCHES, env], status = 0, MISMATCHING
    if status != STORED:
        return status

    for env in range(num_envs):
        later = env + _ENVS_AHEAD
        if later < num_envs:
            prefetch_row(records, later * capacity + cursors[NEXT, later], 4 * fields)
        if len(mask) and not mask[env]:
            continue
        head, position, held = cursors[HEAD, env], cursors[NEXT, env], cursors[HELD, env]
        is_open = cursors[at.OPEN, env] != 0
        continues = is_open and not (first[env] if len(first) else scratch[at.DIFFERS, env] > 0)
        if is_open:
            differs = scratch[at.DIFFERS, env] > 0
            cursors[MISMATCHES, env] = cursors[MISMATCHES, env] + 1 if differs else 0

        slot = head if continues else back(head, capacity, slots)  # which is `depth` slots on
        next_slot, new_slots = after(slot, slots), 1 if continues else depth + 1
        while held:  # drop the transitions whose oldest frame is about to be overwritten
            oldest = back(position, held, capacity)
            if back(head, records[env, oldest, SLOT], slots) + new_slots <= capacity:
                break
            held -= 1
            flags = records[env, oldest, FLAGS] if held else continues * at.CONTINUED
            cursors[at.CUT, env] = flags & at.CONTINUED

        if continues:
            records[env, back(position, 1, capacity), FLAGS] |= at.CONTINUED
        else:
            scratch[at.OBS_ROW, env] = env * slots + slot
        scratch[at.NEXT_ROW, env] = env * slots + next_slot
        scratch[at.ACTION_ROW, env] = env * capacity + position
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
    return STORED


@inline
def _scatter_stacks(rows: np.ndarray, store: np.ndarray, obs: np.ndarray, frames: int) -> None:
    """Write all frames of an episode's first observation. Other envs have the row -1."""
    slots = len(store) // len(rows)
    for env in range(len(rows)):
        for frame in range(frames if rows[env] >= 0 else 0):
            slot = back(rows[env] - env * slots, frames - 1 - frame, slots)
            copy_row(store, env * slots + slot, obs, env * frames + frame, store.shape[1])


@inline
def _scatter(rows: np.ndarray, store: np.ndarray, values: np.ndarray, frames: int) -> None:
    """Write each env's action or newest frame, unless its row is -1."""
    for env in range(len(rows)):
        later = env + _ENVS_AHEAD
        if later < len(rows) and rows[later] >= 0:
            prefetch_row(store, rows[later], store.shape[1])
        if rows[env] >= 0:
            copy_row(store, rows[env], values, (env + 1) * frames - 1, store.shape[1])
            prefetch(store, (rows[env] + 2) * store.shape[1], True)  # for the next step
