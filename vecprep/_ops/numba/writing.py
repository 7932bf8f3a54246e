"""Adding to a replay buffer on the host, in one kernel: compare, place, scatter."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import is_tensor, to_numpy
from vecprep._ops import ring as at
from vecprep._ops.binding import BoundStep, guarded
from vecprep._ops.columns import while_current
from vecprep._ops.faults import check_rewards, check_stacks
from vecprep._ops.numba import priorities
from vecprep._ops.numba.columns import HostColumn, host_views, is_flat, refuse_capture
from vecprep._ops.numba.jit import lean_kernel
from vecprep._ops.numba.rows import (
    after,
    as_bytes,
    back,
    copy_row,
    prefetch_row,
    reward_fields,
    rows_differ,
)
from vecprep._ops.replay_state import ReplayState, ReplayViews, encode
from vecprep._ops.ring import FLAGS, HEAD, HELD, MISMATCHES, NEXT, REFUSED, SLOT
from vecprep._persistence.interrupts import run_atomically

_ENVS_AHEAD = 4  # each env's rows lie far from the last one's, so they are prefetched
_ABSENT = np.empty(0, np.bool_)  # flags that were not given; None would compile the kernels again
_BOOL, _FLOAT32, _FLOAT64 = map(np.dtype, (np.bool_, np.float32, np.float64))


def bind(state: ReplayState, *example: Any) -> BoundStep:
    """See the contract."""
    views = ReplayViews(state, HostColumn, to_numpy)
    cursors, records, scratch, slots, *leaves = views.ring
    fixed = scratch, cursors, records, slots, *map(tuple, leaves)
    observations, actions, write = (
        views.observations,
        views.actions,
        _with_priorities(views, _write),
    )

    def add(
        obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any,
        mask: Any, first: Any,
    ) -> int:  # fmt: skip
        refuse_capture("adding to")
        bits = encode(observations, obs), encode(actions, action), encode(observations, next_obs)
        flags = map(_as_flags, (terminated, truncated, mask, first))
        status = write(*fixed, *bits, to_numpy(reward).astype(_FLOAT64).ravel(), *flags)
        if status == REFUSED:
            mask = None if mask is None else to_numpy(mask)
            check_rewards(to_numpy(reward), mask)
            both = tree.map_leaves(lambda _, leaf: to_numpy(leaf), (obs, next_obs))
            check_stacks(state.observations, both[0], both[1], mask)
        return status

    step = _bind_flat(state, views, example) if is_flat(state) else None
    return while_current(state.cursors, step or guarded(add, *example))


def _as_flags(flags: Any) -> np.ndarray:
    return _ABSENT if flags is None else to_numpy(flags).astype(_BOOL)


def _with_priorities(views: ReplayViews, write: Callable[..., Any]) -> Callable[..., Any]:
    """Follow a kernel that writes a step by the one that gives it priorities, if there are any."""
    if views.tree is None:
        return write
    admit = priorities.admission(views.tree, views.ring)
    return lambda *step: run_atomically(partial(write, *step), admit)[0]


def _bind_flat(state: ReplayState, views: ReplayViews, example: Any) -> BoundStep | None:
    """Bind a step that hands its arguments to the kernel as they are, if the example allows that.

    With few envs, converting the arguments would take several times as long as the kernel.
    """
    cursors, records, scratch, _, (obs_bits,), (action_bits,), _ = views.ring
    obs_rows, action_rows = views.observations[""].values, views.actions[""].values
    envs, array, obs_dtype, action_dtype = (
        (len(records),),
        np.ndarray,
        obs_rows.dtype,
        action_rows.dtype,
    )
    obs_shape, action_shape = envs + obs_rows.shape[1:], envs + action_rows.shape[1:]
    write = _with_priorities(views, _write_flat)

    def are_flags(value: Any) -> bool:
        return type(value) is array and value.dtype is _BOOL and value.shape == envs

    def accepts(
        obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any,
        mask: Any, first: Any,
    ) -> bool:  # fmt: skip
        return (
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
        )

    def add(
        obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any,
        mask: Any, first: Any,
    ) -> int | None:  # fmt: skip
        if not accepts(obs, action, reward, next_obs, terminated, truncated, mask, first):
            return None
        status = write(
            scratch, cursors, records, obs_bits, action_bits, obs, action, next_obs,
            reward, terminated, truncated,
            _ABSENT if mask is None else mask, _ABSENT if first is None else first,
        )  # fmt: skip
        if status == REFUSED:
            check_rewards(reward, mask)
        return status

    def add_tensors(*step: Any) -> int | None:
        refuse_capture("adding to")
        return add(*host_views(step))

    arrays = host_views(example)
    if not accepts(*arrays) or not all(x is None or x.flags.c_contiguous for x in arrays):
        return None
    return add_tensors if any(map(is_tensor, (state.cursors, *example))) else add


@lean_kernel
def _write(
    scratch: np.ndarray, cursors: np.ndarray, records: np.ndarray, slots: int,
    obs_stores: tuple[np.ndarray, ...], action_stores: tuple[np.ndarray, ...],
    frames: tuple[int, ...], obs: tuple[np.ndarray, ...], action: tuple[np.ndarray, ...],
    next_obs: tuple[np.ndarray, ...], reward: np.ndarray, terminated: np.ndarray,
    truncated: np.ndarray, mask: np.ndarray, first: np.ndarray,
) -> int:  # fmt: skip
    """Write all leaves. Ctrl-C cannot interrupt one call of compiled code."""
    for row in range(at.HELD_SO_FAR):
        for env in range(scratch.shape[1]):
            scratch[row, env] = -1
    for i in range(len(obs)):
        _compare(scratch, cursors, obs_stores[i], obs[i], next_obs[i], frames[i], not len(first))
    status = _place(scratch, cursors, records, slots, reward, terminated, truncated, mask, first)
    for i in range(len(obs)):
        _scatter_obs(scratch, obs_stores[i], obs[i], next_obs[i], frames[i])
    for i in range(len(action)):
        _scatter_action(scratch, action_stores[i], action[i])
    return status


@lean_kernel
def _write_flat(
    scratch: np.ndarray, cursors: np.ndarray, records: np.ndarray,
    obs_store: np.ndarray, action_store: np.ndarray,
    obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray, reward: np.ndarray,
    terminated: np.ndarray, truncated: np.ndarray, mask: np.ndarray, first: np.ndarray,
) -> int | None:  # fmt: skip
    """Write arrays of any dtype, or return None if one is not contiguous."""
    bits = as_bytes(obs), as_bytes(action), as_bytes(next_obs)
    if len(bits[0]) + len(bits[1]) + len(bits[2]) < obs.nbytes + action.nbytes + next_obs.nbytes:
        return None
    return _write(
        scratch, cursors, records, records.shape[1] + 1, (obs_store,), (action_store,),
        (np.int64(1),), bits[:1], bits[1:2], bits[2:], reward, terminated, truncated, mask, first,
    )  # fmt: skip


@lean_kernel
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


@lean_kernel
def _place(
    scratch: np.ndarray, cursors: np.ndarray, records: np.ndarray, slots: int, reward: np.ndarray,
    terminated: np.ndarray, truncated: np.ndarray, mask: np.ndarray, first: np.ndarray,
) -> int:  # fmt: skip
    """Write the records, advance the cursors, and leave the rows to scatter to in `scratch`."""
    num_envs, capacity, fields = records.shape
    depth, (first_reward, rewards), status = slots - capacity, reward_fields(fields), at.STORED
    for env in range(num_envs):
        is_valid = scratch[at.UNSHIFTED, env] < 0
        for which in range(rewards):
            is_valid &= abs(reward[env * rewards + which]) <= at.MAX_REWARD
        if not is_valid and (not len(mask) or mask[env]):
            return at.REFUSED

    for env in range(num_envs):
        later = env + _ENVS_AHEAD
        if later < num_envs:
            prefetch_row(records, later * capacity + cursors[NEXT, later], 4 * fields)
        if len(mask) and not mask[env]:
            continue
        head, position, held = cursors[HEAD, env], cursors[NEXT, env], cursors[HELD, env]
        is_open = cursors[at.OPEN, env] != 0
        continues = is_open and not (first[env] if len(first) else scratch[at.DIFFERS, env] > 0)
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
    return status


@lean_kernel
def _scatter_obs(
    scratch: np.ndarray, store: np.ndarray, obs: np.ndarray, next_obs: np.ndarray, frames: int
) -> None:
    """Write a leaf's newest frame, and where an episode starts, all those of `obs`."""
    num_envs, width = scratch.shape[1], store.shape[1]
    slots = len(store) // num_envs
    for env in range(num_envs):
        later = env + _ENVS_AHEAD
        if later < num_envs and scratch[at.NEXT_ROW, later] >= 0:
            prefetch_row(store, scratch[at.NEXT_ROW, later], width)
        if scratch[at.OBS_ROW, env] >= 0:
            for frame in range(frames):
                slot = back(scratch[at.OBS_ROW, env] - env * slots, frames - 1 - frame, slots)
                copy_row(store, env * slots + slot, obs, env * frames + frame, width)
        if scratch[at.NEXT_ROW, env] >= 0:
            copy_row(store, scratch[at.NEXT_ROW, env], next_obs, (env + 1) * frames - 1, width)


@lean_kernel
def _scatter_action(scratch: np.ndarray, store: np.ndarray, action: np.ndarray) -> None:
    """Write a leaf of the actions."""
    num_envs, width = scratch.shape[1], store.shape[1]
    for env in range(num_envs):
        later = env + _ENVS_AHEAD
        if later < num_envs and scratch[at.ACTION_ROW, later] >= 0:
            prefetch_row(store, scratch[at.ACTION_ROW, later], width)
        if scratch[at.ACTION_ROW, env] >= 0:
            copy_row(store, scratch[at.ACTION_ROW, env], action, env, width)
