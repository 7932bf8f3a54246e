"""Stacks of frames, by indexing."""

from typing import Any

import torch
from torch import Tensor

from vecprep._arrays.backend import Array, to_tensor
from vecprep._ops.frame_ring import FrameRing, FrameState, FrameSteps, steps_from


def bind(state: FrameState, example: tuple[Any, ...]) -> FrameSteps:
    return steps_from(push, as_tensor, state, example)


def as_tensor(values: Array) -> Tensor:
    """Return a tensor as it is, and an array as integers, since torch lacks some NumPy dtypes."""
    if isinstance(values, Tensor):
        return values
    return to_tensor(values.view(f"i{values.itemsize}"), "cpu")


def push(ring: FrameRing, frames: Tensor, started: Tensor | None) -> tuple[Tensor, Tensor]:
    held, rows, repeats = ring
    older, padding = rows[:, 1:], len(held) - 1
    newest = (rows[:, -1:] + padding // (rows.shape[1] + 1)) % padding
    if started is not None:
        older = torch.where(started[:, None], newest if repeats else padding, older)
    new_rows = torch.cat([older, newest], 1)
    held[newest[:, 0]] = frames.detach()
    stacks = held[new_rows]
    if frames.requires_grad:  # the older frames are constants
        stacks[:, -1] = frames
    return stacks, new_rows
