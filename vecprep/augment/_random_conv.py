"""RandomConv: a convolution with random weights."""

import contextlib
import sys
from functools import partial
from typing import Any

import numpy as np

from vecprep._batch.checks import check_int
from vecprep._ops.numba.jit import inline, kernel
from vecprep._ops.numba.simd import LANES, cast, load, store
from vecprep.augment._color import ColorTransform
from vecprep.augment._draws import Field
from vecprep.augment._layout import ChannelAxis, Layout
from vecprep.augment._moves import fill, is_chosen
from vecprep.augment._rgb import clip, frame_start, load_rgb, store_rgb

_ROWS = 4  # taken at once: 12 sums keep the multipliers busy, and share each weight
_BAND = 16  # rows held as float32, few enough for the first-level cache


class RandomConv(ColorTransform):
    """Pass each image through a random convolution, which changes colours and textures.

        result = clip(grey + weights * (image - grey)),  where grey is half of full intensity

    Working around mid-grey keeps the result in the images' range, where plain zero-mean weights
    would turn half of the channels black. Beyond the border the image is mid-grey. The parameter
    `weights` is `[sample, out, in, row, column]`, as `torch.nn.Conv2d` orders it, and uniform
    within `1 / kernel_size` of zero: Glorot's initialisation. Float images are taken as 0 to 1.

    Args:
        kernel_size: The side of the kernel, an odd number.
        channel_axis: See `Transform`.
        seed: Repeats the draws.

    Examples:
        >>> invert = {"weights": -np.eye(3).reshape(1, 3, 3, 1, 1)}
        >>> RandomConv(1, channel_axis=-1).apply(np.array([[[[0, 55, 255]]]], np.uint8), invert)
        array([[[[255, 200,   0]]]], dtype=uint8)
    """

    _cost = 8

    def __init__(
        self, kernel_size: int = 3, *, channel_axis: ChannelAxis = "auto", seed: int | None = None
    ) -> None:
        super().__init__(channel_axis=channel_axis, seed=seed)
        self.kernel_size = check_int("kernel_size", kernel_size, 1)
        if self.kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, got {kernel_size}")

    def _fields(self, layout: Layout) -> list[Field]:
        side = self.kernel_size
        return [Field("weights", -1 / side, 1 / side, "float32", (3, 3, side, side))]

    def _kernel(self, layout: Layout) -> Any:
        return partial(_convolve, layout.white, (0,) * self.kernel_size)

    def _recolor(self, frames: Any, table: Any, white: float) -> Any:
        torch, side, count = sys.modules["torch"], self.kernel_size, frames.shape[0]
        groups = (frames - white / 2).transpose(0, 1).flatten(1, 2)  # a group for each sample
        weights = table.reshape(count * 3, 3, side, side)
        kind = frames.device.type
        # Autocast's 8 bits of precision would cost several grey levels.
        with contextlib.nullcontext() if kind == "meta" else torch.autocast(kind, enabled=False):
            groups = torch.nn.functional.conv2d(groups, weights, padding=side // 2, groups=count)
        return (groups + white / 2).clamp(0, white).unflatten(1, (count, 3)).transpose(0, 1)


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
    table: np.ndarray,
    chosen: np.ndarray,
) -> None:
    """`taps` gives the kernel's side as its length, which the compiler then knows."""
    side, area, white = len(taps), height * width, np.float32(full)
    gray = cast(full / 2, np.float32)
    # A band holds rows less mid-grey, as [row, channel, x], with a border of zeros.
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
                        sums = _sum_taps(memory, corner, line, table, sample, column, taps, gray)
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
    table: np.ndarray,
    sample: int,
    column: int,
    taps: tuple[int, ...],
    gray: Any,
) -> Any:
    """Give the RGB sums of `_ROWS` rows of `LANES` pixels."""
    side = len(taps)
    first = second = third = fourth = (gray, gray, gray)
    for channel in range(3):
        for y in range(side):
            for x in range(side):
                tap = np.uintp(column + (channel * side + y) * side + x)  # unsigned: no wrapping
                step = np.uintp(3 * side * side)
                weights = (
                    table[sample, tap],
                    table[sample, tap + step],
                    table[sample, tap + step + step],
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
