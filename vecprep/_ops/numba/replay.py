"""Replay on the host."""

import numpy as np

from vecprep._ops import ring as at  # as a module, so that the kernel cache watches it
from vecprep._ops.numba import threads
from vecprep._ops.numba.jit import inline, lean_kernel
from vecprep._ops.numba.rows import copy_row, gather, prefetch_row, rows_differ
from vecprep._ops.numba.splitmix import STEP, mix
from vecprep._ops.ring import FLAGS, HEAD, HELD, MISMATCHES, NEXT, REWARD, SLOT, Ring, Step, Windows

_ENVS_AHEAD, _WINDOWS_AHEAD = 4, 16
_BOOL, _BYTE, _INT64, _FLOAT32 = map(np.dtype, (np.bool_, np.uint8, np.int64, np.float32))
_ABSENT = np.empty(0, _BOOL)  # flags that were not given; None would compile the kernels again


def write(ring: Ring, step: Step) -> int:
    """See the contract."""
    cursors, records, notes, _, observations, actions = ring
    olds, moves, reward, news, terminated, truncated, mask, first = step
    notes.fill(-1)
    if first is None:
        for store, old in zip(observations, olds, strict=True):
            _compare(notes, cursors, store, old)
    mask, first = _ABSENT if mask is None else mask, _ABSENT if first is None else first
    status = _place(notes, cursors, records, reward, terminated, truncated, mask, first)
    for store, old, new in zip(observations, olds, news, strict=True):
        _scatter(notes, at.OBS_ROW, store, old)
        _scatter(notes, at.NEXT_ROW, store, new)
    for store, move in zip(actions, moves, strict=True):
        _scatter(notes, at.ACTION_ROW, store, move)
    return status


def pick(ring: Ring, counter: np.ndarray, count: int) -> np.ndarray:
    """See the contract."""
    rows = np.empty(count, _INT64)
    _pick(rows, counter, ring.notes, ring.cursors, ring.records.shape[1])
    return rows


def expand(ring: Ring, rows: np.ndarray, n_step: int, gamma: float) -> Windows:
    """See the contract."""
    count, empty = len(rows), np.empty
    windows = Windows(
        empty(2 * count, _INT64), empty(count, _FLOAT32), empty(count, _BOOL),
        empty(count, _BOOL), empty(count, _FLOAT32), empty(count, _INT64),
    )  # fmt: skip
    _expand(ring.records, ring.slots, rows, n_step, gamma, *windows)
    return windows


def fetch(store: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """See the contract."""
    out = np.empty(size := len(rows) * store.shape[1], _BYTE)
    if size < threads.MIN_BYTES_PER_THREAD:
        gather(out, store, rows, 0, len(rows))
    else:
        threads.split(gather, len(rows), size, out, store, rows)
    return out


@inline
def _after(index: int, size: int) -> int:
    return index + 1 if index + 1 < size else 0


@inline
def _back(index: int, distance: int, size: int) -> int:
    return index - distance if index >= distance else index - distance + size


@lean_kernel
def _compare(notes: np.ndarray, cursors: np.ndarray, store: np.ndarray, obs: np.ndarray) -> None:
    """Note where one leaf of `obs` is not an env's newest observation."""
    num_envs, width = cursors.shape[1], store.shape[1]
    slots = len(store) // num_envs
    for env in range(num_envs):
        later = env + _ENVS_AHEAD
        if later < num_envs:  # each env's row lies far from the last
            prefetch_row(store, later * slots + cursors[HEAD, later], width)
        row = env * slots + cursors[HEAD, env]
        if cursors[at.OPEN, env] and rows_differ(store, row, obs, env, width):
            notes[at.DIFFERS, env] = 1


@lean_kernel
def _place(
    notes: np.ndarray, cursors: np.ndarray, records: np.ndarray, reward: np.ndarray,
    terminated: np.ndarray, truncated: np.ndarray, mask: np.ndarray, first: np.ndarray,
) -> int:  # fmt: skip
    """Write the records, move the cursors, and note the rows that the rest of the step takes."""
    num_envs, capacity = records.shape[:2]
    slots, status = capacity + 1, at.STORED
    for env in range(num_envs):
        if (not len(mask) or mask[env]) and not abs(reward[env]) <= at.MAX_REWARD:
            return at.REFUSED
    for env in range(num_envs):
        later = env + _ENVS_AHEAD
        if later < num_envs:
            prefetch_row(records, later * capacity + cursors[NEXT, later], at.RECORD_BYTES)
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

        slot = head if continues else _after(head, slots)
        next_slot, new_slots = _after(slot, slots), 1 if continues else 2
        while held:  # drop the transitions whose `obs` is about to be overwritten
            oldest = records[env, _back(position, held, capacity), SLOT]
            if _back(head, oldest, slots) + new_slots < slots:
                break
            held -= 1

        if continues:
            records[env, _back(position, 1, capacity), FLAGS] |= at.CONTINUED
        else:
            notes[at.OBS_ROW, env] = env * slots + slot
        notes[at.NEXT_ROW, env] = env * slots + next_slot
        notes[at.ACTION_ROW, env] = env * capacity + position
        flags = at.TERMINATED * terminated[env] + at.TRUNCATED * truncated[env]
        records[env, position, SLOT], records[env, position, FLAGS] = slot, flags
        records[env, position, REWARD] = np.float32(reward[env]).view(np.int32)

        cursors[HEAD, env], cursors[NEXT, env] = next_slot, _after(position, capacity)
        cursors[HELD, env] = min(held + 1, capacity)
        cursors[at.USED, env] = min(cursors[at.USED, env] + new_slots, slots)
        cursors[at.OPEN, env] = flags == 0
    return status


@lean_kernel
def _scatter(notes: np.ndarray, which: int, store: np.ndarray, values: np.ndarray) -> None:
    """Write one leaf to the rows that `_place` noted."""
    num_envs, width = notes.shape[1], store.shape[1]
    for env in range(num_envs):
        later = env + _ENVS_AHEAD
        if later < num_envs and notes[which, later] >= 0:
            prefetch_row(store, notes[which, later], width)
        if notes[which, env] >= 0:
            copy_row(store, notes[which, env], values, env, width)


@lean_kernel
def _pick(
    rows: np.ndarray, counter: np.ndarray, notes: np.ndarray, cursors: np.ndarray, capacity: int
) -> None:
    num_envs, ends, total = cursors.shape[1], notes[at.ENDS], 0
    for env in range(num_envs):
        ends[env] = total = total + cursors[HELD, env]
    for i in range(len(rows)):
        index = np.int64((mix(np.uint64(counter[0] + i) * STEP) >> np.uint64(1)) % np.uint64(total))
        env = min(int(index * (num_envs / total)), num_envs - 1)  # envs mostly hold about the same
        if not ends[env] - cursors[HELD, env] <= index < ends[env]:
            env, size = 0, num_envs
            while size > 1:
                half = size >> 1
                env += half * (ends[env + half - 1] <= index)
                size -= half
        rows[i] = env * capacity + _back(cursors[NEXT, env], ends[env] - index, capacity)
    counter[0] += len(rows)


@lean_kernel
def _expand(
    records: np.ndarray, slots: int, rows: np.ndarray, n_step: int, gamma: float,
    obs_rows: np.ndarray, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray,
    discount: np.ndarray, steps: np.ndarray,
) -> None:  # fmt: skip
    capacity, count = records.shape[1], len(rows)
    for i in range(count):
        if i + _WINDOWS_AHEAD < count:
            prefetch_row(records, rows[i + _WINDOWS_AHEAD], at.RECORD_BYTES)
        env = int((rows[i] + 0.5) * (1 / capacity))  # exact, and far quicker than a division
        position = rows[i] - env * capacity
        obs_rows[i] = env * slots + records[env, position, SLOT]
        total, weight, length = 0.0, 1.0, 0
        while True:
            total += weight * float(np.int32(records[env, position, REWARD]).view(np.float32))
            weight *= gamma
            length += 1
            flags = records[env, position, FLAGS]
            if length == n_step or not flags & at.CONTINUED:
                break
            position = _after(position, capacity)
        obs_rows[count + i] = env * slots + _after(records[env, position, SLOT], slots)
        reward[i], steps[i] = total, length
        terminated[i], truncated[i] = flags & at.TERMINATED != 0, flags & at.TRUNCATED != 0
        discount[i] = 0.0 if flags & at.TERMINATED else weight
