"""The tiling and the index arithmetic that replay's kernels share."""

# mypy: allow-untyped-defs

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from vecprep._ops.columns import Column

_TILE_BYTES, _SCATTERED_TILE, _MAX_ROWS = 4096, 512, 128


def tiling(*groups: Sequence[Column]) -> tuple[Any, ...]:
    """Return the rows that a program takes, and each group's widths, lanes, frames and runs.

    Those have an entry for each column: the elements in a frame, how many of them a program moves
    at a time, the frames in a stack, and the elements that lie together between other frames.
    """

    def measure(values: Any, stack: Any) -> tuple[int, int, int, int, int]:
        width, runs = math.prod(values.shape[1:]), stack.runs(values.shape[1:])
        tile = _TILE_BYTES // values.itemsize if runs == 1 else _SCATTERED_TILE
        lanes = min(1 << (max(width, 1) - 1).bit_length(), tile)
        return width, lanes, stack.frames, width // runs, tile

    measured = [[measure(*column) for column in group] for group in groups]
    rows = min(_MAX_ROWS, *(tile // lanes for group in measured for _, lanes, *_, tile in group))
    by_group = (list(zip(*group, strict=True))[:4] for group in measured)
    return rows, *(tuple(map(tl.constexpr, sizes)) for group in by_group for sizes in group)


@triton.jit
def in_stack(row, frame, lane, WIDTH: tl.constexpr, FRAMES: tl.constexpr, RUN: tl.constexpr):
    """Return where some elements of one frame lie in a batch of stacks, as [row, lane]."""
    if RUN == WIDTH:
        within = frame * WIDTH + lane
    else:
        within = (lane // RUN * FRAMES + frame) * RUN + lane % RUN
    return row[:, None] * (FRAMES * WIDTH) + within


@triton.jit
def back(index, distance, size):
    """Go back in a ring, by at most its size."""
    return tl.where(index >= distance, index - distance, index - distance + size)


@triton.jit
def block_of(program, SIZE: tl.constexpr):
    """Return a program's share of a range, in int64."""
    return program.to(tl.int64) * SIZE + tl.arange(0, SIZE)
