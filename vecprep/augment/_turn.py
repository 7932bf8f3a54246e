"""Flip and Rotate90: the symmetries of a square."""

import sys
from functools import partial
from typing import Any

import numpy as np

from vecprep._batch.checks import check_float
from vecprep._ops.numba.jit import inline, kernel
from vecprep._ops.numba.simd import prefetch
from vecprep.augment._draws import Field, flag
from vecprep.augment._host import Step
from vecprep.augment._layout import ChannelAxis, Layout
from vecprep.augment._moves import (
    BLOCK,
    LINE,
    Pixel,
    copy_sample,
    is_chosen,
    mirror_block,
    pixel_of,
    transpose_block,
)
from vecprep.augment._runs import copy_runs
from vecprep.augment._transform import Transform


class Flip(Transform):
    """Mirror images left to right. The parameter `flip` says which.

    Args:
        p: The probability that a sample is mirrored.
        channel_axis: See `Transform`.
        seed: Repeats the draws.

    Examples:
        >>> Flip(1.0)(np.array([[[1, 2, 3]]]))
        array([[[3, 2, 1]]])
    """

    def __init__(
        self, p: float = 0.5, *, channel_axis: ChannelAxis = "auto", seed: int | None = None
    ) -> None:
        super().__init__(channel_axis=channel_axis, seed=seed)
        self.p = check_float("p", p, 0, 1)

    def _fields(self, layout: Layout) -> list[Field]:
        return [flag("flip", self.p)]

    def _host(self, layout: Layout, column: int) -> Step:
        rows = layout.planes * layout.height
        return partial(_flip, rows, layout.width, layout.pixel_bytes, pixel_of(layout), column)

    def _device(self, images: Any, table: Any, layout: Layout) -> Any:
        return _where(table != 0, images.flip(3), images)


class Rotate90(Transform):
    """Turn square images anticlockwise by 0, 1, 2 or 3 quarters, the parameter `turns`.

    Args:
        channel_axis: See `Transform`.
        seed: Repeats the draws.

    Examples:
        >>> Rotate90().apply(np.array([[[1, 2], [3, 4]]]), {"turns": [1]})
        array([[[2, 4],
                [1, 3]]])
    """

    def _result(self, layout: Layout) -> Layout:
        if layout.height != layout.width:
            raise ValueError(
                f"Rotate90 needs square images, got {layout.height} x {layout.width}: pass "
                f"Compose(Translate({max(layout.size)}), Rotate90()), or crop them first"
            )
        return layout

    def _fields(self, layout: Layout) -> list[Field]:
        return [Field("turns", 0, 3)]

    def _host(self, layout: Layout, column: int) -> Step:
        sizes = (layout.planes, layout.width, layout.pixel_bytes)
        return partial(_rotate, *sizes, pixel_of(layout), column)

    def _device(self, images: Any, table: Any, layout: Layout) -> Any:
        images = _where(table % 2 == 1, images.rot90(1, (2, 3)), images)
        return _where(table >= 2, images.flip(2, 3), images)


def _where(flags: Any, changed: Any, images: Any) -> Any:
    return sys.modules["torch"].where(flags.reshape(-1, 1, 1, 1, 1), changed, images)


@kernel
def _flip(
    rows: int,
    width: int,
    size: int,
    pixel: Pixel,
    column: int,
    source: np.ndarray,
    target: np.ndarray,
    table: np.ndarray,
    chosen: np.ndarray,
) -> None:
    for sample in range(len(source)):
        if not is_chosen(chosen, sample):
            continue
        if table[sample, column]:
            _mirror(source, target, sample * source.shape[1], rows, width, size, pixel)
        else:
            copy_sample(source, target, sample)


@kernel
def _rotate(
    planes: int,
    side: int,
    size: int,
    pixel: Pixel,
    column: int,
    source: np.ndarray,
    target: np.ndarray,
    table: np.ndarray,
    chosen: np.ndarray,
) -> None:
    row = side * size
    for sample in range(len(source)):
        if not is_chosen(chosen, sample):
            continue
        turns, first = int(table[sample, column]), sample * source.shape[1]
        if turns == 0:
            copy_sample(source, target, sample)
        elif turns == 2:  # a plane read backwards
            _mirror(source, target, first, planes, side * side, size, pixel)
        else:  # a transposition that writes, or reads, the rows from the bottom up
            for plane in range(planes):
                top = first + plane * side * row
                bottom = top + (side - 1) * row
                start, at, step = (top, bottom, row) if turns == 1 else (bottom, top, -row)
                _transpose(source, start, step, target, at, -step, side, size, pixel)


@inline
def _mirror(
    source: np.ndarray,
    target: np.ndarray,
    first: int,
    rows: int,
    width: int,
    size: int,
    pixel: Pixel,
) -> None:
    row, block = width * size, 2 * BLOCK * len(pixel)
    if size != len(pixel) or row < block:
        for y in range(rows):
            at = first + y * row
            copy_runs(source, at + row - size, -size, target, at, size, width, size)
        return
    last = row - block
    for y in range(rows):
        at, x = first + y * row, 0
        while x < last:
            mirror_block(source, at + last - x, target, at + x, pixel)
            x += block
        mirror_block(source, at, target, at + last, pixel)  # may overlap the one before


@inline
def _transpose(
    source: np.ndarray,
    start: int,
    source_step: int,
    target: np.ndarray,
    at: int,
    target_step: int,
    side: int,
    size: int,
    pixel: Pixel,
) -> None:
    if size != len(pixel) or side < BLOCK:
        for y in range(side):
            origin, destination = start + y * size, at + y * target_step
            copy_runs(source, origin, source_step, target, destination, size, side, size)
        return
    # The processor foresees no walk down columns, so each block asks for a share of the next plane.
    ahead = min(start, at) + side * side * size
    for down in range(0, side, BLOCK):
        y = min(down, side - BLOCK)  # the last block may overlap the one before
        for across in range(0, side, BLOCK):
            x = min(across, side - BLOCK)
            origin = start + x * source_step + y * size
            destination = at + y * target_step + x * size
            for _ in range(BLOCK * BLOCK * len(pixel) // LINE):
                prefetch(source, ahead, False)
                prefetch(target, ahead, True)
                ahead += LINE
            transpose_block(source, origin, source_step, target, destination, target_step, pixel)
