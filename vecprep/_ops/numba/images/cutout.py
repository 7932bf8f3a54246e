"""Cutout: covering a box with one colour."""

from functools import partial

import numpy as np

from vecprep._ops.numba.images.moves import copy_sample, fill, is_chosen
from vecprep._ops.numba.images.runs import copy_runs
from vecprep._ops.numba.images.stages import StageFunction
from vecprep._ops.numba.jit import kernel
from vecprep._ops.stage import Stage


def cutout(stage: Stage, column: int) -> StageFunction:
    layout, fixed = stage.layout, stage.settings
    levels = np.array(fixed) if fixed else np.arange(256) / (255 / layout.white)
    palette = levels.astype(layout.dtype).view(np.uint8).reshape(len(levels), -1)
    sizes = (layout.planes, *layout.size, layout.depth, layout.colors)
    return partial(_cover, *sizes, palette, not fixed, column)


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
