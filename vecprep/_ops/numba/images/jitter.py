"""Brightness, contrast, saturation and hue."""

from typing import Any

import numpy as np

from vecprep._ops.numba.images.moves import is_chosen
from vecprep._ops.numba.images.rgb import absolute, frame_start, load_rgb, luma, store_rgb
from vecprep._ops.numba.images.stages import StageFunction, on_frames
from vecprep._ops.numba.jit import inline, kernel
from vecprep._ops.numba.simd import LANES, cast, clip, total, where
from vecprep._ops.stage import Stage

_SUM_PIXELS = 64 * LANES  # few enough for a float32 sum


def jitter(stage: Stage, column: int) -> StageFunction:
    return on_frames(stage.layout, column, _jitter, stage.layout.white)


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
