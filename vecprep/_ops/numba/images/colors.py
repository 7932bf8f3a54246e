"""The kernels that change colours: intensity, grayscale, jitter and convolution."""

from functools import partial
from typing import Any

import numpy as np

from vecprep._ops.numba.images.moves import (
    EVERY_SAMPLE,
    StageFunction,
    copy_sample,
    fill,
    is_chosen,
)
from vecprep._ops.numba.images.rgb import absolute, frame_start, load_rgb, luma, store_rgb
from vecprep._ops.numba.jit import inline, kernel
from vecprep._ops.numba.simd import (
    HAS_WIDE_REGISTERS,
    LANES,
    cast,
    clip,
    load,
    prefetch,
    store,
    total,
    where,
)
from vecprep._ops.stage import Stage

_SUM_PIXELS = 64 * LANES  # few enough for a float32 sum
# Rows that are convolved at once share each weight, but their sums must stay in registers.
_ROWS = 4 if HAS_WIDE_REGISTERS else 1
_BAND = 16  # rows held as float32, few enough for the first-level cache


def function_of(stage: Stage, column: int) -> StageFunction:
    layout = stage.layout
    rgb_frames = (layout.planes * layout.depth // 3, *layout.size, layout.depth)
    if stage.kind == "intensity":
        function = partial(_multiply, column)
    elif stage.kind == "grayscale":
        function = partial(_turn_gray, *rgb_frames, column)
    elif stage.kind == "jitter":
        function = partial(_jitter, layout.white, *rgb_frames, column)
    else:
        function = partial(_convolve, layout.white, (0,) * stage.settings[0], *rgb_frames, column)

    def on_floats(source: np.ndarray, target: np.ndarray, drawn: np.ndarray, chosen: Any) -> None:
        source, target = source.view(layout.dtype), target.view(layout.dtype)
        if layout.itemsize > 2:
            function(source, target, drawn, chosen)
            return
        wide, result = np.empty((2, 1, source.shape[1]), np.float32)  # Numba has no float16
        for sample in range(len(source)):
            if is_chosen(chosen, sample):
                wide[0] = source[sample]
                function(wide, result, drawn[sample : sample + 1], EVERY_SAMPLE)
                target[sample] = result[0]

    return function if layout.dtype == "uint8" else on_floats


@kernel
def _multiply(
    column: int, source: np.ndarray, target: np.ndarray, drawn: np.ndarray, chosen: np.ndarray
) -> None:
    size = source.shape[1]
    for sample in range(len(source)):
        if not is_chosen(chosen, sample):
            continue
        factor, stop = drawn[sample, column], (sample + 1) * size
        whole = stop - size % LANES
        for at in range(sample * size, whole, LANES):  # a constant count leaves no branch
            _multiply_block(source, target, at, LANES, factor)
        _multiply_block(source, target, whole, stop - whole, factor)


@inline
def _multiply_block(
    source: np.ndarray, target: np.ndarray, at: int, count: int, factor: Any
) -> None:
    values = load(source, at, count)
    if source.itemsize == 1:  # float32 has no fractions from 2^23 on, so the sum rounds
        levels = clip(cast(values, np.float32) * factor, 0, 255) + 2**23 - 2**23
        store(target, at, count, cast(levels, np.int32))
    else:
        store(target, at, count, values * factor)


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


# A shift of hue keeps a pixel's largest and smallest channel, and so its chroma, their difference.
# On a circle of six chromas, red, green and blue sit at 0, 2 and 4. A channel is at its largest
# within one chroma of the pixel's angle, and falls to its smallest over the next. Measuring angles
# in chromas takes no division, so greys need no special case and gradients stay finite.


@inline
def _hue_offset(shift: Any, channel: Any) -> Any:
    """Return what to add to an angle so that the channel sits at -3 and 3."""
    return (6 * shift - 2 * channel + 2) % 6 - 5


@inline
def _shift_hue(red: Any, green: Any, blue: Any, offsets: tuple[Any, Any, Any]) -> Any:
    most, least = where(red > green, red, green), where(red < green, red, green)
    most, least = where(most > blue, most, blue), where(least < blue, least, blue)
    chroma = most - least
    angle = where(green == most, blue - red + chroma * 2, red - green + chroma * 4)
    angle = where(red == most, green - blue, angle)
    peak, half = most + chroma, chroma * 3
    return (
        clip(peak - absolute(absolute(angle + chroma * offsets[0]) - half), least, most),
        clip(peak - absolute(absolute(angle + chroma * offsets[1]) - half), least, most),
        clip(peak - absolute(absolute(angle + chroma * offsets[2]) - half), least, most),
    )


@inline
def _scale(rgb: Any, factor: Any, offset: Any, white: Any) -> Any:
    return (
        clip(rgb[0] * factor + offset, 0, white),
        clip(rgb[1] * factor + offset, 0, white),
        clip(rgb[2] * factor + offset, 0, white),
    )


@kernel
def _jitter(
    full: float,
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
    area, white, zero = height * width, np.float32(full), cast(0, np.float32)
    for sample in range(len(source)):
        if not is_chosen(chosen, sample):
            continue
        brightness, contrast = drawn[sample, column], drawn[sample, column + 1]
        saturation, hue = drawn[sample, column + 2], drawn[sample, column + 3]
        offsets = (_hue_offset(hue, 0), _hue_offset(hue, 1), _hue_offset(hue, 2))
        for frame in range(sample * frames, (sample + 1) * frames):
            first, gray_sum = frame_start(frame, depth, area), 0.0
            for begin in range(0, area, _SUM_PIXELS):
                reds = greens = blues = zero
                for pixel in range(begin, min(begin + _SUM_PIXELS, area), LANES):
                    rgb = load_rgb(source, first + pixel * depth, depth, area, area - pixel)
                    red, green, blue = _scale(rgb, brightness, zero, white)
                    reds, greens, blues = reds + red, greens + green, blues + blue
                gray_sum += total(luma(reds, greens, blues))
            toward_mean = cast((1 - contrast) * gray_sum / area, np.float32)
            for pixel in range(0, area, LANES):
                at = first + pixel * depth
                rgb = load_rgb(source, at, depth, area, area - pixel)
                rgb = _scale(_scale(rgb, brightness, zero, white), contrast, toward_mean, white)
                toward_gray = luma(rgb[0], rgb[1], rgb[2]) * (1 - saturation)
                red, green, blue = _scale(rgb, saturation, toward_gray, white)
                rgb = _shift_hue(red, green, blue, offsets)
                store_rgb(target, at, depth, area, area - pixel, rgb)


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
                if _ROWS > 1:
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
