"""The first-use trial of the kernel that stacks frames."""

import torch
from torch import Tensor

from vecprep._ops.frame_ring import FrameRing, Push


def push_trial(
    push: Push, device: torch.device, word: torch.dtype, size: int, words: int, repeats: bool,
    none_started: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Push a frame for each of two envs, and return all that was written."""
    numbers = torch.arange((2 * size + 5) * words, device=device).view(-1, words)
    memory, rows = (numbers % 97).to(word), torch.arange(2 * size + 2, device=device)
    ring = FrameRing(memory[2:], rows[2:].view(-1, 2).T.contiguous(), repeats)
    return *push(ring, memory[:2], None if none_started else rows[:2] > 0), memory
