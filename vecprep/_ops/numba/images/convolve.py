"""A convolution with each sample's own weights."""

from typing import Any

import numpy as np

from vecprep._ops.numba.images.moves import fill, is_chosen
from vecprep._ops.numba.images.rgb import frame_start, load_rgb, store_rgb
from vecprep._ops.numba.images.stages import StageFunction, on_frames
from vecprep._ops.numba.jit import inline, kernel
from vecprep._ops.numba.simd import LANES, cast, clip, load, store
from vecprep._ops.stage import Stage

_ROWS = 4  # taken at once: 12 sums keep the multipliers busy, and share each weight
_BAND = 16  # rows held as float32, few enough for the first-level cache


def convolve(stage: Stage, column: int) -> StageFunction:
    return on_frames(stage.layout, column, _convolve, stage.layout.white, (0,) * stage.settings[0])


@kernel
def _convolve(
    full: float,
    taps: tuple[int, ...],
    frames: int,
    height: int,
    width: int,
    depth: int,
    column: int,
    source: np.ndarray,
    target: np.ndarray,
    drawn: np.ndarray,
    chosen: np.ndarray,
) -> None:
    """`len(taps)` is the filter's side: a tuple's length is a constant to the compiler."""
    side, area, white = len(taps), height * width, np.float32(full)
    gray = cast(full / 2, np.float32)
    # `memory` holds a band of rows minus mid-grey, as [row, channel, x], padded with zeros.
    margin = (side // 2 + LANES - 1) // LANES * LANES
    line = (width + LANES - 1) // LANES * LANES + margin
    memory = np.zeros(3 * line * (_BAND + side - 1) + margin + LANES, np.float32)
    origin = margin + -(np.intp(memory.ctypes.data) // 4) % LANES  # rows start on cache lines
    for sample in range(len(source)):
        if not is_chosen(chosen, sample):
            continue
        for frame in range(sample * frames, (sample + 1) * frames):
            first = frame_start(frame, depth, area)
            for top in range(0, height, _BAND):
                rows = min(_BAND, height - top)
                for row in range(rows + side - 1):
                    y, at = top + row - side // 2, origin + 3 * line * row
                    if not 0 <= y < height:
                        fill(memory, at, 3 * line, 0)
                        continue
                    for x in range(0, width, LANES):
                        index = first + (y * width + x) * depth
                        red, green, blue = load_rgb(source, index, depth, area, width - x)
                        store(memory, at + x, width - x, red - gray)
                        store(memory, at + x + line, width - x, green - gray)
                        store(memory, at + x + 2 * line, width - x, blue - gray)
                for row in range(0, rows, _ROWS):
                    for x in range(0, width, LANES):
                        corner = origin + 3 * line * row + x - side // 2
                        sums = _sum_taps(memory, corner, line, drawn, sample, column, taps, gray)
                        for below in range(min(_ROWS, rows - row)):
                            red, green, blue = sums[below]
                            rgb = (clip(red, 0, white), clip(green, 0, white), clip(blue, 0, white))
                            index = first + ((top + row + below) * width + x) * depth
                            store_rgb(target, index, depth, area, width - x, rgb)


@inline
def _sum_taps(
    memory: np.ndarray,
    corner: int,
    line: int,
    drawn: np.ndarray,
    sample: int,
    column: int,
    taps: tuple[int, ...],
    gray: Any,
) -> Any:
    """Return the RGB sums of `_ROWS` rows of `LANES` pixels."""
    side = len(taps)
    first = second = third = fourth = (gray, gray, gray)
    for channel in range(3):
        for y in range(side):
            for x in range(side):
                tap = np.uintp(column + (channel * side + y) * side + x)  # unsigned: no wrapping
                stride = np.uintp(3 * side * side)
                weights = (
                    drawn[sample, tap],
                    drawn[sample, tap + stride],
                    drawn[sample, tap + stride + stride],
                )
                at = corner + (3 * y + channel) * line + x
                first = _add(first, load(memory, at, LANES), weights)
                second = _add(second, load(memory, at + 3 * line, LANES), weights)
                third = _add(third, load(memory, at + 6 * line, LANES), weights)
                fourth = _add(fourth, load(memory, at + 9 * line, LANES), weights)
    return (first, second, third, fourth)


@inline
def _add(sums: Any, values: Any, weights: Any) -> Any:
    return (
        sums[0] + values * weights[0],
        sums[1] + values * weights[1],
        sums[2] + values * weights[2],
    )
