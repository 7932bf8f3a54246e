"""Stacks of frames in one pass, as plain bytes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vecprep._ops.numba.jit import lean_kernel
from vecprep._ops.numba.rows import copy_row

_BYTE, _FLAG = np.dtype(np.uint8), np.dtype(np.bool_)


def push(
    ring: np.ndarray,
    rows: np.ndarray,
    frames: np.ndarray,
    started: np.ndarray | None,
    repeats: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """See the contract."""
    stacks, moved = np.empty(rows.shape + ring.shape[1:], ring.dtype), rows.copy()
    started = np.zeros(len(rows), _FLAG) if started is None else started
    memory = stacks.ravel().view(_BYTE), ring.ravel().view(_BYTE), frames.ravel().view(_BYTE)
    _push(*memory, moved, started, repeats, len(ring) - 1, ring[0].nbytes)
    return stacks, moved


def bind(ring: np.ndarray, rows: np.ndarray, repeats: bool, idles: bool) -> Callable[..., Any]:
    """Give `push` for all envs as one call that updates `rows`, or gives None for odd arguments.

    It takes frames, the step's two flags, and the envs that wait for a reset. Where `idles`, those
    start now, and the step's ends take their place. Otherwise the step's ends start.
    """
    shape, dtype, flags = (len(rows), *ring.shape[1:]), ring.dtype, (len(rows),)
    sizes, memory = rows.shape + shape[1:], ring.ravel().view(_BYTE)
    blank, width, is_typed = len(ring) - 1, ring[0].nbytes, dtype.isnative and dtype != np.float16

    def step(frames: Any, terminated: Any, truncated: Any, waiting: np.ndarray) -> Any:
        if not (
            type(frames) is type(terminated) is type(truncated) is np.ndarray
            and terminated.dtype is truncated.dtype is _FLAG
            and terminated.shape == flags == truncated.shape
            and frames.dtype is dtype
            and frames.shape == shape
            and is_typed
        ):
            return None
        stacks = np.empty(sizes, dtype)
        _step(
            stacks, memory, frames.ravel(), rows, terminated, truncated, waiting, idles, repeats,
            blank, width,
        )  # fmt: skip
        return stacks

    return step


@lean_kernel
def _push(
    stacks: np.ndarray, ring: np.ndarray, frames: np.ndarray, rows: np.ndarray,
    started: np.ndarray, repeats: bool, blank: int, width: int,
) -> None:  # fmt: skip
    count, size = rows.shape
    batch = blank // (size + 1)
    for env in range(count):
        newest = rows[env, size - 1] + batch
        if newest >= blank:
            newest -= blank
        for age in range(size):
            if age == size - 1 or (started[env] and repeats):
                rows[env, age] = newest
                copy_row(stacks, env * size + age, frames, env, width)
            else:
                rows[env, age] = row = blank if started[env] else rows[env, age + 1]
                copy_row(stacks, env * size + age, ring, row, width)
        copy_row(ring, newest, frames, env, width)


@lean_kernel
def _step(
    stacks: np.ndarray, ring: np.ndarray, frames: np.ndarray, rows: np.ndarray,
    terminated: np.ndarray, truncated: np.ndarray, waiting: np.ndarray, idles: bool,
    repeats: bool, blank: int, width: int,
) -> None:  # fmt: skip
    for env in range(0 if idles else len(waiting)):
        waiting[env] = terminated[env] or truncated[env]
    _push(stacks, ring, frames, rows, waiting, repeats, blank, width)
    for env in range(len(waiting)):
        waiting[env] = idles and (terminated[env] or truncated[env])
