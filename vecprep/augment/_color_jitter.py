"""ColorJitter: brightness, contrast, saturation and hue."""

import sys
from functools import partial
from typing import Any

import numpy as np

from vecprep._batch.checks import check_float
from vecprep._ops.numba.jit import inline, kernel
from vecprep._ops.numba.simd import LANES, cast, total, where
from vecprep.augment._color import ColorTransform
from vecprep.augment._draws import Field
from vecprep.augment._layout import ChannelAxis, Layout
from vecprep.augment._moves import is_chosen
from vecprep.augment._rgb import absolute, clip, frame_start, load_rgb, luma, store_rgb

_SUM_PIXELS = 64 * LANES  # few enough for a float32 sum


class ColorJitter(ColorTransform):
    """Change brightness, contrast, saturation and hue, in that order, clipping after each.

    With `grey` as `Grayscale` has it, and each frame's own mean:

        x = brightness x
        x = contrast x + (1 - contrast) mean(grey(x))
        x = saturation x + (1 - saturation) grey(x)
        x = x with `hue` turns added to its hue in HSV

    The four parameters have these names. Float images are taken as 0 to 1.

    Args:
        brightness: The factor is uniform from `max(0, 1 - brightness)` to `1 + brightness`.
        contrast: Likewise.
        saturation: Likewise.
        hue: The shift is uniform from `-hue` to `hue`. At 0.5, the most, any hue can result.
        channel_axis: See `Transform`.
        seed: Repeats the draws.

    Examples:
        >>> red = np.array([[[[200, 0, 0]]]], np.uint8)
        >>> params = {"brightness": [0.5], "contrast": [1], "saturation": [1], "hue": [1 / 3]}
        >>> ColorJitter(channel_axis=-1).apply(red, params)
        array([[[[  0, 100,   0]]]], dtype=uint8)
    """

    _cost = 8
    _works_in_place = True

    def __init__(
        self,
        brightness: float = 0.4,
        contrast: float = 0.4,
        saturation: float = 0.4,
        hue: float = 0.5,
        *,
        channel_axis: ChannelAxis = "auto",
        seed: int | None = None,
    ) -> None:
        super().__init__(channel_axis=channel_axis, seed=seed)
        self.brightness = check_float("brightness", brightness, 0)
        self.contrast = check_float("contrast", contrast, 0)
        self.saturation = check_float("saturation", saturation, 0)
        self.hue = check_float("hue", hue, 0, 0.5)

    def _fields(self, layout: Layout) -> list[Field]:
        spreads = {
            "brightness": self.brightness,
            "contrast": self.contrast,
            "saturation": self.saturation,
        }
        factors = [Field(name, max(0, 1 - by), 1 + by, "float32") for name, by in spreads.items()]
        return [*factors, Field("hue", -self.hue, self.hue, "float32")]

    def _kernel(self, layout: Layout) -> Any:
        return partial(_jitter, layout.white)

    def _recolor(self, frames: Any, table: Any, white: float) -> Any:
        torch = sys.modules["torch"]
        brightness, contrast, saturation, hue = table.reshape(-1, 4, 1, 1, 1).split(1, 1)
        frames = (frames * brightness).clamp(0, white)
        mean = luma(*frames.split(1, 2)).mean((3, 4), keepdim=True)
        frames = torch.lerp(mean, frames, contrast).clamp(0, white)
        frames = torch.lerp(luma(*frames.split(1, 2)), frames, saturation).clamp(0, white)

        red, green, blue = frames.split(1, 2)
        most, least = frames.amax(2, keepdim=True), frames.amin(2, keepdim=True)
        chroma = most - least
        angle = torch.where(green == most, blue - red + 2 * chroma, red - green + 4 * chroma)
        angle = torch.where(red == most, green - blue, angle)
        channels = torch.arange(3, device=frames.device).reshape(3, 1, 1)
        distance = ((angle + chroma * _hue_offset(hue, channels)).abs() - 3 * chroma).abs()
        return (most + chroma - distance).clamp(least, most)


# A shift of hue keeps a pixel's largest and smallest channel, and so its chroma, their difference.
# On a circle of six chromas, red, green and blue sit at 0, 2 and 4. A channel is at its largest
# within one chroma of the pixel's angle, and falls to its smallest over the next. Measuring angles
# in chromas takes no division, so greys need no special case and gradients stay finite.


@inline
def _hue_offset(shift: Any, channel: Any) -> Any:
    """Give what to add to an angle so that the channel sits at -3 and 3."""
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
    table: np.ndarray,
    chosen: np.ndarray,
) -> None:
    area, white, zero = height * width, np.float32(full), cast(0, np.float32)
    for sample in range(len(source)):
        if not is_chosen(chosen, sample):
            continue
        brightness, contrast = table[sample, column], table[sample, column + 1]
        saturation, hue = table[sample, column + 2], table[sample, column + 3]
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
