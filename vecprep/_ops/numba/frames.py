"""Stacks of frames in one pass, as plain bytes."""

import sys
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, is_tensor
from vecprep._ops.binding import BoundStep
from vecprep._ops.frame_ring import FrameRing, FrameState, FrameSteps, steps_from
from vecprep._ops.numba.direct import bind_kernel, matcher
from vecprep._ops.numba.jit import lean_kernel
from vecprep._ops.numba.rows import copy_row

_BYTE, _FLAG = np.dtype(np.uint8), np.dtype(np.bool_)


def bind(state: FrameState, example: tuple[Any, ...]) -> FrameSteps:
    steps = steps_from(_push_leaf, _as_array, state, example)
    if len(example) == 3 and all(type(x) is np.ndarray for x in example):
        frames, terminated, truncated = example
        is_readable = frames.dtype.isnative and frames.dtype != np.float16  # by Numba
        autoresets = state.resets_next_step or state.resets_same_step
        if autoresets and is_readable and terminated.dtype == truncated.dtype == _FLAG:
            return steps._replace(step=_one_kernel_step(state, example))
    return steps


def _as_array(values: Array) -> np.ndarray:
    if not is_tensor(values):
        return values
    torch = sys.modules["torch"]  # NumPy has no bfloat16, and only the bytes matter here
    return (values.view(torch.int16) if values.dtype is torch.bfloat16 else values).numpy()


def _push_leaf(ring: FrameRing, frames: np.ndarray, started: Any) -> tuple[np.ndarray, np.ndarray]:
    held, rows = ring.frames, ring.rows.copy()
    stacks = np.empty(rows.shape + held.shape[1:], held.dtype)
    started = np.zeros(len(rows), _FLAG) if started is None else started
    memory = stacks.ravel().view(_BYTE), held.ravel().view(_BYTE), frames.ravel().view(_BYTE)
    _push(*memory, rows, started, ring.repeats, len(held) - 1, held[0].nbytes)
    return stacks, rows


def _one_kernel_step(state: FrameState, example: tuple[Any, ...]) -> BoundStep:
    """Return the step of a plain array. Ctrl-C cannot split one kernel, so it needs no commit."""
    (held, rows, repeats), needs_reset = state.rings[""], state.needs_reset
    shape, dtype, accepts = rows.shape + held.shape[1:], held.dtype, matcher(*example)
    ring = held.ravel().view(_BYTE), rows, repeats, len(held) - 1, held[0].nbytes
    arrays = np.empty(shape, dtype), example[0].ravel(), *example[1:], needs_reset.write()
    kernel = bind_kernel(_step, (*ring, state.resets_next_step), arrays)

    def step(frames: Any, terminated: Any, truncated: Any) -> Any:
        # The first test is one that torch.compile can trace.
        if type(frames) is not np.ndarray or not accepts((frames, terminated, truncated)):
            return None
        stacks = np.empty(shape, dtype)
        kernel(stacks, frames.ravel(), terminated, truncated, needs_reset.write())
        return stacks

    return step


@lean_kernel
def _push(
    stacks: np.ndarray, ring: np.ndarray, frames: np.ndarray, rows: np.ndarray,
    started: np.ndarray, repeats: bool, padding: int, width: int,
) -> None:  # fmt: skip
    count, size = rows.shape
    batch = padding // (size + 1)
    for env in range(count):
        newest = rows[env, size - 1] + batch
        if newest >= padding:
            newest -= padding
        for age in range(size):
            if age == size - 1 or (started[env] and repeats):
                rows[env, age] = newest
                copy_row(stacks, env * size + age, frames, env, width)
            else:
                rows[env, age] = row = padding if started[env] else rows[env, age + 1]
                copy_row(stacks, env * size + age, ring, row, width)
        copy_row(ring, newest, frames, env, width)


@lean_kernel
def _step(
    ring: np.ndarray, rows: np.ndarray, repeats: bool, padding: int, width: int,
    resets_next_step: bool, stacks: np.ndarray, frames: np.ndarray, terminated: np.ndarray,
    truncated: np.ndarray, needs_reset: np.ndarray,
) -> None:  # fmt: skip
    # Under SAME_STEP the envs that ended start now, and `needs_reset` is scratch space for them.
    for env in range(0 if resets_next_step else len(needs_reset)):
        needs_reset[env] = terminated[env] or truncated[env]
    _push(stacks, ring, frames, rows, needs_reset, repeats, padding, width)
    for env in range(len(needs_reset)):
        needs_reset[env] = resets_next_step and (terminated[env] or truncated[env])
