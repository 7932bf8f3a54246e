"""The kernels that move or cover pixels: copies, windows, cutouts, flips and quarter turns."""

from functools import partial

import numpy as np

from vecprep._ops.numba.images.moves import (
    BLOCK,
    LINE,
    STRIP,
    Pixel,
    StageFunction,
    copy,
    copy_runs,
    copy_sample,
    fill,
    is_chosen,
    mask_runs,
    mirror_block,
    paint_block,
    read_pixel,
    transpose_block,
)
from vecprep._ops.numba.jit import inline, kernel
from vecprep._ops.numba.simd import prefetch
from vecprep._ops.stage import Stage


def function_of(stage: Stage, column: int) -> StageFunction:
    layout, size = stage.layout, stage.layout.pixel_bytes
    pixel = (0,) * size if size <= 4 else (0,)  # larger pixels need no shuffle
    if stage.kind == "copy":
        return _copy_samples
    if stage.kind == "flip":
        return partial(_flip, layout.planes * layout.height, layout.width, size, pixel, column)
    if stage.kind == "rotate":
        return partial(_rotate, layout.planes, layout.width, size, pixel, column)
    if stage.kind == "window":
        sign, pad, repeats_edge = stage.settings
        pixel = pixel if repeats_edge else (0,)  # one compiled kernel serves all fills of zeros
        sizes = (layout.planes, *layout.size, *stage.result.size, size)
        return partial(_slide, *sizes, pixel, sign, pad, repeats_edge, column)
    levels = np.array(stage.settings) if stage.settings else np.arange(256) / (255 / layout.white)
    palette = levels.astype(layout.dtype).view(np.uint8).reshape(len(levels), -1)
    shape = (layout.planes, *layout.size, layout.depth, layout.colors)
    return partial(_cover, *shape, palette, not stage.settings, column)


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


@kernel
def _cover(
    planes: int,
    height: int,
    width: int,
    depth: int,
    colors: int,
    palette: np.ndarray,
    is_random: bool,
    column: int,
    source: np.ndarray,
    target: np.ndarray,
    drawn: np.ndarray,
    chosen: np.ndarray,
) -> None:
    itemsize = palette.shape[1]
    size = depth * itemsize
    row = width * size
    for sample in range(len(source)):
        if not is_chosen(chosen, sample):
            continue
        copy_sample(source, target, sample)
        box_height, box_width = int(drawn[sample, column]), int(drawn[sample, column + 1])
        if box_height == 0:
            continue
        corner = int(drawn[sample, column + 2]) * row + int(drawn[sample, column + 3]) * size
        color = 0
        for plane in range(sample * planes, (sample + 1) * planes):
            first = plane * height * row + corner
            for channel in range(depth):  # paint the box's first row, and copy it to the others
                level = int(drawn[sample, column + 4 + color]) if is_random else color
                color = color + 1 if color + 1 < colors else 0
                for byte in range(itemsize):
                    at, value = first + channel * itemsize + byte, palette[level, byte]
                    for x in range(box_width):
                        fill(target, at + x * size, 1, value)
            copy_runs(target, first, 0, target, first + row, row, box_height - 1, box_width * size)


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
