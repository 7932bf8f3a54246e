"""Stacks of frames, by indexing."""

import torch
from torch import Tensor


def push(
    ring: Tensor, rows: Tensor, frames: Tensor, started: Tensor | None, repeats: bool
) -> tuple[Tensor, Tensor]:
    """See the contract."""
    older, blank = rows[:, 1:], len(ring) - 1
    newest = (rows[:, -1:] + blank // (rows.shape[1] + 1)) % blank
    if started is not None:
        older = torch.where(started[:, None], newest if repeats else blank, older)
    moved = torch.cat([older, newest], 1)
    ring[newest[:, 0]] = frames.detach()
    stacks = ring[moved]
    if frames.requires_grad:  # the frames held are constants
        stacks[:, -1] = frames
    return stacks, moved
