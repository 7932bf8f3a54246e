"""Grayscale and intensity."""

from functools import partial

import numpy as np

from vecprep._ops.numba.images.moves import copy_sample, is_chosen
from vecprep._ops.numba.images.rgb import frame_start, load_rgb, luma, store_rgb
from vecprep._ops.numba.images.stages import StageFunction, on_frames, on_numbers
from vecprep._ops.numba.jit import inline, kernel
from vecprep._ops.numba.simd import LANES, cast, clip, load, prefetch, store
from vecprep._ops.stage import Stage


def grayscale(stage: Stage, column: int) -> StageFunction:
    return on_frames(stage.layout, column, _turn_gray)


def intensity(stage: Stage, column: int) -> StageFunction:
    return on_numbers(stage.layout, partial(_multiply, column))


@kernel
def _multiply(
    column: int, source: np.ndarray, target: np.ndarray, drawn: np.ndarray, chosen: np.ndarray
) -> None:
    size = source.shape[1]
    for sample in range(len(source)):
        if not is_chosen(chosen, sample):
            continue
        factor, stop = drawn[sample, column], (sample + 1) * size
        for at in range(sample * size, stop, LANES):
            values = load(source, at, stop - at)
            if source.itemsize == 1:  # float32 has no fractions from 2^23 on, so the sum rounds
                levels = clip(cast(values, np.float32) * factor, 0, 255) + 2**23 - 2**23
                store(target, at, stop - at, cast(levels, np.int32))
            else:
                store(target, at, stop - at, values * factor)


@kernel
def _turn_gray(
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
    area = height * width
    for sample in range(len(source)):
        if not is_chosen(chosen, sample):
            continue
        if not drawn[sample, column]:
            copy_sample(source, target, sample)
            continue
        for frame in range(sample * frames, (sample + 1) * frames):
            first, done = frame_start(frame, depth, area), 0
            # Constant arguments take the choice of layout out of the loop, which is only a few
            # instructions long.
            if depth == 3 or depth == 1:
                done = area - area % LANES
            if depth == 3:
                for at in range(first, first + 3 * done, 3 * LANES):
                    _gray_block(source, target, at, 3, area, LANES)
            else:
                for at in range(first, first + done, LANES):
                    _gray_block(source, target, at, 1, area, LANES)
            for pixel in range(done, area, LANES):
                _gray_block(source, target, first + pixel * depth, depth, area, area - pixel)


@inline
def _gray_block(
    source: np.ndarray, target: np.ndarray, at: int, depth: int, area: int, count: int
) -> None:
    for channel in range(3 if depth == 1 else 1):
        prefetch(source, at + (3 + channel) * area, False)
    red, green, blue = load_rgb(source, at, depth, area, count)
    gray = luma(red, green, blue)
    store_rgb(target, at, depth, area, count, (gray, gray, gray))
