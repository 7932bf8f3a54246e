"""Replay on the host."""

import numpy as np

from vecprep._ops import ring as at
from vecprep._ops import threads
from vecprep._ops.numba.jit import inline, lean_kernel
from vecprep._ops.numba.rows import gather, regroup
from vecprep._ops.numba.simd import prefetch
from vecprep._ops.numba.splitmix import STEP, mix
from vecprep._ops.numba.writing import after, back, reward_fields, write
from vecprep._ops.ring import FLAGS, HELD, SLOT, Ring, Sequences, Windows

__all__ = ["expand", "fetch", "pick", "regroup", "unroll", "write"]

_WINDOWS_AHEAD = 24
_BOOL, _BYTE, _INT64, _FLOAT32 = map(np.dtype, (np.bool_, np.uint8, np.int64, np.float32))


def pick(ring: Ring, counter: np.ndarray, count: int) -> np.ndarray:
    """See the contract."""
    rows = np.empty(count, _INT64)
    _pick(rows, counter, ring.notes, ring.cursors, ring.records)
    return rows


def expand(ring: Ring, rows: np.ndarray, n_step: int, gamma: np.ndarray) -> Windows:
    """See the contract."""
    count, records, empty = len(rows), ring.records, np.empty
    windows = (
        empty(2 * count, _INT64), empty(count * (records.shape[2] - at.FIELDS or 1), _FLOAT32),
        empty(count, _BOOL), empty(count, _BOOL), empty(count, _FLOAT32), empty(count, _INT64),
    )  # fmt: skip
    expand_windows(records, ring.slots, rows, n_step, gamma, *windows)
    return Windows._make(windows)


def unroll(ring: Ring, rows: np.ndarray, length: int) -> Sequences:
    """See the contract."""
    count, rewards = len(rows) * length, at.reward_fields(ring.records.shape[2])[1]
    sequences = Sequences(
        np.full(2 * count, -1, _INT64), np.full(count, -1, _INT64),
        np.zeros(count * rewards, _FLOAT32), *(np.zeros(count, _BOOL) for _ in range(3)),
    )  # fmt: skip
    _unroll(ring.records, ring.slots, rows, length, *sequences)
    return sequences


def fetch(store: np.ndarray, rows: np.ndarray, frames: int, slots: int, padded: bool) -> np.ndarray:
    """See the contract."""
    if frames > 1:
        newest, rows = rows, np.empty(frames * len(rows), _INT64)
        _list_frames(rows, newest, frames, slots)
    count = len(rows)
    out = np.empty(size := count * store.shape[1], _BYTE)
    if size < threads.MIN_BYTES_PER_THREAD:
        gather(out, store, rows, 0, count)
    else:
        threads.split(gather, count, size, out, store, rows)
    return out


@inline
def env_of(row: int, size: int) -> int:
    """Give `row // size`: exact below 2^50, and far quicker than a division."""
    return int((row + 0.5) * (1 / size))


@inline
def _reward(records: np.ndarray, env: int, position: int, field: int) -> np.float32:
    return np.int32(records[env, position, field]).view(np.float32)


@lean_kernel
def _pick(
    rows: np.ndarray, counter: np.ndarray, notes: np.ndarray, cursors: np.ndarray,
    records: np.ndarray,
) -> None:  # fmt: skip
    num_envs, capacity, _ = records.shape
    ends, total, first = notes[at.ENDS], 0, counter[0]
    for env in range(num_envs):
        ends[env] = total = total + cursors[HELD, env]
    for i in range(len(rows)):
        index = np.int64((mix(np.uint64(first + i) * STEP) >> np.uint64(1)) % np.uint64(total))
        env = min(int(index * (num_envs / total)), num_envs - 1)  # envs mostly hold about the same
        if not ends[env] - cursors[HELD, env] <= index < ends[env]:
            env, size = 0, num_envs
            while size > 1:
                half = size >> 1
                env += half * (ends[env + half - 1] <= index)
                size -= half
        rows[i] = env * capacity + back(cursors[at.NEXT, env], ends[env] - index, capacity)
    counter[0] = first + len(rows)


@lean_kernel
def expand_windows(
    records: np.ndarray, slots: int, rows: np.ndarray, n_step: int, discounting: np.ndarray,
    obs_rows: np.ndarray, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray,
    discount: np.ndarray, steps: np.ndarray,
) -> None:  # fmt: skip
    """Fill the arrays of a `Windows`."""
    (_, capacity, fields), count, gamma = records.shape, len(rows), discounting[0]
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
    records: np.ndarray, slots: int, rows: np.ndarray, length: int,
    obs_rows: np.ndarray, action_rows: np.ndarray, reward: np.ndarray,
    terminated: np.ndarray, truncated: np.ndarray, mask: np.ndarray,
) -> None:  # fmt: skip
    capacity, (first_reward, rewards) = records.shape[1], reward_fields(records.shape[2])
    for sequence in range(len(rows)):
        env = env_of(rows[sequence], capacity)
        position = rows[sequence] - env * capacity
        for i in range(sequence * length, (sequence + 1) * length):
            slot, flags = records[env, position, SLOT], records[env, position, FLAGS]
            obs_rows[i] = env * slots + slot
            obs_rows[len(mask) + i] = env * slots + after(slot, slots)
            action_rows[i], mask[i] = env * capacity + position, True
            terminated[i], truncated[i] = flags & at.TERMINATED != 0, flags & at.TRUNCATED != 0
            for which in range(rewards):
                reward[i * rewards + which] = _reward(records, env, position, first_reward + which)
            if not flags & at.CONTINUED:
                break
            position = after(position, capacity)


@lean_kernel
def _list_frames(rows: np.ndarray, newest: np.ndarray, frames: int, slots: int) -> None:
    for i in range(len(newest)):
        start = env_of(newest[i], slots) * slots
        for frame in range(frames):
            row = start + back(newest[i] - start, frames - 1 - frame, slots)
            rows[i * frames + frame] = row if newest[i] >= 0 else -1
