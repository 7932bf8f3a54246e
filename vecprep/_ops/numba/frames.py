"""Stacks of frames in one pass, as plain bytes."""

import sys
from typing import Any

import numpy as np

from vecprep._arrays.backend import Array, is_tensor
from vecprep._ops.binding import BoundStep
from vecprep._ops.frame_ring import FrameRing, FrameState, FrameSteps, steps_from
from vecprep._ops.numba.jit import lean_kernel
from vecprep._ops.numba.rows import copy_row

_BYTE, _FLAG = np.dtype(np.uint8), np.dtype(np.bool_)


def bind(state: FrameState, example: tuple[Any, ...]) -> FrameSteps:
    steps = steps_from(_push_leaf, _as_array, state, example)
    if type(example[0]) is np.ndarray:
        autoresets, dtype = state.resets_next_step or state.resets_same_step, example[0].dtype
        if autoresets and dtype.isnative and dtype != np.float16:  # dtypes that Numba has
            return steps._replace(step=_one_kernel_step(state, steps.step))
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


def _one_kernel_step(state: FrameState, otherwise: BoundStep) -> BoundStep:
    """Return the step of a plain array. Ctrl-C cannot split one kernel, so it needs no commit."""
    (held, rows, repeats), needs_reset = state.rings[""], state.needs_reset
    shape, dtype, flags = (len(rows), *held.shape[1:]), held.dtype, (len(rows),)
    sizes, memory = rows.shape + shape[1:], held.ravel().view(_BYTE)
    padding, width, resets_next_step = len(held) - 1, held[0].nbytes, state.resets_next_step

    def step(frames: Any, terminated: Any, truncated: Any) -> Any:
        if not (
            type(frames) is type(terminated) is type(truncated) is np.ndarray
            and terminated.dtype is truncated.dtype is _FLAG
            and terminated.shape == flags == truncated.shape
            and frames.dtype is dtype
            and frames.shape == shape
        ):
            return otherwise(frames, terminated, truncated)
        stacks = np.empty(sizes, dtype)
        _step(
            stacks, memory, frames.ravel(), rows, terminated, truncated, needs_reset.write(),
            resets_next_step, repeats, padding, width,
        )  # fmt: skip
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
    stacks: np.ndarray, ring: np.ndarray, frames: np.ndarray, rows: np.ndarray,
    terminated: np.ndarray, truncated: np.ndarray, needs_reset: np.ndarray,
    resets_next_step: bool, repeats: bool, padding: int, width: int,
) -> None:  # fmt: skip
    # Under SAME_STEP the envs that ended start now, and `needs_reset` is scratch space for them.
    for env in range(0 if resets_next_step else len(needs_reset)):
        needs_reset[env] = terminated[env] or truncated[env]
    _push(stacks, ring, frames, rows, needs_reset, repeats, padding, width)
    for env in range(len(needs_reset)):
        needs_reset[env] = resets_next_step and (terminated[env] or truncated[env])
