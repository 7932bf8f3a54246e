"""Sampling from a replay buffer on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vecprep._ops import ring as at
from vecprep._ops.numba.jit import inline, lean_kernel
from vecprep._ops.numba.rows import after, back, env_of, gather, reward_fields
from vecprep._ops.numba.simd import prefetch
from vecprep._ops.numba.splitmix import STEP, mix
from vecprep._ops.replay_state import ReplayViews
from vecprep._ops.ring import FLAGS, HELD, SLOT, Ring, Sequences, Windows

_WINDOWS_AHEAD = 24  # how far ahead records are prefetched
_BOOL, _BYTE, _INT64, _FLOAT32 = map(np.dtype, (np.bool_, np.uint8, np.int64, np.float32))


def flat_reader(views: ReplayViews, gamma: np.ndarray) -> Callable[..., dict[str, Any]]:
    """Return a function that expands and fetches in one kernel, for one plain leaf of each."""
    records, slots, array, empty = views.ring.records, views.ring.slots, np.ndarray, np.empty
    obs_rows, action_rows = views.observations[""].values, views.actions[""].values
    obs_axes, obs_dtype, (obs_bits,) = obs_rows.shape[1:], obs_rows.dtype, views.ring.observations
    action_axes, action_dtype = action_rows.shape[1:], action_rows.dtype
    (action_bits,) = views.ring.actions
    obs_width, action_width = obs_bits.shape[1], action_bits.shape[1]

    def read(rows: np.ndarray, n_step: int) -> dict[str, np.ndarray]:
        count = len(rows)
        both, action = empty(2 * count * obs_width, _BYTE), empty(count * action_width, _BYTE)
        reward, discount = empty(count, _FLOAT32), empty(count, _FLOAT32)
        steps = empty(count, _INT64)
        terminated, truncated = empty(count, _BOOL), empty(count, _BOOL)
        _read_flat(
            records, slots, rows, n_step, gamma, obs_bits, action_bits, empty(2 * count, _INT64),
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

    return read


def pick(ring: Ring, counter: np.ndarray, count: int) -> np.ndarray:
    """Draw the rows of transitions uniformly, and advance `counter`."""
    rows = np.empty(count, _INT64)
    _pick(rows, counter, ring.scratch, ring.cursors, ring.records)
    return rows


def expand(ring: Ring, rows: np.ndarray, n_step: int, gamma: np.ndarray) -> Windows:
    """Follow each transition for up to `n_step` steps."""
    count, records, empty = len(rows), ring.records, np.empty
    obs_rows, *others = (
        empty(2 * count, _INT64), empty(count * (records.shape[2] - at.FIELDS or 1), _FLOAT32),
        empty(count, _BOOL), empty(count, _BOOL), empty(count, _FLOAT32), empty(count, _INT64),
    )  # fmt: skip
    _expand(records, ring.slots, rows, n_step, gamma, obs_rows, *others)
    return Windows(obs_rows, rows, *others)


def unroll(ring: Ring, rows: np.ndarray, length: int, is_whole: bool) -> Sequences:
    """List `length` steps from each row on. Unless `is_whole`, rows of -1 follow an episode."""
    count, rewards = len(rows) * length, at.reward_fields(ring.records.shape[2])[1]
    sequences = Sequences(
        np.full(2 * count, -1, _INT64), np.full(count, -1, _INT64),
        np.zeros(count * rewards, _FLOAT32), *(np.zeros(count, _BOOL) for _ in range(4)),
    )  # fmt: skip
    _unroll(ring.cursors, ring.records, ring.slots, rows, length, is_whole, *sequences)
    return sequences


@inline
def _reward(records: np.ndarray, env: int, position: int, field: int) -> np.float32:
    return np.int32(records[env, position, field]).view(np.float32)


@lean_kernel
def _pick(
    rows: np.ndarray, counter: np.ndarray, scratch: np.ndarray, cursors: np.ndarray,
    records: np.ndarray,
) -> None:  # fmt: skip
    num_envs, capacity, _ = records.shape
    totals, total, first = scratch[at.HELD_SO_FAR], 0, counter[0]
    for env in range(num_envs):
        totals[env] = total = total + cursors[HELD, env]
    for i in range(len(rows)):
        index = np.int64((mix(np.uint64(first + i) * STEP) >> np.uint64(1)) % np.uint64(total))
        env = min(int(index * (num_envs / total)), num_envs - 1)  # envs mostly hold about the same
        if not totals[env] - cursors[HELD, env] <= index < totals[env]:
            env, size = 0, num_envs
            while size > 1:
                half = size >> 1
                env += half * (totals[env + half - 1] <= index)
                size -= half
        rows[i] = env * capacity + back(cursors[at.NEXT, env], totals[env] - index, capacity)
    counter[0] = first + len(rows)


@lean_kernel
def _expand(
    records: np.ndarray, slots: int, rows: np.ndarray, n_step: int, gammas: np.ndarray,
    obs_rows: np.ndarray, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray,
    discount: np.ndarray, steps: np.ndarray,
) -> None:  # fmt: skip
    (_, capacity, fields), count, gamma = records.shape, len(rows), gammas[0]
    first_reward, rewards = reward_fields(fields)
    for which in range(rewards):
        for i in range(count):
            if i + _WINDOWS_AHEAD < count:
                prefetch(records, rows[i + _WINDOWS_AHEAD] * fields, False)
                prefetch(records, (rows[i + _WINDOWS_AHEAD] + min(n_step, 4)) * fields - 1, False)
            env = env_of(rows[i], capacity)
            position = rows[i] - env * capacity
            obs_rows[i] = env * slots + records[env, position, SLOT]
            total, weight, length = 0.0, 1.0, 0
            while True:
                total += weight * float(_reward(records, env, position, first_reward + which))
                weight *= gamma
                length += 1
                flags = records[env, position, FLAGS]
                if length == n_step or not flags & at.CONTINUED:
                    break
                position = after(position, capacity)
            obs_rows[count + i] = env * slots + after(records[env, position, SLOT], slots)
            reward[i * rewards + which], steps[i] = total, length
            terminated[i], truncated[i] = flags & at.TERMINATED != 0, flags & at.TRUNCATED != 0
            discount[i] = 0.0 if flags & at.TERMINATED else weight


@lean_kernel
def _unroll(
    cursors: np.ndarray, records: np.ndarray, slots: int, rows: np.ndarray, length: int,
    is_whole: bool, obs_rows: np.ndarray, action_rows: np.ndarray, reward: np.ndarray,
    terminated: np.ndarray, truncated: np.ndarray, mask: np.ndarray, first: np.ndarray,
) -> None:  # fmt: skip
    capacity, (first_reward, rewards) = records.shape[1], reward_fields(records.shape[2])
    for sequence in range(len(rows)):
        env = env_of(rows[sequence], capacity)
        position = rows[sequence] - env * capacity
        flags = np.int64(records[env, back(position, 1, capacity), FLAGS])
        if position == back(cursors[at.NEXT, env], cursors[HELD, env], capacity):
            flags |= cursors[at.CUT, env]
        for i in range(sequence * length, (sequence + 1) * length):
            first[i] = not flags & at.CONTINUED
            slot, flags = records[env, position, SLOT], records[env, position, FLAGS]
            obs_rows[i] = env * slots + slot
            obs_rows[len(mask) + i] = env * slots + after(slot, slots)
            action_rows[i], mask[i] = env * capacity + position, True
            terminated[i], truncated[i] = flags & at.TERMINATED != 0, flags & at.TRUNCATED != 0
            for which in range(rewards):
                reward[i * rewards + which] = _reward(records, env, position, first_reward + which)
            if not (is_whole or flags & at.CONTINUED):
                break
            position = after(position, capacity)


@lean_kernel
def _read_flat(
    records: np.ndarray, slots: int, rows: np.ndarray, n_step: int, gamma: np.ndarray,
    obs_store: np.ndarray, action_store: np.ndarray, obs_rows: np.ndarray,
    both: np.ndarray, action: np.ndarray, reward: np.ndarray, terminated: np.ndarray,
    truncated: np.ndarray, discount: np.ndarray, steps: np.ndarray,
) -> None:  # fmt: skip
    _expand(
        records, slots, rows, n_step, gamma,
        obs_rows, reward, terminated, truncated, discount, steps,
    )  # fmt: skip
    gather(both, obs_store, obs_rows, np.int64(0), len(obs_rows))
    gather(action, action_store, rows, np.int64(0), len(rows))
