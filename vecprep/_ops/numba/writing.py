"""Writing a step into the rings on the host: compare, place, scatter."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from vecprep._batch.stateful import run_whole
from vecprep._ops import ring as at  # as a module, so that the kernel cache watches it
from vecprep._ops.numba.jit import inline, lean_kernel
from vecprep._ops.numba.rows import copy_row, prefetch_row, rows_differ
from vecprep._ops.ring import FLAGS, HEAD, HELD, MISMATCHES, NEXT, SLOT, Ring, Step

_ENVS_AHEAD = 4  # each env's rows lie far from the last one's, so they are asked for early
_BOOL, _BYTE, _FLOAT32, _FLOAT64 = map(np.dtype, (np.bool_, np.uint8, np.float32, np.float64))
_ABSENT = np.empty(0, _BOOL)  # flags that were not given; None would compile the kernels again

Like: TypeAlias = tuple[tuple[int, ...], np.dtype]

reward_fields = inline(at.reward_fields)


def write(ring: Ring, step: Step) -> int:
    """See the contract."""
    cursors, records, notes, slots, observations, actions, frames = ring
    olds, moves, reward, news, terminated, truncated, mask, first = step
    mask, first = _ABSENT if mask is None else mask, _ABSENT if first is None else first
    numbers = reward.ravel(), terminated, truncated, mask, first
    if frames == [1] and len(moves) == 1:
        stores = observations[0], actions[0]
        return _write_plain(notes, cursors, records, *stores, *olds, *moves, *news, *numbers)

    leaves = list(zip(observations, olds, news, frames, strict=True))
    notes.fill(-1)
    for store, old, new, count in leaves:
        _compare(notes, cursors, store, old, new, count, not len(first))

    def scatter() -> None:
        for store, old, new, count in leaves:
            _scatter_obs(notes, store, old, new, count)
        for store, move in zip(actions, moves, strict=True):
            _scatter_action(notes, store, move)

    try:
        status = _place(notes, cursors, records, slots, *numbers)
        scatter()
    except BaseException:  # no row is noted unless the step was placed
        run_whole(scatter)
        raise
    return status


def bind_write(ring: Ring, obs: Like, action: Like) -> Callable[..., int]:
    """Give a `write` for plain arrays of these shapes and dtypes. It refuses any other step.

    It takes the parts of a `Step` as the user gave them, and is one kernel call.
    """
    cursors, records, notes, _, (obs_store,), (action_store,), _ = ring
    (obs_shape, obs_dtype), (action_shape, action_dtype) = obs, action
    envs, array, bits = obs_shape[:1], np.ndarray, np.frombuffer

    def are_flags(x: Any) -> bool:
        return type(x) is array and x.dtype is _BOOL and x.shape == envs and x.flags.carray

    def bound(
        obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any,
        mask: Any, first: Any,
    ) -> int:  # fmt: skip
        if not (
            type(obs) is type(next_obs) is type(action) is type(reward) is array
            and type(terminated) is type(truncated) is array
            and obs.dtype is next_obs.dtype is obs_dtype
            and action.dtype is action_dtype
            and terminated.dtype is truncated.dtype is _BOOL
            and obs.shape == next_obs.shape == obs_shape
            and action.shape == action_shape
            and reward.shape == terminated.shape == truncated.shape == envs
            and obs.flags.carray and next_obs.flags.carray and action.flags.carray
            and terminated.flags.carray and truncated.flags.carray
            and (mask is None or are_flags(mask))
            and (first is None or are_flags(first))
        ):  # fmt: skip
            return at.REFUSED
        if reward.dtype is _FLOAT32:
            reward = reward.astype(_FLOAT64)
        elif reward.dtype is not _FLOAT64 or not reward.flags.carray:
            return at.REFUSED
        return _write_plain(
            notes, cursors, records, obs_store, action_store,
            bits(obs, _BYTE), bits(action, _BYTE), bits(next_obs, _BYTE),
            reward, terminated, truncated,
            _ABSENT if mask is None else mask, _ABSENT if first is None else first,
        )  # fmt: skip

    return bound


@inline
def after(index: int, size: int) -> int:
    """Go one place on in a ring."""
    return index + 1 if index + 1 < size else 0


@inline
def back(index: int, distance: int, size: int) -> int:
    """Go back in a ring, by at most its size."""
    return index - distance if index >= distance else index - distance + size


@lean_kernel
def _write_plain(
    notes: np.ndarray, cursors: np.ndarray, records: np.ndarray,
    obs_store: np.ndarray, action_store: np.ndarray,
    obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray, reward: np.ndarray,
    terminated: np.ndarray, truncated: np.ndarray, mask: np.ndarray, first: np.ndarray,
) -> int:  # fmt: skip
    """Do all in one call, where neither observations nor actions are nested or stacked."""
    for note in range(at.ENDS):
        for env in range(notes.shape[1]):
            notes[note, env] = -1
    _compare(notes, cursors, obs_store, obs, next_obs, np.int64(1), not len(first))
    slots = records.shape[1] + 1
    status = _place(notes, cursors, records, slots, reward, terminated, truncated, mask, first)
    _scatter_obs(notes, obs_store, obs, next_obs, np.int64(1))
    _scatter_action(notes, action_store, action)
    return status


@lean_kernel
def _compare(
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
def _place(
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
def _scatter_obs(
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
def _scatter_action(notes: np.ndarray, store: np.ndarray, action: np.ndarray) -> None:
    num_envs, width = notes.shape[1], store.shape[1]
    for env in range(num_envs):
        later = env + _ENVS_AHEAD
        if later < num_envs and notes[at.ACTION_ROW, later] >= 0:
            prefetch_row(store, notes[at.ACTION_ROW, later], width)
        if notes[at.ACTION_ROW, env] >= 0:
            copy_row(store, notes[at.ACTION_ROW, env], action, env, width)
