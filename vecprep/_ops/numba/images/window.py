"""Crops and translations, both as a window on the padded image."""

from functools import partial

import numpy as np

from vecprep._ops.numba.images.moves import (
    BLOCK,
    BYTE,
    LINE,
    Pixel,
    copy,
    fill,
    is_chosen,
    paint_block,
    pixel_of,
    read_pixel,
)
from vecprep._ops.numba.images.runs import STRIP, copy_runs, mask_runs
from vecprep._ops.numba.images.stages import StageFunction
from vecprep._ops.numba.jit import inline, kernel
from vecprep._ops.stage import Stage


def window(stage: Stage, column: int) -> StageFunction:
    layout, (sign, pad, repeats_edge) = stage.layout, stage.settings
    pixel = pixel_of(layout) if repeats_edge else BYTE
    sizes = (layout.planes, *layout.size, *stage.result.size, layout.pixel_bytes)
    return partial(_slide, *sizes, pixel, sign, pad, repeats_edge, column)


@kernel
def _slide(
    planes: int,
    source_height: int,
    source_width: int,
    height: int,
    width: int,
    size: int,
    pixel: Pixel,
    sign: int,
    pad: int,
    repeats_edge: bool,
    column: int,
    source: np.ndarray,
    target: np.ndarray,
    drawn: np.ndarray,
    chosen: np.ndarray,
) -> None:
    source_row, row = source_width * size, width * size
    for sample in range(len(source)):
        if not is_chosen(chosen, sample):
            continue
        down = sign * int(drawn[sample, column]) - pad
        across = sign * int(drawn[sample, column + 1]) - pad
        if repeats_edge:  # further out, the window looks the same
            down = min(max(down, 1 - height), source_height - 1)
            across = min(max(across, 1 - width), source_width - 1)
        # The part of the window that lies on the image.
        top, bottom = max(0, -down), min(height, source_height - down)
        left, right = max(0, -across), min(width, source_width - across)
        rows, run = bottom - top, (right - left) * size
        if rows <= 0 or run <= 0:
            fill(target, sample * target.shape[1], target.shape[1], 0)
            continue
        for plane in range(sample * planes, (sample + 1) * planes):
            start = (plane * source_height + top + down) * source_row + (left + across) * size
            corner = plane * height * row
            first = corner + top * row
            if not repeats_edge:
                fill(target, corner, top * row, 0)
            origin, before, after = start - left * size, left * size, right * size
            if LINE <= row <= STRIP and 0 <= origin <= source.size - (rows - 1) * source_row - row:
                # Whole rows in one pass: what is read beside the image is masked out.
                mask_runs(source, origin, source_row, target, first, row, rows, row, before, after)
            elif row > STRIP and width == source_width:  # one long copy; clear what wraps around
                copy(source, start, target, first + before, (rows - 1) * row + run)
                for y in range(rows if run < row and not repeats_edge else 0):
                    fill(target, first + y * row + (0 if left else after), row - run, 0)
            else:
                if run < row and not repeats_edge:
                    fill(target, first, rows * row, 0)
                copy_runs(source, start, source_row, target, first + before, row, rows, run)
            last = first + (rows - 1) * row
            if repeats_edge:
                for side in range(2):
                    begin, end = (right, width) if side else (0, left)
                    edge = start + side * (run - size)
                    span = (width, begin, end)
                    _repeat_column(source, edge, source_row, target, first, rows, span, size, pixel)
                copy_runs(target, first, 0, target, corner, row, top, row)
                copy_runs(target, last, 0, target, last + row, row, height - bottom, row)
            else:
                fill(target, last + row, (height - bottom) * row, 0)


@inline
def _repeat_column(
    source: np.ndarray,
    edge: int,
    source_row: int,
    target: np.ndarray,
    first: int,
    rows: int,
    span: tuple[int, int, int],
    size: int,
    pixel: Pixel,
) -> None:
    width, begin, end = span
    row = width * size
    if width < BLOCK or size != len(pixel):
        for x in range(begin, end):
            copy_runs(source, edge, source_row, target, first + x * size, row, rows, size)
        return
    while begin < end:
        block = min(begin, width - BLOCK)
        stop = min(end - block, BLOCK)
        for y in range(rows):
            value = read_pixel(source, edge + y * source_row, pixel)
            paint_block(target, first + y * row + block * size, begin - block, stop, value, pixel)
        begin += BLOCK
