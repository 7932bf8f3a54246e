"""Grayscale: frames that lose their colour."""

import sys
from typing import Any

import numpy as np

from vecprep._batch.checks import check_float
from vecprep._ops.numba.jit import inline, kernel
from vecprep._ops.numba.simd import LANES, prefetch
from vecprep.augment._color import ColorTransform
from vecprep.augment._draws import Field, flag
from vecprep.augment._layout import ChannelAxis, Layout
from vecprep.augment._moves import copy_sample, is_chosen
from vecprep.augment._rgb import frame_start, load_rgb, luma, store_rgb


class Grayscale(ColorTransform):
    """Set all three channels to `0.2125 R + 0.7154 G + 0.0721 B`; the parameter `gray` says where.

    Args:
        p: The probability that a sample turns grey.
        channel_axis: See `Transform`.
        seed: Repeats the draws.

    Examples:
        >>> Grayscale(1.0, channel_axis=-1)(np.array([[[[255, 0, 0]]]], np.uint8))
        array([[[[54, 54, 54]]]], dtype=uint8)
    """

    _works_in_place = True

    def __init__(
        self, p: float = 0.5, *, channel_axis: ChannelAxis = "auto", seed: int | None = None
    ) -> None:
        super().__init__(channel_axis=channel_axis, seed=seed)
        self.p = check_float("p", p, 0, 1)

    def _fields(self, layout: Layout) -> list[Field]:
        return [flag("gray", self.p)]

    def _value_range(self, low: float, high: float, layout: Layout) -> tuple[float, float]:
        return low, high

    def _kernel(self, layout: Layout) -> Any:
        return _turn_gray

    def _recolor(self, frames: Any, table: Any, white: float) -> Any:
        gray = luma(*frames.split(1, 2))
        return sys.modules["torch"].where(table.reshape(-1, 1, 1, 1, 1) != 0, gray, frames)


@kernel
def _turn_gray(
    frames: int,
    height: int,
    width: int,
    depth: int,
    column: int,
    source: np.ndarray,
    target: np.ndarray,
    table: np.ndarray,
    chosen: np.ndarray,
) -> None:
    area = height * width
    for sample in range(len(source)):
        if not is_chosen(chosen, sample):
            continue
        if not table[sample, column]:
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
