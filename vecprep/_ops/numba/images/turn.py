"""Copies, flips and quarter turns."""

from functools import partial

import numpy as np

from vecprep._ops.numba.images.moves import (
    BLOCK,
    LINE,
    Pixel,
    copy_sample,
    is_chosen,
    mirror_block,
    pixel_of,
    transpose_block,
)
from vecprep._ops.numba.images.runs import copy_runs
from vecprep._ops.numba.images.stages import StageFunction
from vecprep._ops.numba.jit import inline, kernel
from vecprep._ops.numba.simd import prefetch
from vecprep._ops.stage import Stage


def copy(stage: Stage, column: int) -> StageFunction:
    return _copy_samples


def flip(stage: Stage, column: int) -> StageFunction:
    layout = stage.layout
    rows = layout.planes * layout.height
    return partial(_flip, rows, layout.width, layout.pixel_bytes, pixel_of(layout), column)


def rotate(stage: Stage, column: int) -> StageFunction:
    sizes = (stage.layout.planes, stage.layout.width, stage.layout.pixel_bytes)
    return partial(_rotate, *sizes, pixel_of(stage.layout), column)


@kernel
def _copy_samples(
    source: np.ndarray, target: np.ndarray, drawn: np.ndarray, chosen: np.ndarray
) -> None:
    for sample in range(len(source)):
        if is_chosen(chosen, sample):
            copy_sample(source, target, sample)


@kernel
def _flip(
    rows: int,
    width: int,
    size: int,
    pixel: Pixel,
    column: int,
    source: np.ndarray,
    target: np.ndarray,
    drawn: np.ndarray,
    chosen: np.ndarray,
) -> None:
    for sample in range(len(source)):
        if not is_chosen(chosen, sample):
            continue
        if drawn[sample, column]:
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
    drawn: np.ndarray,
    chosen: np.ndarray,
) -> None:
    row = side * size
    for sample in range(len(source)):
        if not is_chosen(chosen, sample):
            continue
        turns, first = int(drawn[sample, column]), sample * source.shape[1]
        if turns == 0:
            copy_sample(source, target, sample)
        elif turns == 2:  # a plane read backwards
            _mirror(source, target, first, planes, side * side, size, pixel)
        else:  # a transposition that writes, or reads, the rows from the bottom up
            for plane in range(planes):
                top = first + plane * side * row
                bottom = top + (side - 1) * row
                start, at, stride = (top, bottom, row) if turns == 1 else (bottom, top, -row)
                _transpose(source, start, stride, target, at, -stride, side, size, pixel)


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
    source_stride: int,
    target: np.ndarray,
    at: int,
    target_stride: int,
    side: int,
    size: int,
    pixel: Pixel,
) -> None:
    if size != len(pixel) or side < BLOCK:
        for y in range(side):
            origin, destination = start + y * size, at + y * target_stride
            copy_runs(source, origin, source_stride, target, destination, size, side, size)
        return
    # The CPU does not prefetch down columns, so each block prefetches a share of the next plane.
    ahead = min(start, at) + side * side * size
    for down in range(0, side, BLOCK):
        y = min(down, side - BLOCK)  # the last block may overlap the one before
        for across in range(0, side, BLOCK):
            x = min(across, side - BLOCK)
            origin = start + x * source_stride + y * size
            destination = at + y * target_stride + x * size
            for _ in range(BLOCK * BLOCK * len(pixel) // LINE):
                prefetch(source, ahead, False)
                prefetch(target, ahead, True)
                ahead += LINE
            transpose_block(
                source, origin, source_stride, target, destination, target_stride, pixel
            )
